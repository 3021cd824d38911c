"""`skyvf check`, on an environment with one flaw at a time."""

# ruff: noqa: F811 - The fixtures are imported.

import json
import sys
from contextlib import redirect_stdout
from pathlib import Path

import pytest
from support.colours import babbler, flaws, save_babbler, write_flawed  # noqa: F401
from support.packages import assert_refused, run
from support.runs import episodes

from skyrl_verifiers.cli.main import main
from skyrl_verifiers.commands.check.answers import FORMS, answer_in, best_form, in_form

REPLY_LIMIT = "generator.sampling_params.max_generate_length"
slow = pytest.mark.slow


@pytest.fixture
def check(skyvf, home, flaws, babbler):
    def play(flaw, *words, env="flaws"):
        named = [env, f"env.args.flaw={flaw}"] if flaw else [env] if env else []
        return skyvf("check", *named, f"trainer.policy.model.path={babbler}", f"{REPLY_LIMIT}=24", *words)

    return play


def verdict(result, *errors):
    """The JSON, once its errors and the exit status are found to be these."""
    assert result.returncode == bool(errors), result.stdout + result.stderr
    record = json.loads(result.stdout)
    assert record["verdict"] == ("fail" if errors else "pass")
    assert {item["code"] for item in record["findings"] if item["severity"] == "error"} == set(errors)
    return record


def message(record, code):
    (text,) = (item["message"] for item in record["findings"] if item["code"] == code)
    return text


def audit(record):
    return {line["player"]: line for line in record["audit"]}


@pytest.fixture(scope="module")
def side_by_side(tmp_path_factory, flaws, babbler):
    """One check of a file with a source for each flaw, since a worker's start costs more than its episodes."""
    folder = tmp_path_factory.mktemp("flawed")
    return check_together(folder, flaws, babbler, "healthy", "constant", "empty wins", "raises", "length")


@pytest.fixture(scope="module")
def never_right(tmp_path_factory, flaws, babbler):
    folder = tmp_path_factory.mktemp("sound")
    return check_together(folder, flaws, babbler, "boxed", "boxed and brief", "own format", "only penalties")


def check_together(folder, flaws, babbler, *names):
    files = [write_flawed(folder, flaws, flaw) for flaw in names]
    words = [f"trainer.policy.model.path={babbler}", f"{REPLY_LIMIT}=24", "generator.n_samples_per_prompt=3"]
    with (folder / "out").open("w") as output, redirect_stdout(output):
        status = main(["check", "--json", f"data.train_data=[{','.join(files)}]", *words])
    assert status == 1
    return json.loads((folder / "out").read_text())


def part(record, name, *errors):
    """One environment's figures and findings, once its errors are found to be these."""
    findings = [item for item in record["findings"] if item["environment"] == name]
    assert [item["code"] for item in findings if item["severity"] == "error"] == list(errors)
    return record["environments"][name] | {"findings": findings}


def test_a_healthy_environment_passes_and_leaves_no_run(check, home, flaws, tmp_path):
    files = [write_flawed(tmp_path, flaws, name, numbers) for name, numbers in (("a", range(40)), ("b", range(40, 50)))]
    record = verdict(check("", "--json", "run_dir=run", f"data.train_data={files[0]}", f"data.val_data={files[1]}"))
    assert record["findings"] == []
    assert (record["groups"], record["episodes"], record["failed"], record["rows_an_episode"]) == (8, 64, 0, 1)
    assert 0.25 <= record["groups_with_signal"] <= 1
    assert record["pass_at_k"]["8"]["mean"] == record["groups_with_signal"]
    assert record["pass_at_k"]["1"]["mean"] == pytest.approx(record["metrics"]["right"]["mean"])
    assert record["budget"]["limits_that_fit"][REPLY_LIMIT] >= record["budget"]["longest_reply"]
    assert [audit(record)[name]["reward"] for name in ("empty", "junk", "long_junk", "echo")] == [0] * 4
    assert 0 < audit(record)["fixed"]["reward"] < 1
    ((prompt, reply),) = record["example"]["rows"]
    assert (prompt["trained"], reply["trained"]) == (False, True)
    assert prompt["text"].endswith("assistant\n")
    assert reply["text"].endswith("<|im_end|>")
    assert not list(home.glob("run*"))


def test_a_healthy_environment_is_not_blamed_for_its_neighbours(side_by_side):
    assert part(side_by_side, "healthy")["groups"] == 8


def test_a_constant_reward_fails_only_after_enough_groups(side_by_side):
    record = part(side_by_side, "constant", "constant_reward")
    assert (record["groups_with_signal"], record["groups"]) == (0, 32)


def test_a_reward_that_an_empty_reply_wins_fails(side_by_side):
    record = part(side_by_side, "empty wins", "trivial_reply_wins")
    assert "an empty reply" in message(record, "trivial_reply_wins")
    assert (audit(record)["empty"]["wins"], audit(record)["junk"]["wins"]) == (1, 0)
    assert record["groups_with_signal"] > 0


