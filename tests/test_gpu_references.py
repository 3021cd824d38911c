"""Which reference a resumed GPU run trains against, under `trainer.update_ref_every_epoch`."""

from pathlib import Path
from types import SimpleNamespace

import pytest
from skyrl.train.fully_async_trainer import FullyAsyncRayPPOTrainer
from skyrl.train.trainer import RayPPOTrainer

from skyrl_verifiers.backends.ray.asynchronous import AsynchronousTrainer, SingleTasks
from skyrl_verifiers.backends.ray.backend import RayBackend
from skyrl_verifiers.runs.checkpoints import Progress
from skyrl_verifiers.trainer.checkpointer import Checkpointer
from skyrl_verifiers.trainer.trainer import VerifiersTrainer

STEPS_AN_EPOCH, BATCH = 3, 2


class Workers:
    """A model is the number of the step that it was trained to."""

    def __init__(self, step):
        self.policy, self.reference = step, 0

    def save_hf_model(self, model, folder, tokenizer):
        Path(folder).mkdir(parents=True)
        Path(folder, "step").write_text(str(self.policy))

    def init_model(self, model, folder):
        self.reference = int(Path(folder, "step").read_text())


@pytest.fixture
def resume(tmp_path, monkeypatch):
    def resumed(kind, step):
        for base in (RayPPOTrainer, FullyAsyncRayPPOTrainer):
            monkeypatch.setattr(base, "load_checkpoints", lambda self: (step, None))
        trainer = kind.__new__(kind)
        trainer.cfg = SimpleNamespace(trainer=SimpleNamespace(ckpt_path=str(tmp_path), update_ref_every_epoch=True))
        trainer.dispatch, trainer.ref_model, trainer.tokenizer = Workers(step), True, None
        start = Progress(step)
        trainer._run = SimpleNamespace(start=start, inputs=SimpleNamespace(cfg=trainer.cfg))
        trainer.checkpointer = Checkpointer(trainer.cfg.trainer, start, save_models=None)
        trainer._models = RayBackend(trainer._run)
        trainer._models.trainer = trainer
        trainer.train_dataloader = SingleTasks(range(STEPS_AN_EPOCH), BATCH if kind is AsynchronousTrainer else 1, int)
        if step:
            trainer.load_checkpoints()
        return trainer

    return resumed


def end_epoch(trainer, step, committed):
    trainer.dispatch.policy, trainer.global_step = step, step + isinstance(trainer, AsynchronousTrainer)
    trainer.checkpointer.trained, trainer.checkpointer.committed = Progress(step), Progress(committed)
    trainer.update_ref_with_policy()


@pytest.mark.parametrize("kind", [VerifiersTrainer, AsynchronousTrainer])
@pytest.mark.parametrize(("step", "reference"), [(2, 0), (4, 3), (7, 6)])
def test_a_resumed_run_gets_the_reference_of_its_checkpoint(resume, kind, step, reference):
    first = resume(kind, 0)
    for end in (3, 6, 9):
        end_epoch(first, end, committed=min(end, step))
    assert resume(kind, step).dispatch.reference == reference


def test_a_run_saved_at_an_epochs_end_renews_its_reference(resume):
    end_epoch(resume(VerifiersTrainer, 0), 3, committed=3)
    assert resume(VerifiersTrainer, 6).dispatch.reference == 6


def test_asynchronous_epochs_may_end_at_any_step(resume):
    """As they do when `sample_full_batch` drops groups."""
    end_epoch(resume(AsynchronousTrainer, 0), 5, committed=5)
    second = resume(AsynchronousTrainer, 6)
    assert second.dispatch.reference == 5
    end_epoch(second, 7, committed=6)
    resume(AsynchronousTrainer, 6)  # This time the epoch goes on past step 8.
    assert resume(AsynchronousTrainer, 8).dispatch.reference == 5
