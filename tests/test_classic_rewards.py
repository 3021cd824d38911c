"""A classic environment's rewards are its own, and a failure of the machinery is never one of them."""

import asyncio
import functools
import json
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as LoopbackServer
from support.classic import scoring_for
from support.rollouts import rig_for

from skyrl_verifiers.commands.check.evidence import Evidence
from skyrl_verifiers.commands.check.findings import judge
from skyrl_verifiers.config.schema import RunConfig
from skyrl_verifiers.environments.process import inspecting
from skyrl_verifiers.runs.rollouts import read_rollouts, write_rollouts
from skyrl_verifiers.worker.replies import completion, error_body

NEWEST, OLDEST = "0.3.1", "0.1.3.post0"
ONE_TURN = {
    "a_0": ["no idea"],
    "a_1": ["sum = 2"],
    "a_2": ["down = 2"],
    "a_3": ["blip = 2"],
    "a_4": ["wrapped = 2"],
    "a_5": ["metric down = 2"],
    "a_6": ["no metric = 2"],
    "a_7": ["run raise ConnectionError"],
    "a_8": ["run raise SystemExit"],
}
GAMES = {
    "b_0": ["0.5", "skip", "1.25", "end = 2"],
    "b_1": ["break"] * 2,
    "b_2": ["bad cleanup"] * 2,
    "b_3": ["service times out"] * 2,
}
slow = pytest.mark.slow


@functools.cache
def installed(release):
    """The environment under a release, and the payload of its task."""
    with inspecting(environment := scoring_for(release)) as worker:
        return environment, json.loads(next(worker.tasks({}, ["train"])[1])["payload"])


@pytest.fixture(scope="module")
def play(tokenizer, tmp_path_factory):
    """Plays batches of scripts in one worker, and closes it."""

    async def play_batches(*batches, release=NEWEST, **args):
        (environment, task), episodes = installed(release), []
        log_file, outputs, sessions = tmp_path_factory.mktemp("log") / "log", [], []
        with log_file.open("a") as log:
            async with rig_for(tokenizer, environment, num_workers=1, max_retries=1) as rig:
                rig.generator._observer, rig.generator._worker_log = episodes.extend, log
                for scripts in batches:
                    outputs.append(await rig.generate(dict.fromkeys(scripts, task), scripts, args=args))
                    sessions += [call.session for call in rig.engine.calls]
        named = {f"{episode.group}_{episode.sample}": episode for episode in episodes}
        agents = {name: episode.trajectories[0] for name, episode in named.items() if episode.trajectories}
        return SimpleNamespace(
            release=release, episodes=named, agents=agents, outputs=outputs, sessions=sessions, log=log_file.read_text()
        )

    return play_batches


@pytest.fixture(scope="module", params=[NEWEST, *(pytest.param(one, marks=slow) for one in ("0.1.9.post3", OLDEST))])
def played(request, play):
    batches = [ONE_TURN] if request.param == OLDEST else [ONE_TURN, GAMES]
    return asyncio.run(play(*batches, release=request.param))


def test_an_error_that_the_reply_provoked_scores_0_and_is_trained_and_counted(played, tmp_path):
    assert [played.agents[name].reward for name in ("a_0", "a_1", "a_7", "a_8")] == [0.25, 1.25, 0.25, 0.25]
    assert all(played.outputs[0]["loss_masks"][0])
    assert played.agents["a_0"].metrics["correct"] == 0
    assert played.outputs[0]["rollout_metrics"]["rollout/num_reward_errors"] == 3
    write_rollouts(tmp_path, 1, "train", [played.episodes["a_0"], played.episodes["a_1"]])
    errors = [json.loads(row["reward_errors"]) for row in read_rollouts(tmp_path, 1, "train")]
    assert errors == [{"correct": "IndexError: list index out of range"}, {}]


def test_a_check_shows_such_errors(played):
    findings = judge(Evidence([played.episodes["a_0"], played.episodes["a_1"]]), RunConfig())
    (finding,) = (finding for finding in findings if finding.code == "reward_error")
    assert "'correct' raised on 1 of 2 episodes" in finding.message
    assert "IndexError" in finding.message


def test_an_outage_is_a_failure_however_it_is_wrapped_or_weighted(played):
    assert [name for name in ONE_TURN if played.episodes[name].failure] == ["a_2", "a_4", "a_5"]
    assert "'correct' raised ConnectionError: the grader is down" in played.episodes["a_2"].failure.cause


def test_a_failed_scorer_scores_the_same_transcript_again(played):
    assert played.agents["a_3"].reward == 1.25
    assert [len(played.episodes[name].retried) for name in ("a_1", "a_2", "a_3")] == [0, 1, 1]
    assert [played.sessions.count(name) for name in ONE_TURN] == [1] * len(ONE_TURN)


def test_a_metric_without_a_value_costs_no_episode(played):
    assert (played.agents["a_6"].reward, played.agents["a_1"].metrics["metric"]) == (1.25, 1)
    assert "metric" not in played.agents["a_6"].metrics


