"""A worker's way to the gateway, over aiohttp. Verifiers and OpenAI's client are written for httpx.

For each request, httpx's own pool compares every connection with every other, which with hundreds of episodes in play
takes most of a worker's time.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import aiohttp
import httpx

from skyrl_verifiers.worker.traffic import OWN_SESSIONS, show


def http_session() -> aiohttp.ClientSession:
    """With no limit and no time-out, since the trainer sets both."""
    session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout())
    OWN_SESSIONS.add(session)
    return session


@asynccontextmanager
async def http_client(base_url: str) -> AsyncIterator[httpx.AsyncClient]:
    """An environment that points the client somewhere else gets httpx's own transport."""
    async with http_session() as session:
        yield httpx.AsyncClient(mounts={base_url.removesuffix("/v1"): AiohttpTransport(session)}, timeout=None)


class AiohttpTransport(httpx.AsyncBaseTransport):
    def __init__(self, session: aiohttp.ClientSession) -> None:
        self._session, self._loop = session, asyncio.get_running_loop()

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        if asyncio.get_running_loop() is self._loop:
            return await _send(self._session, request)
        async with http_session() as session:  # The environment has a thread with a loop of its own.
            return await _send(session, request)


async def _send(session: aiohttp.ClientSession, request: httpx.Request) -> httpx.Response:
    """The gateway sends even a stream in one piece, so nothing is lost by reading it whole."""
    headers, body = request.headers.multi_items(), await request.aread()
    show(body)
    try:
        async with session.request(request.method, str(request.url), headers=headers, data=body) as reply:
            return httpx.Response(reply.status, headers=reply.raw_headers, stream=httpx.ByteStream(await reply.read()))
    except (aiohttp.ClientError, OSError) as error:
        raise httpx.NetworkError(str(error), request=request) from error
