"""No file of the user's is overwritten, no run loses its tasks, and no export outlives what it was made from."""

import json
import os
import shutil
from dataclasses import replace

import pyarrow.parquet as pq
import pytest
from support.packages import ROOT, assert_refused, contents, write_package
from support.reports import before_and_after, data_of
from support.runs import episodes, quick

from skyrl_verifiers.commands.inputs.data import load_data
from skyrl_verifiers.commands.inputs.models import format_of
from skyrl_verifiers.config.export import ExportRequest
from skyrl_verifiers.config.resolve import resolve
from skyrl_verifiers.config.settings import compose_settings
from skyrl_verifiers.data import staleness
from skyrl_verifiers.data.export import export
from skyrl_verifiers.data.folder import Manifest, read_manifest, replacing_export, write_manifest
from skyrl_verifiers.data.schema import ExportedTask, write_tasks
from skyrl_verifiers.data.staleness import input_digests, stale_input
from skyrl_verifiers.data.tasks import TaskDataset
from skyrl_verifiers.environments.environment import Environment
from skyrl_verifiers.environments.install import ensure_installed
from skyrl_verifiers.environments.store import Store
from skyrl_verifiers.errors import UserError
from skyrl_verifiers.files import sha256
from skyrl_verifiers.reporter import Reporter

NAMES = ("train.parquet", "validation.parquet", "manifest.json")


def export_to(folder, train=range(8), validation=(8, 9), env_id="quiz", distinct=100):
    """An export of numbered tickets, with no worker."""
    with replacing_export(folder, Reporter()) as staging:
        files = {}
        for name, numbers in zip(NAMES, (train, validation), strict=False):
            prompts = {n: [{"role": "user", "content": f"Ticket {n % distinct}"}] for n in numbers}
            tasks = [ExportedTask(prompt, str(n), json.dumps({"ticket_id": n})) for n, prompt in prompts.items()]
            if tasks:
                rows = write_tasks(staging / name, tasks, env_id, "quiz", {})
                files[name] = {"rows": rows, "sha256": sha256(staging / name)}
        write_manifest(staging, Manifest({"id": env_id}, ExportRequest(), {}, files))


@pytest.mark.parametrize("exported", [False, True], ids=["the user's own", "ours, replaced"])
@pytest.mark.parametrize("name", NAMES)
def test_prepare_refuses_a_folder_with_a_file_that_is_not_its_own(skyvf, home, name, exported):
    (folder := home / "mine").mkdir()
    if exported:
        export_to(folder)
    (folder / name).write_text('{"format_version": 1, "mine": true}')
    before = contents(folder), folder.stat().st_mtime_ns
    assert_refused(skyvf("prepare", "reverse-words", "--output-dir", folder, "--num-eval", 0), name, "--output-dir")
    assert (contents(folder), folder.stat().st_mtime_ns) == before


def test_a_file_that_appears_during_an_export_and_a_link_are_left_alone(tmp_path):
    with pytest.raises(UserError, match=r"train\.parquet"), replacing_export(tmp_path, Reporter()):
        (tmp_path / "train.parquet").write_text("mine")
    assert contents(tmp_path) == {tmp_path / "train.parquet": b"mine"}
    (tmp_path / "train.parquet").unlink()
    (tmp_path / "train.parquet").symlink_to("unmounted")
    with pytest.raises(UserError, match=r"train\.parquet"):
        export_to(tmp_path)


def test_a_report_replaces_only_a_report(skyvf, home):
    run = before_and_after(home / "run", [0, 0], [1, 1])
    assert [skyvf("report", "run").returncode for _ in range(2)] == [0, 0]
    for page, flags in ((home / "index.html", ["--output", "index.html"]), (run.report, [])):
        page.write_text("<h1>Mine</h1>")
        assert_refused(skyvf("report", "run", *flags), "is left alone")
        assert page.read_text() == "<h1>Mine</h1>"


