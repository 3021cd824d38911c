"""A run's config as the page shows it: flat, as text, and without secrets."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from skyrl_verifiers.report.sizes import Record, label, within
from skyrl_verifiers.secrets import HIDDEN, Redactor, known_secrets, secrets_among, without_secrets

OWN_FOLDER = "RUN_DIR"
LONGEST_VALUE = 500
MAIN_KEYS = (
    "trainer.policy.model.path",
    "backend",
    "trainer.algorithm.advantage_estimator",
    "trainer.algorithm.policy_loss_type",
    "trainer.policy.optimizer_config.lr",
    "trainer.train_batch_size",
    "generator.n_samples_per_prompt",
    "generator.sampling_params.max_generate_length",
    "generator.sampling_params.temperature",
    "trainer.seed",
)
MAIN_GROUPS = ("env.id", "env.args", "env.mix", "env.validation", "algo.name", "filter.name", "curriculum.name")
UNSET = ("null", "{}", "[]", "none", "random")


@dataclass(frozen=True)
class ShownSettings:
    values: dict[str, str] = field(default_factory=dict)
    hide: Redactor = field(default_factory=Redactor)
    """It also knows the config's own secrets, which an error or an episode may repeat."""


def shown(config: Mapping[str, Any]) -> ShownSettings:
    """Paths inside the run's folder start with RUN_DIR, so that two runs do not differ by them."""
    hide = Redactor(known_secrets() | dict.fromkeys(secrets_among(config), HIDDEN))
    leaves = dict(_leaves(without_secrets(config), ""))
    folder = leaves.pop("run_dir", None)
    values = {}
    for key, value in leaves.items():
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
        if isinstance(folder, str) and folder:
            text = text.replace(f"{folder}/", f"{OWN_FOLDER}/")
        values[label(key)] = label(hide(text), LONGEST_VALUE)
    return ShownSettings(values, hide)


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
            rows.append({"key": key, "kind": "main" if main else "other", "values": [value]})
    kept = within(sorted(rows, key=lambda row: ("differs", "main", "other").index(str(row["kind"]))), room)
    return {"rows": kept, "omitted": len(rows) - len(kept)}


def _leaves(tree: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        if isinstance(value, dict) and value:
            yield from _leaves(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value