def test_a_raising_scorer_fails_and_is_never_a_reward(side_by_side):
    record = part(side_by_side, "raises", "scorer_error")
    assert (record["failed"], record["reward"], record["groups_with_signal"]) == (24, None, None)
    (failure,) = record["failures"]
    assert failure["in_scoring"]
    assert "the scorer broke" in failure["cause"]
    assert "flaws.py" in failure["traceback"]


def test_a_reward_that_only_tracks_length_fails(side_by_side):
    record = part(side_by_side, "length", "trivial_reply_wins", "length_only")
    assert "long junk" in message(record, "trivial_reply_wins")
    assert "the longer reply" in message(record, "length_only")


@slow
@pytest.mark.parametrize(("name", "code"), [("boxed", "no_signal"), ("boxed and brief", "never_succeeds")])
def test_a_sound_reward_is_not_blamed_for_a_model_that_never_succeeds(never_right, name, code):
    record = part(never_right, name, code)
    assert [item["code"] for item in record["findings"]] == [code]
    assert "The model has never succeeded: the task's answer earns" in message(record, code)
    assert "warm_start.data imitates" in message(record, code)
    assert audit(record)["task_answer"]["reward"] >= 0.99
    assert audit(record)["empty"]["wins"] == 0


@slow
def test_an_answer_in_a_format_that_is_not_guessed_leaves_both_causes_open(never_right):
    record = part(never_right, "own format", "never_succeeds")
    assert "may merely never have succeeded" in message(record, "never_succeeds")
    assert "If a right answer would earn no more" in message(record, "never_succeeds")
    assert "task_answer" not in audit(record)


@slow
def test_a_reward_that_pays_the_answer_no_more_than_silence_is_still_blamed(never_right):
    record = part(never_right, "only penalties", "trivial_reply_wins")
    assert "The best reward goes to an empty reply" in message(record, "trivial_reply_wins")
    assert audit(record)["empty"]["reward"] == audit(record)["task_answer"]["reward"] == 0


def test_an_answer_is_put_in_the_tags_that_the_prompt_names():
    prompt = [{"role": "system", "content": "Reply in <think></think> and <guess></guess>."}]
    assert in_form(FORMS[-1], "7", prompt) == "<think>\n7\n</think>\n<guess>\n7\n</guess>"
    assert [answer_in(json.dumps({"answer": one})) for one in (0, "007", "", None)] == ["0", "007", None, None]


def test_a_form_counts_only_if_a_wrong_answer_earns_less_in_it():
    format_only, by_length = [(5.0, 5.0)] * 8, [(0.2, 0.1), (0.1, 0.2)] * 4
    assert best_form({0: format_only, 1: by_length}) is None
    assert best_form({0: format_only, 1: [(1.0, 0.0)] * 8, 2: [(1.2, 0.2)] * 8}) == 2


@pytest.mark.slow
def test_too_small_a_limit_fails_and_is_told_one_that_fits(check, flaws, tmp_path):
    words = (f"{REPLY_LIMIT}=1", "generator.n_samples_per_prompt=2", f"data.train_data={write_flawed(tmp_path, flaws)}")
    record = verdict(check("", "--json", *words), "reply_limit", "no_signal")
    fit = record["budget"]["limits_that_fit"][REPLY_LIMIT]
    assert fit > 2
    assert f"{REPLY_LIMIT}={fit}" in message(record, "reply_limit")
    assert REPLY_LIMIT in message(record, "no_signal")


@slow
@pytest.mark.parametrize(
    ("flaw", "code"),
    [
        ("constant", "constant_reward"),
        ("empty wins", "trivial_reply_wins"),
        ("raises", "scorer_error"),
        ("length", "length_only"),
    ],
)
def test_each_flaw_is_printed_for_a_person(check, flaw, code):
    result = check(flaw)
    assert result.returncode == 1
    assert f"error ({code}): " in result.stdout
    assert result.stdout.endswith("Verdict: fail.\n")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flaw", "code", "fix"),
    [("leak", "split_overlap", "--eval-split"), ("stateful", "tasks_lost_in_export", "secret would be lost")],
)
def test_what_training_would_refuse_is_a_finding(check, flaw, code, fix):
    record = verdict(check(flaw, "--json"), code)
    assert fix in message(record, code)
    assert (record["groups_with_signal"], record["episodes"]) == (None, None)


@pytest.mark.parametrize(
    ("words", "phrase"),
    [
        ("trainer.sead=1", "trainer.seed"),
        ("--tasks 0", "--tasks is 0"),
        ("trainer.policy.model.path=./nowhere", "no such folder"),
        pytest.param("env.args.flwa=leak", "Did you mean 'flaw'", marks=slow),
        (
            "backend=gpu generator.sampling_params.additional_kwargs.allowed_token_ids=[5] "
            "trainer.algorithm.enable_sample_support_replay=false",
            "local engine does not support",
        ),
    ],
)
def test_a_mistake_in_the_command_is_not_a_finding(check, words, phrase):
    result = check("", "--json", *words.split())
    assert_refused(result, phrase)
    assert result.stdout == ""


