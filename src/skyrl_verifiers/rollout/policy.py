"""A policy answers an environment's model calls. It is an engine, a script or a chat server."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, NoReturn, Protocol

from skyrl_verifiers.rollout.chat.format import OWN_REPLY, ChatFormat, Reply
from skyrl_verifiers.rollout.fields import refuse
from skyrl_verifiers.rollout.history import AnsweredCall
from skyrl_verifiers.rollout.protocol import BadRequest, ChatRequest
from skyrl_verifiers.types import Message, Prompt, Turn

SamplingSettings = dict[str, Any]
"""Under vLLM's names, such as `temperature` and `max_tokens`."""
Sample = tuple[list[int], list[float], str] | tuple[list[int], list[float], str, Any, Any]
"""The sampled ids, their logprobs, "stop" or "length", and from an engine its support and its routes, or None."""


class PolicyError(Exception):
    """The engine or the server failed. The episode that was using it has failed too."""


class ContextFull(Exception):
    """The prompt leaves no room for a reply."""


@dataclass(frozen=True)
class ModelCall:
    """A request, and its place in its episode."""

    request: ChatRequest
    params: SamplingSettings
    """The policy's, with the request's own length limit and stop strings."""
    episode: str
    attempt: int
    """How often the episode has failed before."""
    number: int
    """It counts the episode's calls from 1."""
    earlier: list[AnsweredCall]
    """The calls of the same conversation, to the same API."""
    previous: AnsweredCall | None
    """The newest of those that the request goes on from."""
    prefill: Message | None
    """The request's last message, if the reply is to continue it."""

    @property
    def adds_nothing(self) -> bool:
        """Whether the request ends with the reply to the previous call."""
        return self.previous is not None and len(self.previous.messages) == len(self.request.messages)

    @property
    def speaks_again(self) -> bool:
        """Whether it asks for a new turn straight after one of the assistant's."""
        return self.request.messages[-1]["role"] == "assistant" and not self.prefill


@dataclass(frozen=True)
class Completion:
    reply: Reply
    finish_reason: str
    prompt_tokens: int
    reply_tokens: int
    turn: Turn | None = None
    """A chat server gives none, so its episodes can be scored but not trained on."""
    logprobs: list[tuple[str, float]] = field(default_factory=list)
    """Each token's text and logprob, if the request asks for them."""


class Policy(Protocol):
    params: SamplingSettings
    template_arguments: dict[str, Any]
    window: int | None
    """The length in tokens past which a conversation cannot go on."""

    async def complete(self, call: ModelCall) -> Completion: ...

    async def finish(self, episode: str) -> None:
        """An attempt at this episode has ended."""


@dataclass(frozen=True)
class PromptRules:
    """How a run turns a conversation into a prompt."""

    chat: ChatFormat
    append_only: bool
    max_input: int | None
    """Tokens in any one prompt."""
    max_total: int | None
    """Tokens in a prompt and its reply."""


class TokenPolicy(ABC):
    """Takes token ids and gives token ids, so that what it sampled is exactly what is trained on."""

    def __init__(self, rules: PromptRules, params: SamplingSettings) -> None:
        self.rules, self.params = rules, params
        self.template_arguments = rules.chat.arguments
        self.window = least(rules.max_input, rules.max_total)

    @abstractmethod
    async def sample(self, prompt: Prompt, params: SamplingSettings, call: ModelCall) -> Sample: ...

    async def finish(self, episode: str) -> None:
        return None

    async def complete(self, call: ModelCall) -> Completion:
        chat, request, prompt_ids = self.rules.chat, call.request, self._prompt_ids(call)
        sampled = await self.sample(Prompt(prompt_ids), self._params(call, len(prompt_ids)), call)
        turn = Turn.of(prompt_ids, *sampled, after=call.previous.turn if call.previous else None)
        if request.text is None:
            reply = chat.parse(turn, None if request.most_tool_calls == 0 else request.tools)
        else:
            reply = Reply(chat.plain.parse(turn))
        texts = [
            f"token_id:{token}" if request.tokens_as_ids else str(chat.tokenizer.decode([token]))
            for token in (turn.token_ids if request.logprobs else ())
        ]
        logprobs = list(zip(texts, turn.logprobs, strict=False))
        return Completion(reply, turn.finish_reason, len(prompt_ids), len(turn.token_ids), turn, logprobs)

    def _prompt_ids(self, call: ModelCall) -> list[int]:
        """Where the history has only grown, the previous turn's very ids and then the new messages."""
        if call.request.text is not None:
            return self._plain_ids(call, call.request.text)
        chat, messages, tools, previous = self.rules.chat, call.request.messages, call.request.tools, call.previous
        # The format would take the last message for a prefill, unless it is told that a sampled turn ends there.
        if previous and previous.turn and (self.rules.append_only or call.speaks_again):
            turn, known = previous.turn, len(previous.messages)
            if call.prefill and call.adds_nothing:
                return turn.prompt_ids + chat.without_end(turn.token_ids)
            if (extended := chat.extend(turn, messages[:known], messages[known:], tools)) is not None:
                return extended
        if call.speaks_again:
            refuse_another_turn()
        return chat.render(_with_own_replies_marked(messages, call.earlier), tools)

    def _plain_ids(self, call: ModelCall, text: str) -> list[int]:
        plain, previous = self.rules.chat.plain, call.previous
        if previous and previous.turn and self.rules.append_only:
            new = call.request.messages[-1]["content"]
            return plain.extend(previous.turn, previous.reply["content"], new, call.params.get("stop", ()))
        if not (ids := plain.render(text)):
            raise BadRequest("The prompt is empty, and this model's tokenizer puts no token before it.")
        return ids

    def _params(self, call: ModelCall, prompt_length: int) -> SamplingSettings:
        rules = self.rules
        room = None if rules.max_total is None else rules.max_total - prompt_length
        if (room is not None and room < 1) or (rules.max_input is not None and prompt_length > rules.max_input):
            raise ContextFull
        own_ends = rules.chat.stop_ids if call.request.text is None else rules.chat.plain.stop_ids
        end_ids = sorted({*call.params.get("stop_token_ids", ()), *own_ends})
        return call.params | {"max_tokens": least(call.params["max_tokens"], room), "stop_token_ids": end_ids}


def least(*limits: int | None) -> int | None:
    return min((limit for limit in limits if limit is not None), default=None)


def refuse_another_turn() -> NoReturn:
    refuse(
        "an assistant message at its end, after which it wants a new turn",
        "Put a user message after it, or set continue_final_message to have the model go on from it.",
    )


def _with_own_replies_marked(messages: list[Message], earlier: list[AnsweredCall]) -> list[Message]:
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
