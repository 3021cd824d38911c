"""Which errors are the machinery's, and that a trial episode orders nothing from a service."""

import asyncio
import errno
import importlib
import json
import os
import subprocess
import sys
import tempfile
import textwrap
from concurrent.futures.process import BrokenProcessPool

import aiohttp
import httpx
import openai
import pytest
import requests
from aiohttp import web
from aiohttp.test_utils import TestServer as LoopbackServer
from support.packages import run

from skyrl_verifiers.worker.outages import is_machinery


def caught(action):
    with pytest.raises(Exception) as raised:
        action()
    return raised.value


def refused(status, text):
    response = httpx.Response(status, request=httpx.Request("POST", "http://127.0.0.1"))
    return openai.APIStatusError(text, response=response, body=None)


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
        because(because(ConnectionError())),
        ExceptionGroup("several", [ValueError(), TimeoutError()]),
        OSError(errno.ENOSPC, "full"),
        FileNotFoundError(errno.ENOENT, "missing", "/usr/bin/no-such-compiler"),
        caught(lambda: importlib.import_module("no_such_module")),
        caught(lambda: os.environ["NO_SUCH_VARIABLE"]),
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
    ],
    ids=repr,
)
def test_what_a_reply_provokes_is_not(error):
    assert not is_machinery(error)


TRIAL = """
    import asyncio, json, sys, urllib.request
    import aiohttp, httpx, requests
    from skyrl_verifiers.worker import stand_in

    base = sys.argv[1]
    stand_in.StandIn(lambda url, body: False)
    judge = f"{base}/v1/chat/completions"

    async def asynchronously():
        async with aiohttp.ClientSession(base) as one, httpx.AsyncClient() as other:
            return [await (await one.post("/v1/chat/completions", json={})).json(), (await other.post(judge)).json()]

    answers = [httpx.post(judge).json(), requests.post(judge).json(), json.load(urllib.request.urlopen(judge, b"{}"))]
    assert [one["choices"][0]["message"]["content"] for one in answers + asyncio.run(asynchronously())] == ["1"] * 5
    assert httpx.post(f"{base}/v1/messages").status_code == 400
    assert httpx.post(f"{base}/own-tool").status_code == 200
    stand_in.LOOPBACK = ()  # The test's server now counts as another machine.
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
    assert seen == ["/own-tool", "/download"]
