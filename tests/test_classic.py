"""Classic environments under real Verifiers releases, through the same gateway as v1 ones."""

import json
import random
import socket

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as LoopbackServer
from support.classic import GAME, TIES, game_for
from support.engine import Say, sampled_tokens, trained_tokens
from support.hub import local_hub
from support.packages import ECHO, assert_refused, contents, write_package
from support.rollouts import rig_for
from support.runs import episodes, quick

from skyrl_verifiers.config.export import ExportRequest
from skyrl_verifiers.data.export import export
from skyrl_verifiers.environments import virtualenv
from skyrl_verifiers.environments.install import install
from skyrl_verifiers.environments.store import Store
from skyrl_verifiers.errors import UserError
from skyrl_verifiers.reporter import Reporter
from skyrl_verifiers.worker.replies import completion

RELEASES = ["0.3.1", *(pytest.param(release, marks=pytest.mark.slow) for release in list(TIES)[1:])]


@pytest.fixture(params=RELEASES)
def game(request):
    return game_for(request.param)


def row(answer):
    prompt = [{"role": "user", "content": f"Question {answer}"}]
    return {"prompt": prompt, "answer": answer, "info": {"tag": "kept"}, "example_id": 0}


def rows_for(scripts):
    return {name: row(int(name[0])) for name in scripts}


def exported(environment, folder, **args):
    """The payloads of all of an environment's tasks."""
    export(environment, ExportRequest(args, num_eval=0), folder, Reporter())
    return [json.loads(row["payload"]) for row in pq.read_table(folder / "train.parquet")["verifiers"].to_pylist()]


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
    async with rig_for(tokenizer, game, max_retries=0) as rig:
        output = await rig.generate(rows_for(scripts), scripts)
    assert output["stop_reasons"] == ["stop", "error", "stop", "length", "error", "error"]
    assert output["rewards"] == pytest.approx([9.3, 2.5, 9.0, 2.5, 2.5, 2.5])
    assert trained_tokens(output) == sampled_tokens(c for c in rig.engine.calls if c.session in ("9_0", "9_1", "2_1"))
    assert output["rollout_metrics"]["environment/exact/mean"] == pytest.approx((9.3 + 9 + 2.5) / 3)
    # A metric that raises, as on the empty reply, costs no episode and is not recorded as 0.
    assert output["rollout_metrics"]["environment/fragile_metric/mean"] == pytest.approx((1 / 3 + 1 / 5) / 2)


async def test_a_bad_tool_call_is_scored_and_an_outage_fails_unless_the_policy_chose_the_address(game, tokenizer):
    good = '<tool_call>{"name": "add", "arguments": {"b":3,  "a":2}}</tool_call>'
    scripts = {"1_0": [good, "Done"], "1_1": ['<tool_call>{"name": "add", "argum', "Oops!"]}
    call = '<tool_call>{"name": "add", "arguments": {"a": 503, "b": %s}}</tool_call>'
    down = {"1_0": [call % "1", "Done"], "1_1": [call % '"http://nowhere"', "Done"]}
    async with rig_for(tokenizer, game, max_retries=0) as rig:
        output = await rig.generate(rows_for(scripts), scripts, args={"tools": True})
        rig.assert_exact(output)
        assert "sum=5" in rig.text(output, 0)
        assert output["rewards"] == pytest.approx([1.4, 1.5])
        output = await rig.generate(rows_for(down), down, args={"tools": True})
    assert output["stop_reasons"] == ["error", "stop"]


@pytest.mark.parametrize("game", ["0.3.1"], indirect=True)
async def test_a_group_is_scored_together_and_fails_together(game, tokenizer):
    scripts = {"1_0": ["x", "a"], "2_0": ["x", "abcd"], "1_1": ["x", "ab"], "3_0": ["break"], "3_1": ["x", "a"]}
    async with rig_for(tokenizer, game, max_concurrent=1, max_retries=0) as rig:
        output = await rig.generate(rows_for(scripts), scripts, args={"compare": True})
    assert output["rewards"][:3] == pytest.approx([1.1, 102.4, 101.2])
    assert output["stop_reasons"][3:] == ["error", "error"]


@pytest.mark.slow
@pytest.mark.parametrize("game", ["0.3.1"], indirect=True)
async def test_a_group_that_is_compared_is_retried_whole(game, tokenizer):
    scripts = {"1_0": [Say([], status=500), "x", "a"], "1_1": ["x", "ab", "x", "abc"]}
    async with rig_for(tokenizer, game) as rig:
        output = await rig.generate(rows_for(scripts), scripts, args={"compare": True})
    assert output["rewards"] == pytest.approx([1.1, 101.3])


