"""An image, the label that stands for it in a message's text, and the token that stands for it in a prompt."""

import base64
import hashlib
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any
from weakref import WeakValueDictionary

import PIL.Image
import PIL.ImageOps

from skyrl_verifiers.errors import UserError

LARGEST_IMAGE, MOST_PIXELS = 20 << 20, 32_000_000
# Pillow reads many more, and hands some of them to other programs.
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
LABEL = re.compile(r"\[image (\d{1,8})x(\d{1,8}) ([0-9a-f]{32})\]")
IMAGES = "images"
"""The field of a message that holds the images whose labels are in its text. Any other label is only text."""
AS_DATA = "Have the environment send its bytes, as data:image/png;base64,..."


class BadImage(UserError):
    """It is no image, or one that is not accepted."""


@dataclass(frozen=True)
class Image:
    digest: str
    """Of its pixels, so that one picture in two files is one image."""
    width: int
    height: int
    data: bytes = field(default=b"", compare=False, repr=False)
    """The file as it was sent. It is empty if only the label is known."""
    kind: str = field(default="png", compare=False, repr=False)

    @property
    def label(self) -> str:
        return f"[image {self.width}x{self.height} {self.digest}]"

    @property
    def name(self) -> str:
        return f"{self.digest}.{self.kind}"

    @property
    def url(self) -> str:
        return data_url(self.data, self.kind)

    def pixels(self) -> PIL.Image.Image:
        return _as_seen(PIL.Image.open(io.BytesIO(self.data), formats=FORMATS))


def _as_seen(picture: PIL.Image.Image) -> PIL.Image.Image:
    """Upright, and on white where it is transparent. Dropping that channel can leave black on black."""
    picture = PIL.ImageOps.exif_transpose(picture)
    if picture.mode.startswith("I;16"):  # Converting would clip these to white.
        picture = picture.point(lambda value: value / 257)
    if picture.has_transparency_data:
        picture = PIL.Image.alpha_composite(PIL.Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture.convert("RGB")


class ImageToken(int):
    """A placeholder's id that knows its image. So prompts are equal only if their images are."""

    image: Image

    def __new__(cls, number: int, image: Image) -> "ImageToken":
        token = super().__new__(cls, number)
        token.image = image
        return token

    def __getnewargs__(self) -> tuple[Any, ...]:
        return int(self), self.image

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ImageToken) and self.image == other.image

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self.image.digest)


def image_spans(ids: Sequence[int]) -> list[tuple[Image, int, int]]:
    """Each image of a sequence, where its placeholders start, and their number. Other tokens set images apart."""
    spans, start = [], 0
    for token, run in groupby(ids) if ImageToken in set(map(type, ids)) else ():
        length = len(list(run))
        if isinstance(token, ImageToken):
            spans.append((token.image, start, length))
        start += length
    return spans


def images_in(ids: Sequence[int]) -> list[Image]:
    return [image for image, _, _ in image_spans(ids)]


def with_images(ids: list[int], placeholder: int, images: Sequence[Image]) -> list[int]:
    """Plain ids, with each run of placeholders tied to its image."""
    runs = [(token, len(list(run))) for token, run in groupby(ids)]
    if (found := sum(token == placeholder for token, _ in runs)) != len(images):
        raise ValueError(f"{len(images)} images came with {found} runs of placeholders")
    tied: list[int] = []
    left = iter(images)
    for token, length in runs:
        tied += [ImageToken(token, next(left)) if token == placeholder else token] * length
    return tied


# Every call repeats its history, and a group repeats its task.
_held: WeakValueDictionary[str, Image] = WeakValueDictionary()


def data_url(data: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(data).decode()}"


def from_url(url: str) -> Image:
    """Nothing is opened or fetched, since the environment's own confinement would not hold for that."""
    header, comma, text = url.partition(",")
    if not (comma and header.lower().startswith("data:") and header.lower().endswith(";base64")):
        raise BadImage(f"An image is given as a path or an address, and neither is ever opened. {AS_DATA}")
    _check_bytes(len(text) * 3 // 4 - 2)
    try:
        data = base64.b64decode(text + "==")
    except ValueError as error:
        raise BadImage(f"An image's data is not base64. {AS_DATA}") from error
    return from_bytes(data)


def from_bytes(data: bytes) -> Image:
    _check_bytes(len(data))
    if known := _held.get(key := hashlib.sha256(data).hexdigest()):
        return known
    try:
        picture = PIL.Image.open(io.BytesIO(data), formats=FORMATS)
        if picture.width * picture.height > MOST_PIXELS:
            raise PIL.Image.DecompressionBombError
        seen = _as_seen(picture)
    except PIL.Image.DecompressionBombError as error:
        raise BadImage(f"An image has over {MOST_PIXELS:,} pixels. Have the environment scale it down.") from error
    except (OSError, SyntaxError, ValueError) as error:
        raise BadImage(f"An image is damaged, or is none of {', '.join(FORMATS)}. Send a whole one.") from error
    kind = "jpeg" if picture.format == "MPO" else str(picture.format).lower()  # Phones write JPEGs of that kind.
    digest = hashlib.sha256(repr(seen.size).encode() + seen.tobytes()).hexdigest()[:32]
    return _held.setdefault(key, Image(digest, *seen.size, data, kind))


def _check_bytes(size: int) -> None:
    if size > LARGEST_IMAGE:
        raise BadImage(f"An image is over {LARGEST_IMAGE >> 20} MiB. Have the environment scale it down.")


def joined(parts: Iterable[str | Image]) -> str:
    """A message's text. Two texts are set apart by a line break, and an image is set apart by the chat template."""
    runs = groupby(parts, lambda part: isinstance(part, str))
    return "".join(("\n" if is_text else "").join(map(_text, run)) for is_text, run in runs)


def _text(part: str | Image) -> str:
    return part if isinstance(part, str) else part.label


def flattened(message: dict[str, Any]) -> dict[str, Any]:
    """A worker's message, whose content may be a list of texts and `image_url` parts, with text for its content."""
    if isinstance(content := message["content"], str):
        return message
    parts = [part["text"] if part["type"] == "text" else from_url(part["image_url"]["url"]) for part in content]
    return {**message, "content": joined(parts), IMAGES: [part for part in parts if isinstance(part, Image)]}


def labelled(prompt: list[dict[str, Any]]) -> list[dict[str, str]]:
    """A worker's messages as a task's `prompt` column holds them. The images themselves are in its payload."""
    return [{"role": message["role"], "content": flattened(message)["content"]} for message in prompt]


def with_sizes(message: dict[str, Any]) -> dict[str, Any]:
    """A message of that column, with as much of its images as their tokens depend on."""
    found = [Image(digest, int(width), int(height)) for width, height, digest in LABEL.findall(message["content"])]
    return {**message, IMAGES: found} if found else message


def pieces(message: dict[str, Any]) -> Iterator[str | Image]:
    rest = message["content"]
    for image in message.get(IMAGES, ()):
        before, _, rest = rest.partition(image.label)
        yield from filter(None, (before, image))
    yield from filter(None, [rest])


def as_sent(message: dict[str, Any]) -> dict[str, Any]:
    """In OpenAI's form again."""
    if IMAGES not in message:
        return message
    parts = [
        {"type": "text", "text": one} if isinstance(one, str) else {"type": "image_url", "image_url": {"url": one.url}}
        for one in pieces(message)
    ]
    return {name: value for name, value in message.items() if name != IMAGES} | {"content": parts}
