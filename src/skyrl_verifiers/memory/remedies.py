"""The settings that save memory, and the search for the mildest of them that make a run fit."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from skyrl_verifiers.config import placement
from skyrl_verifiers.config.keys import Values, overlay
from skyrl_verifiers.config.renamed import ENGINE, ENGINE_ARGUMENTS
from skyrl_verifiers.config.schema import RunConfig
from skyrl_verifiers.config.settings import MICRO_ROWS, MICRO_TOKENS
from skyrl_verifiers.memory.phases import PROCESS_OVERHEAD, Workload, longest_call

TENSOR_PARALLEL, ENGINES = f"{ENGINE}.tensor_parallel_size", f"{ENGINE}.num_engines"
SHARE = f"{ENGINE}.gpu_memory_utilization"
TOKEN_BUDGETS = (8192, 4096, 2048, 1024, 512)
SHARES = (0.85, 0.9)
LORA_RANK = 32
OFFLOADING, LORA = "offloading", "LoRA"


@dataclass(frozen=True)
class Remedy:
    name: str
    doses: list[Values]
    """The mildest comes first."""
    automatic: bool
    """`train` may apply it: it does not change what is learned, and the user has set none of its keys."""


def remedies_for(cfg: RunConfig, load: Workload, chosen: frozenset[str]) -> list[Remedy]:
    """In the order of what they cost."""
    trainer, found = cfg.trainer, []
    roles = [role for role in placement.roles(placement.reading(cfg)) if role in load.shapes]
    if "engine" in load.shapes:
        found += _for_engines(cfg, load, chosen)
    if not roles:
        return found
    budget = trainer.max_tokens_per_microbatch
    budgets: list[Values] = [{MICRO_TOKENS: tokens} for tokens in TOKEN_BUDGETS if budget <= 0 or tokens < budget]
    found.append(Remedy("smaller micro-batches", budgets, chosen.isdisjoint({MICRO_TOKENS, *MICRO_ROWS})))
    for role in roles:
        key = f"trainer.{role}.fsdp_config.cpu_offload"
        found.append(Remedy(OFFLOADING, [{key: True}], key not in chosen))
    for role in roles:
        if role != "ref" and not getattr(trainer, role).model.lora.rank:
            found.append(Remedy(LORA, [{f"trainer.{role}.model.lora.rank": LORA_RANK}], False))
    return found


def _for_engines(cfg: RunConfig, load: Workload, chosen: frozenset[str]) -> list[Remedy]:
    engine, shape = cfg.generator.inference_engine, load.shapes["engine"]
    gpus, window = engine.num_engines * engine.tensor_parallel_size, longest_call(cfg)
    on_a_node = cfg.trainer.placement.policy_num_gpus_per_node
    splits = [
        {TENSOR_PARALLEL: size} | ({ENGINES: gpus // size} if ENGINES in chosen else {})
        for size in (2, 4, 8)
        if engine.tensor_parallel_size < size <= on_a_node
        and not (gpus % size or on_a_node % size or shape.heads % size)
        and not (shape.cache_heads % size and size % shape.cache_heads)
    ]
    others = len(placement.roles(placement.reading(cfg))) * PROCESS_OVERHEAD
    shares = [share for share in SHARES if engine.gpu_memory_utilization < share <= 1 - others / load.card]
    windows = [window] * (window < (shape.window or 0))
    return [
        # Left to `train`, the window would go on cutting episodes off after the user had raised the other limits.
        Remedy("a shorter window", [{ENGINE_ARGUMENTS: {"max_model_len": size}} for size in windows], False),
        Remedy("tensor parallelism", list[Values](splits), chosen.isdisjoint({TENSOR_PARALLEL, ENGINES})),
        Remedy("a larger share for the engines", [{SHARE: share} for share in shares], SHARE not in chosen),
    ]


def mildest(remedies: Sequence[Remedy], excess: Callable[[Values], float]) -> Values:
    """The changes that bring `excess` to zero, or else as low as it goes.

    Remedies are added until the run fits. Each is then taken back as far as the later ones allow.
    """
    taken: list[Values] = []

    def excess_with(index: int, dose: Values) -> float:
        return excess(_together([*taken[:index], dose, *taken[index + 1 :]]))

    def choose(index: int) -> Values:
        none: Values = {}
        return min([none, *remedies[index].doses], key=lambda dose: excess_with(index, dose))

    while len(taken) < len(remedies) and excess(_together(taken)):
        taken.append(choose(len(taken)))
    for index in reversed(range(len(taken))):
        taken[index] = choose(index)
    return _together(taken)


def _together(doses: list[Values]) -> Values:
    changes: Values = {}
    for dose in doses:
        changes = overlay(changes, dose)
    return changes
