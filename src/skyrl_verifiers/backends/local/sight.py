"""What a vision model needs besides token ids. Its tower is frozen, so each image goes through it only once."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch

from skyrl_verifiers.config.vision import GRID
from skyrl_verifiers.images import Image, from_bytes, image_spans, images_in, with_images
from skyrl_verifiers.rollout.chat.vision import Vision

KEPT_BYTES = 1 << 30


@dataclass(frozen=True)
class Encoded:
    """An image after the tower."""

    embeddings: Any
    """A tensor, or a tuple of one."""
    deeper: list[torch.Tensor]
    """Qwen3-VL adds more to its first layers."""
    layout: torch.Tensor

    @property
    def size(self) -> int:
        return sum(tensor.nbytes for tensor in (*self.embeddings, *self.deeper, self.layout))


def _as_given(encoded: SimpleNamespace, *args: Any, **kwargs: Any) -> SimpleNamespace:
    return encoded


class Sight:
    """`body` is the model without its output layer. From now on, it takes the tower's output in place of pixels."""

    def __init__(self, body: Any, vision: Vision) -> None:
        self._body, self.vision = body, vision
        self._kept: OrderedDict[str, Encoded] = OrderedDict()
        self._size = 0
        body.get_image_features = _as_given

    @property
    def shares_prefixes(self) -> bool:
        """A tree's mask does not let an image's tokens look ahead."""
        return self.vision.family.token_types is None

    def inputs(self, rows: Sequence[Sequence[int]]) -> dict[str, Any]:
        """For a pass over these rows of ids, which may be a tree's tokens."""
        if not (seen := [self._encoded(image) for row in rows for image in images_in(row)]):
            return {}
        parts = [one.embeddings for one in seen]
        encoded = SimpleNamespace(
            pooler_output=torch.cat(parts) if isinstance(parts[0], torch.Tensor) else tuple(part[0] for part in parts),
            deepstack_features=list(map(torch.cat, zip(*(one.deeper for one in seen), strict=True))),
        )
        name = self.vision.family.token_types
        return {"pixel_values": encoded} | ({name: _types(rows).to(self._body.device)} if name else {})

    @property
    def has_own_positions(self) -> bool:
        return self.vision.family.layout == GRID

    def positions(self, ids: Sequence[int]) -> torch.Tensor:
        """Qwen's have three parts, and an image advances them only by its longer side."""
        if not (images := images_in(ids)):
            return torch.arange(len(ids)).expand(3, -1)
        grids = torch.cat([self._encoded(image).layout for image in images])
        return self._body.get_rope_index(torch.tensor([ids]), mm_token_type_ids=_types([ids]), image_grid_thw=grids)[0][
            :, 0
        ]

    def tied(self, ids: list[int], files: torch.Tensor, lengths: torch.Tensor) -> list[int]:
        """A row of a batch, with the images that `as_files` laid out."""
        parts = files[: lengths.sum()].split(lengths.tolist())
        images = [from_bytes(file.cpu().numpy().tobytes()) for file in parts]
        return with_images(ids, self._body.config.image_token_id, images)

    def _encoded(self, image: Image) -> Encoded:
        if image.digest not in self._kept:
            body, (pixels, layout) = self._body, self.vision.pixels(image)
            more = {name: layout.to(body.device)} if (name := self.vision.family.layout) else {}
            with torch.no_grad():
                output = type(body).get_image_features(body, pixels.to(body.device), **more, return_dict=True)
            kept = layout if name == GRID else layout[:0].clone()
            self._kept[image.digest] = Encoded(output.pooler_output, output.get("deepstack_features") or [], kept)
            self._size += self._kept[image.digest].size
            while self._size > KEPT_BYTES and len(self._kept) > 1:
                self._size -= self._kept.popitem(last=False)[1].size
        self._kept.move_to_end(image.digest)
        return self._kept[image.digest]


def _types(rows: Sequence[Sequence[int]]) -> torch.Tensor:
    types = torch.zeros(len(rows), len(rows[0]), dtype=torch.long)
    for number, row in enumerate(rows):
        for _, start, length in image_spans(row):
            types[number, start : start + length] = 1
    return types


def as_files(rows: Sequence[Sequence[Image]]) -> dict[str, list[torch.Tensor]]:
    """SkyRL's batch has two places for images. Here they hold the files and their lengths, which are far smaller."""
    files = {row: bytearray().join(image.data for image in row) or bytearray(1) for row in set(map(tuple, rows))}
    return {
        "pixel_values": [torch.frombuffer(files[tuple(row)], dtype=torch.uint8) for row in rows],
        GRID: [torch.tensor([len(image.data) for image in row], dtype=torch.long) for row in rows],
    }
