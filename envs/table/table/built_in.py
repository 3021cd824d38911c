"""The rewards that need no code. A reply commits to one answer, so listing many gains nothing over a guess."""

import re
from collections.abc import Iterable, Sequence
from fractions import Fraction

from table.rows import Row, TableError

BUILT_IN = ("exact", "number", "choice")
MOST_CHOICES = 256
LONGEST_NUMBER = 100
MARKED = re.compile(r"\\boxed\{((?:[^{}]|\{[^{}]*\})*)\}|<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL)
DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+"
NUMBER = re.compile(rf"(?:(?<![\w)-])-)?(?<![\d.])(?:{DIGITS})(?:[eE][-+]?\d+)?(?:/\d+(?!\.?\d))?")
LATEX_FRACTION = re.compile(r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}")
# A thousand and more in some countries, and a little over one in others.
AMBIGUOUS = re.compile(r"-?\d{1,3},\d{3}")
# GSM8K and its kin write a worked solution, then this, then the number.
AFTER_SOLUTION = "####"


def is_right(reward: str, completion: str, answer: str, choices: Sequence[str] = ()) -> bool:
    if reward == "exact":
        return completion.strip() == answer.strip()
    marked = [boxed or tagged for boxed, tagged in MARKED.findall(completion)]
    if reward == "choice":
        return choices_in(marked[-1] if marked else completion, choices) == {_folded(answer)}
    given = NUMBER.findall(_plain(marked[-1])) if marked else NUMBER.findall(_plain(completion))[-1:]
    return len(given) == 1 and (value := _value(given[0])) is not None and value == number_of(answer)


def choices_in(text: str, choices: Sequence[str]) -> set[str]:
    """The longest are tried first, so that "not spam" does not also name "spam"."""
    known = set(map(_folded, choices))
    if (whole := _folded(text).strip("*.()")) in known:
        return {whole}
    # In a sentence, the letter A is a choice and the word "a" is not.
    patterns = (
        re.escape(choice) if len(choice) == 1 else f"(?i:{re.escape(' '.join(choice.split()))})"
        for choice in sorted(choices, key=len, reverse=True)
    )
    return set(map(_folded, re.findall(rf"(?<!\w)(?:{'|'.join(patterns)})(?!\w)", " ".join(text.split()))))


def number_of(answer: str) -> Fraction | None:
    text = _plain(answer.rpartition(AFTER_SOLUTION)[2]).strip().removeprefix("+").removesuffix("%")
    return _value(text) if NUMBER.fullmatch(text) else None


def check_answer(reward: str, row: Row) -> None:
    """An answer that no reply can match would only look like a hard task."""
    if not isinstance(row.answer, str):
        raise TableError(f"{row.place}: the reward '{reward}' needs one text as the answer. Write your own reward.")
    if reward == "number" and (number_of(row.answer) is None or AMBIGUOUS.fullmatch(row.answer.strip())):
        raise TableError(
            f"{row.place}: the answer {row.answer[:40]!r} is not a plain number. Write it without units or commas, "
            "and with a point for decimals, as in 1234.5."
        )


def choices_among(rows: Iterable[Row]) -> list[str]:
    choices = sorted({row.answer.strip() for row in rows})
    if not 2 <= (number := len(set(map(_folded, choices)))) <= MOST_CHOICES:
        raise TableError(
            f"The reward 'choice' needs 2 to {MOST_CHOICES} different answers, and the table has {number}. Check "
            "--answer-column, or choose another reward."
        )
    return choices


def _folded(text: str) -> str:
    return " ".join(text.casefold().split())


def _plain(text: str) -> str:
    return LATEX_FRACTION.sub(r"\1/\2", text).replace("{,}", ",").replace("\u2212", "-").replace("$", "")


def _value(number: str) -> Fraction | None:
    """None also for one that would take too long to work out."""
    if len(number) > LONGEST_NUMBER or re.search(r"[eE][-+]?\d{4}", number):
        return None
    above, _, below = number.replace(",", "").partition("/")
    return Fraction(above) / int(below or 1) if int(below or 1) else None
