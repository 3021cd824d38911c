"""What our trainer does differently when its models live in SkyRL's Ray workers."""

import shutil
from pathlib import Path
from typing import Any

from skyrl_verifiers.backends.ray.export import MADE_BY, adapter_folder, save_merged
from skyrl_verifiers.backends.ray.fsdp_workers import worker_classes
from skyrl_verifiers.trainer.resumable import ResumableTrainer


class GpuTrainer(ResumableTrainer):
    def build_models(self, policy_worker: Any, critic_worker: Any, ref_worker: Any) -> None:
        if self.cfg.trainer.strategy == "fsdp":
            policy_worker, critic_worker, ref_worker = worker_classes()
        # SkyRL works out the length of the rate's schedule from this.
        steps, self.total_training_steps = self.total_training_steps, self.scheduled_steps
        super().build_models(policy_worker, critic_worker, ref_worker)
        self.total_training_steps = steps
        dispatch, optim_step = self.dispatch, self.dispatch.optim_step

        def counted(*args: Any, **kwargs: Any) -> float | None:
            dispatch.num_updates += 1
            return optim_step(*args, **kwargs)

        dispatch.num_updates, dispatch.optim_step = 0, counted

    async def release_engines(self) -> None:
        try:
            if self.colocate_all and not await self.inference_engine_client.is_sleeping():
                await self.inference_engine_client.sleep()
        finally:
            await self.inference_engine_client.teardown()

    def export_policy(self, folder: Path) -> None:
        """SkyRL exports an adapter alone. It is kept among the exports, and merged into the model."""
        super().export_policy(folder)
        if (folder / "adapter_config.json").exists():
            adapter = adapter_folder(Path(self.cfg.trainer.export_path), Path(self.cfg.run_dir))
            shutil.rmtree(adapter, ignore_errors=True)
            shutil.move(folder, adapter)
            (adapter / MADE_BY).write_text(self.cfg.run_dir)
            save_merged(self.cfg.trainer.policy, adapter, folder)
            self.tokenizer.save_pretrained(folder)

    def update_ref_with_policy(self) -> None:
        """SkyRL's keeps no copy of the new reference, so a resumed run would go back to the first one."""
        # The asynchronous trainer has already counted the next step.
        folder = self._references / str(self._trained.step)
        shutil.rmtree(folder, ignore_errors=True)
        self.export_policy(folder)
        self.dispatch.init_model("ref", str(folder))
        needed = (folder, self._reference_at(self.committed.step))
        for other in self._references.iterdir():
            if other not in needed:
                shutil.rmtree(other)

    def restore_reference(self) -> None:
        # The run may take other steps this time, and a later resume must not find these in their place.
        for lost in self._references.glob("[0-9]*"):
            if int(lost.name) >= self.committed.step:
                shutil.rmtree(lost)
        if folder := self._reference_at(self.committed.step):
            self.dispatch.init_model("ref", str(folder))

    @property
    def _references(self) -> Path:
        return Path(self.cfg.trainer.ckpt_path) / "references"

    def _reference_at(self, step: int) -> Path | None:
        """The reference that `step` was trained against, unless that was the first one."""
        earlier = [int(path.name) for path in self._references.glob("[0-9]*") if int(path.name) < step]
        return self._references / str(max(earlier)) if earlier else None
