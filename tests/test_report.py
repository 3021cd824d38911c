"""What `skyvf report` concludes, which folders it reads, and how large its page may get."""

import os
import random
import shutil
import sys

import pyarrow.parquet as pq
import pytest
from scipy.stats import ttest_rel
from support.packages import assert_refused, contents, run
from support.reports import before_and_after, chat, data_of, log, new_run, played

from skyrl_verifiers.data.schema import VERSION_KEY
from skyrl_verifiers.report import curves
from skyrl_verifiers.report.live import LiveReport
from skyrl_verifiers.report.reader import RunReader
from skyrl_verifiers.report.sizes import size
from skyrl_verifiers.report.transcript import shortened
from skyrl_verifiers.reporter import Reporter
from skyrl_verifiers.runs.rollouts import RolloutFile, write_rollouts

TEN_MEGABYTES = 10_000_000
LOW, HIGH = [0.0, 0.2] * 10, [1.0, 0.6] * 10


@pytest.fixture
def report(skyvf, home):
    def write(*runs):
        result = skyvf("report", *(one.path for one in runs))
        assert result.returncode == 0, result.stderr
        page = runs[0].report if len(runs) == 1 else home / "comparison.html"
        assert result.stdout.splitlines()[-1] == f"Report: {page}"
        assert page.stat().st_size < TEN_MEGABYTES
        return data_of(page)

    return write


@pytest.mark.parametrize(
    ("before", "after", "headline", "words"),
    [
        (LOW, HIGH, "improved", "rose from 0.10 to 0.80 in 2 steps, a change of +0.70 (95% interval +0.56 to +0.84)"),
        (HIGH, LOW, "got worse", "fell from 0.80 to 0.10"),
        ([0, 1] * 10, [1, 0] * 9 + [1, 1], "could be noise", "The interval includes zero, so this could be noise."),
        ([0] * 3, [1] * 3, "could be noise", "Only 3 tasks changed, so this could be noise."),
        ([0], [1], "could be noise", "On the one held-out task"),
        (LOW, LOW, "did not change", "No task's reward changed."),
        ([1e-5, 2e-5] * 10, [4e-5, 6e-5] * 10, "improved", "from 0.000015 to 0.000050"),
        (LOW, ["broken"] * 20, "no before and after", "Nothing was scored after 2 steps, when 20 episodes failed."),
        (LOW, HIGH[:8] + ["broken"] * 12, "no before and after", "Over half of an evaluation's episodes failed"),
    ],
)
def test_the_answer_says_what_happened(report, tmp_path, before, after, headline, words):
    data = report(before_and_after(tmp_path / "run", before, after))
    (answer,) = data["runs"][0]["answers"]
    assert headline in data["headline"]
    assert words in answer["sentence"]


def test_tasks_are_paired_by_identity_and_failures_are_not_rewards(report, tmp_path):
    rng, folder = random.Random(0), new_run(tmp_path / "run")
    before = {task: [rng.gauss(task, 0.1) for _ in range(3)] for task in range(30)}
    after = {task: [rng.gauss(task + 0.2, 0.1) for _ in range(3)] for task in reversed(range(30))}
    after[0], after[1][0] = ["broken"] * 3, "broken"
    for step, side in enumerate((before, after)):
        log(folder, step, held_out=[played(task, x, sample=n) for task in side for n, x in enumerate(side[task])])
    (shown,) = report(folder)["runs"]

    scored = [[[x for x in side[task] if x != "broken"] for task in range(1, 30)] for side in (after, before)]
    low, high = ttest_rel(*([sum(xs) / len(xs) for xs in side] for side in scored)).confidence_interval()
    (answer,) = shown["answers"]
    assert answer["reward"]["range"] == pytest.approx([low, (low + high) / 2, high], rel=1e-5)
    assert "4 episodes failed and are left out. 1 task had a score on one side only." in answer["sentence"]
    assert sorted(int(pair["after"]["task"]) for pair in shown["pairs"]) == list(range(1, 30))
    assert all(pair["before"]["task"] == pair["after"]["task"] for pair in shown["pairs"])
    assert None not in [pair["after"]["reward"] for pair in shown["pairs"]]


def test_each_environment_and_agent_has_its_own_answer_though_they_share_task_ids(report, tmp_path):
    folder = new_run(tmp_path / "run")
    for step, (up, down) in enumerate([(LOW, HIGH), (HIGH, LOW)]):
        episodes = [played(n, x, "up", metrics={"success": 1 - step}) for n, x in enumerate(up)]
        episodes += [played(n, x, "down") for n, x in enumerate(down)]
        log(folder, step, held_out=episodes + [played(n, {"x": x, "o": -x}, "duel") for n, x in enumerate(up)])
    data = report(folder)
    answers = {(one["environment"], one["agent"]): one for one in data["runs"][0]["answers"]}
    assert {key: one["verdict"] for key, one in answers.items()} == {
        ("up", ""): "better",
        ("down", ""): "worse",
        ("duel", "x"): "better",
        ("duel", "o"): "worse",
    }
    assert data["headline"] == "Of 4 results, 2 improved and 2 got worse."
    assert "But fewer tasks were solved" in answers["up", ""]["sentence"]


