"""The policy that is trained: an engine behind SkyRL's `InferenceEngineInterface`."""

import asyncio
import math
import zlib
from contextlib import suppress
from typing import Any

import aiohttp
import numpy as np
from skyrl.backends.skyrl_train.inference_servers.base import InferenceEngineInterface, InferenceEngineOutput
from skyrl.backends.skyrl_train.inference_servers.engine_utils import get_sampling_params_for_backend
from skyrl.backends.skyrl_train.inference_servers.remote_inference_client import SKYRL_LORA_ADAPTER_NAME
from skyrl.backends.skyrl_train.utils.sample_support import CompactSampleSupport
from skyrl.train.config import GeneratorConfig
from skyrl.train.generators.utils import build_vllm_cache_salt

from skyrl_verifiers.config.rollout import RolloutOptions, check_sampling_keys
from skyrl_verifiers.errors import UserError, describe
from skyrl_verifiers.rollout.chat.format import ChatFormat
from skyrl_verifiers.rollout.engine_images import ServerImages
from skyrl_verifiers.rollout.policy import (
    ContextFull,
    ModelCall,
    PolicyError,
    PromptRules,
    Sample,
    SamplingSettings,
    TokenPolicy,
    least,
)
from skyrl_verifiers.types import Prompt

# What vLLM writes for a logprob of minus infinity.
LOGPROB_FLOOR = -9999.0
# Tokenizers that state no limit report an enormous one.
LARGEST_REAL_WINDOW = 10**8


class Engine:
    """Makes the policy of each batch, from the config and the weights as they are then."""

    def __init__(
        self,
        client: InferenceEngineInterface,
        model_name: str,
        chat: ChatFormat,
        cfg: GeneratorConfig,
        options: RolloutOptions,
    ) -> None:
        self.client, self.chat, self.cfg, self.options = client, chat, cfg, options
        # Under LoRA the base model's name would sample the untrained weights, with no error.
        wants_adapter = getattr(client, "uses_lora_weight_sync", False) and model_name == client.model_name
        self.model_name = SKYRL_LORA_ADAPTER_NAME if wants_adapter else model_name
        self._window: int | None = None
        # An engine in this process finds the images in the tokens themselves.
        remote = chat.vision and not getattr(client, "reads_image_tokens", False)
        self.images = ServerImages(client, self.model_name) if remote else None

    async def policy(self, evaluating: bool = False, overrides: SamplingSettings | None = None) -> "EnginePolicy":
        """`overrides` go over the config's sampling settings for training or for evaluation."""
        if self._window is None:  # The interface does not tell it, so ask whoever may know.
            self._window = getattr(self.client, "max_model_len", None) or await self._served_window() or 0
        rules = prompt_rules(self.chat, self.cfg, self.options, self._window)
        return EnginePolicy(self, rules, sampling_settings(self.cfg, evaluating, overrides), evaluating)

    async def _served_window(self) -> int | None:
        try:
            url = f"{self.client.get_endpoint_url()}/v1/models"
            async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(10)) as http, http.get(url) as response:
                return (await response.json())["data"][0]["max_model_len"]
        except Exception:  # A client need not have a server, nor a server this route.
            return None


