"""Plain text to token ids and back, for the completions API. No chat template has a part in it."""

from collections.abc import Iterable

from transformers import PreTrainedTokenizerBase

from skyrl_verifiers.rollout.chat.control import ControlTokens
from skyrl_verifiers.rollout.chat.model_files import declared_ends
from skyrl_verifiers.rollout.chat.syntax import TAGS
from skyrl_verifiers.types import Turn

# SentencePiece adds a space to the start of a text, and takes one off. What is no start goes behind one of these.
ANCHORS = ("a", "\n")


class PlainText:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, control: ControlTokens) -> None:
        self._control = control
        self.stop_ids = sorted({tokenizer.eos_token_id, *declared_ends(tokenizer.name_or_path)} - {None})
        self._end = tokenizer.eos_token_id
        self._hidden = {
            number for number, token in control.tokens.items() if token.special and token.content not in TAGS
        }
        # As in vLLM, the tokenizer decides whether there is a BOS. Having such a token does not mean that it is used.
        self._anchor, whole = self._encode(ANCHORS[0]), tokenizer.encode(ANCHORS[0], add_special_tokens=True)
        self._start = whole[: whole.index(self._anchor[0])]

    def render(self, text: str) -> list[int]:
        return self._start + self._encode(text)

    def extend(self, turn: Turn, reply: str, new: str, stops: Iterable[str]) -> list[int]:
        """The ids of `turn`, and then `new`. `reply` is what the environment was given of that turn.

        The ids hold a stop string that was cut from the reply. If `new` puts it back, it is not written twice.
        """
        sampled = self.parse(turn)
        cut = sampled.removeprefix(reply) if sampled.startswith(reply) else sampled
        repeated = (_end_of_repeat(new, text) for text in (cut, *stops) if cut.startswith(text))
        return turn.prompt_ids + turn.token_ids + self._going_on(new[max(repeated, default=0) :])

    def parse(self, turn: Turn) -> str:
        ids = [token for token in turn.token_ids if token not in self._hidden and token not in self.stop_ids]
        return self._control.decode(self._anchor + ids).removeprefix(self._control.decode(self._anchor))

    def reply_ids(self, text: str) -> list[int]:
        """What the policy would sample to give this text, and then to stop."""
        return [*self._going_on(text), self._end]

    def _going_on(self, text: str) -> list[int]:
        for anchor in ANCHORS:
            known, ids = self._encode(anchor), self._encode(anchor + text)
            if ids[: len(known)] == known:
                return ids[len(known) :]
        return self._encode(text)

    def _encode(self, text: str) -> list[int]:
        return self._control.encode(self._control.shield(text))


def _end_of_repeat(new: str, text: str) -> int:
    """Where `text` ends if `new` begins with it, or else 0. Verifiers may have put an empty line before it."""
    start = new.find(text)
    return start + len(text) if start >= 0 and new[:start] in ("", "\n", "\n\n") else 0
