"""Settle what a run will do: its tokenizer, its tasks and its final config. No weights are loaded here."""

import json
import math
import re
import secrets
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from skyrl_verifiers.commands.inputs.data import RunData, load_data
from skyrl_verifiers.commands.inputs.data_files import with_data_paths
from skyrl_verifiers.commands.inputs.models import format_of, load_tokenizer, trusts_remote_code, with_absolute_paths
from skyrl_verifiers.commands.warm_start.stage import warm_started, with_scratch_model
from skyrl_verifiers.config import placement
from skyrl_verifiers.config.architecture import fitted_to_models
from skyrl_verifiers.config.derive import BATCH, MINI_BATCHES, derive
from skyrl_verifiers.config.resolve import resolve
from skyrl_verifiers.config.schema import RunConfig
from skyrl_verifiers.config.settings import RENDERER, Settings, parse_overrides
from skyrl_verifiers.config.warm_start import SCRATCH
from skyrl_verifiers.environments.install import find_installed
from skyrl_verifiers.environments.store import Store
from skyrl_verifiers.errors import UserError
from skyrl_verifiers.reporter import Reporter
from skyrl_verifiers.runs.folder import RunFolder
from skyrl_verifiers.trainer.levels import require_mutation
from skyrl_verifiers.worker.keys import with_keys_exported

# With any of these changed, a resumed run would not be the same run.
FIXED_ON_RESUME = (
    "run_dir",
    "env.",
    "warm_start.",
    "scratch.",
    "curriculum.buffer_size",
    "curriculum.score",
    "curriculum.success_threshold",
    "trainer.seed",
    BATCH,
    "trainer.ckpt_path",
    "trainer.policy.model.",
    "trainer.critic.model.",
)
# Batches for one step, if dynamic sampling has no limit of its own.
UNLIMITED_RESAMPLING = 1000
# The asynchronous trainer has no such limit, so this many batches a step is all that ends a run that keeps no group.
ASYNCHRONOUS_RESAMPLING = 30
# SkyRL's checkpoints are cut for their number of ranks, and bring back the optimiser's own settings.
FIXED_ON_GPUS = re.compile(
    r"trainer\.(strategy|fully_async\.enabled|placement\.(policy|critic)_num_.*"
    r"|(policy|critic)\.(optimizer_config\.(lr|adam_betas|weight_decay)|fsdp_config\.fsdp_size))"
)


@dataclass(frozen=True)
class Plan:
    run_id: str
    settings: Settings
    cfg: RunConfig
    tokenizer: Any
    data: RunData
    environments: dict[str, str]
    """The fingerprint of each environment's source."""

    def record(self) -> dict[str, Any]:
        return {
            "run_id": self.run_id,
            "settings": self.settings.values,
            "chosen": sorted(self.settings.chosen),
            "written": sorted(self.settings.written),
            **self.data.record(),
            "environments": self.environments,
        }


def plan_new_run(
    settings: Settings, run: RunFolder, reporter: Reporter, before_warm_start: Callable[[Plan], None] = lambda _: None
) -> Plan:
    settings = with_absolute_paths(settings).updated({"run_dir": str(run.path)}, chosen=False)
    cfg = resolve(settings)
    if cfg.env.id:
        Store().resolve(cfg.env.id)  # A mistyped name need not wait for a download.
    if cfg.trainer.policy.model.path == SCRATCH:  # Its tokenizer is fitted to the tasks.
        settings = with_scratch_model(with_data_paths(settings, cfg, run, reporter), reporter)
        tokenizer = _tokenizer(resolve(settings), reporter)
    else:
        tokenizer = _tokenizer(cfg, reporter)
        settings = with_data_paths(settings, cfg, run, reporter)
    plan = _plan(secrets.token_hex(8), settings, tokenizer, reporter)
    if cfg.curriculum.name == "accel":
        require_mutation(plan.data.train, reporter)
    if not cfg.warm_start.steps:
        return plan
    before_warm_start(plan)
    warmed = warm_started(plan.settings, tokenizer, plan.data.train, reporter)
    return _plan(plan.run_id, warmed, tokenizer, Reporter())  # What there is to say has been said.


