"""How a function of the user's own is named, and where it is. Nothing here runs the user's code.

A name is `file.py:function` or `module:function`. Once found, either has its folder in front, as in `/lab/file.py:loss`
or `/lab/package.module:loss`, and then means the same in any working directory and to any Python.
"""

import importlib.util
import os
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from skyrl_verifiers.errors import WrongSetting
from skyrl_verifiers.files import absolute

LOSS_KEY, ADVANTAGE_KEY, FILTER_KEY = "algo.name", "trainer.algorithm.advantage_estimator", "filter.name"
FUNCTION_KEYS = (LOSS_KEY, ADVANTAGE_KEY, FILTER_KEY)
SEARCH_PATH = "SKYVF_FUNCTION_PATH"
"""Folders in which the Python that started this one finds modules. PYTHONPATH would also replace our libraries."""
FORMS = "Write file.py:function or module:function."


@dataclass(frozen=True)
class FunctionName:
    folder: Path | None
    """None for a module that is nowhere to be found."""
    module: str
    """A file's name, or a module's dotted one."""
    function: str

    @property
    def is_file(self) -> bool:
        return self.module.endswith(".py")

    def __str__(self) -> str:
        return f"{self.folder / self.module if self.folder else self.module}:{self.function}"


def is_own(name: object) -> bool:
    return isinstance(name, str) and (":" in name or name.endswith(".py"))


def locate(key: str, text: str) -> FunctionName:
    """It need not exist: a saved config may name a function that has gone, and is still good for an evaluation."""
    place, _, function = text.strip().rpartition(":")
    folder, module = os.path.split(place)
    is_module = all(part.isidentifier() for part in module.split("."))
    if not (function.isidentifier() and (is_module or module.endswith(".py"))):
        raise WrongSetting(key, f"{key} is '{text}', which names no function. {FORMS}")
    found = absolute(folder) if folder or module.endswith(".py") else _folder_of(module)
    return FunctionName(found, module, function)


def own_functions(values: Mapping[str, Any]) -> dict[str, FunctionName]:
    """By the key that names each. Their files must be there."""
    names = {key: locate(key, values[key]) for key in FUNCTION_KEYS if is_own(values.get(key))}
    for key, name in names.items():
        if name.folder is None or not (name.is_file or _is_in(name.folder, name.module)):
            where = name.folder or "the working directory or on Python's path"
            raise WrongSetting(key, f"{key} names the module '{name.module}', which is not in {where}. {FORMS}")
        if name.is_file and not (name.folder / name.module).is_file():
            raise WrongSetting(key, f"{key} names the file {name.folder / name.module}, which is not there. {FORMS}")
    return names


def _folder_of(module: str) -> Path | None:
    folders = [Path.cwd(), *map(absolute, filter(None, os.environ.get(SEARCH_PATH, "").split(os.pathsep)))]
    top = module.partition(".")[0]
    # For a name with no dot this imports nothing, and it also knows of packages that are installed as editable.
    if top != "__main__" and (spec := importlib.util.find_spec(top)):
        places = spec.submodule_search_locations or ([spec.origin] if spec.has_location and spec.origin else [])
        folders += [absolute(Path(place).parent) for place in places]
    return next((folder for folder in folders if _is_in(folder, module)), None)


def _is_in(folder: Path, module: str) -> bool:
    *packages, last = module.split(".")
    spec = PathFinder.find_spec(last, [str(folder.joinpath(*packages))])
    return spec is not None and spec.has_location
