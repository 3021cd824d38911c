"""How a GPU run ends when one of SkyRL's time limits runs out. No Ray starts here."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest
from skyrl.backends.skyrl_train.inference_servers.remote_inference_client import InferenceServerTimeoutError
from skyrl.train.utils.deadline import StepTimeoutError, WeightSyncTimeoutError

from skyrl_verifiers.backends.ray import backend
from skyrl_verifiers.config.resolve import resolve
from skyrl_verifiers.config.settings import compose_settings
from skyrl_verifiers.errors import RunError, StorageError
from skyrl_verifiers.reporter import Reporter
from skyrl_verifiers.runs.checkpoints import Progress
from skyrl_verifiers.runs.folder import RunFolder
from skyrl_verifiers.trainer.checkpointer import Checkpointer
from skyrl_verifiers.trainer.context import RunContext


@pytest.fixture
def cfg(home):
    return resolve(compose_settings("some-env", None, None, [], [f"run_dir={home}", "backend=gpu"]))


@pytest.mark.parametrize(
    "error",
    [
        StepTimeoutError(3, "policy_train", "forward_backward", 60, 61),
        WeightSyncTimeoutError(3, "sync_weights", "broadcast", 60, 61),
        InferenceServerTimeoutError("POST", "/sleep", 60),
    ],
    ids=lambda error: type(error).__name__,
)
def test_a_time_out_is_explained_with_the_logs_and_the_way_to_resume(cfg, home, monkeypatch, error):
    monkeypatch.setattr(backend.cluster, "connected", nullcontext)
    for check in ("check_engine", "check_nodes", "play_scripted"):
        monkeypatch.setattr(backend.preflight, check, lambda *_: None)
    run = RunContext(SimpleNamespace(cfg=cfg), RunFolder(home), Progress(), Reporter(), None)
    run.folder.write_summary({"status": "failed"})
    with pytest.raises(RunError) as raised, backend.RayBackend(run)._checked():
        raise error
    for part in (str(error), cfg.trainer.log_path, run.resume_command()):
        assert part in str(raised.value)


@pytest.mark.parametrize(
    ("error", "reported"),
    [
        (StepTimeoutError(1, "save_checkpoints", "save_checkpoint", 60, 61), StepTimeoutError),
        (RuntimeError("file write failed"), StorageError),
    ],
)
def test_a_save_that_times_out_is_dropped_and_not_blamed_on_the_disk(cfg, error, reported):
    def save_models():
        checkpointer.folders.folder(1).mkdir(parents=True)
        raise error

    checkpointer = Checkpointer(cfg.trainer, Progress(), save_models)
    checkpointer.step_trained(Progress(1), num_updates=1)
    assert checkpointer.can_save(1)
    with pytest.raises(reported):
        checkpointer.write(1)
    assert not checkpointer.folders.steps()
    assert not checkpointer.can_save(1)
