"""Show images to a model on SkyRL's FSDP workers, whose own way suits only Qwen, and only batches full of images."""

from typing import Any

import torch

from skyrl_verifiers.config.vision import FAMILIES, GRID, VisionFamily

TYPES = "mm_token_type_ids"


def prepare_for_images(model: Any) -> None:
    """`model` may be inside an adapter. Its tower is frozen, as on the local backend."""
    whole = model.get_base_model() if hasattr(model, "peft_config") else model
    family, body = FAMILIES.get(whole.config.model_type), whole.base_model
    if family is None or not hasattr(body, "get_image_features"):
        return
    encode = body.get_image_features

    @torch.no_grad()
    def features(pixels: torch.Tensor, *layout: torch.Tensor, **options: Any) -> Any:
        if len(pixels):
            return encode(pixels, *layout, **options)
        # The ranks gather the tower's weights together, so one that has no image must go through it too.
        output = encode(*_blank(family, whole.config.vision_config, pixels, *layout), **options)
        pooled = output.pooler_output
        output.pooler_output = pooled[:0] if isinstance(pooled, torch.Tensor) else (pooled[0][:0],)
        if output.get("deepstack_features"):
            output.deepstack_features = [part[:0] for part in output.deepstack_features]
        return output

    def renamed(_: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        names = {GRID: family.layout, TYPES: family.token_types or TYPES}
        return args, {new: value for name, value in kwargs.items() if (new := names.get(name, name))}

    body.get_image_features = features
    model.register_forward_pre_hook(renamed, with_kwargs=True)


def _blank(family: VisionFamily, tower: Any, pixels: torch.Tensor, *layout: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """One image, of the shape of those that are missing."""
    if family.layout == GRID:
        side = tower.spatial_merge_size
        return pixels.new_zeros(side * side, *pixels.shape[1:]), layout[0].new_tensor([[1, side, side]])
    if not layout:
        return (pixels.new_zeros(1, *pixels.shape[1:]),)
    side = torch.arange(tower.pooling_kernel_size, device=pixels.device)
    positions = layout[0].new_full((1, *layout[0].shape[1:]), -1)
    positions[0, : len(side) ** 2] = torch.cartesian_prod(side, side)
    return pixels.new_zeros(1, *pixels.shape[1:]), positions
