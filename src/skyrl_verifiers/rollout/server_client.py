"""A client for any OpenAI-compatible chat server. It sends the key that it is given, and only to that server."""

import asyncio
import ipaddress
import json
import os
import re
import time
import urllib.request
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.parse import urlsplit

import aiohttp

from skyrl_verifiers.errors import UserError, describe, did_you_mean
from skyrl_verifiers.reporter import Reporter
from skyrl_verifiers.secrets import redact, remember
from skyrl_verifiers.worker.traffic import excerpt

ANSWER_SECONDS = 15.0
# The first reply may have to wait for the model to load.
FIRST_REPLY_SECONDS = 300.0
BUSY, PAUSES, LONGEST_PAUSE = (429, 503, 529), (1.0, 2.0, 4.0, 8.0, 16.0), 60.0
MOST_NAMES = 8


class ServerError(Exception):
    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status
        """None if no answer came."""


@dataclass(frozen=True)
class SettingNames:
    """How the user gave a server, for the messages that say what to correct."""

    url: str
    key: str


FLAGS = SettingNames("--base-url", "--api-key-var")


@dataclass(frozen=True)
class Address:
    url: str
    key: str | None = field(repr=False)
    names: SettingNames = FLAGS


@dataclass(frozen=True)
class HttpAnswer:
    status: int
    body: bytes
    content_type: str = "application/json"
    retry_after: float | None = None
    """The seconds that the server asks us to wait."""


def address_of(base_url: str, key_variable: str | None, names: SettingNames = FLAGS) -> Address:
    """Neither argument is quoted in an error, as a key may have been put there."""
    try:
        parts = urlsplit(base_url.strip())
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise UserError(f"{names.url} is not a web address. Write it as http://localhost:8000/v1.")
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise UserError(
            f"{names.url} may not hold a password or a query, since it is saved with the result. Export the key, and "
            f"give the variable's name to {names.key}."
        )
    key = os.environ.get(key_variable, "").strip() if key_variable is not None else None
    if key is not None and not (key and key.isascii() and key.isprintable()):
        raise UserError(
            f"The variable that {names.key} names is not set, or holds no key. Give its name, not the key itself, "
            "and export it."
        )
    if key:
        remember(key)  # An error may quote it.
    return Address(parts.geturl().rstrip("/").removesuffix("/chat/completions"), key, names)


@asynccontextmanager
async def connected(address: Address) -> AsyncIterator["Server"]:
    # Without `trust_env`, which would also send the passwords of ~/.netrc.
    headers = {"Authorization": f"Bearer {address.key}"} if address.key else {}
    async with aiohttp.ClientSession(headers=headers, connector=aiohttp.TCPConnector(limit=0)) as http:
        yield Server(address, http)


