"""The settings and inputs of a run that is resumed, which must still be the same run."""

import re
from collections.abc import Mapping
from typing import Any

from skyrl_verifiers.commands.inputs.models import MODEL_KEYS, TEMPLATE_KEY, with_absolute_paths
from skyrl_verifiers.commands.inputs.run import fetch_tokenizer, run_inputs
from skyrl_verifiers.config.derive import BATCH, derive
from skyrl_verifiers.config.functions import is_own
from skyrl_verifiers.config.presets import is_in_effect
from skyrl_verifiers.config.resolve import resolve
from skyrl_verifiers.config.settings import RENDERER, Settings, parse_overrides
from skyrl_verifiers.config.vision import FAMILIES, IMAGES_KEY
from skyrl_verifiers.data.table_files import edits_since
from skyrl_verifiers.errors import UserError
from skyrl_verifiers.files import absolute
from skyrl_verifiers.reporter import Reporter
from skyrl_verifiers.rollout.chat.vision import model_type
from skyrl_verifiers.runs.folder import RunFolder
from skyrl_verifiers.runs.inputs import RunInputs
from skyrl_verifiers.worker.keys import with_keys_exported

# With any of these changed, a resumed run would not be the same run.
FIXED_ON_RESUME = (
    "run_dir",
    "env.",
    "warm_start.",
    "scratch.",
    IMAGES_KEY,
    "curriculum.buffer_size",
    "curriculum.score",
    "curriculum.success_threshold",
    "trainer.seed",
    BATCH,
    "trainer.ckpt_path",
    "trainer.policy.model.",
    "trainer.critic.model.",
    "trainer.teacher.model",
    "trainer.algorithm.opd.use_task_reward",
)
# SkyRL's checkpoints are cut for their number of ranks, and bring back the optimiser's own settings.
FIXED_ON_GPUS = re.compile(
    r"trainer\.(strategy|fully_async\.enabled|placement\.(policy|critic)_num_.*"
    r"|(policy|critic)\.(optimizer_config\.(lr|adam_betas|weight_decay)|fsdp_config\.fsdp_size))"
)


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
    if model_type(values.get(MODEL_KEYS[0]) or "") in FAMILIES:
        values.setdefault(IMAGES_KEY, False)  # A run that does not say began before images, on text alone.
    return Settings(values, frozenset(start["chosen"]), frozenset(start.get("written", ())))


def with_saved_template(stored: Settings, run: RunFolder) -> Settings:
    """If the file of the run's chat template has gone, its models were still saved with the text."""
    template, name = stored.values.get(TEMPLATE_KEY), "chat_template.jinja"
    if not template or stored.values.get("generator.chat_template.source") != "file" or absolute(template).exists():
        return stored
    saved = next((file for file in (run.model / name, *run.best.glob(f"*/{name}")) if file.is_file()), None)
    return stored.updated({TEMPLATE_KEY: str(saved)}, chosen=False) if saved else stored


def resumed_settings(run: RunFolder, start: dict[str, Any], overrides: list[str], notes: list[str]) -> Settings:
    """The run's settings with the overrides on top."""
    before = stored_settings(run, start)
    groups, values = parse_overrides(overrides, notes)
    in_effect = derive(before)
    for group, option in groups.items():
        if is_own(option) and is_own(in_effect.get(f"{group}.name")):  # Its file may have moved.
            continue
        is_named = option in ("auto", in_effect.get(group), in_effect.get(f"{group}.name"))
        if not (is_named or is_in_effect(group, option, in_effect)):
            raise UserError(f"A resumed run cannot switch to {group}={option}. Set single keys, or start a new run.")
    after = with_absolute_paths(before.updated(values).checked())
    _require_same_judge(before.values, after.values)
    for key in values:
        fixed = key.startswith(FIXED_ON_RESUME) or (
            before.values.get("backend") == "gpu" and FIXED_ON_GPUS.fullmatch(key)
        )
        pinned = key == RENDERER and key in before.values
        if (fixed or pinned) and after.values.get(key) != before.values.get(key):
            raise UserError(f"{key} cannot change when a run is resumed. Leave it out, or start a new run.")
    return after


def _require_same_judge(before: Mapping[str, Any], after: Mapping[str, Any]) -> None:
    """The judge's model is a part of the reward. Its address is not, if the model is named."""
    (model, url), (new_model, new_url) = (
        (one.get("judge.model"), one.get("judge.base_url")) for one in (before, after)
    )
    if url and not model and new_url:
        if new_url != url and not new_model:
            raise UserError(
                "The run's judge was whichever model judge.base_url served, and another server may have another. To "
                "move it, also give that model's name in judge.model."
            )
    elif new_model != model or (not model and new_url != url):
        key = "judge.model" if new_model != model else "judge.base_url"
        raise UserError(f"{key} cannot change when a run is resumed. Leave it out, or start a new run.")


def resumed_run_inputs(settings: Settings, start: dict[str, Any], reporter: Reporter) -> RunInputs:
    inputs = run_inputs(start["run_id"], settings, fetch_tokenizer(resolve(settings), reporter), reporter, start)
    for kind, fingerprint in inputs.data.fingerprints().items():
        if fingerprint != start["data"][kind]:
            raise UserError(
                f"The {kind} tasks have changed since this run began, so it cannot go on. Restore the data, point "
                "data.train_data and data.val_data at a copy of it, or start a new run."
            )
    for name, fingerprint in inputs.environments.items():
        if fingerprint != start["environments"].get(name):
            reporter.warn(f"{name} has changed since this run began, so its rewards may have too.")
    for edit in edits_since(start.get("table_files", {})):
        reporter.warn(edit)
    return inputs
