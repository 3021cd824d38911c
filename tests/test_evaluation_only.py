"""An environment that has only evaluation tasks trains on a part of them, and says so."""

from contextlib import nullcontext
from types import SimpleNamespace

import pyarrow.parquet as pq
import pytest
from support.classic import game_for
from support.packages import write_package
from support.runs import episodes, quick

from skyrl_verifiers.config.export import ExportRequest
from skyrl_verifiers.data import export as exporting
from skyrl_verifiers.environments.process import WorkerError
from skyrl_verifiers.errors import UserError
from skyrl_verifiers.reporter import Reporter
from skyrl_verifiers.worker.wire import SplitArgument

SAID = "offers only evaluation tasks"
EXAM, LESSONS = range(10), range(100, 120)


@pytest.fixture
def exported(monkeypatch, tmp_path):
    """Both files' tasks and the warning, given the datasets of each split. The default split is `test`."""

    def run(splits, choices=(), validation_only=False, **request):
        def tasks(args, wanted):
            if (datasets := splits.get(args.get("split", "test"))) is None:
                raise WorkerError("exam", "ConnectionError: the download failed")
            part = next(part for part in wanted if part in datasets)
            rows = (
                {"prompt": [{"role": "user", "content": str(n)}], "task_id": str(n), "payload": "{}"}
                for n in datasets[part]
            )
            return {"endless": False, "part": part, "parts": list(datasets)}, rows

        def numbers(name):
            rows = pq.read_table(tmp_path / "data" / name)["prompt"].to_pylist() if name in manifest.files else []
            return [int(row[0]["content"]) for row in rows]

        description = SimpleNamespace(split=SplitArgument("split", "test", list(choices)))
        worker = SimpleNamespace(description=description, tasks=tasks)
        monkeypatch.setattr(exporting, "inspecting", lambda *_, **__: nullcontext(worker))
        monkeypatch.setattr(exporting, "input_digests", lambda *_: {})
        exam = SimpleNamespace(id="exam", name="exam", version="1", api="classic", verifiers="0.3.1", fingerprint=str)
        manifest = exporting.export(exam, ExportRequest(**request), tmp_path / "data", Reporter(), validation_only)
        return numbers("train.parquet"), numbers("validation.parquet"), manifest.about_splits()

    return run


@pytest.mark.parametrize(
    "splits",
    [
        {"test": {"eval": EXAM}, "train": {"eval": LESSONS}},
        {"test": {"train": EXAM}, "train": {"train": [*EXAM, *LESSONS]}},
        {name: {"train": LESSONS, "eval": EXAM} for name in ("test", "train")},
        {"test": {"train": LESSONS, "eval": EXAM}},
    ],
)
def test_training_tasks_are_found_behind_a_default_for_evaluation(exported, splits):
    assert exported(splits) == ([*LESSONS], [*EXAM], None)
    assert exported(splits, num_eval=2) == ([*LESSONS], [0, 1], None)
    assert exported(splits, num_eval=0) == ([*LESSONS], [], None)
    assert exported(splits, validation_only=True) == ([], [*EXAM], None)


@pytest.mark.parametrize("sizes", [{}, {"num_eval": 2}, {"num_eval": 0}, {"num_train": 4}], ids=str)
@pytest.mark.parametrize(
    ("train", "cause"), [(None, "the download failed"), ({"eval": EXAM[::-1]}, "only the evaluation tasks")]
)
def test_a_training_split_that_fails_or_repeats_the_benchmark_is_named_in_the_warning(exported, train, cause, sizes):
    seen, held_out, warning = exported({"test": {"eval": EXAM}, "train": train}, **sizes)
    assert seen and set(seen) <= set(EXAM) - set(held_out)
    assert [phrase in warning for phrase in (SAID, "split='train'", cause)] == [True] * 3


def test_the_user_chooses_among_listed_splits_unless_all_are_for_evaluation(exported):
    splits = {"test": {"eval": EXAM}, "train_sft": {"eval": LESSONS}}
    with pytest.raises(UserError, match="--train-split NAME"):
        exported(splits, choices=splits)
    assert exported(splits, choices=splits, validation_only=True) == ([], [*EXAM], None)
    assert SAID in exported(splits, choices=["test", "validation"])[2]


@pytest.mark.slow
@pytest.mark.parametrize("api", ["classic", "v1"])
def test_prepare_train_and_check_split_it_and_each_says_so_once(skyvf, home, tiny_model, api):
    if api == "classic":
        env, flags = game_for("0.3.1").id, ["--env-args", '{"train": 0, "evaluation": 10}']
    else:
        env, flags = write_package(home / "exam", "exam", fields='split: str = "test"', words="range(10)"), []
    given = [*quick(tiny_model), f"env.data_dir={home}/tasks"]
    prepared = skyvf("prepare", env, "--output-dir", "tasks", *flags)
    trained = skyvf("train", env, "run_dir=run", *given)
    checked = skyvf("check", env, "--tasks", 2, *given)
    assert (prepared.returncode, trained.returncode) == (0, 0), prepared.stderr + trained.stderr
    assert "Verdict" in checked.stdout
    assert [result.stderr.count(SAID) for result in (prepared, trained, checked)] == [1, 1, 1]

    assert pq.read_metadata(home / "tasks/train.parquet").num_rows == 8
    seen, held_out = ({row["task_id"] for row in episodes(home / "run", phase)} for phase in ("train", "eval"))
    assert (len(seen), len(held_out), seen & held_out) == (8, 2, set())
