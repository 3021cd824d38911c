"""Sample a batch of replies with a KV cache. Prompts are computed as prefix trees, then decoded side by side."""

from collections.abc import Iterator
from concurrent.futures import InvalidStateError
from contextlib import suppress
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache, PreTrainedTokenizerBase

from skyrl_verifiers.backends.local.network import LanguageModel
from skyrl_verifiers.backends.local.prefix_tree import PrefixTree
from skyrl_verifiers.backends.local.sampling import Stream, choose


class Decoder:
    def __init__(self, policy: LanguageModel, tokenizer: PreTrainedTokenizerBase, processed_logprobs: bool) -> None:
        self._policy, self._tokenizer, self._processed_logprobs = policy, tokenizer, processed_logprobs
        self._device = policy.compute.device

    @torch.no_grad()
    def run(self, streams: list[Stream]) -> None:
        """Sample until every stream has a finish reason. Another thread may cancel one to drop its stream."""
        self._policy.eval()
        deepest = self._policy.deepest_tree
        shareable = [deepest is None or len(stream.prompt) + stream.room <= deepest for stream in streams]
        with self._policy.compute.autocast():
            if together := [stream for stream, ok in zip(streams, shareable, strict=True) if ok]:
                self._decode(together, *self._prefill_shared(together))
            if apart := [stream for stream, ok in zip(streams, shareable, strict=True) if not ok]:
                self._decode(apart, *self._prefill_padded(apart))

    def _decode(self, live: list[Stream], logits: torch.Tensor, cache: Any) -> None:
        """Streams whose prompts and replies are the same so far share a row of the batch."""
        mask = self._left_padded([[1] * len(stream.prompt) for stream in live])
        behind = torch.tensor([[self._lag(stream.prompt)] for stream in live], device=self._device)
        first: dict[tuple[int, ...], int] = {}
        rows = [first.setdefault(tuple(stream.prompt), row) for row, stream in enumerate(live)]
        while True:
            chosen = choose(logits[rows], live, self._processed_logprobs)
            for stream, (token, logprob) in zip(live, chosen, strict=True):
                self._append(stream, token, logprob)
            going = [(stream, row) for stream, row in zip(live, rows, strict=True) if not stream.finish_reason.done()]
            if not going:
                return
            branches: dict[tuple[int, int], int] = {}
            live = [stream for stream, _ in going]
            rows = [branches.setdefault((row, stream.tokens[-1]), len(branches)) for stream, row in going]
            if (parents := [row for row, _ in branches]) != list(range(len(mask))):
                cache.reorder_cache(torch.tensor(parents, device=self._device))
                mask, behind = mask[parents], behind[parents]
            mask = torch.nn.functional.pad(mask, (0, 1), value=1)
            output = self._policy.model(
                input_ids=torch.tensor([[token] for _, token in branches], device=self._device),
                position_ids=mask.sum(-1, keepdim=True) - 1 - behind,
                attention_mask=mask,
                past_key_values=cache,
                use_cache=True,
            )
            logits = output.logits[:, -1].float()

    def _lag(self, prompt: list[int]) -> int:
        """By how much the position after a prompt is less than its length."""
        sight = self._policy.sight
        return len(prompt) - 1 - int(sight.positions(prompt).max()) if sight and sight.has_own_positions else 0

    def _append(self, stream: Stream, token: int, logprob: float) -> None:
        stream.tokens.append(token)
        stream.logprobs.append(logprob)
        with suppress(InvalidStateError):  # It has just been cancelled.
            if token in stream.stop_ids or self._ends_in_stop_string(stream):
                stream.finish_reason.set_result("stop")
            elif len(stream.tokens) == stream.room:
                stream.finish_reason.set_result("length")

    def _ends_in_stop_string(self, stream: Stream) -> bool:
        stops = stream.params.stop
        if not stops or len(stream.tokens) <= stream.params.min_tokens:
            return False
        # A token is at least a byte, so this many hold any stop string that the last one completed.
        reach = max(len(stop.encode()) for stop in stops) + 1
        text = self._tokenizer.decode(stream.tokens[-reach:], skip_special_tokens=True)
        return any(stop in text for stop in stops)

    def _prefill_shared(self, streams: list[Stream]) -> tuple[torch.Tensor, DynamicCache]:
        """Compute each distinct prefix once, then give every stream a copy of its keys and values."""
        width = max(len(stream.prompt) for stream in streams)
        trees = self._policy.trees([stream.prompt for stream in streams])
        logits, layers = zip(*(self._prefill_tree(tree, width) for tree in trees), strict=True)
        cache = DynamicCache()
        for index, parts in enumerate(zip(*layers, strict=True)):
            cache.update(torch.cat([keys for keys, _ in parts]), torch.cat([values for _, values in parts]), index)
        return torch.cat(logits), cache

    def _prefill_tree(self, tree: PrefixTree, width: int) -> tuple[torch.Tensor, Iterator[tuple[torch.Tensor, ...]]]:
        ends, index = torch.tensor([path[-1] for path in tree.paths]).unique(return_inverse=True)
        cache: Any = DynamicCache()
        inputs = self._policy.inputs_of(tree)
        logits = self._policy.logits(inputs, ends.to(self._device), past_key_values=cache, use_cache=True)
        nodes = self._left_padded(tree.paths, width)  # Padding points at node 0, and the mask hides it.

        def by_stream(states: Any) -> torch.Tensor:
            return states[0][:, nodes].transpose(0, 1)

        return logits[index], ((by_stream(layer.keys), by_stream(layer.values)) for layer in cache.layers)

    def _prefill_padded(self, streams: list[Stream]) -> tuple[torch.Tensor, Any]:
        """For a model that cannot take a tree: its own cache, and no sharing."""
        mask = self._left_padded([[1] * len(stream.prompt) for stream in streams])
        rows = [[0] * (mask.shape[1] - len(stream.prompt)) + stream.prompt for stream in streams]
        sight, positions = self._policy.sight, (mask.cumsum(-1) - 1).clamp(min=0)
        if sight and sight.has_own_positions:
            own = [sight.positions(stream.prompt).T for stream in streams]
            positions = pad_sequence(own, batch_first=True, padding_side="left").permute(2, 0, 1).to(self._device)
        output = self._policy.model(
            input_ids=self._left_padded(rows),
            position_ids=positions,
            attention_mask=mask,
            logits_to_keep=1,
            use_cache=True,
            **(sight.inputs(rows) if sight else {}),
        )
        return output.logits[:, -1].float(), output.past_key_values

    def _left_padded(self, rows: list[list[int]], width: int | None = None) -> torch.Tensor:
        width = width or max(map(len, rows))
        return torch.tensor([[0] * (width - len(row)) + row for row in rows], device=self._device)
