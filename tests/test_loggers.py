"""What an outside logger is told of a run's end."""

from types import SimpleNamespace

import pytest
from skyrl.train.utils.tracking import Tracking

from skyrl_verifiers.trainer import loggers


@pytest.mark.parametrize(("finished", "status"), [(True, "success"), (False, "failed")])
def test_only_a_run_that_reached_its_end_is_a_success(monkeypatch, finished, status):
    tracker = Tracking("project", "run", "console")
    monkeypatch.setattr(loggers, "_open", lambda *_: tracker)
    cfg = SimpleNamespace(trainer=SimpleNamespace(logger="wandb"))
    opened = loggers.Loggers(cfg, SimpleNamespace(append_metrics=None), "id")
    opened.finished = finished
    opened.close()
    assert tracker.run_status == status
