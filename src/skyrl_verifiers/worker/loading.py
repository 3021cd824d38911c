"""Import an environment and tell which Verifiers API it was written for."""

import importlib
import importlib.util

from skyrl_verifiers.errors import UserError
from skyrl_verifiers.worker.adapter import Adapter


def import_environment(candidates: list[str]) -> tuple[str, Adapter]:
    """The first of the candidate modules that exists, and its adapter."""
    name = next((name for name in candidates if importlib.util.find_spec(name)), None)
    if name is None:
        raise UserError(
            f"The package installs no module named '{candidates[0]}'. Name the module after the package, and check "
            "that the build settings in pyproject.toml include it."
        )
    module = importlib.import_module(name)

    from skyrl_verifiers.worker.v1.adapter import V1Adapter, exports_taskset

    if exports_taskset(module):
        return name, V1Adapter(name)
    if hasattr(module, "load_environment"):
        raise UserError(
            f"{module.__file__} is written for the classic Verifiers API (load_environment), which is not supported. "
            "Use a version that exports a verifiers.v1 Taskset."
        )
    raise UserError(
        f"{module.__file__ or name} is not a Verifiers environment. List its verifiers.v1 Taskset class in `__all__`."
    )
