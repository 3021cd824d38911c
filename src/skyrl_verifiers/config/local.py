"""What the local backend makes of SkyRL's keys."""

from dataclasses import replace
from typing import Any

from skyrl.backends.skyrl_train.inference_servers.engine_utils import get_sampling_params_for_backend
from skyrl.train.config import PlacementConfig
from transformers import SchedulerType

from skyrl_verifiers.config.schema import RunConfig
from skyrl_verifiers.config.settings import Settings
from skyrl_verifiers.errors import UserError
from skyrl_verifiers.local.sampling import SamplingParams

# Each of these would make SkyRL's trainer reach for Ray, or for more processes.
FIXED = {
    "trainer.placement.colocate_all": False,
    "trainer.enable_ray_gpu_monitor": False,
    "trainer.policy.torch_profiler_config.enable": False,
    "generator.inference_engine.enable_ray_prometheus_stats": False,
    "data.dataloader.num_workers": 0,
    "data.dataloader.persistent_workers": False,
}
UNUSED = ("trainer.placement.", "generator.inference_engine.", "fsdp_config.", "megatron_config.", "trainer.strategy")
USED_ENGINE_KEYS = ("generator.inference_engine.engine_init_kwargs", "generator.inference_engine.max_num_seqs")
# The others need arguments that SkyRL's config has no keys for.
SCHEDULERS = (
    SchedulerType.CONSTANT,
    SchedulerType.CONSTANT_WITH_WARMUP,
    SchedulerType.LINEAR,
    SchedulerType.COSINE,
    SchedulerType.COSINE_WITH_RESTARTS,
    SchedulerType.POLYNOMIAL,
    SchedulerType.INVERSE_SQRT,
)


def unused_keys(settings: Settings) -> list[str]:
    """Keys that the user set and that mean nothing on one device."""
    return sorted(
        key
        for key in settings.chosen
        if key not in USED_ENGINE_KEYS and (key in FIXED or any(part in key for part in UNUSED))
    )


def check(cfg: RunConfig) -> None:
    if cfg.trainer.fully_async.enabled:
        raise UserError(
            "backend=local samples and trains in turn on one device. Set trainer.fully_async.enabled=false."
        )
    for name in ("sampling_params", "eval_sampling_params"):
        config = getattr(cfg.generator, name)
        try:
            params = get_sampling_params_for_backend("vllm", config)
            SamplingParams.parse({**params, "repetition_penalty": config.repetition_penalty})
        except (ValueError, TypeError) as error:
            raise UserError(f"Change generator.{name}: {error}.") from error
    for role in ("policy", "critic"):
        optimizer = getattr(cfg.trainer, role).optimizer_config
        if optimizer.scheduler not in SCHEDULERS:
            names = ", ".join(scheduler.value for scheduler in SCHEDULERS)
            raise UserError(f"trainer.{role}.optimizer_config.scheduler must be one of: {names}.")
        betas_fit = len(optimizer.adam_betas) == 2 and all(0 <= beta < 1 for beta in optimizer.adam_betas)
        if min(optimizer.lr, optimizer.weight_decay, optimizer.num_warmup_steps) < 0 or not betas_fit:
            raise UserError(
                f"In trainer.{role}.optimizer_config, lr, weight_decay and num_warmup_steps must not be negative, and "
                "adam_betas must be two numbers from 0 up to 1."
            )


def as_one_device(view: Any) -> None:
    """Make a shallow copy of the config describe one device, whatever GPUs it names."""
    view.trainer.placement = PlacementConfig(colocate_all=False)
    view.trainer.strategy = "fsdp"
    for role in ("policy", "critic", "ref"):
        setattr(view.trainer, role, replace(getattr(view.trainer, role), sequence_parallel_size=1))
