"""The inputs of a new run, with the model from scratch and the warm start that its settings ask for."""

import secrets
from collections.abc import Callable

from skyrl_verifiers.commands.inputs.data_files import with_data_paths
from skyrl_verifiers.commands.inputs.models import with_absolute_paths, with_trained_history
from skyrl_verifiers.commands.inputs.run import fetch_tokenizer, run_inputs
from skyrl_verifiers.commands.warm_start.stage import warm_started, with_scratch_model
from skyrl_verifiers.config.resolve import resolve
from skyrl_verifiers.config.settings import Settings
from skyrl_verifiers.config.warm_start import SCRATCH
from skyrl_verifiers.environments.store import Store
from skyrl_verifiers.reporter import Reporter
from skyrl_verifiers.runs.folder import RunFolder
from skyrl_verifiers.runs.inputs import RunInputs
from skyrl_verifiers.trainer.task_source import require_mutation


def new_run_inputs(
    settings: Settings,
    run: RunFolder,
    reporter: Reporter,
    before_warm_start: Callable[[RunInputs], None] = lambda _: None,
) -> RunInputs:
    settings = with_trained_history(with_absolute_paths(settings)).updated({"run_dir": str(run.path)}, chosen=False)
    cfg = resolve(settings)
    if cfg.env.id:
        Store().resolve(cfg.env.id)  # A mistyped name need not wait for a download.
    if cfg.trainer.policy.model.path == SCRATCH:  # Its tokenizer is fitted to the tasks.
        settings = with_scratch_model(with_data_paths(settings, run.data, reporter), reporter)
        tokenizer = fetch_tokenizer(resolve(settings), reporter)
    else:
        tokenizer = fetch_tokenizer(cfg, reporter)
        settings = with_data_paths(settings, run.data, reporter)
    inputs = run_inputs(secrets.token_hex(8), settings, tokenizer, reporter)
    if cfg.curriculum.name == "accel":
        require_mutation(inputs.data.train, reporter)
    if not cfg.warm_start.steps:
        return inputs
    before_warm_start(inputs)
    warmed = warm_started(inputs.settings, tokenizer, inputs.data.train, reporter)
    return run_inputs(inputs.run_id, warmed, tokenizer, Reporter())  # What there is to say has been said.
