"""Play what a check judges: the first groups that training would draw, and the players of the audit."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field, replace

from skyrl_verifiers.commands.check.answers import FORMS, answer_in, best_form, in_form, wrong_answers
from skyrl_verifiers.commands.check.budget import share_cut, turns_of
from skyrl_verifiers.commands.check.evidence import ANSWER, Evidence, Played, attempt_of, replies_in
from skyrl_verifiers.commands.check.findings import ENOUGH_GROUPS, needs_answers, needs_more_groups
from skyrl_verifiers.commands.check.scripts import PLAYERS, repeating, trivial_scripts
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
from skyrl_verifiers.types import Episode, Failure, Task

# If so many replies are cut off, a few tasks are played again with more room.
OFTEN_CUT = 0.1
ROOMY_TASKS, ROOMY_SAMPLES = 8, 2
ROOMY_FACTOR, LEAST_ROOMY_LIMIT, MOST_ADDED_TOKENS = 4, 64, 1024
# The form in which the reward reads an answer is looked for on so many tasks.
FORM_TASKS = 8


@dataclass(frozen=True)
class Rehearsal:
    inputs: RunInputs
    runner: Runner
    engine: Engine
    reporter: Reporter
    workers: ExitStack
    _extras: dict[tuple[str, str], Extras] = field(default_factory=dict)

    async def of(self, source: str, groups: int) -> Evidence:
        """Of one environment of the run."""
        evidence, items = Evidence(), list(itertools.islice(_draws(self.inputs, source), max(groups, ENOUGH_GROUPS)))
        await self._play_groups(evidence, items[:groups], "Playing")
        if groups < ENOUGH_GROUPS and needs_more_groups(evidence, self.inputs.cfg):
            await self._play_groups(evidence, items[groups:], "Playing more groups, to be sure")
        if needs_answers(evidence, self.inputs.cfg):
            await self._play_answers(evidence, items)
        return evidence

    async def _play_groups(self, evidence: Evidence, items: list[Item], label: str) -> None:
        samples = self.inputs.cfg.generator.n_samples_per_prompt
        episodes = await self._play(items, samples, await self.engine.policy(), label)
        evidence.episodes += episodes
        if all(episode.failure for episode in episodes):
            return
        if evidence.roomy_limit is None and share_cut(turns_of(evidence.episodes)) >= OFTEN_CUT:
            await self._play_with_room(evidence, items[:ROOMY_TASKS])
        # Against itself, a trivial player says nothing of the reward.
        if all(len(episode.trajectories) <= 1 for episode in episodes):
            scored = [episode for episode in episodes if episode.trajectories]
            await self._play_scripts(evidence, items, scored)
            if evidence.broken_baselines is None:
                try:
                    self._play_baselines(evidence, {task_key(one): one.task for one in scored})
                except WorkerError as error:
                    evidence.broken_baselines = error.cause

    async def _play(self, items: list[Item], samples: int, policy: Policy, label: str) -> list[Episode]:
        zero_cut_off = self.inputs.cfg.generator.zero_reward_on_non_stop
        return await self.runner.play(episode_requests(items, samples), policy, label, zero_cut_off)

    def _play_baselines(self, evidence: Evidence, tasks: dict[TaskKey, Task]) -> None:
        with self.reporter.progress("Playing any baselines"):
            for key, task in tasks.items():
                if (worker := (task.environment, task.env_args)) not in self._extras:
                    self._extras[worker] = self.workers.enter_context(extras_of(task, self.reporter))
                evidence.can_mutate = self._extras[worker].can_mutate
                for name in self._extras[worker].baselines:
                    episode = self._extras[worker].play(name, task)
                    replies = replies_in(episode.messages)
                    # With the token that ends the turn.
                    lengths = [len(self.inputs.tokenizer.encode(one, add_special_tokens=False)) + 1 for one in replies]
                    evidence.baselines[name][key] = Played(episode.reward, episode.metrics, replies, sum(lengths))
                    if name == ORACLE:
                        evidence.oracle_tokens = max(evidence.oracle_tokens, *lengths)

    async def _play_with_room(self, evidence: Evidence, items: list[Item]) -> None:
        usual = self.inputs.cfg.generator.sampling_params.max_generate_length
        evidence.roomy_limit = limit = max(LEAST_ROOMY_LIMIT, min(ROOMY_FACTOR * usual, usual + MOST_ADDED_TOKENS))
        renamed = [item | {"uid": f"roomy.{item['uid']}"} for item in items]
        label = f"Playing with replies of up to {limit} tokens"
        policy = await self.engine.policy(overrides={"max_tokens": limit})
        evidence.roomy_episodes = await self._play(renamed, ROOMY_SAMPLES, policy, label)

    async def _play_scripts(self, evidence: Evidence, items: list[Item], scored: list[Episode]) -> None:
        best = {key: max(played, key=reward_of) for key, played in by_task(scored, lambda episode: episode).items()}
        if evidence.fixed_reply is None:
            evidence.fixed_reply = max(scored, key=reward_of).turns[-1].token_ids
        longest = max(len(turn.token_ids) for turn in turns_of(evidence.episodes))
        length = max(1, min(self.inputs.cfg.generator.sampling_params.max_generate_length - 1, 2 * longest))
        audited: list[Item] = []
        scripts: list[Script] = []
        for item in items:
            if (own := best.pop(_key(item), None)) is None:
                continue
            audited.append(item)
            trivial = trivial_scripts(self.inputs.tokenizer, item["prompt"], evidence.fixed_reply, length)
            scripts += [*trivial.values(), [turn.token_ids for turn in own.turns]]
        for episode in await self._play_scripted("audit", audited, scripts, "Auditing the reward"):
            evidence.scripted[PLAYERS[episode.sample]].append(episode)

    async def _play_answers(self, evidence: Evidence, items: list[Item]) -> None:
        tasks = {task_key(episode): episode.task for episode in evidence.episodes if episode.trajectories}
        answers = {key: answer for key, task in tasks.items() if (answer := answer_in(task.payload))}
        items = list({_key(item): item for item in items if _key(item) in answers}.values())
        if not items:
            return
        right = [answers[_key(item)] for item in items]
        pairs = list(zip(right, wrong_answers(right), strict=True))

        async def play(name: str, form: int, replies: list[tuple[str, ...]]) -> dict[TaskKey, list[Played]]:
            chosen = items[: len(replies)]
            scripts = [
                repeating(self.inputs.tokenizer, in_form(form, reply, item["prompt"]))
                for item, own in zip(chosen, replies, strict=True)
                for reply in own
            ]
            return by_task(await self._play_scripted(name, chosen, scripts, "Playing the tasks' answers"), attempt_of)

        rewards: dict[int, list[tuple[float, float]]] = defaultdict(list)
        for form in FORMS:
            for both in (await play(f"form{form}", form, [*pairs[:FORM_TASKS]])).values():
                if len(both) == 2:
                    rewards[form].append((both[0].reward, both[1].reward))
        if (best := best_form(rewards)) is None:
            evidence.answers_unread = True
        elif played := await play("answer", best, [(answer,) for answer in right]):
            evidence.baselines[ANSWER] = {key: one for key, (one,) in played.items()}

    async def _play_scripted(self, name: str, items: list[Item], scripts: list[Script], label: str) -> list[Episode]:
        """Each item is a group, and takes an equal number of the scripts in turn."""
        items, samples = [item | {"uid": f"{name}.{item['uid']}"} for item in items], len(scripts) // len(items)
        names = [request.name for request in episode_requests(items, samples)]
        model = await self.engine.policy()
        policy = ScriptPolicy(model.rules, model.params, dict(zip(names, scripts, strict=True)))
        return [_if_own(episode) for episode in await self._play(items, samples, policy, label)]


def _key(item: Item) -> TaskKey:
    return item["env_extras"]["data_source"], item["env_extras"]["verifiers"]["task_id"]


def _if_own(episode: Episode) -> Episode:
    """An environment that plays more rollouts than it keeps may have put another player's in this one's place."""
    rows = [row for trajectory in episode.trajectories for row in trajectory.rows]
    own = [turn.prompt_ids + turn.token_ids for turn in episode.turns]
    if all(row.prompt_ids + row.response_ids in own for row in rows):
        return episode
    return replace(episode, trajectories=[], failure=Failure("It keeps another rollout instead."))


def _draws(inputs: RunInputs, source: str) -> Iterator[Item]:
    """With one environment and no curriculum, these are the groups that training begins with."""
    tasks = inputs.data.train
    rows = [row for row, name in enumerate(tasks.table["data_source"].to_pylist()) if name == source]
    for epoch, place in epoch_draws(len(rows), len(rows), [inputs.cfg.trainer.seed % 2**32]):
        yield tasks[rows[place]] | {"uid": f"{epoch}.{rows[place]}"}