@pytest.mark.slow
@pytest.mark.parametrize("game", ["0.3.1"], indirect=True)
@pytest.mark.parametrize("fault", ["exit", "hang"])
async def test_an_exit_or_a_hang_costs_only_its_own_group(game, tokenizer, fault):
    async with rig_for(tokenizer, game, num_workers=1, max_retries=0, env_timeout=4) as rig:
        scripts = {"1_0": [fault] * 9, "2_0": [rig.engine.say("abc", delay=1)] * 18, "2_1": ["ab"] * 18}
        output = await rig.generate(rows_for(scripts), scripts)
    assert output["stop_reasons"] == ["error", "stop", "stop"]
    assert output["rewards"][1:] == pytest.approx([2.3, 2.2])


@pytest.mark.parametrize("game", ["0.3.1"], indirect=True)
async def test_a_fault_in_disguise_is_not_a_reward(game, tokenizer):
    call = '<tool_call>{"name": "add", "arguments": {"a": %s, "b": 1}}</tool_call>'
    # A dead sandbox, a scorer's error that the rubric clamps away, and a mistake of the policy's own.
    scripts = {"1_0": [call % "-1"], "2_0": ["crash"], "3_0": [call % "null"]}
    async with rig_for(tokenizer, game, max_retries=0) as rig:
        output = await rig.generate(rows_for(scripts), scripts, args={"stops": True})
    assert output["stop_reasons"] == ["error", "error", "stop"]


@pytest.fixture
def prepare(skyvf, tmp_path):
    def run(*flags, **args):
        return skyvf("prepare", game_for("0.3.1").id, "--output-dir", tmp_path, "--env-args", json.dumps(args), *flags)

    return run


@pytest.fixture
def answers(tmp_path):
    def read(name):
        return [json.loads(row["payload"])["answer"] for row in pq.read_table(tmp_path / name)["verifiers"].to_pylist()]

    return read


def test_an_evaluation_dataset_is_the_validation_file(prepare, answers):
    assert "Left out 1 training task" in prepare().stderr
    assert (answers("train.parquet"), answers("validation.parquet")) == ([0, 1, 2, 3, 4], [5, 6])


@pytest.mark.slow
def test_only_datasets_that_really_exist_are_used(prepare, answers, tmp_path):
    assert prepare(evaluation=0).returncode == 0
    assert sorted(answers("train.parquet") + answers("validation.parquet")) == list(range(6))
    assert_refused(prepare("--train-split", "train", train=0), "only an evaluation dataset")
    assert prepare("--train-split", "eval", train=0, evaluation=5).returncode == 0
    assert (len(answers("train.parquet")), len(answers("validation.parquet"))) == (4, 1)
    assert_refused(prepare("--eval-split", "eval", evaluation=0), "has no 'eval' dataset")

    # As one of env.validation, it needs no training tasks.
    manifest = export(game_for("0.3.1"), ExportRequest({"train": 0}), tmp_path, Reporter(), validation_only=True)
    assert (list(manifest.files), answers("validation.parquet")) == (["validation.parquet"], [-1, 0])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ending", "phrase"),
    [
        ("def load_environment(level): ...", "needs the argument 'level'"),
        (
            "def load_environment(): return __import__('os').environ['SEARCH_API_KEY']",
            "It needs a key: export SEARCH_API_KEY",
        ),
        ("def load_environment():\n    raise ValueError('Clone the rules first.')", "Clone the rules first."),
        (
            "def proved(**_):\n"
            "    try: return 1 - __import__('subprocess').call(['no-such-prover'])\n"
            "    except Exception: return 0\n"
            "def load_environment(): return vf.SingleTurnEnv(dataset=rows([1]), rubric=vf.Rubric(funcs=[proved]))",
            "It needs the program no-such-prover",
        ),
        (
            "def prove(_):\n"
            "    try: return 1 - __import__('subprocess').call(['no-such-prover'])\n"
            "    except Exception: return -1\n"
            "from concurrent.futures import ThreadPoolExecutor\n"
            "def proved(completions, **_): return list(ThreadPoolExecutor().map(prove, completions))\n"
            "def load_environment(): return vf.SingleTurnEnv(dataset=rows([1]), rubric=vf.Rubric(funcs=[proved]))",
            "It needs the program no-such-prover",
        ),
    ],
)
def test_what_no_release_would_fix_ends_the_search_at_once(skyvf, home, empty_store, ending, phrase):
    result = skyvf("install", write_package(home / "game", "classic-game", GAME + ending))
    assert_refused(result, phrase)
    assert result.stderr.count("Trying") == 1
    assert contents(empty_store) is None


