"""Import an environment and tell which Verifiers API it was written for."""

import importlib
import importlib.util
import sys
import tempfile
import traceback
from importlib.metadata import version
from pathlib import Path
from types import ModuleType
from typing import Any

from skyrl_verifiers.errors import UserError
from skyrl_verifiers.worker.adapter import Adapter
from skyrl_verifiers.worker.v1 import HAS_AGENTS, RELEASE
from skyrl_verifiers.worker.writable import prefer_copies


def import_environment(candidates: list[str]) -> tuple[str, Adapter]:
    """The first of the candidate modules that exists, and its adapter."""
    prefer_copies()
    name = next((name for name in candidates if importlib.util.find_spec(name)), None)
    if name is None:
        raise UserError(
            f"The package installs no module named '{candidates[0]}'. Name the module after the package, and check "
            "that the build settings in pyproject.toml include it."
        )
    module = importlib.import_module(name)

    if _is_v1(module):
        if HAS_AGENTS:
            from skyrl_verifiers.worker.v1.adapter import V1Adapter

            return name, V1Adapter(name)
        from skyrl_verifiers.worker.v1.early_adapter import RolloutAdapter

        return name, RolloutAdapter(name)
    # A package may keep it in a module of the same name, and not pass it on.
    is_bare = hasattr(module, "__path__") and not hasattr(module, "load_environment")
    if is_bare and importlib.util.find_spec(f"{name}.{name}"):
        module = importlib.import_module(f"{name}.{name}")
    if hasattr(module, "load_environment"):
        from skyrl_verifiers.worker.classic.adapter import ClassicAdapter

        return name, ClassicAdapter(module.load_environment)
    raise UserError(
        f"{module.__file__ or name} is not an environment for verifiers {version('verifiers')}. It needs "
        "load_environment and a release up to 0.3.1, or a verifiers.v1 Taskset in `__all__` and 0.2.0 or later."
    )


def is_own_refusal(error: BaseException, modules: list[str]) -> bool:
    """Whether the environment's code raised it on purpose, and not for another error or for its Verifiers release."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    # A folder above the virtualenv may have the environment's name too.
    is_own = not set(modules).isdisjoint(Path(frame.filename.rpartition("site-packages")[2]).with_suffix("").parts)
    is_deliberate = (frame.line or "").startswith("raise ") and error.__context__ is None
    return is_own and is_deliberate and "verifiers" not in str(error).lower()


def _is_v1(module: ModuleType) -> bool:
    """Under a release that has both APIs, a module that offers both is classic."""
    if RELEASE < (0, 2) or (RELEASE < (0, 4) and hasattr(module, "load_environment")):
        return False
    from verifiers.v1 import Taskset

    exported = (getattr(module, name, None) for name in getattr(module, "__all__", ()))
    return any(isinstance(value, type) and issubclass(value, Taskset) for value in exported)


def generate_datasets_anew() -> None:
    """`Dataset.from_generator` caches its rows under the generator's code, and so misses an edit to a data file."""
    if (datasets := sys.modules.get("datasets")) is None:  # Classic Verifiers imports it with the environment.
        return
    cached = datasets.Dataset.from_generator

    def anew(generator: Any, features: Any = None, *more: Any, **named: Any) -> Any:
        named = {name: value for name, value in named.items() if name not in ("cache_dir", "keep_in_memory")}
        with tempfile.TemporaryDirectory() as folder:
            return cached(generator, features, folder, True, *more[2:], **named)  # Those two, by position.

    datasets.Dataset.from_generator = staticmethod(anew)
