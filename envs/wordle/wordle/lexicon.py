"""The words, which `derive_words.py` takes from SCOWL, and the marks that a guess gets."""

import hashlib
from functools import cache
from importlib.resources import files

LENGTH = 5
GREEN, YELLOW, GREY = "G", "Y", "X"
# One secret in this many is for validation.
SHARE = 8


def _read(name: str) -> list[str]:
    return (files("wordle") / "words" / f"{name}.txt").read_text(encoding="ascii").split()


@cache
def secrets() -> tuple[str, ...]:
    return tuple(_read("secrets"))


@cache
def guesses() -> frozenset[str]:
    return frozenset([*secrets(), *_read("other_guesses")])


def split_words(validation: bool) -> list[str]:
    """A word's side follows from the word alone, so no seed or size can put it on both."""
    return [word for word in secrets() if (hashlib.sha256(word.encode()).digest()[0] % SHARE == 0) == validation]


def marks(guess: str, secret: str) -> str:
    """Each letter of the secret marks one letter of the guess at most: greens first, then yellows from the left."""
    spare = [wanted for given, wanted in zip(guess, secret, strict=True) if given != wanted]
    result = ""
    for given, wanted in zip(guess, secret, strict=True):
        if given == wanted:
            result += GREEN
        elif given in spare:
            spare.remove(given)
            result += YELLOW
        else:
            result += GREY
    return result
