"""Any kind of classic tool is watched for an outage of its service."""

import functools
import inspect
from types import SimpleNamespace

import pytest

from skyrl_verifiers.worker.classic.lifecycle import LIFECYCLE, Lifecycle
from skyrl_verifiers.worker.classic.tools import watch_tools


def search(query, service=None):
    raise ConnectionError


async def search_later(query, service=None):
    raise ConnectionError


class Search:
    calls = 0

    async def __call__(self, query):
        self.calls += 1
        raise ConnectionError


def watched(tool):
    env = SimpleNamespace(tool_map={"search": tool}, skipped_args={"search": ["service"]})
    watch_tools(env)
    return env.tool_map["search"]


async def outages(tool, **arguments):
    LIFECYCLE.set(life := Lifecycle())
    with pytest.raises(ConnectionError):
        await tool(**arguments)
    return len(life.errors)


@pytest.mark.parametrize("tool", [search, search_later, *map(functools.partial, (search, search_later)), Search()])
async def test_any_callable_is_watched_and_looks_as_it_did(tool):
    assert await outages(watched(tool), query="cats") == 1
    assert inspect.signature(watched(tool)) == inspect.signature(tool)
    assert inspect.iscoroutinefunction(watched(tool)) == inspect.iscoroutinefunction(tool)


async def test_an_object_keeps_its_attributes():
    tool = watched(original := Search())
    tool.calls = 5
    await outages(tool, query="cats")
    assert (tool.calls, original.calls) == (6, 6)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"query": "http://127.0.0.1/made-up"}, 0),
        ({"query": ["http://127.0.0.1/made-up"]}, 0),
        ({"query": "what does http:// mean?"}, 1),
        ({"query": "cats", "service": "http://127.0.0.1"}, 1),
    ],
)
async def test_only_an_address_that_the_policy_chose_excuses_the_service(arguments, expected):
    assert await outages(watched(search), **arguments) == expected
