"""Tell a fault of the machinery from an error that the policy's reply provoked."""

import errno
import re
import socket
import ssl
import tempfile
import traceback
from asyncio import CancelledError
from collections.abc import Iterator
from concurrent.futures import BrokenExecutor
from http.client import HTTPException
from pathlib import Path
from types import FrameType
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
# That names the context too, and is said of every call, whatever the reply.
LIMIT_TOO_LARGE = re.compile(r"max_\w*tokens\W* is too large")
NO_SERVICE = frozenset(
    {
        *("InfraError", "InternalServerError", "ServerDisconnectedError"),
        *("ConnectError", "ConnectTimeout", "ConnectionTimeoutError"),
    }
)
NO_SERVICE_STATUSES = (401, 429, 502, 503, 504)
# The file names under which Python and common libraries compile code of their own.
LIBRARY_CODE = re.compile(r"<(frozen |c?attrs |__array_function__ |\w+-gen-\d|eval_with_key>|template>)")
# In the text that a process pool sends back for a traceback. The methods that a dataclass generates are left out.
REMOTE_FRAME = re.compile(r'File "(<.*>.*)", line \d+, in (?!__)')


def is_outage(error: BaseException) -> bool:
    """Whether a service or a pool could not be reached, broke or timed out, however the error was wrapped."""
    return any(map(_is_outage, _causes(error)))


def is_unreachable(error: BaseException) -> bool:
    """Those outages that a tool's arguments cannot cause. They may well cause a time-out, a 404 or a broken pipe."""
    return any(map(_is_unreachable, _causes(error)))


def is_machinery(error: BaseException) -> bool:
    """An outage, or something that the machine lacks: a file, a permission, a module, a variable or memory."""
    return any(_is_outage(cause) or _is_lack(cause) for cause in _causes(error))


def _causes(error: BaseException) -> Iterator[BaseException]:
    """The error and all that led to it. What came of running the reply is the reply's own, whatever its kind."""
    waiting, seen = [error], set()
    while waiting:
        if id(cause := waiting.pop()) in seen or _ran_the_reply(cause):
            continue
        seen.add(id(cause))
        yield cause
        if getattr(cause, "status_code", None) is None:  # A status says all. Beneath it is only the HTTP library.
            waiting += filter(None, [cause.__cause__ or cause.__context__])
        waiting += cause.exceptions if isinstance(cause, BaseExceptionGroup) else ()


def _ran_the_reply(error: BaseException) -> bool:
    """Whether it came out of code that was compiled from a string, or is a time limit on a child process."""
    cause = error.__cause__
    cancelled = _frames(cause) if isinstance(cause, CancelledError) else []
    remote_files = REMOTE_FRAME.findall(str(cause)) if type(cause).__name__.endswith("RemoteTraceback") else []
    return (
        any(map(_is_the_replys, _frames(error)))
        or any(frame.f_globals.get("__name__") == "asyncio.subprocess" for frame in cancelled)
        or not all(map(LIBRARY_CODE.match, remote_files))
    )


def _is_the_replys(frame: FrameType) -> bool:
    file, names = frame.f_code.co_filename, frame.f_globals
    if LIBRARY_CODE.match(file) or frame.f_code.co_qualname.startswith("__create_fn__"):  # That is a dataclass's.
        return False
    # Compiled extensions also name files that are not there, but have a module's globals or none.
    made_up = "__builtins__" in names and names.get("__spec__") is None and not Path(file).exists()
    return file.startswith("<") or made_up


def _frames(error: BaseException) -> list[FrameType]:
    return [frame for frame, _ in traceback.walk_tb(error.__traceback__)]


def _is_unreachable(error: BaseException) -> bool:
    if isinstance(error, ConnectionError | socket.gaierror | BrokenExecutor):
        return not isinstance(error, BrokenPipeError)
    return (
        (isinstance(error, OSError) and error.errno in UNREACHABLE)
        or _status(error) in NO_SERVICE_STATUSES
        or not NO_SERVICE.isdisjoint(kinds := _kinds(error))
        or ("RemoteProtocolError" in kinds and "Server disconnected" in str(error))
    )


def _status(error: BaseException) -> int | None:
    """The HTTP status, wherever the client keeps it."""
    holders = (error, getattr(error, "response", None))
    found = (getattr(holder, name, None) for holder in holders for name in ("status_code", "status", "code"))
    return next((status for status in found if isinstance(status, int)), None)


def _is_outage(error: BaseException) -> bool:
    if "SandboxFileNotFoundError" in _kinds(error):  # It is one that the policy should have written.
        return False
    if getattr(error, "status_code", None) == 400 and REFUSES_THE_REPLY.search(f"{error} {getattr(error, 'code', '')}"):
        return bool(LIMIT_TOO_LARGE.search(str(error)))
    if isinstance(error, OUTAGES) or (isinstance(error, OSError) and error.errno in UNREACHABLE):
        return True
    return not CLIENT_ERRORS.isdisjoint(_kinds(error))


def _kinds(error: BaseException) -> list[str]:
    return [kind.__name__ for kind in type(error).__mro__]


def _is_lack(error: BaseException) -> bool:
    if isinstance(error, KeyError):
        places = [(frame.f_code.co_filename, frame.f_code.co_name) for frame in _frames(error)]
        return places[-1:] == [("<frozen os>", "__getitem__")]
    if isinstance(error, FileNotFoundError):  # In the scratch folder, it is one that the policy should have written.
        return not str(error.filename).startswith(tempfile.gettempdir())
    if isinstance(error, OSError):  # These two mean that the reply is too long for an argument or a name.
        return error.errno not in (errno.E2BIG, errno.ENAMETOOLONG)
    return isinstance(error, ImportError | MemoryError)
