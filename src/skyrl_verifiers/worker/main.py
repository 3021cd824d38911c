"""Read the job from the parent, do it, and exit."""

import asyncio
import hashlib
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
from dataclasses import asdict
from typing import Any

from skyrl_verifiers.errors import UserError, describe
from skyrl_verifiers.worker.adapter import Adapter, Play
from skyrl_verifiers.worker.loading import import_environment, with_secrets
from skyrl_verifiers.worker.wire import GATEWAY_KEY_VARIABLE, Channel, Outcome

SHUTDOWN_SECONDS = 5

Inbox = queue.SimpleQueue[dict[str, Any] | None]


def main() -> None:
    channel = Channel()
    job = channel.receive()
    if job is None:
        return
    inbox = Inbox()
    threading.Thread(target=_listen, args=(channel, inbox), daemon=True).start()
    try:
        _do(job, channel, inbox)
    except BrokenPipeError:
        pass  # The parent has all the tasks that it wants.
    except BaseException as error:  # An environment may also call sys.exit().
        traceback.print_exc()
        with suppress(BrokenPipeError):
            channel.send({"error": _explain(error), "type": type(error).__name__})
    sys.stdout.flush()
    os._exit(0)  # Threads that the environment started must not keep the process alive.


def _listen(channel: Channel, inbox: Inbox) -> None:
    """Pass on the parent's messages. Once it has gone, end this process even if the environment is stuck."""
    while (message := channel.receive()) is not None:
        inbox.put(message)
    inbox.put(None)
    time.sleep(SHUTDOWN_SECONDS)
    os.killpg(os.getpid(), signal.SIGKILL)


def _explain(error: BaseException) -> str:
    if isinstance(error, UserError):
        return str(error)
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith("<")]
    return f"{describe(error)} ({frames[-1].filename}, line {frames[-1].lineno})"


def _do(job: dict[str, Any], channel: Channel, inbox: Inbox) -> None:
    if job["op"] == "tasks":
        _seed(job["seed"])
    module, adapter = import_environment(job["modules"])
    if job["op"] == "describe":
        channel.send({"module": module, "verifiers": importlib.metadata.version("verifiers"), **adapter.describe()})
    elif job["op"] == "tasks":
        _send_tasks(adapter, job, channel)
    else:
        os.environ[GATEWAY_KEY_VARIABLE] = job["secret"]
        asyncio.run(_serve(adapter, job, channel, inbox))


def _seed(seed: int) -> None:
    """Make environments that draw from the global generators repeat themselves."""
    import numpy

    random.seed(seed)
    numpy.random.seed(seed % 2**32)


def _send_tasks(adapter: Adapter, job: dict[str, Any], channel: Channel) -> None:
    source = adapter.tasks(with_secrets(job["args"]))
    channel.send({"infinite": source.infinite})
    for task in source.tasks:
        task_id = hashlib.sha256(json.dumps(task.content, sort_keys=True).encode()).hexdigest()
        channel.send({"prompt": task.prompt, "task_id": task_id, "payload": json.dumps(task.payload)})
    channel.send({"end": True})


async def _serve(adapter: Adapter, job: dict[str, Any], channel: Channel, inbox: Inbox) -> None:
    loop = asyncio.get_running_loop()
    messages: asyncio.Queue[dict[str, Any] | None] = asyncio.Queue()

    def relay() -> None:
        while not loop.is_closed():
            loop.call_soon_threadsafe(messages.put_nowait, inbox.get())

    running: dict[int, asyncio.Task[None]] = {}

    def start(play: Play, request: dict[str, Any]) -> None:
        running[request["id"]] = task = asyncio.create_task(_answer(play, request, channel))
        task.add_done_callback(lambda _: running.pop(request["id"]))

    async with adapter.serving(with_secrets(job["args"]), job["base_url"], job["allow_code"]) as play:
        threading.Thread(target=relay, daemon=True).start()
        channel.send({"ready": True})
        while (message := await messages.get()) is not None:
            if not message.get("cancel"):
                start(play, message)
                continue
            if message["id"] in running:
                running[message["id"]].cancel()
            channel.send({"id": message["id"], "cancelled": True})
        for task in running.values():
            task.cancel()
        await asyncio.gather(*running.values(), return_exceptions=True)


async def _answer(play: Play, request: dict[str, Any], channel: Channel) -> None:
    try:
        outcomes = await play(request["payload"], request["episodes"])
    except (Exception, SystemExit, asyncio.CancelledError) as error:
        failure = Outcome(error=describe(error), traceback=traceback.format_exc())
        outcomes = [failure] * len(request["episodes"])
    with suppress(BrokenPipeError):
        channel.send({"id": request["id"], "outcomes": [asdict(outcome) for outcome in outcomes]})
