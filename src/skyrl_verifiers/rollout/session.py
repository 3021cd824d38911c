"""The model calls of one episode: each request becomes token ids, and what is sampled is kept."""

import secrets
import time
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

from skyrl_verifiers.errors import UserError
from skyrl_verifiers.rollout.chat.format import OWN_REPLY, ChatFormat, Reply
from skyrl_verifiers.rollout.engine import ContextFull, Engine, Sampling
from skyrl_verifiers.rollout.fields import check_template_arguments, overruled, refuse
from skyrl_verifiers.rollout.history import Call, previous_call, with_prefills_joined
from skyrl_verifiers.rollout.protocol import BadRequest, ChatRequest, assistant_message
from skyrl_verifiers.types import Message, Turn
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

    @property
    def window(self) -> int | None:
        """The length past which a conversation cannot go on."""
        return _least(self.max_input, self.max_total)


@dataclass(frozen=True)
class Policy:
    """What all sessions share."""

    engine: Engine
    format: ChatFormat
    limits: Limits
    append_only: bool
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    """Those that the format was made with."""
    tokenizer: Any = None


class OutOfBudget(Exception):
    """The conversation may not go on. That is the policy's doing, so the episode is scored."""


class Session:
    def __init__(
        self, policy: Policy, sampling: Sampling, engine_session: str, classic: bool, attempt: int = 0
    ) -> None:
        """`attempt` counts the episode's earlier failures."""
        self.id = secrets.token_hex(12)
        self.policy, self.engine_session = policy, engine_session
        self.calls: dict[int, Call] = {}
        self.cutoffs: dict[str, str] = {}
        """The stop reason of each conversation whose last request was out of budget."""
        self.failure: str | None = None
        self.refusal: UserError | None = None
        """What the environment asked for and no episode can have. It stops the run."""
        self._sampling, self.classic, self._attempt = sampling, classic, attempt
        self._started = self._in_flight = 0
        self._last_active = time.monotonic()

    def idle_seconds(self) -> float:
        """How long the environment has had the move."""
        return 0.0 if self._in_flight else time.monotonic() - self._last_active

    def touch(self) -> None:
        self._last_active = time.monotonic()

    def overruled(self, request: ChatRequest) -> dict[str, str]:
        """A warning for each sampling setting of the request that gives way to the run's."""
        return dict(overruled(request.sampling, self._sampling.params))

    async def complete(self, request: ChatRequest, conversation: str) -> Call:
        check_template_arguments(request.template_arguments, self.policy.template_kwargs)
        earlier = [call for call in self.calls.values() if call.conversation == conversation]
        limits = self.policy.limits
        if limits.max_turns is not None and len(earlier) >= limits.max_turns:
            self._cut_off(conversation, "max_turns")
        if self._started >= MOST_CALLS_AN_EPISODE:
            raise BadRequest(f"An episode may make {MOST_CALLS_AN_EPISODE:,} model calls. Set rollout.max_turns.")
        request = replace(request, messages=with_prefills_joined(request.messages, earlier))
        prefill = _prefill(request, earlier)
        self._started += 1
        number = self._started
        self._in_flight += 1
        try:
            prompt_ids = self._prompt(request, prefill, earlier)
            params = self._params(request, len(prompt_ids), number)
            turn = await self.policy.engine.sample(prompt_ids, params, self.engine_session, self._sampling.cache_salt)
        except ContextFull:
            self._cut_off(conversation, "length")
        finally:
            self._in_flight -= 1
            self.touch()
        reply = assistant_message(self._reply(turn, request), number)
        # Every request brings a new copy of the history, and keeping each would take memory by the square of the turns.
        known = earlier[-1].messages if earlier else []
        history = [old if old == new else new for old, new in zip(known, request.messages, strict=False)]
        messages = [*history, *request.messages[len(history) :], reply]
        if prefill:
            messages[-2:] = [{**prefill, **reply, "content": prefill["content"] + reply["content"]}]
        self.calls[number] = Call(number, conversation, request.tools, messages, reply, prefill, turn)
        self.cutoffs.pop(conversation, None)
        return self.calls[number]

    def _cut_off(self, conversation: str, reason: str) -> NoReturn:
        self.cutoffs[conversation] = reason
        raise OutOfBudget

    def _prompt(self, request: ChatRequest, prefill: Message | None, earlier: list[Call]) -> list[int]:
        policy, messages, room = self.policy, request.messages, self.policy.limits.window
        if room is not None and sum(len(message["content"]) for message in messages) > room * MOST_CHARACTERS_A_TOKEN:
            raise ContextFull
        # The format would take the last message for a prefill, unless it is told that a sampled turn ends there.
        speaks_again = messages[-1]["role"] == "assistant" and not prefill
        if (policy.append_only or speaks_again) and (previous := previous_call(messages, request.tools, earlier)):
            turn, known = previous.turn, len(previous.messages)
            if prefill and known == len(messages):
                ended = turn.token_ids[-1:] and turn.token_ids[-1] in policy.format.stop_ids
                return turn.prompt_ids + (turn.token_ids[:-1] if ended else turn.token_ids)
            if not speaks_again or known == len(messages):
                extended = policy.format.extend(turn, messages[:known], messages[known:], request.tools)
                if extended is not None:
                    return extended
        if speaks_again:
            refuse(
                "an assistant message at its end, after which it wants a new turn",
                "Put a user message after it, or set continue_final_message to have the model go on from it.",
            )
        return policy.format.render(_with_own_replies_marked(messages, earlier), request.tools)

    def _params(self, request: ChatRequest, prompt_length: int, number: int) -> dict[str, Any]:
        limits, params = self.policy.limits, self._sampling.params | self.policy.engine.params_for(request)
        room = None if limits.max_total is None else limits.max_total - prompt_length
        if (room is not None and room < 1) or (limits.max_input is not None and prompt_length > limits.max_input):
            raise ContextFull
        params["max_tokens"] = _least(params.get("max_tokens"), request.max_tokens, room)
        params["stop_token_ids"] = sorted({*params.get("stop_token_ids", ()), *self.policy.format.stop_ids})
        if request.stop:
            params["stop"] = [*params.get("stop", ()), *request.stop]
        # One seed for all would make a group's episodes the same. And an engine that seeds a call by its prompt and
        # session would answer a retry with the very samples that failed.
        if "seed" in params or self._attempt:
            names = params.get("seed"), self._sampling.weight_version, self.engine_session, self._attempt, number
            params["seed"] = zlib.crc32(repr(names).encode())
        return params

    def _reply(self, turn: Turn, request: ChatRequest) -> Reply:
        """The ids run through the whole token that completes a stop string. The text does not."""
        reply = self.policy.format.parse(turn, None if request.most_tool_calls == 0 else request.tools)
        reply = replace(reply, tool_calls=reply.tool_calls[: request.most_tool_calls])
        if self.classic:  # Its text may hold the think tags, and one of those may be the stop string.
            reply = reply.for_classic()
        if turn.finish_reason == "stop":
            params = self._sampling.params
            keep = params.get("include_stop_str_in_output", False) if request.keep_stop is None else request.keep_stop
            stops = dict.fromkeys(params.get("stop", ()), keep) | dict.fromkeys(request.stop, bool(request.keep_stop))
            reasoning = reply.reasoning and _cut_at(reply.reasoning, stops)
            reply = replace(reply, content=_cut_at(reply.content, stops), reasoning=reasoning)
        return reply.for_classic() if self.classic else reply


