"""Which Verifiers releases to try. Few environments state an upper bound, and no release runs them all."""

import re
from collections.abc import Iterable
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement

V1 = ("0.4.0",)
# Newest first: the last release before each change that breaks environments.
CLASSIC = ("0.3.1", "0.1.14", "0.1.11", "0.1.9.post3", "0.1.8.post2", "0.1.7.post0", "0.1.5.post0", "0.1.3.post0")

# A missing key or download, which would be missing under any release.
NOT_A_MISMATCH = re.compile(
    r"api[ _-]?key|\b[A-Z][A-Z0-9_]*_(KEY|TOKEN)\b|credential|AuthenticationError|Connect(ion)?Error|URLError|HTTPError"
    r"|DatasetNotFound|EntryNotFound|RepositoryNotFound|GatedRepo|OfflineMode|LookupError|Couldn't (reach|find)"
)


def plausible_releases(sources: Iterable[Path]) -> tuple[str, ...]:
    """Told from the text, since importing the environment already needs the right release."""
    text = "\n".join(path.read_text(errors="replace") for path in sources)
    if "load_environment" not in text:
        return V1
    return V1 + CLASSIC if "verifiers.v1" in text and "__all__" in text else CLASSIC


def candidates(requires: list[str], known: tuple[str, ...], preferred: str | None = None) -> list[str]:
    """Requirements to try in turn, each within the environment's own pins. `preferred` worked before."""
    allowed = [preferred, *known] if preferred and (preferred in V1) == (known[0] in V1) else list(known)
    for requirement in _on_verifiers(requires):
        if requirement.url:
            return [str(requirement)]
        allowed = [version for version in allowed if requirement.specifier.contains(version, prereleases=True)]
    # If the pins allow none that we know, they choose.
    return [f"verifiers=={version}" for version in dict.fromkeys(allowed)] or ["verifiers"]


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
