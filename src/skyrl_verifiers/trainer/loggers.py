"""Send each step's metrics to the run folder, and to any of SkyRL's loggers at once."""

import importlib.util
import numbers
import os
from collections.abc import Callable, Mapping
from dataclasses import asdict
from typing import Any

from skyrl.train.utils.tracking import Tracking

from skyrl_verifiers.config.resolve import logger_names
from skyrl_verifiers.config.schema import RunConfig
from skyrl_verifiers.errors import UserError
from skyrl_verifiers.runs.folder import RunFolder
from skyrl_verifiers.secrets import Redactor

Listener = Callable[[int, Mapping[str, float]], None]


class Loggers:
    """Takes the place of SkyRL's `Tracking`, which has one backend."""

    def __init__(self, cfg: RunConfig, run: RunFolder, run_id: str) -> None:
        self.listeners: list[Listener] = [run.append_metrics]
        names = [name for name in logger_names(cfg) if name != "console"]
        self.backend = "wandb" if "wandb" in names else "console"  # SkyRL uploads sample episodes only to W&B.
        self.finished = False
        """Whether the run reached its end. Otherwise the loggers record it as failed."""
        self._trackers = [_open(name, cfg, run, run_id) for name in names]

    def log(self, data: Mapping[str, Any], step: int, commit: bool = True) -> None:
        metrics = {
            key: int(value) if isinstance(value, numbers.Integral) else float(value)
            for key, value in data.items()
            if isinstance(value, numbers.Real)
        }
        for listener in self.listeners:
            listener(step, metrics)
        for tracker in self._trackers:
            tracker.log(metrics, step, commit)

    def log_samples_to_table(self, *args: object, **kwargs: object) -> None:
        for tracker in self._trackers:
            tracker.log_samples_to_table(*Redactor().tree(args), **Redactor().tree(kwargs))

    def update_summary(self, summary: dict[str, Any]) -> None:
        for tracker in self._trackers:
            tracker.update_summary(summary)

    def finish(self) -> None:
        """SkyRL calls this when its loop ends, but the run goes on to save its model. `close` ends it."""

    def close(self) -> None:
        while self._trackers:
            self._trackers.pop().finish(exit_code=0 if self.finished else 1)


def _open(name: str, cfg: RunConfig, run: RunFolder, run_id: str) -> Tracking:
    if importlib.util.find_spec(name) is None:
        raise UserError(f"The logger {name} is not installed. Install that package, or take it out of trainer.logger.")
    # SkyRL's loggers are configured through variables. One that the user has set wins.
    defaults = {
        "TENSORBOARD_DIR": str(run.path / "tensorboard"),
        "WANDB_DIR": str(run.path),
        "WANDB_RUN_ID": run_id,
        "WANDB_RESUME": "allow",
        "WANDB_ERROR_REPORTING": "false",
    }
    added = defaults.keys() - os.environ.keys()
    os.environ.update({key: defaults[key] for key in added})
    try:
        return Tracking(cfg.trainer.project_name, cfg.trainer.run_name, name, asdict(cfg), cfg.trainer.tags)
    except Exception as error:
        fix = "You can also set WANDB_API_KEY, or WANDB_MODE=offline" if name == "wandb" else "Check its set-up"
        raise UserError(f"The logger {name} cannot start: {str(error).rstrip('.')}. {fix}.") from error
    finally:
        for key in added:
            os.environ.pop(key, None)