def test_several_runs_are_compared_by_their_keys(report, tmp_path):
    paths = [tmp_path / name / "run" for name in "ab"]
    configs = [{"lr": n, "seed": 1, "ckpt_path": f"{path}/checkpoints"} for n, path in enumerate(paths)]
    runs = [
        before_and_after(paths[0], LOW, LOW, config=configs[0]),
        before_and_after(paths[1], LOW, HIGH, config=configs[1] | {"extra": True}),
    ]
    data = report(*runs)
    assert [one["name"] for one in data["runs"]] == ["a/run", "b/run"]
    assert data["learned"] == "Of 2 runs, 1 improved and 1 did not change."
    assert "which is 0.70 above" in data["comparison"]["results"][0]["sentence"]
    differing = {row["key"]: row["values"] for row in data["settings"]["rows"] if row["kind"] == "differs"}
    assert differing == {"lr": ["0", "1"], "extra": [None, "true"]}

    for one in runs:
        (one.rollouts / "step-000000-eval.parquet").unlink()
    assert report(*runs)["headline"].startswith("lr=1 scored highest")


def test_a_run_that_is_going_dead_damaged_or_moved_is_read(report, tmp_path):
    folder = before_and_after(tmp_path / "run", LOW, HIGH, status="running")
    log(folder, 3, [played("c", 1.0)], metrics={"policy/grad_norm": float("nan")})
    with folder.held():
        assert report(folder)["runs"][0]["status"] == "running"

    write_rollouts(folder.rollouts, 4, "train", [played("d", "the scorer broke")])  # Its step was never logged.
    with folder.metrics.open("ab") as file:
        file.write(b'\xff\x00 not JSON\n[1]\n{"step": 4, "reward/avg_ra')
    (folder.rollouts / ".step-000005-eval.parquet.0a1b.tmp").write_bytes(b"PAR1")
    (folder.rollouts / "step-000004-eval.parquet").write_bytes(b"PAR1 cut short")
    earlier = folder.rollouts / "step-000002-eval.parquet"
    pq.write_table(pq.ParquetFile(earlier).read().drop_columns("retried"), earlier)
    moved = type(folder)(folder.path.rename(tmp_path / "moved here"))
    (shown,) = report(moved)["runs"]
    assert (shown["status"], shown["steps"], shown["answers"][0]["verdict"]) == ("dead", 3, "better")
    assert shown["warnings"] == [
        "rollouts/step-000004-eval.parquet could not be read.",
        "The last evaluation was at step 2, and training went on to step 3.",
        "policy/grad_norm was not finite in 1 step.",
        "2 lines of metrics.jsonl could not be read.",
    ]
    last = shown["episodes"][-1]
    assert (last["step"], last["reward"], last["blocks"][-2]["text"]) == (4, None, "the scorer broke")

    shutil.rmtree(moved.rollouts)
    moved.config.write_text("[broken")
    (moved.path / "summary.json").unlink()
    (shown,) = report(moved)["runs"]
    assert (shown["status"], shown["answers"][0]["verdict"], shown["episodes"]) == ("unknown", "unknown", [])
    assert shown["curves"]["eval/all/avg_score"]["y"] == [0.1, 0.8]
    assert "The episodes of the last evaluation, at step 2, are not in rollouts/." in shown["warnings"]


def test_wrong_input_is_refused_and_nothing_is_lost(skyvf, home):
    folder = before_and_after(home / "runs/one", LOW, HIGH)
    (home / "empty").mkdir()
    kept = contents(home)
    assert_refused(skyvf("report", "missing"), "is not a folder")
    assert_refused(skyvf("report", "empty"), "is not a run folder")
    assert_refused(skyvf("report", "runs/one", "--output", "empty"), "is a folder")
    assert_refused(skyvf("report", "runs/one", "--output", folder.metrics), "is left alone")
    assert_refused(skyvf("report", "runs/one", "--output", folder.metrics / "page.html"), "Cannot create")
    assert_refused(skyvf("report", *range(51)), "at most 50 runs")
    assert contents(home) == kept

    assert skyvf("report", "~/runs/one/", "runs/one", "--output", "~/new folder/page.html").returncode == 0
    assert len(data_of(home / "new folder/page.html")["runs"]) == 1
    file = folder.rollouts / "step-000002-eval.parquet"
    pq.write_table(pq.ParquetFile(file).read().replace_schema_metadata({VERSION_KEY: "2"}), file)
    assert_refused(skyvf("report", "runs/one"), "later release")


