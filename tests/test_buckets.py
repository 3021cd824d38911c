"""Checkpoints in object storage, against a local S3 server."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import s3fs
import torch
from support.gpus import CpuRun, in_float32, quiet_variables
from support.leaks import files_holding
from support.packages import assert_refused
from support.runs import largest_difference, metrics, quick
from support.s3 import SECRET, local_s3

from skyrl_verifiers.buckets import BucketPath
from skyrl_verifiers.errors import StorageError, UserError
from skyrl_verifiers.runs.checkpoints import Progress, checkpoints_at
from skyrl_verifiers.runs.folder import RunFolder
from skyrl_verifiers.runs.mirror import Mirror


@pytest.fixture(scope="module")
def store():
    with local_s3() as (store, _):
        yield store


@pytest.fixture
def url(store, tmp_path):
    return f"s3://runs/{tmp_path.name}"


def inside(store, url):
    return sorted(f"s3://{name}".removeprefix(f"{url}/") for name in store.find(url))


def test_only_whole_checkpoints_count_and_only_the_runs_own_are_deleted(store, url):
    checkpoints = checkpoints_at(url)
    assert checkpoints.latest() is None
    checkpoints.claim("first")
    store.pipe_file(f"{url}-other/global_step_1/policy/state.pt", b"theirs")
    for step in (1, 10, 11):
        store.pipe_file(f"{url}/global_step_{step}/policy/state.pt", b"ours")
    checkpoints.commit(Progress(1), keep=1)
    checkpoints.commit(Progress(10, 12), keep=1)
    assert checkpoints.latest() == Progress(10, 12)
    checkpoints.delete_unfinished()
    assert inside(store, url) == ["global_step_10/policy/state.pt", "global_step_10/progress.json", "owner.json"]
    assert store.cat_file(f"{url}-other/global_step_1/policy/state.pt") == b"theirs"
    with pytest.raises(UserError, match="another run's"):
        checkpoints.check_owner("second")


@pytest.mark.parametrize("failing", ["_call_s3", "_iterdir"])
def test_an_outage_is_never_taken_for_a_missing_checkpoint(store, url, monkeypatch, failing):
    checkpoints = checkpoints_at(url)
    checkpoints.commit(Progress(1), keep=1)

    def down(self, *args, **named):
        raise OSError("Service Unavailable")

    with monkeypatch.context() as patch:
        patch.setattr(s3fs.S3FileSystem, failing, down)
        for attempt in (checkpoints.latest, checkpoints.delete_unfinished):
            with pytest.raises(StorageError, match="Service Unavailable"):
                attempt()
    assert checkpoints.latest() == Progress(1)


def a_run(path, url):
    run = RunFolder(path)
    for name in ("best/1/weights", "logs/trainer.log", ".model/weights", "rollouts/train-1.parquet"):
        (path / name).parent.mkdir(parents=True)
        (path / name).write_text(name)
    run.write_start({"run_id": "one", "settings": {"run_dir": str(path), "trainer.ckpt_path": url}})
    run.write_summary({"status": "running"})
    run.append_metrics(1, {})
    return run


def test_the_copy_follows_the_folder_and_only_changes_are_sent(store, url, tmp_path, monkeypatch):
    mirror, first = Mirror(BucketPath(url)), a_run(tmp_path / "first", url)
    mirror.upload(first)
    mirror.download(second := mirror.folder_for(str(tmp_path / "second")))
    assert (second.best / "1/weights").read_text() == "best/1/weights"
    shutil.rmtree(second.best)
    second.append_metrics(2, {})

    sent, upload = [], BucketPath.upload
    monkeypatch.setattr(BucketPath, "upload", lambda self, file: (sent.append(file), upload(self, file)))
    mirror.upload(second)
    assert sent == [second.metrics]
    assert inside(store, f"{url}/run") == ["metrics.jsonl", "rollouts/train-1.parquet", "run.json"]
    (checkpoints := checkpoints_at(url)).claim("one")
    checkpoints.commit(Progress(2), keep=1)
    first.write_summary({"status": "finished"})
    mirror.download(mirror.folder_for(None))
    assert (first.read_metrics(), first.status()) == ([{"step": 1}, {"step": 2}], None)


def test_a_fetch_writes_over_no_other_files_and_no_later_result(store, url, tmp_path):
    mirror, run = Mirror(BucketPath(url)), a_run(tmp_path / "run", url)
    mirror.upload(run)
    with pytest.raises(UserError, match="something other than this run"):
        mirror.folder_for(str(tmp_path))
    run.append_metrics(2, {})
    run.write_summary({"status": "finished"})
    mirror.download(run)
    assert len(run.read_metrics()) == 2
    store.pipe_file(f"{url}/files.json", json.dumps({"format_version": 1, "files": {"../out": [1, 1]}}).encode())
    with pytest.raises(UserError, match="outside the run folder"):
        mirror.folder_for(None)


def test_a_bucket_that_cannot_be_used_is_named_before_anything_starts(skyvf, home, url, monkeypatch):
    words = ["train", "reverse-words", "run_dir=run"]
    assert_refused(skyvf(*words, "trainer.ckpt_path=s3://missing/run"), "s3://missing/run cannot be used", "exists")
    assert_refused(skyvf("train", "--resume", url), "holds no run")
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    assert_refused(skyvf(*words, "trainer.ckpt_path=gs://runs/one"), "uv pip install gcsfs")
    assert list(home.iterdir()) == []


def recipe(model, *more):
    kl = ["trainer.algorithm.use_kl_loss=true", "trainer.update_ref_every_epoch=true", "trainer.epochs=4"]
    constant = ["trainer.policy.optimizer_config.scheduler=constant_with_warmup", "trainer.ckpt_interval=1"]
    return ["scenarios", *quick(model), *kl, *constant, *more]


@pytest.mark.slow
def test_a_run_whose_machine_is_lost_ends_as_one_that_never_stopped(scenarios, skyvf, home, tiny_model, store, url):
    def train(*words):
        result = skyvf("train", *words)
        assert result.returncode == 0, result.stderr
        return result

    assert skyvf("prepare", "scenarios", "--env-args", '{"size": 12}').returncode == 0
    train(*recipe(tiny_model), "run_dir=whole", "trainer.max_training_steps=5")
    train(*recipe(tiny_model), "run_dir=lost", "trainer.max_training_steps=3", f"trainer.ckpt_path={url}/")
    assert_refused(skyvf("train", *recipe(tiny_model), f"trainer.ckpt_path={url}"), "another run's checkpoints")
    (home / "lost").rename(home / "stale")
    shutil.rmtree(home / "data")
    store.pipe_file(f"{url}/global_step_4/policy/state.pt", b"cut off")

    assert "after step 3" in train("--resume", url, "run_dir=found", "trainer.max_training_steps=5").stderr
    assert [row["step"] for row in metrics(home / "found")] == [0, 1, 2, 3, 4, 5]
    assert largest_difference(home / "found/model", home / "whole/model") < 1e-5
    assert largest_difference(home / "found/model", tiny_model) > 1e-3
    assert checkpoints_at(url).steps() == [5]
    assert store.cat_file(f"{url}/run/model/model.safetensors") == (home / "found/model/model.safetensors").read_bytes()
    assert not (home / "found/checkpoints").exists() and not list(home.glob("s3*"))

    assert "has taken all its steps" in train("--resume", "stale").stderr
    assert json.loads(store.cat_file(f"{url}/run/run.json"))["settings"]["trainer.max_training_steps"] == 5
    assert largest_difference(home / "found/model", home / "stale/model") == 0

    RunFolder(home / "found").write_summary({"status": "interrupted"})
    shutil.rmtree(home / "found/best", ignore_errors=True)
    assert "checkpoint of step 5" in skyvf("export", "found", "--output", "exported").stderr
    assert largest_difference(home / "exported", home / "found/model") == 0


@pytest.mark.slow
def test_skyrls_workers_write_their_shards_and_an_adapter_there_and_resume(scenarios, home, tiny_model, store, url):
    lora = ["trainer.policy.model.lora.rank=4", "trainer.placement.policy_num_gpus_per_node=2", *in_float32("policy")]
    words = ["scenarios", *quick(tiny_model), *lora, "trainer.algorithm.use_kl_loss=false", "trainer.eval_interval=-1"]
    with quiet_variables() as variables:
        CpuRun(variables, "train", *words, "run_dir=run", f"trainer.ckpt_path={url}").wait()
        names = inside(store, f"{url}/global_step_2/policy")
        assert {"optim_world_size_2_rank_1.pt", "lora_adapter/adapter_model.safetensors"} <= set(names)
        shutil.rmtree(home / "run")
        resumed = CpuRun(variables, "train", "--resume", url, "trainer.max_training_steps=3").wait()
        assert not files_holding(Path(variables["RAY_TMPDIR"]), SECRET)
    assert "after step 2" in resumed.stderr
    assert [row["step"] for row in metrics(home / "run")] == [1, 2, 3]
    assert not files_holding(home / "run", SECRET) and not list(home.glob("s3*"))
    with store.open(f"{url}/global_step_3/policy/optim_world_size_2_rank_1.pt") as file:
        assert {int(one["step"]) for one in torch.load(file, weights_only=False)["state"].values()} == {3}
