"""The OpenAI client that classic environments are given."""

from typing import Any

import openai

from skyrl_verifiers.worker.text import mended


class MendingClient(openai.AsyncOpenAI):
    """The stock client raises on a lone surrogate before it sends anything."""

    async def post(self, path: str, **options: Any) -> Any:
        try:
            return await super().post(path, **options)
        except UnicodeEncodeError:
            return await super().post(path, **{**options, "body": mended(options.get("body"))})
