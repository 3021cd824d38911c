"""Train language models on Verifiers environments with SkyRL.

Workers import this package inside an environment's virtualenv, and `skyvf --help` must not load torch, so the
public names are imported on first use.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from skyrl_verifiers.machine import load_cpp_library_for_torch

load_cpp_library_for_torch()

if TYPE_CHECKING:
    from skyrl_verifiers.algorithms.groups import Spread as Spread
    from skyrl_verifiers.algorithms.losses import Tokens as Tokens
    from skyrl_verifiers.commands.api import check as check
    from skyrl_verifiers.commands.api import evaluate as evaluate
    from skyrl_verifiers.commands.api import train as train
    from skyrl_verifiers.commands.check.evidence import Finding as Finding
    from skyrl_verifiers.commands.results import CheckReport as CheckReport
    from skyrl_verifiers.commands.results import DryRun as DryRun
    from skyrl_verifiers.commands.results import EvalResult as EvalResult
    from skyrl_verifiers.commands.results import TrainResult as TrainResult
    from skyrl_verifiers.config.judge import JudgeOptions as JudgeOptions
    from skyrl_verifiers.config.rollout import RolloutOptions as RolloutOptions
    from skyrl_verifiers.errors import RunError as RunError
    from skyrl_verifiers.errors import Stopped as Stopped
    from skyrl_verifiers.errors import UserError as UserError
    from skyrl_verifiers.estimates import Estimate as Estimate
    from skyrl_verifiers.rollout.generator import VerifiersGenerator as VerifiersGenerator
    from skyrl_verifiers.rollout.scores import Scores as Scores
    from skyrl_verifiers.runs.best import BestStep as BestStep
    from skyrl_verifiers.runs.held_out import HeldOutReward as HeldOutReward

_NAMES = {
    "algorithms.groups": ["Spread"],
    "algorithms.losses": ["Tokens"],
    "commands.api": ["check", "evaluate", "train"],
    "commands.check.evidence": ["Finding"],
    "commands.results": ["CheckReport", "DryRun", "EvalResult", "TrainResult"],
    "config.judge": ["JudgeOptions"],
    "config.rollout": ["RolloutOptions"],
    "errors": ["RunError", "Stopped", "UserError"],
    "estimates": ["Estimate"],
    "rollout.generator": ["VerifiersGenerator"],
    "rollout.scores": ["Scores"],
    "runs.best": ["BestStep"],
    "runs.held_out": ["HeldOutReward"],
}
_MODULES = {name: module for module, names in _NAMES.items() for name in names}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
