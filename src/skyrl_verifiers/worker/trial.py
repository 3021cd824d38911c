"""Play one task against a scripted model. Some environments load under a wrong Verifiers release and fail only then."""

import asyncio
import json
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from threading import Timer
from typing import Any

from skyrl_verifiers.errors import UserError
from skyrl_verifiers.worker.adapter import Adapter, NotAllowed
from skyrl_verifiers.worker.sandbox.episodes import with_sandboxes
from skyrl_verifiers.worker.scripted_server import CALLS_A_TOOL, EPISODES, ScriptedServer
from skyrl_verifiers.worker.wire import GATEWAY_KEY_VARIABLE, Outcome, TrialResult

# A classic trial decides between releases, and may have a sandbox to start. A v1 trial can only warn.
SECONDS = {"classic": 300, "v1": 30}
TESTS_FOR_DICTS = "Its code tests whether a message is a dict, as it was in earlier releases."
# What a reward function raises on a reply that it cannot parse. Other errors may mean that the release is wrong.
OF_A_BAD_REPLY = re.compile(r"(Index|Value|ZeroDivision|JSONDecode|Syntax|Assertion)Error|.*'NoneType'")
# A scripted verdict is read as a number or as nothing, so an error about any other type is not its doing.
OF_ANOTHER_RELEASE = re.compile(r"(Attribute|Import|Name|Type)Error(?!.*\b(int|float|str|NoneType)\b)")


def play_trial(adapter: Adapter, module: str, args: dict[str, Any]) -> TrialResult:
    task = next(adapter.tasks(args, ["train", "eval"]).tasks, None)
    if task is None:
        raise UserError("It has no tasks. Check its arguments.")
    payload, server = json.dumps(task.payload), ScriptedServer()
    os.environ[GATEWAY_KEY_VARIABLE] = server.key

    async def play() -> TrialResult:
        async with adapter.serving(args, f"{server.url}/v1", allow_code=False, retries=0) as play_group:
            play_group = with_sandboxes(play_group)
            server.divert_paid_calls()
            with _deadline(SECONDS[adapter.api]):
                outcomes = await play_group(payload, list(EPISODES))
                with_tools = await play_group(payload, [CALLS_A_TOOL]) if server.saw_tools else []
        return _result(outcomes, with_tools, adapter.api)

    dict_tests = _watch_dict_tests(module)
    try:
        result = asyncio.run(play())
    except NotAllowed as error:
        return TrialResult(str(error), tolerable=True)
    # What follows a scripted verdict or a refused request says nothing of the release.
    if result.problem and server.diverted and (result.tolerable or server.refused):
        result = result if OF_ANOTHER_RELEASE.search(result.problem) else TrialResult()
    if result.problem is None:
        result = adapter.misfit()
    if result.problem is None and dict_tests and adapter.api == "classic":
        result = TrialResult(TESTS_FOR_DICTS, tolerable=True, worked_around=all(dict_tests))
    if result.misfits and dict_tests:
        result = replace(result, misfits=result.misfits + 1)
    return replace(result, models=server.models)


def _result(outcomes: list[Outcome], with_tools: list[Outcome], api: str) -> TrialResult:
    for outcome in outcomes:
        if outcome.error:  # A reward may raise on the scripted reply, and on no reply of a real model.
            return TrialResult(outcome.error, tolerable=outcome.in_scoring or outcome.fatal or api == "v1")
        if not any(agent.calls for agent in outcome.agents):
            return TrialResult("It kept no record of its model calls.", tolerable=api == "v1")
        for name, error in (item for agent in outcome.agents for item in agent.reward_errors.items()):
            if not OF_A_BAD_REPLY.match(error):
                return TrialResult(f"The reward function '{name}' raised {error}", tolerable=True)
    # This one is played alone, which a reward that compares episodes refuses.
    if cause := next((outcome.error for outcome in with_tools if not outcome.fatal), None):
        return TrialResult(f"After a call to an unknown tool: {cause}", tolerable=True)
    return TrialResult()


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


def _watch_dict_tests(module: str) -> list[bool]:
    """A list that fills with the results of the environment's own tests of whether a message object is a dict.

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
    return found
