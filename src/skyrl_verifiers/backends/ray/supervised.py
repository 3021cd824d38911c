"""The warm start on SkyRL's policy workers, across the policy's GPUs."""

import copy
import pkgutil
import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import ray
from skyrl.backends.skyrl_train.training_batch import TensorList, TrainingInputBatch
from skyrl.backends.skyrl_train.utils.ppo_utils import PolicyLossType, sync_registries
from skyrl.backends.skyrl_train.workers.worker import PPORayActorGroup
from skyrl.backends.skyrl_train.workers.worker_dispatch import WorkerDispatch
from skyrl.train.dataset.collators import DefaultCollator
from transformers import PreTrainedTokenizerBase

from skyrl_verifiers.backends.lesson import BETAS, MAX_GRAD_NORM, WEIGHT_DECAY, Lesson, require_finite
from skyrl_verifiers.backends.ray import fsdp_workers
from skyrl_verifiers.backends.ray.export import save_merged
from skyrl_verifiers.config import placement
from skyrl_verifiers.config.derive import MEGATRON_SCHEDULER
from skyrl_verifiers.config.schema import RunConfig
from skyrl_verifiers.images import images_in
from skyrl_verifiers.rollout.chat.vision import Vision, vision_of
from skyrl_verifiers.types import Row

LOSS = PolicyLossType.CROSS_ENTROPY.value
MEGATRON_WORKER = "skyrl.backends.skyrl_train.workers.megatron.megatron_worker:PolicyWorker"


def imitate_on_ranks(
    cfg: RunConfig, tokenizer: PreTrainedTokenizerBase, lesson: Lesson, folder: Path
) -> Iterator[float]:
    """Ray is connected, and nothing else holds its GPUs."""
    cfg = _supervised(cfg, lesson)
    trainer, fsdp = cfg.trainer, cfg.trainer.strategy == "fsdp"
    vision = vision_of(trainer.policy.model.path, cfg.generator, cfg.rollout)
    sync_registries()
    workers = PPORayActorGroup(
        trainer,
        *placement.layout(placement.reading(cfg), "policy"),
        fsdp_workers.worker_classes()[0] if fsdp else pkgutil.resolve_name(MEGATRON_WORKER),
        sequence_parallel_size=trainer.policy.sequence_parallel_size,
    )
    try:
        ray.get(workers.async_init_model(trainer.policy.model.path, num_training_steps=lesson.steps))
        dispatch = WorkerDispatch(cfg, workers)
        # Megatron takes no short micro-batch.
        multiple = dispatch.dp_size("policy") * (1 if fsdp else trainer.micro_train_batch_size_per_gpu)
        for step, rows in enumerate(lesson.batches(), 1):
            batch = _batch(rows, multiple, tokenizer, vision)
            output = dispatch.forward_backward("policy", batch, loss_fn=LOSS, return_per_token_outputs=False)
            require_finite(dispatch.optim_step("policy") or 0.0, step)
            yield output.metrics["loss"]
        dispatch.save_hf_model("policy", str(folder), tokenizer)
    finally:
        workers.shutdown()
    if (folder / "adapter_config.json").exists():  # SkyRL exports an adapter alone, and RL begins a new one.
        adapter = folder.rename(folder.with_name(f"{folder.name}_adapter"))
        save_merged(trainer.policy, adapter, folder)
        shutil.rmtree(adapter)


def _supervised(cfg: RunConfig, lesson: Lesson) -> RunConfig:
    """The run's config, without what is meant for RL."""
    cfg = copy.deepcopy(cfg)
    trainer = cfg.trainer
    trainer.placement.colocate_all = trainer.placement.colocate_policy_ref = False
    trainer.algorithm.policy_loss_type = LOSS
    trainer.algorithm.temperature = 1.0  # The workers divide their logits by it.
    trainer.algorithm.enable_sample_support_replay = trainer.policy.megatron_config.moe_enable_routing_replay = False
    trainer.algorithm.use_entropy_loss = trainer.algorithm.use_kl_loss = False
    trainer.policy.optimizer_config = replace(
        trainer.policy.optimizer_config,
        lr=lesson.lr,
        adam_betas=list(BETAS),
        weight_decay=WEIGHT_DECAY,
        max_grad_norm=MAX_GRAD_NORM,
        num_warmup_steps=lesson.warm_up_steps,
        scheduler="linear" if trainer.strategy == "fsdp" else MEGATRON_SCHEDULER,
    )
    return cfg


def _batch(
    rows: list[Row], multiple: int, tokenizer: PreTrainedTokenizerBase, vision: Vision | None
) -> TrainingInputBatch:
    """Rows that train nothing fill it up, so that the ranks can share it. Its mask averages over the tokens."""
    filler = Row(rows[0].prompt_ids[:1], rows[0].response_ids[:1], [0], [0.0])
    examples: list[dict[str, Any]] = [
        {
            "input_ids": (ids := row.prompt_ids + row.response_ids),
            "attention_mask": [1] * len(ids),
            "num_actions": len(row.response_ids),
            "loss_mask": row.loss_mask,
        }
        for row in [*rows, *[filler] * (-len(rows) % multiple)]
    ]
    batch = DefaultCollator(tokenizer, micro_train_batch_size_per_gpu=1)(examples, len(examples))
    if vision and any(images := [images_in(example["input_ids"]) for example in examples]):
        for name, tensors in vision.of_rows(images).items():
            batch[name] = TensorList(tensors)
    return batch
