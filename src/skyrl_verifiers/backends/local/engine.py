"""SkyRL's inference interface over the policy that is being trained, in this process. It answers as vLLM does."""

import asyncio
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NoReturn

import torch
from skyrl.backends.skyrl_train.inference_servers.base import (
    InferenceEngineInput,
    InferenceEngineInterface,
    InferenceEngineOutput,
)
from skyrl.backends.skyrl_train.utils.sample_support import CompactSampleSupport
from transformers import PreTrainedTokenizerBase

from skyrl_verifiers.backends.local.cache import Pasts
from skyrl_verifiers.backends.local.decoding import Decoder
from skyrl_verifiers.backends.local.network import LanguageModel
from skyrl_verifiers.backends.local.sampling import Stream
from skyrl_verifiers.backends.seeds import Seeds
from skyrl_verifiers.config.sampling import SamplingParams
from skyrl_verifiers.images import images_in
from skyrl_verifiers.rollout.chat.vision import blindness

PAUSE_SECONDS, LONGEST_WAIT_SECONDS, LOOKS_A_PAUSE = 0.05, 2.0, 10


@dataclass(frozen=True)
class EngineSettings:
    model_name: str
    max_model_len: int
    max_num_seqs: int
    cache_tokens: int
    """The most tokens that the KV caches may come to hold: a batch's, and those kept for later turns."""
    processed_logprobs: bool
    seed: int


def _support(stream: Stream) -> CompactSampleSupport:
    candidates = torch.stack(stream.support or []).cpu().numpy()
    return CompactSampleSupport.from_masked_rows(candidates, candidates >= 0)


