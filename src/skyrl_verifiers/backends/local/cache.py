"""The sampler's keys and values: those of a batch, and those that wait for an episode's next turn."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from transformers import Cache, DynamicLayer

States = Sequence[torch.Tensor]
"""The first layer's keys, its values, the second layer's keys, and so on. Each is (heads, tokens, width)."""


class BatchCache(Cache):
    """Rows whose prompts end in the same column. Room for the replies is set aside, so growing copies nothing."""

    def __init__(self, buffers: list[torch.Tensor], rows: int, length: int) -> None:
        self._buffers = buffers
        super().__init__(layers=[_Layer(buffers[at : at + 2], rows, length) for at in range(0, len(buffers), 2)])

    @classmethod
    def like(cls, states: States, rows: int, most_rows: int, length: int, longest: int) -> "BatchCache":
        buffers = [one.new_empty(most_rows, len(one), longest, one.shape[-1]) for one in states]
        for buffer in buffers:
            buffer[:rows, :, :length] = 0  # A mask hides padding only if it is finite.
        return cls(buffers, rows, length)

    def put(self, row: int, start: int, states: States) -> None:
        for buffer, one in zip(self._buffers, states, strict=True):
            buffer[row, :, start : start + one.shape[1]] = one

    def put_tree(self, rows: slice, nodes: torch.Tensor, states: States) -> None:
        """`nodes` has a row of a tree's nodes for each of the rows."""
        for buffer, one in zip(self._buffers, states, strict=True):
            buffer[rows, :, : nodes.shape[1]] = one[:, nodes].transpose(0, 1)

    def take(self, row: int, count: int) -> States:
        """A copy of a row's newest tokens."""
        end = self.get_seq_length()
        return [buffer[row, :, end - count : end].clone() for buffer in self._buffers]

    def part(self, rows: slice, start: int, end: int) -> "BatchCache":
        """The cache of some rows and columns. What a model adds to it is written into this one."""
        return BatchCache([buffer[rows, :, start:] for buffer in self._buffers], rows.stop - rows.start, end - start)

    def reorder_cache(self, beam_idx: Any) -> None:
        """Only the rows that move are copied."""
        moved = [(row, parent) for row, parent in enumerate(beam_idx.tolist()) if row != parent]
        if moved:
            (rows, parents), length = torch.tensor(moved, device=beam_idx.device).T, self.get_seq_length()
            for buffer in self._buffers:
                buffer[rows, :, :length] = buffer[parents, :, :length]
        for layer in self.layers:
            assert isinstance(layer, _Layer)
            layer.show(len(beam_idx), layer.get_seq_length())


class _Layer(DynamicLayer):
    def __init__(self, buffers: list[torch.Tensor], rows: int, length: int) -> None:
        super().__init__()
        self._buffers, self.is_initialized = buffers, True
        self.dtype, self.device = buffers[0].dtype, buffers[0].device
        self.show(rows, length)

    def show(self, rows: int, length: int) -> tuple[torch.Tensor, torch.Tensor]:
        self.keys, self.values = keys, values = [buffer[:rows, :, :length] for buffer in self._buffers]
        return keys, values

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        start = self.get_seq_length()
        keys, values = self.show(len(key_states), start + key_states.shape[2])
        keys[:, :, start:], values[:, :, start:] = key_states, value_states
        return keys, values


@dataclass(frozen=True, eq=False)
class Past:
    tokens: list[int]
    states: States


class Pasts:
    """What each session's last turn computed. It holds for one set of weights."""

    def __init__(self, cache_tokens: int) -> None:
        self._limit, self._free = cache_tokens, 0
        self._by_session: dict[str, Past] = {}

    def size(self) -> int:
        return sum(len(past.tokens) for past in set(self._by_session.copy().values()))

    def recall(self, session: str, prompt: list[int]) -> Past | None:
        """It is given up either way, since the session's next reply will take its place."""
        past = self._by_session.pop(session, None)
        return past if past and len(past.tokens) < len(prompt) and prompt[: len(past.tokens)] == past.tokens else None

    def make_way(self, batch_tokens: int) -> None:
        """Together with the batch they stay within the limit, and they leave half of it for the next batch."""
        self._free = min(self._limit // 2, self._limit - batch_tokens) - self.size()

    def keep(self, sessions: list[str], tokens: list[int], cache: BatchCache, row: int) -> None:
        """When there is no room the older ones stay. Their turns come first, so evicting them would save nothing."""
        if sessions and len(tokens) <= self._free:
            self._free -= len(tokens)
            self._by_session |= dict.fromkeys(sessions, Past(tokens, cache.take(row, len(tokens))))

    def forget(self, session: str) -> None:
        self._by_session.pop(session, None)

    def clear(self) -> None:
        self._by_session.clear()
