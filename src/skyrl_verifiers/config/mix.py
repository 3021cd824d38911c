"""`env.mix` and `env.validation`: the environments of a run that has several."""

import math
import re
from collections import Counter
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any

from pydantic import TypeAdapter, ValidationError

from skyrl_verifiers.config.export import ExportRequest
from skyrl_verifiers.errors import UserError, did_you_mean
from skyrl_verifiers.names import likely_name
from skyrl_verifiers.worker.keys import check_no_keys

MIX, VALIDATION = "env.mix", "env.validation"
EXPORT_FLAGS = ("num_train", "num_eval", "train_split", "eval_split")
# It becomes part of a folder's name and of metrics' keys.
NAME = re.compile(r"\w[\w.-]{0,99}", re.ASCII)


@dataclass(frozen=True)
class Member:
    id: str
    name: str = ""
    """What its metrics are filed under."""
    weight: float = 1.0
    args: dict[str, Any] = field(default_factory=dict)
    data_dir: str | None = None
    num_train: int | None = None
    num_eval: int | None = None
    train_split: str | None = None
    eval_split: str | None = None

    def export_flags(self) -> dict[str, Any]:
        return {name: value for name in EXPORT_FLAGS if (value := getattr(self, name)) is not None}

    def as_entry(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value is not None}


def members(key: str, entries: list[Any]) -> list[Member]:
    """Each entry of the list under `key` is an ENV_ID, or an object with a member's fields."""
    found = [_member(f"Entry {number} of {key}", entry) for number, entry in enumerate(entries, 1)]
    for name, count in Counter(member.name.lower() for member in found).items():
        if count > 1:
            raise UserError(
                f"{count} entries of {key} are called '{name}', so their metrics would run together. Give each a "
                f"name, as in {{id: {name}, name: easy}}."
            )
    return found


def outdated_by(layer: dict[str, Any], lower: dict[str, Any]) -> set[str]:
    """The keys of lower layers that a new list replaces, such as a recipe's environment or a saved run's files."""
    stale = set()
    if layer.get(MIX) and layer[MIX] != lower.get(MIX):
        stale |= {"env.id", "env.args", "data.train_data", "data.val_data"}
        # A saved run spells out that it validates on its own mix.
        if all(entry in (lower.get(MIX) or []) for entry in lower.get(VALIDATION) or []):
            stale.add(VALIDATION)
    if layer.get(VALIDATION) and layer[VALIDATION] != lower.get(VALIDATION):
        stale.add("data.val_data")
    return stale


def _member(where: str, entry: Any) -> Member:
    given = {"id": entry} if isinstance(entry, str) else entry
    known = [item.name for item in fields(Member)]
    if unknown := next((name for name in given if name not in known), None):
        raise UserError(
            f"{where} has no setting '{unknown}'.{did_you_mean(unknown, known)} It takes: {', '.join(known)}. The "
            "environment's own arguments go under args."
        )
    try:
        member = TypeAdapter(Member).validate_python(given)
    except ValidationError as error:
        problems = "; ".join(f"{problem['loc'][0]}: {problem['msg']}" for problem in error.errors())
        raise UserError(f"{where} is wrong ({problems}). Write it as {{id: ENV_ID, weight: 2}}.") from error
    if not 0 < member.weight < math.inf:
        raise UserError(f"{where} has the weight {member.weight:g}. Give a positive number, or take the entry out.")
    name = member.name or likely_name(member.id, member.args)
    if not NAME.fullmatch(name) or name == "all":
        raise UserError(f"{where} cannot be called '{name}'. Give it another name, of letters, digits, '-' and '_'.")
    ExportRequest(member.args, **member.export_flags())  # Refuses wrong sizes.
    check_no_keys(member.args)
    return replace(member, name=name)
