"""Cut a rank's rows into micro-batches that hold at most so many tokens.

SkyRL's own cutting counts only real tokens, although an unpacked row costs the whole width of its batch. It also evens
out the ranks with empty micro-batches, which pull every averaged metric towards zero.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import torch
import torch.distributed as dist
from skyrl.backends.skyrl_train.training_batch import TrainingInputBatch
from skyrl.backends.skyrl_train.workers.worker_utils import SampleBasedBatchIterator


def cuts(costs: Sequence[int], budget: int, at_least: int = 1) -> list[int]:
    """Where each run of rows starts, and where the last ends. A row that is over the budget stands alone."""
    starts, total = [0], 0
    for row, cost in enumerate(costs):
        if row and total + cost > budget:
            starts.append(row)
            total = 0
        total += cost
    bounds = [*starts, len(costs)]
    for _ in range(at_least - len(starts)):
        start, end = max(pairwise(bounds), key=lambda run: run[1] - run[0])
        bounds = sorted([*bounds, (start + end) // 2])
    return bounds


class MicroBatches(SampleBasedBatchIterator):
    """In place of SkyRL's `get_microbatch_iterator`. Rows stay in order, so a group's rows stay together."""

    def __init__(
        self, data: TrainingInputBatch, micro_batch_size: int, max_tokens_per_microbatch: int, packed: bool = True
    ) -> None:
        self.data, mask = data, data["attention_mask"]
        if max_tokens_per_microbatch <= 0:
            self._bounds = [*range(0, len(data), micro_batch_size), len(data)]
            return
        costs = mask.sum(-1).tolist() if packed else [mask.shape[1]] * len(mask)
        count = torch.tensor(len(cuts(costs, max_tokens_per_microbatch)) - 1)
        if dist.is_initialized():  # The ranks gather weights for each pass, so all must make as many.
            dist.all_reduce(count, op=dist.ReduceOp.MAX)
        self._bounds = cuts(costs, max_tokens_per_microbatch, int(count))

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __iter__(self) -> Iterator[TrainingInputBatch]:
        return (self.data[start:end] for start, end in pairwise(self._bounds))
