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


def is_classic(sources: Iterable[Path]) -> bool:
    """Told from the text, since importing the environment already needs the right release."""
    texts = [path.read_text(errors="replace") for path in sources]
    if any(re.search(r"^def load_environment\b|^load_environment\s*=", text, re.MULTILINE) for text in texts):
        return True
    return any("load_environment" in text for text in texts) and not any("verifiers.v1" in text for text in texts)


def candidates(requires: list[str], classic: bool) -> list[str]:
    """Requirements to try in turn, each within the environment's own pins."""
    known: tuple[str, ...] = CLASSIC if classic else V1
    for requirement in _on_verifiers(requires):
        if requirement.url:
            return [str(requirement)]
        known = tuple(version for version in known if requirement.specifier.contains(version, prereleases=True))
    return [f"verifiers=={version}" for version in known] or ["verifiers<0.4" if classic else "verifiers"]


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
