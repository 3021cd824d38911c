"""Fetch an environment from the Environments Hub.

The file that the Hub names is downloaded and installed as a file. Resolving its name against an index could install
a package of the same name from PyPI instead.
"""

import json
import os
import shutil
import tarfile
import urllib.error
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import date
from html.parser import HTMLParser
from http.client import HTTPException
from pathlib import Path
from typing import IO, Any
from urllib.parse import parse_qs, quote, unquote, urljoin, urlsplit

from skyrl_verifiers.errors import UserError
from skyrl_verifiers.files import absolute, read_text, sha256

DEFAULT_URL = "https://api.primeintellect.ai"
TIMEOUT_SECONDS = 60
KEY_ADVICE = "set PRIME_API_KEY, or run `prime login`"


@dataclass(frozen=True)
class Download:
    path: Path
    """A wheel, or the folder of an unpacked source archive."""
    url: str
    sha256: str
    url_dependencies: list[str]


class Hub:
    """Takes its address and key from where the Prime CLI does."""

    def __init__(self) -> None:
        saved = _prime_config()
        url = os.environ.get("PRIME_API_BASE_URL") or os.environ.get("PRIME_BASE_URL") or saved.get("base_url")
        self._url = (url or DEFAULT_URL).rstrip("/").removesuffix("/api/v1")
        self._key = (os.environ.get("PRIME_API_KEY") or saved.get("api_key") or "").strip()

    def download(self, env_id: str, folder: Path) -> Download:
        """`env_id` is `owner/name`, perhaps with `@version`."""
        name, _, version = env_id.partition("@")
        address = f"{self._url}/api/v1/environmentshub/{name}/@{quote(version or 'latest')}"
        with self._open(address, env_id) as response:
            try:
                body = json.load(response)
                details = {**body.get("data", body)}
            except (ValueError, AttributeError, TypeError) as error:
                raise UserError(f"{self._url} does not answer as the Hub does. Check PRIME_API_BASE_URL.") from error
        url = (
            self._wheel_url(details, version, env_id)
            or details.get("tracked_package_url")
            or details.get("package_url")
        )
        if not url:
            raise UserError(f"The Hub offers no file for {env_id}. If it is private, {KEY_ADVICE}.")
        parts = urlsplit(url := urljoin(address, url))
        is_wheel = parts.path.endswith(".whl")
        file = folder / (Path(unquote(parts.path)).name if is_wheel else "source.tar.gz")
        with self._open(url, env_id) as response, file.open("wb") as target:
            shutil.copyfileobj(response, target)
        digest = sha256(file)
        if parse_qs(parts.fragment).get("sha256", [digest]) != [digest]:
            raise UserError(
                f"The download of {env_id} does not have the sha256 that the Hub states. Try again, or tell its author."
            )
        path = file if is_wheel else _unpack(file, env_id)
        # A query may be a signature, which is a key of sorts.
        recorded = parts._replace(query="", fragment="").geturl()
        return Download(path, recorded, digest, list(details.get("url_dependencies") or []))

    def published(self, env_id: str, version: str) -> date | None:
        """When a version was published. It only orders guesses, so it may be unknown."""
        address = f"{self._url}/api/v1/environmentshub/{env_id.partition('@')[0]}/versions"
        with suppress(UserError, ValueError, LookupError, TypeError, AttributeError):
            with self._open(address, env_id) as response:
                body = json.load(response)
            data = body.get("data", body)
            entries = data if isinstance(data, list) else data["versions"]
            dates = {entry["version"]: entry["created_at"] for entry in entries}
            return date.fromisoformat(dates[version][:10])
        return None

    def _wheel_url(self, details: dict[str, Any], version: str, env_id: str) -> str | None:
        """The wheel, with its hash if the environment's index states one."""
        named, index = details.get("wheel_url"), details.get("install_index_url") or details.get("simple_index_url")
        if not index or (named and "#sha256=" in named):
            return named
        project = f"{index.rstrip('/')}/{env_id.partition('@')[0].partition('/')[2].replace('_', '-')}/"
        try:
            with self._open(project, env_id) as response:
                links = _Links(project, response.read().decode(errors="replace")).wheels
        except UserError:
            if named:
                return named
            raise
        if named:
            return next((link for link in links if urlsplit(link).path == urlsplit(named).path), named)
        wanted = version or details.get("semantic_version") or details.get("version")
        matching = [link for link in links if not wanted or f"-{wanted}-" in unquote(urlsplit(link).path)]
        return matching[0] if len(matching) == 1 else None

    @contextmanager
    def _open(self, url: str, env_id: str) -> Iterator[IO[bytes]]:
        if urlsplit(url).scheme not in ("http", "https"):
            raise UserError(
                f"The Hub's address must start with https://, and {url} does not. Check PRIME_API_BASE_URL."
            )
        opener = urllib.request.build_opener(_KeyForOrigin(self._url, self._key))
        opener.addheaders = [("User-Agent", "skyrl-verifiers")]
        try:
            with opener.open(url, timeout=TIMEOUT_SECONDS) as response:
                yield response
        except urllib.error.HTTPError as error:
            error.close()
            raise UserError(self._explain(error.code, env_id)) from None
        except (OSError, HTTPException, ValueError) as error:
            reason = getattr(error, "reason", type(error).__name__)
            host = urlsplit(url).netloc
            raise UserError(
                f"Cannot reach {host} for {env_id} ({reason}). Check the network, and PRIME_API_BASE_URL."
            ) from None

    def _explain(self, status: int, env_id: str) -> str:
        if status in (401, 403):
            return (
                f"The Hub {'refused the key' if self._key else 'wants a key'} for {env_id}. To fix that, {KEY_ADVICE}."
            )
        if status in (404, 422):
            private = "that your key may see it" if self._key else f"if it is private, {KEY_ADVICE}"
            return f"The Hub has no environment {env_id}. Check the owner, name and version, and {private}."
        return f"The Hub answered with status {status} for {env_id}. Check your account, or try again later."


