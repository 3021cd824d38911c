"""Small copies of the images that the page's episodes show."""

import io
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path

from skyrl_verifiers.images import LABEL, BadImage, data_url, from_bytes
from skyrl_verifiers.report.sizes import Record, within

LONGEST_SIDE = 384


def pictures(episodes: Iterable[Record], folder: Path, room: int) -> dict[str, str]:
    """By their digests, for as many of the first episodes as there is room for."""
    files = {file.stem: file for file in folder.glob("*.*")}
    texts = (block.get(part, "") for episode in episodes for block in episode["blocks"] for part in ("text", "end"))
    named = dict.fromkeys(label[3] for text in texts for label in LABEL.finditer(text) if label[3] in files)
    return dict(within(((digest, url) for digest in named if (url := _small(files[digest]))), room))


@lru_cache(4096)
def _small(file: Path) -> str | None:
    try:
        picture = from_bytes(file.read_bytes()).pixels()
    except (OSError, BadImage):  # The page then names the image, and does not show it.
        return None
    picture.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
    # A drawing stays sharp, and is smaller that way too.
    picture.save(small := io.BytesIO(), "WEBP", lossless=picture.getcolors(256) is not None, quality=60, method=2)
    return data_url(small.getvalue(), "webp")
