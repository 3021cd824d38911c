"""A new loss, curriculum or backend is one file, and one line in the registry."""

import re

import pytest
from support.packages import ROOT
from support.runs import episodes, metrics, quick

from skyrl_verifiers.config import registry

CURRICULUM = """
from skyrl_verifiers.algorithms.curricula.base import Curriculum


class Repeating(Curriculum):
    async def choose(self, rng, scout):
        return self.source.fresh(1) * self.batch_size
"""
BACKEND = """
from contextlib import contextmanager

from skyrl_verifiers.backends.local.backend import LocalBackend


class Toaster(LocalBackend):
    @contextmanager
    def started(self, loggers):
        with super().started(loggers):
            yield "a toaster"
"""


def test_the_manuals_loss_trains_with_a_new_curriculum_on_a_new_backend(
    skyvf, scenarios, tiny_model, home, monkeypatch
):
    loss = re.search(r"```python\n(.*?)```", (ROOT / "docs/extending.md").read_text(), re.DOTALL)[1]
    for name, source in {"new_loss": loss, "new_curriculum": CURRICULUM, "new_backend": BACKEND}.items():
        (home / f"{name}.py").write_text(source)
    monkeypatch.syspath_prepend(home)
    monkeypatch.setitem(registry.LOSSES, "rewarded_only", "new_loss:rewarded_only")
    monkeypatch.setitem(registry.CURRICULA, "repeating", "new_curriculum:Repeating")
    monkeypatch.setitem(registry.BACKENDS, "toaster", "new_backend:Toaster")

    choices = "algo=rewarded_only", "curriculum=repeating", "backend=toaster"
    result = skyvf("train", "scenarios", "run_dir=run", *quick(tiny_model), *choices)
    assert result.returncode == 0, result.stderr
    assert "on a toaster" in result.stderr
    rows, last = [row for row in episodes(home / "run") if row["step"] == 2], metrics(home / "run")[-1]
    assert len({row["task_id"] for row in rows}) == 1
    rewarded = sum(row["num_tokens"] for row in rows if row["reward"] > 0) / sum(row["num_tokens"] for row in rows)
    assert last["policy/loss_metrics/rewarded_share"] == pytest.approx(rewarded)
    assert last["policy/grad_norm"] > 0
