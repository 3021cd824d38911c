"""Set a run up as training does, play a few of its groups with no update, and give a verdict."""

import asyncio
import itertools
import tempfile
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from statistics import fmean
from typing import IO, Any

from skyrl_verifiers.backends.local.backend import load_engine, load_policy
from skyrl_verifiers.commands.check.audit import Audit, Standing
from skyrl_verifiers.commands.check.budget import Budget, budget_of
from skyrl_verifiers.commands.check.evidence import (
    ERROR,
    NEVER_SUCCEEDS,
    WARNING,
    Evidence,
    Finding,
    groups_with_signal,
)
from skyrl_verifiers.commands.check.findings import judge
from skyrl_verifiers.commands.check.judges import models_called
from skyrl_verifiers.commands.check.rehearsal import Rehearsal
from skyrl_verifiers.commands.check.splits import Splits, split_findings, splits_of
from skyrl_verifiers.commands.check.teacher import before_the_teachers_chats
from skyrl_verifiers.commands.evaluate.models import refuse_initial_adapter
from skyrl_verifiers.commands.inputs.models import format_of
from skyrl_verifiers.commands.new_run import new_run_inputs
from skyrl_verifiers.commands.warm_start.stage import asks_for_warm_start
from skyrl_verifiers.config.narrowing import require_exact
from skyrl_verifiers.config.resolve import resolve, warnings_about
from skyrl_verifiers.config.sampling import check_sampling
from skyrl_verifiers.config.settings import Settings
from skyrl_verifiers.errors import UserError
from skyrl_verifiers.reporter import Reporter
from skyrl_verifiers.rollout.engine import Engine
from skyrl_verifiers.rollout.runner import Runner
from skyrl_verifiers.rollout.sandbox_check import check_sandboxes
from skyrl_verifiers.rollout.scores import Scores, reward_of, score, source_name, trajectories
from skyrl_verifiers.runs.folder import RunFolder
from skyrl_verifiers.runs.inputs import RunInputs
from skyrl_verifiers.types import Episode

FORMAT_VERSION = 1
WARM_START = "warm_start.steps"
# A recipe's whole warm start takes minutes.
SHORT_WARM_START = 100
OF_A_WEAK_MODEL = (
    "no_signal",
    "constant_reward",
    "reply_limit",
    "context_limit",
    "turn_limit",
    "length_only",
    "trivial_reply_wins",
    NEVER_SUCCEEDS,
)


@dataclass(frozen=True)
class Span:
    text: str
    trained: bool


@dataclass(frozen=True)
class Example:
    environment: str
    reward: float
    stop_reason: str
    rows: list[list[Span]]


@dataclass(frozen=True)
class Section:
    """The figures of one environment, or of all together."""

    groups: int
    groups_with_signal: float | None
    rows_an_episode: float | None
    scores: Scores
    budget: Budget
    audit: list[Standing]


@dataclass(frozen=True)
class CheckResult:
    """If training would be refused before any episode, it has only its findings."""

    findings: list[Finding]
    model: str
    backend: str
    warm_start_steps: int
    splits: Splits | None = None
    overall: Section | None = None
    environments: dict[str, Section] = field(default_factory=dict)
    example: Example | None = None
    models_called: list[str] = field(default_factory=list)
    """Besides the policy, in a trial episode that cost nothing."""

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == ERROR]

    def record(self) -> dict[str, Any]:
        """Its keys are the same whatever the verdict."""
        record = asdict(self)
        record["environments"] = {name: _flat(section) for name, section in record["environments"].items()}
        return {"verdict": "fail" if self.errors else "pass", **_flat(record.pop("overall")), **record}


def _flat(section: dict[str, Any] | None) -> dict[str, Any]:
    section = section or dict.fromkeys(item.name for item in fields(Section))
    return {**(section.pop("scores") or dict.fromkeys(item.name for item in fields(Scores))), **section}


def run_check(settings: Settings, groups: int, reporter: Reporter) -> CheckResult:
    """A recipe's warm start is cut short, unless the weaker model that this gives could be why the check fails."""
    options = resolve(settings).warm_start
    steps = 0 if options.epochs or options.teacher.base_url else options.steps  # With either, they are not taken.
    if steps > SHORT_WARM_START and WARM_START not in settings.chosen:
        outcome = _check(settings.updated({WARM_START: SHORT_WARM_START}), groups, reporter)
        if not any(finding.code in OF_A_WEAK_MODEL for finding in outcome.errors):
            return replace(outcome, findings=[*outcome.findings, _short_warm_start(steps)])
        reporter.note(f"That may have failed for its short warm start, so checking again with all {steps} steps.")
    return _check(settings, groups, reporter)


