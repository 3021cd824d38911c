"""Which Verifiers releases to try. Few environments state an upper bound, and no release runs them all."""

import re
from collections.abc import Iterable
from datetime import date
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version

V1 = ("0.4.0", "0.3.1", "0.3.0", "0.2.1", "0.2.0")
# Newest first: the last release before each change that breaks environments, and the day on which its series began.
CLASSIC_SINCE = {
    "0.3.1": date(2026, 7, 10),
    "0.1.14": date(2026, 5, 7),
    "0.1.11": date(2026, 2, 11),
    "0.1.9.post3": date(2026, 1, 8),
    "0.1.8.post2": date(2025, 11, 19),
    "0.1.7.post0": date(2025, 11, 7),
    "0.1.5.post0": date(2025, 9, 22),
    "0.1.3.post0": date.min,
}
CLASSIC = tuple(CLASSIC_SINCE)

# In the failure of a v1 environment: signs of code for another release.
OF_ANOTHER_V1 = re.compile(
    r"(?s)^(?!.*'NoneType').*\b("  # A `None` is more likely to come from the scripted reply.
    r"(Attribute|Import|Type|Validation)Error|has no prompt and no user"
    r"|No module named '(verifiers|mcp|datasets)\b)"  # Earlier releases brought `datasets`, and another MCP.
)
# In the problem of a trial: signs of a change, and the release that brought it. All later releases have it too.
CHANGES = {
    "Serialized task payloads must": "0.1.14",
    "tests whether a message is a dict": "0.1.11",
    "info['oai_tools'] is no longer supported": "0.1.11",
}
# Where messages are dicts, such code would raise nothing and see no reply.
READS_MESSAGE_OBJECTS = re.compile(r"""(get|has)attr\([^,]+, *["'](role|content|tool_calls)["']""")


def plausible_releases(sources: Iterable[Path]) -> tuple[str, ...]:
    """Told from the text, since importing the environment already needs the right release."""
    text = _text(sources)
    if "load_environment" not in text:
        return V1
    return (V1[0], *CLASSIC, *V1[2:]) if "verifiers.v1" in text and "__all__" in text else CLASSIC


def release_for_judge(sources: Iterable[Path], requires: list[str], published: date | None) -> str | None:
    """The release to try first, if the environment was written when `JudgeRubric` still showed its judge the question.

    That rubric skips a message that is not a dict, so from 0.1.11 on it shows an empty question and raises nothing.
    """
    text = _text(sources)
    if "JudgeRubric" not in text or READS_MESSAGE_OBJECTS.search(text):
        return None
    if published:
        release = next(version for version, since in CLASSIC_SINCE.items() if since <= published)
        return release if Version(release) < Version("0.1.11") else None
    # Without a lower bound nothing tells its age. One that is too high for this release rules it out later.
    return "0.1.9.post3" if any(pin.operator.startswith(">") for pin in pins(requires)) else None


def would_repeat(problem: str, requirement: str) -> bool:
    """Whether one of the candidates has the change that caused another's problem."""
    version = requirement.removeprefix("verifiers==")
    return any(sign in problem and Version(version) >= Version(since) for sign, since in CHANGES.items())


def candidates(
    requires: list[str], known: tuple[str, ...], preferred: str | None = None, published: date | None = None
) -> list[str]:
    """Requirements to try in turn, each within the environment's own pins.

    First `preferred`, such as one that worked before. Then the newest of each API, the release of the day on which the
    environment was published, and the others. A v1 environment always gets the newest release that runs it.
    """
    order = [preferred] if preferred and (preferred == V1[0]) == (known[0] == V1[0]) else []
    order += [version for version in known if version in (V1[0], CLASSIC[0])]
    if published:
        order += [version for version in known if CLASSIC_SINCE.get(version, date.max) <= published][:1]
    if url := next((item for item in _on_verifiers(requires) if item.url), None):
        return [str(url)]
    allowed = pins(requires).filter(dict.fromkeys([*order, *known]), prereleases=True)
    # If the pins allow none that we know, they choose.
    return [f"verifiers=={version}" for version in allowed] or ["verifiers"]


def pins(requires: list[str]) -> SpecifierSet:
    """What the environment itself says of Verifiers' version."""
    return SpecifierSet(",".join(str(requirement.specifier) for requirement in _on_verifiers(requires)))


def companions(requirement: str) -> list[str]:
    """What a release needs and does not say. The tool servers of 0.2.0 import a module that MCP 2 no longer has."""
    return ["mcp<2"] if requirement == "verifiers==0.2.0" else []


def scores_groups(api: str, release: str) -> bool:
    """Whether a task's episodes are scored together, so that one worker must play them all."""
    return api == "classic" or release.startswith("0.2.")


def override_for(requires: list[str], version: str) -> str | None:
    """A requirement to put in place of the environment's own, if that rules `version` out."""
    own = list(_on_verifiers(requires))
    if not any(item.url for item in own) and pins(requires).contains(version, prereleases=True):
        return None
    extras = sorted({extra for item in own for extra in item.extras})
    return f"verifiers[{','.join(extras)}]=={version}" if extras else f"verifiers=={version}"


def _text(sources: Iterable[Path]) -> str:
    return "\n".join(path.read_text(errors="replace") for path in sources)


def _on_verifiers(requires: list[str]) -> Iterable[Requirement]:
    for text in requires:
        try:
            requirement = Requirement(text)
        except InvalidRequirement:
            continue
        if requirement.name.lower() == "verifiers" and (
            not requirement.marker or requirement.marker.evaluate({"extra": ""})
        ):
            yield requirement
