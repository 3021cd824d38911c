"""Tell a fault of the machinery from an error that the policy's reply provoked."""

import errno
import re
import socket
import ssl
import tempfile
import traceback
from collections.abc import Iterator
from concurrent.futures import BrokenExecutor
from http.client import HTTPException
from urllib.error import URLError

OUTAGES = (ConnectionError, TimeoutError, BrokenExecutor, socket.gaierror, ssl.SSLError, URLError, HTTPException)
UNREACHABLE = (errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTDOWN, errno.EHOSTUNREACH)
# By name, since an environment may have any of these libraries or none. Each is the base of a client's errors.
CLIENT_ERRORS = frozenset(
    {
        *("OpenAIError", "AnthropicError", "APIError", "GoogleAPIError", "RpcError", "BotoCoreError"),
        *("HTTPError", "RequestException", "ClientError", "DockerException", "SandboxException"),
        *("InfraError", "ModelError", "ProviderError", "SandboxError"),
    }
)
# A judge that answers so is up, and would say the same of this reply every time.
REFUSES_THE_REPLY = re.compile(r"context.length|prompt is too long|content.(filter|policy)", re.IGNORECASE)


def is_outage(error: BaseException) -> bool:
    """Whether a service or a pool could not be reached, broke or timed out, however the error was wrapped."""
    return any(map(_is_outage, _causes(error)))


def is_unreachable(error: BaseException) -> bool:
    """Those outages that a tool's arguments cannot cause. They may well cause a time-out, a 404 or a broken pipe."""
    return any(
        isinstance(cause, ConnectionError | socket.gaierror | BrokenExecutor) or "InfraError" in _kinds(cause)
        for cause in _causes(error)
        if not isinstance(cause, BrokenPipeError)
    )


def is_machinery(error: BaseException) -> bool:
    """An outage, or something that the machine lacks: a file, a permission, a module, a variable or memory."""
    return any(_is_outage(cause) or _is_lack(cause) for cause in _causes(error))


def _causes(error: BaseException) -> Iterator[BaseException]:
    """The error and all that led to it. What came out of `exec` or `eval` is the reply's own, whatever its kind."""
    waiting, seen = [error], set()
    while waiting:
        if id(cause := waiting.pop()) in seen or ("<string>", "<module>") in _frames(cause):
            continue
        seen.add(id(cause))
        yield cause
        if getattr(cause, "status_code", None) is None:  # A status says all. Beneath it is only the HTTP library.
            waiting += filter(None, [cause.__cause__ or cause.__context__])
        waiting += cause.exceptions if isinstance(cause, BaseExceptionGroup) else ()


def _frames(error: BaseException) -> list[tuple[str, str]]:
    return [(frame.f_code.co_filename, frame.f_code.co_name) for frame, _ in traceback.walk_tb(error.__traceback__)]


def _is_outage(error: BaseException) -> bool:
    if getattr(error, "status_code", None) == 400 and REFUSES_THE_REPLY.search(f"{error} {getattr(error, 'code', '')}"):
        return False
    if isinstance(error, OUTAGES) or (isinstance(error, OSError) and error.errno in UNREACHABLE):
        return True
    return not CLIENT_ERRORS.isdisjoint(_kinds(error))


def _kinds(error: BaseException) -> list[str]:
    return [kind.__name__ for kind in type(error).__mro__]


def _is_lack(error: BaseException) -> bool:
    if isinstance(error, KeyError):
        return _frames(error)[-1:] == [("<frozen os>", "__getitem__")]
    if isinstance(error, FileNotFoundError):  # In the scratch folder, it is one that the policy should have written.
        return not str(error.filename).startswith(tempfile.gettempdir())
    if isinstance(error, OSError):  # These two mean that the reply is too long for an argument or a name.
        return error.errno not in (errno.E2BIG, errno.ENAMETOOLONG)
    return isinstance(error, ImportError | MemoryError)
