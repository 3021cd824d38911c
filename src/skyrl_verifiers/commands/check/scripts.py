"""The scripted replies with which a check audits the reward."""

import itertools

from transformers import PreTrainedTokenizerBase

from skyrl_verifiers.rollout.script import Script
from skyrl_verifiers.types import Message

EMPTY, JUNK, LONG_JUNK, ECHO, FIXED = TRIVIAL = ("empty", "junk", "long_junk", "echo", "fixed")
REPLAY = "replay"
"""The model's best episode of the task. If a rubric compares episodes, the trivial ones are compared with this."""
PLAYERS = (*TRIVIAL, REPLAY)
# A game that a trivial reply never ends is cut off here, and scored as it stands.
MOST_TURNS = 30
JUNK_TEXT = "qz7 #vx lorp"
# Long words, so that it outdoes the model's replies in characters as well as in tokens.
FILLER = " nevertheless infrastructure approximately championship"


def trivial_scripts(
    tokenizer: PreTrainedTokenizerBase, prompt: list[Message], fixed: list[int], longest_reply: int
) -> dict[str, Script]:
    def encode(text: str) -> list[int]:
        return tokenizer.encode(text, add_special_tokens=False, verbose=False)

    asked = next((message["content"] for message in reversed(prompt) if message["role"] == "user"), "")
    filler = list(itertools.islice(itertools.cycle(encode(FILLER)), longest_reply))
    replies = {EMPTY: [], JUNK: encode(JUNK_TEXT), LONG_JUNK: filler, ECHO: encode(asked), FIXED: fixed}
    return {name: [ids] * MOST_TURNS for name, ids in replies.items()}


def repeating(tokenizer: PreTrainedTokenizerBase, reply: str) -> Script:
    return [tokenizer.encode(reply, add_special_tokens=False, verbose=False)] * MOST_TURNS
