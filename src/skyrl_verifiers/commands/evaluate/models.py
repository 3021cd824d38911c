"""What `--model` stands for: a model, an adapter, a run or a part of one. And how each is loaded."""

import warnings
from dataclasses import dataclass, replace
from pathlib import Path

from peft import PeftConfig, PeftModel
from transformers import PreTrainedTokenizerBase
from transformers.utils import find_adapter_config_file

from skyrl_verifiers.backends.adapters import ADAPTER_CONFIG, BASE_FOLDER, merged
from skyrl_verifiers.backends.local.backend import load_policy
from skyrl_verifiers.backends.local.learner import Learner
from skyrl_verifiers.backends.local.network import LanguageModel
from skyrl_verifiers.backends.local.state import STATE_FILE
from skyrl_verifiers.backends.ray.export import adapter_folder
from skyrl_verifiers.buckets import BucketPath, on_disk
from skyrl_verifiers.commands.inputs.models import ADAPTER_KEY, tokenizer_at
from skyrl_verifiers.config.schema import RunConfig
from skyrl_verifiers.errors import UserError, describe
from skyrl_verifiers.files import absolute
from skyrl_verifiers.runs.best import best_folders, best_step
from skyrl_verifiers.runs.checkpoints import MARKER, checkpoints_at
from skyrl_verifiers.runs.folder import RunFolder
from skyrl_verifiers.runs.held_out import evaluations_in

# As deep as exports/global_step_N/policy.
DEEPEST_IN_RUN = 3


@dataclass(frozen=True)
class Weights:
    kind: str
    """model, adapter or checkpoint."""
    path: str
    base: str | None = None
    """The model that an adapter or a checkpoint is put on."""
    step: int | None = None
    """If they were chosen among a run's."""


def run_holding(name: str) -> RunFolder | None:
    path = absolute(name)
    folders = [path, *path.parents[:DEEPEST_IN_RUN]] if path.is_dir() else []
    return next((RunFolder(folder) for folder in folders if (folder / "run.json").is_file()), None)


def weights_named(name: str, base: str | None) -> Weights:
    """`base` takes the place of the model that an adapter names."""
    folder = absolute(name)
    path = str(folder) if folder.exists() else name
    if folder.is_file():
        raise UserError(f"{folder} is a file. Give --model the folder that holds it.")
    if (folder / MARKER).is_file() and base:
        return _checkpoint(folder, base)
    try:
        adapter = find_adapter_config_file(path)
    except (OSError, ValueError):  # Loading it as a model will say what is wrong.
        adapter = None
    if adapter is None:
        return Weights("model", path)
    if not base and (folder / BASE_FOLDER).is_dir():  # The adapter names it by a path, and may have moved.
        base = str(folder / BASE_FOLDER)
    try:
        base = base or PeftConfig.from_pretrained(str(Path(adapter).parent)).base_model_name_or_path
    except (ValueError, TypeError, KeyError) as error:
        raise UserError(f"{adapter} cannot be read ({describe(error)}). Restore it.") from error
    if not base:
        raise UserError(f"The adapter {path} does not name its model. Give that as trainer.policy.model.path.")
    return Weights("adapter", path, base)