def test_no_secret_of_a_config_reaches_the_page(report, tmp_path):
    hidden = {
        "judge": {"apiKey": "SECRET-1-abcdef", "extra_headers": {"X-Team": "SECRET-2-abcdef"}},
        "database": "postgres://me:SECRET-3@db.example.invalid/x",
        "url": "https://example.invalid/v1?code=SECRET-4",
        "command": ["serve", "--api-key", "SECRET-5", "--token=SECRET-6"],
        "mix": [{"args": {"password": "SECRET-7"}}],
        "note": "use hf_SECRET8abcdefghij or Bearer SECRET-9-abc",
        "env_vars": {"FOO": "SECRET-11"},
        "page": "https://example.invalid/?page=2&x=SECRET-12",
        "json": '{"secret": "SECRET-10"}',
    }
    plain = {"api_key": "env:MY_KEY", "max_tokens": 5, "answer_key": "solution", "eos_token": "</s>"}
    folder = new_run(tmp_path / "run", config={"env": {"args": hidden | plain}})
    log(folder, 1, [played(0, "401 for SECRET-1-abcdef"), played(1, 0, messages=chat("The solution?"))])
    data = report(folder)
    assert "SECRET" not in str(data)
    values = {row["key"].removeprefix("env.args."): row["values"][0] for row in data["settings"]["rows"]}
    assert values["database"] == "postgres://[hidden]@db.example.invalid/x"
    assert {key: values[key] for key in plain} == {key: str(value) for key, value in plain.items()}
    texts = [block["text"] for episode in data["runs"][0]["episodes"] for block in episode["blocks"]]
    assert {"401 for [hidden]", "The solution?"} <= set(texts)


def test_long_text_loses_its_middle_and_says_how_much():
    short, long = {"kind": "user", "text": "Hi"}, {"kind": "assistant", "text": "a" * 5000 + "b" * 5000}
    assert shortened([short, long], 10_002) == [short, long]
    assert shortened([short, long], 1002) == [short, long | {"text": "a" * 500, "cut": 9000, "end": "b" * 500}]
    many = shortened([long] * 1000, 2000)
    assert [block["cut"] for block in many if block["kind"] == "gap"] == [1000 - (len(many) - 1)]
    assert sum(len(block["text"] + block.get("end", "")) for block in many) <= 2000


@pytest.mark.slow
def test_100_000_episodes_and_thousands_of_steps_fit_alone_and_beside_others(report, tmp_path):
    folder, rng = new_run(tmp_path / "run"), random.Random(0)
    costly = "<\x01\N{GRINNING FACE}" * 20_000  # Each of these takes four to six bytes in the page.
    texts = [chat("Short"), chat(costly, costly), chat("Turn") * 3000]

    def batch(tasks):
        return [played(n, rng.random(), messages=texts[n % 3 if n < 30 else 0]) for n in range(tasks)]

    log(folder, 0, held_out=batch(1000))
    log(folder, 1, [*batch(999), played("rare", 0.5, stop="length")])
    for step in range(2, 100):
        os.link(folder.rollouts / "step-000001-train.parquet", folder.rollouts / f"step-{step:06d}-train.parquet")
    noise = {f"environment/metric {n}/mean": rng.random() for n in range(40)}
    folder.write_metrics(
        folder.read_metrics() + [{"step": n, "reward/avg_raw_reward": n, **noise} for n in range(2, 3000)]
    )
    log(folder, 3000, [*batch(999), played("last", "broken")], batch(1000))

    (shown,) = report(folder)["runs"]
    assert "of the 102 files in rollouts/" in shown["sampling"]["episodes"]
    lost = shown["left_out"]
    assert (
        len(shown["episodes"]) + sum(part["count"] for part in lost["episodes"]) + 1000 * lost["steps"]["train"]
        == 102_000
    )
    assert (len(shown["pairs"]), shown["sampling"]["pairs"]) == (1000, "")
    assert "mean of up to 8 logged values" in shown["sampling"]["curves"]
    assert shown["answers"][0]["reward"]["tasks"] == 1000
    assert {episode["stop"] for episode in shown["episodes"]} == {"stop", "length", "error"}
    assert any("cut" in block for episode in shown["episodes"] for block in episode["blocks"])
    curve = shown["curves"]["reward/avg_raw_reward"]
    assert len(curve["x"]) <= curves.MOST_POINTS
    assert curve["y"][1:-1] == curve["x"][1:-1]  # Each of those steps logged its own number.

    copies = [type(folder)(shutil.copytree(folder.path, tmp_path / str(n), copy_function=os.link)) for n in range(5)]
    for shown in report(folder, *copies)["runs"]:
        assert shown["episodes"]
        assert shown["pairs"]
        assert "of the 1,000 pairs are here, those that changed most first" in shown["sampling"]["pairs"]
        assert "reward/avg_raw_reward" in shown["curves"]


