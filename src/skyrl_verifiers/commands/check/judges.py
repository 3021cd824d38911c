"""Say which other models an environment calls, before any of them is paid."""

import json
import re

from skyrl_verifiers.environments.install import find_installed
from skyrl_verifiers.environments.process import WorkerError, inspecting
from skyrl_verifiers.environments.store import Store
from skyrl_verifiers.environments.variables import code_and_arguments
from skyrl_verifiers.reporter import Reporter
from skyrl_verifiers.runs.inputs import RunInputs

# A trial takes a worker's start, so an environment with none of these words is spared it.
MAY_CALL_A_MODEL = re.compile(r"(?i:openai|anthropic|llm|completions|base_url|_model\b)|Judge|\"judges\"")


def models_called(inputs: RunInputs, reporter: Reporter) -> list[str]:
    found: list[str] = []
    for task in inputs.data.one_of_each_environment():
        args = json.loads(task.env_args or "{}")
        environment = find_installed(Store(), task.environment, reporter, args)
        if environment.kind != "bundled" and MAY_CALL_A_MODEL.search(code_and_arguments(environment, args)):
            try:
                with reporter.progress("Looking for judges"), inspecting(environment, args=args) as worker:
                    found += worker.play_trial(args).models
            except WorkerError:  # If the real episodes meet it too, they will report it.
                reporter.warn(f"A trial episode of {environment.name} failed, so its judges are not known.")
    if models := list(dict.fromkeys(found)):
        judge = inputs.cfg.judge.model or inputs.cfg.judge.base_url
        then = (
            f"The judge {judge} will answer those calls."
            if judge
            else "The episodes that follow make those calls, and any fee is yours. To send them elsewhere, stop now "
            "and set judge.base_url or judge.model."
        )
        reporter.note(f"The environment calls {', '.join(models)}. {then}")
    return models
