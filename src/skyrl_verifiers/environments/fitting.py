"""Complete a virtualenv with the newest Verifiers release under which its environment really plays."""

import math
import re
from dataclasses import replace
from typing import Any

from skyrl_verifiers.environments import virtualenv
from skyrl_verifiers.environments.environment import Environment
from skyrl_verifiers.environments.lacks import lack_in
from skyrl_verifiers.environments.process import WorkerError, inspecting
from skyrl_verifiers.environments.pythons import NoFittingPython
from skyrl_verifiers.environments.releases import OF_ANOTHER_V1, V1, plausible_releases
from skyrl_verifiers.environments.virtualenv import Package
from skyrl_verifiers.errors import UserError
from skyrl_verifiers.reporter import Reporter
from skyrl_verifiers.worker.wire import TrialResult

# How uv words a download that failed for the network, and not for what was asked.
UNREACHABLE = re.compile("Request failed after|error sending request|network timeout")


def fit(
    environment: Environment, package: Package, releases: list[str], args: dict[str, Any], reporter: Reporter
) -> Environment:
    """Try each of `releases` in turn. What no release would supply, such as a key or a download, ends the search."""
    assert environment.build is not None
    trials: dict[str, TrialResult] = {}
    loaded: dict[str, Environment] = {}
    for release in releases:
        if trials:
            reporter.note(f"That release does not fit. {list(trials.values())[-1].problem}")
        try:
            with reporter.progress(f"Trying {release}"):
                virtualenv.complete(environment.build, package, release)
                loaded[release], trial = _try(environment, package.modules, args)
        except virtualenv.UvError as error:
            if UNREACHABLE.search(str(error)):  # Moving on would settle for an older release than need be.
                advice = "Check the network, and install again."
                raise UserError(f"A download for {release} failed. uv says:\n{error}\n{advice}") from error
            trials[release] = TrialResult(f"It cannot be installed. uv says: {' '.join(str(error).split())}")
            continue
        except NoFittingPython as error:
            trials[release] = TrialResult(str(error))
            continue
        except WorkerError as error:
            if error.is_final or len(releases) == 1 or lack_in(error.cause):
                raise
            loaded[release], trial = environment, TrialResult(error.cause)
        trials[release] = trial
        if trial.problem is None:
            return loaded[release]
        if loaded[release].api == "v1":
            if OF_ANOTHER_V1.search(trial.problem):
                continue
            trials = {release: trial}  # The release fits, and what the episode lacks may come with the run's config.
            break
        if lack_in(trial.problem):
            raise WorkerError(environment.name, trial.problem)
        if plausible_releases(package.sources) == V1 and not OF_ANOTHER_V1.search(trial.problem):
            break  # No release would import it.
    if (best := least_bad(trials)) is None:
        tried = "".join(f"\n  {release}: {trial.problem}" for release, trial in trials.items())
        raise UserError(
            f"No Verifiers release that was tried runs {environment.id}:{tried}\n"
            "Fix the environment or its dependencies, or name another release with --verifiers."
        )
    if best != release:
        virtualenv.complete(environment.build, package, best)
    if not (trial := trials[best]).worked_around:
        reporter.warn(f"{environment.name} loads with {best}, but a trial episode did not go well. {trial.problem}")
    return loaded[best]


def least_bad(trials: dict[str, TrialResult]) -> str | None:
    """The first release whose problem is worked around, else with the fewest misfits, else with a tolerable error."""

    def rank(release: str) -> tuple[bool, float]:
        return not trials[release].worked_around, trials[release].misfits or math.inf

    return min((release for release, trial in trials.items() if trial.tolerable), key=rank, default=None)


def _try(environment: Environment, modules: list[str], args: dict[str, Any]) -> tuple[Environment, TrialResult]:
    """Import the environment in its own process, and play a task."""
    with inspecting(environment, modules, args=args) as worker:
        found = worker.description
        environment = replace(environment, module=found.module, api=found.api, verifiers=found.verifiers)
        try:
            return environment, worker.play_trial(args)
        except WorkerError as error:
            if environment.api != "v1" or error.is_final:
                raise
            # What a v1 episode needs, such as a container or a judge's key, may come only with the run's config.
            return environment, TrialResult(error.cause, tolerable=True)
