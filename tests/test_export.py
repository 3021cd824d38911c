import io
import itertools
import json
import tracemalloc

import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.packages import assert_refused, contents

from skyrl_verifiers.config.export import ExportRequest
from skyrl_verifiers.data.holdout import CAP, Excluding, HoldOut, Spool
from skyrl_verifiers.data.schema import ExportedTask, write_tasks
from skyrl_verifiers.data.splits import plan_splits
from skyrl_verifiers.errors import UserError
from skyrl_verifiers.worker.wire import SplitArgument


@pytest.fixture
def prepare(skyvf, scenarios, tmp_path):
    def run(*flags, folder="data", **args):
        return skyvf("prepare", "scenarios", "--output-dir", tmp_path / folder, "--env-args", json.dumps(args), *flags)

    return run


def prompts(path):
    return [row[-1]["content"] for row in pq.read_table(path)["prompt"].to_pylist()]


def test_a_dozen_tasks_export_as_rows_that_skyrls_own_dataset_loads(prepare, scenarios, tmp_path, tokenizer):
    from skyrl.train.dataset import PromptDataset

    assert "warning" not in prepare().stderr
    train, validation = (tmp_path / "data" / name for name in ("train.parquet", "validation.parquet"))
    assert (len(prompts(train)), len(prompts(validation))) == (10, 2)
    assert sorted(prompts(train) + prompts(validation)) == sorted(f"Question {number}" for number in range(12))
    prompt, env_class, extras, _ = PromptDataset(str(train), tokenizer, 512, num_workers=0)[0]
    assert (env_class, extras["data_source"]) == ("scenarios", "verifiers/scenarios")
    assert list(extras["verifiers"]) == ["environment", "env_args", "task_id", "payload"]
    assert json.loads(extras["verifiers"]["payload"])["prompt"] == prompt[0]["content"]
    manifest = json.loads((tmp_path / "data" / "manifest.json").read_text())
    assert (manifest["format_version"], manifest["environment"]["version"]) == (1, "1.2.3")
    assert manifest["splits"]["method"] == "hold_out"

    assert prepare("--num-eval", 0, size=3).returncode == 0
    assert sorted(path.name for path in (tmp_path / "data").glob("*.*") if path.is_file()) == [
        "manifest.json",
        "train.parquet",
    ]


def test_an_export_repeats_byte_for_byte_even_if_the_environment_is_not_seeded(prepare, tmp_path):
    for folder in ("one", "two"):
        assert prepare(folder=folder, shuffled=True).returncode == 0
    one, two = ({path.name: data for path, data in contents(tmp_path / folder).items()} for folder in ("one", "two"))
    assert one == two


def test_an_endless_taskset_that_repeats_itself_is_split_by_content_not_by_name(prepare, tmp_path):
    assert prepare("--num-train", 50, "--num-eval", 3, endless=True, distinct=7).returncode == 0
    train, validation = prompts(tmp_path / "data/train.parquet"), prompts(tmp_path / "data/validation.parquet")
    assert (len(train), len(set(train)), len(validation), len(set(validation))) == (50, 4, 3, 3)
    assert not set(train) & set(validation)


def test_tasks_of_the_validation_split_are_taken_out_of_training(prepare, tmp_path):
    result = prepare("--eval-split", "train_again", "--num-eval", 4)
    assert "Left out 4 training tasks" in result.stderr
    assert prompts(tmp_path / "data/train.parquet") == [f"Question {number}" for number in range(4, 12)]


def test_tasks_that_differ_only_by_a_seed_are_counted(prepare):
    notes = " ".join(prepare(fault="seeded").stderr.split())
    assert "2 of 2 validation tasks have the same prompt as a training task" in notes
    assert "For 2 of them, that content differs only by a random seed" in notes


def test_a_loaders_error_does_not_show_a_key(prepare, monkeypatch):
    monkeypatch.setenv("MY_KEY", "sk-not-a-real-key")
    assert_refused(prepare(fault="leak", judge_api_key="env:MY_KEY"), "the service refused <env:MY_KEY>")


@pytest.mark.slow
def test_a_failed_export_leaves_the_earlier_one_whole(prepare, tmp_path):
    assert prepare().returncode == 0
    before = contents(tmp_path)
    assert_refused(prepare(fault="load"), "the sixth task is missing")
    assert_refused(prepare(fault="die", folder="new/folder"), "ended with status 3")
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("flags", "args", "phrase"),
    [
        ([], {"sise": 3}, "Did you mean 'size'"),
        ([], {"size": "many"}, "size: Input should be a valid integer"),
        ([], {"fault": "stateful"}, "secret would be lost"),
        ([], {"size": 1}, "--num-eval 0"),
        ([], {"judge_api_key": "sk-123"}, "env:MY_KEY"),
        ([], {"judges": [{"headers": {"X-Api-Key": "sk-123"}}]}, "env:MY_KEY"),
        (["--env-args", "{size: 3}"], {}, "line 1, column 2"),
        (["--env-args", "[3]"], {}, "must be a JSON object"),
        (["--num-train", 0], {}, "-1 for all"),
        (["--output-dir", "/dev/null/data"], {}, "Cannot create the folder"),
    ],
)
def test_wrong_arguments_are_refused_and_write_nothing(prepare, tmp_path, flags, args, phrase):
    assert_refused(prepare(*flags, **args), phrase)
    assert contents(tmp_path) == {}


def tasks_of(numbers):
    return (ExportedTask([{"role": "user", "content": str(n)}], str(n), json.dumps({"x": "x" * 1000})) for n in numbers)


@given(st.lists(st.integers(0, 30), min_size=2).filter(lambda numbers: len(set(numbers)) > 1), st.integers(0, 3))
def test_a_hold_out_is_disjoint_and_loses_no_other_task(numbers, seed):
    chosen = HoldOut(spool := Spool(tasks_of(numbers), io.StringIO()), -1, -1, seed)
    validation = [int(task.task_id) for task in chosen.validation()]
    train = [int(task.task_id) for task in Excluding(spool.everything(), chosen.identity, chosen.held_out, False)]
    assert len(set(validation)) == len(validation) == max(1, len(set(numbers)) // 5)
    assert train == [number for number in numbers if number not in validation]


def test_an_endless_taskset_with_too_few_distinct_tasks_is_given_up():
    with pytest.raises(UserError, match="2 distinct"):
        HoldOut(Spool(tasks_of(itertools.cycle([0, 1])), io.StringIO()), 10, 5, 0)


@pytest.mark.slow
def test_memory_does_not_grow_with_the_number_of_tasks(tmp_path):
    def peak(count):
        tracemalloc.start()
        with (tmp_path / "spool").open("w+") as file:
            chosen = HoldOut(spool := Spool(tasks_of(range(count)), file), -1, -1, 0)
            kept = Excluding(spool.everything(), chosen.identity, chosen.held_out, endless=False)
            assert write_tasks(tmp_path / "train.parquet", kept, "id", "name", {}) == count - CAP
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    small = peak(5000)
    assert peak(40_000) < 1.5 * small


def test_a_declared_test_split_is_used_for_validation_and_never_trained_on_unasked():
    train, validation = plan_splits(SplitArgument("split", "test", ["train", "test"]), ExportRequest())
    assert (train.args, validation.args) == ({"split": "train"}, {"split": "test"})
    with pytest.raises(UserError, match="--train-split test"):
        plan_splits(SplitArgument("split", "test", []), ExportRequest())