def weights_of_run(run: RunFolder, cfg: RunConfig, checkpoint: str, notes: list[str], adapter: bool = False) -> Weights:
    """`checkpoint` is last or best. With `adapter`, weights that are not merged come first."""
    rows, base = run.read_metrics(), cfg.trainer.policy.model.path
    checkpoints, kept = checkpoints_at(cfg.trainer.ckpt_path), best_folders(run)
    # A run that was extended and then stopped still has the model of its first end, so that is not enough.
    final = rows[-1]["step"] if rows and run.status() == "finished" else None
    if cfg.trainer.max_training_steps == 0 and not any(row["step"] for row in rows):  # A warm start alone.
        return Weights("model", str(run.model) if run.model.is_dir() else base, step=0)

    def at(step: int) -> Weights | None:
        ended = step == final and run.model.is_dir()
        own_adapter = adapter_folder(Path(cfg.trainer.export_path), run.path)
        if step == final and adapter and (own_adapter / ADAPTER_CONFIG).is_file():
            return Weights("adapter", str(own_adapter), base, step)
        if step in kept.steps():
            return replace(weights_named(str(kept.folder(step)), base), step=step)
        if (adapter or not ended) and (checkpoints.folder(step) / MARKER).is_file():
            checkpoints.check_owner(run.read_start()["run_id"])
            return replace(_checkpoint(checkpoints.folder(step), base), step=step)
        return Weights("model", str(run.model), step=step) if ended else None

    if checkpoint == "last":
        if weights := (final and at(final)) or ((latest := checkpoints.latest()) and at(latest.step)):
            if weights.step != final:
                notes.append(f"The run has no final model, so this is its checkpoint of step {weights.step}.")
            return weights
        raise UserError(
            f"The run {run.path} has neither a final model nor a whole checkpoint. Finish it with `skyvf train "
            f"--resume`, or take the model that it began with: {base}."
        )
    if (best := best_step(run, evaluations_in(rows))) is None:
        raise UserError(f"The run {run.path} has no evaluation to pick a best step by. Leave --checkpoint out.")
    if best.step == 0:
        notes.append(best.note)
        initial = cfg.trainer.policy.model.lora.init_adapter_path
        return Weights("adapter", initial, base, 0) if initial else Weights("model", base, step=0)
    if weights := at(best.step):
        return weights
    if kept.steps() and (weights := at(kept.steps()[-1])):
        notes.append(f"Step {best.step} scored best, but its weights were not saved. This is step {weights.step}.")
        return weights
    raise UserError(
        f"Step {best.step} scored best, but the run does not have its weights: it kept no checkpoints, was killed "
        "first, or was made by an earlier release. Leave --checkpoint out."
    )


def _checkpoint(folder: Path | BucketPath, base: str) -> Weights:
    if not (folder / "policy" / STATE_FILE).is_file():
        raise UserError(
            f"{folder} is cut into shards for GPUs, and only `skyvf train --resume` reads it. Finish the run, or take "
            "--checkpoint best, or a folder that trainer.hf_save_interval saved in exports/."
        )
    return Weights("checkpoint", str(folder), base)


def load_tokenizer_of(weights: Weights, cfg: RunConfig) -> PreTrainedTokenizerBase:
    own = weights.kind == "model" or (Path(weights.path) / "tokenizer_config.json").is_file()
    if weights.base and not own:
        return tokenizer_at(weights.base, cfg)
    tokenizer = tokenizer_at(weights.path, cfg, "--model")
    tokenizer.name_or_path = weights.base or weights.path  # Where the generation config is.
    return tokenizer


def load_weights(weights: Weights, cfg: RunConfig) -> LanguageModel:
    role = cfg.trainer.policy
    # Only a checkpoint holds an adapter of the config's shape.
    lora = role.model.lora if weights.kind == "checkpoint" else replace(role.model.lora, rank=0)
    role.model = replace(role.model, path=weights.base or weights.path, lora=lora)
    policy = load_policy(cfg)
    if weights.kind == "checkpoint":
        with on_disk(f"{weights.path}/policy") as folder:
            Learner(policy, cfg.trainer, role.optimizer_config, 1).load(folder)
    return _with_adapter(policy, weights) if weights.kind == "adapter" else policy


def _with_adapter(policy: LanguageModel, weights: Weights) -> LanguageModel:
    try:
        with warnings.catch_warnings():
            # PEFT would go on, and the model would be scored without its adapter.
            warnings.filterwarnings("error", ".*missing adapter keys")
            adapted = PeftModel.from_pretrained(policy.model, weights.path, torch_device="cpu")
        return LanguageModel(merged(adapted), policy.compute, policy.vision)
    except Exception as error:  # The kind depends on the adapter's method, and on what is wrong with its file.
        reason = " ".join(str(error).split())[:300]
        raise UserError(
            f"The adapter {weights.path} cannot be put on {weights.base}. {reason}\nSet trainer.policy.model.path to "
            "the model that it was trained on."
        ) from error


def refuse_initial_adapter(cfg: RunConfig) -> None:
    """Only SkyRL's workers load it, so the local engine would play the model without it."""
    if cfg.trainer.policy.model.lora.init_adapter_path:
        raise UserError(
            f"The local engine cannot load {ADAPTER_KEY}. Leave that key out, and give a model into which the adapter "
            "is merged."
        )
