"""Tell the control tokens that a template writes from the same characters in a message, which are only text."""

import copy
import itertools
import re
import secrets
from collections.abc import Callable, Collection
from functools import cached_property
from typing import Any

from tokenizers import AddedToken
from transformers import PreTrainedTokenizerBase

from skyrl_verifiers.worker.replies import well_formed

BRACKETED = re.compile(r"<[^\s<>]+>|\[[^\s\[\]]+\]")
BARRED = re.compile(r"<[|\uff5c].*>|<.*[|\uff5c]>")
# Digits pass through every filter of a template unchanged, and no message can guess these.
SHIELD = f"{secrets.randbelow(10**24):024d}"
SHIELDED = re.compile(SHIELD + r"(\d{7})")


class ControlTokens:
    """The special tokens, and the added tokens that are markup although the tokenizer does not flag them.

    Other added tokens are words like any other: Gemma has HTML tags among them, and a scratch model all its words.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, template: str, markup: Collection[str]) -> None:
        self._tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder
        # A tokenizer that was fitted to an environment has that environment's tags for words.
        if any(token.content.strip().isalpha() and not token.special for token in added.values()):
            markup = ()
        self.tokens: dict[int, AddedToken] = {
            number: token
            for number, token in added.items()
            if token.special
            or BARRED.fullmatch(token.content)
            or (BRACKETED.fullmatch(token.content) and (token.content in template or token.content in markup))
        }
        self.ids = {token.content: number for number, token in self.tokens.items()}
        self.pattern = re.compile("|".join(map(re.escape, sorted(self.ids, key=len, reverse=True))) or "(?!)")

    def shield(self, value: Any, but: Collection[str] = ()) -> Any:
        """The value with a placeholder for each control token that its strings quote."""

        def placeholder(match: re.Match[str]) -> str:
            return match[0] if match[0] in but else f"{SHIELD}{self.ids[match[0]]:07d}"

        return _each_string(value, lambda text: self.pattern.sub(placeholder, text))

    def unshield(self, value: Any) -> Any:
        return _each_string(value, lambda text: SHIELDED.sub(lambda match: self.tokens[int(match[1])].content, text))

    def encode(self, text: str) -> list[int]:
        """Control tokens become their ids, and placeholders the ordinary tokens that spell what was quoted."""
        text = well_formed(text)
        if SHIELD not in text:
            return self._encode(text)
        if not self._tokenizer.is_fast:  # Its added tokens cannot be switched off, so each quotation is cut in two.
            cut = SHIELDED.sub(lambda match: SHIELD.join(self._halves(int(match[1]))), text)
            return [token for piece in cut.split(SHIELD) for token in self._encode(piece)]
        speller, meant = self._speller
        aliased = self.unshield(self.pattern.sub(lambda match: _alias(self.ids[match[0]]), text))
        ids = speller.encode(aliased, add_special_tokens=False).ids
        return [token for number in ids for token in meant.get(number, (number,))]

    def decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    def decode_shielded(self, ids: list[int]) -> str:
        """With a placeholder for each control token that is only spelt out."""
        runs = itertools.groupby(ids, self.tokens.__contains__)
        return "".join(self.decode(list(run)) if real else self.shield(self.decode(list(run))) for real, run in runs)

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def _halves(self, number: int) -> tuple[str, str]:
        content = self.tokens[number].content
        return content[:1], content[1:]

    @cached_property
    def _speller(self) -> tuple[Any, dict[int, list[int]]]:
        """A copy of the tokenizer that knows control tokens only by an alias, and what some of its ids stand for.

        A whole prompt then goes through in one piece, so that the text around a quotation is split as usual.
        """
        speller = copy.deepcopy(self._tokenizer.backend_tokenizer)
        speller.no_truncation()
        speller.no_padding()
        speller.add_special_tokens([AddedToken(text, special=True, normalized=False) for text in self.ids])
        speller.encode_special_tokens = True
        aliases = {
            number: AddedToken(_alias(number), lstrip=token.lstrip, rstrip=token.rstrip, normalized=token.normalized)
            for number, token in self.tokens.items()
        }
        speller.add_tokens(list(aliases.values()))
        meant = {speller.token_to_id(alias.content): [number] for number, alias in aliases.items()}
        for number, token in self.tokens.items():
            if speller.model.token_to_id(token.content) == number != self._tokenizer.unk_token_id:
                # The vocabulary itself holds it, and some kinds of tokenizer would find it there.
                meant[number] = [piece.id for letter in token.content for piece in speller.model.tokenize(letter)]
        return speller, meant


def _alias(number: int) -> str:
    return f"<{SHIELD}:{number}>"


def _each_string(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {_each_string(key, change): _each_string(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_each_string(item, change) for item in value]
    return value
