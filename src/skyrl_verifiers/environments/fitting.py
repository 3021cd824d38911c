"""Complete a virtualenv with the newest Verifiers release under which its environment really plays."""

from dataclasses import dataclass, replace
from typing import Any

from skyrl_verifiers.environments import virtualenv
from skyrl_verifiers.environments.environment import Environment
from skyrl_verifiers.environments.process import WorkerError, inspecting
from skyrl_verifiers.environments.releases import NOT_A_MISMATCH
from skyrl_verifiers.errors import UserError
from skyrl_verifiers.reporter import Reporter
from skyrl_verifiers.worker.wire import Description


@dataclass(frozen=True)
class Needs:
    """What an environment's virtualenv must hold beside Verifiers, and how to try it."""

    requirements: list[str]
    modules: list[str]
    args: dict[str, Any]
    override: str | None = None


@dataclass(frozen=True)
class Trial:
    environment: Environment
    problem: str | None = None
    tolerable: bool = False
    """Whether the release would still do, if no other is without a problem."""
    mended: bool = False
    """Whether the worker makes up for the problem, so that there is nothing to warn of."""


def fit(environment: Environment, needs: Needs, releases: list[str], reporter: Reporter) -> Environment:
    """Try each of `releases` in turn. A missing key or download ends the search, as no release would supply it."""
    trials: dict[str, Trial] = {}
    for release in releases:
        try:
            with reporter.progress(f"Trying {release}"):
                _build(environment, needs, release)
                trial = _try(environment, needs)
        except virtualenv.UvError as error:
            trials[release] = Trial(environment, f"It cannot be installed. uv says: {' '.join(str(error).split())}")
            continue
        except WorkerError as error:
            if error.is_final or (len(releases) == 1 and not NOT_A_MISMATCH.search(error.cause)):
                raise
            trial = Trial(environment, error.cause)
        trials[release] = trial
        if trial.problem is None:
            return trial.environment
        if trial.environment.api == "v1":  # Only one release runs it.
            break
        if NOT_A_MISMATCH.search(trial.problem):
            raise UserError(
                f"The environment '{environment.name}' lacks a key or a download, which no Verifiers release "
                f"would fix. Supply it and install again. {trial.problem}"
            )
    tolerable = (release for release, trial in trials.items() if trial.tolerable)
    best = min(tolerable, key=lambda release: not trials[release].mended, default=None)
    if best is None:
        tried = "".join(f"\n  {release}: {trial.problem}" for release, trial in trials.items())
        raise UserError(
            f"No Verifiers release that was tried runs {environment.id}:{tried}\n"
            "Fix the environment or its dependencies, or name another release with --verifiers."
        )
    if best != release:
        _build(environment, needs, best)
    if not (trial := trials[best]).mended:
        reporter.warn(f"{environment.name} loads with {best}, but a trial episode did not go well. {trial.problem}")
    return trial.environment


def described(environment: Environment, found: Description) -> Environment:
    return replace(environment, module=found.module, api=found.api, verifiers=found.verifiers)


def _build(environment: Environment, needs: Needs, release: str) -> None:
    assert environment.build is not None
    virtualenv.lock(environment.build, [*needs.requirements, release], needs.override)
    virtualenv.sync(environment.build)


def _try(environment: Environment, needs: Needs) -> Trial:
    """Import the environment in its own process, and play a task."""
    with inspecting(environment, needs.modules, args=needs.args) as worker:
        environment = described(environment, worker.description)
        try:
            return Trial(environment, **worker.probe(needs.args))
        except WorkerError as error:
            if environment.api != "v1" or error.is_final:
                raise
            # What a v1 episode needs, such as a container or a judge's key, may come only with the run's config.
            return Trial(environment, error.cause, tolerable=True)
