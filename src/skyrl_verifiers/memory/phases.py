"""The phases of a step, and what each holds. Models that share GPUs take turns, while the others wait on the host."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from skyrl_verifiers.config import placement
from skyrl_verifiers.config.renamed import ENGINE
from skyrl_verifiers.config.schema import RunConfig
from skyrl_verifiers.memory import fsdp, vllm
from skyrl_verifiers.memory.records import GIB, FsdpModel, MicroBatch, ModelShape, Phase, ServedModel

# Each process on a GPU keeps its CUDA context and NCCL's buffers there, even while its model is offloaded.
PROCESS_OVERHEAD = GIB
# The share that torch's allocator loses between tensors.
FRAGMENTATION = 0.05
# With one of these, an engine's memory is not what the model's config says.
OWN_ENGINE_MEMORY = frozenset({"quantization", "quantization_config", "cpu_offload_gb", "kv_cache_memory_bytes"})
FULL_PRECISION = ("fp32", "float32", "32")
SAMPLING = "sampling"


@dataclass(frozen=True)
class Workload:
    """What a plan needs beside the config."""

    card: int
    shapes: dict[str, ModelShape]
    """By role, and for `engine` and `teacher`. A model that is missing is not estimated."""
    row_tokens: int
    fused_loss: bool = True


def phases_of(cfg: RunConfig, load: Workload) -> list[Phase]:
    return [*_trainer_phases(cfg, load), *_engine_phases(cfg, load)]


def longest_row(cfg: RunConfig, window: int | None = None, longest_prompt: int | None = None) -> int:
    """The most tokens that the limits allow in a training row. `longest_prompt` is for episodes of one turn."""
    generator = cfg.generator
    reply, served = generator.sampling_params.max_generate_length, generator.inference_engine.engine_init_kwargs
    whole = min(generator.max_input_length, longest_prompt or generator.max_input_length) + reply
    return min(whole, _window(served.get("max_model_len")) or window or whole, cfg.rollout.max_episode_tokens or whole)


def longest_call(cfg: RunConfig) -> int:
    """The window that an engine needs so as to cut off nothing, in training or evaluation."""
    generator = cfg.generator
    replies = (params.max_generate_length for params in (generator.sampling_params, generator.eval_sampling_params))
    return generator.max_input_length + max(replies)


def held_as(cfg: RunConfig, role: str, shape: ModelShape, fused_loss: bool) -> FsdpModel:
    trainer, own = cfg.trainer, getattr(cfg.trainer, role)
    gpus, sharding = math.prod(placement.layout(placement.reading(cfg), role)), own.fsdp_config
    rank = 0 if role == "ref" else own.model.lora.rank
    frozen = role == "ref" or (role == "policy" and rank)
    precision = sharding.mixed_precision
    return FsdpModel(
        shape,
        shards=sharding.fsdp_size if 0 < sharding.fsdp_size < gpus else gpus,
        slices=own.sequence_parallel_size,
        weight_bytes=2 if frozen and trainer.bf16 else 4,
        compute_bytes=4 if precision and precision.param_dtype in FULL_PRECISION else 2,
        lora_rank=rank,
        offloaded=sharding.cpu_offload,
        reshards=sharding.reshard_after_forward is not False,
        checkpointing=trainer.gradient_checkpointing,
        has_logits=role != "critic",
        fused_loss=fused_loss,
        entropy_loss=trainer.algorithm.use_entropy_loss,
        entropy_chunk=trainer.logprobs_chunk_size,
    )


def kept_on_hosts(cfg: RunConfig, role: str, shape: ModelShape) -> int:
    """By all of an offloaded model's ranks together."""
    model = held_as(cfg, role, shape, True)
    whole, gpus = replace(model, shards=1, offloaded=False), math.prod(placement.layout(placement.reading(cfg), role))
    state = fsdp.weights(whole) + (0 if role == "ref" else fsdp.gradients(whole) + fsdp.optimiser(whole))
    return state * gpus // model.shards if model.offloaded else 0


def served_as(cfg: RunConfig, section: str, shape: ModelShape) -> ServedModel:
    engine = placement.reading(cfg)(section)
    arguments = engine.engine_init_kwargs
    size = 4 if arguments.get("dtype", engine.model_dtype) in FULL_PRECISION else 2
    given = arguments.get("max_model_len")
    return ServedModel(
        shape,
        # Given -1 or `auto`, vLLM takes the window that fits.
        window=_window(given) or (shape.window if given is None else None) or longest_call(cfg),
        tensor_parallel=engine.tensor_parallel_size,
        pipeline_parallel=engine.pipeline_parallel_size,
        expert_parallel=engine.data_parallel_size if shape.routed else 1,
        weight_bytes=size,
        cache_bytes=size if arguments.get("kv_cache_dtype", "auto") in ("auto", "bfloat16", "float16") else 1,
        batched_tokens=engine.max_num_batched_tokens,
        sequences=engine.max_num_seqs,
    )