@pytest.fixture
def load(home, tokenizer):
    def run(start=None):
        words = [f"data.train_data={home}/train.parquet", f"data.val_data={home}/validation.parquet"]
        cfg = resolve(compose_settings(None, None, None, [], words, []))
        return load_data(cfg, format_of(tokenizer, cfg), Reporter(), start)

    return run


@pytest.mark.parametrize("recorded", [("data", "data_files"), ("data",)], ids=["now", "an earlier release"])
def test_a_run_finds_its_tasks_after_any_number_of_exports(load, home, recorded):
    export_to(home, validation=[8])
    export_to(home)
    record = load().record()
    for train, validation in [(range(4), [9]), (range(8), [9]), (range(4), [9]), (range(5), [])]:
        export_to(home, train, validation)
    assert load({key: record[key] for key in recorded}).fingerprints() == record["data"]
    assert len(list((home / ".earlier").iterdir())) == 4


def test_files_with_a_leak_lose_it_in_a_new_run_and_keep_it_in_one_that_began_on_them(load, home):
    export_to(home, range(20), [20, 21], distinct=10)
    assert (len(load().train), load().overlap.same_prompt) == (16, 0)
    whole = [TaskDataset.read([str(home / name)]).fingerprint() for name in NAMES[:2]]
    start = {"data": dict(zip(("training", "validation"), whole, strict=True))}
    resumed = load(start)
    assert (resumed.fingerprints(), resumed.overlap.trained_on) == (start["data"], 2)
    assert load(resumed.record()).fingerprints() == start["data"]

    export_to(home, range(20), range(20, 30), distinct=10)
    with pytest.raises(UserError, match="Every training task has the prompt of a validation task"):
        load()


@pytest.mark.slow
def test_files_of_a_single_turn_environment_lose_a_leak_that_looks_like_a_game(load, home):
    environment = ensure_installed(Store(), "reverse-words", Reporter(), {})
    export(environment, ExportRequest({}, 4, 2), home / "prepared", Reporter())
    assert read_manifest(home / "prepared").single_turn is True

    export_to(home, range(100), [100], environment.id, distinct=5)
    manifest = json.loads((home / "manifest.json").read_text())
    for recorded, kept in [(True, 80), (False, 100), (None, 80)]:
        for name, numbers in zip(NAMES, (range(100), [100]), strict=False):
            prompts = {n: [{"role": "user", "content": f"Ticket {n % 5}"}] for n in numbers}
            tasks = [ExportedTask(prompt, str(n), json.dumps({"customer": n})) for n, prompt in prompts.items()]
            write_tasks(home / name, tasks, environment.id, "quiz", {})
            manifest["files"][name]["sha256"] = sha256(home / name)
        manifest.pop("single_turn", None)
        write(home / "manifest.json", json.dumps(manifest | ({} if recorded is None else {"single_turn": recorded})))
        assert len(load().train) == kept
    whole = [TaskDataset.read([str(home / name)]).fingerprint() for name in NAMES[:2]]
    start = {"data": dict(zip(("training", "validation"), whole, strict=True))}
    resumed = load(start)
    assert (resumed.fingerprints(), resumed.overlap.trained_on) == (start["data"], 1)


@pytest.fixture
def watched(home):
    """A folder environment, and a function that records its inputs and returns one that says what is stale."""
    folder = write_package(home / "echo", fields='source: str = __import__("os").environ.get("TICKET_SOURCE", "")')
    environment = Environment(str(folder), "folder", "echo-env", "1", "echo_env", "v1", "0.4.0", "", None, "")

    def record(**args):
        manifest = Manifest({}, ExportRequest(args), {}, {}, input_digests(environment, args))
        return lambda **changed: stale_input(replace(manifest, **changed), environment)

    return record