def _check(settings: Settings, groups: int, reporter: Reporter) -> CheckResult:
    cfg = resolve(settings)
    check_sampling(cfg.generator, local=True)  # A config for GPUs may hold settings that only vLLM has.
    refuse_initial_adapter(cfg)
    warnings = [Finding(WARNING, "config", text) for text in warnings_about(cfg, settings.chosen)]
    bare = CheckResult(warnings, cfg.trainer.policy.model.path, cfg.backend, cfg.warm_start.steps)
    with tempfile.TemporaryDirectory(prefix="skyvf-check-") as folder, Path(folder, "log").open("a") as log:
        try:
            require_exact(cfg, settings.written)
            inputs = new_run_inputs(settings, RunFolder(Path(folder)), reporter)
            splits = splits_of(inputs)
            bare = replace(bare, splits=splits, findings=[*split_findings(splits), *warnings])
            check_sandboxes(inputs.data.one_of_each_environment(), inputs.cfg, reporter)
            bare = replace(bare, models_called=models_called(inputs, reporter))
            seen = asyncio.run(_rehearse(inputs, groups, reporter, log))
        except UserError as error:
            if error.flaw is None:
                raise
            return replace(bare, findings=[Finding(ERROR, error.flaw, str(error)), *bare.findings])
    found = [finding for evidence in seen.values() for finding in judge(evidence, inputs.cfg)]
    if cfg.warm_start.teacher.base_url and asks_for_warm_start(settings, cfg.warm_start, Reporter()):
        found = before_the_teachers_chats(found, inputs.cfg)
    return replace(
        bare,
        findings=sorted([*found, *bare.findings], key=lambda finding: finding.severity != ERROR),
        overall=_section(_joined(list(seen.values())), inputs, audited=len(seen) == 1),
        environments={source_name(source): _section(evidence, inputs) for source, evidence in seen.items()},
        example=_example([episode for evidence in seen.values() for episode in evidence.episodes], inputs),
    )


async def _rehearse(inputs: RunInputs, groups: int, reporter: Reporter, log: IO[str]) -> dict[str, Evidence]:
    with reporter.progress("Loading the model"):
        client = load_engine(inputs.cfg, inputs.tokenizer, load_policy(inputs.cfg))
    cfg, data = inputs.cfg, inputs.data
    cfg.generator.inference_engine.enable_return_routed_experts = False  # Only vLLM reports them.
    engine = Engine(client, client.model_name, format_of(inputs.tokenizer, cfg), cfg.generator, cfg.rollout)
    async with Runner(cfg.rollout, reporter, log, judge=cfg.judge) as runner:
        with ExitStack() as workers:
            rehearsal = Rehearsal(inputs, runner, engine, reporter, workers)
            try:
                with reporter.progress("Starting the environment"):
                    await runner.start(data.one_of_each_environment())
                sources = data.train.table["data_source"].unique().to_pylist()
                return {source: await rehearsal.of(source, groups) for source in sources}
            except UserError as error:  # The command has been understood by now, so this is the environment's doing.
                raise UserError(str(error), error.flaw or "refused") from error


def _short_warm_start(steps: int) -> Finding:
    return Finding(
        WARNING,
        "short_warm_start",
        f"The model had {SHORT_WARM_START} of the recipe's {steps} steps of warm start, so it is weaker than the one "
        f"that RL begins with. To check that one, set {WARM_START}={steps}.",
    )


def _joined(parts: list[Evidence]) -> Evidence:
    if len(parts) == 1:
        return parts[0]
    return Evidence(
        episodes=[episode for part in parts for episode in part.episodes],
        roomy_episodes=[episode for part in parts for episode in part.roomy_episodes],
        oracle_tokens=max(part.oracle_tokens for part in parts),
    )


def _section(evidence: Evidence, inputs: RunInputs, audited: bool = True) -> Section:
    episodes, threshold = evidence.episodes, inputs.cfg.curriculum.success_threshold
    differing, compared = groups_with_signal(episodes)
    rows = [
        sum(len(trajectory.rows) for trajectory in episode.trajectories) for episode in episodes if episode.trajectories
    ]
    return Section(
        groups=len({episode.group for episode in episodes}),
        groups_with_signal=differing / compared if compared else None,
        rows_an_episode=fmean(rows) if rows else None,
        scores=score(episodes, threshold),
        budget=budget_of(evidence, inputs.cfg),
        audit=Audit(evidence, threshold).table() if audited and trajectories(episodes) else [],
    )


def _example(episodes: list[Episode], inputs: RunInputs) -> Example | None:
    """The first that was scored, not the best."""
    episode = next((episode for episode in episodes if episode.trajectories), None)
    if episode is None:
        return None
    rows = []
    for row in (row for trajectory in episode.trajectories for row in trajectory.rows):
        tokens = zip(row.prompt_ids + row.response_ids, [0] * len(row.prompt_ids) + row.loss_mask, strict=True)
        runs = itertools.groupby(tokens, lambda token: bool(token[1]))
        rows.append([Span(str(inputs.tokenizer.decode([token for token, _ in run])), trained) for trained, run in runs])
    return Example(source_name(episode.data_source), reward_of(episode), episode.trajectories[0].stop_reason, rows)
