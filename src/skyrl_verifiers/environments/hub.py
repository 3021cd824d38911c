"""Fetch an environment from the Environments Hub.

The file that the Hub names is downloaded and installed as a file. Resolving its name against an index could install
a package of the same name from PyPI instead.
"""

import asyncio
import io
import json
import os
import tarfile
import time
from collections.abc import Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import IO, Any
from urllib.parse import parse_qs, quote, unquote, urljoin, urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp
from yarl import URL

from skyrl_verifiers.environments.hub_index import Wheel, highest, same_version, version_of, wheels_on
from skyrl_verifiers.errors import UserError
from skyrl_verifiers.files import absolute, read_text, sha256
from skyrl_verifiers.names import normal_name
from skyrl_verifiers.secrets import remember

DEFAULT_URL = "https://api.primeintellect.ai"
TIMEOUT = aiohttp.ClientTimeout(sock_connect=60, sock_read=60)
# A file is hashed as the Hub stores it.
HEADERS = {"User-Agent": "skyrl-verifiers", "Accept-Encoding": "identity"}
KEY_ADVICE = "set PRIME_API_KEY, or run `prime login`"
PAUSES, LONGEST_PAUSE = (1.0, 2.0, 4.0, 8.0), 60.0
NOT_THERE = (401, 403, 404)


class HubError(UserError):
    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class Fetched:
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
        if self._key:
            remember(self._key)

    def download(self, env_id: str, folder: Path) -> Fetched:
        """`env_id` is `owner/name`, perhaps with `@version`."""
        version = env_id.partition("@")[2]
        details = self._details(env_id, version or "latest")
        named, wheels = details.get("wheel_url") or "", list[Wheel]()
        with suppress(UserError) if version and named else _unless_absent():
            wheels = self._listed(details, env_id)
        # What the Hub calls the latest may be a lower version that was pushed last. The CLI lets the index decide.
        if not version and (best := highest(wheels)) and not same_version(best, version_of(named)):
            version, named = best, ""
            with _unless_absent():  # That version has its own dependencies.
                details = self._details(env_id, version)
                named = details.get("wheel_url") or ""
        if url := _wheel_url(named, version, wheels):
            return self._fetch(url, details, env_id, folder)
        tracked, plain = details.get("tracked_package_url"), details.get("package_url")
        if not (tracked or plain):
            raise UserError(f"The Hub offers no file for {env_id}. If it is private, {KEY_ADVICE}.")
        if tracked and plain:
            with suppress(UserError):
                return self._fetch(tracked, details, env_id, folder)
        return self._fetch(str(plain or tracked), details, env_id, folder)

    def require(self, env_id: str) -> None:
        self._details(env_id, env_id.partition("@")[2] or "latest")

    def _route(self, env_id: str, last: str) -> str:
        return f"{self._url}/api/v1/environmentshub/{env_id.partition('@')[0].lower()}/{last}"

    def _data(self, url: str, env_id: str) -> Any:
        self._get(url, env_id, answer := io.BytesIO())
        body = json.loads(answer.getvalue())
        return body.get("data", body)

    def _details(self, env_id: str, version: str) -> dict[str, Any]:
        address = self._route(env_id, f"@{quote(version)}")
        try:
            details = {**self._data(address, env_id)}
            urls = {name: url for name, url in details.items() if name.endswith("_url") and url}
            return details | {name: urljoin(address, url) for name, url in urls.items()}
        except UserError:
            raise
        except (ValueError, AttributeError, TypeError) as error:
            raise UserError(f"{self._url} does not answer as the Hub does. Check PRIME_API_BASE_URL.") from error

    def _listed(self, details: dict[str, Any], env_id: str) -> list[Wheel]:
        """The wheels on the environment's index, which also states their hashes."""
        if index := details.get("install_index_url") or details.get("simple_index_url"):
            name = normal_name(env_id.partition("@")[0].partition("/")[2])
            url = self._get(f"{index.rstrip('/')}/{name}/", env_id, page := io.BytesIO())
            return wheels_on(url, page.getvalue().decode(errors="replace"))
        return []

    def _fetch(self, url: str, details: dict[str, Any], env_id: str, folder: Path) -> Fetched:
        parts = urlsplit(url)
        is_wheel = parts.path.endswith(".whl")
        file = folder / (Path(unquote(parts.path)).name if is_wheel else "source.tar.gz")
        with_key = url == details.get("tracked_package_url") and is_of_hub(url, self._url)
        with file.open("wb") as target:
            self._get(url, env_id, target, with_key)
        digest = sha256(file)
        if parse_qs(parts.fragment).get("sha256", [digest]) != [digest]:
            raise UserError(
                f"The download of {env_id} does not have the sha256 that the Hub states. Try again, or tell its author."
            )
        path = file if is_wheel else _unpack(file, env_id)
        # A query may be a signature, which is a key of sorts.
        recorded = parts._replace(query="", fragment="").geturl()
        return Fetched(path, recorded, digest, list(details.get("url_dependencies") or []))

    def published(self, env_id: str, version: str) -> date | None:
        """When a version was published. It only orders guesses, so it may be unknown."""
        with suppress(UserError, ValueError, LookupError, TypeError, AttributeError):
            data = self._data(self._route(env_id, "versions"), env_id)
            entries = data if isinstance(data, list) else data["versions"]
            dates = {entry["version"]: entry["created_at"] for entry in entries}
            return date.fromisoformat(dates[version][:10])
        return None

    def _get(self, url: str, env_id: str, target: IO[bytes], with_key: bool = False) -> str:
        """Write what is at `url` to `target`, and return where it came from. A busy or broken server is asked again."""
        if urlsplit(url).scheme not in ("http", "https"):
            raise UserError(
                f"The Hub's address must start with https://, and {url} does not. Check PRIME_API_BASE_URL."
            )
        for pause in (*PAUSES, None):
            try:
                response = _wait_for(self._request(url, target, with_key))
            except (aiohttp.ClientError, OSError, ValueError) as error:
                # The error's own text may quote the address, and its query may be a signature.
                host, reason = urlsplit(url).netloc, getattr(error, "os_error", type(error).__name__)
                raise UserError(
                    f"Cannot reach {host} for {env_id} ({reason}). Check the network, and PRIME_API_BASE_URL."
                ) from None
            if pause is None or (response.status != 429 and response.status < 500):
                break
            wanted = response.headers.get("Retry-After", "")
            time.sleep(min(float(wanted), LONGEST_PAUSE) if wanted.isdecimal() else pause)
        if response.status >= 300:
            raise HubError(self._explain(response.status, env_id), response.status)
        return str(response.url)

    async def _request(self, url: str, target: IO[bytes], with_key: bool) -> aiohttp.ClientResponse:
        """The key goes to the API's own origin, and with `with_key` to that of `url`, whatever the redirects."""
        trusted = {_origin(URL(one)) for one in ([self._url, url] if with_key else [self._url])}

        async def authorise(request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType) -> aiohttp.ClientResponse:
            request.update_proxy(_proxy(request.url), None, None)
            if self._key and _origin(request.url) in trusted:
                request.headers["Authorization"] = f"Bearer {self._key}"
            return await send(request)

        async with (
            # Quoting an address anew would spoil its signature.
            aiohttp.ClientSession(headers=HEADERS, timeout=TIMEOUT, requote_redirect_url=False) as http,
            http.get(URL(url, encoded=True), middlewares=[authorise], auto_decompress=False) as response,
        ):
            while response.ok and (chunk := await response.content.readany()):
                target.write(chunk)
            return response

    def _explain(self, status: int, env_id: str) -> str:
        if status in (401, 403):
            return (
                f"The Hub {'refused the key' if self._key else 'wants a key'} for {env_id}. To fix that, {KEY_ADVICE}."
            )
        if status in (404, 422):
            private = "that your key may see it" if self._key else f"if it is private, {KEY_ADVICE}"
            return f"The Hub has no environment {env_id}. Check the owner, name and version, and {private}."
        return f"The Hub answered with status {status} for {env_id}. Check your account, or try again later."


