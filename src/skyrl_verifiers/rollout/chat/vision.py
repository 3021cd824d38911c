"""How a model is shown an image: the tokens that it takes, and the tensors that go to its vision tower."""

import json
from collections.abc import Sequence
from functools import cached_property, lru_cache
from importlib import import_module
from pathlib import Path
from typing import Any

import PIL.Image
import torch
from skyrl.train.config import GeneratorConfig
from transformers import AutoConfig
from transformers.utils import is_torchvision_available

from skyrl_verifiers.config.rollout import RolloutOptions
from skyrl_verifiers.config.vision import CHOOSE, FAMILIES, GEMMA_3, GEMMA_4, GRID, SMOL_VLM, VisionFamily
from skyrl_verifiers.errors import UserError, did_you_mean
from skyrl_verifiers.files import write_text
from skyrl_verifiers.images import BadImage, Image
from skyrl_verifiers.rollout.chat.model_files import model_json

SETTINGS_KEY = "generator.inference_engine.engine_init_kwargs.mm_processor_kwargs"
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
# Qwen's processor takes these two, but prefers those in the model's files.
SIZE_NAMES = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}

Pixels = tuple[torch.Tensor, torch.Tensor]
"""The pixels and the family's layout tensor. Those of several images are joined along the first axis."""


def model_type(model: str) -> str | None:
    return (model_json(model, "config.json") or {}).get("model_type")


def vision_of(model: str, cfg: GeneratorConfig, options: RolloutOptions) -> "Vision | None":
    """None if the model is not to be shown images. Nothing large is read before the first one."""
    engine = cfg.inference_engine
    if options.images is False or engine.language_model_only or not (family := FAMILIES.get(model_type(model) or "")):
        return None
    return Vision(model, family, engine.engine_init_kwargs.get("mm_processor_kwargs") or {})


def image_template(model: str, template: Any) -> Any:
    """Some models keep the template that shows images only in the processor's file."""
    family = FAMILIES.get(model_type(model) or "")
    if family is None or family.slot in str(template):
        return template
    return (model_json(model, "chat_template.json") or {}).get("chat_template") or template


def blindness(model: str) -> UserError:
    """For a model that has no `Vision`, and is sent an image."""
    if model_type(model) in FAMILIES:
        cause = "The model was loaded for text alone. Start anew with rollout.images=true, and no language_model_only"
    elif (model_json(model, "config.json") or {}).get("vision_config"):
        cause = f"Images are not supported for models of the type '{model_type(model)}'. {CHOOSE}"
    else:
        cause = f"{model} reads only text. {CHOOSE}"
    return UserError(f"The environment shows images. {cause}.", "refused")


class Vision:
    def __init__(self, model: str, family: VisionFamily, settings: dict[str, Any]) -> None:
        self.family, self._model, self._settings = family, model, settings
        self.num_tokens = lru_cache(1 << 16)(self._count)

    def text(self, image: Image) -> str:
        family = self.family
        return family.before + family.placeholder * self.num_tokens(image.width, image.height) + family.after

    def pixels(self, image: Image) -> Pixels:
        return self._processed(image.pixels())

    def of_rows(self, rows: Sequence[Sequence[Image]]) -> dict[str, list[torch.Tensor]]:
        """As SkyRL's trainer takes them. Rows that have the same images share their tensors."""
        each = {image: self.pixels(image) for image in {image for row in rows for image in row}}
        empty = tuple(tensor[:0].clone() for tensor in next(iter(each.values())))
        whole = {
            row: tuple(map(torch.cat, zip(*map(each.__getitem__, row), strict=True))) or empty
            for row in set(map(tuple, rows))
        }
        return {name: [whole[tuple(row)][part] for row in rows] for part, name in enumerate(("pixel_values", GRID))}

    def save(self, folder: Path) -> None:
        """The model's own files, with the run's settings, so that other programs show it what training did."""
        for name in PROCESSOR_FILES:
            # SkyRL's workers may have written one that the model does not have, and transformers would prefer it.
            if (config := model_json(str(folder), name) or model_json(self._model, name)) is not None:
                own = config if name == PROCESSOR_FILES[0] else config.get("image_processor", {})
                own |= self._changes(own)
                if self.family is SMOL_VLM and name == PROCESSOR_FILES[1]:
                    config["image_seq_len"] = self.num_tokens(1, 1)
                write_text(folder / name, json.dumps(config, indent=2) + "\n")

    def _changes(self, own: dict[str, Any]) -> dict[str, Any]:
        changes = self._settings | self.family.fixed
        if self.family.layout == GRID:
            size = dict(changes.get("size") or own.get("size") or {})
            for name, edge in SIZE_NAMES.items():
                if value := changes.get(name) or (None if "size" in changes else own.get(name)):
                    size[edge] = value
            size = {edge: size[edge] for edge in SIZE_NAMES.values() if edge in size}
            changes |= {"size": size} | {name: size.get(edge) for name, edge in SIZE_NAMES.items()}
        return changes

    @cached_property
    def _processor(self) -> Any:
        """The one that vLLM uses, where torchvision is installed. transformers' own choosers need it."""
        module, ending = self.family.module, ("", "") if is_torchvision_available() else ("pil_", "Pil")
        source = import_module(f"transformers.models.{module}.image_processing_{ending[0]}{module}")
        kind = getattr(source, f"{self.family.processor}ImageProcessor{ending[1]}")
        known = kind.valid_kwargs.__annotations__
        for name, value in self._settings.items():
            if name not in known:
                raise UserError(f"{SETTINGS_KEY} has '{name}', which this model lacks.{did_you_mean(name, known)}")
            if self.family.fixed.get(name, value) != value:
                raise UserError(f"An image cannot be cut into parts. Take {name} out of {SETTINGS_KEY}.")
        try:
            own, _ = kind.get_image_processor_dict(self._model)
        except OSError as error:
            raise UserError(
                f"{self._model} has no {PROCESSOR_FILES[0]}. Copy it from the model that it was made from."
            ) from error
        return kind.from_dict(own | self._changes(own))

    def _processed(self, picture: PIL.Image.Image) -> Pixels:
        output = self._processor([picture], return_tensors="pt")
        layout = output[self.family.layout] if self.family.layout else torch.zeros(1, 3, dtype=torch.long)
        return output["pixel_values"], layout

    def _count(self, width: int, height: int) -> int:
        processor = self._processor
        if self.family is GEMMA_3:
            return self._config.mm_tokens_per_image
        if self.family is SMOL_VLM:
            side = self._config.vision_config.patch_size * self._config.scale_factor
            if (edge := processor.max_image_size["longest_edge"]) % side:
                raise UserError(f"In {SETTINGS_KEY}, make max_image_size.longest_edge a multiple of {side}.")
            return (edge // side) ** 2
        try:
            if self.family is GEMMA_4:
                _, positions = self._processed(PIL.Image.new("RGB", (width, height)))
                return int((positions >= 0).all(-1).sum()) // processor.pooling_kernel_size**2
            return processor.get_number_of_image_patches(height, width) // processor.merge_size**2
        except ValueError as error:
            raise BadImage(f"The model cannot take an image of {width}x{height} pixels ({error}).") from error

    @cached_property
    def _config(self) -> Any:
        return AutoConfig.from_pretrained(self._model)
