"""Read a model's sizes from its skeleton, which transformers builds from the config alone and with no memory."""

import copy
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedConfig

from skyrl_verifiers.config.architecture import context_window, has_vision
from skyrl_verifiers.memory.records import ModelShape

CACHING = ("full_attention", "sliding_attention", "chunked_attention", "attention")


def shape_of(config: PreTrainedConfig, text_only: bool = False) -> ModelShape:
    kind: Any = AutoModelForImageTextToText if has_vision(config) and not text_only else AutoModelForCausalLM
    with torch.device("meta"):
        model = kind.from_config(copy.deepcopy(config), attn_implementation="eager", trust_remote_code=False)
    text = config.get_text_config().to_dict()
    layers = max((module for module in model.modules() if isinstance(module, nn.ModuleList)), key=_size)
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    vocabulary, hidden = embedding.weight.shape
    linear = [module for module in model.modules() if isinstance(module, nn.Linear) and module is not head]
    heads = getattr(config.get_text_config(), "num_attention_heads", None) or 1
    head_width = text.get("head_dim") or hidden // heads
    latent = (text.get("kv_lora_rank") or 0) and text["kv_lora_rank"] + text["qk_rope_head_dim"]
    experts = text.get("num_experts_per_tok") or text.get("top_k_experts") or 0
    return ModelShape(
        parameters=_size(model),
        layer_parameters=max(map(_size, layers)),
        root_parameters=_size(head),
        routed=bool(experts),
        adapter_width=sum(module.in_features + module.out_features for module in linear),
        layers=len(layers),
        hidden=hidden,
        vocabulary=vocabulary,
        heads=heads,
        layer_width=max(_width(layer, hidden, heads, experts) for layer in layers),
        squares_attention=config.model_type == "gpt_oss",
        caps_logits=bool(text.get("final_logit_softcapping")),
        window=context_window(config),
        cache_heads=1 if latent else text.get("num_key_value_heads") or heads,
        cache_head_width=latent or 2 * head_width,
        cache_spans=_cache_spans(text, len(layers)),
    )


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _width(layer: nn.Module, hidden: int, heads: int, experts: int) -> int:
    """A linear layer keeps its input, and what follows it keeps its output. A norm keeps a copy in float32."""
    width = 0
    for module in layer.modules():
        if isinstance(module, nn.Linear):
            width += module.in_features * (module.in_features != hidden) + module.out_features
        elif "Norm" in type(module).__name__:
            features = max((weight.numel() for weight in module.parameters()), default=hidden)
            width += 4 * features * (1 if features >= hidden else heads)
        else:  # Routed experts are one tensor, of which a token passes through a few slices.
            stacks = (weight for weight in module.parameters(recurse=False) if weight.ndim == 3)
            width += sum(experts * sum(weight.shape[1:]) for weight in stacks)
    return width


def _cache_spans(text: dict[str, Any], layers: int) -> tuple[int | None, ...]:
    kinds = text.get("layer_types") or ["full_attention"] * layers
    kinds = kinds[: layers - (text.get("num_kv_shared_layers") or 0)]
    return tuple(
        text.get("sliding_window") if kind == "sliding_attention" else None for kind in kinds if kind in CACHING
    )
