"""Sample one turn through SkyRL's `InferenceEngineInterface`, and refuse a reply that cannot be trained on."""

import asyncio
import math
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import aiohttp
from skyrl.backends.skyrl_train.inference_servers.remote_inference_client import SKYRL_LORA_ADAPTER_NAME
from skyrl.train.generators.utils import build_vllm_cache_salt

from skyrl_verifiers.config.rollout import check_sampling_keys
from skyrl_verifiers.errors import describe
from skyrl_verifiers.rollout.protocol import ChatRequest
from skyrl_verifiers.types import Turn

# What vLLM writes for a logprob of minus infinity.
LOGPROB_FLOOR = -9999.0
# Tokenizers that state no limit report an enormous one.
LARGEST_REAL_WINDOW = 10**8


class EngineError(Exception):
    """The engine failed. The episode that was using it has failed too."""


class ContextFull(Exception):
    """The prompt leaves no room for a reply."""


@dataclass(frozen=True)
class Sampling:
    """One batch's settings."""

    params: dict[str, Any]
    cache_salt: str | None
    weight_version: int | None = None


class Engine:
    def __init__(self, client: Any, model_name: str, use_cache_salt: bool, timeout: float) -> None:
        self._client, self._use_cache_salt, self._timeout = client, use_cache_salt, timeout
        # Under LoRA the base model's name would sample the untrained weights, with no error.
        wants_adapter = getattr(client, "uses_lora_weight_sync", False) and model_name == client.model_name
        self._model = SKYRL_LORA_ADAPTER_NAME if wants_adapter else model_name

    def sampling(self, params: dict[str, Any]) -> Sampling:
        given = {key: value for key, value in params.items() if value is not None}
        check_sampling_keys(given)
        # SkyRL's min_tokens=1 bars EOS from coming first, which the trainer's logprobs know nothing of.
        given["min_tokens"] = 0
        given.setdefault("logprobs", 0)
        version = getattr(self._client, "weight_version", None)
        salted = self._use_cache_salt and version is not None
        return Sampling(given, build_vllm_cache_salt(version, self._model) if salted else None, version)

    def params_for(self, request: ChatRequest) -> dict[str, Any]:
        """What it must be told of a request. An engine that takes token ids has it all in the prompt."""
        return {}

    async def sample(self, prompt_ids: list[int], params: dict[str, Any], session: str, salt: str | None) -> Turn:
        request = {
            "prompt_token_ids": [prompt_ids],
            "sampling_params": params,
            "session_ids": [session],
            "cache_salt": salt,
        }
        try:
            async with asyncio.timeout(self._timeout):
                output = await self._client.generate(request, model=self._model)
        except TimeoutError as error:
            raise EngineError(f"The engine gave no reply in {self._timeout:g} s (rollout.engine_timeout).") from error
        except Exception as error:
            if "maximum model length" in str(error) or "maximum context length" in str(error):
                raise ContextFull from error
            raise EngineError(f"The engine failed: {describe(error)}") from error
        return _checked_turn(prompt_ids, output)

    async def finish(self, session: str) -> None:
        with suppress(Exception):  # It only frees a router's memory. An engine that is down fails the turn itself.
            await self._client.finish_session(session)

    async def context_window(self, configured: int | None, tokenizer: Any) -> int | None:
        """The interface does not tell it, so ask whoever knows, the best informed first."""
        window = getattr(self._client, "max_model_len", None) or await self._served_window() or configured
        if isinstance(window, int) and window > 0:
            return window
        return tokenizer.model_max_length if tokenizer.model_max_length < LARGEST_REAL_WINDOW else None

    async def _served_window(self) -> int | None:
        try:
            url = f"{self._client.get_endpoint_url()}/v1/models"
            async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(10)) as http, http.get(url) as response:
                return (await response.json())["data"][0]["max_model_len"]
        except Exception:  # A client need not have a server, nor a server this route.
            return None


def _checked_turn(prompt_ids: list[int], output: dict[str, Any]) -> Turn:
    token_ids, reason = output["response_ids"][0], output["stop_reasons"][0]
    if reason not in ("stop", "length"):
        raise EngineError(f"The engine ended a reply with the reason '{reason}'.")
    if token_ids is None:
        raise EngineError("The engine's reply has no token ids.")
    logprobs = (output.get("response_logprobs") or [None])[0] or []
    if len(logprobs) != len(token_ids):
        raise EngineError(f"The engine gave {len(logprobs)} logprobs for {len(token_ids)} tokens.")
    if not all(value is not None and math.isfinite(value) and value > LOGPROB_FLOOR for value in logprobs):
        raise EngineError("The engine gave a logprob that is not finite.")
    return Turn(prompt_ids, list(token_ids), list(logprobs), reason)