def test_a_run_that_fits_the_page_is_there_whole(report, tmp_path):
    """It has more files than are spread over a run, and an evaluation that is larger than an even share."""
    folder = new_run(tmp_path / "run")
    for step in range(51):
        held_out = [played(n, step * (n < 11), messages=chat(f"{n} " * 200)) for n in range(520 * (step in (0, 50)))]
        log(folder, step, [played("a", 1.0)] * bool(step), held_out)
    (shown,) = report(folder)["runs"]
    assert (shown["sampling"]["episodes"], len(shown["episodes"])) == ("All 1,090 episodes are here.", 1090)
    assert [pair["change"] for pair in shown["pairs"]] == [1] * 11 + [0] * 509


def test_if_room_is_short_the_worst_and_the_changed_come_first_and_the_rest_is_counted(tmp_path):
    folder = new_run(tmp_path / "run")
    for step in range(2):  # A change that six digits would not show is a change too.
        rewards = [1 + step * 1e-9] + [1.0] * 188 + [1 - step * (n + 1) for n in range(11)]
        log(folder, step, held_out=[played(n, x, messages=chat(f"{n} " * 200)) for n, x in enumerate(rewards)])
    shown = RunReader(folder).read(200_000)
    assert size(shown) <= 200_000
    assert sorted(one["reward"] for one in shown["episodes"])[:11] == list(range(-10, 1))
    assert len(shown["episodes"]) + sum(part["count"] for part in shown["left_out"]["episodes"]) == 400
    assert {part["least"] for part in shown["left_out"]["episodes"]} == {1}
    assert sorted(pair["change"] for pair in shown["pairs"][:12]) == [-1] * 11 + [1]
    assert shown["left_out"]["pairs"] == [{"change": 0, "environment": "game", "count": 200 - len(shown["pairs"])}]


def test_an_environment_that_invents_metrics_crowds_nothing_out(report, tmp_path):
    folder = new_run(tmp_path / "run")
    log(folder, 1, [played(0, 0.0, metrics={f"word {n}": n for n in range(5000)})])
    log(folder, 2, [played(0, 0.0)], metrics={"policy/policy_entropy": 1.5})
    (shown,) = report(folder)["runs"]
    assert shown["curves"]["policy/policy_entropy"]["y"] == [1.5]
    assert "The others are in metrics.jsonl" in shown["sampling"]["curves"]


def test_an_evaluation_reads_little_more_than_what_is_new(tmp_path, monkeypatch):
    folder, opened, parsed = new_run(tmp_path / "run"), [], []
    rows, add = RolloutFile.rows, curves.Curves._add
    monkeypatch.setattr(RolloutFile, "rows", lambda file, *more: opened.append(file) or rows(file, *more))
    monkeypatch.setattr(curves.Curves, "_add", lambda self, step, row: parsed.append(step) or add(self, step, row))
    live, costs = LiveReport(folder, Reporter()), []
    for step in range(151):
        evaluated = step % 10 == 0
        log(folder, step, [played("a", 1.0)] * bool(step), [played(0, step)] * evaluated)
        live.step_logged(step, folder.read_metrics()[-1])
        costs += [len(set(opened))] * evaluated
        assert evaluated or not opened
        opened.clear()
    assert parsed == list(range(151))
    assert max(costs) <= 44
    assert sorted(costs)[len(costs) // 2] <= 6
    assert data_of(folder.report)["runs"][0]["answers"][0]["reward"]["after"] == "150.00"


def test_a_page_that_cannot_be_written_is_a_warning_and_leaves_no_part_of_itself(tmp_path, caplog):
    folder = before_and_after(tmp_path / "run", LOW, HIGH)
    folder.report.mkdir()
    kept, live = contents(folder.path), LiveReport(folder, Reporter())
    for step in range(3):
        live.step_logged(step, {"eval/all/avg_score": 0.0})
    assert caplog.text.count("report.html could not be written. IsADirectoryError") == 1
    assert contents(folder.path) == kept


def test_a_change_of_success_stays_within_a_hundred_points(report, tmp_path):
    folder = new_run(tmp_path / "run")
    for step in range(2):
        log(folder, step, held_out=[played(n, step, metrics={"success": step * bool(n)}) for n in range(20)])
    assert report(folder)["runs"][0]["answers"][0]["success"]["interval"] == "+84.5 to +100.0"


def test_the_command_does_not_import_torch(tmp_path):
    folder = before_and_after(tmp_path / "run", LOW, HIGH)
    code = "import sys; from skyrl_verifiers.cli.main import main; sys.exit(main() or 'torch' in sys.modules)"
    assert "The model improved" in run(sys.executable, "-c", code, "report", folder.path).stdout