class LocalEngine(InferenceEngineInterface):
    reads_image_tokens = True

    def __init__(self, policy: LanguageModel, tokenizer: PreTrainedTokenizerBase, settings: EngineSettings) -> None:
        self._tokenizer, self._settings = tokenizer, settings
        self._pasts = Pasts(settings.cache_tokens)
        self._decoder = Decoder(policy, tokenizer, settings.processed_logprobs, self._pasts)
        self._vocabulary = policy.model.get_input_embeddings().num_embeddings
        model_eos = policy.model.generation_config.eos_token_id
        self._eos_ids = {tokenizer.eos_token_id, *(model_eos if isinstance(model_eos, list) else [model_eos])} - {None}
        self._sees = policy.sight is not None
        self._queue: list[Stream] = []
        self._playing: set[str] = set()
        """The sessions that have been in a batch, and have not finished."""
        self._seeds = Seeds(settings.seed)
        self._device = policy.compute.device if policy.compute.device.type == "cuda" else torch.device("cpu")
        self._scheduler: asyncio.Task[None] | None = None
        self.max_model_len = settings.max_model_len
        self.weight_version = 0
        self.model_lock = threading.Lock()
        """Held while sampling. The trainer shares the weights, and takes it before touching them."""

    @property
    def model_name(self) -> str:
        return self._settings.model_name

    @contextmanager
    def changing_weights(self) -> Iterator[None]:
        with self.model_lock:
            self._pasts.clear()
            yield

    async def generate(self, input_batch: InferenceEngineInput, model: str | None = None) -> InferenceEngineOutput:
        params = SamplingParams.parse(input_batch.get("sampling_params") or {})
        prompts = input_batch["prompt_token_ids"]
        sessions = input_batch.get("session_ids") or [""] * len(prompts)
        streams = [
            self._stream(prompt, params, str(session)) for prompt, session in zip(prompts, sessions, strict=True)
        ]
        if with_support := input_batch.get("return_sample_support"):
            if params.top_k <= 1 or not params.temperature:
                raise ValueError("the sampler's support needs a top_k above 1, and a temperature above 0")
            for stream in streams:
                stream.support = []
        self._queue += streams
        if self._scheduler is None or self._scheduler.done():
            self._scheduler = asyncio.create_task(self._schedule())
        reasons = await asyncio.gather(*(asyncio.wrap_future(stream.finish_reason) for stream in streams))
        return {
            "responses": [self._tokenizer.decode(stream.tokens) for stream in streams],
            "response_ids": [stream.tokens for stream in streams],
            "stop_reasons": reasons,
            "response_logprobs": None if params.logprobs is None else [stream.logprobs for stream in streams],
            "rollout_sample_support": list(map(_support, streams)) if with_support else None,
        }

    async def finish_session(self, session_id: str) -> None:
        self._seeds.forget(session_id)
        self._pasts.forget(session_id)
        self._playing.discard(session_id)

    def _stream(self, prompt: list[int], params: SamplingParams, session: str) -> Stream:
        if not prompt or min(prompt) < 0 or max(prompt) >= self._vocabulary:
            raise ValueError("the prompt is empty, or holds an id that is not in the vocabulary")
        if not self._sees and images_in(prompt):
            raise blindness(self.model_name)
        barred = [self._tokenizer.encode(word, add_special_tokens=False) for word in params.bad_words]
        if any(len(ids) != 1 for ids in barred):
            raise ValueError("the local engine supports only bad_words of one token")
        room = self.max_model_len - len(prompt)
        if room < 1:
            raise ValueError(f"{len(prompt)} prompt tokens reach the maximum model length of {self.max_model_len}")
        seed = self._seeds.draw(session, prompt, self.weight_version)
        stop_ids = frozenset({*params.stop_token_ids, *(() if params.ignore_eos else self._eos_ids)})
        rng = torch.Generator(self._device).manual_seed(seed if params.seed is None else params.seed)
        room = min(room, params.max_tokens or room)
        return Stream(list(prompt), params, stop_ids, room, rng, [ids[0] for ids in barred], session=session)

    async def _schedule(self) -> None:
        while self._queue:
            await self._gather()
            batch = self._next_batch()
            self._playing.update(stream.session for stream in batch if stream.session)
            try:
                await asyncio.to_thread(self._sample, batch)
            except Exception as error:
                for stream in batch:
                    if not stream.finish_reason.done():
                        stream.finish_reason.set_exception(error)

    async def _gather(self) -> None:
        """Requests come one by one from the workers. Wait until they pause, or have been coming for too long."""
        loop, seen = asyncio.get_running_loop(), 0
        deadline = loop.time() + LONGEST_WAIT_SECONDS
        while len(self._queue) > seen and loop.time() < deadline:
            seen = len(self._queue)
            for _ in range(LOOKS_A_PAUSE):
                await asyncio.sleep(PAUSE_SECONDS / LOOKS_A_PAUSE)
                if {stream.session for stream in self._queue} == self._playing:
                    return  # Every episode is back for its next turn, and no new ones are arriving.

    def _sample(self, batch: list[Stream]) -> None:
        with self.model_lock:
            self._decoder.run(batch)

    def _next_batch(self) -> list[Stream]:
        """The oldest requests that fit, with equal prompts side by side so that they share a row."""
        by_prompt: dict[tuple[int, ...], list[Stream]] = defaultdict(list)
        for stream in self._queue:
            if not stream.finish_reason.cancelled():
                by_prompt[tuple(stream.prompt)].append(stream)
        waiting = [stream for streams in by_prompt.values() for stream in streams]
        count = longest_prompt = longest_reply = 0
        free = self._settings.cache_tokens - self._pasts.size()
        for stream in waiting[: self._settings.max_num_seqs]:
            longest_prompt, longest_reply = max(longest_prompt, len(stream.prompt)), max(longest_reply, stream.room)
            if count and (count + 1) * (longest_prompt + longest_reply) > free:
                break
            count += 1
        self._queue = waiting[count:]
        return waiting[:count]

    # There is one copy of the weights and no server, so the rest of the interface is either free or not offered.

    async def get_world_size(self) -> tuple[int, int]:
        return 1, 1

    async def _nothing_to_do(self, *args: object, **kwargs: object) -> None:
        return None

    def _not_offered(self, *args: object, **kwargs: object) -> NoReturn:
        raise NotImplementedError("the local engine has no server, and takes only token ids through generate()")

    wake_up = sleep = teardown = reset_prefix_cache = pause_generation = resume_generation = _nothing_to_do
    get_endpoint_url = chat_completion = render_chat_completion = completion = _not_offered
    update_named_weights = load_lora_adapter = _not_offered
