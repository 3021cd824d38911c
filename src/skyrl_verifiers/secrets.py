"""The one redactor: what counts as a secret, and how it is masked in all that is written or printed.

Workers import this too, so it needs the standard library only.
"""

import json
import os
import re
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any
from urllib.parse import quote, unquote

HIDDEN = "[hidden]"
# A shorter value is a placeholder such as "EMPTY", and may occur in any text by chance.
SHORTEST_SECRET = 8
REFERENCE = "env:"

# Names, in snake case, that always hold a secret.
SURE_NAME = re.compile(
    r"(api_?keys?|(secret|access|private|judge|license)_key|(access|auth|api|bearer|refresh|hf|hub|github|gitlab)_token"
    r"|[a-z]_secret|passw(or)?d|passphrase|[a-z]_pwd|authorization)$"
)
# These may as well name a column (`answer_key`), a marker (`stop_token`) or a game's word (`secret`).
LIKELY_NAME = re.compile(
    r"(^|_)(keys?|token|secrets?|pass|pat|credentials?|auth|cookies?|signature|webhook(_url)?)$"
    r"|^headers_(?!content_|accept|user_agent|x_title|http_referer)"
)
HARMLESS_NAME = re.compile(
    r"(^|_)((answer|question|prompt|solution|problem|label|target|text|input|output|column|sort|cache|task|reward)_keys?"
    r"|(bos|eos|pad|unk|sep|stop|mask|start|end|per)_token)$"
)
# A word, a marker or a phrase.
PLAIN_VALUE = re.compile(r"[A-Z]?[a-z_.]{1,24}|[A-Z_]{1,12}|.{0,7}|[<\[].*[>\]]|(?=.*\s)[^=]{1,200}", re.DOTALL)
# Short words, as in the name of a column or a subset.
COLUMN = re.compile(
    r"(?!.*\d{5})(?:[A-Za-z]{1,16}\d{0,4}[a-z]?|\d{1,4})(?:[_./-](?:[A-Za-z]{1,16}\d{0,4}[a-z]?|\d{1,4}))*"
)
# In a variable's name the telling word may stand anywhere, as in OPENAI_API_KEY_2.
VARIABLE_NAME = re.compile(r"(^|_)(API_?KEY|KEY|TOKEN|SECRET|PASSWORD)(_|$)")
PLACEHOLDER = re.compile(r"[A-Z_]+|[<${].*")

_WORDS = r"(?:api[_-]?key|token|secret|passw(?:or)?d)"
URL_PASSWORD = re.compile(r"(?<=://)[^/\s:@\"'<\[]{0,200}:([^/\s\"'<\[]{1,500})@")
URL_QUERY = re.compile(r"(://[^\s?]{1,2000}\?)[^\s\"']+")
# Each group is a secret, whatever the name of the setting that holds the text.
EMBEDDED = re.compile(
    rf"{URL_PASSWORD.pattern}|(?<=://)([\w-]{{20,500}})@|[?&](?:\w{{0,20}}{_WORDS}|key|code|sig|signature)=([^\s\"'&#]{{8,}})"
    rf"|\bBearer +(?=[\w.~+/=-]{{0,200}}\d)([\w.~+/=-]{{8,}})|--[\w-]{{0,40}}{_WORDS}[ =]([^\s\"']{{8,}})"
    rf"|{_WORDS}(?:=|[\"']: *[\"'])(?=[^\s\"'&;,]{{0,200}}\d)([^\s\"'&;,]{{8,}})"
    r"|\b((?-i:(?:hf_|sk-|pit_|gh[pousr]_|github_pat_|xox[abp]-|AKIA|AIza)(?=[\w-]{0,200}\d)"
    r"(?=[\w-]{0,200}[A-Za-z0-9]{12})[\w-]{16,}))",
    re.IGNORECASE,
)
SECRET_FLAG = re.compile(rf"--[\w-]*{_WORDS}", re.IGNORECASE)

_remembered: dict[str, str] = {}