class _KeyForOrigin(urllib.request.BaseHandler):
    """Adds the key to each request for the Hub's own origin, and so not to a redirect that leaves it."""

    def __init__(self, url: str, key: str) -> None:
        self._origin, self._key = urlsplit(url)[:2], key

    def http_request(self, request: urllib.request.Request) -> urllib.request.Request:
        if self._key and urlsplit(request.full_url)[:2] == self._origin:
            request.add_unredirected_header("Authorization", f"Bearer {self._key}")
        return request

    https_request = http_request


class _Links(HTMLParser):
    def __init__(self, base: str, page: str) -> None:
        super().__init__()
        self._base, self.wheels = base, list[str]()
        self.feed(page)

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        link = urljoin(self._base, dict(attrs).get("href") or "")
        if tag == "a" and urlsplit(link).path.endswith(".whl"):
            self.wheels.append(link)


def _unpack(archive: Path, env_id: str) -> Path:
    folder = archive.with_name("source")
    try:
        with tarfile.open(archive) as tar:
            for member in tar:
                # Links are refused outright: chains of them can get past the filter in some Python releases.
                if not (member.isfile() or member.isdir()):
                    raise tarfile.TarError(f"{member.name} is a link or a device")
                tar.extract(member, folder, filter="data")
    except (tarfile.TarError, OSError, EOFError) as error:
        raise UserError(f"The source archive of {env_id} is damaged or unsafe ({error}). Tell its author.") from error
    return next(
        (file.parent for file in sorted(folder.glob("*/pyproject.toml")) if not (folder / "pyproject.toml").exists()),
        folder,
    )


def _prime_config() -> dict[str, Any]:
    path = absolute("~/.prime/config.json")
    try:
        return {**json.loads(read_text(path))} if path.is_file() else {}
    except (json.JSONDecodeError, TypeError) as error:
        raise UserError(f"{path} is not a JSON object. Fix it, or run `prime login`.") from error
