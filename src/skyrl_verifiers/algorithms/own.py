"""A loss, an advantage and a filter of the user's own. Whatever one returns is checked before it is trained on."""

import importlib
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from skyrl_verifiers.algorithms.groups import Spread
from skyrl_verifiers.algorithms.losses import TOKENS, Terms, Tokens
from skyrl_verifiers.errors import UserError, describe

NOT_THE_USERS = (str(Path(__file__).parents[1]), str(Path(importlib.__file__).parent), "<")


@contextmanager
def blaming(label: str, doing: str) -> Iterator[None]:
    """An exception of the user's code becomes an error that says where it was raised."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except (Exception, SystemExit) as error:
        frames = (
            one for one in traceback.extract_tb(error.__traceback__) if not one.filename.startswith(NOT_THE_USERS)
        )
        where = next((f" ({frame.filename}, line {frame.lineno})" for frame in frames), "")
        raise UserError(f"{label} {doing}. {describe(error)}{where}") from error


@dataclass(frozen=True)
class OwnFunction:
    label: str
    """The key and its value."""
    function: Callable[[Any], Any]

    def _call(self, argument: object) -> Any:
        with blaming(self.label, "failed"):
            return self.function(argument)

    def _wrong(self, what: str, fix: str) -> UserError:
        return UserError(f"{self.label} returned {what}. {fix}")


class OwnLoss(OwnFunction):
    def __call__(self, batch: Tokens) -> Terms:
        given, shape = self._call(batch), batch.mask.shape
        losses, parts = given if isinstance(given, tuple) and len(given) == 2 else (given, {})
        if not (isinstance(losses, Tensor) and losses.shape == shape and isinstance(parts, Mapping)):
            raise self._wrong(
                _shown(losses if isinstance(parts, Mapping) else given),
                f"Return each token's loss, in the batch's shape {list(shape)}, and if you like a dict of metrics. The "
                "trainer takes the mean.",
            )
        losses = losses.masked_fill(~batch.mask, 0)
        if not losses.isfinite().all():
            raise self._wrong("a loss that is not finite", "Look for a division by 0, or the log of a number below it.")
        return losses, {name: self._metric(name, part, batch.mask) for name, part in parts.items()}

    def _metric(self, name: object, part: Any, mask: Tensor) -> Tensor:
        part = torch.tensor(part) if isinstance(part, int | float) else part
        shapes = (), (len(mask), 1), mask.shape
        if not (isinstance(name, str) and name != TOKENS and isinstance(part, Tensor) and part.shape in shapes):
            raise self._wrong(
                f"the metric {name!r} as {_shown(part)}",
                f"Give a number, or a tensor of [rows, 1] or [rows, tokens], under any name but '{TOKENS}'.",
            )
        return part.detach().to(mask.device).masked_fill(~mask, 0)

    def try_out(self) -> None:
        """As in a batch's first update, where the ratio is 1, and in a later one. One row has no advantage."""
        mask = torch.tensor([[1, 1, 1, 1], [0, 1, 0, 1], [0, 0, 1, 1]])
        advantages, scores = torch.tensor([[1.0], [-1.0], [0.0]]) * mask, torch.tensor([1.0, 0.0, 0.5])
        for drift in (0.0, 0.1):
            log_probs = torch.linspace(-3, -0.5, mask.numel()).view_as(mask).requires_grad_()
            losses, _ = self(Tokens.of(log_probs, log_probs + drift, advantages, mask, scores))
            if not losses.requires_grad:
                raise self._wrong("a loss with no gradient", "Use batch.log_probs or batch.log_ratio: ratio has none.")
            with blaming(self.label, "failed in the backward pass"):
                (gradient,) = torch.autograd.grad(losses.sum(), log_probs)
            if not gradient.isfinite().all():
                raise self._wrong("a loss whose gradient is not finite", "Look for a root or a log of 0.")


class OwnAdvantage(OwnFunction):
    def __call__(self, rewards: Tensor) -> Tensor:
        given = self._call(rewards.clone())
        try:
            advantages = torch.as_tensor(given, dtype=rewards.dtype).detach()
        except (TypeError, ValueError, RuntimeError):
            advantages = None
        if advantages is None or advantages.shape != rewards.shape:
            raise self._wrong(_shown(given), f"Return one number for each of the {len(rewards)} rewards.")
        if not advantages.isfinite().all():
            raise self._wrong(
                f"{advantages.tolist()} for the rewards {rewards.tolist()}",
                "Each must be finite. If you divide by the deviation, add a small number to it.",
            )
        return advantages

    def estimate(
        self, token_level_rewards: Tensor, response_mask: Tensor, index: Sequence[str], **_: object
    ) -> tuple[Tensor, Tensor]:
        """In the form of SkyRL's estimators. Each row is an episode, and `index` names its group."""
        rewards, groups = token_level_rewards.sum(-1), defaultdict(list)
        for row, name in enumerate(index):
            groups[name].append(row)
        advantages = torch.zeros_like(rewards)
        for rows in groups.values():
            if len(rows) > 1:  # Only SkyRL's padding is alone.
                advantages[rows] = self(rewards[rows])
        of_tokens = advantages[:, None] * response_mask
        return of_tokens, of_tokens

    def try_out(self, samples: int) -> None:
        for rewards in (torch.linspace(0, 1, samples), torch.ones(samples), torch.zeros(samples)):
            self(rewards)


class OwnFilter(OwnFunction):
    def __call__(self, groups: Mapping[str, Spread]) -> set[str]:
        given, fix = self._call(dict(groups)), "Return the names of the groups to keep: some of the dict's keys."
        if isinstance(given, str) or not isinstance(given, Iterable):
            raise self._wrong(_shown(given), fix)
        # A dict of verdicts would keep every group, as only its keys are read.
        if isinstance(given, Mapping) and not all(isinstance(value, Spread) for value in given.values()):
            raise self._wrong("a dict of other values than it was given", fix)
        with blaming(self.label, "failed"):  # A generator runs only now.
            names = list(given)
        if strangers := [name for name in names if not (isinstance(name, str) and name in groups)]:
            raise self._wrong(f"{strangers[0]!r:.80}, which is no group", fix)
        return set(names)

    def try_out(self, tasks: int) -> None:
        kinds = Spread(0.5, 1.0, 0.5), Spread(0.0, 1.0, 1.0), Spread(0.0, 0.0, 0.0)
        self({str(number): kinds[number % len(kinds)] for number in range(tasks)})


@dataclass(frozen=True)
class OwnMethods:
    loss: OwnLoss | None = None
    advantage: OwnAdvantage | None = None
    filter: OwnFilter | None = None
    fingerprints: dict[str, str] = field(default_factory=dict)
    """Of the code of each, by the key that names it."""


def _shown(value: object) -> str:
    if isinstance(value, Tensor):
        return f"a tensor of shape {list(value.shape)}"
    return f"a {type(value).__name__} of {len(value)}" if isinstance(value, list | tuple) else f"{value!r:.80}"
