"""A trained model, and what `export` and `chat` must know to prompt it as its run did."""

from dataclasses import asdict, dataclass, field, fields
from pathlib import Path

from skyrl_verifiers.commands.evaluate.models import Weights, weights_of_run
from skyrl_verifiers.commands.inputs.resume import stored_settings, with_saved_template
from skyrl_verifiers.config.resolve import resolve
from skyrl_verifiers.config.schema import RunConfig
from skyrl_verifiers.files import read_record, write_record
from skyrl_verifiers.runs.folder import RunFolder
from skyrl_verifiers.runs.opening import shared_opening

USAGE_FILE, FORMAT_VERSION = "skyvf.json", 1


@dataclass(frozen=True)
class Prompting:
    """What a chat template has no place for."""

    system_prompt: str | None = None
    temperature: float = 0.0
    stop: list[str] = field(default_factory=list)

    def save(self, folder: Path) -> None:
        write_record(folder / USAGE_FILE, FORMAT_VERSION, asdict(self))


def prompting_of_export(folder: Path) -> Prompting:
    record = read_record(folder / USAGE_FILE, FORMAT_VERSION) if (folder / USAGE_FILE).is_file() else {}
    return Prompting(**{known.name: record[known.name] for known in fields(Prompting) if known.name in record})


def prompting_of_run(run: RunFolder, cfg: RunConfig) -> Prompting:
    sampling = cfg.generator.eval_sampling_params
    return Prompting(shared_opening(run).system_prompt, sampling.temperature, list(sampling.stop or ()))


def config_of(run: RunFolder) -> RunConfig:
    """No environment is played, so none of its keys need be at hand."""
    start = run.read_start()
    needed = {key: value for key, value in start["settings"].items() if not key.startswith(("env.", "judge."))}
    return resolve(with_saved_template(stored_settings(run, start | {"settings": needed}), run))


@dataclass(frozen=True)
class TrainedModel:
    run: RunFolder
    cfg: RunConfig
    weights: Weights


def trained_model(run: RunFolder, checkpoint: str, notes: list[str], adapter: bool = False) -> TrainedModel:
    cfg = config_of(run)
    return TrainedModel(run, cfg, weights_of_run(run, cfg, checkpoint, notes, adapter))
