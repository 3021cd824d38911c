"""What our trainer does differently when its models live in SkyRL's Ray workers."""

import shutil
from pathlib import Path
from typing import Any

from peft import PeftModel
from transformers import AutoConfig, AutoModelForCausalLM

from skyrl_verifiers.training.resumable import ResumableTrainer
from skyrl_verifiers.training.skyrl_internals import mended_fsdp_critic


class GpuTrainer(ResumableTrainer):
    def build_models(self, policy_worker: Any, critic_worker: Any, ref_worker: Any) -> None:
        if self.cfg.trainer.strategy == "fsdp":
            critic_worker = mended_fsdp_critic()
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
            adapter = Path(self.cfg.trainer.export_path) / "adapter"
            shutil.rmtree(adapter, ignore_errors=True)
            shutil.move(folder, adapter)
            _merged(self.cfg.trainer.policy, adapter).save_pretrained(folder)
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
        if folder := self._reference_at(self.committed.step):
            self.dispatch.init_model("ref", str(folder))

    @property
    def _references(self) -> Path:
        return Path(self.cfg.trainer.ckpt_path) / "references"

    def _reference_at(self, step: int) -> Path | None:
        """The reference that `step` was trained against, unless that was the first one."""
        earlier = [int(path.name) for path in self._references.glob("[0-9]*") if int(path.name) < step]
        return self._references / str(max(earlier)) if earlier else None


def _merged(policy: Any, adapter: Path) -> Any:
    # SkyRL's workers have already run any code that comes with the model.
    config = AutoConfig.from_pretrained(policy.model.path, trust_remote_code=True, **policy.model_config_kwargs)
    # In float32, since a small update would vanish when it is added to bfloat16 weights.
    base = AutoModelForCausalLM.from_pretrained(
        policy.model.path, config=config, dtype="float32", trust_remote_code=True
    )
    return PeftModel.from_pretrained(base, adapter, torch_device="cpu").merge_and_unload()