def _proxy(url: URL) -> URL | None:
    """aiohttp's own `trust_env` would connect directly past an https:// proxy, and would send the keys of ~/.netrc."""
    address = None if proxy_bypass(url.host or "") else getproxies().get(url.scheme)
    return URL(address if "://" in address else f"http://{address}") if address else None


def _origin(url: URL) -> tuple[str, str | None, int | None]:
    return url.scheme, url.host, url.port


def is_of_hub(url: str, api_url: str) -> bool:
    """Whether `url` is on the API's host, or for `api.DOMAIN` within that domain, and is no less encrypted."""
    there, api = urlsplit(url), urlsplit(api_url)
    host, own = there.hostname or "", api.hostname or ""
    domain = own.removeprefix("api") if own.startswith("api.") and own.count(".") > 1 else f".{own}"
    return there.scheme in (api.scheme, "https") and f".{host}".endswith(domain)


def _wait_for[Result](coroutine: Coroutine[Any, Any, Result]) -> Result:
    """On a thread of its own, since the caller may be inside an event loop. Ctrl-C cancels it."""
    with closing(asyncio.new_event_loop()) as loop, ThreadPoolExecutor(1) as thread:
        task = loop.create_task(coroutine)
        try:
            return thread.submit(loop.run_until_complete, task).result()
        finally:
            loop.call_soon_threadsafe(task.cancel)


@contextmanager
def _unless_absent() -> Iterator[None]:
    """A server that is down is still an error, as going on could install another version."""
    try:
        yield
    except HubError as error:
        if error.status not in NOT_THERE:
            raise


def _wheel_url(named: str, version: str, wheels: list[Wheel]) -> str | None:
    """The wheel that the Hub names or else the index's for that version, with its hash if the index states one."""
    if named:
        listed = (wheel.url for wheel in wheels if urlsplit(wheel.url).path == urlsplit(named).path)
        return named if "#sha256=" in named else next(listed, named)
    wanted = version or highest(wheels)
    return next((wheel.url for wheel in reversed(wheels) if same_version(str(wheel.version), wanted)), None)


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
    """With the context that PRIME_CONTEXT names on top, as `prime --context` selects it."""
    saved, context = _json_object(absolute("~/.prime/config.json")), os.environ.get("PRIME_CONTEXT")
    if not context:
        return saved
    path = absolute("~/.prime/environments") / f"{context}.json"
    if context.lower() == "production":
        return saved | {"base_url": DEFAULT_URL}
    if not path.is_file():
        raise UserError(f"PRIME_CONTEXT is '{context}', but there is no {path}. Correct it, or unset it.")
    return saved | {"base_url": DEFAULT_URL} | _json_object(path)


def _json_object(path: Path) -> dict[str, Any]:
    try:
        return {**json.loads(read_text(path))} if path.is_file() else {}
    except (json.JSONDecodeError, TypeError) as error:
        raise UserError(f"{path} is not a JSON object. Fix it, or run `prime login`.") from error
