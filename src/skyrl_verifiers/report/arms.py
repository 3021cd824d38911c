"""Which runs differ only by their seed, and what to call each such arm."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations

from skyrl_verifiers.report.settings import SEED, TRAINING_TASKS, ShownSettings

# These say where a run keeps its files and what it logs, and change nothing that it learns.
BOOKKEEPING = (
    *(f"trainer.{name}" for name in ("run_name", "project_name", "tags", "logger", "num_logger_", "grafana_", "dump_")),
    *(f"trainer.{name}" for name in ("ckpt_", "max_ckpts_", "hf_save_", "export_path", "log_", "resume_", "print_")),
    "trainer.policy.model.lora.lora_sync_path",
)
# These fit a run to its machine. They tell arms apart only in runs that are otherwise the same, seed and all.
RESOURCES = re.compile(
    r"(system|gpu|local|trainer\.placement|trainer\.\w+\.fsdp_config)\.(?!.*(dtype|precision))"
    r"|rollout\.(num_workers|max_concurrent)|trainer\.(max_tokens_per_microbatch|micro_|gradient_checkpointing)"
    r"|generator\.inference_engine\.(num_engines|\w+_parallel_size|gpu_memory_utilization|max_num_)"
)
TASK_FILES = ("data.train_data", "data.val_data", "env.data_dir")
GROUPS = ("algo.name", "filter.name", "curriculum.name")
MOST_KEYS_IN_A_NAME, LONGEST_IN_A_NAME = 3, 48

Traits = Mapping[str, str | None]


@dataclass(frozen=True)
class Arm:
    name: str
    runs: list[int]
    """Their places among the runs that were given."""
    traits: Traits
    """Its value of each key in which the arms differ."""


def arms_of(runs: Sequence[ShownSettings], names: Sequence[str]) -> list[Arm]:
    """A run whose settings are not known is an arm of its own, under its own name."""
    known = {place: run for place, run in enumerate(runs) if run.known}
    groups: dict[tuple[tuple[str, str | None], ...], list[int]] = {}
    for place, traits in zip(known, _differences(list(known.values())), strict=True):
        groups.setdefault(tuple(traits.items()), []).append(place)
    found = [dict(traits) for traits in groups]
    labels = _names(found, list(known.values()))
    arms = [Arm(*arm) for arm in zip(labels, groups.values(), found, strict=True)]
    return arms + [Arm(names[place], [place], {}) for place in range(len(runs)) if place not in known]


def _differences(runs: Sequence[ShownSettings]) -> list[Traits]:
    """Each run's values of the keys that matter, and in which some runs differ."""
    # An earlier release lacks some keys and fingerprints. That is no difference, unless a user set the key.
    shared = [key for run in runs[:1] for key in run.fingerprints if all(key in one.fingerprints for one in runs)]
    keys = [
        key
        for key in dict.fromkeys(key for run in runs for key in run.values)
        if len({run.values.get(key) for run in runs}) > 1
        if key != SEED and not key.startswith(BOOKKEEPING)
        if key not in TASK_FILES or TRAINING_TASKS not in shared
        if all(key in run.values for run in runs) or any(run.sets(key) for run in runs)
    ]
    rows = [
        {key: "derived" if key in run.by_chance else run.values.get(key) for key in keys}
        | {name: run.fingerprints[name] for name in shared}
        for run in runs
    ]
    differing = [key for row in rows[:1] for key in row if len({other[key] for other in rows}) > 1]
    learning = [key for key in differing if not RESOURCES.match(key)]
    twins = [
        (one, other)
        for (one, run), (other, second) in combinations(zip(rows, runs, strict=True), 2)
        if run.values.get(SEED) == second.values.get(SEED) and all(one[key] == other[key] for key in learning)
    ]
    differing = [key for key in differing if key in learning or any(one[key] != other[key] for one, other in twins)]
    return [{key: row[key] for key in differing} for row in rows]


def _names(arms: Sequence[Traits], runs: Sequence[ShownSettings]) -> list[str]:
    """By the keys that a user set, and then by as many others as tell the arms apart. The rest follow from those."""
    keys = sorted(arms[0] if arms else (), key=lambda key: key not in GROUPS)
    told = [key for key in keys if any(run.wrote(key) for run in runs)][:MOST_KEYS_IN_A_NAME]

    def kinds(some: list[str]) -> int:
        return len({tuple(arm[key] for key in some) for arm in arms})

    while kinds(told) < len(arms):
        told.append(max(keys, key=lambda key: kinds([*told, key])))
    names = [" ".join(_spelt(key, arm[key]) for key in told) or "the same settings" for arm in arms]
    return [f"{name} ({place})" if names.count(name) > 1 else name for place, name in enumerate(names, 1)]


def _spelt(key: str, value: str | None) -> str:
    if value is None:
        return f"{key} unset"
    if len(value) > LONGEST_IN_A_NAME:
        value = f"…{value[1 - LONGEST_IN_A_NAME :]}"
    return f"{key.removesuffix('.name') if key in GROUPS else key}={value}"
