"""Write what follows from the config's dataclasses: the tables in configuration.md, and the keys that shells complete.

uv run python docs/update_keys.py
"""

import ast
import inspect
import json
import re
import types
import typing
from itertools import pairwise
from pathlib import Path
from typing import Any

from skyrl_verifiers.config.groups import RECIPE, group_options
from skyrl_verifiers.config.keys import key_types
from skyrl_verifiers.config.placement import reading
from skyrl_verifiers.config.presets import presets
from skyrl_verifiers.config.schema import RunConfig

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs/configuration.md"
KEY_LIST = ROOT / "src/skyrl_verifiers/config/keys.txt"
TABLE = re.compile(r"(<!-- keys: ([\w ]+) -->\n).*?(<!-- end -->)", re.DOTALL)
TYPE_NAMES = {str: "text", int: "integer", float: "number", bool: "boolean", list: "list", dict: "map"}


def descriptions(section: type = RunConfig, prefix: str = "") -> dict[str, str]:
    """The docstring under each of our keys, or nothing. SkyRL's keys are inherited, and so not in the source."""
    (definition,) = ast.parse(inspect.getsource(section)).body
    found = {}
    for statement, following in pairwise([*definition.body, None]):
        if not isinstance(statement, ast.AnnAssign):
            continue
        key = prefix + statement.target.id
        if key in key_types():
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
        KEY_LIST: "".join(f"{key}\n" for key in sorted(key_types())),
    }


if __name__ == "__main__":
    for path, text in generated().items():
        path.write_text(text, encoding="utf-8")
