"""Train language models on Verifiers environments with SkyRL.

Workers import this package inside an environment's virtualenv, and `skyvf --help` must not load torch, so the
public names are imported on first use.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from skyrl_verifiers.machine import load_cpp_library_for_torch

load_cpp_library_for_torch()

if TYPE_CHECKING:
    from skyrl_verifiers.config.judge import JudgeOptions
    from skyrl_verifiers.config.rollout import RolloutOptions
    from skyrl_verifiers.rollout.generator import VerifiersGenerator

__all__ = ["JudgeOptions", "RolloutOptions", "VerifiersGenerator"]

_MODULES = {
    "JudgeOptions": "config.judge",
    "RolloutOptions": "config.rollout",
    "VerifiersGenerator": "rollout.generator",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