def micro_batch(cfg: RunConfig, role: str, row_tokens: int, training: bool) -> MicroBatch:
    """The largest that a GPU can get, of rows up to that length."""
    trainer, budget = cfg.trainer, cfg.trainer.max_tokens_per_microbatch
    tasks = getattr(trainer, f"{role}_mini_batch_size") if training else trainer.train_batch_size
    ranks = placement.data_parallel_size(placement.reading(cfg), role)
    rows = math.ceil(tasks * cfg.generator.n_samples_per_prompt / ranks)
    if budget <= 0:
        most = trainer.micro_train_batch_size_per_gpu if training else trainer.micro_forward_batch_size_per_gpu
        return MicroBatch(min(rows, most), row_tokens, trainer.remove_microbatch_padding)
    tokens = min(rows * row_tokens, max(budget, row_tokens))  # Slightly shorter rows may fill the budget exactly.
    rows = math.ceil(tokens / row_tokens)
    return MicroBatch(rows, tokens // rows, trainer.remove_microbatch_padding)


def _trainer_phases(cfg: RunConfig, load: Workload) -> Iterator[Phase]:
    roles = [role for role in placement.roles(placement.reading(cfg)) if role in load.shapes]
    models = {role: held_as(cfg, role, load.shapes[role], load.fused_loss) for role in roles}

    def phase(name: str, role: str, parts: dict[str, int]) -> Phase:
        beside = _sharing(cfg, role)
        waiting = sum(_left_behind(cfg, other, models[other]) for other in beside & models.keys())
        own = _left_behind(cfg, role, models[role]) if "optimiser" in parts else 0
        parts = parts | {"optimiser": parts.get("optimiser", 0) + waiting - own}
        overhead = len(beside) * PROCESS_OVERHEAD + round(FRAGMENTATION * sum(parts.values()))
        return Phase(name, load.card, {part: size for part, size in parts.items() if size}, {"overhead": overhead})

    for role, model in models.items():
        name = "reference" if role == "ref" else role
        if role != "ref":
            batch = micro_batch(cfg, role, load.row_tokens, training=True)
            yield phase(f"{name} update", role, fsdp.updating(model, batch))
        batch = micro_batch(cfg, role, load.row_tokens, training=False)
        yield phase(f"{name} scoring", role, fsdp.scoring(model, batch))
    if "policy" in models and cfg.trainer.placement.colocate_all and (engine := _engine(cfg, ENGINE, load)):
        policy = models["policy"]
        largest = 0 if policy.lora_rank else policy.shape.root_parameters * engine.weight_bytes
        parts = {"weights": fsdp.weights(policy), "gathered weights": largest, "engine's weights": vllm.weights(engine)}
        yield phase("weight transfer", "policy", parts)


def _sharing(cfg: RunConfig, role: str) -> set[str]:
    """The processes on one of a role's GPUs."""
    where, roles = cfg.trainer.placement, set(placement.roles(placement.reading(cfg)))
    if where.colocate_all:
        return roles | {"engine"}
    return roles - {"critic"} if where.colocate_policy_ref and role != "critic" else {role}


def _left_behind(cfg: RunConfig, role: str, model: FsdpModel) -> int:
    """The optimiser's state that stays on the GPU outside its model's update."""
    if role == "ref":
        return 0
    alone = not cfg.trainer.placement.colocate_all and _sharing(cfg, role) == {role}
    return fsdp.optimiser(model) if alone or not getattr(cfg.trainer, role).optimizer_config.offload_after_step else 0


def _engine(cfg: RunConfig, section: str, load: Workload) -> ServedModel | None:
    shape, engine = load.shapes.get("engine" if section == ENGINE else "teacher"), placement.reading(cfg)(section)
    if shape is None or engine.fp8_weight_sync_mode or OWN_ENGINE_MEMORY & engine.engine_init_kwargs.keys():
        return None
    return served_as(cfg, section, shape)


def _engine_phases(cfg: RunConfig, load: Workload) -> Iterator[Phase]:
    for name, section in ((SAMPLING, ENGINE), ("teacher", placement.TEACHER_ENGINE)):
        if model := _engine(cfg, section, load):
            engine = placement.reading(cfg)(section)
            share = engine.engine_init_kwargs.get("gpu_memory_utilization", engine.gpu_memory_utilization)
            # vLLM fills its share with cache, and does not start unless that holds one sequence of its whole window.
            assumed = {"least cache": vllm.cache(model, model.window), "overhead": vllm.workspace(model)}
            yield Phase(name, int(share * load.card), {"engine's weights": vllm.weights(model)}, assumed)


def _window(given: object) -> int | None:
    return given if isinstance(given, int) and given > 0 else None
