"""Find the downloads that a shell command spells out, and tell whether the policy had a hand in one."""

import io
import posixpath
import re
import tarfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

from skyrl_verifiers.worker.sandbox.requirements import not_of_an_index, pip_words, requirements_among

MOST_DOWNLOADS, MOST_MEMBERS, LARGEST_SCRIPT, LOOK_BACK = 100, 2000, 1 << 18, 300
DOWNLOAD = re.compile(
    r"\b(?P<head>(?P<system>(apt|apt-get|dnf|yum|apk)( -\S+)* (update|install|add))"
    r"|(?P<by_name>(conda|npm|cargo) install)|(?P<pip>pip3? +install)|git (clone|fetch|pull)|curl|wget)\b"
    r"(?P<rest>((?<= )'[^'\n]*'|(?<= )\"[^\"\n]*\"|[^\n;&|<>'\"`)])*)"
)
# What stands before a program that is run, and not before one that is only spoken of.
RUNS = re.compile(
    r"(^|[\n;&|({]|\b(then|do|else)\s|\s-\w*c\s+['\"]?)\s*"
    r"((sudo|env|exec|source|\.|(ba)?sh( -\w+)?|timeout \w+|\w+=\S*|\S*python[\d.]* -m)\s+)*[\w./-]*\Z"
)
# One that is no shell script.
HERE_DOCUMENT = re.compile(r"(?ms)\b(cat|tee|python3?)\b(?![^\n]{,200}\.sh\b)[^\n]{,200}<<-? *['\"]?(\w+).*?(^\2$|\Z)")
ADDRESS = re.compile(r"(\b(https?|ftp|git|ssh)://|git@)(?!localhost|127\.|0\.0\.0\.0|\[::1|\$)[^\s'\"]+")
CONDITION = re.compile(
    r"\bif\b[^\n]*\s+then\b(?!.*\bfi\b)|[^\n;]*\|\|(?! *(true|:|exit)\b)([^\n;]*| *\{[^}]*)\Z"
    r"|(\]|\btest [^\n;]*) *&&[^\n;]*\Z",
    re.DOTALL,
)
LACKS_A_PROGRAM = re.compile(r"if ! (?:command -v|which) ([\w+.-]+)|(?:command -v|which) ([\w+.-]+)[^\n;|]*\|\|")


@dataclass(frozen=True)
class Download:
    text: str
    head: str
    """Such as `apt-get install`."""
    targets: list[str]
    """The packages, files or addresses that it names."""
    packages: list[str]
    """Those of them that pip would take from an index."""
    of_the_system: bool
    conditional: bool
    unless_there: str | None
    """The program whose absence is the condition, if that is what it is."""

    @property
    def needs_the_network(self) -> bool:
        return self.of_the_system or self.targets != self.packages


class PolicyText:
    """All that may be the policy's words. An environment may quote, escape or tidy them, so only letters count."""

    def __init__(self, texts: Iterable[str]) -> None:
        text = re.sub(r"\\+u([0-9a-fA-F]{4})", lambda code: chr(int(code[1], 16)), "\n".join(texts))
        self._letters = _letters(text) + " " + _letters(re.sub(r"\\+[nrt]", "", text))

    def has(self, words: str) -> bool:
        return bool(letters := _letters(words)) and letters in self._letters

    def has_part_of(self, download: Download) -> bool:
        names = (name_of(one) if one in download.packages else one for one in download.targets)
        return any(map(self.has, (download.head, *names)))


def name_of(requirement: str) -> str:
    return re.split(r"[^\w.-]", requirement)[0]


def downloads_in(command: str) -> Iterator[Download]:
    text = HERE_DOCUMENT.sub("", command.replace("\\\n", " "))
    for found in islice(DOWNLOAD.finditer(text), MOST_DOWNLOADS):
        before = text[max(0, found.start() - LOOK_BACK) : found.start()]
        if not RUNS.search(before):
            continue
        line = re.sub(r" \d$", "", found[0]) if text.startswith(">", found.end()) else found[0]
        packages = requirements_among(words := pip_words(line))
        if found["pip"]:
            targets = packages + [word for word in not_of_an_index(words) if not word.startswith("-")]
        elif found["system"] or found["by_name"]:
            targets = re.findall(r"(?<= )[a-zA-Z@]\S*", found["rest"])
        else:
            targets = [address[0] for address in ADDRESS.finditer(found["rest"])]
        if targets or found["system"]:
            condition = CONDITION.search(before)
            lack = LACKS_A_PROGRAM.search(condition[0]) if condition else None
            program = (lack[1] or lack[2]) if lack else None
            yield Download(
                line.strip(), found["head"], targets, packages, bool(found["system"]), bool(condition), program
            )


def scripts_in(path: str, data: bytes) -> dict[str, str]:
    """The shell scripts in a file or an archive, by their names."""
    files = {path: data} if path.endswith(".sh") or re.match(rb"#!.{,30}sh\b", data) else {}
    if path.endswith((".tar", ".tgz", ".tar.gz")):
        with suppress(tarfile.TarError, EOFError, OSError), tarfile.open(fileobj=io.BytesIO(data)) as archive:
            for member in islice(archive, MOST_MEMBERS):
                if member.isfile() and member.name.endswith(".sh") and (file := archive.extractfile(member)):
                    files[member.name] = file.read(LARGEST_SCRIPT)
    return {posixpath.basename(name): text[:LARGEST_SCRIPT].decode(errors="replace") for name, text in files.items()}


def runs_script(command: str, name: str) -> bool:
    mentions = islice(re.finditer(rf"(?<![\w.-]){re.escape(name)}\b", command), MOST_DOWNLOADS)
    return any(RUNS.search(command[max(0, found.start() - LOOK_BACK) : found.start()]) for found in mentions)


def _letters(text: str) -> str:
    return re.sub(r"[^a-z0-9]+", "", text.lower())
