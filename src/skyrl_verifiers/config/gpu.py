"""The GPU backend's own rules. SkyRL checks these only after it has claimed the GPUs, or never."""

import math

from skyrl.backends.skyrl_train.utils.lora_targets import check_lora_group_flags
from skyrl.backends.skyrl_train.utils.ppo_utils import LOSSES_WITH_OLD_LOGPROBS
from skyrl.train.config import InferenceEngineConfig

from skyrl_verifiers.config import placement
from skyrl_verifiers.config.derive import MAX_LORA_RANK, MEGATRON_SCHEDULER, PROCESSED_LOGPROBS, VLLM_LORA_RANKS
from skyrl_verifiers.config.renamed import ENGINE
from skyrl_verifiers.config.sampling import check_sampling
from skyrl_verifiers.config.schema import RunConfig
from skyrl_verifiers.errors import UserError, count, require_choice
from skyrl_verifiers.machine import has_flash_attn_stand_in

STRATEGIES = ("fsdp", "fsdp2", "megatron")
DTYPES = ("bfloat16", "float16", "float32")
WEIGHT_SYNCS = ("nccl", "delta", "sharded_rdt", "rdt")
# The others, such as pissa, also change the base weights, and the engines are sent only the adapter.
LORA_STARTS = ("kaiming", "gaussian", "orthogonal")


def is_unused(key: str) -> bool:
    return key.startswith(("local.", "trainer.ref.model.lora.", "trainer.critic.model.lora.max_lora_rank"))


def check(cfg: RunConfig) -> None:
    trainer, engine = cfg.trainer, cfg.generator.inference_engine
    require_choice("trainer.strategy", trainer.strategy, STRATEGIES)
    if engine.backend != "vllm":
        raise UserError(f"SkyRL has no engine '{engine.backend}'. Set {ENGINE}.backend=vllm.")
    if trainer.flash_attn and has_flash_attn_stand_in():
        raise UserError("This runtime has no flash-attn. Leave trainer.flash_attn out, or unset SKYVF_RUNTIME.")
    if trainer.strategy != "megatron" and trainer.remove_microbatch_padding and not trainer.flash_attn:
        raise UserError("Packing sequences needs flash-attn. Set trainer.remove_microbatch_padding=false.")
    check_sampling(cfg.generator, local=False)
    _check_engine_arguments(engine, ENGINE)
    _check_engine_arguments(trainer.teacher.inference_engine, placement.TEACHER_ENGINE)
    _check_router(cfg)
    _check_models(cfg)
    _check_placement(cfg)
    if trainer.fully_async.enabled:
        _check_asynchronous(cfg)


def _check_engine_arguments(engine: InferenceEngineConfig, section: str) -> None:
    if not 0 < engine.gpu_memory_utilization <= 1:
        raise UserError(f"{section}.gpu_memory_utilization is a share of a GPU. Give a number above 0 and up to 1.")
    require_choice(f"{section}.model_dtype", engine.model_dtype, DTYPES)
    require_choice(f"{section}.weight_sync_backend", engine.weight_sync_backend, WEIGHT_SYNCS)
    for kind in ("engine", "prefill", "decode"):
        arguments, key = getattr(engine, f"{kind}_init_kwargs"), f"{section}.{kind}_init_kwargs"
        for name in (f"{parallel}_parallel_size" for parallel in ("tensor", "pipeline", "data")):
            if arguments.get(name, getattr(engine, name)) != getattr(engine, name):
                raise UserError(f"SkyRL would not reserve the GPUs for {key}.{name}. Set {section}.{name} instead.")
        if arguments.get("logprobs_mode", PROCESSED_LOGPROBS) != PROCESSED_LOGPROBS:
            raise UserError(
                f"SkyRL's engines give {PROCESSED_LOGPROBS}, not logits or raw logprobs. Leave {key}.logprobs_mode out."
            )


def _check_router(cfg: RunConfig) -> None:
    engine = cfg.generator.inference_engine
    limit, ours = engine.router_init_kwargs.get("request_timeout_secs"), cfg.rollout.engine_timeout
    if not isinstance(limit, int) or limit < min(ours, 2**31):
        raise UserError(
            f"The router would give a request up before rollout.engine_timeout, {ours:g} s. Leave "
            f"{ENGINE}.router_init_kwargs.request_timeout_secs out, or give it as many whole seconds."
        )


def _check_models(cfg: RunConfig) -> None:
    trainer, get, lora = cfg.trainer, placement.reading(cfg), cfg.trainer.policy.model.lora
    if lora.rank:
        check_lora_group_flags(lora.target_modules, lora.train_attn, lora.train_mlp, lora.init_adapter_path)
    if lora.max_lora_rank is not None:
        require_choice(MAX_LORA_RANK, str(lora.max_lora_rank), list(map(str, VLLM_LORA_RANKS)))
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
                f"trainer.{role}.sequence_parallel_size and fsdp_config.fsdp_size must divide its "
                f"{count(gpus, 'GPU')}. Change them, or NUM_GPUS."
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
        each, engines = placement.gpus_per_engine(get), cfg.generator.inference_engine.num_engines
        if engines * each != policy:
            raise UserError(
                f"Colocated engines must fill the policy's {count(policy, 'GPU')}, but the config has "
                f"{count(engines, 'engine')} of {count(each, 'GPU')} each. Change NUM_GPUS, {ENGINE}.num_engines or "
                "tensor_parallel_size, or set trainer.placement.colocate_all=false."
            )
        for role in placement.roles(get):
            if math.prod(placement.layout(get, role)) != policy:
                raise UserError(
                    f"Colocated models must all have the policy's {count(policy, 'GPU')}. Leave trainer.placement."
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