def plan_resumed_run(settings: Settings, start: dict[str, Any], reporter: Reporter) -> Plan:
    plan = _plan(start["run_id"], settings, _tokenizer(resolve(settings), reporter), reporter, start)
    for kind, fingerprint in plan.data.fingerprints().items():
        if fingerprint != start["data"][kind]:
            raise UserError(
                f"The {kind} tasks have changed since this run began, so it cannot go on. Restore the data, point "
                "data.train_data and data.val_data at a copy of it, or start a new run."
            )
    for name, fingerprint in plan.environments.items():
        if fingerprint != start["environments"].get(name):
            reporter.warn(f"{name} has changed since this run began, so its rewards may have too.")
    return plan


def stored_settings(run: RunFolder, start: dict[str, Any]) -> Settings:
    """The run's settings, with its paths put right if the folder has moved."""
    old = start["settings"]["run_dir"]

    def moved(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(moved, value))
        inside = isinstance(value, str) and f"{value}/".startswith(f"{old}/")
        return str(run.path) + value.removeprefix(old) if inside else value

    values = {key: moved(value) for key, value in start["settings"].items()}
    values |= with_keys_exported({key: value for key, value in values.items() if key.startswith("env.")})
    return Settings(values, frozenset(start["chosen"]), frozenset(start.get("written", ())))


def resumed_settings(run: RunFolder, start: dict[str, Any], overrides: list[str], notes: list[str]) -> Settings:
    """The run's settings with the overrides on top."""
    before = stored_settings(run, start)
    groups, values = parse_overrides(overrides, notes)
    in_effect = derive(before)
    for group, option in groups.items():
        if option not in ("auto", in_effect.get(group), in_effect.get(f"{group}.name")):
            raise UserError(f"A resumed run cannot switch to {group}={option}. Set single keys, or start a new run.")
    after = with_absolute_paths(before.updated(values).checked())
    for key in values:
        fixed = key.startswith(FIXED_ON_RESUME) or (
            before.values.get("backend") == "gpu" and FIXED_ON_GPUS.fullmatch(key)
        )
        pinned = key == RENDERER and key in before.values
        if (fixed or pinned) and after.values.get(key) != before.values.get(key):
            raise UserError(f"{key} cannot change when a run is resumed. Leave it out, or start a new run.")
    return after


def _tokenizer(cfg: RunConfig, reporter: Reporter) -> Any:
    with reporter.progress(f"Fetching {cfg.trainer.policy.model.path}"):
        return load_tokenizer(cfg)


def _plan(
    run_id: str, settings: Settings, tokenizer: Any, reporter: Reporter, start: dict[str, Any] | None = None
) -> Plan:
    cfg = resolve(settings)
    settings = fitted_to_models(settings, cfg, trusts_remote_code(cfg))
    chat = format_of(tokenizer, cfg)
    if cfg.rollout.renderer != chat.name:  # Pinned, so that a resumed run parses alike. `auto` is nobody's choice.
        unchosen = (keys - {RENDERER} for keys in (settings.chosen, settings.among_saved))
        settings = Settings({**settings.values, RENDERER: chat.name}, *unchosen)
    cfg = resolve(settings)
    data = load_data(cfg, chat, reporter, start)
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
    return Plan(run_id, settings, cfg, tokenizer, data, environments)


def _with_smaller_batch(settings: Settings, cfg: RunConfig, num_tasks: int, reporter: Reporter) -> Settings:
    for_ranks = placement.task_multiple(placement.reading(cfg))
    if for_ranks > num_tasks:
        raise UserError(
            f"There are only {num_tasks} training tasks, too few to share among the GPUs. Lower NUM_GPUS.", "no_tasks"
        )
    unit = math.lcm(for_ranks, *(settings.values[key] for key in MINI_BATCHES if key in settings.chosen))
    if BATCH in settings.chosen or unit > num_tasks:
        key = BATCH if BATCH in settings.chosen else MINI_BATCHES[0]
        raise UserError(f"There are only {num_tasks} training tasks, too few for a batch. Lower {key}.", "no_tasks")
    size = num_tasks // unit * unit
    reporter.note(f"There are only {num_tasks} training tasks, so {BATCH} is {size}.")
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
    if steps is None:
        return
    if "trainer.epochs" not in settings.values:  # To SkyRL the steps are only a cap, and the epochs may run out first.
        cfg.trainer.epochs = math.ceil(steps * _most_batches_a_step(cfg) / batches_an_epoch)
    elif (possible := cfg.trainer.epochs * batches_an_epoch) < steps:
        reporter.warn(f"trainer.epochs ends the run after {possible} steps. Leave it out to train for all {steps}.")
