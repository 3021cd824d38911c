"""Which errors are the machinery's, and that a trial episode orders nothing from a service."""

import asyncio
import errno
import importlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import textwrap
import urllib.error
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from multiprocessing import get_context

import aiohttp
import httpx
import openai
import pytest
import requests
from aiohttp import web
from aiohttp.test_utils import TestServer as LoopbackServer
from support.packages import run

from skyrl_verifiers.worker.outages import is_machinery, is_unreachable


def caught(action):
    with pytest.raises(Exception) as raised:
        action()
    return raised.value


def refused(status, text):
    response = httpx.Response(status, request=httpx.Request("POST", "http://127.0.0.1"))
    return openai.APIStatusError(text, response=response, body=None)


def solved(code, file="<string>"):
    exec(compile(code, file, "exec"), names := {})
    return names["solve"]()


@dataclass
class Grader:
    def __post_init__(self):
        raise ConnectionError


def because(cause):
    error = RuntimeError("wrapped")
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    "error",
    [
        ConnectionResetError(),
        TimeoutError(),
        BrokenProcessPool(),
        httpx.ReadTimeout("slow"),
        requests.HTTPError("503"),
        aiohttp.ServerDisconnectedError(),
        refused(429, "Slow down."),
        refused(400, "No such parameter."),
        refused(400, "'max_tokens' is too large: 9000. This model's maximum context length is 8192 tokens."),
        because(because(ConnectionError())),
        ExceptionGroup("several", [ValueError(), TimeoutError()]),
        OSError(errno.ENOSPC, "full"),
        FileNotFoundError(errno.ENOENT, "missing", "/usr/bin/no-such-compiler"),
        caught(lambda: importlib.import_module("no_such_module")),
        caught(lambda: os.environ["NO_SUCH_VARIABLE"]),
        caught(Grader),
        caught(lambda: asyncio.run(asyncio.wait_for(asyncio.sleep(60), 0.001))),
    ],
    ids=repr,
)
def test_an_outage_or_a_lack_is_the_machinerys(error):
    assert is_machinery(error)


@pytest.mark.parametrize(
    "error",
    [
        IndexError(),
        KeyError("answer"),
        because(caught(lambda: json.loads("no idea"))),
        subprocess.TimeoutExpired("python", 20),
        refused(400, "This model's maximum context length is 8 tokens."),
        OSError(errno.E2BIG, "too long"),
        FileNotFoundError(errno.ENOENT, "missing", f"{tempfile.gettempdir()}/solution.py"),
        caught(lambda: exec("import no_such_module")),
        caught(lambda: solved("def solve(): import no_such_module")),
        caught(lambda: solved("def solve(): open('no-such-input.txt')")),
        caught(lambda: solved("import no_such_module", "<solution>")),
        caught(lambda: solved("def solve(): import no_such_module", "no-such-solution.py")),
    ],
    ids=repr,
)
def test_what_a_reply_provokes_is_not(error):
    assert not is_machinery(error)


def test_an_alarm_that_stops_the_replys_endless_loop_is_not():
    def stop(number, frame):
        if frame.f_code.co_name == "solve":
            raise TimeoutError

    before = signal.signal(signal.SIGVTALRM, stop)  # SIGALRM may be the test runner's.
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.01, 0.01)
    try:
        error = caught(lambda: solved("def solve():\n    while True:\n        abs(1)"))
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)
    assert isinstance(error, TimeoutError)
    assert not is_machinery(error)


@pytest.mark.parametrize("wait", ["communicate", "wait"])
async def test_a_time_limit_on_a_child_process_is_not(wait):
    process = await asyncio.create_subprocess_exec("sleep", "60", stdout=subprocess.PIPE)
    with pytest.raises(TimeoutError) as raised:
        await asyncio.wait_for(getattr(process, wait)(), 0.01)
    process.kill()
    await process.communicate()
    assert not is_machinery(raised.value)


def test_a_reply_that_runs_in_a_pool_is_told_from_the_pools_own_lack():
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        assert not is_machinery(pool.submit(exec, "import no_such_module", {}).exception())
        assert is_machinery(pool.submit(importlib.import_module, "no_such_module").exception())


@pytest.mark.parametrize("status", [400, 401, 403, 404, 429, 500, 502, 503, 504])
def test_a_status_that_no_argument_causes_is_a_tools_outage_in_any_client(status):
    theirs = requests.Response()
    theirs.status_code = status
    errors = [
        refused(status, "No."),
        caught(refused(status, "No.").response.raise_for_status),
        caught(theirs.raise_for_status),
        aiohttp.ClientResponseError(None, (), status=status),
        urllib.error.HTTPError("http://127.0.0.1", status, "No.", None, None),
    ]
    assert list(map(is_unreachable, errors)) == [status in (401, 429, 502, 503, 504)] * 5


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (openai.InternalServerError("Oops.", response=refused(500, "").response, body=None), True),
        (because(httpx.ConnectTimeout("slow")), True),
        (httpx.RemoteProtocolError("Server disconnected without sending a response."), True),
        (aiohttp.ServerDisconnectedError(), True),
        (OSError(errno.ENETUNREACH, "no network"), True),
        (OSError(errno.EHOSTUNREACH, "no host"), True),
        (httpx.ReadTimeout("slow"), False),
        (BrokenPipeError(), False),
        (caught(lambda: solved("def solve(): raise ConnectionError")), False),
    ],
    ids=repr,
)
def test_which_other_errors_are_a_tools_outage(error, expected):
    assert is_unreachable(error) == expected


TRIAL = """
    import asyncio, json, sys, urllib.request
    import aiohttp, httpx, requests
    from skyrl_verifiers.worker import scripted_server

    base = sys.argv[1]
    scripted_server.ScriptedServer().divert_paid_calls()
    judge = f"{base}/v1/chat/completions"

    async def asynchronously():
        async with aiohttp.ClientSession(base) as one, httpx.AsyncClient() as other:
            return [await (await one.post("/v1/chat/completions", json={})).json(), (await other.post(judge)).json()]

    answers = [httpx.post(judge).json(), requests.post(judge).json(), json.load(urllib.request.urlopen(judge, b"{}"))]
    assert [one["choices"][0]["message"]["content"] for one in answers + asyncio.run(asynchronously())] == ["1"] * 5
    assert httpx.post(f"{base}/v1/messages", json={"model": "theirs"}).status_code == 400
    assert httpx.post(f"{base}/messages/", json={"jsonrpc": "2.0"}).status_code == 200
    assert httpx.post(f"{base}/own-tool").status_code == 200
    scripted_server.LOOPBACK = ()  # The test's server now counts as another machine.
    assert httpx.post(f"{base}/sandboxes").status_code == 400
    assert httpx.get(f"{base}/download").status_code == 200
"""


async def test_a_trial_scripts_a_judge_in_any_library_and_lets_only_downloads_and_local_tools_through():
    seen = []

    async def note(request):
        seen.append(request.path)
        return web.Response()

    app = web.Application()
    app.router.add_route("*", "/{path:.*}", note)
    async with LoopbackServer(app) as server:
        await asyncio.to_thread(run, sys.executable, "-c", textwrap.dedent(TRIAL), f"http://127.0.0.1:{server.port}")
    assert seen == ["/messages/", "/own-tool", "/download"]
