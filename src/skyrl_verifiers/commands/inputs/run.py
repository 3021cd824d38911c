"""Settle what a run will do: its tokenizer, its tasks and its final config. No weights are loaded here."""

import json
import math
from dataclasses import replace
from typing import Any

from transformers import PreTrainedTokenizerBase

from skyrl_verifiers.commands.inputs.data import load_data
from skyrl_verifiers.commands.inputs.images import with_images_settled
from skyrl_verifiers.commands.inputs.models import format_of, load_tokenizer
from skyrl_verifiers.commands.inputs.teacher import check_teacher
from skyrl_verifiers.config import placement
from skyrl_verifiers.config.architecture import fitted_to_models
from skyrl_verifiers.config.derive import BATCH, MINI_BATCHES
from skyrl_verifiers.config.resolve import resolve
from skyrl_verifiers.config.schema import RunConfig
from skyrl_verifiers.config.settings import RENDERER, Settings
from skyrl_verifiers.environments.install import find_installed
from skyrl_verifiers.environments.store import Store
from skyrl_verifiers.errors import UserError, count
from skyrl_verifiers.reporter import Reporter
from skyrl_verifiers.runs.inputs import RunInputs

# Batches for one step, if dynamic sampling has no limit of its own.
UNLIMITED_RESAMPLING = 1000
# The asynchronous trainer has no such limit, so this many batches a step is all that ends a run that keeps no group.
ASYNCHRONOUS_RESAMPLING = 30


def fetch_tokenizer(cfg: RunConfig, reporter: Reporter) -> PreTrainedTokenizerBase:
    with reporter.progress(f"Fetching {cfg.trainer.policy.model.path}"):
        return load_tokenizer(cfg)


def run_inputs(
    run_id: str,
    settings: Settings,
    tokenizer: PreTrainedTokenizerBase,
    reporter: Reporter,
    start: dict[str, Any] | None = None,
) -> RunInputs:
    cfg = resolve(settings)
    check_teacher(cfg, tokenizer, reporter)
    settings = fitted_to_models(settings, cfg)
    chat = format_of(tokenizer, cfg)
    if cfg.rollout.renderer != chat.name:  # Pinned, so that a resumed run parses alike. `auto` is nobody's choice.
        unchosen = (keys - {RENDERER} for keys in (settings.chosen, settings.among_saved))
        settings = Settings({**settings.values, RENDERER: chat.name}, *unchosen)
    cfg = resolve(settings)
    data = load_data(cfg, chat, reporter, start)
    settings = with_images_settled(settings, cfg, data.train, data.validation)
    cfg = resolve(settings)
    if len(data.train) < cfg.trainer.train_batch_size:
        settings = _with_smaller_batch(settings, cfg, len(data.train), reporter)
        cfg = resolve(settings)
    # Pinned, so that no later override can shift which tasks a step gets.
    settings = replace(
        settings, values={**settings.values, BATCH: cfg.trainer.train_batch_size}, chosen=settings.chosen | {BATCH}
    )
    _fit_run_length(cfg, settings, len(data.train) // cfg.trainer.train_batch_size, reporter)
    if not data.validation:
        cfg.trainer.eval_interval = -1
    tasks = {
        task.environment: task for part in (data.validation, data.train) for task in part.one_of_each_environment()
    }
    environments = {
        env_id: find_installed(Store(), env_id, reporter, json.loads(task.env_args)).fingerprint()
        for env_id, task in tasks.items()
    }
    return RunInputs(run_id, settings, cfg, tokenizer, data, environments)


def _with_smaller_batch(settings: Settings, cfg: RunConfig, num_tasks: int, reporter: Reporter) -> Settings:
    for_ranks = placement.task_multiple(placement.reading(cfg))
    cause = f"The run has only {count(num_tasks, 'training task')}"
    if for_ranks > num_tasks:
        raise UserError(f"{cause}, too few to share among the GPUs. Lower NUM_GPUS.", "no_tasks")
    unit = math.lcm(for_ranks, *(settings.values[key] for key in MINI_BATCHES if key in settings.chosen))
    if BATCH in settings.chosen or unit > num_tasks:
        key = BATCH if BATCH in settings.chosen else MINI_BATCHES[0]
        raise UserError(f"{cause}, too few for a batch. Lower {key}.", "no_tasks")
    size = num_tasks // unit * unit
    reporter.note(f"{cause}, so {BATCH} is {size}.")
    return settings.updated({BATCH: size})


def _most_batches_a_step(cfg: RunConfig) -> int:
    resampling, asynchrony = cfg.trainer.algorithm.dynamic_sampling, cfg.trainer.fully_async
    if asynchrony.enabled and asynchrony.sample_full_batch:
        return ASYNCHRONOUS_RESAMPLING
    if resampling.type is None:
        return 1
    return resampling.max_sample_batches if resampling.max_sample_batches > 0 else UNLIMITED_RESAMPLING


def _fit_run_length(cfg: RunConfig, settings: Settings, batches_an_epoch: int, reporter: Reporter) -> None:
    steps = cfg.trainer.max_training_steps
    if not steps:
        return
    if "trainer.epochs" not in settings.values:  # To SkyRL the steps are only a cap, and the epochs may run out first.
        cfg.trainer.epochs = math.ceil(steps * _most_batches_a_step(cfg) / batches_an_epoch)
    elif (possible := cfg.trainer.epochs * batches_an_epoch) < steps:
        reporter.warn(
            f"trainer.epochs ends the run after {count(possible, 'step')}. Leave it out to train for all {steps}."
        )
