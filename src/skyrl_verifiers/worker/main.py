"""Do what the parent asks, and exit. `wire` has the messages."""

import asyncio
import atexit
import gc
import importlib.metadata
import json
import os
import queue
import random
import signal
import sys
import threading
import time
import traceback
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from subprocess import CalledProcessError
from typing import Any

from skyrl_verifiers.errors import UserError, describe
from skyrl_verifiers.worker import denials
from skyrl_verifiers.worker.adapter import Adapter, Play
from skyrl_verifiers.worker.child_calls import redirect_children
from skyrl_verifiers.worker.judge_calls import keeping_ledger, watch_calls
from skyrl_verifiers.worker.keys import Keys
from skyrl_verifiers.worker.loading import generate_datasets_anew, import_environment, is_own_refusal
from skyrl_verifiers.worker.outages import is_machinery
from skyrl_verifiers.worker.sandbox.episodes import replies_at, with_sandboxes
from skyrl_verifiers.worker.sandbox.prime_internals import use_sandboxes
from skyrl_verifiers.worker.tasks import LoadedTask, content_hash, stored_text
from skyrl_verifiers.worker.trial import play_trial
from skyrl_verifiers.worker.wire import (
    GATEWAY_KEY_VARIABLE,
    TEARDOWN_SECONDS,
    YOUNG_OBJECTS,
    Channel,
    Description,
    Outcome,
)

# Less than the parent waits, so that a stuck worker still gets to clean up.
SHUTDOWN_SECONDS = 3

Inbox = queue.SimpleQueue[dict[str, Any] | None]

_request: ContextVar[int | None] = ContextVar("request", default=None)
_leaving = threading.Event()


def main() -> None:
    channel = Channel()
    setup = channel.receive()
    if setup is None:
        return
    inbox = Inbox()
    threading.Thread(target=_listen, args=(channel, inbox), daemon=True).start()

    def report(path: str, write: bool) -> None:
        with suppress(BrokenPipeError):
            channel.send({"denied": path, "write": write, "id": _request.get()})

    if setup["roots"]:
        denials.watch(setup["roots"], report)
    try:
        _do(setup, channel, inbox)
    except BrokenPipeError:
        pass  # The parent has all the tasks that it wants.
    except BaseException as error:  # An environment may also call sys.exit().
        traceback.print_exc()
        with suppress(BrokenPipeError):
            kind = {"known": True, "flaw": error.flaw} if isinstance(error, UserError) else {"known": False}
            refusal = is_own_refusal(error, setup["modules"])
            channel.send({"error": _explain(error, setup["modules"]), "refusal": refusal, **kind})
    _leaving.set()
    _clean_up()
    os._exit(0)  # Threads that the environment started must not keep the process alive.


def _listen(channel: Channel, inbox: Inbox) -> None:
    """Pass on the parent's messages. Once it has gone, end this process even if the environment is stuck."""
    while (message := channel.receive()) is not None:
        inbox.put(message)
    inbox.put(None)
    time.sleep(SHUTDOWN_SECONDS)
    if _leaving.is_set():  # It is not stuck, but tearing down.
        time.sleep(TEARDOWN_SECONDS)
    _clean_up()
    os.killpg(0, signal.SIGKILL)


def _clean_up() -> None:
    """Exit handlers are how Verifiers stops the containers and processes that it started outside our group."""
    atexit._run_exitfuncs()
    sys.stdout.flush()


def _explain(error: BaseException, modules: list[str]) -> str:
    """The error, the last line of the environment's own code that led to it, and any outage behind it."""
    if isinstance(error, UserError):
        return str(error)
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith("<")]
    own = [frame for frame in frames if set(modules) & set(Path(frame.filename).with_suffix("").parts)]
    frame = (own or frames)[-1]
    text, cause = f"{describe(error)} ({frame.filename}, line {frame.lineno})", error.__cause__ or error.__context__
    if isinstance(error, FileNotFoundError) and frames[-1].name == "_execute_child":
        return f"{text}, so it cannot start '{error.filename}'"
    if cause and (is_machinery(cause) or isinstance(cause, CalledProcessError)) and str(cause) not in str(error):
        return f"{text}, after {describe(cause)}"
    return text


def _do(setup: dict[str, Any], channel: Channel, inbox: Inbox) -> None:
    # An environment may shuffle as it loads and store only an index in each row, so it must always load alike.
    _seed(0)
    use_sandboxes(setup["sandbox"], setup["modules"])
    gc.disable()  # Collecting takes a third of the time of importing Verifiers, and finds nothing.
    watch_calls(setup.get("base_url"), setup.get("secret", ""), setup.get("to_judge", False))
    if setup.get("to_judge"):
        redirect_children(setup["base_url"])
    module, adapter = import_environment(setup["modules"])
    gc.freeze()
    gc.enable()
    if setup["op"] == "serve":
        os.environ[GATEWAY_KEY_VARIABLE] = setup["secret"]
        keys = Keys(setup["args"])
        channel.hide = keys.hide
        adapter.prepare(keys.args)
        asyncio.run(_serve(adapter, setup, keys, channel, inbox))
        return
    channel.send(asdict(Description(module, adapter.api, importlib.metadata.version("verifiers"), adapter.split)))
    if (request := inbox.get()) is None:
        return
    keys = Keys(request["args"])
    channel.hide = keys.hide
    if request.get("trial"):
        channel.send(asdict(play_trial(adapter, module, keys.args)))
    elif not request.get("extras"):
        _send_tasks(adapter, request["parts"], keys, channel)
    elif adapter.api == "v1":
        _serve_extras(module, keys, channel, inbox)
    else:
        channel.send({"baselines": [], "can_mutate": False})


