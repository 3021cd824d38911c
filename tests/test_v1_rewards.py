"""What v1 reports as an error is a failure, and a failed scorer gets the same transcript again."""

import asyncio
import json

import pytest
from support.packages import ROOT, write_package
from support.rollouts import rig_for

from skyrl_verifiers.environments.install import install
from skyrl_verifiers.environments.process import inspecting
from skyrl_verifiers.environments.store import Store
from skyrl_verifiers.reporter import Reporter

SOURCE = (ROOT / "tests/envs/v1_scoring.py").read_text()
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def play(tmp_path_factory, tokenizer):
    folder = write_package(tmp_path_factory.mktemp("scoring"), "v1-scoring", SOURCE)
    environment = install(Store(), str(folder), Reporter())
    with inspecting(environment) as worker:
        task = json.loads(next(worker.tasks({}, ["train"])[1])["payload"])

    async def play_scripts(scripts_of, **timeout):
        episodes = []
        async with rig_for(tokenizer, environment, num_workers=1) as rig:
            rig.generator._observer, scripts = episodes.extend, scripts_of(rig.engine)
            output = await rig.generate(dict.fromkeys(scripts, task), scripts, args={"player": {"timeout": timeout}})
            return episodes, output, rig.engine.calls

    return play_scripts


@pytest.fixture(scope="module")
def played(play):
    replies = ["fine", "blip", "nan", "hang", "late blip", "broken"]
    return asyncio.run(play(lambda _: {f"a_{number}": [reply] for number, reply in enumerate(replies)}, scoring=2))


def test_a_failed_scorer_scores_the_same_transcript_again(played):
    episodes, output, calls = played
    assert (output["rewards"][:5], output["stop_reasons"]) == ([1, 1, 1, 1, 2], ["stop"] * 5 + ["error"])
    assert [len(episode.retried) for episode in episodes] == [0, 1, 1, 1, 1, 2]
    assert "the scorer broke" in episodes[-1].failure.cause
    assert len(calls) == len(episodes)


def test_values_that_json_lacks_reach_the_reward_unchanged(played):
    assert played[1]["rollout_metrics"]["environment/intact/mean"] == 1


async def test_the_time_limit_of_the_policys_agent_is_scored(play):
    _, output, _ = await play(lambda engine: {"a_0": ["go on", engine.say("late", delay=600)]}, rollout=5)
    assert (output["rewards"], output["stop_reasons"]) == ([1], ["timeout"])
