"""The user's config file. An error in it names the line."""

import re
from collections.abc import Container, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from skyrl_verifiers.config.groups import RECIPE, group_options
from skyrl_verifiers.config.keys import ALIASES, flatten
from skyrl_verifiers.config.layers import Layer
from skyrl_verifiers.config.renamed import RENAMED
from skyrl_verifiers.config.yaml_text import value_of, walk
from skyrl_verifiers.errors import UserError, WrongSetting, first_line
from skyrl_verifiers.files import read_text

LARGEST_FILE = 1 << 20
DEFAULTS = "defaults"
NOT_RECIPES = ("_self_", "base")
SET_BY_USER = "# Set by the user: "
# What is wrong with a line is often hard to see in an editor.
HINTS = {
    r"\xa0": "The line has a no-break space, as text copied from a page may. Type a plain one.",
    r"^ *\t": "The line is indented with a tab. YAML takes only spaces.",
    r"^\s*[\w.+]+=": "In a file, write `key: value`, not key=value.",
    r"^\s*[\w.]+:[^\s/]": "Put a space after the colon.",
    r'"[A-Za-z]:\\': "Put a path with backslashes in single quotes.",
}


class ConfigFile:
    def __init__(self, path: Path) -> None:
        if path.is_file() and path.stat().st_size > LARGEST_FILE:
            raise UserError(f"{path} is over 1 MiB, so it is not a config. Give --config a YAML file.")
        self._path, self._text = path, read_text(path)
        try:
            root = yaml.compose(self._text, yaml.SafeLoader)
            self._lines = dict(reversed(list(_lines_of_keys(root)))) if root else {}  # A list's first line counts.
            self._tree = value_of(root)
        except yaml.MarkedYAMLError as error:
            # A missing colon, bracket or quote shows only on a later line.
            unclosed = re.search("simple key|flow (sequence|mapping)|quoted scalar", error.context or "")
            mark = error.context_mark if unclosed else error.problem_mark
            problem = f"{error.context}, {error.problem}" if unclosed else error.problem
            raise self._error(mark.line if mark else 0, f"{problem}. Fix the YAML there.") from error
        except yaml.reader.ReaderError as error:
            line = self._text.partition(chr(error.character))[0].count("\n")
            raise self._error(line, f"{first_line(error)}. Delete that character.") from error
        except (yaml.YAMLError, RecursionError) as error:
            raise UserError(f"{path} cannot be read: {first_line(error)}. Fix the YAML.") from error
        if root and not isinstance(self._tree, dict | None):
            raise self._error(root.start_mark.line, "it must hold keys and values, such as `trainer: {epochs: 2}`.")

    def layer(self, notes: list[str] | None) -> Layer:
        """Other trainers' keys are still as they were written."""
        tree = dict(self._tree or {})
        groups = _selected_groups(tree.pop(DEFAULTS, None) or [])
        groups |= {group: str(tree.pop(group)) for group in group_options() if isinstance(tree.get(group), str)}
        return Layer(groups, flatten(tree, notes=notes))

    def set_by_user(self) -> frozenset[str]:
        """The keys that a saved config names as the user's own, among all those that it spells out."""
        return frozenset(" ".join(re.findall(rf"(?m)^{SET_BY_USER}(.*)", self._text)).split())

    @contextmanager
    def naming_lines(self, overridden: Container[str] = ()) -> Iterator[None]:
        """Add the line to an error about a key, if its value is this file's."""
        try:
            yield
        except WrongSetting as error:
            spellings = f"{error.key}.name", error.key, error.key.removesuffix(".name")
            line = next((self._lines[key] for key in spellings if key in self._lines), None)
            if line is None or error.key in overridden:
                raise
            raise self._error(line, str(error)) from error

    def _error(self, index: int, problem: str) -> UserError:
        line = "".join(self._text.split("\n")[index : index + 1])
        hint = next((f" {hint}" for pattern, hint in HINTS.items() if re.search(pattern, line)), "")
        return UserError(f"{self._path}, line {index + 1}: {problem}{hint}")


def _lines_of_keys(root: yaml.Node) -> Iterator[tuple[str, int]]:
    for key, node, mark in walk(root, "", root.start_mark):
        if key.startswith(f"{DEFAULTS}."):
            yield _group(key.removeprefix(f"{DEFAULTS}.")), mark.line
        elif key == DEFAULTS and isinstance(node, yaml.ScalarNode) and node.value not in NOT_RECIPES:
            yield RECIPE, mark.line
        yield (ALIASES | RENAMED).get(key, key), mark.line


def _group(name: Any) -> str:
    return str(name).removeprefix("override ").strip("/ ")


def _selected_groups(defaults: Any) -> dict[str, str]:
    """Read a Hydra defaults list, in which a bare name is a recipe."""
    groups = {}
    for entry in defaults if isinstance(defaults, list) else [defaults]:
        if entry in NOT_RECIPES:
            continue
        for name, option in entry.items() if isinstance(entry, dict) else [(RECIPE, entry)]:
            if _group(name) not in group_options():
                choices = ", ".join(sorted(group_options()))
                raise WrongSetting(DEFAULTS, f"there is no group '{_group(name)}'. Choose from: {choices}.")
            groups[_group(name)] = str(option)
    return groups
