"""Which Verifiers releases to try. Few environments state an upper bound, and no release runs them all."""

from collections.abc import Iterable
from datetime import date
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet

V1 = ("0.4.0",)
# Their v1 has no in-process tools, and its traces do not tell which model calls a branch kept.
EARLY_V1 = ("0.2.0", "0.2.1", "0.3.0", "0.3.1")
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


def plausible_releases(sources: Iterable[Path]) -> tuple[str, ...]:
    """Told from the text, since importing the environment already needs the right release."""
    text = "\n".join(path.read_text(errors="replace") for path in sources)
    if "load_environment" not in text:
        return V1
    return V1 + CLASSIC if "verifiers.v1" in text and "__all__" in text else CLASSIC


def candidates(
    requires: list[str], known: tuple[str, ...], preferred: str | None = None, published: date | None = None
) -> list[str]:
    """Requirements to try in turn, each within the environment's own pins.

    First `preferred`, which worked before. Then the newest of each API, the release of the day on which the
    environment was published, and the others.
    """
    order = [preferred] if preferred and (preferred in V1) == (known[0] in V1) else []
    order += [version for version in known if version in (*V1, CLASSIC[0])]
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


def wants_early_v1(requires: list[str]) -> bool:
    allowed = pins(requires)
    return not any(map(allowed.contains, V1)) and any(map(allowed.contains, EARLY_V1))


def override_for(requires: list[str], version: str) -> str | None:
    """A requirement to put in place of the environment's own, if that rules `version` out."""
    own = list(_on_verifiers(requires))
    if not any(item.url for item in own) and pins(requires).contains(version, prereleases=True):
        return None
    extras = sorted({extra for item in own for extra in item.extras})
    return f"verifiers[{','.join(extras)}]=={version}" if extras else f"verifiers=={version}"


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
