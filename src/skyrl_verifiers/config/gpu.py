"""The GPU backend's own rules. SkyRL checks these only after it has claimed the GPUs, or never."""

import math
from dataclasses import fields
from typing import Any

from skyrl.backends.skyrl_train.inference_servers.engine_utils import get_sampling_params_for_backend
from skyrl.backends.skyrl_train.utils.ppo_utils import LOSSES_WITH_OLD_LOGPROBS

from skyrl_verifiers.config import placement
from skyrl_verifiers.config.derive import MEGATRON_SCHEDULER, VLLM_LORA_RANKS
from skyrl_verifiers.config.renamed import ENGINE
from skyrl_verifiers.config.rollout import check_engine_features, check_sampling_keys
from skyrl_verifiers.config.sampling import SamplingParams
from skyrl_verifiers.config.schema import RunConfig
from skyrl_verifiers.config.settings import Settings
from skyrl_verifiers.errors import UserError
from skyrl_verifiers.machine import has_flash_attn_stand_in

STRATEGIES = ("fsdp", "fsdp2", "megatron")
DTYPES = ("bfloat16", "float16", "float32")
WEIGHT_SYNCS = ("nccl", "delta", "sharded_rdt", "rdt")
# The others, such as pissa, also change the base weights, and the engines are sent only the adapter.
LORA_STARTS = ("kaiming", "gaussian", "orthogonal")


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
    _check_engine_arguments(cfg)
    _check_models(cfg)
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


def _check_engine_arguments(cfg: RunConfig) -> None:
    engine = cfg.generator.inference_engine
    for name, choices in (("model_dtype", DTYPES), ("weight_sync_backend", WEIGHT_SYNCS)):
        if getattr(engine, name) not in choices:
            raise UserError(
                f"There is no {ENGINE}.{name} '{getattr(engine, name)}'. Choose from: {', '.join(choices)}."
            )
    for kind in ("engine", "prefill", "decode"):
        arguments, key = getattr(engine, f"{kind}_init_kwargs"), f"{ENGINE}.{kind}_init_kwargs"
        for name in (f"{parallel}_parallel_size" for parallel in ("tensor", "pipeline", "data")):
            if arguments.get(name, getattr(engine, name)) != getattr(engine, name):
                raise UserError(f"SkyRL would not reserve the GPUs for {key}.{name}. Set {ENGINE}.{name} instead.")
        if str(arguments.get("logprobs_mode")).endswith("logits"):
            raise UserError(f"Training needs logprobs, not logits. Leave {key}.logprobs_mode out.")
    limit, ours = engine.router_init_kwargs.get("request_timeout_secs"), cfg.rollout.engine_timeout
    if not isinstance(limit, int) or limit < min(ours, 2**31):
        raise UserError(
            f"The router would give a request up before rollout.engine_timeout, {ours:g} s. Leave "
            f"{ENGINE}.router_init_kwargs.request_timeout_secs out, or give it as many whole seconds."
        )


def _check_models(cfg: RunConfig) -> None:
    trainer, get, lora = cfg.trainer, placement.reading(cfg), cfg.trainer.policy.model.lora
    if trainer.strategy == "megatron":
        if trainer.policy.optimizer_config.scheduler != MEGATRON_SCHEDULER:
            raise UserError(
                f"Megatron has one trainer.policy.optimizer_config.scheduler. Set it to {MEGATRON_SCHEDULER}."
            )
        return
    if lora.rank > VLLM_LORA_RANKS[-1]:
        raise UserError(
            f"vLLM takes no adapter that large. Lower trainer.policy.model.lora.rank to {VLLM_LORA_RANKS[-1]}."
        )
    if lora.rank and lora.init_method not in LORA_STARTS:
        raise UserError(
            f"With trainer.policy.model.lora.init_method={lora.init_method}, the engines could sample from another "
            f"model than the one that is trained. Choose from: {', '.join(LORA_STARTS)}."
        )
    for role in placement.roles(get):
        gpus = math.prod(placement.layout(get, role))
        slices, shards = get(f"trainer.{role}.sequence_parallel_size"), get(f"trainer.{role}.fsdp_config.fsdp_size")
        if gpus % slices or (0 < shards < gpus and gpus % shards):
            raise UserError(
                f"trainer.{role}.sequence_parallel_size and fsdp_config.fsdp_size must divide its {gpus} GPU(s). "
                "Change them, or NUM_GPUS."
            )
        # SkyRL exchanges the slices only within flash-attn. Without it, each would attend to itself alone.
        if slices > 1 and not (trainer.flash_attn and trainer.remove_microbatch_padding):
            raise UserError(
                f"trainer.{role}.sequence_parallel_size needs trainer.flash_attn and remove_microbatch_padding, which "
                "the runtime 'pypi' cannot give. Turn them on, or set it to 1."
            )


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
