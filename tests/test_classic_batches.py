"""Classic environments that replace `run_group` or another batch method, under real Verifiers releases."""

import json

import pytest
from support.classic import OTHERS, beside_game
from support.engine import Say, sampled_tokens, trained_tokens
from support.hub import local_hub
from support.packages import write_package
from support.rollouts import rig_for

from skyrl_verifiers.environments.install import install
from skyrl_verifiers.environments.store import Store
from skyrl_verifiers.reporter import Reporter

pytestmark = pytest.mark.slow
METHODS = [
    ("0.3.1", {"method": "run_group"}),
    ("0.3.1", {"method": "_run_group_states"}),
    ("0.3.1", {"method": "generate"}),
    ("0.3.1", {"method": "run_group", "grouped": True}),
    ("0.1.9.post3", {"method": "run_group"}),
    ("0.1.9.post3", {"method": "generate"}),
    ("0.1.7.post0", {"method": "a_generate"}),
    ("0.1.3.post0", {"method": "a_generate"}),
]


@pytest.mark.parametrize(("release", "args"), METHODS, ids=str)
async def test_its_rewards_reach_the_right_tokens_and_a_failure_is_none(tokenizer, release, args):
    async with rig_for(tokenizer, beside_game(release, "batches"), max_retries=0) as rig:

        async def play(plan, *scripts):
            """For each episode, its reply and its reward, or the cause of its failure."""
            row = {"prompt": [{"role": "user", "content": "Say"}], "answer": plan, "example_id": 7}
            rig.engine.play({f"g_{sample}": script for sample, script in enumerate(scripts)})
            batch = rig.batch({f"g_{sample}": row for sample in range(len(scripts))}, args=args)
            episodes = await rig.generator.play(batch, None)
            trained = trained_tokens(rig.generator.output(episodes))
            assert trained <= sampled_tokens(rig.engine.calls)
            return [
                one.failure.cause if one.failure else (said(one.trajectories[0]), one.trajectories[0].reward)
                for one in episodes
            ]

        def said(trajectory):
            (row,) = trajectory.rows
            return tokenizer.decode(row.response_ids[:-1])

        assert await play("rank", ["bb"], ["a"], ["ccc"]) == [("bb", 102), ("a", 1), ("ccc", 203)]
        assert await play("ask", ["hint", "bb"], ["a"]) == [("bb", 102), ("a", 1)]
        first, dropped, last = await play("repeat", ["bb"], ["a"], ["ccc"])
        assert (first, "gave this episode no reward" in dropped, last) == (("bb", 102), True, ("ccc", 203))
        # Both that are kept were played under the first episode's id.
        best = await play("twice as many", ["dddd", "ccc"], ["a", "bb"])
        assert sorted(best) == [("ccc", 203), ("dddd", 304)]
        assert await play("remember", ["a"]) == [("a", 1)]
        if release == "0.3.1":  # Its rubrics clean up, once for each of these rollouts.
            assert await play("count", ["a"]) == [("a", 14)]

        for plan, script, phrase in [
            ("rank", [Say([], status=500)], "engine"),  # The method catches this, and plays again.
            ("rank", ["crash"], "the scorer broke"),
            ("nan", ["a"], "not a finite number"),
            ("remember", ["a"], "a new call of `self.rollout`"),
        ]:
            assert [phrase in cause for cause in await play(plan, ["bb"], script)] == [True, True]


def test_a_release_that_calls_the_method_is_chosen_and_if_none_may_be_the_user_is_told(skyvf, home, monkeypatch):
    with local_hub() as hub:
        monkeypatch.setenv("PRIME_API_BASE_URL", hub.url)
        hub.publish("ann/ranking", OTHERS["batches.py"], day="2025-10-01")
        assert install(Store(), "ann/ranking", Reporter()).verifiers == "0.1.5.post0"
    pinned = write_package(home / "pinned", "pinned", OTHERS["batches.py"], ["verifiers==0.3.1"])
    result = skyvf("install", pinned)
    assert (result.returncode, "does not call Ranking.a_generate" in " ".join(result.stderr.split())) == (0, True)


def test_a_check_does_not_take_one_players_reward_for_anothers(skyvf, home, tiny_model):
    source = OTHERS["batches.py"].replace('"rank"', '"twice as many"').replace('= "a_generate"', '= "run_group"')
    folder = write_package(home / "best", "best-half", source, ["verifiers==0.3.1"])
    settings = (f"trainer.policy.model.path={tiny_model}", "generator.sampling_params.max_generate_length=4")
    result = skyvf("check", folder, "--json", *settings, "generator.n_samples_per_prompt=2")
    lines = {line["player"]: line for line in json.loads(result.stdout)["audit"]}
    assert (lines["empty"]["reward"], lines["long_junk"]["failed"]) == (None, 0)
