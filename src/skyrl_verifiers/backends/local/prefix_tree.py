"""Sequences as a tree of tokens, so that a prefix that they share is computed once.

The tree goes through a stock model as one sequence. Each token keeps its own position and attends only to its
ancestors, so it gets exactly the result that it would get in its own sequence.
"""

from collections.abc import Iterator, Sequence

import torch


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
            visible = torch.zeros(len(self), len(self), dtype=torch.bool)
            for path in map(torch.tensor, self.paths):
                on_path = torch.zeros(len(self), dtype=torch.bool)
                on_path[path] = True
                visible[path] |= on_path
            # An ancestor is always added before its descendants.
            hidden = ~visible.tril_()
            mask = torch.zeros(hidden.shape, dtype=dtype).masked_fill_(hidden, torch.finfo(dtype).min)
            inputs["attention_mask"] = mask[None, None].to(device)
        return inputs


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
