"""Complete a virtualenv with the newest Verifiers release under which its environment really plays."""

from dataclasses import replace
from typing import Any

from skyrl_verifiers.errors import UserError
from skyrl_verifiers.reporter import Reporter
from skyrl_verifiers.store import virtualenv
from skyrl_verifiers.store.environment import Environment
from skyrl_verifiers.store.process import JobError, inspecting
from skyrl_verifiers.store.releases import NOT_A_MISMATCH
from skyrl_verifiers.worker.wire import SCORER_FAILED


def fit(
    environment: Environment,
    requirements: list[str],
    modules: list[str],
    releases: list[str],
    args: dict[str, Any],
    reporter: Reporter,
) -> Environment:
    """Try each of `releases` in turn. A missing key or download ends the search, as no release would supply it."""
    problems: dict[str, str] = {}

    def attempt(release: str) -> tuple[Environment, str | None]:
        assert environment.build is not None
        with reporter.progress(f"Trying {release}", total=3) as advance:
            virtualenv.lock(environment.build, [*requirements, release])
            advance()
            virtualenv.sync(environment.build)
            advance()
            return checked(environment, modules, args)

    for release in releases:
        try:
            fitted, problem = attempt(release)
        except virtualenv.UvError as error:
            problems[release] = f"It cannot be installed. uv says: {' '.join(str(error).split())}"
            continue
        except JobError as error:
            if error.is_final or len(releases) == 1:
                raise
            problem = error.cause
        if problem is None:
            return fitted
        if NOT_A_MISMATCH.search(problem):
            raise UserError(
                f"The environment '{environment.name}' lacks a key or a download, which no Verifiers release "
                f"would fix. Supply it and install again. {problem}"
            )
        problems[release] = problem
    # A reward may raise on the scripted reply under every release. Training counts such episodes as failed.
    for release in (release for release, problem in problems.items() if problem.startswith(SCORER_FAILED)):
        reporter.warn(
            f"{environment.name} plays with {release}, but could not score a scripted reply. {problems[release]}"
        )
        return attempt(release)[0]
    tried = "".join(f"\n  {release}: {problem}" for release, problem in problems.items())
    raise UserError(
        f"No Verifiers release that was tried runs {environment.id}:{tried}\n"
        "Fix the environment or its dependencies, or name another release with --verifiers."
    )


def checked(environment: Environment, modules: list[str], args: dict[str, Any]) -> tuple[Environment, str | None]:
    """Import the environment in its own process and, if it is a classic one, play a task. Also returns what failed."""
    with inspecting(environment, modules) as worker:
        found = worker.description
        problem = worker.probe(args) if found["api"] == "classic" else None
    return replace(environment, module=found["module"], api=found["api"], verifiers=found["verifiers"]), problem
