"""SkyRL's config, with our own sections beside it.

SkyRL finds nested sections through real type objects, so this module must not postpone its annotations.
"""

from dataclasses import dataclass, field
from typing import Any

from skyrl.train.config import SkyRLTrainConfig

from skyrl_verifiers.config.methods import (
    AdvantageOptions,
    AlgoOptions,
    CollapseOptions,
    CurriculumOptions,
    FilterOptions,
)
from skyrl_verifiers.rollout.options import RolloutOptions
from skyrl_verifiers.warm_start.options import ScratchOptions, WarmStartOptions


@dataclass
class EnvConfig:
    id: str | None = None
    """The ENV_ID."""
    args: dict[str, Any] = field(default_factory=dict)
    """The environment's arguments."""
    data_dir: str | None = None
    """Where `skyvf prepare` put the tasks."""
    mix: list[str | dict[str, Any]] = field(default_factory=list)
    """Several environments to train on, in place of `id`."""
    validation: list[str | dict[str, Any]] = field(default_factory=list)
    """The environments to validate on, if not those that are trained on."""


@dataclass
class LocalConfig:
    device: str = "auto"
    """auto, cpu, mps, cuda or cuda:N."""
    pack_tokens: int = 1024
    """About how many distinct tokens go through the model at once. Lower it to save memory."""
    cache_tokens: int = 32768
    """The most tokens in the sampler's KV cache. Lower it to save memory."""


@dataclass
class GpuConfig:
    worker_nodes: str = "trainer"
    """Where environments run: trainer, all, cpu (the nodes without a GPU), or the name of a custom Ray resource."""
    forward_variables: list[str] = field(default_factory=list)
    """The names of environment variables that workers on other nodes get from this one."""
    autoscale: bool = False
    """The cluster adds nodes on demand, so its GPUs are not counted first."""
    scripted_rollout: bool = True
    """Play a task against a scripted model before any GPU is claimed."""


@dataclass
class SystemConfig:
    CUDA_VISIBLE_DEVICES: str | None = None
    """Sets the variable of that name for the run."""


@dataclass
class RunConfig(SkyRLTrainConfig):
    backend: str = "auto"
    run_dir: str | None = None
    env: EnvConfig = field(default_factory=EnvConfig)
    rollout: RolloutOptions = field(default_factory=RolloutOptions)
    algo: AlgoOptions = field(default_factory=AlgoOptions)
    advantage: AdvantageOptions = field(default_factory=AdvantageOptions)
    filter: FilterOptions = field(default_factory=FilterOptions)
    curriculum: CurriculumOptions = field(default_factory=CurriculumOptions)
    collapse: CollapseOptions = field(default_factory=CollapseOptions)
    system: SystemConfig = field(default_factory=SystemConfig)
    local: LocalConfig = field(default_factory=LocalConfig)
    warm_start: WarmStartOptions = field(default_factory=WarmStartOptions)
    scratch: ScratchOptions = field(default_factory=ScratchOptions)
    gpu: GpuConfig = field(default_factory=GpuConfig)
