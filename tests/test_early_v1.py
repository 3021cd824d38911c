"""v1 environments under the real Verifiers 0.2.0 to 0.3.1. Each release is installed once."""

import functools
import json
import shutil

import pytest
from support.engine import Say, sampled_tokens, trained_tokens
from support.packages import ECHO, ROOT, assert_refused, write_package
from support.rollouts import rig_for
from support.runs import episodes, quick

from skyrl_verifiers.environments.install import install
from skyrl_verifiers.environments.process import inspecting
from skyrl_verifiers.environments.releases import CLASSIC, OF_ANOTHER_V1, V1, plausible_releases
from skyrl_verifiers.environments.store import Store
from skyrl_verifiers.errors import UserError
from skyrl_verifiers.reporter import Reporter

SOURCES = ROOT / "tests/envs/early_v1"
# With no pin, the quiz for 0.2 would play under every later release, without its tools.
PINS = {"0.2.0": "verifiers==0.2.0", "0.2.1": "verifiers", "0.3.0": "verifiers<0.3.1", "0.3.1": "verifiers>=0.3,<0.4"}
PINS["0.4.0"] = "verifiers>=0.3"  # The quiz for 0.3 runs unchanged on the newest release, and so stays there.
ADD = '<tool_call>{"name": "calc_add", "arguments": {"b":3,  "a":2}}</tool_call>'


@pytest.fixture(scope="module")
def quiz_for(tmp_path_factory):
    @functools.cache
    def installed(release):
        source = (SOURCES / ("quiz_0_2.py" if release < "0.3" else "quiz_0_3.py")).read_text()
        folder = write_package(tmp_path_factory.mktemp("quiz"), "quiz", source, [PINS[release]])
        for name in ("quiz_parts.py", "quiz_user.py", "quiz_harness.py"):
            shutil.copy(SOURCES / name, folder)
        environment = install(Store(), str(folder), Reporter())
        assert (environment.api, environment.verifiers) == ("v1", release)
        with inspecting(environment) as worker:
            return environment, [json.loads(task["payload"]) for task in worker.tasks({}, ["train"])[1]]

    return installed


def playing(rig, tasks, scripts, **options):
    """The first digit of an episode's name is its task."""
    return rig.generate({name: tasks[int(name[0])] for name in scripts}, scripts, **options)


@pytest.mark.slow
@pytest.mark.parametrize("release", PINS)
async def test_episodes_are_exact_and_no_failure_is_a_reward(quiz_for, release, tokenizer):
    environment, tasks = quiz_for(release)
    letters = Say([*(tokenizer.encode(letter)[0] for letter in "hello"), 2])
    scored = {
        "0_0": ([ADD, "Done"], 2.4, "stop"),
        "0_1": ([ADD.replace("calc_add", "other"), "Done"], 0.4, "stop"),
        "1_0": ([ADD, letters, "Five", "enough"], 4.8, "stop"),
        "1_1": (["flood"], 2.2, "length"),
        "3_0": (["blip"], 6.2, "stop"),
    }
    failing = {"3_1": ["broken"], "3_2": ["nan"], "3_3": [ADD, *[Say([], status=500)] * 20]}
    scripts = {name: script for name, (script, _, _) in scored.items()} | failing
    async with rig_for(tokenizer, environment, num_workers=1, max_retries=1) as rig:
        output = await playing(rig, tasks, scripts)
        assert output["stop_reasons"] == [reason for _, _, reason in scored.values()] + ["error"] * len(failing)
        assert output["rewards"][: len(scored)] == pytest.approx([reward for _, reward, _ in scored.values()])
        assert trained_tokens(output) == sampled_tokens(call for call in rig.engine.calls if call.session in scored)
        assert [call.session for call in rig.engine.calls].count("3_0") == 1

        await (only_0_2 if release < "0.3" else only_0_3)(rig, tasks)


