"""Whole runs that begin with, or are nothing but, a warm start from a teacher, its chats or an evaluation."""

import json
from pathlib import Path

import pytest
from support.chat_server import chat_server, refused, said
from support.packages import assert_refused
from support.runs import episodes, largest_difference, metrics, quick

from skyrl_verifiers.runs.rollouts import read_rollouts

KEY = "teacher-k3y-0123456789"


def record(run):
    return json.loads((run / "warm_start/warm_start.json").read_text())


def answer(request):
    """It solves most tasks of reverse-words, and fails in each way on some."""
    words = request["messages"][-1]["content"].rpartition(":")[2].split()
    match sum(map(ord, "".join(words))) % 8:
        case 0:
            return said("No idea.")
        case 1:
            return said(" ".join(reversed(words)), "length")
        case 2 if request["messages"][-1]["content"] != "Hello":
            return refused(500, "down")
    return said(" ".join(reversed(words)))


@pytest.mark.slow
def test_a_teacher_alone_gives_a_scored_run_and_chats_that_need_no_teacher(skyvf, home, tiny_model, monkeypatch):
    monkeypatch.setenv("TEACHER", KEY)
    assert (
        skyvf("prepare", "reverse-words", "--num-train", 24, "--num-eval", 4, "--output-dir", "tasks").returncode == 0
    )
    common = ["reverse-words", "env.data_dir=tasks", "rollout.max_retries=0"]
    train = ["train", *common, *quick(tiny_model), "trainer.max_training_steps=0"]
    with chat_server(answer) as (url, seen):
        teacher = [f"warm_start.teacher.base_url={url}", "warm_start.teacher.api_key_var=TEACHER"]
        taught = skyvf(*train, *teacher, "run_dir=taught")
        assert taught.returncode == 0, taught.stderr
        assert {key for key, _ in seen} == {f"Bearer {KEY}"}
        asked = {request["messages"][-1]["content"] for _, request in seen}
        scored = skyvf(
            "eval", *common, "--base-url", url, "data.val_data=tasks/train.parquet", "--output-dir", "scored"
        )
        assert "24 validation tasks" in scored.stdout, scored.stderr

    run = home / "taught"
    held_out = [json.loads(row["messages"])[:-1] for row in episodes(run, "eval")]
    assert (len(held_out), len(asked)) == (4, 1 + 24)
    assert asked.isdisjoint(prompt[-1]["content"] for prompt in held_out)
    chats = [json.loads(line) for line in (run / "teacher/chats.jsonl").read_text().splitlines()]
    assert 0 < len(chats) == record(run)["episodes"] < 24
    assert {chat["reward"] for chat in chats} == {1}
    assert not [path for path in run.rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()]
    (row,) = metrics(run)
    assert f"Held-out reward: {row['eval/all/avg_score']:.3f} after the warm start" in taught.stdout
    assert largest_difference(run / "model", run / "warm_start") == 0 < largest_difference(run / "model", tiny_model)
    assert f'{Path(tiny_model).name}, warm-started"' in (run / "report.html").read_text()

    for checkpoint in ("last", "best"):
        exported = skyvf("export", run, "--output", checkpoint, "--checkpoint", checkpoint)
        assert exported.returncode == 0, exported.stderr
        assert largest_difference(home / checkpoint, run / "warm_start") == 0

    # The same chats and a validation task, in a run whose RL is refused, and then resumed.
    leak = {"messages": [*held_out[0], {"role": "assistant", "content": "x"}], "task_id": chats[0]["task_id"] + "0"}
    (home / "chats.jsonl").write_text("\n".join(map(json.dumps, [*chats, leak])))
    window = "generator.inference_engine.engine_init_kwargs.max_model_len"
    (home / "mine.py").write_text("def keep(groups):\n    return list(groups)\n")
    stopped = skyvf(*train, "warm_start.data=chats.jsonl", "run_dir=again", "filter=mine.py:keep", f"{window}=100000")
    assert_refused(stopped, f"Dropped 1 of {len(chats) + 1} chats", f"--resume {home}/again")
    assert record(home / "again")["losses"] == record(run)["losses"]
    resumed = skyvf("train", "--resume", "again", f"{window}=500", "trainer.max_training_steps=1")
    assert resumed.returncode == 0, resumed.stderr
    assert "Warm start" not in resumed.stderr
    assert "has changed" not in resumed.stderr
    assert [row["step"] for row in metrics(home / "again")] == [0, 1]

    assert_refused(skyvf(*train, "warm_start.data=scored", "run_dir=third", f"{window}=100000"), "Dropped 0 of")
    assert record(home / "third")["losses"] == record(run)["losses"]
    unfair = skyvf("eval", "--model", run, "data.val_data=tasks/train.parquet", "--tasks", 1)
    assert f"trained on {len(chats)} of these 24 tasks" in unfair.stderr