def _seed(seed: int | None) -> None:
    import numpy

    random.seed(seed)
    numpy.random.seed(seed)


def _send_tasks(adapter: Adapter, wanted: list[str], keys: Keys, channel: Channel) -> None:
    generate_datasets_anew()
    source = adapter.tasks(keys.args, wanted)
    channel.send({name: value for name, value in vars(source).items() if name != "tasks"})
    for task in source.tasks:
        channel.send(_exported(task, keys))
    channel.send({"end": True})


def _exported(task: LoadedTask, keys: Keys) -> dict[str, Any]:
    payload = stored_text(task.payload)
    content = json.loads(keys.hide(json.dumps(task.content)))
    return {"prompt": task.prompt, "task_id": content_hash(content), "payload": keys.hide(payload)}


def _serve_extras(module: str, keys: Keys, channel: Channel, inbox: Inbox) -> None:
    from skyrl_verifiers.worker.v1.extras import V1Extras

    extras = V1Extras(module, keys.args)
    channel.send({"baselines": extras.baselines, "can_mutate": extras.can_mutate})
    while request := inbox.get():
        payload, rng = keys.reveal(request["payload"]), random.Random(request["seed"])
        if "baseline" in request:
            channel.send(extras.play(request["baseline"], payload, rng))
        else:
            task = extras.mutate(payload, rng)
            channel.send(_exported(task, keys) if task else {})


async def _serve(adapter: Adapter, setup: dict[str, Any], keys: Keys, channel: Channel, inbox: Inbox) -> None:
    loop = asyncio.get_running_loop()
    messages: asyncio.Queue[dict[str, Any] | None] = asyncio.Queue()

    def relay() -> None:
        while not loop.is_closed():
            loop.call_soon_threadsafe(messages.put_nowait, inbox.get())

    running: dict[int, asyncio.Task[None]] = {}
    entrance = asyncio.Lock()

    async def in_turn(play: Play, request: dict[str, Any]) -> None:
        # Let in all at once, a batch would move in step, and none of it would reach the engine until all was set up.
        async with entrance:
            await asyncio.sleep(0)
        _request.set(request["id"])
        channel.send({"id": request["id"], "begun": True})
        await _answer(partial(_with_judge_calls, play), request, keys, channel)

    def finish(number: int, task: asyncio.Task[None]) -> None:
        del running[number]
        if not running:
            gc.collect()  # Full collections are otherwise rare, and between batches nobody waits for one.

    async with adapter.serving(keys.args, setup["base_url"], setup["allow_code"], setup["retries"]) as play:
        play = with_sandboxes(play, setup["args"], partial(replies_at, setup["base_url"], setup["secret"]))
        gc.freeze()
        gc.set_threshold(YOUNG_OBJECTS)
        _seed(None)  # Workers must not all play the same "random" moves.
        threading.Thread(target=relay, daemon=True).start()
        channel.send({"ready": True})
        while (message := await messages.get()) is not None:
            if message.get("ping"):
                channel.send({"pong": True})
            elif message.get("cancel"):
                if message["id"] in running:
                    running[message["id"]].cancel()
                channel.send({"id": message["id"], "cancelled": True})
            else:
                running[message["id"]] = task = asyncio.create_task(in_turn(play, message))
                task.add_done_callback(partial(finish, message["id"]))
        _leaving.set()
        for task in running.values():
            task.cancel()
        await asyncio.gather(*running.values(), return_exceptions=True)


async def _with_judge_calls(play: Play, payload: str, episodes: list[str]) -> list[Outcome]:
    with keeping_ledger(episodes) as ledger:
        first, *others = await play(payload, episodes)
    outcomes = [replace(first, judge_calls=ledger.calls), *others]
    if ledger.problem:  # Scorers keep ledgers of their own, so this call was made in play.
        return [one if one.fatal else replace(one, agents=[], error=ledger.problem) for one in outcomes]
    return outcomes


async def _answer(play: Play, request: dict[str, Any], keys: Keys, channel: Channel) -> None:
    try:
        outcomes = await play(keys.reveal(request["payload"]), request["episodes"])
    except (Exception, SystemExit, asyncio.CancelledError) as error:
        failure = Outcome(error=describe(error), traceback=traceback.format_exc())
        outcomes = [failure] * len(request["episodes"])
    for outcome in outcomes:
        if outcome.traceback:
            print(outcome.traceback, file=sys.stderr)
    with suppress(BrokenPipeError):
        channel.send({"id": request["id"], "outcomes": [asdict(outcome) for outcome in outcomes]})
