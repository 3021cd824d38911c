"""Make a reward function's exception visible. Classic Verifiers scores it 0, like a wrong answer."""

import functools
import inspect
import math
import traceback
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, get_origin

from skyrl_verifiers.errors import describe
from skyrl_verifiers.worker.wire import Outcome

GROUP_PARAMETERS = frozenset({"states", "prompts", "completions", "answers", "tasks", "infos"})


@dataclass
class Scoring:
    """The scoring of one group."""

    size: int
    errors: list[Outcome] = field(default_factory=list)
    broken_metrics: set[str] = field(default_factory=set)

    def note(self, error: Exception, function: str) -> None:
        cause = f"The reward function '{function}' raised {describe(error)}"
        self.errors.append(Outcome(error=cause, traceback=traceback.format_exc(), in_scoring=True))


SCORING: ContextVar[Scoring] = ContextVar("scoring")


def guard_rewards(env: Any) -> bool:
    """Make a function that raises score NaN, for just the episodes concerned. True if any scores a whole group."""
    compares = False
    for rubric in rubrics_of(env):
        compares |= is_overridden(rubric, "score_group") or is_overridden(rubric, "score_rollouts")
        functions, weights = (
            getattr(rubric, name, None) or getattr(rubric, f"reward_{name}", []) for name in ("funcs", "weights")
        )
        for index, (function, weight) in enumerate(zip(functions, weights, strict=False)):
            compares |= bool(weight) and _scores_a_group(function)
            functions[index] = _guarded(function, only_a_metric=not weight)
    return compares


def rubrics_of(holder: Any) -> Iterator[Any]:
    """Rubrics nest, and so do environments."""
    if rubric := getattr(holder, "rubric", None):
        yield rubric
        yield from rubrics_of(rubric)
    for rubric in getattr(holder, "rubrics", ()):
        yield rubric
        yield from rubrics_of(rubric)
    for env in getattr(holder, "env_map", {}).values():
        yield from rubrics_of(env)


def is_overridden(holder: Any, name: str) -> bool:
    """Whether a method is the environment's own, and not that of Verifiers."""
    method = getattr(holder, name, None)
    return method is not None and getattr(method, "__module__", "").partition(".")[0] != "verifiers"


def _scores_a_group(function: Callable[..., Any]) -> bool:
    signature = inspect.signature(function)
    return bool(GROUP_PARAMETERS & signature.parameters.keys()) or get_origin(signature.return_annotation) is list


def _guarded(function: Callable[..., Any], only_a_metric: bool) -> Callable[..., Any]:
    # Rubrics may share a list of functions, or one function under different weights.
    function = getattr(function, "skyvf_unguarded", function)
    for_group = _scores_a_group(function)

    @functools.wraps(function)
    async def guarded(*args: Any, **kwargs: Any) -> Any:
        try:
            result = function(*args, **kwargs)
            result = await result if inspect.isawaitable(result) else result
            return result if for_group or isinstance(result, list) else float(result)
        except Exception as error:
            if (scoring := SCORING.get(None)) is None:  # The environment called it in mid-episode.
                raise
            if only_a_metric:  # The reward stands, but the 0 that Verifiers will record means nothing.
                scoring.broken_metrics.add(guarded.__name__)
                raise
            scoring.note(error, guarded.__name__)
            return [math.nan] * scoring.size if for_group else math.nan

    guarded.skyvf_unguarded = function  # type: ignore[attr-defined]
    return guarded
