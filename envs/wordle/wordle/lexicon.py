"""The words, which `derive_words.py` takes from SCOWL, and the marks that a guess gets."""

import hashlib
from functools import cache
from importlib.resources import files

GREEN, YELLOW, GREY = "G", "Y", "X"
# One secret in this many is for validation.
SHARE = 8

Clues = tuple[tuple[str, str], ...]
"""Guesses, each with its marks."""


def _read(name: str, length: int) -> list[str]:
    words = (files("wordle") / "words" / f"{name}.txt").read_text(encoding="ascii").split()
    return [word for word in words if len(word) == length]


@cache
def secrets(length: int) -> tuple[str, ...]:
    return tuple(_read("secrets", length))


@cache
def guesses(length: int) -> frozenset[str]:
    return frozenset([*secrets(length), *_read("other_guesses", length)])


def split_words(length: int, validation: bool) -> list[str]:
    """A word's side follows from the word alone, so no seed or size can put it on both."""
    return [word for word in secrets(length) if (hashlib.sha256(word.encode()).digest()[0] % SHARE == 0) == validation]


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


def ignored_clues(guess: str, clues: Clues) -> int:
    """The letters of a guess that the marks rule out in their places, and the letters marked yellow that it lacks."""

    def ruled_out(place: int, word: str, clue: str) -> bool:
        own = {mark for letter, mark in zip(word, clue, strict=True) if letter == guess[place]}
        return own == {GREY} or (word[place] == guess[place]) != (clue[place] == GREEN)

    elsewhere = {letter for word, clue in clues for letter, mark in zip(word, clue, strict=True) if mark == YELLOW}
    misplaced = sum(any(ruled_out(place, *clue) for clue in clues) for place in range(len(guess)))
    return misplaced + len(elsewhere - set(guess))
