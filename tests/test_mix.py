"""Several environments in one run."""

import itertools
import json
from collections import Counter

import pyarrow as pa
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from support.packages import assert_refused
from support.runs import episodes, metrics, quick

from skyrl_verifiers.data.order import mixed_draws
from skyrl_verifiers.data.overlap import disjoint
from skyrl_verifiers.data.schema import SCHEMA
from skyrl_verifiers.data.tasks import Share, TaskDataset
from skyrl_verifiers.reporter import Reporter

MIX = """
env:
  mix:
    - {id: scenarios, name: few, weight: 3, args: {size: 10}}
    - {id: scenarios, name: many, args: {size: 40, fault: coarse}}
"""


def drawn(run):
    return [(row["step"], row["data_source"], row["task_id"]) for row in episodes(run)]


@pytest.mark.slow
def test_a_mix_keeps_its_weights_and_its_metrics_apart_and_resumes_exactly(skyvf, scenarios, home, tiny_model):
    (home / "mix.yaml").write_text(MIX)
    train = ["train", "--config", "mix.yaml", *quick(tiny_model)]
    result = skyvf(*train, "run_dir=whole", "trainer.max_training_steps=4")
    assert result.returncode == 0, result.stderr

    trained, held_out, rows = episodes(home / "whole"), episodes(home / "whole", "eval"), metrics(home / "whole")
    for step in (1, 2, 3, 4):
        own = [row for row in trained if row["step"] == step]
        assert Counter(row["data_source"] for row in own) == {"verifiers/few": 9, "verifiers/many": 3}
        for name in ("few", "many"):
            rewards = [row["reward"] for row in own if row["data_source"] == f"verifiers/{name}"]
            assert rows[step][f"train/verifiers_{name}/avg_score"] == pytest.approx(sum(rewards) / len(rewards))
    assert {row["reward"] for row in trained if row["data_source"] == "verifiers/many"} <= {0, 1}
    assert [rows[0][f"eval/verifiers_{name}/rollout/num_episodes"] for name in ("few", "many")] == [2, 8]
    assert not {row["task_id"] for row in trained} & {row["task_id"] for row in held_out}

    assert skyvf(*train, "run_dir=broken", "trainer.max_training_steps=1").returncode == 0
    assert_refused(skyvf("train", "--resume", "broken", "env.mix=[scenarios]"), "env.mix cannot change")
    assert skyvf("train", "--resume", "broken", "trainer.max_training_steps=4").returncode == 0
    assert drawn(home / "broken") == drawn(home / "whole")


@pytest.mark.slow
def test_validation_has_its_own_list_and_its_tasks_leave_training(skyvf, scenarios, home, tiny_model):
    validation = "env.validation=[{id: scenarios, name: more, num_eval: 8}, {id: reverse-words, num_eval: 3}]"
    overrides = [*quick(tiny_model), "trainer.train_batch_size=2"]
    result = skyvf("train", "scenarios", validation, "run_dir=run", *overrides)
    assert "with the same content as a validation task" in result.stderr
    held_out = [row for row in episodes(home / "run", "eval") if row["step"] == 0]
    assert Counter(row["data_source"] for row in held_out) == {"verifiers/more": 8, "verifiers/reverse-words": 3}
    assert not {row["task_id"] for row in episodes(home / "run")} & {row["task_id"] for row in held_out}

    # The saved config repeats the run.
    assert skyvf("train", "--config", "run/config.yaml", "run_dir=again").returncode == 0
    assert drawn(home / "again") == drawn(home / "run")
    assert json.loads((home / "again/summary.json").read_text())["after"]["episodes"] == 11


def test_a_new_list_replaces_the_files_of_a_saved_config_and_a_dry_run_pins_none(skyvf, home):
    def dry_run(*words):
        return yaml.safe_load(skyvf("train", "--dry-run", *words).stdout)

    (home / "saved.yaml").write_text(
        "env: {mix: [one], validation: [one]}\ndata: {train_data: [t.parquet], val_data: [v.parquet]}"
    )
    data = dry_run("--config", "saved.yaml", "env.validation=[two]")["data"]
    assert (data["train_data"], "val_data" in data) == ([f"{home}/t.parquet"], False)
    config = dry_run("--config", "saved.yaml", "env.mix=[two]")
    assert config["env"]["validation"] == []
    assert not {"train_data", "val_data"} & config["data"].keys()


def test_a_question_is_the_same_under_other_instructions_unless_they_are_the_task():
    def dataset(args, pairs):
        payloads = [json.dumps({"system_prompt": system, "prompt": question}) for system, question in pairs]
        rows = [{"environment": "quiz", "env_args": args, "task_id": text, "payload": text} for text in payloads]
        return TaskDataset(pa.Table.from_pylist([{"verifiers": row} for row in rows], SCHEMA))

    validation = dataset("{}", [("Think.", "2+2"), ("Be a cat.", "Hello")])
    train = dataset('{"think": false}', [("", "2+2"), ("", "3+3"), ("Be a dog.", "Hello"), ("Be a cow.", "Hello")])
    kept, _ = disjoint(train, validation, True, Reporter())
    assert [json.loads(task.payload)["prompt"] for task in kept.tasks()] == ["3+3", "Hello", "Hello"]


@pytest.mark.parametrize(
    ("words", "phrase"),
    [
        (["env.mix=[scenarios, scenarios]"], "Give each a name"),
        (["env.mix=[{id: scenarios, wieght: 2}]"], "Did you mean 'weight'"),
        (["env.mix=[{id: scenarios, weight: 0}]"], "positive number"),
        (["env.mix=[{weight: 2}]"], "id: Field required"),
        (["env.mix=[{id: scenarios, name: ../up}]"], "cannot be called"),
        (["env.validation=[{id: scenarios, args: {judge_api_key: sk-123}}]"], "env:MY_KEY"),
        (["reverse-words", "env.mix=[scenarios]"], "Leave ENV_ID"),
    ],
)
def test_a_wrong_list_is_refused(skyvf, home, words, phrase):
    assert_refused(skyvf("train", "--dry-run", *words), phrase)


@given(st.lists(st.tuples(st.integers(1, 9), st.floats(0.1, 10)), min_size=1, max_size=4), st.integers(1, 200))
def test_any_stretch_of_draws_follows_the_weights_and_repeats_no_task_early(parts, count):
    shares = [Share("name", size, weight) for size, weight in parts]
    draws = list(itertools.islice(mixed_draws(shares, 0), count))
    assert len(set(draws)) == count
    first = 0
    for share in shares:
        own = [row for _, row in draws if first <= row < first + share.size]
        assert abs(len(own) - count * share.weight / sum(weight for _, weight in parts)) <= len(shares)
        assert len(set(own[: share.size])) == min(len(own), share.size)
        first += share.size
