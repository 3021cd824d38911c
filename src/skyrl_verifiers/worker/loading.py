"""Import an environment and tell which Verifiers API it was written for."""

import importlib
import importlib.util
import os
from typing import Any

from skyrl_verifiers.errors import UserError
from skyrl_verifiers.worker.adapter import Adapter

SECRET_PREFIX = "env:"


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


def is_secret(name: str) -> bool:
    return name.lower().endswith(("api_key", "apikey", "secret_key", "access_token", "auth_token", "hf_token"))


def with_secrets(args: dict[str, Any]) -> dict[str, Any]:
    """Fill in keys given as `env:NAME`. They are read here so that no stored file ever holds one."""
    filled = dict(args)
    for name, value in args.items():
        if isinstance(value, dict):
            filled[name] = with_secrets(value)
        elif is_secret(name) and isinstance(value, str) and value.startswith(SECRET_PREFIX):
            variable = value.removeprefix(SECRET_PREFIX)
            if not os.environ.get(variable):
                raise UserError(f"The argument '{name}' reads the variable {variable}, which is not set. Export it.")
            filled[name] = os.environ[variable]
    return filled
