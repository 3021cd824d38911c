"""A prompt's images as vLLM takes them. The server itself makes each image's tensors, once, in a form of its own."""

import asyncio
import io
from collections import OrderedDict
from typing import Any

from skyrl.backends.skyrl_train.inference_servers.base import InferenceEngineInterface, MultiModalFeatures

from skyrl_verifiers.errors import UserError
from skyrl_verifiers.images import Image, ImageToken, data_url, image_spans

# The tensors of a large image take tens of megabytes.
KEPT_CHARACTERS = 1 << 30

Rendered = tuple[str, str]
"""The server's hash of an image, and its tensors as text."""


class ServerImages:
    def __init__(self, client: InferenceEngineInterface, model_name: str) -> None:
        self._client, self._model_name = client, model_name
        self._kept: OrderedDict[str, Rendered] = OrderedDict()
        self._asked: dict[str, asyncio.Task[Rendered]] = {}

    async def features(self, ids: list[int]) -> MultiModalFeatures | None:
        """None for a prompt without images."""
        if not (spans := image_spans(ids)):
            return None
        rendered = [await self._rendered(ids[start], length) for _, start, length in spans]
        return {
            "mm_hashes": {"image": [name for name, _ in rendered]},
            "mm_placeholders": {"image": [{"offset": start, "length": length} for _, start, length in spans]},
            "kwargs_data": {"image": [tensors for _, tensors in rendered]},
        }

    async def _rendered(self, token: Any, length: int) -> Rendered:
        digest = token.image.digest
        if digest in self._kept:
            self._kept.move_to_end(digest)
            return self._kept[digest]
        if digest not in self._asked:  # A group's episodes all come with it at once.
            self._asked[digest] = asyncio.create_task(self._render(token, length))
            self._asked[digest].add_done_callback(lambda _: self._asked.pop(digest))
        return await asyncio.shield(self._asked[digest])

    async def _render(self, token: ImageToken, length: int) -> Rendered:
        part = {"type": "image_url", "image_url": {"url": await asyncio.to_thread(_plain_url, token.image)}}
        body = {"model": self._model_name, "messages": [{"role": "user", "content": [part]}]}
        answer = await self._client.render_chat_completion({"json": body})
        if (served := answer["token_ids"].count(int(token))) != length:
            raise UserError(
                f"The engine makes {served} tokens of an image of which the trainer makes {length}. Start it with the "
                "run's model and engine_init_kwargs.mm_processor_kwargs.",
                "refused",
            )
        features = answer["features"]
        self._kept[token.image.digest] = rendered = (
            features["mm_hashes"]["image"][0],
            features["kwargs_data"]["image"][0],
        )
        while sum(len(tensors) for _, tensors in self._kept.values()) > KEPT_CHARACTERS:
            self._kept.popitem(last=False)
        return rendered


def _plain_url(image: Image) -> str:
    """The very pixels that the trainer gets, so that the server has no rotation or transparency to read its own way."""
    (picture := image.pixels()).info.clear()
    picture.save(file := io.BytesIO(), "PNG", compress_level=1)
    return data_url(file.getvalue(), "png")
