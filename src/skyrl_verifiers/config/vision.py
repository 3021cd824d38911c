"""The families of models that can be shown images, and what differs among them."""

from dataclasses import dataclass, field, replace
from typing import Any


@dataclass(frozen=True)
class VisionFamily:
    name: str
    module: str
    processor: str
    """The image processor's module in transformers, and the start of its class's name."""
    slot: str
    """What the chat template writes for an image."""
    placeholder: str
    before: str = ""
    after: str = ""
    """The slot becomes a run of placeholders between these two."""
    layout: str | None = None
    """The tensor that the tower needs besides the pixels."""
    token_types: str | None = None
    """The model's argument that marks the placeholders, if they attend to each other in both directions."""
    fixed: dict[str, Any] = field(default_factory=dict)
    """Settings of the processor that keep an image in one run of placeholders."""
    on_gpus: bool = True
    mostly_text: bool = False
    """Whether it is often trained on text alone."""


IMAGES_KEY = "rollout.images"
GRID = "image_grid_thw"
QWEN = VisionFamily("Qwen-VL", "qwen2_vl", "Qwen2VL", "<|image_pad|>", "<|image_pad|>", layout=GRID)
QWEN_3_5 = replace(QWEN, name="Qwen3.5", mostly_text=True)
GEMMA_3 = VisionFamily(
    *("Gemma 3", "gemma3", "Gemma3", "<start_of_image>", "<image_soft_token>"),
    before="\n\n<start_of_image>",
    after="<end_of_image>\n\n",
    token_types="token_type_ids",
    fixed={"do_pan_and_scan": False},
    mostly_text=True,
)
GEMMA_4 = VisionFamily(
    *("Gemma 4", "gemma4", "Gemma4", "<|image|>", "<|image|>"),
    before="<|image>",
    after="<image|>",
    layout="image_position_ids",
    token_types="mm_token_type_ids",
    mostly_text=True,
)
SMOL_VLM = VisionFamily(
    *("SmolVLM", "idefics3", "Idefics3", "<image>", "<image>"),
    before="<fake_token_around_image><global-img>",
    after="<fake_token_around_image>",
    layout="pixel_attention_mask",
    fixed={"do_image_splitting": False},
    on_gpus=False,
)
FAMILIES = {
    **dict.fromkeys(("qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"), QWEN),
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe"), QWEN_3_5),
    "gemma3": GEMMA_3,
    "gemma4": GEMMA_4,
    "idefics3": SMOL_VLM,
}
"""By the `model_type` of a model's config."""
CHOOSE = "Set trainer.policy.model.path to a model of one of these families: " + ", ".join(
    dict.fromkeys(family.name for family in FAMILIES.values())
)
