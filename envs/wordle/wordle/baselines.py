"""Players to hold a model against. They know the words that a secret may be, but not which one is in play."""

from collections import Counter
from collections.abc import Container, Sequence
from functools import cache, lru_cache

from wordle.lexicon import Clues, marks, secrets, split_words

# With more candidates than this, trying each against each is too slow.
MOST_COMPARED = 250


@cache
def known_words(length: int, training: bool) -> tuple[str, ...]:
    """A model imitates the episodes of training tasks, so those must not spell out a held-out word."""
    return tuple(split_words(length, validation=False)) if training else secrets(length)


@cache
def best_guess(length: int, clues: Clues, turns_left: int) -> str:
    """The guess that splits the words that are still possible into the most groups."""
    left = candidates(length, clues, training=False)
    if len(left) > MOST_COMPARED:
        return _commonest_letters(left, ())

    def groups(guess: str) -> Counter[str]:
        return Counter(marks(guess, secret) for secret in left)

    best = max(left, key=lambda guess: len(groups(guess)))
    # Words such as match, patch and watch are told apart in time only by a guess that is none of them.
    if 1 < turns_left <= 4 and max(groups(best).values()) >= turns_left - 1 and len(left) > 2:
        return max((best, *secrets(length)), key=lambda guess: len(groups(guess)))
    return best


@lru_cache(maxsize=1 << 14)
def candidates(length: int, clues: Clues, training: bool) -> tuple[str, ...]:
    if not clues:
        return known_words(length, training)
    guess, clue = clues[-1]
    return tuple(word for word in candidates(length, clues[:-1], training) if marks(guess, word) == clue)


@cache
def fixed_guess(length: int, turn: int) -> str:
    """One series of guesses for every game, chosen to find the most letters and places in the training words."""
    tried = {feature for number in range(turn) for feature in _features(fixed_guess(length, number))}
    return _commonest_letters(known_words(length, training=True), tried)


def _commonest_letters(words: Sequence[str], tried: Container[object]) -> str:
    counts = Counter(feature for word in words for feature in _features(word) if feature not in tried)
    return max(words, key=lambda word: sum(counts[feature] for feature in _features(word)))


def _features(word: str) -> set[object]:
    """Its letters, and its letters in their places."""
    return {*word, *enumerate(word)}
