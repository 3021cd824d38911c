"""The inputs of a new run, with the model from scratch and the warm start that its settings ask for."""

import secrets
from collections.abc import Callable
from functools import partial

from skyrl_verifiers.backends.base import Backend
from skyrl_verifiers.backends.local.supervised import imitate_locally
from skyrl_verifiers.buckets import is_url
from skyrl_verifiers.commands.inputs.data import Silent
from skyrl_verifiers.commands.inputs.data_files import with_data_paths, with_own_copies
from skyrl_verifiers.commands.inputs.models import with_absolute_paths, with_trained_history
from skyrl_verifiers.commands.inputs.run import fetch_tokenizer, run_inputs
from skyrl_verifiers.commands.plan import fitted_to_memory
from skyrl_verifiers.commands.warm_start.sources import gather
from skyrl_verifiers.commands.warm_start.stage import (
    asks_for_warm_start,
    refit_scratch_model,
    warm_started,
    with_scratch_model,
)
from skyrl_verifiers.config.resolve import resolve
from skyrl_verifiers.config.settings import Settings
from skyrl_verifiers.config.warm_start import SCRATCH
from skyrl_verifiers.environments.store import Store
from skyrl_verifiers.errors import UserError
from skyrl_verifiers.files import absolute
from skyrl_verifiers.reporter import Reporter
from skyrl_verifiers.rollout.sandbox_check import check_sandboxes
from skyrl_verifiers.runs.folder import RunFolder
from skyrl_verifiers.runs.inputs import RunInputs
from skyrl_verifiers.trainer.task_source import require_mutation


def new_run_inputs(
    settings: Settings, run: RunFolder, reporter: Reporter, backend_of: Callable[[RunInputs], Backend] | None = None
) -> RunInputs:
    """Without `backend_of` this is a rehearsal, which is warmed on one device and pays no teacher."""
    settings = with_trained_history(with_absolute_paths(settings)).updated({"run_dir": str(run.path)}, chosen=False)
    cfg = resolve(settings)
    options, from_scratch = cfg.warm_start, cfg.trainer.policy.model.path == SCRATCH
    warms = asks_for_warm_start(settings, options, reporter)
    if cfg.trainer.max_training_steps == 0 and not warms:
        raise UserError(
            "trainer.max_training_steps is 0, and there is no warm start. Raise it, or set warm_start.data."
        )
    if warms and options.data and not absolute(options.data).exists():
        raise UserError(f"{absolute(options.data)} does not exist. Correct warm_start.data.")
    if warms and options.teacher.base_url and not backend_of:
        reporter.warn("The teacher is not asked, so this is the model before its warm start.")
        warms = False
    if cfg.env.id:
        Store().resolve(cfg.env.id)  # A mistyped name need not wait for a download.
    if from_scratch:  # Its tokenizer is fitted to the tasks.
        settings = with_scratch_model(with_data_paths(settings, run.data, reporter), reporter)
        tokenizer = fetch_tokenizer(resolve(settings), reporter)
    else:
        tokenizer = fetch_tokenizer(cfg, reporter)
        settings = with_data_paths(settings, run.data, reporter)
    if backend_of and is_url(cfg.trainer.ckpt_path):  # Only the run folder outlives this machine.
        settings = with_own_copies(settings, run.data)
    inputs = run_inputs(secrets.token_hex(8), settings, tokenizer, reporter)
    if backend_of:
        inputs = fitted_to_memory(inputs, reporter)
    if cfg.curriculum.name == "accel":
        require_mutation(inputs.data.train, reporter)
    if not warms:
        return inputs
    if backend_of:  # A warm start can take hours, so whatever would refuse the run is asked first.
        backend_of(inputs).check()
    if options.teacher.base_url:
        check_sandboxes(inputs.data.train.one_of_each_environment(), inputs.cfg, Silent())
    material = gather(inputs, run, reporter)
    if from_scratch and options.source:
        refit_scratch_model(inputs.cfg, material)
        inputs = run_inputs(inputs.run_id, inputs.settings, fetch_tokenizer(inputs.cfg, Silent()), Silent())
    imitate = backend_of(inputs).imitate if backend_of else partial(imitate_locally, inputs.cfg)
    warmed = warm_started(inputs, material, imitate, run, reporter)
    inputs = run_inputs(inputs.run_id, warmed, inputs.tokenizer, Silent())  # What there is to say has been said.
    run.write_start(inputs.record())  # From here on the run can be resumed, even if RL does not start.
    return inputs
