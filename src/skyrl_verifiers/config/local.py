"""What the local backend makes of SkyRL's keys."""

from dataclasses import replace
from typing import Any

from skyrl.backends.skyrl_train.inference_servers.engine_utils import get_sampling_params_for_backend
from skyrl.train.config import PlacementConfig

from skyrl_verifiers.config.sampling import SamplingParams
from skyrl_verifiers.config.schema import RunConfig
from skyrl_verifiers.config.settings import Settings
from skyrl_verifiers.errors import UserError

# Each of these would make SkyRL's trainer reach for Ray, or for more processes.
FIXED = {
    "trainer.placement.colocate_all": False,
    "trainer.enable_ray_gpu_monitor": False,
    "trainer.policy.torch_profiler_config.enable": False,
    "generator.inference_engine.enable_ray_prometheus_stats": False,
    "data.dataloader.num_workers": 0,
    "data.dataloader.persistent_workers": False,
}
UNUSED = (
    *("trainer.placement.", "generator.inference_engine.", "fsdp_config.", "megatron_config.", "trainer.strategy"),
    *("trainer.flash_attn", "trainer.remove_microbatch_padding", "trainer.use_expandable_segments", "trainer.mtp."),
    *("trainer.fully_async.", "sequence_parallel_", "use_torch_compile", "record_memory", "torch_profiler_config."),
)
USED_ENGINE_KEYS = ("generator.inference_engine.engine_init_kwargs", "generator.inference_engine.max_num_seqs")


def unused_keys(settings: Settings) -> list[str]:
    """Keys that the user set and that mean nothing on one device."""
    return sorted(
        key
        for key in settings.chosen
        if key not in USED_ENGINE_KEYS
        and (key in FIXED or key.startswith("gpu.") or any(part in key for part in UNUSED))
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


def as_one_device(view: Any) -> None:
    """Make a shallow copy of the config describe one device, whatever GPUs it names."""
    view.trainer.placement = PlacementConfig(colocate_all=False)
    view.trainer.strategy = "fsdp"
    for role in ("policy", "critic", "ref"):
        setattr(view.trainer, role, replace(getattr(view.trainer, role), sequence_parallel_size=1))
