"""What the local backend makes of SkyRL's keys."""

from dataclasses import replace

from skyrl.train.config import PlacementConfig

from skyrl_verifiers.config.sampling import check_sampling
from skyrl_verifiers.config.schema import RunConfig
from skyrl_verifiers.errors import UserError

FIXED = {
    # Each of these would make SkyRL's trainer reach for Ray, or for more processes.
    "trainer.placement.colocate_all": False,
    "trainer.enable_ray_gpu_monitor": False,
    "trainer.policy.torch_profiler_config.enable": False,
    "generator.inference_engine.enable_ray_prometheus_stats": False,
    "data.dataloader.num_workers": 0,
    "data.dataloader.persistent_workers": False,
    # Only SkyRL's own workers count their operations, and only a wait for them can be cut short.
    "trainer.log_mfu": False,
    "trainer.step_timeout_s": None,
    "trainer.weight_sync_timeout_s": None,
    # Only Megatron replays them.
    "generator.inference_engine.enable_return_routed_experts": False,
}
UNUSED = (
    *("trainer.placement.", "generator.inference_engine.", "fsdp_config.", "megatron_config.", "trainer.strategy"),
    *("trainer.flash_attn", "trainer.remove_microbatch_padding", "trainer.use_expandable_segments", "trainer.mtp."),
    *("trainer.fully_async.", "sequence_parallel_", "use_torch_compile", "record_memory", "torch_profiler_config."),
    *("max_lora_rank", "trainer.ref.model.lora.", "trainer.teacher.inference_engine."),
)
USED_ENGINE_KEYS = (
    "generator.inference_engine.engine_init_kwargs",
    "generator.inference_engine.max_num_seqs",
    "trainer.teacher.inference_engine.engine_init_kwargs",
)


def is_unused(key: str) -> bool:
    return key not in USED_ENGINE_KEYS and (
        key in FIXED or key.startswith("gpu.") or any(part in key for part in UNUSED)
    )


def check(cfg: RunConfig) -> None:
    if cfg.trainer.fully_async.enabled:
        raise UserError(
            "backend=local samples and trains in turn on one device. Set trainer.fully_async.enabled=false."
        )
    check_sampling(cfg.generator, local=True)
    _check_adapters(cfg)


def _check_adapters(cfg: RunConfig) -> None:
    for role in ("policy", "critic"):
        key, lora = f"trainer.{role}.model.lora", getattr(cfg.trainer, role).model.lora
        if lora.init_adapter_path:
            raise UserError(
                f"backend=local always starts a new adapter. Leave {key}.init_adapter_path out, and train from a "
                "model into which yours is merged."
            )
        if not (lora.train_attn and lora.train_mlp):
            raise UserError(
                f"backend=local does not read {key}.train_attn and train_mlp. Leave them out, and name the layers in "
                f"{key}.target_modules."
            )


def as_one_device(view: RunConfig) -> None:
    """Make a shallow copy of the config describe one device, whatever GPUs it names."""
    view.trainer.placement = PlacementConfig(colocate_all=False)
    view.trainer.strategy = "fsdp"
    for role in ("policy", "critic", "ref"):
        setattr(view.trainer, role, replace(getattr(view.trainer, role), sequence_parallel_size=1))
