"""SkyRL's FSDP workers, with their defects mended. Every rank imports this module, so it leaves the trainer out."""

from contextlib import nullcontext
from functools import cache, partial
from typing import Any

import ray
from skyrl.backends.skyrl_train.utils.io import io
from skyrl.backends.skyrl_train.workers import worker
from skyrl.train.config import TrainerConfig
from torch.nn import Module
from transformers import GptOssPreTrainedModel, PreTrainedConfig, initialization, modeling_utils

from skyrl_verifiers.backends.micro_batches import MicroBatches
from skyrl_verifiers.backends.ray.tied_weights import keeping_ties, read_untied_checkpoints
from skyrl_verifiers.backends.ray.vision_tower import prepare_for_images


class PatchedWorker:
    """Each worker is a process of its own, so what is replaced here stays with it."""

    cfg: TrainerConfig
    model: Any

    def init_model(self, model_path: str, *args: Any, **kwargs: Any) -> None:
        # On every rank but the first, the critic imports this from where transformers no longer has it.
        vars(modeling_utils).setdefault("no_init_weights", initialization.no_init_weights)
        worker.get_microbatch_iterator = partial(MicroBatches, packed=self.cfg.remove_microbatch_padding)
        _let_adapters_reach_buckets()
        if PreTrainedConfig.get_config_dict(model_path)[0].get("model_type") == "gpt_oss":
            _keep_gpt_oss_attention()
        with keeping_ties():
            super().init_model(model_path, *args, **kwargs)  # type: ignore[misc]
        if getattr(self.model, "is_vlm", False):
            prepare_for_images(self.model.model)
        # Only the policy has both an optimiser and an output layer. SkyRL's wrapper of it has no config.
        if (optimizer := getattr(self, "optimizer", None)) and not hasattr(self.model, "config"):
            read_untied_checkpoints(self.model.model, optimizer)


class PatchedReference(PatchedWorker):
    def init_model(self, *args: Any, **kwargs: Any) -> None:
        super().init_model(*args, **kwargs)
        score_at(self.model, self.cfg.algorithm.temperature)


@cache
def _let_adapters_reach_buckets() -> None:
    """SkyRL hands a bucket's URL to safetensors, which takes only a path. Only the first rank writes."""
    from skyrl.backends.skyrl_train.distributed.fsdp_strategy import FSDPStrategy  # It needs flash-attn.

    save = FSDPStrategy._save_lora_adapters

    def through_a_folder(strategy: FSDPStrategy, model: Module, folder: str) -> None:
        with io.local_work_dir(folder) if strategy.is_rank_0() else nullcontext(folder) as local:
            save(strategy, model, local)

    FSDPStrategy._save_lora_adapters = through_a_folder


def _keep_gpt_oss_attention() -> None:
    """SkyRL loads gpt-oss with an attention that it lacks, and then puts in one written for an older transformers."""
    from skyrl.backends.skyrl_train.patches.gptoss import patch_transformers

    patch_transformers.patch_GptOssAttention = lambda: None
    GptOssPreTrainedModel.get_correct_attn_implementation = lambda *_, **__: "eager"  # type: ignore[method-assign]


def score_at(model: Module, temperature: float) -> None:
    """SkyRL scores the reference at temperature 1, so a KL term would pull even an untrained policy away from it."""
    model.register_forward_pre_hook(
        lambda _, args, kwargs: (args, kwargs | {"temperature": temperature}), with_kwargs=True
    )


def worker_classes() -> list[Any]:
    """Ray's actor classes for the policy, the critic and the reference."""
    from skyrl.backends.skyrl_train.workers.fsdp import fsdp_worker  # It needs flash-attn, which Megatron may lack.

    class PolicyWorker(PatchedWorker, fsdp_worker.FSDPPolicyWorkerBase):
        pass

    class CriticWorker(PatchedWorker, fsdp_worker.FSDPCriticWorkerBase):
        pass

    class RefWorker(PatchedReference, fsdp_worker.FSDPRefWorkerBase):
        pass

    return [ray.remote(num_gpus=1)(kind) for kind in (PolicyWorker, CriticWorker, RefWorker)]