class EnginePolicy(TokenPolicy):
    def __init__(self, engine: Engine, rules: PromptRules, params: SamplingSettings, evaluating: bool) -> None:
        super().__init__(rules, params)
        self._engine, features = engine, engine.cfg.inference_engine
        self._with_support = features.enable_return_sample_support_set and not evaluating
        self._with_routes = features.enable_return_routed_experts and not evaluating
        self._weight_version = version = getattr(engine.client, "weight_version", None)
        salted = engine.cfg.use_cache_salt and version is not None
        self._cache_salt = build_vllm_cache_salt(version, engine.model_name) if salted else None

    async def sample(self, prompt: Prompt, params: SamplingSettings, call: ModelCall) -> Sample:
        # One seed for all would make a group's episodes the same. And an engine that seeds a call by its prompt and
        # session would answer a retry with the very samples that failed.
        if "seed" in params or call.attempt:
            names = params.get("seed"), self._weight_version, call.episode, call.attempt, call.number
            params = params | {"seed": zlib.crc32(repr(names).encode())}
        engine, vision = self._engine, self.rules.chat.vision
        if vision:  # A placeholder without an image would break the training pass.
            params = params | {"bad_words": [*params.get("bad_words", ()), vision.family.placeholder]}
        request: dict[str, Any] = {
            "prompt_token_ids": [prompt.token_ids],
            "sampling_params": params,
            "session_ids": [call.episode],
            "cache_salt": self._cache_salt,
            "return_sample_support": self._with_support,
        }
        if self._with_routes:
            request["routed_experts_prompt_starts"] = [start := _routes_known(call, prompt.token_ids)]
        seconds = engine.options.engine_timeout
        try:
            async with asyncio.timeout(seconds):
                if engine.images and (features := await engine.images.features(prompt.token_ids)):
                    request |= {"mm_features": [features], "prompt_token_ids": [list(map(int, prompt.token_ids))]}
                output = await engine.client.generate(request, model=engine.model_name)
        except UserError:
            raise
        except TimeoutError as error:
            raise PolicyError(f"The engine gave no reply in {seconds:g} s (rollout.engine_timeout).") from error
        except Exception as error:  # SkyRL's client passes on only vLLM's words.
            if "maximum model length" in str(error) or "maximum context length" in str(error):
                raise ContextFull from error
            raise PolicyError(f"The engine failed: {describe(error)}") from error
        token_ids, logprobs, reason = _trainable(output)
        if vision and self.rules.chat.tokenizer.convert_tokens_to_ids(vision.family.placeholder) in token_ids:
            raise PolicyError("The engine sampled an image's placeholder, although it was told not to.")
        support = _support(output, token_ids) if self._with_support else None
        routes = _routes(output, len(prompt.token_ids) + len(token_ids) - 1 - start) if self._with_routes else None
        return token_ids, logprobs, reason, support, routes

    async def finish(self, episode: str) -> None:
        with suppress(Exception):  # It only frees a router's memory. An engine that is down fails the turn itself.
            await self._engine.client.finish_session(episode)


def prompt_rules(
    chat: ChatFormat, cfg: GeneratorConfig, options: RolloutOptions, served_window: int = 0
) -> PromptRules:
    window = served_window or cfg.inference_engine.engine_init_kwargs.get("max_model_len")
    if not (isinstance(window, int) and window > 0):
        window = chat.tokenizer.model_max_length if chat.tokenizer.model_max_length < LARGEST_REAL_WINDOW else None
    return PromptRules(chat, options.append_only, cfg.max_input_length, least(window, options.max_episode_tokens))


def sampling_settings(
    cfg: GeneratorConfig, evaluating: bool = False, overrides: SamplingSettings | None = None
) -> SamplingSettings:
    config = cfg.eval_sampling_params if evaluating else cfg.sampling_params
    params = get_sampling_params_for_backend("vllm", config)
    if config.repetition_penalty != 1:  # SkyRL leaves this one out.
        params["repetition_penalty"] = config.repetition_penalty
    given = {key: value for key, value in (params | (overrides or {})).items() if value is not None}
    check_sampling_keys(given)
    # SkyRL's min_tokens=1 bars EOS from coming first, which the trainer's logprobs know nothing of.
    return {"logprobs": 0, **given, "min_tokens": 0}


def _routes_known(call: ModelCall, prompt_ids: list[int]) -> int:
    """How many of the prompt's tokens have their routes in the turns that it goes on from."""
    turn = call.previous.turn if call.previous else None
    known = turn.prompt_ids + turn.token_ids if turn else []
    return len(known) - 1 if known and prompt_ids[: len(known)] == known else 0


def _routes(output: InferenceEngineOutput, tokens: int) -> np.ndarray:
    (routes,) = output.get("rollout_expert_indices") or [None]
    if routes is None or len(routes) != tokens:
        raise PolicyError(f"The engine did not give the routed experts of {tokens} tokens.")
    return routes


def _support(output: InferenceEngineOutput, token_ids: list[int]) -> CompactSampleSupport:
    (support,) = output.get("rollout_sample_support") or [None]
    if support is None or len(support) != len(token_ids) or not support.contains(np.array(token_ids)).all():
        raise PolicyError("The engine did not say which tokens it chose among, or sampled one that is not of them.")
    return support


def _trainable(output: InferenceEngineOutput) -> tuple[list[int], list[float], str]:
    token_ids, reason = output["response_ids"][0], output["stop_reasons"][0]
    if reason not in ("stop", "length"):
        raise PolicyError(f"The engine ended a reply with the reason '{reason}'.")
    if token_ids is None:
        raise PolicyError("The engine's reply has no token ids.")
    logprobs = (output.get("response_logprobs") or [None])[0] or []
    if len(logprobs) != len(token_ids):
        raise PolicyError(f"The engine gave {len(logprobs)} logprobs for {len(token_ids)} tokens.")
    if None in logprobs or not math.isfinite(sum(logprobs)) or min(logprobs, default=0) <= LOGPROB_FLOOR:
        raise PolicyError("The engine gave a logprob that is not finite.")
    return list(token_ids), list(logprobs), reason
