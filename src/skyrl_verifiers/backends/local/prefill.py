"""Compute a batch's prompts, one row each. It gives the logits after each prompt, and the cache to decode from."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache

from skyrl_verifiers.backends.local.cache import BatchCache, Past
from skyrl_verifiers.backends.local.network import LanguageModel

# Rows that go through the model together all compute as many tokens as the one that needs the most.
MOST_WASTE = 1.25


@dataclass(frozen=True)
class BatchPrompt:
    prompt: list[int]
    past: Past | None

    @property
    def fresh(self) -> int:
        """How many of its tokens are not computed yet."""
        return len(self.prompt) - (len(self.past.tokens) if self.past else 0)

    @property
    def order(self) -> tuple[Any, ...]:
        """Those without a past come first, side by side if they begin alike. The rest go by their lengths."""
        return (1, self.fresh, len(self.prompt)) if self.past else (0, self.prompt)


def prefill_shared(
    policy: LanguageModel, openings: list[BatchPrompt], most_rows: int, room: int
) -> tuple[torch.Tensor, BatchCache]:
    """`openings` are sorted by their `order`. No token is computed that a past or another prompt already has."""
    width, device = max(len(opening.prompt) for opening in openings), policy.compute.device
    cache, logits, done = None, [], 0
    for tree in policy.trees([opening.prompt for opening in openings if not opening.past]):
        ends, index = torch.tensor([path[-1] for path in tree.paths]).unique(return_inverse=True)
        own: Any = DynamicCache()
        logits.append(
            policy.logits(policy.inputs_of(tree), ends.to(device), past_key_values=own, use_cache=True)[index]
        )
        states = [one[0] for layer in own.layers for one in (layer.keys, layer.values)]
        if cache is None:
            cache = BatchCache.like(states, len(openings), most_rows, width, width + room)
        # Padding points at node 0, and the mask hides it.
        cache.put_tree(slice(done, done := done + len(tree.paths)), left_padded(tree.paths, device, width), states)
    for row, opening in enumerate(openings[done:], done):
        assert opening.past
        if cache is None:
            cache = BatchCache.like(opening.past.states, len(openings), most_rows, width, width + room)
        cache.put(row, width - len(opening.prompt), opening.past.states)
    assert cache is not None
    for rows in _alike(openings, done, policy.compute.pack_tokens):
        prompts, fresh = [opening.prompt for opening in openings[rows]], openings[rows][-1].fresh
        mask = prompt_mask(prompts, device)
        output = policy.model(
            input_ids=left_padded([prompt[-fresh:] for prompt in prompts], device),
            position_ids=(mask.cumsum(-1) - 1).clamp(min=0)[:, -fresh:],
            attention_mask=mask,
            past_key_values=cache.part(rows, width - mask.shape[1], width - fresh),
            logits_to_keep=1,
            use_cache=True,
        )
        logits.append(output.logits[:, -1].float())
    return torch.cat(logits), cache


def _alike(openings: list[BatchPrompt], start: int, budget: int) -> Iterator[slice]:
    for row in range(start + 1, len(openings)):
        fresh = openings[row].fresh
        if fresh > MOST_WASTE * openings[start].fresh or fresh * (row + 1 - start) > budget:
            yield slice(start, start := row)
    if start < len(openings):
        yield slice(start, len(openings))


def prefill_padded(policy: LanguageModel, prompts: list[list[int]]) -> tuple[torch.Tensor, Any]:
    """For a model that cannot take a tree: its own cache, and no sharing."""
    device = policy.compute.device
    mask = prompt_mask(prompts, device)
    rows = [[0] * (mask.shape[1] - len(prompt)) + prompt for prompt in prompts]
    sight, positions = policy.sight, (mask.cumsum(-1) - 1).clamp(min=0)
    if sight and sight.has_own_positions:
        own = [sight.positions(prompt).T for prompt in prompts]
        positions = pad_sequence(own, batch_first=True, padding_side="left").permute(2, 0, 1).to(device)
    output = policy.model(
        input_ids=left_padded(rows, device),
        position_ids=positions,
        attention_mask=mask,
        logits_to_keep=1,
        use_cache=True,
        **(sight.inputs(rows) if sight else {}),
    )
    return output.logits[:, -1].float(), output.past_key_values


def prompt_mask(prompts: list[list[int]], device: torch.device) -> torch.Tensor:
    lengths = [len(prompt) for prompt in prompts]
    return (torch.arange(max(lengths), 0, -1) <= torch.tensor(lengths)[:, None]).long().to(device)


def left_padded(rows: list[list[int]], device: torch.device, width: int | None = None) -> torch.Tensor:
    width = width or max(map(len, rows))
    return torch.tensor([[0] * (width - len(row)) + row for row in rows], device=device)
