"""Play one task against a scripted model. Some environments load under a wrong Verifiers release and fail only then."""

import asyncio
import json
import os
import re
import secrets
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread, Timer
from typing import Any

from skyrl_verifiers.errors import UserError
from skyrl_verifiers.worker import replies
from skyrl_verifiers.worker.adapter import Adapter, NotAllowed
from skyrl_verifiers.worker.stand_in import StandIn, send
from skyrl_verifiers.worker.wire import GATEWAY_KEY_VARIABLE, Outcome

TURNS = 3
# A classic trial decides between releases, and may have a sandbox to start. A v1 trial can only warn.
SECONDS = {"classic": 300, "v1": 30}
REPLY = {"role": "assistant", "content": "<think>Let me try.</think>\n<answer>1</answer>"}
# One episode begins with this. It reaches the code that answers calls, and runs none of the environment's tools.
CALLS_A_TOOL = "third"
TOOL_CALL = {
    "role": "assistant",
    "content": " ",
    "tool_calls": [{"id": "call_1_0", "type": "function", "function": {"name": "no_such_tool", "arguments": "{}"}}],
}
EPISODES = ("first", "second")
TESTS_FOR_DICTS = "Its code tests whether a message is a dict, as it was in earlier releases."
# What a reward function raises on a reply that it cannot parse. Other errors may mean that the release is wrong.
OF_A_BAD_REPLY = re.compile(r"(Index|Value|ZeroDivision|JSONDecode|Syntax|Assertion)Error|.*'NoneType'")


@dataclass(frozen=True)
class Verdict:
    problem: str | None = None
    tolerable: bool = False
    mended: bool = False
    """Whether the worker makes up for the problem, so that it only speaks for another release."""


def probe(adapter: Adapter, module: str, args: dict[str, Any]) -> Verdict:
    api = adapter.describe()["api"]
    task = next(adapter.tasks(args, ["train", "eval"]).tasks, None)
    if task is None:
        raise UserError("It has no tasks. Check its arguments.")
    os.environ[GATEWAY_KEY_VARIABLE] = secrets.token_urlsafe(24)
    payload = json.dumps(task.payload)

    async def play(base_url: str) -> tuple[list[Outcome], list[Outcome], StandIn]:
        def is_policy(url: str, body: Any) -> bool:
            """A v1 harness calls by way of one of Verifiers' own servers."""
            return url.startswith(base_url) or (
                isinstance(body, dict) and body.get("model") in (*EPISODES, CALLS_A_TOOL)
            )

        async with adapter.serving(args, base_url, allow_code=False) as play_group:
            stand_in = StandIn(is_policy)
            with _deadline(SECONDS[api]):
                outcomes = await play_group(payload, list(EPISODES))
                with_tools = await play_group(payload, [CALLS_A_TOOL]) if ScriptedModel.saw_tools else []
                return outcomes, with_tools, stand_in

    with ThreadingHTTPServer(("127.0.0.1", 0), ScriptedModel) as server, _watching_dict_tests(module) as tests:
        Thread(target=server.serve_forever, daemon=True).start()
        try:
            outcomes, with_tools, stand_in = asyncio.run(play(f"http://127.0.0.1:{server.server_port}/v1"))
        except NotAllowed as error:
            return Verdict(str(error), tolerable=True)
    verdict = _verdict(outcomes, with_tools, api)
    # What follows a scripted verdict or a refused request says nothing of the release.
    if verdict.problem and stand_in.calls and (verdict.tolerable or stand_in.refused):
        verdict = Verdict()
    if verdict.problem is None and tests and api == "classic":
        return Verdict(TESTS_FOR_DICTS, tolerable=True, mended=all(tests))
    return verdict


def _verdict(outcomes: list[Outcome], with_tools: list[Outcome], api: str) -> Verdict:
    for outcome in outcomes:
        if outcome.error:  # A reward may raise on the scripted reply, and on no reply of a real model.
            return Verdict(outcome.error, tolerable=outcome.in_scoring or api == "v1")
        if not any(agent.calls for agent in outcome.agents):
            return Verdict("It kept no record of its model calls.", tolerable=api == "v1")
        for name, error in (item for agent in outcome.agents for item in agent.reward_errors.items()):
            if not OF_A_BAD_REPLY.match(error):
                return Verdict(f"The reward function '{name}' raised {error}", tolerable=True)
    if cause := next((outcome.error for outcome in with_tools if outcome.error), None):
        return Verdict(f"After a call to an unknown tool: {cause}", tolerable=True)
    return Verdict()


@contextmanager
def _deadline(seconds: float) -> Iterator[None]:
    """From another thread, since the environment may be blocking the event loop."""

    def give_up() -> None:
        print(f"\nThe episode did not end in {seconds} s.", file=sys.stderr, flush=True)
        os._exit(1)

    timer = Timer(seconds, give_up)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


@contextmanager
def _watching_dict_tests(module: str) -> Iterator[list[bool]]:
    """The results of the environment's own tests of whether a message object is a dict.

    They are a sign that it was written for an early release, in which messages were dicts.
    """
    found: list[bool] = []

    def watching(value: Any, kinds: Any) -> bool:
        result, kind = isinstance(value, kinds), value.__class__
        is_message = kind.__module__.startswith("verifiers.") and kind.__name__.endswith("Message")
        if is_message and isinstance({}, kinds) and not issubclass(kind, kinds):
            found.append(result)
        return result

    for name, loaded in list(sys.modules.items()):
        if name.partition(".")[0] == module:
            vars(loaded).setdefault("isinstance", watching)
    yield found


class ScriptedModel(BaseHTTPRequestHandler):
    """Gives the same reply a few times, and then says that the context is full."""

    calls: Counter[str] = Counter()  # noqa: RUF012 - One worker runs one probe.
    saw_tools = False

    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        model = request["model"]
        self.calls[model] += 1
        ScriptedModel.saw_tools |= bool(request.get("tools"))
        message = TOOL_CALL if (model, self.calls[model]) == (CALLS_A_TOOL, 1) else REPLY
        reply = replies.completion(model, self.calls[model], message, "stop", (1, 1))
        if self.headers["Authorization"] != f"Bearer {os.environ[GATEWAY_KEY_VARIABLE]}":
            send(self, 401, json.dumps(replies.error_body("The key is wrong.", "invalid_api_key")))
        elif self.calls[model] > TURNS:
            send(self, 400, json.dumps(replies.out_of_tokens(1)))
        elif request.get("stream"):
            send(self, 200, replies.as_event_stream(reply), "text/event-stream")
        else:
            send(self, 200, json.dumps(reply))

    def log_message(self, *arguments: Any) -> None:
        """Its lines would bury the environment's own."""
