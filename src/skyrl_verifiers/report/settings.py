"""A run's config as the page shows it: flat, as text, and without secrets."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from skyrl_verifiers.report.sizes import Record, label, within
from skyrl_verifiers.worker.keys import PREFIX, SHORTEST_KEY

HIDDEN = "[hidden]"
OWN_FOLDER = "RUN_DIR"
LONGEST_VALUE = 500
WORDS = r"(?:keys?|token|secrets?|passwords?|passwd|passphrase|pwd|credentials?|auth|authorization|cookies?|signature)"
SECRET_NAME = re.compile(rf"(?:{WORDS}|headers|env_vars|dsn|webhook(?:_url)?)$", re.IGNORECASE)
SPECIAL_TOKEN = re.compile(r"(?:^|_)(?:bos|eos|pad|unk|sep|stop|mask|per)_token$")
# As in `answer_key: solution`, which names a column.
COLUMN = re.compile(r"(?!.*(?:api|secret|access|private|auth))\w+_key=[a-z_]{1,20}")
# Under any name: a URL's password or query, `password=...` or `--api-key ...`, and keys with a well-known shape.
SECRET_TEXT = re.compile(
    rf"(?<=://)([^/\s]+)@|://[^\s?]{{1,2000}}\?([^\s\"']+)|\bBearer +([\w.~+/=-]{{8,}})"
    rf"|{WORDS}(?:=|[\"']: *[\"'])([^\s\"'&;,]+)|--[\w-]{{0,40}}{WORDS} +([^\s\"']+)"
    r"|\b((?:hf_|sk-|pit_|gh[pousr]_|github_pat_|xox[abp]-|AKIA|AIza)[\w-]{12,})",
    re.IGNORECASE,
)
SECRET_FLAG = re.compile(rf"--[\w-]*{WORDS}", re.IGNORECASE)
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
class Settings:
    values: dict[str, str] = field(default_factory=dict)
    secrets: tuple[str, ...] = ()
    """What was hidden, which an error or an episode may repeat."""

    def hide(self, text: str) -> str:
        for secret in self.secrets:
            text = text.replace(secret, HIDDEN)
        return text


def shown(config: Mapping[str, Any]) -> Settings:
    """Paths inside the run's folder start with RUN_DIR, so that two runs do not differ by them."""
    found: set[str] = set()
    leaves = dict(_leaves(_without_secrets(config, False, found), ""))
    folder = leaves.pop("run_dir", None)
    hider = Settings(secrets=tuple(sorted((one for one in found if len(one) >= SHORTEST_KEY), key=len, reverse=True)))
    values = {}
    for key, value in leaves.items():
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
        if isinstance(folder, str) and folder:
            text = text.replace(f"{folder}/", f"{OWN_FOLDER}/")
        values[label(key)] = label(hider.hide(text), LONGEST_VALUE)
    return Settings(values, hider.secrets)


def table(runs: Sequence[Settings], room: int) -> Record:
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


def _without_secrets(value: Any, secret: bool, found: set[str]) -> Any:
    """`secret` says that the value, or something that holds it, is named like one."""
    if isinstance(value, Mapping):
        return {
            str(key): _without_secrets(item, secret or _is_secret(str(key), item), found) for key, item in value.items()
        }
    if isinstance(value, list):
        flags = [isinstance(item, str) and bool(SECRET_FLAG.fullmatch(item)) for item in [None, *value]]
        return [_without_secrets(item, secret or flag, found) for item, flag in zip(value, flags, strict=False)]
    if value is None or isinstance(value, bool) or value == "" or str(value).startswith(PREFIX):
        return value
    if secret:
        found.update((str(value), *_secrets_in(str(value))))
        return HIDDEN
    if isinstance(value, str):
        for part in _secrets_in(value):
            found.add(part)
            value = value.replace(part, HIDDEN)
    return value


def _secrets_in(text: str) -> list[str]:
    return [part for match in SECRET_TEXT.finditer(text) for part in match.groups() if part]


def _is_secret(name: str, value: Any) -> bool:
    return bool(SECRET_NAME.search(name)) and not (SPECIAL_TOKEN.search(name) or COLUMN.fullmatch(f"{name}={value}"))
