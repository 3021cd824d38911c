"""A chat to the rows that it would get if the policy had sampled its replies.

The replies are played through the gateway's own session, so the prompts are RL's and each reply is read back.
"""

import unicodedata
from collections import Counter
from dataclasses import replace
from itertools import takewhile
from typing import Any

from skyrl_verifiers.errors import UserError
from skyrl_verifiers.images import as_sent
from skyrl_verifiers.rollout.chat.arranging import one_call_at_a_time
from skyrl_verifiers.rollout.chat.format import ChatFormat, Reply, Tools, UnfitChat
from skyrl_verifiers.rollout.chat.tool_calls import as_tool_call
from skyrl_verifiers.rollout.policy import ModelCall, PromptRules, Sample, SamplingSettings, TokenPolicy
from skyrl_verifiers.rollout.protocol import BadRequest, parse_request
from skyrl_verifiers.rollout.rows import turns_to_rows
from skyrl_verifiers.rollout.session import Session
from skyrl_verifiers.types import Branch, Message, Prompt, Row

NO_THOUGHT = "this model's chat format has no thoughts, or has them switched off"
NO_TEXT = "this model's chat format has no text beside a tool call"


class Dictation(TokenPolicy):
    """It samples what it is told to."""

    ids: list[int]

    async def sample(self, prompt: Prompt, params: SamplingSettings, call: ModelCall) -> Sample:
        return self.ids, [0.0] * len(self.ids), "stop"


class Transcriber:
    """With `thoughts_in_text`, think tags that open a reply's text may be the model's own thought."""

    def __init__(
        self, chat: ChatFormat, append_only: bool, max_turns: int | None = None, thoughts_in_text: bool = True
    ) -> None:
        self._chat, self._max_turns, self._thoughts_in_text = chat, max_turns, thoughts_in_text
        self._policy = Dictation(PromptRules(chat, append_only, None, None), {})
        self.shortened = Counter[str]()
        """For each cause, the replies that have lost a part."""

    async def rows(self, branch: Branch) -> list[Row]:
        """Raises UnfitChat if the model could not have given these replies."""
        branch = replace(branch, replies=branch.replies[: self._max_turns])
        try:
            return await self._played(branch)
        except UnfitChat:
            if (apart := _calls_apart(branch)) == branch:
                raise
            return await self._played(apart)

    async def _played(self, branch: Branch) -> list[Row]:
        session = Session(self._policy, "", classic=False)
        history: list[Message] = []
        messages, shortened = list(branch.messages), Counter[str]()
        for place in range(max(branch.replies) + 1):
            if place not in branch.replies:
                history.append(messages[place])
                continue
            reply = self._dictate(messages[place], branch.plain, shortened)
            try:
                request = parse_request(_body(history, branch.tools, branch.plain), branch.plain)
                answered, completion = await session.complete(request, "")
            except (BadRequest, UserError) as error:
                raise UnfitChat(str(error)) from error
            # An oracle's think tags may be read as the thought.
            meant = reply if branch.plain else self._chat.writer.with_thought_apart(reply)
            if _gist(completion.reply) not in (_gist(reply), _gist(meant)):
                raise UnfitChat(f"In this model's chat format, message {place + 1} would be read as another reply.")
            history.append(answered.reply)
            results = _results(messages, place, answered.reply)
            messages[place + 1 : place + 1 + len(results)] = results
        self.shortened += shortened
        return turns_to_rows([call.turn for call in session.calls.values() if call.turn])

    def _dictate(self, message: Message, plain: bool, shortened: Counter[str]) -> Reply:
        if plain:
            self._policy.ids = self._chat.plain.reply_ids(message["content"])
            return Reply(message["content"])
        self._chat.require_template()
        writer = self._chat.writer
        functions = [call["function"] for call in message.get("tool_calls", ())]
        calls = [as_tool_call(function["name"], function["arguments"]) for function in functions]
        given = Reply(message["content"], calls, message.get("reasoning_content"))
        if self._thoughts_in_text:
            given = writer.with_thought_apart(given)
        reply = writer.sayable(given)
        shortened[NO_THOUGHT] += bool((given.reasoning or "").strip() and not reply.reasoning)
        shortened[NO_TEXT] += bool(given.content.strip() and not reply.content)
        self._policy.ids = writer.ids(reply)
        return reply


def _body(history: list[Message], tools: Tools, plain: bool) -> dict[str, Any]:
    if plain:
        return {"prompt": "".join(message["content"] for message in history)}
    return {"messages": list(map(as_sent, history)), "tools": tools, "add_generation_prompt": True}


def _gist(reply: Reply) -> tuple[Any, ...]:
    """A tokenizer may normalise letters and spaces."""
    texts = (unicodedata.normalize("NFKC", text or "").split() for text in (reply.content, reply.reasoning))
    return *texts, reply.tool_calls


def _results(messages: list[Message], place: int, reply: Message) -> list[Message]:
    """Those that follow a message, under the ids that the gateway has given its calls."""
    theirs, ours = ([call.get("id") for call in one.get("tool_calls", ())] for one in (messages[place], reply))
    results = list(takewhile(lambda message: message["role"] == "tool", messages[place + 1 :]))
    by_id = dict(zip(theirs, ours, strict=True)) if len(set(theirs)) == len(ours) else {}
    return [
        result | {"tool_call_id": by_id.get(result.get("tool_call_id"), in_order)}
        for result, in_order in zip(results, ours, strict=False)
    ]


def _calls_apart(branch: Branch) -> Branch:
    """Llama and gpt-oss make one call in a reply."""
    messages: list[Message] = []
    replies, starts = [], [place for place, message in enumerate(branch.messages) if message["role"] != "tool"]
    for start, end in zip([0, *starts], [*starts, len(branch.messages)], strict=True):
        turn = branch.messages[start:end]
        if start in branch.replies:
            turn = one_call_at_a_time(turn)
            replies += [place for place, one in enumerate(turn, len(messages)) if one["role"] == "assistant"]
        messages += turn
    return replace(branch, messages=messages, replies=replies)
