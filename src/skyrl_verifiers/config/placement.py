"""How many GPUs a config asks for, and how its rows are shared among them.

Each function takes `get`, which gives the value of a dotted key, so it serves a config that is still being derived too.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import Any

from skyrl.train.config import SkyRLTrainConfig

from skyrl_verifiers.config.renamed import ENGINE

Getter = Callable[[str], Any]
TEACHER_ENGINE = "trainer.teacher.inference_engine"


@dataclass(frozen=True)
class Claim:
    """GPUs that nothing else in the run uses. SkyRL reserves a CPU with each."""

    holder: str
    nodes: int
    gpus_per_node: int
    """So many must be on one node."""

    @property
    def gpus(self) -> int:
        return self.nodes * self.gpus_per_node


def reading(cfg: SkyRLTrainConfig) -> Getter:
    return lambda key: reduce(getattr, key.split("."), cfg)


def roles(get: Getter) -> list[str]:
    """The models that the run loads."""
    reference = get("trainer.algorithm.use_kl_loss") or get("trainer.algorithm.use_kl_in_reward")
    return ["policy", *["ref"] * bool(reference), *["critic"] * bool(get("trainer.critic.model.path"))]


def layout(get: Getter, role: str) -> tuple[int, int]:
    return get(f"trainer.placement.{role}_num_nodes"), get(f"trainer.placement.{role}_num_gpus_per_node")


def gpus_per_engine(get: Getter, engine: str = ENGINE) -> int:
    return math.prod(get(f"{engine}.{kind}_parallel_size") for kind in ("tensor", "pipeline", "data"))


def has_own_engines(get: Getter) -> bool:
    return get(f"{ENGINE}.external_proxy_url") is None and get(f"{ENGINE}.external_server_urls") is None


def launches_teacher(get: Getter) -> bool:
    return bool(get("trainer.teacher.model")) and get("trainer.teacher.backend") == "skyrl"


def data_parallel_size(get: Getter, role: str) -> int:
    if get("backend") != "gpu":
        return 1
    if get("trainer.strategy") == "megatron" and role != "critic":
        kinds = ("tensor_model", "pipeline_model", "context")
        per_copy = math.prod(get(f"trainer.{role}.megatron_config.{kind}_parallel_size") for kind in kinds)
    else:
        per_copy = get(f"trainer.{role}.sequence_parallel_size")
    return max(1, math.prod(layout(get, role)) // per_copy)


def task_multiple(get: Getter) -> int:
    """The fewest tasks whose rows every model's ranks can share evenly."""
    ranks = math.lcm(*(data_parallel_size(get, role) for role in roles(get)))
    return ranks // math.gcd(ranks, get("generator.n_samples_per_prompt"))


def claims(get: Getter) -> list[Claim]:
    """A teacher is never colocated."""
    gpus = get(f"{TEACHER_ENGINE}.num_engines") * gpus_per_engine(get, TEACHER_ENGINE)
    return _student_claims(get) + [Claim("the teacher", gpus, 1)] * launches_teacher(get)


def _student_claims(get: Getter) -> list[Claim]:
    if get("trainer.placement.colocate_all"):
        return [Claim("the colocated models and engines", math.prod(layout(get, "policy")), 1)]
    apart = [role for role in roles(get) if role != "ref" or not get("trainer.placement.colocate_policy_ref")]
    found = [Claim(f"the {'reference' if role == 'ref' else role}", *layout(get, role)) for role in apart]
    if has_own_engines(get):
        found.append(Claim("the engines", get(f"{ENGINE}.num_engines") * gpus_per_engine(get), 1))
    return found
