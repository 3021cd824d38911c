"""Write a run's model to a folder of its own, which other programs load."""

import copy
import json
import secrets
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError

from skyrl_verifiers.backends.adapters import ADAPTER_CONFIG, BASE_FOLDER
from skyrl_verifiers.backends.ray.export import MADE_BY, save_merged
from skyrl_verifiers.commands.evaluate.models import Weights, load_tokenizer_of, load_weights, run_holding
from skyrl_verifiers.commands.inputs.models import save_chat_files
from skyrl_verifiers.commands.use.card import model_card
from skyrl_verifiers.commands.use.trained import TrainedModel, prompting_of_run, trained_model
from skyrl_verifiers.config.architecture import trusts_remote_code
from skyrl_verifiers.config.schema import RunConfig
from skyrl_verifiers.errors import RunError, UserError, describe
from skyrl_verifiers.files import locked, making_folder, write_text
from skyrl_verifiers.reporter import Reporter
from skyrl_verifiers.runs.folder import RunFolder

# The start of the name of each way to begin an adapter that also changes the weights under it.
CHANGE_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")
# These hold paths of this machine.
NOT_COPIED = shutil.ignore_patterns(MADE_BY, "warm_start.json", "README.md")


@dataclass(frozen=True)
class ExportedModel:
    folder: Path
    step: int
    base: str | None
    """The model that an adapter applies to. None for merged weights."""


def export_model(run: RunFolder, output: Path, checkpoint: str, adapter: bool, reporter: Reporter) -> ExportedModel:
    """`checkpoint` is last or best. Unless it succeeds, nothing is left in `output`."""
    run.read_start()
    with _standing_still(run):
        notes: list[str] = []
        trained = trained_model(run, checkpoint, notes, adapter)
        cfg, weights = trained.cfg, trained.weights
        for note in notes:
            reporter.warn(note)
        if adapter:
            _check_adapter(trained)
        if any(output.is_relative_to(own) for own in (run.model, run.best, cfg.trainer.ckpt_path)):
            raise UserError(f"A resumed run would delete {output}. Choose another --output.")
        with _new_folder(output) as folder, reporter.progress("Exporting the model"):
            tokenizer = load_tokenizer_of(weights, cfg)
            base = _write_adapter(weights, cfg, folder, output) if adapter else None
            if not adapter:
                _write_merged(weights, cfg, folder)
            save_chat_files(tokenizer, cfg, run, folder)
            prompting = prompting_of_run(run, cfg)
            prompting.save(folder)
            write_text(folder / "README.md", model_card(trained, prompting, folder, checkpoint == "best"))
    assert weights.step is not None
    return ExportedModel(output, weights.step, base)


def _check_adapter(trained: TrainedModel) -> None:
    lora, fix = trained.cfg.trainer.policy.model.lora, "Leave --adapter out to export the whole model."
    if lora.rank <= 0:
        raise UserError(f"This run trained all of its weights, so it has no adapter. {fix}")
    if trained.weights.kind == "model":
        cause = "That is the model that RL begins with" if trained.weights.step == 0 else "It was not kept"
        raise UserError(f"There is no adapter of step {trained.weights.step}. {cause}. {fix}")
    if lora.init_method.lower().startswith(CHANGE_THE_BASE):
        raise UserError(f"lora.init_method={lora.init_method} changed the weights under the adapter too. {fix}")


def _write_merged(weights: Weights, cfg: RunConfig, folder: Path) -> None:
    if weights.kind == "model" and run_holding(weights.path):
        _copy(weights.path, folder)
    elif weights.kind == "adapter" and cfg.backend == "gpu":
        save_merged(cfg.trainer.policy, Path(weights.path), folder, trusts_remote_code(cfg))
    else:
        load_weights(weights, _on_cpu(cfg)).export(folder)


def _write_adapter(weights: Weights, cfg: RunConfig, folder: Path, output: Path) -> str:
    """Gives the adapter's base. One that a run made, as by a warm start, exists nowhere else and so goes along."""
    if weights.kind == "checkpoint":
        load_weights(weights, _on_cpu(cfg)).save_trained(folder)
    else:
        _copy(weights.path, folder)
        (folder / "config.json").unlink(missing_ok=True)  # SkyRL adds it, and it marks a folder as a whole model.
    base = str(weights.base)
    if Path(base).is_absolute() and not Path(base).is_dir():
        raise UserError(f"The adapter applies to {base}, which is gone. Restore it, or leave --adapter out.")
    if run_holding(base):
        _copy(base, folder / BASE_FOLDER)
        base = str(output / BASE_FOLDER)
    config = json.loads((folder / ADAPTER_CONFIG).read_bytes())
    config |= {"base_model_name_or_path": base, "task_type": "CAUSAL_LM", "auto_mapping": None, "inference_mode": True}
    write_text(folder / ADAPTER_CONFIG, json.dumps(config, indent=2) + "\n")
    return base


def _copy(source: str, folder: Path) -> None:
    shutil.copytree(source, folder, ignore=NOT_COPIED, copy_function=shutil.copyfile, dirs_exist_ok=True)


def _on_cpu(cfg: RunConfig) -> RunConfig:
    cfg = copy.deepcopy(cfg)
    cfg.local.device = "cpu"
    return cfg


@contextmanager
def _standing_still(run: RunFolder) -> Iterator[None]:
    with ExitStack() as stack:
        try:
            stack.enter_context(locked(run.path, shared=True, wait=False))
        except BlockingIOError as error:
            raise UserError(
                f"The run in {run.path} is still going, and may replace its weights at any time. Wait for its end, "
                "or stop it with Ctrl-C and resume it afterwards."
            ) from error
        yield


@contextmanager
def _new_folder(output: Path) -> Iterator[Path]:
    """Yield a folder that becomes `output` if the block succeeds."""
    taken = UserError(f"{output} is in use, and nothing is overwritten. Give --output a new or empty folder.")
    if output.exists() and not (output.is_dir() and not any(output.iterdir())):
        raise taken
    with making_folder(output):
        # Inside it, since a folder that is a mount or somebody's current one cannot be replaced.
        folder = output / f".{secrets.token_hex(4)}.tmp"
        try:
            folder.mkdir()
            yield folder
            if set(output.iterdir()) != {folder}:
                raise taken
            for path in list(folder.iterdir()):
                path.rename(output / path.name)
        except (OSError, SafetensorError) as error:
            raise RunError(f"Nothing was exported to {output}. {describe(error)[-500:]}") from error
        finally:
            shutil.rmtree(folder, ignore_errors=True)
