"""`images/`: each image that a run's episodes showed, once, under the name that their messages give it."""

import re
from dataclasses import replace
from pathlib import Path

from skyrl_verifiers.errors import UserError
from skyrl_verifiers.files import replacing
from skyrl_verifiers.images import IMAGES, Image, from_bytes
from skyrl_verifiers.types import Branch, Message

NAME = re.compile(r"[0-9a-f]{32}\.[a-z]{3,4}")


def images_beside(rollouts: Path) -> Path:
    return rollouts.with_name("images")


def stored_messages(messages: list[Message], folder: Path) -> list[Message]:
    """With the names of their images, which are written if they are new."""
    for image in (image for message in messages for image in message.get(IMAGES, ())):
        if not (folder / image.name).exists():
            folder.mkdir(exist_ok=True)
            with replacing(folder / image.name) as temporary:
                temporary.write_bytes(image.data)
    return [one | {IMAGES: [image.name for image in one[IMAGES]]} if IMAGES in one else one for one in messages]


def read_image(folder: Path, name: str) -> Image:
    if not (NAME.fullmatch(name) and (folder / name).is_file()):
        raise UserError(f"{folder} lacks the image {name!r}. Restore it.")
    return from_bytes((folder / name).read_bytes())


def with_images_read(branch: Branch, folder: Path) -> Branch:
    return replace(branch, messages=[_with_images(one, folder) if IMAGES in one else one for one in branch.messages])


def _with_images(message: Message, folder: Path) -> Message:
    images, text = [read_image(folder, name) for name in message[IMAGES]], message["content"]
    for name, image in zip(message[IMAGES], images, strict=True):
        # A stored label has the digest of the file's name, which need not be that of its pixels.
        text = text.replace(replace(image, digest=Path(name).stem).label, image.label)
    return message | {"content": text, IMAGES: images}
