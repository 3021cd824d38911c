"""The order in which tasks are trained on. It follows from the seed and the number of batches drawn, and no more."""

import heapq
import itertools
from collections.abc import Iterator, Sequence

import numpy

from skyrl_verifiers.data.tasks import Item, Share, TaskDataset

# Which pass over its tasks a draw belongs to, and the task's row.
Draw = tuple[int, int]


class TaskLoader:
    """Shuffled batches, an epoch for each iteration. Its whole state is the number of batches drawn."""

    def __init__(
        self, dataset: TaskDataset, batch_size: int, seed: int, epochs: int | None = None, endless: bool = False
    ) -> None:
        """If `endless`, one iteration runs on through all the epochs. Nothing is drawn after `epochs` of them."""
        self._dataset, self._batch_size, self._seed = dataset, batch_size, seed
        self._epochs, self._endless = epochs, endless
        self.batches_drawn = 0

    def __len__(self) -> int:
        return len(self._dataset) // self._batch_size

    def __iter__(self) -> Iterator[list[Item]]:
        draws = task_draws(self._dataset, len(self) * self._batch_size, self._seed)
        draws = itertools.islice(draws, self.batches_drawn * self._batch_size, None)
        while self._epochs is None or self.batches_drawn < self._epochs * len(self):
            self.batches_drawn += 1
            # A task that is drawn again in a later pass is a new group, even within one step.
            yield [
                self._dataset[row] | {"uid": f"{epoch}.{row}"}
                for epoch, row in itertools.islice(draws, self._batch_size)
            ]
            if not self._endless and self.batches_drawn % len(self) == 0:
                return

    def state_dict(self) -> dict[str, int]:
        return {"batches_drawn": self.batches_drawn}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.batches_drawn = state["batches_drawn"]


def task_draws(dataset: TaskDataset, used: int, seed: int) -> Iterator[Draw]:
    seed %= 2**32
    return mixed_draws(dataset.shares, seed) if dataset.shares else epoch_draws(len(dataset), used, [seed])


def epoch_draws(size: int, used: int, seed: list[int]) -> Iterator[Draw]:
    """`used` of the rows, shuffled anew for each pass, for ever. So those left out differ from one pass to the next."""
    for epoch in itertools.count():
        # RandomState's stream is frozen across NumPy releases, so a resumed run keeps its order after an upgrade.
        for row in numpy.random.RandomState([*seed, epoch]).permutation(size)[:used].tolist():
            yield epoch, row


def mixed_draws(shares: Sequence[Share], seed: int) -> Iterator[Draw]:
    """Each environment goes through its own tasks, and takes its turns at even intervals that follow its weight.

    So every batch has the mix's proportions as nearly as whole tasks allow, which random draws would not give.
    """

    def turns(number: int, first_row: int) -> Iterator[tuple[float, int, Draw]]:
        share = shares[number]
        for count, (epoch, row) in enumerate(epoch_draws(share.size, share.size, [seed, number])):
            yield (count + 0.5) / share.weight, number, (epoch, first_row + row)

    first_rows = itertools.accumulate((share.size for share in shares), initial=0)
    return (draw for _, _, draw in heapq.merge(*map(turns, range(len(shares)), first_rows)))