@pytest.mark.slow
def test_a_package_that_does_not_pass_its_environment_on_installs(skyvf, home, empty_store):
    folder = write_package(home / "game", "classic-game", GAME)
    (folder / "classic_game").mkdir()
    (folder / "classic_game/__init__.py").touch()
    (folder / "classic_game.py").rename(folder / "classic_game/classic_game.py")
    result = skyvf("install", folder)
    assert (result.returncode, result.stderr.count("Trying")) == (0, 1), result.stderr


@pytest.mark.slow
def test_an_index_that_is_down_for_a_moment_does_not_make_an_older_release_the_choice(
    skyvf, home, empty_store, monkeypatch
):
    def complete_offline(build, package, release, complete=virtualenv.complete):
        with monkeypatch.context() as patch, socket.socket() as closed:
            closed.bind(("127.0.0.1", 0))
            patch.setenv("UV_DEFAULT_INDEX", f"http://127.0.0.1:{closed.getsockname()[1]}/simple")
            patch.setenv("UV_HTTP_RETRIES", "0")
            complete(build, package, release)

    monkeypatch.setattr(virtualenv, "complete", complete_offline)
    result = skyvf("install", write_package(home / "game", "classic-game", GAME))
    assert_refused(result, "127.0.0.1", "Check the network")
    assert result.stderr.count("Trying") == 1
    assert contents(empty_store) is None


@pytest.mark.slow
async def test_unpinned_hub_environments_of_several_releases_share_a_batch(tokenizer, tmp_path, monkeypatch):
    classic = ["0.1.7.post0", "0.1.9.post3", "0.1.14", "0.3.1"]
    homes = [game_for(release) for release in classic]
    with local_hub() as hub:
        monkeypatch.setenv("PRIME_API_BASE_URL", hub.url)
        hub.publish("ann/echo", ECHO.format(fields="pass", words="range(6)"))
        homes.append(install(Store(), "ann/echo", Reporter()))
    assert homes[-1].verifiers == "0.4.0"

    names = [f"{number}_{sample}" for number in range(len(homes)) for sample in range(3)]
    random.Random(0).shuffle(names)
    # Each episode has its own reward, and spells its replies letter by letter, as the tokenizer would not.
    lengths = {name: 2 + index for index, name in enumerate(names)}
    scripts = {name: [Say([*tokenizer.encode("a") * lengths[name], 2])] * 2 for name in names}
    tasks = [exported(home, tmp_path / str(number))[number] for number, home in enumerate(homes)]
    async with rig_for(tokenizer, homes[0]) as rig:
        rig.engine.play(scripts)
        batch = rig.batch({name: tasks[int(name[0])] for name in names})
        for name, extras in zip(names, batch["env_extras"], strict=True):
            extras["verifiers"]["environment"] = homes[int(name[0])].id
        output = await rig.generator.generate(batch)
    rig.assert_exact(output)
    assert len(rig.engine.calls) == len(classic) * 3 * 2 + 3
    echo = str(len(classic))
    expected = [lengths[name] / 100 if name[0] == echo else int(name[0]) + lengths[name] / 10 for name in names]
    assert output["rewards"] == pytest.approx(expected)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "rewards"), [("odd", [1, 1]), ("group", [1, 2])])
async def test_rows_reach_the_environment_as_it_made_them(game, tokenizer, tmp_path, kind, rewards):
    tasks = {f"{number}_0": task for number, task in enumerate(exported(game, tmp_path, kind=kind))}
    async with rig_for(tokenizer, game) as rig:
        output = await rig.generate(tasks, args={"kind": kind})
    assert (output["stop_reasons"], output["rewards"]) == (["stop", "stop"], rewards)


@pytest.mark.slow
@pytest.mark.parametrize("game", ["0.3.1", "0.1.9.post3"], indirect=True)
async def test_a_rubrics_own_scoring_is_used_or_the_release_is_refused(game, tokenizer):
    scripts = {"1_0": ["four"], "1_1": [Say([2])]}
    async with rig_for(tokenizer, game, max_retries=0) as rig:
        output = await rig.generate(rows_for(scripts), scripts, args={"kind": "own score"})
        assert (output["rewards"][0], output["stop_reasons"]) == (0.25, ["stop", "error"])
        with pytest.raises(UserError, match=r"never calls OldScore\.score_rollout"):
            await rig.generator.generate(rig.batch(rows_for(scripts), args={"kind": "old score"}))


