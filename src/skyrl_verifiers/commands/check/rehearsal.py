"""Play what a check judges: the first groups that training would draw, and the players of the audit."""

import itertools
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from statistics import fmean

from skyrl_verifiers.commands.check.evidence import Call, Evidence, Played
from skyrl_verifiers.commands.check.scripts import PLAYERS, trivial_scripts
from skyrl_verifiers.data.order import epoch_draws
from skyrl_verifiers.data.tasks import Item
from skyrl_verifiers.environments.process import WorkerError
from skyrl_verifiers.reporter import Reporter
from skyrl_verifiers.rollout.engine import Engine
from skyrl_verifiers.rollout.extras import ORACLE, Extras, extras_of
from skyrl_verifiers.rollout.policy import Policy
from skyrl_verifiers.rollout.runner import Runner, episode_requests
from skyrl_verifiers.rollout.scores import TaskKey, by_task, reward_of, task_key
from skyrl_verifiers.rollout.script import Script, ScriptPolicy
from skyrl_verifiers.runs.inputs import RunInputs
from skyrl_verifiers.types import Episode, Message, Task

# If so many replies are cut off, a few tasks are played again with more room.
OFTEN_CUT = 0.1
ROOMY_TASKS, ROOMY_SAMPLES = 8, 2
ROOMY_FACTOR, LEAST_ROOMY_LIMIT, MOST_ADDED_TOKENS = 4, 64, 1024


@dataclass(frozen=True)
class Stage:
    """What the rehearsals of a run's environments share."""

    inputs: RunInputs
    runner: Runner
    engine: Engine
    reporter: Reporter
    workers: ExitStack
    _extras: dict[tuple[str, str], Extras] = field(default_factory=dict)

    def extras(self, task: Task) -> Extras:
        key = task.environment, task.env_args
        if key not in self._extras:
            self._extras[key] = self.workers.enter_context(extras_of(task, self.reporter))
        return self._extras[key]


class Rehearsal:
    """Of one environment of the run."""

    def __init__(self, stage: Stage, source: str) -> None:
        inputs = stage.inputs
        self._stage, self._inputs, self._engine = stage, inputs, stage.engine
        self._draws = _draws(inputs, source)
        self._limit = inputs.cfg.generator.sampling_params.max_generate_length
        self._fixed: list[int] | None = None
        self.evidence = Evidence()
        self.groups = 0

    async def play_up_to(self, groups: int) -> None:
        evidence, items = self.evidence, list(itertools.islice(self._draws, groups - self.groups))
        label = "Playing more groups, to be sure" if self.groups else "Playing"
        self.groups = groups
        episodes = await self._play(
            items, self._inputs.cfg.generator.n_samples_per_prompt, await self._engine.policy(), label
        )
        evidence.episodes += episodes
        evidence.calls += _calls(episodes)
        if all(episode.failure for episode in episodes):
            return
        if evidence.roomy_limit is None and fmean(call.cut for call in evidence.calls) >= OFTEN_CUT:
            await self._play_with_room(items[:ROOMY_TASKS])
        # Against itself, a trivial player says nothing of the reward.
        if all(len(episode.trajectories) <= 1 for episode in episodes):
            scored = [episode for episode in episodes if episode.trajectories]
            await self._play_scripts(items, scored)
            if evidence.broken_baselines is None:
                try:
                    self._play_baselines({task_key(one): one.task for one in scored})
                except WorkerError as error:
                    evidence.broken_baselines = error.cause

    async def _play(self, items: list[Item], samples: int, policy: Policy, label: str) -> list[Episode]:
        zero_cut_off = self._inputs.cfg.generator.zero_reward_on_non_stop
        return await self._stage.runner.play(episode_requests(items, samples), policy, label, zero_cut_off)

    def _play_baselines(self, tasks: dict[TaskKey, Task]) -> None:
        evidence, tokenizer = self.evidence, self._inputs.tokenizer
        with self._stage.reporter.progress("Playing any baselines"):
            for key, task in tasks.items():
                extras = self._stage.extras(task)
                for name in extras.baselines:
                    episode = extras.play(name, task)
                    replies = replies_in(episode.messages)
                    # With the token that ends the turn.
                    lengths = [len(tokenizer.encode(text, add_special_tokens=False)) + 1 for text in replies]
                    evidence.baselines[name][key] = Played(episode.reward, episode.metrics, replies, sum(lengths))
                    if name == ORACLE:
                        evidence.oracle_tokens = max(evidence.oracle_tokens, *lengths)

    async def _play_with_room(self, items: list[Item]) -> None:
        evidence = self.evidence
        limit = max(LEAST_ROOMY_LIMIT, min(ROOMY_FACTOR * self._limit, self._limit + MOST_ADDED_TOKENS))
        renamed = [item | {"uid": f"roomy.{item['uid']}"} for item in items]
        label = f"Playing with replies of up to {limit} tokens"
        evidence.roomy_limit = limit
        policy = await self._engine.policy(overrides={"max_tokens": limit})
        evidence.roomy_episodes = await self._play(renamed, ROOMY_SAMPLES, policy, label)
        evidence.roomy_calls = _calls(evidence.roomy_episodes)

    async def _play_scripts(self, items: list[Item], scored: list[Episode]) -> None:
        evidence = self.evidence
        best = {key: max(played, key=reward_of) for key, played in by_task(scored, lambda episode: episode).items()}
        if self._fixed is None:  # The model's own, so that it has any format that the reward asks for.
            self._fixed = max(scored, key=reward_of).turns[-1].token_ids
        length = max(1, min(self._limit - 1, 2 * max(len(call.ids) for call in evidence.calls)))
        audited: list[Item] = []
        scripts: list[Script] = []
        for item in items:
            extras = item["env_extras"]
            if (own := best.pop((extras["data_source"], extras["verifiers"]["task_id"]), None)) is None:
                continue
            audited.append(item | {"uid": f"audit.{item['uid']}"})
            trivial = trivial_scripts(self._inputs.tokenizer, item["prompt"], self._fixed, length)
            scripts += [*trivial.values(), [turn.token_ids for turn in own.turns]]
        names = [request.name for request in episode_requests(audited, len(PLAYERS))]
        model = await self._engine.policy()
        policy = ScriptPolicy(model.rules, model.params, dict(zip(names, scripts, strict=True)))
        for episode in await self._play(audited, len(PLAYERS), policy, "Auditing the reward"):
            evidence.scripted[PLAYERS[episode.sample]].append(episode)


def _calls(episodes: list[Episode]) -> list[Call]:
    turns = (turn for episode in episodes for turn in episode.turns)
    return [Call(len(turn.prompt_ids), turn.token_ids, turn.finish_reason != "stop") for turn in turns]


def replies_in(messages: list[Message]) -> list[str]:
    return [message["content"] for message in messages if message["role"] == "assistant"]


def _draws(inputs: RunInputs, source: str) -> Iterator[Item]:
    """With one environment and no curriculum, these are the groups that training begins with."""
    tasks = inputs.data.train
    rows = [row for row, name in enumerate(tasks.table["data_source"].to_pylist()) if name == source]
    for epoch, place in epoch_draws(len(rows), len(rows), [inputs.cfg.trainer.seed % 2**32]):
        yield tasks[rows[place]] | {"uid": f"{epoch}.{rows[place]}"}