def test_dates_and_bytes_reach_the_reward_and_messages_pass_for_dicts(played):
    assert [played.agents["a_1"].metrics[name] for name in ("dated", "only_dicts")] == [1, 1]


def test_step_rewards_land_on_their_own_turns_and_clean_up_always_runs_once(played, tokenizer):
    assert played.agents["a_1"].turn_rewards == []  # The rubric's copy of the episode's reward is no step's own.
    if played.release == OLDEST:  # It has neither steps nor handlers.
        return
    output = played.outputs[1]
    ends = [place for place, token in enumerate(output["response_ids"][0]) if token == tokenizer.eos_token_id]
    ends = [place for place in ends if output["loss_masks"][0][place]]
    assert output["turn_rewards"][0] == list(zip(ends, [0.5, 0.0, 1.25, 1.25], strict=True))  # The rubric's last.
    assert output["rewards"][0] == 1.25

    causes = [played.episodes[name].failure.cause for name in ("b_1", "b_2", "b_3")]
    assert causes == [
        "RuntimeError: the game broke",
        "RuntimeError: the cleanup broke",
        "TimeoutError: the service is slow",
    ]
    expected = {"sum = 2": 1, "down = 2": 1, "break": 2, "bad cleanup": 2, "service times out": 2}
    for event in ("cleaned", "tidied") if played.release == NEWEST else ("cleaned",):
        assert {reply: played.log.count(f"<{event} {reply}>") for reply in expected} == expected
    assert (played.log.count("<torn down"), played.log.count("<torn down True>")) == (1, 1)


@slow
async def test_an_environments_own_time_limit_is_scored_and_a_long_teardown_ends(play):
    played = await play({"a_0": ["wait = 2"]}, seconds=5, teardown_seconds=7)
    assert (played.agents["a_0"].reward, played.agents["a_0"].stop_reason) == (1.25, "timeout")
    assert "<torn down True>" in played.log


@slow
async def test_steps_make_the_reward_of_an_environment_that_has_no_other(play):
    played = await play({"a_0": ["0.5", "2", "end"]}, kind="steps only")
    assert played.agents["a_0"].reward == 2.5
    assert [reward for _, reward in played.outputs[0]["turn_rewards"][0]] == [0.5, 2.0, 0.0]


@slow
async def test_a_group_function_errs_or_fails_for_its_whole_group(play):
    scripts = {"a_0": ["blip = 2"], "a_1": ["x = 3"], "b_0": ["no idea"], "b_1": ["x = 3"]}
    played = await play(scripts, kind="ranked")
    assert played.outputs[0]["rewards"] == [21, 31, 1, 1]
    assert sorted(played.sessions) == list(scripts)
    assert played.outputs[0]["rollout_metrics"]["rollout/num_reward_errors"] == 2


@slow
async def test_a_broken_or_stuck_math_pool_is_a_failure_and_is_replaced(play):
    answers = {"a_0": 2, "b_0": 7, "c_0": 8, "d_0": 2}
    played = await play(*({name: [f"\\boxed{{{answer}}}"]} for name, answer in answers.items()), kind="math")
    assert {name: agent.reward for name, agent in played.agents.items()} == {"a_0": 1, "b_0": 0, "d_0": 1}
    assert "BrokenProcessPool" in played.episodes["b_0"].retried[0].cause
    assert "TimeoutError" in played.episodes["c_0"].failure.cause


@asynccontextmanager
async def judge_server(seen):
    async def verdict(request):
        seen.append(question := (await request.json())["messages"][0]["content"])
        if "down" in question or ("blip" in question and seen.count(question) == 1):
            return web.json_response(error_body("Busy.", "busy"), status=503)
        if "rambling" in question:
            return web.json_response(error_body("Too long.", "context_length_exceeded"), status=400)
        return web.json_response(completion("judge", 1, {"role": "assistant", "content": "0.75"}, "stop", (1, 1)))

    app = web.Application()
    app.router.add_post("/v1/chat/completions", verdict)
    async with LoopbackServer(app) as server:
        yield str(server.make_url("/v1"))


@slow
async def test_a_judge_that_is_down_is_a_failure_even_if_the_reward_hides_it(play):
    async with judge_server(seen := []) as url:
        played = await play({"a_0": ["fine"], "a_1": ["blip"], "a_2": ["down"], "a_3": ["rambling"]}, judge=url)
    assert {name: agent.reward for name, agent in played.agents.items()} == {"a_0": 0.75, "a_1": 0.75, "a_3": 0}
    assert (len(seen), len(played.sessions)) == (6, 4)


async def test_a_trial_episode_does_not_call_the_judge():
    def trial(args):
        with inspecting(scoring_for(NEWEST), args=args) as worker:
            return worker.play_trial(args)

    async with judge_server(seen := []) as url:
        verdict = await asyncio.to_thread(trial, {"judge": url})
    assert (seen, verdict.problem) == ([], None)
