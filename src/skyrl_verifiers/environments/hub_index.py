"""Read an environment's page on the Hub's package index, and choose a version as uv would."""

from contextlib import suppress
from dataclasses import dataclass
from html.parser import HTMLParser
from pathlib import PurePosixPath
from urllib.parse import unquote, urljoin, urlsplit

from packaging.tags import sys_tags
from packaging.utils import parse_wheel_filename
from packaging.version import Version

from skyrl_verifiers.environments.pythons import PYTHONS, allows


@dataclass(frozen=True)
class Wheel:
    url: str
    version: Version
    yanked: bool


def wheels_on(url: str, page: str) -> list[Wheel]:
    """Those that can be installed here, for a Python that workers run on."""
    wheels, supported = [], set(sys_tags())
    for link in _Links(page).links:
        with suppress(ValueError):  # It is not a wheel.
            address = urljoin(url, link.get("href") or "")
            _, version, _, tags = parse_wheel_filename(_file_name(address))
            if tags & supported and any(allows(link.get("data-requires-python") or "", one) for one in PYTHONS):
                wheels.append(Wheel(address, version, "data-yanked" in link))
    return wheels


def highest(wheels: list[Wheel]) -> str:
    """A pre-release counts only if there is no release. Empty if there is neither."""
    offered = [wheel.version for wheel in wheels if not wheel.yanked]
    return str(max(offered, key=lambda version: (not version.is_prerelease, version), default=""))


def version_of(wheel_url: str) -> str:
    return "".join(_file_name(wheel_url).split("-")[1:2])


def same_version(one: str, other: str) -> bool:
    try:
        return Version(one) == Version(other)
    except ValueError:  # The Hub also takes a hash in place of a version.
        return False


def _file_name(url: str) -> str:
    return PurePosixPath(unquote(urlsplit(url).path)).name


class _Links(HTMLParser):
    def __init__(self, page: str) -> None:
        super().__init__()
        self.links: list[dict[str, str | None]] = []
        self.feed(page)

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "a":
            self.links.append(dict(attrs))