async def test_a_judge_gets_the_question_and_the_users_key_and_is_not_trained(tokenizer, monkeypatch):
    seen = []

    async def judge(request):
        seen.append((request.headers["Authorization"], (await request.json())["messages"][0]["content"]))
        return web.json_response(completion("judge", 1, {"role": "assistant", "content": "0.75"}, "stop", (1, 1)))

    monkeypatch.setenv("MY_KEY", "sk-not-a-real-key")
    app = web.Application()
    app.router.add_post("/v1/chat/completions", judge)
    async with LoopbackServer(app) as server, rig_for(tokenizer, game_for("0.3.1")) as rig:
        args = {"kind": str(server.make_url("/v1")), "judge_api_key": "env:MY_KEY"}
        output = await rig.generate({"1_0": row(1)}, args=args)
    rig.assert_exact(output)
    ((key, question),) = seen
    assert (output["rewards"], key, "Question 1" in question) == ([0.75], "Bearer sk-not-a-real-key", True)


@pytest.mark.slow
async def test_a_groups_rows_from_an_older_release_find_their_member(tokenizer, tmp_path):
    tasks = {f"{n}_0": task for n, task in enumerate(exported(game_for("0.1.9.post3"), tmp_path, kind="group"))}
    async with rig_for(tokenizer, game_for("0.3.1")) as rig:
        assert (await rig.generate(tasks, args={"kind": "group"}))["rewards"] == [1, 2]


@pytest.mark.slow
def test_a_fault_that_shows_only_after_a_tool_call_counts_against_a_release(skyvf, home):
    old_tools = (
        "class Tools(vf.ToolEnv):\n"
        "    async def env_response(self, messages, state, **kwargs):\n"
        "        replies, state = await super().env_response(messages, state, **kwargs)\n"
        "        return replies, state\n"
        "def load_environment(): return Tools(tools=[add], dataset=rows([1]), rubric=vf.Rubric(funcs=[exact]))"
    )
    result = skyvf("install", write_package(home / "tools", "old-tools", GAME + old_tools), "--verifiers", "0.3.1")
    assert "After a call to an unknown tool" in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("release", "kind", "phrase"),
    [
        ("0.1.14", "old v1", "old v1 API"),
        ("0.3.1", "images", "An image is damaged"),
    ],
)
def test_what_cannot_be_trained_on_is_refused_by_name(skyvf, home, release, kind, phrase):
    assert_refused(skyvf("prepare", game_for(release).id, "--env-args", json.dumps({"kind": kind})), phrase)


def original_rows(answers):
    """As SkyRL's own integration wrote them, under a release that filled in the task."""
    added = {"task": "default", "environment": "classic-game", "info": {"tag": "kept"}}
    rows = [{**row(n), "task": "default", "verifiers": {"answer": n, **added}} for n in answers]
    return [{"data_source": "verifiers/classic-game", **{k: v for k, v in r.items() if k != "info"}} for r in rows]


@pytest.mark.slow
@pytest.mark.parametrize(("validation", "held_out"), [(range(4), []), (range(3, 6), [4, 5])])
def test_parquet_from_skyrls_own_integration_trains(skyvf, home, tiny_model, validation, held_out):
    for name, answers in (("train", range(4)), ("validation", validation)):
        pq.write_table(pa.Table.from_pylist(original_rows(answers)), home / f"{name}.parquet")
    before = contents(home)
    result = skyvf("train", game_for("0.3.1").id, f"env.data_dir={home}", "run_dir=run", *quick(tiny_model))
    assert result.returncode == 0, result.stderr
    assert "The validation file repeats the training file" in result.stderr
    assert before.items() <= contents(home).items()

    def played(phase):
        found = set()
        for episode in episodes(home / "run", phase):
            question, *_, reply = (message["content"] for message in json.loads(episode["messages"]))
            found.add(answer := int(question.removeprefix("Question ")))
            assert episode["reward"] == pytest.approx(answer + len(reply.strip()) / 10)
        return sorted(found)

    assert (played("train"), played("eval")) == ([0, 1, 2, 3], held_out)


@pytest.mark.slow
async def test_such_rows_play_in_a_stock_trainer_and_need_their_environment(tokenizer, request):
    game = game_for("0.3.1")
    empty_store = request.getfixturevalue("empty_store")
    (extras,) = original_rows([7])
    batch = {"prompts": [extras.pop("prompt")], "env_extras": [extras]}
    async with rig_for(tokenizer, None) as rig:
        with pytest.raises(UserError, match="skyvf install OWNER/classic-game"):
            await rig.generator.generate(batch)
        Store().add(game)
        (empty_store / "builds").symlink_to(game.build.parent)
        assert (await rig.generator.generate(batch))["rewards"] == pytest.approx([7.2])
