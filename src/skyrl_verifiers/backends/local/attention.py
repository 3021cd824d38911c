"""Torch's attention, spared the work that a prefix tree or a shared key head makes needless. Results are the same."""

from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from skyrl_verifiers.backends.local.prefix_tree import Branches


def install() -> None:
    AttentionInterface.register("sdpa", _attend)


def _attend(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    *rest: Any,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    if attention_mask is not None and not rest and not options.get("dropout") and options.get("position_bias") is None:
        # A model that changes the mask loses this attribute, and gets what its own mask says.
        if branches := getattr(attention_mask, "branches", None):
            return _by_branch(query, key, value, branches, options.get("scaling")), None
        if query.shape[2] == 1 and attention_mask.shape[1] == 1 and key.shape[1] < query.shape[1]:
            return _one_token(query, key, value, attention_mask, options.get("scaling")), None
    return sdpa_attention_forward(module, query, key, value, attention_mask, *rest, **options)


def _by_branch(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, branches: Branches, scale: float | None
) -> torch.Tensor:
    """Each branch against its own ancestors, and not against the whole tree."""
    keys, values = (states.index_select(2, branches.paths).split(branches.depths, 2) for states in (key, value))
    queries, outputs = query.split(branches.sizes, 2), []
    for own, path_keys, path_values in zip(queries, keys, values, strict=True):
        size, depth = own.shape[2], path_keys.shape[2]
        mask = None if size == depth else branches.causal[depth - size : depth, :depth]
        output = scaled_dot_product_attention(
            own, path_keys, path_values, mask, is_causal=mask is None, scale=scale, enable_gqa=True
        )
        outputs.append(output.transpose(1, 2))
    return torch.cat(outputs, 1)


def _one_token(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor, scale: float | None
) -> torch.Tensor:
    """The heads that share a key head become its queries. Beside a mask, transformers would copy the cache for each."""
    rows, heads, _, width = query.shape
    output = scaled_dot_product_attention(query.reshape(rows, key.shape[1], -1, width), key, value, mask, scale=scale)
    return output.reshape(rows, 1, heads, -1)