def is_secret(name: str, value: str) -> bool:
    """Whether an argument holds a secret, judged by its name and, if that leaves doubt, its value."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z])|[-. ]", "_", name).lower()
    if not value or SURE_NAME.search(name):
        return bool(value)
    if not LIKELY_NAME.search(name) or HARMLESS_NAME.search(name):
        return False
    names_a_column = name.endswith(("key", "keys")) and not name.startswith("headers_") and COLUMN.fullmatch(value)
    return not names_a_column and not _is_plain(value)


def is_secret_variable(name: str, value: str) -> bool:
    return is_secret(name, value) or bool(VARIABLE_NAME.search(name) and not _is_plain(value) and not value.isdigit())


def _is_plain(value: str) -> bool:
    return bool(PLAIN_VALUE.fullmatch(value)) or os.path.exists(value)  # noqa: PTH110 - Path raises on a long name


def embedded_secrets(text: str) -> list[str]:
    """Credentials in a URL or a command, and keys of a well-known shape."""
    parts = (part for match in EMBEDDED.finditer(text) for part in match.groups())
    return [part for part in parts if part and not PLACEHOLDER.fullmatch(part)]


def map_texts(value: Any, change: Callable[[str, str], object], name: str = "") -> Any:
    """A copy of `value` with `change(name, text)` in place of each text. A flag in a list names the item after it."""
    if isinstance(value, Mapping):
        outer = next((f"{word}_" for word in ("headers", "env_vars") if name.endswith(word)), "")
        return {key: map_texts(item, change, f"{outer}{key}") for key, item in value.items()}
    if isinstance(value, list | tuple):
        flags = [item if isinstance(item, str) and SECRET_FLAG.fullmatch(item) else name for item in (None, *value)]
        return [map_texts(item, change, flag) for item, flag in zip(value, flags, strict=False)]
    return change(name, value) if isinstance(value, str) else value


def named_texts(value: Any) -> list[tuple[str, str]]:
    """Each text in `value`, after its name."""
    found: list[tuple[str, str]] = []
    map_texts(value, lambda name, text: found.append((name, text)))
    return found


def secrets_among(settings: Any) -> list[str]:
    """The secrets that arguments or a config spell out."""
    texts = [(name, text) for name, text in named_texts(settings) if not text.startswith(REFERENCE)]
    return [secret for name, text in texts for secret in [text] * is_secret(name, text) + embedded_secrets(text)]


def without_secrets(settings: Any) -> Any:
    """For a page that is sent to others, so it also hides what only might be a secret."""

    def hide(name: str, text: str) -> str:
        if name.startswith(("headers_", "env_vars_")) and text and not text.startswith(REFERENCE):
            return HIDDEN
        text = URL_QUERY.sub(rf"\1{HIDDEN}", text)
        text = URL_PASSWORD.sub(f"{HIDDEN}@", text)
        for secret in secrets_among({name: text}):
            text = text.replace(secret, HIDDEN)
        return text

    return map_texts(settings, hide)


def remember(value: str, variable: str | None = None) -> None:
    """Mask this value from now on, although no variable that is named like a secret holds it."""
    _remembered[value] = f"<{REFERENCE}{variable}>" if variable else HIDDEN


def known_secrets() -> dict[str, str]:
    """Each secret of this process, and what is written in its place."""
    found = _in_variables(tuple(os.environ.items())) | _remembered
    return {value: mask for value, mask in found.items() if len(value) >= SHORTEST_SECRET}


@lru_cache(maxsize=1)
def _in_variables(variables: tuple[tuple[str, str], ...]) -> dict[str, str]:
    inside = {part: HIDDEN for _, value in variables for part in embedded_secrets(value)}
    return inside | {value: f"<{REFERENCE}{name}>" for name, value in variables if is_secret_variable(name, value)}


class Redactor:
    """Masks secrets by value, also as JSON, a URL or a repr spells them, and the password of any URL."""

    def __init__(self, secrets: Mapping[str, str] | None = None) -> None:
        masks = {
            spelling: mask
            for value, mask in (known_secrets() if secrets is None else secrets).items()
            for spelling in _spellings(value)
            if len(spelling) >= SHORTEST_SECRET
        }
        self._masks = sorted(masks.items(), key=lambda item: -len(item[0]))  # One secret may hold another.

    def __call__(self, text: str) -> str:
        for secret, mask in self._masks:
            text = text.replace(secret, mask)
        return URL_PASSWORD.sub(f"{HIDDEN}@", text) if "://" in text else text

    def tree(self, value: Any) -> Any:
        return map_texts(value, lambda name, text: self(text))


def redact(text: str) -> str:
    return Redactor()(text)


def _spellings(value: str) -> set[str]:
    """A key of several lines is also masked line by line, as logs are read."""
    escaped = json.dumps(value)[1:-1], repr(value)[1:-1], quote(value, safe="", errors="replace"), unquote(value)
    return {value, *escaped, *map(str.strip, value.splitlines())}