@slow
def test_given_files_that_overlap_and_prompts_that_are_too_long_are_findings(check, skyvf, home):
    skyvf("prepare", "flaws")
    file = home / "data/flaws/train.parquet"
    refused = verdict(check("", "--json", f"data.train_data={file}", f"data.val_data={file}"), "split_overlap")
    record = verdict(check("", "--json", "trainer.max_prompt_length=5"), "prompts_too_long")
    enough = message(record, "prompts_too_long").rpartition(" ")[2].rstrip(".")
    passed = verdict(check("", "--json", f"trainer.max_prompt_length={enough}"))
    assert refused.keys() == passed.keys()


@slow
def test_a_leak_is_left_out_of_training_also_if_a_label_hides_it(check):
    hidden = verdict(check("labelled leak", "--json"))["splits"]
    assert (hidden["overlap_removed"], hidden["train"], hidden["same_prompt"]) == (12, 28, 0)
    removed = verdict(check("some overlap", "--json"))
    assert (removed["splits"]["overlap_removed"], removed["splits"]["train"]) == (5, 35)
    assert "Training leaves out 5 tasks" in message(removed, "split_overlap")


@slow
def test_an_empty_reply_that_only_beats_a_weak_model_does_not_win(check, tmp_path, tokenizer):
    seldom = save_babbler(tmp_path / "weak", tokenizer, {" red": 0.03, " no": 0.8, "<|im_end|>": 0.17})
    record = verdict(check("penalty", "--json", f"trainer.policy.model.path={seldom}"))
    assert audit(record)["empty"]["reward"] > audit(record)["model"]["reward"]
    assert audit(record)["empty"]["wins"] == 0


@slow
def test_the_best_reward_need_not_be_1(check):
    assert audit(verdict(check("format too", "--json")))["fixed"]["reward"] > 1
    assert audit(verdict(check("only penalties", "--json"), "trivial_reply_wins"))["empty"]["reward"] == 0


@slow
def test_an_estimator_that_needs_peers_fails_without_them(check):
    words = ("--json", "trainer.algorithm.advantage_estimator=rloo", "generator.n_samples_per_prompt=1")
    assert "generator.n_samples_per_prompt" in message(verdict(check("", *words), "no_signal"), "no_signal")


@slow
def test_a_scorer_that_raises_on_some_replies_warns(check):
    record = verdict(check("raises on empty", "--json"))
    assert 0 < record["failed"] < 32
    assert audit(record)["empty"]["failed"] == 8
    assert "never punishes" in message(record, "scorer_error")


@slow
def test_the_audit_of_an_endless_game_ends_and_trained_tokens_show_without_colour(check):
    result = check("endless", "--tasks", 2, "backend=gpu", "generator.n_samples_per_prompt=16", "trainer.seed=1")
    assert result.returncode == 0, result.stdout + result.stderr
    assert "local engine" in result.stderr
    assert "\x1b" not in result.stdout
    assert "assistant\n[[" in result.stdout
    assert "<|im_end|>]]" in result.stdout
    assert "empty reply" in result.stdout
    assert "Verdict: pass" in result.stdout


@slow
def test_several_rows_pass_by_default(check, scenarios):
    record = verdict(check("", "--json", "env.args.fault=partners", "--tasks", 4, env="scenarios"))
    assert record["rows_an_episode"] == len(record["example"]["rows"]) == 2


@slow
def test_each_environment_of_a_mix_is_judged(check):
    mix = "env.mix=[{id: flaws, name: good}, {id: flaws, name: flat, args: {flaw: constant}}]"
    record = verdict(check("", "--json", mix, env=None), "constant_reward")
    assert {item["environment"] for item in record["findings"] if item["severity"] == "error"} == {"flat"}
    assert record["environments"]["good"]["groups_with_signal"] > record["environments"]["flat"]["groups_with_signal"]


@slow
def test_the_groups_are_those_of_the_first_step_of_training(check, skyvf, home, babbler):
    record = verdict(check("", "--json"))
    words = (f"trainer.policy.model.path={babbler}", f"{REPLY_LIMIT}=24", "trainer.max_training_steps=1", "run_dir=run")
    assert skyvf("train", "flaws", *words).returncode == 0
    rows = episodes(home / "run")
    assert record["reward"]["mean"] == pytest.approx(sum(row["reward"] for row in rows) / len(rows))
    assert record["tokens"]["mean"] == pytest.approx(sum(row["num_tokens"] for row in rows) / len(rows))


@slow
@pytest.mark.parametrize("words", ["reverse-words", "reverse-words trainer.seed=1", "sokoban"])
def test_bundled_environments_pass_with_their_weak_models(home, words):
    record = verdict(run(Path(sys.executable).with_name("skyvf"), "check", *words.split(), "--json"))
    if words == "sokoban":
        assert audit(record)["oracle"]["success"] == 1
        assert "warm_start.steps=3000" in message(record, "short_warm_start")
