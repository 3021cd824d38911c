"""A worker's connections to the gateway and to its own servers."""

import aiohttp


def http_session() -> aiohttp.ClientSession:
    """With no limit and no time-out, since the trainer sets both."""
    return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout())
