"""Write what follows from the config's dataclasses: the tables in configuration.md, and the list of keys and types.

uv run python docs/update_keys.py
"""

import ast
import dataclasses
import inspect
import json
import re
import types
import typing
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

from skyrl_verifiers.config import key_list
from skyrl_verifiers.config.groups import RECIPE, group_options
from skyrl_verifiers.config.key_list import key_types
from skyrl_verifiers.config.placement import reading
from skyrl_verifiers.config.presets import presets
from skyrl_verifiers.config.schema import RunConfig

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs/configuration.md"
KEY_LIST = ROOT / "src/skyrl_verifiers/config/keys.txt"
TABLE = re.compile(r"(<!-- keys: ([\w ]+) -->\n).*?(<!-- end -->)", re.DOTALL)
TYPE_NAMES = {str: "text", int: "integer", float: "number", bool: "boolean", list: "list", dict: "map"}
# Keys that take more than SkyRL's annotations say.
WIDER_TYPES: dict[str, Any] = {
    "trainer.logger": str | list[str],
    "trainer.algorithm.value_clip": float | None,
    **{
        f"trainer.{role}.model.lora.{name}": str | list[str] | None
        for role in ("policy", "critic", "ref")
        for name in ("target_modules", "exclude_modules")
    },
}


def leaves(section: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, annotation in typing.get_type_hints(section).items():
        inner = next(
            (kind for kind in (annotation, *typing.get_args(annotation)) if dataclasses.is_dataclass(kind)), None
        )
        if inner:
            yield from leaves(inner, f"{prefix}{name}.")
        else:
            yield prefix + name, annotation


def schema_types() -> dict[str, Any]:
    return dict(leaves(RunConfig)) | WIDER_TYPES


def listing() -> str:
    return "".join(f"{key}: {key_list.type_name(annotation)}\n" for key, annotation in schema_types().items())


def descriptions(section: type = RunConfig, prefix: str = "") -> dict[str, str]:
    """The docstring under each of our keys, or nothing. SkyRL's keys are inherited, and so not in the source."""
    (definition,) = ast.parse(inspect.getsource(section)).body
    found, known = {}, schema_types()
    for statement, following in pairwise([*definition.body, None]):
        if not isinstance(statement, ast.AnnAssign):
            continue
        key = prefix + statement.target.id
        if key in known:
            found[key] = " ".join(following.value.value.split()) if isinstance(following, ast.Expr) else ""
        else:
            found |= descriptions(typing.get_type_hints(section)[statement.target.id], f"{key}.")
    return found


def type_name(annotation: Any) -> str:
    if isinstance(annotation, types.UnionType):
        return " or ".join(type_name(kind) for kind in typing.get_args(annotation) if kind is not types.NoneType)
    return TYPE_NAMES[typing.get_origin(annotation) or annotation]


def rows() -> dict[str, str]:
    default, base = reading(RunConfig()), presets({"backend": "local"})
    choices = {
        f"{group}={option}": presets({"backend": "local", group: option})
        for group, options in sorted(group_options().items())
        for option in options
        if group != RECIPE
    }

    def shown(value: Any) -> str:
        return "" if value in (None, [], {}) else f"`{value if isinstance(value, str) else json.dumps(value)}`"

    def defaults(key: str) -> str:
        if key.removesuffix(".name") in group_options():
            return shown(default(key))
        usual = base.get(key, default(key))
        others = [
            f"{shown(values[key])} with `{name}`" for name, values in choices.items() if values.get(key, usual) != usual
        ]
        return "; ".join([shown(usual), *others])

    return {
        key: f"| `{key}` | {type_name(key_types()[key])} | {defaults(key)} | {text.removesuffix('.')} |\n"
        for key, text in descriptions().items()
    }


def generated() -> dict[Path, str]:
    every_row = rows()

    def table(match: re.Match[str]) -> str:
        listed = (row for key, row in every_row.items() if key.partition(".")[0] in match[2].split())
        return f"{match[1]}| Key | Type | Default | Meaning |\n|---|---|---|---|\n{''.join(listed)}{match[3]}"

    return {
        PAGE: TABLE.sub(table, PAGE.read_text(encoding="utf-8")),
        KEY_LIST: listing(),
    }


if __name__ == "__main__":
    KEY_LIST.write_text(listing(), encoding="utf-8")  # First, since the presets are read by it.
    for path, text in generated().items():
        path.write_text(text, encoding="utf-8")
