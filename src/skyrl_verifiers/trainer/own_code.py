"""Import the functions of the user's own that a config names, and try each out. Only `train` and `check` do this."""

import hashlib
import importlib
import importlib.util
import sys
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest.mock import patch

import cloudpickle  # type: ignore[import-untyped]

from skyrl_verifiers.algorithms.own import OwnAdvantage, OwnFilter, OwnFunction, OwnLoss, OwnMethods, blaming
from skyrl_verifiers.config import placement
from skyrl_verifiers.config.functions import (
    ADVANTAGE_KEY,
    FILTER_KEY,
    FUNCTION_KEYS,
    LOSS_KEY,
    FunctionName,
    own_functions,
)
from skyrl_verifiers.config.method_rules import ARGUMENTS
from skyrl_verifiers.config.schema import RunConfig
from skyrl_verifiers.errors import UserError, did_you_mean
from skyrl_verifiers.files import sha256
from skyrl_verifiers.reporter import Reporter

LIBRARY_FOLDERS = {"site-packages", "dist-packages"}
# Not the file's own name, which a library may have too.
MODULE_OF_A_FILE = "skyvf_own_file"


def load_own(cfg: RunConfig) -> OwnMethods:
    value, fingerprints = placement.reading(cfg), {}
    names = own_functions({key: value(key) for key in FUNCTION_KEYS})

    def loaded[Kind: OwnFunction](key: str, kind: type[Kind]) -> Kind | None:
        if key not in names:
            return None
        label = f"{key}={names[key]}"
        function, fingerprints[key] = _function(label, names[key])
        return kind(label, partial(function, **value(ARGUMENTS[key])))

    if loss := loaded(LOSS_KEY, OwnLoss):
        loss.try_out()
        if cfg.backend == "gpu":
            with blaming(loss.label, "uses something that cannot be pickled, and so cannot reach SkyRL's workers"):
                loss = cloudpickle.loads(cloudpickle.dumps(loss))
    if advantage := loaded(ADVANTAGE_KEY, OwnAdvantage):
        advantage.try_out(max(cfg.generator.n_samples_per_prompt, 2))
    if group_filter := loaded(FILTER_KEY, OwnFilter):
        group_filter.try_out(cfg.trainer.train_batch_size)
    return OwnMethods(loss, advantage, group_filter, fingerprints)


def warn_if_changed(own: OwnMethods, before: Mapping[str, str], reporter: Reporter) -> None:
    for key, fingerprint in own.fingerprints.items():
        if fingerprint != before.get(key):
            reporter.warn(f"The code of {key} has changed since this run last trained. It goes on with the new code.")


def _function(label: str, name: FunctionName) -> tuple[Callable[..., Any], str]:
    """The function, and a hash of the user's files that came with it."""
    assert name.folder is not None
    # The libraries of the user's Python must not take the place of the GPU runtime's.
    installed = name.folder.name in LIBRARY_FOLDERS
    path = [*sys.path, str(name.folder)] if installed else [str(name.folder), *sys.path]
    top, known = MODULE_OF_A_FILE if name.is_file else name.module.partition(".")[0], set(sys.modules)
    importlib.invalidate_caches()
    try:
        with patch.object(sys, "path", path), blaming(label, "cannot be imported"):
            module = _run_file(name.folder / name.module) if name.is_file else importlib.import_module(name.module)
    finally:
        forgotten = _forget_own_modules(top, known)
    file = _file_of(module)
    if file is None or (top in known and not installed and not _is_under(file, name.folder / top)):
        raise UserError(f"{label} cannot be imported, as a library is called '{top}' too. Name it as file.py:function.")
    function = getattr(module, name.function, None)
    if not callable(function):
        functions = [key for key, value in vars(module).items() if callable(value)]
        raise UserError(f"{label}: {file} has no function '{name.function}'.{did_you_mean(name.function, functions)}")
    files = {file, *filter(None, map(_file_of, forgotten))}
    hashes = [name.function, *sorted(map(sha256, files))]
    return function, hashlib.sha256(" ".join(hashes).encode()).hexdigest()


def _is_under(file: Path, top: Path) -> bool:
    return file.resolve().with_suffix("").is_relative_to(top)


def _run_file(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(MODULE_OF_A_FILE, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[MODULE_OF_A_FILE] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _forget_own_modules(top: str, known: set[str]) -> list[ModuleType]:
    """cloudpickle sends the code of a module that is not in `sys.modules`, and of any other only the name."""
    new = {name: module for name, module in sys.modules.copy().items() if name.partition(".")[0] not in known}
    tops = {top} | {
        name.partition(".")[0]
        for name, module in new.items()
        if (file := _file_of(module)) and file.suffix == ".py" and not LIBRARY_FOLDERS & set(file.parts)
    }
    own = tops - (sys.stdlib_module_names - {top})
    return [sys.modules.pop(name) for name in new if name.partition(".")[0] in own]


def _file_of(module: ModuleType) -> Path | None:
    file = getattr(module, "__file__", None)
    return Path(file) if isinstance(file, str) and Path(file).is_file() else None
