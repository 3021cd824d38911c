"""The model calls of one episode: each request becomes token ids, and what is sampled is kept."""

import secrets
import time
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

from skyrl_verifiers.rollout.chat_format import ChatFormat, Reply, Tools
from skyrl_verifiers.rollout.engine import ContextFull, Engine, Sampling
from skyrl_verifiers.rollout.protocol import BadRequest, ChatRequest, assistant_message
from skyrl_verifiers.rollout.records import Message, Turn
from skyrl_verifiers.worker.limits import MOST_CALLS_AN_EPISODE

# Text with more characters than this for each token of room cannot fit, and is refused without tokenising it.
MOST_CHARACTERS_A_TOKEN = 128


@dataclass(frozen=True)
class Limits:
    max_input: int | None
    """Tokens in any one prompt."""
    max_total: int | None
    """Tokens in a prompt and its reply."""
    max_turns: int | None


@dataclass(frozen=True)
class Policy:
    """What all sessions share."""

    engine: Engine
    format: ChatFormat
    limits: Limits
    append_only: bool


@dataclass(frozen=True)
class Call:
    number: int
    conversation: str
    tools: Tools
    messages: list[Message]
    """The request's messages and then the reply."""
    turn: Turn


class OutOfBudget(Exception):
    """The conversation may not go on. That is the policy's doing, so the episode is scored."""


class Session:
    def __init__(self, policy: Policy, sampling: Sampling, engine_session: str, classic: bool) -> None:
        self.id = secrets.token_hex(12)
        self.engine_session = engine_session
        self.calls: dict[int, Call] = {}
        self.cutoffs: dict[str, str] = {}
        """The stop reason of each conversation whose last request was out of budget."""
        self.failure: str | None = None
        self._policy, self._sampling, self._classic = policy, sampling, classic
        self._started = self._in_flight = 0
        self._last_active = time.monotonic()

    def idle_seconds(self) -> float:
        """How long the environment has had the move."""
        return 0.0 if self._in_flight else time.monotonic() - self._last_active

    def touch(self) -> None:
        self._last_active = time.monotonic()

    async def complete(self, request: ChatRequest, conversation: str) -> Call:
        earlier = [call for call in self.calls.values() if call.conversation == conversation]
        limits = self._policy.limits
        if limits.max_turns is not None and len(earlier) >= limits.max_turns:
            self._cut_off(conversation, "max_turns")
        if self._started >= MOST_CALLS_AN_EPISODE:
            raise BadRequest(f"An episode may make {MOST_CALLS_AN_EPISODE:,} model calls. Set rollout.max_turns.")
        self._started += 1
        number = self._started
        self._in_flight += 1
        try:
            prompt_ids = self._prompt(request, earlier)
            params = self._params(request, len(prompt_ids), number)
            turn = await self._policy.engine.sample(prompt_ids, params, self.engine_session, self._sampling.cache_salt)
        except ContextFull:
            self._cut_off(conversation, "length")
        finally:
            self._in_flight -= 1
            self.touch()
        reply = self._reply(turn, request)
        message = assistant_message(reply.for_classic() if self._classic else reply, number)
        # Every request brings a new copy of the history, and keeping each would take memory by the square of the turns.
        known = earlier[-1].messages if earlier else []
        history = [old if old == new else new for old, new in zip(known, request.messages, strict=False)]
        messages = [*history, *request.messages[len(history) :], message]
        self.calls[number] = Call(number, conversation, request.tools, messages, turn)
        self.cutoffs.pop(conversation, None)
        return self.calls[number]

    def _cut_off(self, conversation: str, reason: str) -> NoReturn:
        self.cutoffs[conversation] = reason
        raise OutOfBudget

    def _prompt(self, request: ChatRequest, earlier: list[Call]) -> list[int]:
        policy, messages = self._policy, request.messages
        room = _least(policy.limits.max_input, policy.limits.max_total)
        if room is not None and sum(len(message["content"]) for message in messages) > room * MOST_CHARACTERS_A_TOKEN:
            raise ContextFull
        if policy.append_only and (previous := _previous_call(request, earlier)):
            known = len(previous.messages)
            extended = policy.format.extend(previous.turn, messages[:known], messages[known:], request.tools)
            if extended is not None:
                return extended
        return policy.format.render(messages, request.tools)

    def _params(self, request: ChatRequest, prompt_length: int, number: int) -> dict[str, Any]:
        limits, params = self._policy.limits, dict(self._sampling.params)
        room = None if limits.max_total is None else limits.max_total - prompt_length
        if (room is not None and room < 1) or (limits.max_input is not None and prompt_length > limits.max_input):
            raise ContextFull
        params["max_tokens"] = _least(params.get("max_tokens"), request.max_tokens, room)
        params["stop_token_ids"] = sorted({*params.get("stop_token_ids", ()), *self._policy.format.stop_ids})
        if request.stop:
            params["stop"] = [*params.get("stop", ()), *request.stop]
        if "seed" in params:  # One seed for all would make a group's episodes the same.
            params["seed"] = zlib.crc32(f"{params['seed']} {self.engine_session} {number}".encode())
        return params

    def _reply(self, turn: Turn, request: ChatRequest) -> Reply:
        """The ids run through the whole token that completes a stop string. The text does not."""
        reply, params = self._policy.format.parse(turn, request.tools), self._sampling.params
        if turn.finish_reason != "stop":
            return reply
        content = _cut_at(reply.content, params.get("stop", ()), keep=params.get("include_stop_str_in_output", False))
        return replace(reply, content=_cut_at(content, request.stop, keep=False))


def _least(*limits: int | None) -> int | None:
    return min((limit for limit in limits if limit is not None), default=None)


def _cut_at(text: str, stops: Sequence[str], keep: bool) -> str:
    ends = [text.index(stop) + (len(stop) if keep else 0) for stop in stops if stop in text]
    return text[: min(ends, default=len(text))]


def _previous_call(request: ChatRequest, earlier: list[Call]) -> Call | None:
    """The newest call whose conversation the request only adds to."""
    for call in reversed(earlier):
        grew = call.tools == request.tools and len(call.messages) < len(request.messages)
        if grew and all(map(_same_message, call.messages, request.messages)):
            return call
    return None


def _same_message(ours: Message, theirs: Message) -> bool:
    """Verifiers strips replies, drops their reasoning and rewrites the JSON of their tool calls. That is no change."""
    if ours["role"] != "assistant" or theirs["role"] != "assistant":
        return (ours["role"], ours["content"]) == (theirs["role"], theirs["content"])
    our_calls, their_calls = ([call.get("id") for call in message.get("tool_calls", ())] for message in (ours, theirs))
    return ours["content"].strip() == theirs["content"].strip() and our_calls == their_calls