@pytest.mark.slow
def test_a_lora_warm_start_alone_is_exported_merged_though_nothing_was_scored(skyvf, home, tiny_model):
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    (home / "chats.jsonl").write_text(json.dumps({"messages": chat}))
    alone = ["warm_start.data=chats.jsonl", "trainer.max_training_steps=0", "trainer.eval_interval=-1"]
    done = skyvf(
        "train", "reverse-words", *quick(tiny_model), *alone, "trainer.policy.model.lora.rank=2", "run_dir=run"
    )
    assert done.returncode == 0, done.stderr
    assert_refused(skyvf("export", "run", "--output", "out", "--adapter"), "no adapter of step 0")
    assert skyvf("export", "run", "--output", "out").returncode == 0
    assert largest_difference(home / "out", home / "run/warm_start") == 0 < largest_difference(home / "out", tiny_model)


@pytest.mark.slow
def test_each_episode_that_was_paid_for_is_kept_if_the_teacher_is_stopped(skyvf, home, tiny_model):
    def at_first(request):
        return said("Yes") if len(seen) <= 1 + 3 else refused(400, "You must provide a chat template.")

    with chat_server(at_first) as (url, seen):
        teacher = [f"warm_start.teacher.base_url={url}", "rollout.max_concurrent=1", "run_dir=run"]
        assert_refused(skyvf("train", "reverse-words", *quick(tiny_model), *teacher), "teacher's episodes are kept")
    assert [row["stop_reason"] for row in read_rollouts(home / "run/teacher/rollouts", 0, "teacher")] == ["stop"] * 3


@pytest.mark.slow
def test_check_takes_the_users_epochs_in_place_of_a_recipes_steps(skyvf, home):
    few = ["warm_start.epochs=1", "env.data_dir=tasks", "scratch.num_layers=1", "rollout.max_turns=1"]
    assert skyvf("prepare", "sokoban", "--num-train", 4, "--num-eval", 1, "--output-dir", "tasks").returncode == 0
    result = skyvf(
        "check", "sokoban", "--config-name", "sokoban_cpu", *few, "generator.n_samples_per_prompt=2", "--json"
    )
    assert "1 supervised step on 4 of the oracle's episodes" in result.stderr
    assert "short_warm_start" not in [finding["code"] for finding in json.loads(result.stdout)["findings"]]


@pytest.mark.parametrize(
    ("settings", "phrase"),
    [
        (["warm_start.data=gone.jsonl"], "gone.jsonl does not exist"),
        (["warm_start.data=a", "warm_start.teacher.base_url=http://127.0.0.1:1"], "one source"),
        (["warm_start.steps=2", "warm_start.epochs=2"], "Leave one out"),
        (["trainer.max_training_steps=0"], "no warm start"),
        (["trainer.max_training_steps=0", "warm_start.data=a", "warm_start.steps=0"], "a is not used"),
    ],
)
def test_a_warm_start_that_cannot_be_is_refused_before_anything_is_fetched(skyvf, home, settings, phrase):
    assert_refused(skyvf("train", "reverse-words", "run_dir=run", *settings), phrase)
    assert not (home / "run").exists()
