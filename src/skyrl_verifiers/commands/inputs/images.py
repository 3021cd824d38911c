"""Whether a run shows its model images, and what cannot be combined with them."""

from collections.abc import Iterator

from skyrl_verifiers.config import placement
from skyrl_verifiers.config.architecture import FLASH_ATTN
from skyrl_verifiers.config.schema import RunConfig
from skyrl_verifiers.config.settings import Settings
from skyrl_verifiers.config.teacher import has_teacher
from skyrl_verifiers.config.vision import FAMILIES, IMAGES_KEY, VisionFamily
from skyrl_verifiers.data.tasks import TaskDataset
from skyrl_verifiers.errors import UserError
from skyrl_verifiers.rollout.chat.vision import blindness, model_type


def with_images_settled(settings: Settings, cfg: RunConfig, *tasks: TaskDataset) -> Settings:
    """Pinned for a vision model, since the names of its weights on the local backend follow from it."""
    path, asked = cfg.trainer.policy.model.path, cfg.rollout.images
    if not (family := FAMILIES.get(model_type(path) or "")):
        if asked:
            raise blindness(path)
        return settings
    needed = asked or (asked is None and any(part.has_images() for part in tasks))
    obstacle = next(_obstacles(cfg, family), None)
    if needed and obstacle:
        raise UserError(obstacle, "refused")
    if needed and family.token_types and cfg.backend == "gpu" and cfg.trainer.flash_attn:
        if FLASH_ATTN in settings.written:
            raise UserError(
                f"{family.name} reads an image in both directions, and flash-attn cannot. Leave {FLASH_ATTN} out."
            )
        settings = settings.updated({FLASH_ATTN: False}, chosen=False)
    if asked is not None:
        return settings
    return settings.updated({IMAGES_KEY: bool(needed or not (family.mostly_text or obstacle))}, chosen=False)


def _obstacles(cfg: RunConfig, family: VisionFamily) -> Iterator[str]:
    get, policy = placement.reading(cfg), cfg.trainer.policy
    if policy.language_model_only or cfg.generator.inference_engine.language_model_only:
        yield "Images need the model's vision tower. Leave language_model_only out."
    if has_teacher(cfg):
        yield "A teacher is sent only token ids, so it would not see the images. Leave trainer.teacher out."
    if cfg.backend == "gpu" and not family.on_gpus:
        yield f"{family.name} is shown images only on the local backend. Set backend=local."
    if cfg.backend == "gpu" and cfg.trainer.strategy != "fsdp":
        yield "Images can be trained on only with trainer.strategy=fsdp."
    for key in (f"trainer.{role}.model.path" for role in placement.roles(get)):
        if model_type(get(key)) != model_type(policy.model.path):
            yield f"{get(key)} cannot be shown the policy's images. Set {key} to a model of the policy's type."