class Server:
    def __init__(self, address: Address, http: aiohttp.ClientSession) -> None:
        self._address, self._http, self._proxy = address, http, _proxy_for(address.url)
        self._limit_name = "max_tokens"

    async def chat(self, request: dict[str, Any], seconds: float) -> dict[str, Any]:
        """The completion. A server that says it is busy is asked again."""
        body = {self._limit_name if name == "max_tokens" else name: value for name, value in request.items()}
        return await self._completion("/chat/completions", body, seconds, plain=False)

    async def complete_text(self, request: dict[str, Any], seconds: float) -> dict[str, Any]:
        """The same through the completions API, where no chat template takes arguments."""
        body = {name: request[name] for name in request if name not in ("chat_template_kwargs", "reasoning_effort")}
        return await self._completion("/completions", body, seconds, plain=True)

    async def _completion(self, route: str, body: dict[str, Any], seconds: float, plain: bool) -> dict[str, Any]:
        answer = await self._ask(route, body, seconds, PAUSES)
        match plain, answer:
            case (False, {"choices": [{"message": dict()}, *_]}) | (True, {"choices": [{"text": str()}, *_]}):
                return answer
        kind = "completion" if plain else "chat completion"
        raise ServerError(f"The server's answer is not a {kind}: {excerpt(redact(str(answer)))}", 200)

    async def model_name(self, given: str | None) -> tuple[str, list[str]]:
        """The model to ask for, and those that the server lists."""
        listed = await self._listed(given)
        if given is None and len(listed) != 1:
            raise UserError(f"Name the server's model with --model.{_listing(listed)}")
        return given or listed[0], listed

    async def sole_or_given(self, given: str | None, reporter: Reporter) -> str | None:
        """The model to ask for, found without a paid call. None if the server has several and none was given."""
        listed = await self._listed(given)
        if given and listed and given not in listed:
            reporter.warn(f"The server does not list '{given}'.{did_you_mean(given, listed)}{_listing(listed)}")
        return given or (listed[0] if len(listed) == 1 else None)

    async def _listed(self, given: str | None) -> list[str]:
        try:
            with suppress(LookupError, TypeError):
                return [str(model["id"]) for model in (await self._ask("/models", None, ANSWER_SECONDS))["data"]]
        except ServerError as error:
            # A server need not have this route.
            if error.status is None or (error.status in (401, 403) and given is None):
                raise self._refusal(error, "", []) from error
        return []

    async def try_out(self, settings: dict[str, Any], listed: list[str], reporter: Reporter) -> None:
        """One short request with the settings that all will have, so that a mistake shows before any episode."""
        model = settings["model"]
        request = {**settings, "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 16}
        try:
            try:
                answer = await self.chat(request, FIRST_REPLY_SECONDS)
            except ServerError as error:
                if "chat template" in str(error):  # A base model, which serves the completions API alone.
                    request = {**settings, "prompt": "Hello", "max_tokens": 16}
                    answer = await self.complete_text(request, FIRST_REPLY_SECONDS)
                elif "max_completion_tokens" in str(error):
                    self._limit_name = "max_completion_tokens"  # OpenAI's newer models take only this.
                    answer = await self.chat(request, FIRST_REPLY_SECONDS)
                else:
                    raise
        except ServerError as error:
            raise self._refusal(error, model, listed) from error
        answered = str(answer.get("model"))
        if not listed or model in listed:
            return
        if answered in listed and not (answered.startswith(model) or model.startswith(answered)):
            raise UserError(f"The server has no model '{model}', and answers as '{answered}'. Correct --model.")
        reporter.warn(f"The server answers to '{model}', but does not list it, and may ignore names.{_listing(listed)}")

    def _refusal(self, error: ServerError, model: str, listed: list[str]) -> UserError:
        names = self._address.names
        if error.status is None:
            fix = f"Start the server, or correct {names.url}."
        elif error.status in (401, 403):
            fix = "Check the key." if self._address.key else f"Export its key, and name the variable with {names.key}."
        elif listed and model not in listed:
            fix = f"Correct --model.{did_you_mean(model, listed)}{_listing(listed)}"
        elif listed:
            fix = "Change what it objects to, as in generator.eval_sampling_params.temperature=1."
        else:
            fix = "Check --model, and --base-url, which usually ends in /v1."
        return UserError(f"Cannot use {self._address.url}. {error}\n{fix}")

    async def send(self, route: str, body: Any, seconds: float) -> HttpAnswer:
        """Once. It raises only if no answer comes."""
        try:
            async with self._http.request(
                "GET" if body is None else "POST",
                self._address.url + route,
                json=body,
                proxy=self._proxy,
                allow_redirects=False,
                timeout=aiohttp.ClientTimeout(seconds, sock_connect=ANSWER_SECONDS),
            ) as response:
                wait = _seconds(response.headers.get("Retry-After", ""))
                return HttpAnswer(response.status, await response.read(), response.content_type, wait)
        except TimeoutError as error:
            raise ServerError("The server did not answer in time.") from error
        except aiohttp.ClientError as error:
            raise ServerError(f"The connection failed ({redact(describe(error))}).") from error

    async def _ask(self, route: str, body: Any, seconds: float, pauses: tuple[float, ...] = ()) -> Any:
        response = await self.send(route, body, seconds)
        if response.status in BUSY and pauses:
            await asyncio.sleep(pauses[0] if response.retry_after is None else min(response.retry_after, LONGEST_PAUSE))
            return await self._ask(route, body, seconds, pauses[1:])
        text = response.body.decode(errors="replace")
        if response.status == 200:
            with suppress(ValueError, RecursionError):
                return json.loads(text)
        said = excerpt(redact(text))
        raise ServerError(f"The server answered with status {response.status}: {said}", response.status)


def _seconds(retry_after: str) -> float | None:
    """The header holds seconds or a date."""
    if re.fullmatch(r"[0-9]{1,9}(\.[0-9]+)?", retry_after):
        return float(retry_after)
    with suppress(ValueError):
        return max(0.0, parsedate_to_datetime(retry_after).timestamp() - time.time())
    return None


def _proxy_for(url: str) -> str | None:
    parts = urlsplit(url)
    host = parts.hostname or ""
    with suppress(ValueError):
        if host == "localhost" or ipaddress.ip_address(host).is_loopback:
            return None
    return None if urllib.request.proxy_bypass(host) else urllib.request.getproxies().get(parts.scheme)


def _listing(names: list[str]) -> str:
    more = f", and {len(names) - MOST_NAMES} more" if len(names) > MOST_NAMES else ""
    return f" It lists: {', '.join(names[:MOST_NAMES])}{more}." if names else ""
