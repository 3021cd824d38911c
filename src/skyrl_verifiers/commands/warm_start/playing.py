"""The episodes that a warm start plays: a teacher's, and first calls that show how an environment prompts a model."""

import asyncio
import copy
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import replace
from itertools import batched
from random import Random
from typing import Any

from skyrl_verifiers.config.schema import RunConfig
from skyrl_verifiers.data.tasks import Item, TaskDataset
from skyrl_verifiers.errors import UserError
from skyrl_verifiers.reporter import Reporter
from skyrl_verifiers.rollout.policy import Completion, ContextFull, ModelCall, SamplingSettings
from skyrl_verifiers.rollout.protocol import ChatRequest
from skyrl_verifiers.rollout.runner import Runner, episode_requests
from skyrl_verifiers.rollout.scores import commonest_failure
from skyrl_verifiers.rollout.server import ServerPolicy, request_settings
from skyrl_verifiers.rollout.server_client import FLAGS, SettingNames, address_of, connected
from skyrl_verifiers.runs.folder import RunFolder
from skyrl_verifiers.runs.rollouts import write_rollouts
from skyrl_verifiers.types import Episode

TEACHER = "warm_start.teacher"
KEYS = SettingNames(f"{TEACHER}.base_url", f"{TEACHER}.api_key_var")
# Episodes at once, and episodes after which they are saved.
CONCURRENCY, SAVED_TOGETHER = 32, 128


def play_teacher(cfg: RunConfig, tasks: TaskDataset, run: RunFolder, reporter: Reporter) -> None:
    """Its episodes go to `teacher/rollouts` as they come, since they are paid for."""
    teacher = cfg.warm_start.teacher
    assert teacher.base_url
    address = address_of(teacher.base_url, teacher.api_key_var, KEYS)
    rows = Random(cfg.trainer.seed).sample(range(len(tasks)), min(teacher.tasks, len(tasks)))
    cfg = copy.deepcopy(cfg)
    cfg.generator.eval_sampling_params.max_generate_length = teacher.max_tokens
    cfg.rollout = replace(cfg.rollout, max_concurrent=cfg.rollout.max_concurrent or CONCURRENCY)

    async def play() -> None:
        async with connected(address) as server:
            with reporter.progress(f"Asking {address.url}"):
                try:
                    name, listed = await server.model_name(teacher.model)
                    await server.try_out(settings := request_settings(name, cfg), listed, reporter)
                except UserError as error:  # It is worded for `skyvf eval`.
                    text = str(error).replace("--model", f"{TEACHER}.model").replace(FLAGS.url, KEYS.url)
                    raise UserError(text) from error
            policy = ServerPolicy(server, settings, cfg)
            async with _runner(cfg, run, reporter) as runner:
                for number, part in enumerate(batched(rows, SAVED_TOGETHER)):
                    label = f"The teacher plays ({number * SAVED_TOGETHER + len(part):,} of {len(rows):,} tasks)"
                    requests = episode_requests((tasks[row] for row in part), 1)
                    with _saved(run, number) as episodes:
                        await runner.play(requests, policy, label, ended=episodes.append)
                    if all(episode.failure for episode in episodes):
                        cause = f"{len(episodes)} of the teacher's episodes failed. {commonest_failure(episodes)}"
                        if not number:
                            raise UserError(f"All {cause}")
                        reporter.warn(f"The last {cause} It plays no more.")
                        return

    asyncio.run(play())


@contextmanager
def _saved(run: RunFolder, number: int) -> Iterator[list[Episode]]:
    """What is put in the list is written however the block ends."""
    episodes: list[Episode] = []
    try:
        yield episodes
    finally:
        if not all(episode.failure for episode in episodes):
            run.teacher.mkdir(exist_ok=True)
            write_rollouts(run.teacher / "rollouts", number, "teacher", episodes)


def first_requests(cfg: RunConfig, items: list[Item], run: RunFolder, reporter: Reporter) -> list[ChatRequest]:
    """How the environment first calls the model in each of these tasks. No model is asked."""
    listener = Listener(cfg.generator.chat_template_kwargs)
    cfg = copy.copy(cfg)
    cfg.rollout = replace(cfg.rollout, max_retries=0)

    async def play() -> None:
        async with _runner(cfg, run, Reporter()) as runner:
            episodes = await runner.play(episode_requests(items, 1), listener)
        if silent := [one for one in episodes if f"{one.group}_{one.sample}" not in listener.heard]:
            raise UserError(f"The warm start cannot see how a task begins. {commonest_failure(silent)}")

    with reporter.progress("Asking the environment for its prompts"):
        asyncio.run(play())
    return list(listener.heard.values())


class Listener:
    """A policy that notes each episode's first request, and ends the episode there."""

    def __init__(self, template_arguments: dict[str, Any]) -> None:
        self.params: SamplingSettings = {}
        self.template_arguments = template_arguments
        self.window: int | None = None
        self.heard: dict[str, ChatRequest] = {}

    async def complete(self, call: ModelCall) -> Completion:
        self.heard.setdefault(call.episode, call.request)
        raise ContextFull

    async def finish(self, episode: str) -> None:
        return None


@asynccontextmanager
async def _runner(cfg: RunConfig, run: RunFolder, reporter: Reporter) -> AsyncIterator[Runner]:
    run.logs.mkdir(exist_ok=True)
    with (run.logs / "environment.log").open("a", encoding="utf-8") as log:
        async with Runner(cfg.rollout, reporter, log, judge=cfg.judge) as runner:
            yield runner
