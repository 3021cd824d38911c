"""Complete a virtualenv with the newest Verifiers release under which its environment really plays."""

import math
import re
from dataclasses import replace
from typing import Any

from skyrl_verifiers.environments import virtualenv
from skyrl_verifiers.environments.access import environment_folders
from skyrl_verifiers.environments.environment import Environment, source_files
from skyrl_verifiers.environments.lacks import lack_in, unfetched_file
from skyrl_verifiers.environments.process import WorkerError, inspecting
from skyrl_verifiers.environments.pythons import NoFittingPython
from skyrl_verifiers.environments.releases import OF_ANOTHER_V1, V1, plausible_releases, would_repeat
from skyrl_verifiers.environments.virtualenv import Package
from skyrl_verifiers.environments.writable import was_refused_beside_code
from skyrl_verifiers.errors import UserError
from skyrl_verifiers.reporter import Reporter
from skyrl_verifiers.worker.wire import TrialResult

# How uv words a download that failed for the network, and not for what was asked.
UNREACHABLE = re.compile("Request failed after|error sending request|network timeout")
GIT_FAILED = re.compile(r"(?s) @ (?:git\+)?(\S+?)`.*Git (operation failed|executable not found)")
# In an environment's error: signs of a change in a library, and the requirement that keeps the library from before it.
HELD_BACK = {
    r"Repository id must be 'namespace/name'": "huggingface-hub<1.16",  # A dataset's old name, such as gsm8k.
    r"RecursionError.*/dill/": "huggingface-hub<1",  # `datasets` cannot hash a function that calls hf_hub_download.
    r"No module named 'mcp\.server\.fastmcp'": "mcp<2",
}


def fit(
    environment: Environment, package: Package, releases: list[str], args: dict[str, Any], reporter: Reporter
) -> Environment:
    """Try each of `releases` in turn. What no release would supply, such as a key or a download, ends the search."""
    build = environment.build
    assert build is not None
    trials: dict[str, TrialResult] = {}
    loaded: dict[str, Environment] = {}
    packages: dict[str, Package] = {}
    waiting, note = list(releases), None
    while waiting:
        release = waiting.pop(0)
        packages[release] = package
        if note:
            reporter.note(note)
        try:
            with reporter.progress(f"Trying {release}"):
                virtualenv.complete(build, package, release)
                loaded[release], trial = _try(environment, package.modules, args)
        except virtualenv.UvError as error:
            _stop_if_unreachable(environment.name, release, error)
            trials[release] = TrialResult(f"It cannot be installed. uv says: {' '.join(str(error).split())}")
            note = f"That release does not fit. {trials[release].problem}"
            continue
        except NoFittingPython as error:
            trials[release] = TrialResult(str(error))
            note = f"That release does not fit. {error}"
            continue
        except WorkerError as error:
            if cure := cure_for(environment, package, error.cause):
                environment, package, note = cure
                waiting.insert(0, release)
                continue
            files = (file for folder in environment_folders(environment) for file in source_files(folder))
            if lack := unfetched_file(error.cause, files):
                raise UserError(f"The environment '{environment.name}' cannot be used. {lack}") from error
            if error.is_final or error.is_refusal or len(releases) == 1 or lack_in(error.cause):
                raise
            loaded[release], trial = environment, TrialResult(error.cause)
        trials[release] = trial
        if trial.problem is None:
            return loaded[release]
        note = f"That release does not fit. {trial.problem}"
        waiting = [other for other in waiting if not would_repeat(trial.problem, other)]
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
        virtualenv.complete(build, packages[best], best)
    if not (trial := trials[best]).worked_around:
        reporter.warn(f"{environment.name} loads with {best}, but a trial episode did not go well. {trial.problem}")
    return loaded[best]


def cure_for(environment: Environment, package: Package, cause: str) -> tuple[Environment, Package, str] | None:
    """What to try the same release with instead, and a note that says so. Each cure is given once."""
    if not environment.writes_beside_code and was_refused_beside_code(environment, cause):
        note = "It writes beside its code, so it will run from a copy of its files in the store."
        return replace(environment, writes_beside_code=True), package, note
    for sign, requirement in HELD_BACK.items():
        if requirement not in package.held_back and re.search(sign, cause):
            note = f"It may need an earlier library, so it gets {requirement}. Its error was: {cause}"
            return environment, replace(package, held_back=(*package.held_back, requirement)), note
    return None


def _stop_if_unreachable(name: str, release: str, error: virtualenv.UvError) -> None:
    """Moving on would meet the same, or settle for an older release than need be."""
    if repository := GIT_FAILED.search(str(error)):
        raise UserError(
            f"The environment '{name}' cannot be installed. It needs a package from {repository[1]}: check that git "
            f"is installed, and can fetch that on this machine.\nuv says:\n{error}"
        ) from error
    if UNREACHABLE.search(str(error)):
        advice = "Check the network, and install again."
        raise UserError(f"A download for {release} failed. uv says:\n{error}\n{advice}") from error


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
