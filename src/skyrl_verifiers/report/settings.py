"""A run's config as the page shows it: flat, as text, and without secrets."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Any

import yaml

from skyrl_verifiers.errors import UserError
from skyrl_verifiers.files import read_record, read_text
from skyrl_verifiers.report.sizes import Record, label, within
from skyrl_verifiers.runs.folder import FORMAT_VERSION, RunFolder
from skyrl_verifiers.secrets import HIDDEN, Redactor, known_secrets, map_texts, secrets_among, without_secrets

OWN_FOLDER = "RUN_DIR"
LONGEST_VALUE = 500
MODEL, SEED, WARM_STEPS = "trainer.policy.model.path", "trainer.seed", "warm_start.steps"
REPLY_LENGTHS = tuple(f"generator.{phase}sampling_params.max_generate_length" for phase in ("", "eval_"))
TRAINING_TASKS, ENVIRONMENT_CODE, REWARD_CODE = "training tasks", "environment's code", "reward's code"
LOST = "not known, as warm_start/warm_start.json cannot be read"
MAIN_KEYS = (
    MODEL,
    "backend",
    "trainer.algorithm.advantage_estimator",
    "trainer.algorithm.policy_loss_type",
    "trainer.policy.optimizer_config.lr",
    "trainer.train_batch_size",
    "generator.n_samples_per_prompt",
    "generator.sampling_params.max_generate_length",
    "generator.sampling_params.temperature",
    SEED,
)
MAIN_GROUPS = ("env.id", "env.args", "env.mix", "env.validation", "algo.name", "filter.name", "curriculum.name")
UNSET = ("null", "{}", "[]", "none", "random")


@dataclass(frozen=True)
class ShownSettings:
    values: dict[str, str] = field(default_factory=dict)
    hide: Redactor = field(default_factory=Redactor)
    """It also knows the config's own secrets, which an error or an episode may repeat."""
    warmed: bool = False
    """Whether the run began with a warm start."""
    written: frozenset[str] = frozenset()
    """The keys that the user set."""
    by_chance: frozenset[str] = frozenset()
    """The keys that were derived from the warm start's episodes, and so may differ between seeds."""
    fingerprints: dict[str, str] = field(default_factory=dict)
    """Of what the config only names: the training tasks, and the code."""

    @property
    def known(self) -> bool:
        return bool(self.values) and self.values.get(WARM_STEPS) != LOST

    def wrote(self, key: str) -> bool:
        return any(f"{key}.".startswith(f"{one}.") for one in self.written)

    def sets(self, key: str) -> bool:
        """Whether it has the key on purpose, and not just because its release has such a key."""
        return key in self.values and (not self.written or self.wrote(key) or key.startswith("env.args."))


def read_settings(run: RunFolder) -> ShownSettings:
    """Paths inside the run's folder start with RUN_DIR, so that two runs do not differ by them."""
    try:
        config = yaml.safe_load(read_text(run.config))
    except (UserError, yaml.YAMLError):
        return ShownSettings()
    if not isinstance(config, dict):
        return ShownSettings()
    leaves, start = dict(_leaves(config, "")), _record(run.path / "run.json")
    folder, written = leaves.get("run_dir"), frozenset(start.get("written", start.get("chosen", ())))
    by_chance: set[str] = set()
    if warmed := leaves.get(MODEL) == f"{folder}/{run.warm_start.name}":
        record = _record(run.warm_start / "warm_start.json")
        config = _before_warm_start(config, record, run)
        counts_epochs = record.get("epochs") or record.get("source", "oracle") != "oracle"
        by_chance = {*REPLY_LENGTHS, *([WARM_STEPS] if counts_epochs else [])} - written
        by_chance -= set(REPLY_LENGTHS) if REPLY_LENGTHS[0] in written else set()
    hide = Redactor(known_secrets() | dict.fromkeys(secrets_among(config), HIDDEN))
    values = {}
    for key, value in _leaves(without_secrets(config), ""):
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
        if isinstance(folder, str) and folder:
            text = text.replace(f"{folder}/", f"{OWN_FOLDER}/")
        if key != "run_dir":
            values[label(key)] = _shortened(hide(text))
    return ShownSettings(values, hide, warmed, written, frozenset(by_chance), _fingerprints(start))


def _before_warm_start(config: dict[str, Any], record: Mapping[str, Any], run: RunFolder) -> dict[str, Any]:
    """The saved config starts from the warmed model, and asks for no warm start. The record has what was asked for."""
    options = config.get("warm_start") or {}
    if "model" not in record:
        return config | {"warm_start": options | {"steps": LOST}}
    warmed, model = f"{config['run_dir']}/{run.warm_start.name}", str(record["model"])
    if PurePath(model).name == "scratch" and (run.path / "scratch").is_dir():  # The folder may have moved since.
        model = f"{OWN_FOLDER}/scratch"
    asked = {name: record[name] for name in ("steps", "epochs", "data", "teacher") if name in record}
    restored: dict[str, Any] = map_texts(config, lambda _, text: model if text == warmed else text)
    return restored | {"warm_start": options | asked}


def _record(path: Path) -> dict[str, Any]:
    try:
        return read_record(path, FORMAT_VERSION)
    except UserError:
        return {}


def _fingerprints(start: Mapping[str, Any]) -> dict[str, str]:
    found = {TRAINING_TASKS: start.get("data", {}).get("training")}
    for name, key in ((ENVIRONMENT_CODE, "environments"), ("own code", "functions")):
        found[name] = sorted(map(str, start[key].values())) if key in start else None
    if "table_files" in start:  # The table itself counts by the tasks that came from it.
        found[REWARD_CODE] = sorted(digest for file, digest in start["table_files"].items() if file.endswith(".py"))
    return {name: _digest(str(value)) for name, value in found.items() if value is not None}


def _shortened(text: str) -> str:
    """Two values that differ only in what is cut off must still differ."""
    return text if len(text) <= LONGEST_VALUE else f"{label(text, LONGEST_VALUE)} ({_digest(text)})"


def _digest(text: str) -> str:
    return hashlib.blake2b(text.encode(errors="backslashreplace"), digest_size=4).hexdigest()


def table(runs: Sequence[ShownSettings], room: int) -> Record:
    """A row for each key: those that differ, the main ones, and then the rest. Runs that agree share one value."""
    known = [run for run in runs if run.values]
    rows = []
    for key in dict.fromkeys(key for run in known for key in (*MAIN_KEYS, *run.values) if key in run.values):
        if len({run.values.get(key) for run in known}) > 1:
            rows.append({"key": key, "kind": "differs", "values": [run.values.get(key) for run in runs]})
        else:
            value = known[0].values[key]
            main = key in MAIN_KEYS or (key.startswith(MAIN_GROUPS) and value not in UNSET)
            main |= key == WARM_STEPS and known[0].warmed
            rows.append({"key": key, "kind": "main" if main else "other", "values": [value]})
    kept = within(sorted(rows, key=lambda row: ("differs", "main", "other").index(str(row["kind"]))), room)
    return {"rows": kept, "omitted": len(rows) - len(kept)}


def _leaves(tree: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        if isinstance(value, dict) and value:
            yield from _leaves(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value
