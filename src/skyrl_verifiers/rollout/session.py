"""The model calls of one episode: each goes to the policy, and what the policy sampled is kept."""

import secrets
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import NoReturn

from skyrl_verifiers.errors import UserError
from skyrl_verifiers.rollout.chat.format import Reply
from skyrl_verifiers.rollout.fields import check_template_arguments, refuse
from skyrl_verifiers.rollout.history import AnsweredCall, as_messages, previous_call, with_prefills_joined
from skyrl_verifiers.rollout.policy import Completion, ContextFull, ModelCall, Policy, least, refuse_another_turn
from skyrl_verifiers.rollout.protocol import BadRequest, ChatRequest, assistant_message
from skyrl_verifiers.types import Failure, Message
from skyrl_verifiers.worker.limits import MOST_CALLS_AN_EPISODE

# Text with more characters than this for each token of room cannot fit, and is refused without tokenising it.
MOST_CHARACTERS_A_TOKEN = 128


class OutOfBudget(Exception):
    """The conversation may not go on. That is the policy's doing, so the episode is scored."""


class Session:
    def __init__(
        self, policy: Policy, episode: str, classic: bool, max_turns: int | None = None, attempt: int = 0
    ) -> None:
        """`attempt` counts the episode's earlier failures."""
        self.id = secrets.token_hex(12)
        self.policy, self.episode, self.classic = policy, episode, classic
        self.calls: dict[int, AnsweredCall] = {}
        self.cutoffs: dict[str, str] = {}
        """The stop reason of each conversation whose last request was out of budget."""
        self.failure: Failure | None = None
        self.refusal: UserError | None = None
        """What the environment asked for and no episode can have. It stops the run."""
        self._max_turns, self._attempt = max_turns, attempt
        self._started = self._in_flight = 0
        self._last_active = time.monotonic()

    def idle_seconds(self) -> float:
        """How long the environment has had the move."""
        return 0.0 if self._in_flight else time.monotonic() - self._last_active

    def touch(self) -> None:
        self._last_active = time.monotonic()

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """The environment waits for a model."""
        self._in_flight += 1
        try:
            yield
        finally:
            self._in_flight -= 1
            self.touch()

    async def complete(self, request: ChatRequest, conversation: str) -> tuple[AnsweredCall, Completion]:
        call = self._next_call(request, conversation)
        try:
            with self.waiting():
                completion = await self.policy.complete(call)
        except ContextFull:
            self._cut_off(conversation, "length")
        reply = assistant_message(self._reply(completion, request), call.number)
        answered = self.calls[call.number] = AnsweredCall(
            number=call.number,
            conversation=conversation,
            tools=request.tools,
            messages=_transcript(call, reply),
            reply=reply,
            prefill=call.prefill,
            finish_reason=completion.finish_reason,
            reply_tokens=completion.reply_tokens,
            turn=completion.turn,
            plain=request.text is not None,
        )
        self.cutoffs.pop(conversation, None)
        return answered, completion

    def _next_call(self, request: ChatRequest, conversation: str) -> ModelCall:
        policy = self.policy
        check_template_arguments(request.template_arguments, policy.template_arguments)
        earlier = [call for call in self.calls.values() if call.conversation == conversation]
        if self._max_turns is not None and len(earlier) >= self._max_turns:
            self._cut_off(conversation, "max_turns")
        if self._started >= MOST_CALLS_AN_EPISODE:
            raise BadRequest(f"An episode may make {MOST_CALLS_AN_EPISODE:,} model calls. Set rollout.max_turns.")
        earlier = [call for call in earlier if call.plain == (request.text is not None)]
        if request.text is None:
            request = replace(request, messages=with_prefills_joined(request.messages, earlier))
        else:
            request = replace(request, messages=as_messages(request.text, earlier))
        previous = previous_call(request.messages, request.tools, earlier)
        prefill = _prefill(request, previous)
        self._started += 1
        characters = sum(len(message["content"]) for message in request.messages)
        if policy.window is not None and characters > policy.window * MOST_CHARACTERS_A_TOKEN:
            self._cut_off(conversation, "length")
        params = policy.params | {"max_tokens": least(policy.params.get("max_tokens"), request.max_tokens)}
        if request.stop:
            params["stop"] = [*policy.params.get("stop", ()), *request.stop]
        call = ModelCall(request, params, self.episode, self._attempt, self._started, earlier, previous, prefill)
        if call.speaks_again and not call.adds_nothing:
            refuse_another_turn()
        return call

    def _cut_off(self, conversation: str, reason: str) -> NoReturn:
        self.cutoffs[conversation] = reason
        raise OutOfBudget

    def _reply(self, completion: Completion, request: ChatRequest) -> Reply:
        """The ids run through the whole token that completes a stop string. The text does not."""
        reply = replace(completion.reply, tool_calls=completion.reply.tool_calls[: request.most_tool_calls])
        if self.classic:  # Its text may hold the think tags, and one of those may be the stop string.
            reply = reply.for_classic()
        if completion.finish_reason == "stop":
            params = self.policy.params
            keep = params.get("include_stop_str_in_output", False) if request.keep_stop is None else request.keep_stop
            stops = dict.fromkeys(params.get("stop", ()), keep) | dict.fromkeys(request.stop, bool(request.keep_stop))
            reasoning = reply.reasoning and _cut_at(reply.reasoning, stops)
            reply = replace(reply, content=_cut_at(reply.content, stops), reasoning=reasoning)
        return reply.for_classic() if self.classic else reply


def _transcript(call: ModelCall, reply: Message) -> list[Message]:
    # Every request brings a new copy of the history, and keeping each would take memory by the square of the turns.
    sent, known = call.request.messages, call.earlier[-1].messages if call.earlier else []
    history = [old if old == new else new for old, new in zip(known, sent, strict=False)]
    messages = [*history, *sent[len(history) :], reply]
    if prefill := call.prefill:
        messages[-2:] = [{**prefill, **reply, "content": prefill["content"] + reply["content"]}]
    return messages


def _cut_at(text: str, stops: Mapping[str, bool]) -> str:
    """At the stop string that is complete first. `stops` says of each whether it is kept."""
    found = [(text.index(stop) + len(stop), 0 if keep else -len(stop)) for stop, keep in stops.items() if stop in text]
    return text[: sum(min(found))] if found else text


def _prefill(request: ChatRequest, previous: AnsweredCall | None) -> Message | None:
    """The last message, if the reply goes on from it. Unless the call says, it does if the environment wrote it."""
    last = request.messages[-1]
    if last["role"] != "assistant":
        if request.continues:
            refuse("continue_final_message after a message that is not the assistant's", "End with the assistant's.")
        return None
    if request.continues is None:
        return None if previous and len(previous.messages) == len(request.messages) else last
    return last if request.continues else None
