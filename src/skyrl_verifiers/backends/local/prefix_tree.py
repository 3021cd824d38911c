"""Sequences as a tree of tokens, so that a prefix that they share is computed once.

The tree goes through a stock model as one sequence. Each token keeps its own position and attends only to its
ancestors, so it gets exactly the result that it would get in its own sequence.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

# A call to attention for one branch costs as much as this many pairs of a query and a key.
PAIRS_A_CALL = 4096


@dataclass(frozen=True)
class Branches:
    """A branch is the nodes that one sequence added to a tree. They lie side by side, and end its path."""

    sizes: list[int]
    depths: list[int]
    paths: torch.Tensor
    """The nodes of all their paths, end to end."""
    causal: torch.Tensor
    """The mask of one plain sequence, as long as the longest path."""

    def whole_mask(self) -> torch.Tensor:
        mask = self.causal.new_full((sum(self.sizes),) * 2, torch.finfo(self.causal.dtype).min)
        for rows, path in zip(mask.split(self.sizes), self.paths.split(self.depths), strict=True):
            rows.index_copy_(1, path, self.causal[len(path) - len(rows) : len(path), : len(path)])
        return mask

    def are_cheaper_apart(self) -> bool:
        pairs = sum(size * depth + PAIRS_A_CALL for size, depth in zip(self.sizes, self.depths, strict=True))
        return 3 * pairs < 2 * sum(self.sizes) ** 2  # Gathering their keys costs something too.


class PrefixTree:
    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.positions: list[int] = []
        self.paths: list[list[int]] = []
        """For each sequence added, the node of each of its tokens."""
        self._children: dict[tuple[int, int], int] = {}

    def __len__(self) -> int:
        return len(self.tokens)

    def add(self, sequence: Sequence[int]) -> None:
        path, node = [], -1
        for position, token in enumerate(sequence):
            node = self._children.setdefault((node, token), len(self.tokens))
            if node == len(self.tokens):
                self.tokens.append(token)
                self.positions.append(position)
            path.append(node)
        self.paths.append(path)

    def size_with(self, sequence: Sequence[int]) -> int:
        """How many nodes there would be after adding `sequence`."""
        node = -1
        for position, token in enumerate(sequence):
            if (node, token) not in self._children:
                return len(self) + len(sequence) - position
            node = self._children[node, token]
        return len(self)

    @property
    def depth(self) -> int:
        return max(map(len, self.paths), default=0)

    def model_inputs(self, device: torch.device, dtype: torch.dtype) -> dict[str, torch.Tensor]:
        inputs = {
            "input_ids": torch.tensor([self.tokens], device=device),
            "position_ids": torch.tensor([self.positions], device=device),
        }
        if self.depth < len(self):  # A tree with no branch needs only the model's own causal mask.
            branches = self._branches(dtype)
            mask: Any = branches.whole_mask()[None, None].to(device)
            if device.type == "cpu" and branches.are_cheaper_apart():
                mask.branches = branches
            inputs["attention_mask"] = mask
        return inputs

    def _branches(self, dtype: torch.dtype) -> Branches:
        sizes, depths, paths, made = [], [], [], 0
        for path in self.paths:
            if path and path[-1] >= made:
                sizes.append(path[-1] + 1 - made)
                depths.append(len(path))
                paths += path
                made = path[-1] + 1
        causal = torch.full((self.depth, self.depth), torch.finfo(dtype).min, dtype=dtype).triu_(1)
        return Branches(sizes, depths, torch.tensor(paths), causal)


def pack(sequences: Sequence[Sequence[int]], budget: int, deepest: int | None) -> Iterator[PrefixTree]:
    """Put consecutive sequences into trees of about `budget` nodes.

    A tree may also grow to twice its depth, so that a prompt longer than the budget is still shared. A sequence longer
    than `deepest` gets a tree of its own.
    """
    tree = PrefixTree()
    for sequence in sequences:
        if tree.paths:
            depth = max(tree.depth, len(sequence))
            if (deepest is not None and depth > deepest) or tree.size_with(sequence) > allowance(budget, depth):
                yield tree
                tree = PrefixTree()
        tree.add(sequence)
    if tree.paths:
        yield tree


def allowance(budget: int, depth: int) -> int:
    return max(budget, 2 * depth)
