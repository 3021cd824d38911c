"""Scores as lines for a person, as `skyvf check` and `skyvf eval` both print them."""

import json
import sys
from typing import TYPE_CHECKING, Any

from rich.text import Text

from skyrl_verifiers.cli.terminal import Terminal, plain
from skyrl_verifiers.errors import count
from skyrl_verifiers.secrets import Redactor

if TYPE_CHECKING:
    from skyrl_verifiers.estimates import Estimate
    from skyrl_verifiers.rollout.scores import Scores

EXCERPT, MOST_CAUSES = 100, 5


def print_json(version: int, record: dict[str, Any]) -> None:
    sys.stdout.write(json.dumps({"format_version": version, **Redactor().tree(record)}, indent=2) + "\n")


def row(terminal: Terminal, label: str, text: str) -> None:
    terminal.result(Text.assemble(plain(f"  {label:<21} ", "dim"), plain(text)))


def with_interval(estimate: "Estimate", shape: str = ".3f") -> str:
    if estimate.low is None or estimate.high is None:
        return f"{estimate.mean:{shape}}"
    return f"{estimate.mean:{shape}} ({estimate.low:{shape}} to {estimate.high:{shape}})"


def excerpt(text: str, length: int = EXCERPT) -> str:
    line = " ".join(text.split())
    return line if len(line) <= length else f"{line[: length - 3]}..."


def print_rewards(scores: "Scores", terminal: Terminal) -> None:
    if scores.reward:
        row(terminal, "reward", with_interval(scores.reward))
    if scores.success:
        row(terminal, "success", f"{with_interval(scores.success, '.1%')}, by {scores.success_means}")
    elif scores.reward:
        row(terminal, "success", "unknown. For it and for pass@k, set curriculum.success_threshold.")
    for k, estimate in scores.pass_at_k.items():
        if k > 1:
            row(terminal, f"pass@{k}", with_interval(estimate, ".1%"))
    for name, figure in scores.metrics.items():
        row(terminal, f"mean of {name}", f"{figure.mean:.3f}, standard deviation {figure.std:.3f}")


def print_lengths(scores: "Scores", terminal: Terminal) -> None:
    if scores.truncated is not None:
        row(terminal, "episodes cut off", f"{scores.truncated:.0%}")
    for label, figure in (("tokens", scores.tokens), ("turns", scores.turns)):
        if figure and figure.max:  # A server need not count tokens.
            row(terminal, f"{label} per episode", f"{figure.mean:.1f}, at most {figure.max:.0f}")


def print_failures(scores: "Scores", terminal: Terminal) -> None:
    for model, use in scores.judges.items():
        tokens = f"{use.prompt_tokens:,} tokens in and {use.reply_tokens:,} out"
        calls = f"{count(use.calls, 'call')} for {model}, {use.unanswered} unanswered"
        row(terminal, "judge", f"{calls}, {tokens}, {use.seconds / use.calls:.2f} s a call")
    row(terminal, "failed episodes", f"{scores.failed} of {scores.episodes}")
    for failure in scores.failures[:MOST_CAUSES]:
        row(terminal, f"  {failure.episodes}", excerpt(failure.cause, 3 * EXCERPT))
