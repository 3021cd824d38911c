"""What the Python API returns. The caller's process imports this, so it must not load torch or SkyRL."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from skyrl_verifiers.commands.check.evidence import Finding
from skyrl_verifiers.rollout.scores import Scores
from skyrl_verifiers.runs.summary import Summary


@dataclass(frozen=True, kw_only=True)
class TrainResult(Summary):
    """A finished run: what its `summary.json` holds, and where to find the rest."""

    run_dir: Path
    report: Path | None
    """The page about the run, unless it could not be written."""
    verdicts: list[str]
    """For each environment and agent, how the held-out reward changed: better, worse, noise, same or unknown."""
    metrics: list[dict[str, Any]] = field(repr=False)
    """The lines of `metrics.jsonl`."""


@dataclass(frozen=True)
class DryRun:
    config: dict[str, Any]
    """The resolved config, in its sections."""


@dataclass(frozen=True)
class EvalResult:
    """A model's scores on the validation tasks."""

    model: dict[str, str | None]
    """Its kind and name, and where they apply its base, its run and its server's base_url."""
    sampling: dict[str, Any]
    played: list[dict[str, str]]
    """The id and the arguments of each environment."""
    scores: Scores
    """Of all environments together."""
    environments: dict[str, Scores]
    output_dir: str
    """It holds the episodes, and this result as JSON."""

    def record(self) -> dict[str, Any]:
        """As `skyvf eval --json` prints it."""
        fields = asdict(self)
        return {**fields.pop("scores"), **fields}


@dataclass(frozen=True)
class CheckReport:
    """Whether training could work."""

    passed: bool
    """Whether no finding is an error."""
    findings: list[Finding]
    scores: Scores | None
    """None if training would be refused before any episode."""
    groups_with_signal: float | None
    """The share of the groups whose rewards differ."""
    details: dict[str, Any] = field(repr=False)
    """All that `skyvf check --json` prints."""
