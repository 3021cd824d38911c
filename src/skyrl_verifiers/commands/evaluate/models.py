"""What `--model` stands for: a model, an adapter, a run or a part of one. And how each is loaded."""

import warnings
from dataclasses import dataclass, replace
from pathlib import Path

from peft import PeftConfig, PeftModel
from transformers import PreTrainedTokenizerBase
from transformers.utils import find_adapter_config_file

from skyrl_verifiers.backends.local.backend import load_policy
from skyrl_verifiers.backends.local.learner import STATE_FILE, Learner
from skyrl_verifiers.backends.local.network import LanguageModel
from skyrl_verifiers.commands.inputs.models import ADAPTER_KEY, tokenizer_at
from skyrl_verifiers.config.schema import RunConfig
from skyrl_verifiers.errors import UserError, describe
from skyrl_verifiers.files import absolute
from skyrl_verifiers.runs.checkpoints import MARKER, Checkpoints
from skyrl_verifiers.runs.folder import RunFolder

# As deep as exports/global_step_N/policy.
DEEPEST_IN_RUN = 3


@dataclass(frozen=True)
class Weights:
    kind: str
    """model, adapter or checkpoint."""
    path: str
    base: str | None = None
    """The model that an adapter or a checkpoint is put on."""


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
    try:
        base = base or PeftConfig.from_pretrained(str(Path(adapter).parent)).base_model_name_or_path
    except (ValueError, TypeError, KeyError) as error:
        raise UserError(f"{adapter} cannot be read ({describe(error)}). Restore it.") from error
    if not base:
        raise UserError(f"The adapter {path} does not name its model. Give that as trainer.policy.model.path.")
    return Weights("adapter", path, base)


def latest_weights(run: RunFolder, cfg: RunConfig) -> Weights:
    """A run that was extended and then stopped still has the model of its first end, so that is not enough."""
    if run.status() == "finished" and run.model.is_dir():
        return Weights("model", str(run.model))
    checkpoints = Checkpoints(Path(cfg.trainer.ckpt_path))
    checkpoints.check_owner(run.read_start()["run_id"])
    if latest := checkpoints.latest():
        return _checkpoint(checkpoints.folder(latest.step), cfg.trainer.policy.model.path)
    raise UserError(
        f"The run {run.path} has neither a final model nor a whole checkpoint. Finish it with `skyvf train --resume`, "
        f"or score the model that it began with: --model {cfg.trainer.policy.model.path}."
    )


def _checkpoint(folder: Path, base: str) -> Weights:
    if not (folder / "policy" / STATE_FILE).is_file():
        raise UserError(
            f"{folder} is cut into shards for GPUs, and only `skyvf train --resume` reads it. Finish the run, or give "
            "--model a folder that trainer.hf_save_interval saved in exports/."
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
        Learner(policy, cfg.trainer, role.optimizer_config, 1).load(Path(weights.path) / "policy")
    return _with_adapter(policy, weights) if weights.kind == "adapter" else policy


def _with_adapter(policy: LanguageModel, weights: Weights) -> LanguageModel:
    try:
        with warnings.catch_warnings():
            # PEFT would go on, and the model would be scored without its adapter.
            warnings.filterwarnings("error", ".*missing adapter keys")
            adapted = PeftModel.from_pretrained(policy.model, weights.path, torch_device="cpu")
        return LanguageModel(adapted.merge_and_unload(), policy.compute)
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
