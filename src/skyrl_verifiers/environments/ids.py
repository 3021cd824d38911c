"""What an ENV_ID can be, and the one spelling of each under which the store and the Parquet rows know it."""

import os
from dataclasses import dataclass
from typing import Literal
from urllib.parse import urlsplit

from skyrl_verifiers.errors import UserError
from skyrl_verifiers.files import absolute
from skyrl_verifiers.names import HUB_ID, bundled_folders, is_project, is_table, normal_name

Kind = Literal["bundled", "folder", "wheel", "git", "hub"]

FORMS = "ENV_ID is owner/name on the Hub, a bundled or installed name, a package's folder, a wheel or a git+ URL."


@dataclass(frozen=True)
class EnvSource:
    kind: Kind
    id: str
    """A bundled name, an absolute path, a URL, or `owner/name` in lower case with any `@version`."""


def parse_source(text: str) -> EnvSource | None:
    """Where `text` says to install from. None for a bare name that only the store could know."""
    text = text.strip()
    if not text or not text.isprintable() or len(text) > 2000:
        raise UserError(f"{text[:80]!r} is not an environment id. {FORMS}")
    if text.startswith("git+"):
        return _git_source(text)
    if is_table(text):
        raise UserError(
            f"'{text}' is a table, which needs no install. Run `skyvf train TABLE --reward reward.py`, or in a config "
            "write {id: table, args: {path: TABLE, reward: reward.py}}."
        )
    if bundled := bundled_folders().get(normal_name(text)):
        if is_project(absolute(text)) and absolute(text) != bundled.resolve():
            raise UserError(
                f"'{text}' is both a bundled environment and a folder here. Write ./{text} for the folder, or run this "
                "from another folder for the bundled one."
            )
        return EnvSource("bundled", normal_name(text))
    if "://" in text:
        raise UserError(f"A repository's URL needs the prefix git+, as in git+https://host/owner/repo. {FORMS}")
    path = absolute(text)
    if text.endswith(".whl"):
        return EnvSource("wheel", str(path))
    if HUB_ID.fullmatch(text) and not os.path.isdir(path):  # noqa: PTH112 - Path.is_dir raises on a very long name
        name, at, version = text.removesuffix("@latest").partition("@")
        return EnvSource("hub", name.lower() + at + version)
    if is_project(path) or "/" in text or text.startswith((".", "~")):
        return EnvSource("folder", str(path))
    return None


def _git_source(url: str) -> EnvSource:
    try:
        parts = urlsplit(url)
    except ValueError as error:
        raise UserError(f"The git URL cannot be read ({error}). Write it as git+https://host/owner/repo.") from error
    if parts.password or (parts.username and parts.scheme != "git+ssh"):
        raise UserError(
            "The git URL holds a user name or token, which would be copied into datasets and run folders. Leave it "
            "out, and let a git credential helper or git+ssh:// log in."
        )
    return EnvSource("git", url)
