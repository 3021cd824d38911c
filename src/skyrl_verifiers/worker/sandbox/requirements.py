"""Read what a command would have pip install."""

import re
import shlex
from contextlib import suppress

from skyrl_verifiers.worker.wire import PLAIN_REQUIREMENT

PIP_INSTALL = re.compile(r"\bpip3? +install +((?:(?<= )'[^'\n]*'|(?<= )\"[^\"\n]*\"|[^\n;&|<>'\"`)])*)")
TAKE_A_VALUE = frozenset(
    {"-r", "--requirement", "-c", "--constraint", "-e", "--editable", "-i", "--index-url", "--extra-index-url"}
    | {"-f", "--find-links", "-t", "--target", "--root-user-action", "--progress-bar", "--timeout", "--retries"}
    | {"--cache-dir", "--python", "--prefix", "--trusted-host", "--only-binary", "--no-binary", "--upgrade-strategy"}
)
TAKE_A_FILE = ("-r", "--requirement", "-e", "--editable")


def pip_words(text: str) -> list[str]:
    """The arguments of each `pip install` in a command or in source code."""
    words, text = [], text.replace("\\\n", " ")
    for match in PIP_INSTALL.finditer(text):
        redirected = text[match.end() : match.end() + 1] == ">"
        line = re.sub(r" \d$", "", match[1]) if redirected else match[1]
        with suppress(ValueError):  # The policy may have written it.
            words += shlex.split(line.replace("\\", " "), comments=True)
    return words


def requirements_among(words: list[str]) -> list[str]:
    """Those that name a package of an index."""
    named = (word for before, word in zip(["", *words], words, strict=False) if before not in TAKE_A_VALUE)
    return [word for word in named if PLAIN_REQUIREMENT.fullmatch(word)]


def not_of_an_index(words: list[str]) -> list[str]:
    """Those that ask for a file, a folder or an address."""
    return [
        word
        for before, word in zip(["", *words], words, strict=False)
        if before in TAKE_A_FILE
        or word.startswith(TAKE_A_FILE)
        or not (word.startswith("-") or before in TAKE_A_VALUE or PLAIN_REQUIREMENT.fullmatch(word))
    ]
