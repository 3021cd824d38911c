"""SkyRL's config, with our own sections beside it.

SkyRL finds nested sections through real type objects, so this module must not postpone its annotations.
"""

from dataclasses import dataclass, field
from typing import Any

from skyrl.train.opd import OPDExpConfig

from skyrl_verifiers.config.judge import JudgeOptions
from skyrl_verifiers.config.methods import (
    AdvantageOptions,
    AlgoOptions,
    CollapseOptions,
    CurriculumOptions,
    FilterOptions,
)
from skyrl_verifiers.config.rollout import RolloutOptions
from skyrl_verifiers.config.warm_start import ScratchOptions, WarmStartOptions


@dataclass
class EnvConfig:
    id: str | None = None
    """The `ENV_ID`."""
    args: dict[str, Any] = field(default_factory=dict)
    """The environment's arguments. Set one with `env.args.NAME=VALUE`."""
    data_dir: str | None = None
    """Where `skyvf prepare` put the tasks. By default `~/data/<name>`."""
    mix: list[str | dict[str, Any]] = field(default_factory=list)
    """Several environments to train on, in place of `env.id`."""
    validation: list[str | dict[str, Any]] = field(default_factory=list)
    """The environments to validate on, if not those that are trained on."""


@dataclass
class LocalConfig:
    device: str = "auto"
    """`cuda`, `cuda:N`, `mps` or `cpu`. `auto` takes the first that is present."""
    pack_tokens: int = 1024
    """About how many distinct tokens go through the model at once. Lower it to save memory."""
    cache_tokens: int = 32768
    """The most tokens in the sampler's KV cache. Lower it to save memory."""


@dataclass
class GpuConfig:
    worker_nodes: str = "trainer"
    """Where environments run: beside the `trainer`, on `all` nodes, on the `cpu` nodes that have no GPU, or on those
    with the custom Ray resource of this name."""
    forward_variables: list[str] = field(default_factory=list)
    """Names of variables that workers on other nodes get from your shell. One that an argument names as `env:NAME`
    always goes."""
    autoscale: bool = False
    """The cluster adds nodes on demand, so its GPUs are not counted first."""
    scripted_rollout: bool = True
    """Play a task against a scripted model before any GPU is claimed. Turn it off for an environment that fails only on
    scripted replies."""
    check_memory: bool = True
    """Fit unset keys to the GPUs' memory, and refuse a run that cannot fit."""
    memory_gib: float | None = None
    """The memory of each GPU, for that check. By default it is that of this machine's, and unknown on a cluster."""


@dataclass
class SystemConfig:
    CUDA_VISIBLE_DEVICES: str | None = None
    """Sets the variable of that name for the run."""


@dataclass
class RunConfig(OPDExpConfig):
    """The base is `SkyRLTrainConfig` with SkyRL's keys for a teacher."""

    backend: str = "auto"
    """`gpu` or `local`. `auto` means `gpu` on Linux with an NVIDIA GPU."""
    run_dir: str | None = None
    """The run folder, which must be new or empty. By default `runs/<name>-<time>-<random>`."""
    env: EnvConfig = field(default_factory=EnvConfig)
    rollout: RolloutOptions = field(default_factory=RolloutOptions)
    judge: JudgeOptions = field(default_factory=JudgeOptions)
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
