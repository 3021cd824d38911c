"""Load the user's reward function, and call it with what it asks for."""

import importlib.util
import inspect
import os
import sys
import traceback
from collections.abc import Sequence
from functools import cache
from importlib.machinery import ModuleSpec
from itertools import takewhile
from pathlib import Path
from typing import Any

from table.rows import TableError, plain_name

OWN_NAMES = ("completion", "prompt", "answer")
SIGNATURE = "(completion: str, answer: str, **row) -> float"
MODULE = "table_reward"


class ListedModules:
    """Finds modules by their paths alone. A confined process may read them, but not list the folder around them."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._paths = {path.name.partition(".")[0]: path for path in paths}

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if (found := self._paths.get(name)) is None:
            return None
        file = found / "__init__.py" if found.is_dir() else found
        if file.exists():
            return importlib.util.spec_from_file_location(name, file)
        if not found.is_dir():
            return None
        spec = ModuleSpec(name, None, is_package=True)
        spec.submodule_search_locations = [str(found)]
        return spec


class OwnReward:
    def __init__(self, file: str, name: str, imports: Sequence[str]) -> None:
        self._label = f"{name}() in {file}"
        module = _load(Path(file).expanduser(), [Path(path).expanduser() for path in imports])
        function = getattr(module, name, None)
        if not callable(function):
            raise TableError(
                f"{file} has no function '{name}'. Define `def {name}{SIGNATURE}`, or name another with --reward "
                "FILE:FUNCTION."
            )
        self._function = function
        parameters = inspect.signature(function).parameters.values()
        self._takes_all = any(one.kind is one.VAR_KEYWORD for one in parameters)
        self._named = {one.name: one for one in parameters if one.kind not in (one.VAR_KEYWORD, one.VAR_POSITIONAL)}
        if "completion" not in self._named:
            raise TableError(f"{self._label} has no parameter 'completion'. Write it as `def {name}{SIGNATURE}`.")
        self._required = [name for name, one in self._named.items() if one.default is one.empty]

    @property
    def needs_answer(self) -> bool:
        return "answer" in self._required

    def check(self, place: str, values: dict[str, Any]) -> None:
        for name in self._required:
            if name != "completion" and name not in values:
                raise TableError(
                    f"{place}: {self._label} asks for '{name}', and there is no such column. It can have: completion, "
                    f"{', '.join(filter(str.isidentifier, values))}. Rename the parameter, or give it a default."
                )

    async def score(self, completion: str, values: dict[str, Any]) -> float:
        """What is no number is an error and not a score of 0, since it may be a forgotten `return`."""
        given = {name: value for name, value in values.items() if self._takes_all or name in self._named}
        given["completion"] = completion
        first = [given.pop(name, one.default) for name, one in self._named.items() if one.kind is one.POSITIONAL_ONLY]
        result = self._function(*first, **given)
        if inspect.isawaitable(result):
            result = await result
        if isinstance(result, str) or not hasattr(result, "__float__"):
            raise TypeError(f"{self._label} returned {result!r:.80}. It must return a number for every reply.")
        return float(result)


own_reward = cache(OwnReward)


def values_of(prompt: Any, answer: Any, others: dict[str, Any]) -> dict[str, Any]:
    """Each column under the name that it has and under its plain name, unless that is one of ours."""
    named = {plain_name(name): cell for name, cell in others.items()} | others
    values = {f"{name}_column" if name in OWN_NAMES else name: cell for name, cell in named.items()}
    return values | {"prompt": prompt} | ({} if answer is None else {"answer": answer})


def _load(path: Path, imports: list[Path]) -> Any:
    # A file in a package is loaded as a part of it, so that its relative imports work.
    packages = takewhile(lambda folder: os.path.isfile(folder / "__init__.py"), path.parents)  # noqa: PTH113
    name = ".".join([*reversed([folder.name for folder in packages]), MODULE])
    spec = importlib.util.spec_from_file_location(name, path, submodule_search_locations=None)
    if spec is None or spec.loader is None or not path.is_file():
        raise TableError(f"There is no Python file {path}. Give --reward a .py file, or exact, number or choice.")
    sys.meta_path.insert(0, ListedModules(imports))
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == spec.origin]
        fix = f"Install it in {sys.prefix}" if isinstance(error, ModuleNotFoundError) else "Fix that in the file"
        where = f"{path}, line {lines[-1]}" if lines else path
        raise TableError(f"{where}: {type(error).__name__}: {str(error).rstrip('.')}. {fix}.") from error
    return module
