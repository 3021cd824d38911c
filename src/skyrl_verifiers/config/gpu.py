"""The GPU backend's own rules. SkyRL checks these only after it has claimed the GPUs, or never."""

import math
from dataclasses import fields
from typing import Any

from skyrl.backends.skyrl_train.inference_servers.engine_utils import get_sampling_params_for_backend
from skyrl.backends.skyrl_train.utils.ppo_utils import LOSSES_WITH_OLD_LOGPROBS

from skyrl_verifiers.config import placement
from skyrl_verifiers.config.renamed import ENGINE
from skyrl_verifiers.config.schema import RunConfig
from skyrl_verifiers.config.settings import Settings
from skyrl_verifiers.errors import UserError
from skyrl_verifiers.gpu.machine import has_flash_attn_stand_in
from skyrl_verifiers.local.sampling import SamplingParams
from skyrl_verifiers.rollout.engine import check_sampling_keys
from skyrl_verifiers.rollout.generator import check_engine_features

STRATEGIES = ("fsdp", "fsdp2", "megatron")


def unused_keys(settings: Settings) -> list[str]:
    return sorted(key for key in settings.chosen if key.startswith("local."))


def check(cfg: RunConfig) -> None:
    trainer, engine = cfg.trainer, cfg.generator.inference_engine
    if trainer.strategy not in STRATEGIES:
        raise UserError(f"There is no trainer.strategy '{trainer.strategy}'. Choose fsdp or megatron.")
    if engine.backend != "vllm":
        raise UserError(f"SkyRL has no engine '{engine.backend}'. Set {ENGINE}.backend=vllm.")
    check_engine_features(cfg.generator)
    if not 0 < engine.gpu_memory_utilization <= 1:
        raise UserError(f"{ENGINE}.gpu_memory_utilization is a share of a GPU. Give a number above 0 and up to 1.")
    if trainer.flash_attn and has_flash_attn_stand_in():
        raise UserError("This runtime has no flash-attn. Leave trainer.flash_attn out, or unset SKYVF_RUNTIME.")
    if trainer.strategy != "megatron" and trainer.remove_microbatch_padding and not trainer.flash_attn:
        raise UserError("Packing sequences needs flash-attn. Set trainer.remove_microbatch_padding=false.")
    for name in ("sampling_params", "eval_sampling_params"):
        _check_sampling(name, getattr(cfg.generator, name))
    _check_placement(cfg)
    if trainer.fully_async.enabled:
        _check_asynchronous(cfg)


def _check_sampling(name: str, config: Any) -> None:
    """vLLM would refuse every request, or ignore a misspelt setting."""
    params = get_sampling_params_for_backend("vllm", config) | {"repetition_penalty": config.repetition_penalty}
    check_sampling_keys(params)
    try:
        # The local engine has vLLM's rules for the settings that it knows.
        SamplingParams.parse({field.name: params.get(field.name) for field in fields(SamplingParams)})
    except (ValueError, TypeError) as error:
        raise UserError(f"Change generator.{name}: {error}.") from error
    if config.top_k < -1:
        raise UserError(f"Change generator.{name}: top_k must be -1, for all tokens, or more.")


def _check_placement(cfg: RunConfig) -> None:
    get = placement.reading(cfg)
    policy = math.prod(placement.layout(get, "policy"))
    if cfg.trainer.placement.colocate_all:
        each, count = placement.gpus_per_engine(get), cfg.generator.inference_engine.num_engines
        if count * each != policy:
            raise UserError(
                f"Colocated engines must fill the policy's {policy} GPU(s), but there are {count} of {each} GPU(s) "
                f"each. Change NUM_GPUS, {ENGINE}.num_engines or tensor_parallel_size, or set "
                "trainer.placement.colocate_all=false."
            )
        for role in placement.roles(get):
            if math.prod(placement.layout(get, role)) != policy:
                raise UserError(
                    f"Colocated models must all have the policy's {policy} GPU(s). Leave trainer.placement."
                    f"{role}_num_nodes and {role}_num_gpus_per_node out, or set trainer.placement.colocate_all=false."
                )
    multiple = placement.task_multiple(get)
    # SkyRL would cut the batch short, and then fail an assertion in the first step.
    if cfg.trainer.train_batch_size % multiple:
        raise UserError(
            f"{cfg.trainer.train_batch_size} tasks of {cfg.generator.n_samples_per_prompt} samples cannot be shared "
            f"evenly among the GPUs. Make trainer.train_batch_size a multiple of {multiple}."
        )


def _check_asynchronous(cfg: RunConfig) -> None:
    trainer, options, algorithm = cfg.trainer, cfg.trainer.fully_async, cfg.trainer.algorithm
    batch, most = trainer.train_batch_size, trainer.train_batch_size * (options.max_staleness_steps + 1)
    anchored = algorithm.policy_loss_type == "cispo" and algorithm.cispo.cispo_anchor == "rollout"
    needs = {
        "trainer.placement.colocate_all=false": not trainer.placement.colocate_all,
        "trainer.policy_mini_batch_size equal to trainer.train_batch_size": trainer.policy_mini_batch_size == batch,
        f"trainer.fully_async.num_parallel_generation_workers from {batch} to {most}": (
            batch <= options.num_parallel_generation_workers <= most
        ),
        "a trainer.algorithm.policy_loss_type that compares with the sampler's logprobs, such as rollout_is": (
            anchored or algorithm.policy_loss_type not in LOSSES_WITH_OLD_LOGPROBS
        ),
        "trainer.fully_async.sample_full_batch in place of trainer.algorithm.dynamic_sampling": (
            algorithm.dynamic_sampling.type is None
        ),
        "trainer.algorithm.zero_variance_filter=true with sample_full_batch": (
            algorithm.zero_variance_filter or not options.sample_full_batch
        ),
        "generator.batched=false": not cfg.generator.batched,
        "trainer.fully_async.simulate_training=false, since a simulated run trains nothing": (
            not options.simulate_training
        ),
    }
    if missing := [need for need, met in needs.items() if not met]:
        raise UserError(f"The fully asynchronous trainer needs {'; and '.join(missing)}.")