def write(path, text="one"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


@pytest.mark.parametrize(
    ("file", "args"),
    [
        ("tickets.csv", {"path": "tickets.csv"}),
        ("tickets.csv", {"sources": [{"url": "~/tickets.csv"}]}),
        ("mine/deep/.tickets.csv", {"folder": "mine"}),
        ("mine/train.parquet", {"folder": "mine"}),
        ("mine/a.csv", {"pattern": "mine/*.csv"}),
        ("granted/tickets.csv", {}),
        ("echo/.data/tickets.csv", {}),
        ("echo/outputs/tickets.csv", {}),
        ("linked/tickets.csv", {}),
    ],
)
def test_an_edit_to_any_file_that_the_environment_can_read_is_noticed(watched, home, monkeypatch, file, args):
    monkeypatch.setenv("SKYVF_ALLOW_READ", str(write(home / "granted/other.csv").parent))
    write(home / "mine/manifest.json", "{}")
    (home / "echo/link").symlink_to(write(home / "linked/other.csv").parent)
    (home / "mine/loop").symlink_to(home / "mine")
    path = write(home / file)
    stale, times = watched(**args), path.stat()
    assert stale() is None
    write(path, "two")
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert "has changed" in stale()
    write(path)
    assert stale() is None
    path.unlink()
    assert "has changed" in stale()


def test_our_own_output_and_a_tools_files_are_no_edit(watched, home):
    write(home / "echo/tickets.csv")
    for stale in (watched(), watched(folder="echo")):
        for folder in (home / "echo/out", home / "echo/out"):
            export_to(folder, range(3 + folder.exists()), env_id=str(home / "echo"))
        for name in ("runs/one/logs/trainer.log", "runs/one/metrics.jsonl", ".git/index", "__pycache__/echo.pyc"):
            write(home / "echo" / name, str(id(stale)))
        assert stale() is None
    stale = watched(folder="echo/out")
    export_to(home / "echo/out", env_id=str(home / "echo"))
    assert stale() is None
    export_to(home / "echo/out", env_id="another environment")
    assert "has changed" in stale()


def test_large_files_and_folders_are_never_taken_for_unchanged(watched, home, monkeypatch):
    path = write(home / "mine/large.csv")
    monkeypatch.setattr(staleness, "MOST_HASHED_BYTES", 2)
    monkeypatch.setattr(staleness, "sha256", None)
    stale = watched(folder="mine")
    assert stale() is None
    shutil.copystat(path, write(home / "copy.csv", "two"))
    os.link(home / "copy.csv", home / "new.csv")
    (home / "new.csv").replace(path)
    assert "has changed" in stale()
    monkeypatch.setattr(staleness, "MOST_ENTRIES", 0)
    assert "too many files" in watched(folder="mine")()


def test_a_manifest_of_an_earlier_release_still_watches_its_file(watched, home):
    recorded = {"tickets.csv": sha256(write(home / "tickets.csv"))}
    stale = watched(path="tickets.csv")
    assert stale(inputs=recorded) is None
    write(home / "tickets.csv", "two")
    assert "has changed" in stale(inputs=recorded)


def test_a_variable_that_the_environment_reads_is_watched_unless_it_is_a_secret(watched, monkeypatch):
    monkeypatch.setenv("SKYVF_ALLOW_VARIABLES", "TICKET_*")
    stale = watched()
    monkeypatch.setenv("TICKET_API_KEY", "sk-not-a-real-key")
    assert stale() is None
    monkeypatch.setenv("TICKET_SOURCE", "march")
    assert stale() == "$TICKET_SOURCE has changed"


@pytest.mark.parametrize("granted", ["mine", "mine/huggingface", "mine/huggingface/hub"])
def test_a_folder_that_may_be_written_is_watched_but_not_the_hugging_face_cache(watched, home, monkeypatch, granted):
    files = write(home / "mine/huggingface/hub/model"), write(home / "mine/tickets.csv"), write(home / "out/a.csv")
    monkeypatch.setenv("HF_HOME", str(home / "mine/huggingface"))
    monkeypatch.setenv("SKYVF_ALLOW_WRITE", f"{home / granted}:{home / 'out'}")
    stale = watched()
    write(files[0], "two")
    assert stale() is None
    write(files[2], "two")
    assert stale() == f"{home / 'out'} has changed"
    write(files[1], "two")
    assert stale() == f"{home / ('mine' if granted == 'mine' else 'out')} has changed"


@pytest.mark.parametrize("kind", ["folder", "bundled"])
def test_a_variable_that_stands_for_an_argument_is_watched_unless_it_is_a_key(home, monkeypatch, kind):
    env_id = "wordle" if kind == "bundled" else str(write_package(home / "echo"))
    environment = Environment(env_id, kind, "echo", "1", "echo", "v1", "0.4.0", "", None, "")
    values = {"LEVEL": "easy", "JUDGE": "plain", "OTHER": "plain", "DB": "postgres://me:hunter2hunter2@localhost/db"}
    for name, value in values.items():
        monkeypatch.setenv(name, value)
    args = {"level": "env:LEVEL", "api_key": "env:JUDGE", "api_key_var": "OTHER", "database": "env:DB"}
    manifest = Manifest({}, ExportRequest(args), {}, {}, input_digests(environment, args))
    assert (list(manifest.inputs), stale_input(manifest, environment)) == (["$LEVEL"], None)
    monkeypatch.setenv("LEVEL", "hard")
    assert stale_input(manifest, environment) == "$LEVEL has changed"


def write_tickets(path, word):
    rows = [f"{n},{word} {n % 10},reply {n},customer {n}" for n in range(120)]
    write(path, "\n".join(["ticket_id,text,team,customer", *rows]))


def questions(run, phase):
    return {json.loads(row["messages"])[0]["content"] for row in episodes(run, phase)}


@pytest.mark.slow
def test_tickets_from_a_csv_are_split_by_prompt_follow_an_edit_and_resume(skyvf, home, tiny_model):
    tickets = ensure_installed(Store(), str(ROOT / "tests/envs/tickets"), Reporter()).id
    prepare = ["prepare", tickets, "--env-args", json.dumps({"path": "tickets.csv"})]
    train = ["train", tickets, "env.args.path=tickets.csv", *quick(tiny_model)]

    def prepared(name):
        return {row[-1]["content"] for row in pq.read_table(home / "data/tickets" / name)["prompt"].to_pylist()}

    write_tickets(home / "tickets.csv", "Old")
    assert "Left out 22 training tasks" in skyvf(*prepare).stderr
    old_train, old_validation = map(prepared, NAMES[:2])
    assert (len(old_train), len(old_validation), old_train & old_validation) == (8, 2, set())
    first = skyvf(*train, "run_dir=old", "trainer.max_training_steps=1")
    assert (first.returncode, "exports its own" in first.stderr) == (0, False), first.stderr

    write_tickets(home / "tickets.csv", "New")
    assert "tickets.csv has changed" in " ".join(
        skyvf(*train, "run_dir=new", "trainer.max_training_steps=1").stderr.split()
    )
    assert {text[:3] for phase in ("train", "eval") for text in questions(home / "new", phase)} == {"New"}

    assert skyvf(*prepare, "--seed", 1).returncode == 0
    assert {text[:3] for text in prepared("train.parquet")} == {"New"}
    resumed = skyvf("train", "--resume", "old", "trainer.max_training_steps=2")
    assert resumed.returncode == 0, resumed.stderr
    assert questions(home / "old", "train") <= old_train
    assert questions(home / "old", "eval") == old_validation


@pytest.mark.slow
def test_train_check_and_the_report_count_the_prompts_that_are_rightly_alike(skyvf, home, tiny_model, scenarios):
    words = ["scenarios", "env.args.fault=seeded", *quick(tiny_model)]
    sentence = "2 of 2 validation tasks have the same prompt as a training task"
    assert skyvf("prepare", "scenarios", "--env-args", '{"fault": "seeded"}').returncode == 0
    assert sentence in skyvf("train", *words, "run_dir=run", "trainer.max_training_steps=1").stderr
    assert sentence in data_of(home / "run/report.html")["runs"][0]["overlap"]
    record = json.loads(skyvf("check", *words, "--json", "--tasks", 2).stdout)
    assert record["splits"]["same_prompt"] == 2
    assert [sentence in one["message"] for one in record["findings"] if one["code"] == "same_prompt"] == [True]