def _least(*limits: int | None) -> int | None:
    return min((limit for limit in limits if limit is not None), default=None)


def _cut_at(text: str, stops: Mapping[str, bool]) -> str:
    """At the stop string that is complete first. `stops` says of each whether it is kept."""
    found = [(text.index(stop) + len(stop), 0 if keep else -len(stop)) for stop, keep in stops.items() if stop in text]
    return text[: sum(min(found))] if found else text


def _with_own_replies_marked(messages: list[Message], earlier: list[Call]) -> list[Message]:
    if not earlier:
        return messages
    examples = {message["content"].strip() for message in earlier[0].messages[:-1]}  # The policy may repeat one.
    own = {call.messages[-1]["content"].strip() for call in earlier} - examples
    return [
        {**message, OWN_REPLY: True}
        if message["role"] == "assistant" and message["content"].strip() in own
        else message
        for message in messages
    ]


def _prefill(request: ChatRequest, earlier: list[Call]) -> Message | None:
    """The last message, if the reply goes on from it. Unless the call says, it does if the environment wrote it."""
    last = request.messages[-1]
    if last["role"] != "assistant":
        if request.continues:
            refuse("continue_final_message after a message that is not the assistant's", "End with the assistant's.")
        return None
    if request.continues is None:
        previous = previous_call(request.messages, request.tools, earlier)
        return None if previous and len(previous.messages) == len(request.messages) else last
    return last if request.continues else None
