"""Score the scripted episodes with nothing but an environment and its own Verifiers. It runs in their virtualenv.

It reads a job as JSON on its standard input. It writes, for each round, the episodes of all the tasks in order.
It is given the tasks' prompts only, and finds the tasks themselves in the environment's datasets.
"""

import asyncio
import copy
import importlib.util
import itertools
import json
import os
import random
import re
import sys
import traceback
from collections.abc import Iterator
from importlib.metadata import version
from typing import Any

KEY_VARIABLE, MODEL, NUMBER = "CENSUS_POLICY_KEY", "census-policy-", "census_episode"

Row = dict[str, Any]


def seed(number: int | None) -> None:
    import numpy

    random.seed(number)
    numpy.random.seed(number)


def text_of(prompt: Any) -> str:
    """Without its images, which an exported prompt only names, and without the line breaks around them."""
    if not isinstance(prompt, list):
        return re.sub(r"\[image \w+ \w+\]|\n", "", prompt or "")
    parts = (json.loads(part) if isinstance(part, str) else part for part in prompt)
    return "".join(text_of(part.get("content") or part.get("text")) for part in parts)


def rows_of(env: Any) -> Iterator[Row]:
    for dataset in (env.get_dataset, env.get_eval_dataset):
        try:
            yield from dataset() or ()
        except ValueError:  # It has no such dataset.
            continue


def find_tasks(env: Any, prompts: list[Any]) -> list[Row]:
    """Tasks that share a prompt are taken in their order."""
    wanted, found = list(map(text_of, prompts)), {}
    for row in rows_of(env):
        text = text_of(row["prompt"])
        if places := [place for place, one in enumerate(wanted) if one == text and place not in found]:
            found[places[0]] = row
        if len(found) == len(wanted):
            return [found[place] for place in sorted(found)]
    raise LookupError("Loaded again, the environment has no task with one of the exported prompts.")


def number_episodes(env: Any) -> None:
    """A group has one model name. Adding each episode's number to it lets the server give each its own replies.

    Some releases start a group's episodes in any order, so each state is given its number too.
    """
    rollout, counter = env.rollout, itertools.count()

    async def numbered_rollout(*args: Any, **named: Any) -> Any:
        number = next(counter)

        def numbered(value: Any) -> Any:
            return f"{value}/{number}" if isinstance(value, str) and value.startswith(MODEL) else value

        ended = await rollout(*map(numbered, args), **{name: numbered(value) for name, value in named.items()})
        (ended[1] if isinstance(ended, tuple) else ended)[NUMBER] = number
        return ended

    env.rollout = numbered_rollout


async def play_group(env: Any, rows: list[Row], url: str, model: str) -> list[dict[str, Any]]:
    """For each episode, at least its number, its reward and its metrics."""
    import verifiers as vf
    from datasets import Dataset
    from openai import AsyncOpenAI

    release = tuple(map(int, re.findall(r"\d+", version("verifiers"))[:3]))
    if release >= (0, 1, 10):
        client = vf.ClientConfig(api_base_url=url, api_key_var=KEY_VARIABLE, max_retries=0)
        return await env.run_group(rows, client, model, dict(env.sampling_args), state_columns=[NUMBER])
    client = AsyncOpenAI(base_url=url, api_key="none", max_retries=0)
    if release >= (0, 1, 8):
        return (await env.generate(rows, client=client, model=model))["state"]
    outputs = await env.a_generate(Dataset.from_list(rows), client=client, model=model)
    return [
        {NUMBER: state[NUMBER], "reward": reward, "metrics": {name: one[at] for name, one in outputs.metrics.items()}}
        for at, (state, reward) in enumerate(zip(outputs.state, outputs.reward, strict=True))
    ]


def load(job: dict[str, Any]) -> tuple[Any, list[Row]]:
    """While no event loop runs, since an environment may run one of its own."""
    asyncio.set_event_loop(asyncio.new_event_loop())
    seed(0)  # An environment may draw its tasks as it loads, and they must be those that were exported.
    module = importlib.import_module(name := job["module"])
    module = module if hasattr(module, "load_environment") else importlib.import_module(f"{name}.{name}")
    env = module.load_environment(**job["args"])
    tasks = find_tasks(env, job["prompts"])
    seed(None)
    number_episodes(env)
    return env, tasks


async def play_round(job: dict[str, Any], number: int, env: Any, tasks: list[Row]) -> list[dict[str, Any]]:
    played = []
    for place, task in enumerate(tasks):
        rows = [copy.deepcopy(task) for _ in range(job["episodes"])]
        played += await play_group(env, rows, job["url"], f"{MODEL}{number}-{place}")
    played.sort(key=lambda one: one[NUMBER])
    return [{"reward": float(one["reward"]), "metrics": one["metrics"], "error": one.get("error")} for one in played]


def borrow_sandboxes(job: dict[str, Any]) -> None:
    """All that the reference shares with our worker: local sandboxes, and any writable copy of the environment."""
    spec = importlib.util.spec_from_file_location("skyrl_verifiers", job["package"])
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])
    from skyrl_verifiers.worker.sandbox.prime_internals import use_sandboxes
    from skyrl_verifiers.worker.writable import prefer_copies

    prefer_copies()
    use_sandboxes(job["sandbox"], [job["module"]])


def play_rounds(job: dict[str, Any]) -> list[list[dict[str, Any]]]:
    borrow_sandboxes(job)
    return [asyncio.run(play_round(job, number, *load(job))) for number in range(job["rounds"])]


if __name__ == "__main__":
    os.environ[KEY_VARIABLE] = "none"
    with os.fdopen(os.dup(1), "w") as answer:
        os.dup2(2, 1)  # Environments print.
        try:
            found = {"rounds": play_rounds(json.load(sys.stdin))}
        except Exception as error:
            traceback.print_exc()
            found = {"error": f"{type(error).__name__}: {error}"}
        json.dump(found, answer, default=str)
    sys.stdout.flush()
    os._exit(0)  # An environment's threads may never end.
