"""Classic environments under real Verifiers releases, through the same gateway as v1 ones."""

import json
import random

import pyarrow.parquet as pq
import pytest
from support.engine import Say, sampled_tokens, trained_tokens
from support.hub import local_hub
from support.packages import ROOT, assert_refused, contents, write_package
from support.rollouts import rig_for

from skyrl_verifiers.reporter import Reporter
from skyrl_verifiers.store.install import install
from skyrl_verifiers.store.store import Store

GAME = (ROOT / "tests/envs/classic_game.py").read_text()
RELEASES = [
    "0.3.1",
    *(pytest.param(v, marks=pytest.mark.slow) for v in ("0.1.14", "0.1.9.post3", "0.1.7.post0", "0.1.3.post0")),
]


@pytest.fixture(scope="module", params=RELEASES)
def game(request, tmp_path_factory):
    folder = write_package(tmp_path_factory.mktemp("classic"), "classic-game", GAME)
    return install(Store(), str(folder), Reporter(), request.param)


def row(answer):
    prompt = [{"role": "user", "content": f"Question {answer}"}]
    return {"prompt": prompt, "answer": answer, "info": {"tag": "kept"}, "example_id": 0}


def rows_for(environment, scripts):
    task = {"task": "default"} if environment.verifiers.startswith("0.1.") and environment.verifiers != "0.1.14" else {}
    return {name: row(int(name[0])) | task for name in scripts}


async def test_a_shuffled_batch_is_exact_and_a_fault_costs_only_its_own_episode(game, tokenizer):
    letters = [tokenizer.encode(letter)[0] for letter in "hello"]
    scripts = {
        "9_1": [Say([*letters, 2]), "abc"],
        "2_0": ["fine", "crash"],
        "9_0": [Say([2]), Say([2])],
        "2_1": ["flood"],
        "2_2": ["break"],
        "2_3": ["fine", Say([], status=500)],
    }
    async with rig_for(tokenizer, game) as rig:
        output = await rig.generate(rows_for(game, scripts), scripts)
    assert output["stop_reasons"] == ["stop", "error", "stop", "length", "error", "error"]
    assert output["rewards"] == pytest.approx([9.3, 2.5, 9.0, 2.5, 2.5, 2.5])
    assert trained_tokens(output) == sampled_tokens(c for c in rig.engine.calls if c.session in ("9_0", "9_1", "2_1"))
    assert output["rollout_metrics"]["environment/exact/mean"] == pytest.approx((9.3 + 9 + 2.5) / 3)


async def test_tools_are_called_and_a_bad_call_is_scored(game, tokenizer):
    good = '<tool_call>{"name": "add", "arguments": {"b":3,  "a":2}}</tool_call>'
    scripts = {"1_0": [good, "Done"], "1_1": ['<tool_call>{"name": "add", "argum', "Oops!"]}
    async with rig_for(tokenizer, game) as rig:
        output = await rig.generate(rows_for(game, scripts), scripts, args={"tools": True})
    rig.assert_exact(output)
    assert "sum=5" in rig.text(output, 0)
    assert output["rewards"] == pytest.approx([1.4, 1.5])


@pytest.mark.parametrize("game", ["0.3.1"], indirect=True)
async def test_a_group_is_scored_together_and_fails_together(game, tokenizer):
    scripts = {"1_0": ["x", "a"], "2_0": ["x", "abcd"], "1_1": ["x", "ab"], "3_0": ["break"], "3_1": ["x", "a"]}
    async with rig_for(tokenizer, game, max_concurrent=1) as rig:
        output = await rig.generate(rows_for(game, scripts), scripts, args={"compare": True})
    assert output["rewards"][:3] == pytest.approx([1.1, 102.4, 101.2])
    assert output["stop_reasons"][3:] == ["error", "error"]


@pytest.mark.parametrize("game", ["0.3.1"], indirect=True)
async def test_a_fault_in_disguise_is_not_a_reward(game, tokenizer):
    call = '<tool_call>{"name": "add", "arguments": {"a": %s, "b": 1}}</tool_call>'
    # A dead sandbox, a scorer's error that the rubric clamps away, and a mistake of the policy's own.
    scripts = {"1_0": [call % "-1"], "2_0": ["crash"], "3_0": [call % "null"]}
    async with rig_for(tokenizer, game) as rig:
        output = await rig.generate(rows_for(game, scripts), scripts, args={"stops": True})
    assert output["stop_reasons"] == ["error", "error", "stop"]


@pytest.mark.parametrize("game", ["0.3.1"], indirect=True)
def test_only_datasets_that_really_exist_are_used(game, skyvf, tmp_path):
    def prepare(*flags, **args):
        return skyvf("prepare", game.id, "--output-dir", tmp_path, "--env-args", json.dumps(args), *flags)

    def answers(name):
        return [json.loads(row["payload"])["answer"] for row in pq.read_table(tmp_path / name)["verifiers"].to_pylist()]

    assert "Left out 1 training task" in prepare().stderr
    assert (answers("train.parquet"), answers("validation.parquet")) == ([0, 1, 2, 3, 4], [5, 6])
    assert prepare(evaluation=0).returncode == 0
    assert sorted(answers("train.parquet") + answers("validation.parquet")) == list(range(6))
    assert_refused(prepare(train=0), "only an evaluation dataset", "--train-split eval")
    assert prepare("--train-split", "eval", train=0, evaluation=5).returncode == 0
    assert (len(answers("train.parquet")), len(answers("validation.parquet"))) == (4, 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ending", "phrase"),
    [
        ("def load_environment(level): ...", "needs the argument 'level'"),
        ("def load_environment(): return __import__('os').environ['JUDGE_API_KEY']", "lacks a key or a download"),
    ],
)
def test_what_no_release_would_fix_ends_the_search_at_once(skyvf, home, empty_store, ending, phrase):
    result = skyvf("install", write_package(home / "game", "classic-game", GAME + ending))
    assert_refused(result, phrase)
    assert result.stderr.count("Trying") == 1
    assert contents(empty_store) is None


@pytest.mark.slow
async def test_unpinned_hub_environments_find_their_releases_and_share_a_batch(tokenizer, scenarios, monkeypatch):
    # As with the real change of 0.1.8, this one loads under later releases and fails only in an episode.
    only_when_old = "if not OLD: Game.env_response = lambda *args, **kwargs: 1 / 0"
    with local_hub() as hub:
        monkeypatch.setenv("PRIME_API_BASE_URL", hub.url)
        hub.publish("ann/old-game", f"{GAME}\n{only_when_old}\n")
        hub.publish("ann/new-game", GAME)
        old, new = (install(Store(), f"ann/{age}-game", Reporter()) for age in ("old", "new"))
    assert (old.verifiers, new.verifiers) == ("0.1.7.post0", "0.3.1")

    homes = {"1": old, "2": new, "3": scenarios}
    names = [f"{uid}_{sample}" for uid in homes for sample in range(3)]
    random.Random(0).shuffle(names)
    async with rig_for(tokenizer, scenarios) as rig:
        batch = rig.batch({name: {"score": 3.2} if name[0] == "3" else row(int(name[0])) for name in names})
        for name, extras in zip(names, batch["env_extras"], strict=True):
            extras["verifiers"]["environment"] = homes[name[0]].id
        output = await rig.generator.generate(batch)
    rig.assert_exact(output)
    assert output["rewards"] == pytest.approx([int(name[0]) + 0.2 for name in names])
