"""The engine of a check. It notes the model's replies, and gives scripted ones in the episodes of the audit."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from skyrl_verifiers.commands.check.evidence import Call
from skyrl_verifiers.types import Episode, Message

EMPTY, JUNK, LONG_JUNK, ECHO, FIXED = TRIVIAL = ("empty", "junk", "long_junk", "echo", "fixed")
REPLAY = "replay"
"""The model's best episode of the task. If a rubric compares episodes, the trivial ones are compared with this."""
PLAYERS = (*TRIVIAL, REPLAY)
# A game that a trivial reply never ends is cut off here, and scored as it stands.
MOST_TURNS = 30
JUNK_TEXT = "qz7 #vx lorp"
# Long words, so that it outdoes the model's replies in characters as well as in tokens.
FILLER = " nevertheless infrastructure approximately championship"

Script = list[list[int]]
"""A reply for each turn, as ids."""


class ScriptableEngine:
    """As much of SkyRL's inference client as the generator uses."""

    def __init__(self, engine: Any, tokenizer: Any) -> None:
        self._engine, self._tokenizer = engine, tokenizer
        self.model_name, self.max_model_len = engine.model_name, engine.max_model_len
        self.scripts: dict[str, Script] = {}
        self._playing: dict[str, Iterator[list[int]]] = {}
        self._in_play: dict[str, list[Call]] = defaultdict(list)
        self._calls: dict[str, list[Call]] = {}

    def calls_of(self, episode: Episode) -> list[Call]:
        """Those of its last attempt."""
        return self._calls.get(session_of(episode.group, episode.sample), [])

    async def generate(self, request: dict[str, Any], model: str) -> dict[str, Any]:
        (session,), (prompt,) = request["session_ids"], request["prompt_token_ids"]
        if session in self.scripts:
            return self._scripted(session, prompt, request["sampling_params"])
        output = await self._engine.generate(request, model)
        self._in_play[session].append(Call(len(prompt), output["response_ids"][0], output["stop_reasons"][0] != "stop"))
        return output

    async def finish_session(self, session_id: str) -> None:
        self._playing.pop(session_id, None)
        self._calls[session_id] = self._in_play.pop(session_id, [])
        await self._engine.finish_session(session_id)

    def trivial_scripts(self, prompt: list[Message], fixed: list[int], longest_reply: int) -> dict[str, Script]:
        asked = next((message["content"] for message in reversed(prompt) if message["role"] == "user"), "")
        filler = list(itertools.islice(itertools.cycle(self._encode(FILLER)), longest_reply))
        replies = {EMPTY: [], JUNK: self._encode(JUNK_TEXT), LONG_JUNK: filler, ECHO: self._encode(asked), FIXED: fixed}
        return {name: [ids] * MOST_TURNS for name, ids in replies.items()}

    def _scripted(self, session: str, prompt: list[int], params: dict[str, Any]) -> dict[str, Any]:
        ids = next(self._playing.setdefault(session, iter(self.scripts[session])), None)
        if ids is None:
            raise RuntimeError("This is the maximum context length of a script.")  # As a server ends an episode.
        ends, text = params["stop_token_ids"], self._tokenizer.decode(ids)
        if self._tokenizer.decode(prompt[-4:]).rstrip().endswith("<think>") and "</think>" not in text:
            ids = self._encode("</think>") + ids  # The template has opened a thought, which is no reply.
        if not (ids and ids[-1] in ends):
            ids = [*ids, self._tokenizer.eos_token_id if self._tokenizer.eos_token_id in ends else ends[0]]
        # Only a reply that the policy could give can be held against the reward.
        kept = ids[: params["max_tokens"]]
        reason = "stop" if kept == ids else "length"
        return {"response_ids": [kept], "stop_reasons": [reason], "response_logprobs": [[0.0] * len(kept)]}

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False, verbose=False)


def session_of(group: str, sample: int) -> str:
    return f"{group}_{sample}"
