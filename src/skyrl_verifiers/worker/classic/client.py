"""The client that classic environments are given for the gateway."""

import importlib
import json
import os
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from typing import Any

import openai
import verifiers as vf

from skyrl_verifiers.worker.replies import well_formed_json
from skyrl_verifiers.worker.wire import GATEWAY_KEY_VARIABLE


class _LenientOpenAI(openai.AsyncOpenAI):
    """The stock client raises on a lone surrogate before it sends anything."""

    async def post(self, path: str, **options: Any) -> Any:
        try:
            return await super().post(path, **options)
        except UnicodeEncodeError:
            return await super().post(path, **options | {"body": json.loads(well_formed_json(options.get("body")))})


@asynccontextmanager
async def gateway_client(base_url: str, plain: bool) -> AsyncIterator[Any]:
    """`plain` says that it is for the completions API."""
    key = os.environ[GATEWAY_KEY_VARIABLE]
    async with _http_client(base_url) as http:
        # The gateway has its own time-outs, and a retried call would be sampled twice.
        client = _LenientOpenAI(base_url=base_url, api_key=key, max_retries=0, timeout=None, http_client=http)
        yield _wrapped(client, base_url, plain)


def keeps_text_as_messages() -> bool:
    return hasattr(importlib.import_module("verifiers.types"), "TextMessage")


def _http_client(base_url: str) -> AbstractAsyncContextManager[Any]:
    try:
        from skyrl_verifiers.worker.transport import http_client
    except ImportError:  # Not every release depends on both of the libraries that it needs.
        return nullcontext()
    return http_client(base_url)


def _wrapped(client: openai.AsyncOpenAI, base_url: str, plain: bool) -> Any:
    """Later releases take a client of their own. There the client chooses the API, and not the environment."""
    try:
        from verifiers.clients import OpenAIChatCompletionsClient, OpenAICompletionsClient
    except ImportError:
        return client

    usual: Any = OpenAICompletionsClient if plain else OpenAIChatCompletionsClient

    class WrappedOpenAI(usual):
        def setup_client(self, config: Any) -> openai.AsyncOpenAI:
            return client

    # An environment may build more clients from this. Left out, these would point at Prime's service with ten retries.
    config = vf.ClientConfig(api_base_url=base_url, api_key_var=GATEWAY_KEY_VARIABLE, max_retries=0, timeout=10.0**6)
    if plain:
        config.client_type = "openai_completions"
    return WrappedOpenAI(config)