async def only_0_2(rig, tasks):
    late = {"0_0": [ADD, rig.engine.say("late", delay=600)]}
    output = await playing(rig, [tasks[0] | {"timeout": {"harness": 8}}], late)
    assert (output["stop_reasons"], output["rewards"]) == (["timeout"], pytest.approx([0.2]))
    output = await playing(rig, tasks, {"2_0": ["a"], "2_1": ["longer"], "2_2": ["blip"]})
    rig.assert_exact(output)
    assert output["rewards"] == pytest.approx([4.2, 14.2, 4.2])
    output = await playing(rig, tasks, {"2_0": ["a"], "2_1": ["broken"], "0_0": []})
    assert output["stop_reasons"] == ["error", "error", "stop"]
    with pytest.raises(UserError, match="cannot score one alone"):
        await playing(rig, tasks, {"2_0": []})
    with pytest.raises(UserError, match="allow_code_execution"):
        await playing(rig, tasks, {"0_0": ["run"]})
    with pytest.raises(UserError, match="would run in the remote runtime 'prime'"):
        await playing(rig, tasks, {"0_0": []}, args={"remote": True})


async def only_0_3(rig, tasks):
    assert (await playing(rig, tasks, {"0_0": ["run"]}))["rewards"] == pytest.approx([0.2])  # In a local sandbox.
    output = await playing(rig, tasks, {"2_0": ["mine", "the watcher's"]})
    assert len(rig.engine.calls) == 2
    assert trained_tokens(output) == sampled_tokens(rig.engine.calls[:1])
    assert output["rewards"] == pytest.approx([4.2])


@pytest.mark.slow
async def test_another_harness_of_0_2_plays_only_if_code_is_allowed(quiz_for, tokenizer):
    (environment, tasks), args = quiz_for("0.2.0"), {"harness": {"id": "quiz_harness"}}
    with inspecting(environment) as worker:
        assert "rollout.allow_code_execution=true" in worker.play_trial(args).problem
    async with rig_for(tokenizer, environment, num_workers=1, allow_code_execution=True) as rig:
        output = await playing(rig, tasks, {"3_0": ["run"]}, args=args)
    rig.assert_exact(output)
    assert output["rewards"] == pytest.approx([6.2])


@pytest.mark.slow
def test_a_failed_episode_moves_on_to_an_earlier_release_which_then_trains(skyvf, home, tiny_model, empty_store):
    source = ECHO.format(fields="pass", words="range(8)").replace("Data(prompt", "Data(idx=0, prompt")
    source = source.replace("return len(", "return 0 if trace.error else len(")  # Release 0.3 renamed it.
    folder = write_package(home / "echo", source=source, dependencies=["verifiers>=0.2.1,!=0.3.*"])
    result = skyvf("train", folder, "run_dir=run", *quick(tiny_model))
    assert result.returncode == 0, result.stderr
    assert [environment.verifiers for environment in Store().environments()] == ["0.2.1"]
    played = episodes(home / "run")
    replies = [json.loads(episode["messages"])[-1]["content"].strip() for episode in played]
    assert len(played) == 24
    assert [episode["reward"] for episode in played] == pytest.approx([len(reply) / 100 for reply in replies])


@pytest.mark.slow
def test_a_mistake_that_no_release_would_cure_ends_the_search(skyvf, home):
    result = skyvf("install", write_package(home / "echo", fields="size = = 1"))
    assert_refused(result, "SyntaxError")
    assert result.stderr.count("Trying") == 1


@pytest.mark.slow
def test_tools_are_not_dropped_by_a_release_that_the_user_chose(quiz_for, skyvf):
    environment, _ = quiz_for("0.2.1")
    assert_refused(skyvf("install", environment.id, "--verifiers", "0.4.0"), "declares tools in `tools`")


@pytest.mark.parametrize(
    ("problem", "moves_on"),
    [
        ("TaskError: task Echo scoring: AttributeError: 'Trace' object has no attribute 'error'", True),
        ("TaskError: task has no prompt and no user to open the conversation", True),
        ("TaskError: task Echo scoring: AttributeError: 'NoneType' object has no attribute 'group'", False),
        ("ModuleNotFoundError: No module named 'verifiers.v1.loaders'", True),
        ("ModuleNotFoundError: No module named 'sympy'", False),
        ("ValueError: Echo needs a container runtime", False),
    ],
)
def test_only_a_sign_of_another_api_moves_a_v1_environment_on(problem, moves_on):
    assert bool(OF_ANOTHER_V1.search(problem)) is moves_on


def test_a_package_that_may_be_of_either_api_is_tried_on_the_releases_of_both(tmp_path):
    (source := tmp_path / "both.py").write_text("import verifiers.v1\n__all__ = ['load_environment']")
    assert sorted(plausible_releases([source])) == sorted({*V1, *CLASSIC})
