"""The command `benchmarks/census`."""

import gzip
import io
import json
import sys
import tarfile
import time
import zipfile

import pyarrow.parquet as pq
import pytest
import yaml
from support.packages import ROOT, run, write_package

from skyrl_verifiers.errors import UserError

CENSUS = ROOT / "benchmarks" / "census"
sys.path.append(str(CENSUS))

from hub import file_url  # noqa: E402
from isolation import forked  # noqa: E402
from results import DIFFERS, SAME, VARIES, WEAK, Result, compare, table  # noqa: E402
from script import Script  # noqa: E402
from stand_in import read_stand_in  # noqa: E402

JUDGED = """
import os
import urllib.request

import verifiers as vf
from datasets import load_dataset
from openai import AsyncOpenAI


def double(number: int) -> str:
    '''Double a number.'''
    return str(2 * number)


def load_environment(config):
    bonus = float(urllib.request.urlopen("https://files.invalid/bonus.txt?v=1").read())

    async def judged(completion, **_):
        judge = AsyncOpenAI(base_url="https://judge.invalid/v1", api_key=os.environ["OPENAI_API_KEY"])
        question = [{"role": "user", "content": f"Is this right? {completion[-1]['content']}"}]
        verdict = await judge.chat.completions.create(model="large", messages=question)
        return float(verdict.choices[0].message.content == "right")

    def used_tool(completion, answer, **_):
        return bonus * int(answer) * any(message["content"] == "14" for message in completion)

    rubric = vf.Rubric(funcs=[judged, used_tool])
    return vf.ToolEnv(dataset=load_dataset("someone/sums", config, split="train"), tools=[double], rubric=rubric)
"""
JUDGED_STAND_IN = {
    "args": {"config": "easy"},
    "files": {"https://files.invalid/bonus.txt": {"text": "0.25"}},
    "datasets": {"someone/sums": {"easy": {"train": [{"question": "Task {n}", "answer": "{n}"}]}}},
    "replies": [[{"tool": "double", "arguments": {"number": 7}}, "It is fourteen."], "No idea."],
    "verdicts": ["right", "wrong"],
}
TWO_FACED = """
import sys

import verifiers as vf
from datasets import Dataset


def reward(completion, answer, **_):
    in_our_worker = "skyrl_verifiers.worker.main" in sys.modules
    return float(answer == "2" and "<answer>" in completion[-1]["content"] and in_our_worker)


def load_environment():
    rows = [{"question": f"Task {number}", "answer": str(number)} for number in range(1, 5)]
    return vf.SingleTurnEnv(dataset=Dataset.from_list(rows), rubric=vf.Rubric(funcs=[reward]))
"""


def stand_in(folder, **keys):
    (folder / "one.yaml").write_text(yaml.safe_dump(keys, sort_keys=False))
    return read_stand_in(folder / "one.yaml")


def test_templates_give_rows_that_differ_across_splits(tmp_path):
    rows = [{"q": "Q{n}", "id": "{#}", "choices": ["a{n}", "b"]}, {"q": "other", "id": 0, "choices": []}]
    files = stand_in(tmp_path, rows=3, datasets={"a/b": {"c": {"train": rows, "test": rows}}}).files
    train, test = (pq.read_table(io.BytesIO(files[file_url("a/b", f"c/{s}.parquet")])) for s in ("train", "test"))
    assert train.to_pylist()[:2] == [{"q": "Q1", "id": 1, "choices": ["a1", "b"]}, rows[1]]
    assert (train["id"].to_pylist(), test["id"].to_pylist()) == ([1, 0, 3], [4, 0, 6])


def test_each_kind_of_file(tmp_path):
    specs = {
        "json": {"json": {"fixed": [1], "rows": ["{n}"]}},
        "tsv": {"tsv": [{"a": "{#}", "b": "x"}]},
        "gzip": {"gzip": {"jsonl": [{"a": 1}]}},
        "zip": {"zip": {"in/a": {"lines": ["0"]}}},
        "tar": {"tar": {"in/a": {"text": "{n}"}}},
    }
    files = stand_in(tmp_path, rows=2, files=specs).files
    assert json.loads(files["json"]) == {"fixed": [1], "rows": ["1", "2"]}
    assert files["tsv"] == b"a\tb\n3\tx\n4\tx\n"
    assert gzip.decompress(files["gzip"]) == b'{"a": 1}\n'
    assert zipfile.ZipFile(io.BytesIO(files["zip"])).read("in/a") == b"0\n0\n"
    with tarfile.open(fileobj=io.BytesIO(files["tar"])) as archive:
        assert archive.extractfile("in/a").read() == b"{n}"


@pytest.mark.parametrize(
    ("keys", "cause"),
    [({"reply": ["a"]}, "'reply' is not"), ({"files": {"u": {"xml": ""}}}, "'xml'"), ({"verdicts": [True]}, "quotes")],
)
def test_a_wrong_stand_in_is_refused(tmp_path, keys, cause):
    with pytest.raises(UserError, match=cause):
        stand_in(tmp_path, **keys)


def test_the_judge_favours_what_only_the_first_episode_says():
    script = Script([["Hello.", 'It is "A".'], ["Hello.", "It is B."]], ["good", "bad"])
    assert [script.reply(0, turn) for turn in range(3)] == ["Hello.", 'It is "A".', 'It is "A".']
    assert script.verdict([{"content": [{"text": 'Grade: Hello. It is "A".'}]}]) == "good"
    assert script.verdict([{"content": "Grade: Hello. It is B."}]) == "bad"


@pytest.mark.parametrize(
    ("ours", "rounds", "outcome"),
    [
        ([0.1 + 0.2, 0], [[0.3, 0]], SAME),
        ([0, 0], [[0, 0]], WEAK),
        ([0, 1], [[1, 0], [1, 0]], DIFFERS),
        ([0.5, 0], [[0.2, 0], [0.7, 0]], VARIES),
        ([0.5, 1], [[0.2, 0], [0.7, 0]], DIFFERS),
        ([1], [[1, 1]], DIFFERS),
    ],
)
def test_chance_excuses_only_the_rewards_that_it_changes(ours, rounds, outcome):
    assert compare(ours, rounds)[0] == outcome


def test_the_table_counts_apart_and_gives_each_cause():
    episodes = [{"reward": 1}, {"reward": 0}]
    good = {"install": {"release": "0.3.1"}, "play": {"episodes": episodes}, "reference": {"rounds": [episodes]}}
    doubtful = {"episodes": [{"reward": 1}, {"reward": 0, "reward_errors": {"f": "KeyError"}}], "shown_to_judge": ["a"]}
    text = table(
        [
            Result("good", True, stages=good),
            Result("late", False, stages=good | {"train": {"error": "a | b\n(/home/me/late.py, line 3)"}}),
            Result("unchecked", False, stages=good | {"reference": {"error": "It broke."}}),
            Result("keyless", False, stages={"install": {"has_packages": True, "error": "No key."}}),
            Result("unbuilt", True, stages={"install": {"has_packages": False, "error": "No wheel."}}),
            Result("far", False, needs="a GPU"),
            Result("stopped", False, "a GPU", {"install": {"error": "No CUDA.\nIts error was: Error"}}, "CUDA"),
            Result("hidden", False, "a GPU", {"install": {"error": "KeyError: 1"}}, "CUDA"),
            Result("doubtful", True, "a GPU", good | {"play": doubtful}, "CUDA"),
        ]
    )
    for line in (
        "| `good` | 0.3.1 | stood in | trains |  |",
        r"| `late` | 0.3.1 | own | fails | In train: a \| b (late.py, line 3) |",
        "| `unchecked` | 0.3.1 | own | not compared | In the reference: It broke. |",
        "| `far` |  |  | not tried | By its code, it needs a GPU. |",
        "| `stopped` |  |  | needs more | It needs a GPU. In install: No CUDA. |",
        "| `hidden` |  | own | fails | In install: KeyError: 1 |",
        "| `doubtful` | 0.3.1 | stood in | trains | It also needs a GPU, which these replies did not show. Its reward "
        "function f raised KeyError. Its judge is shown other text than under its own Verifiers. |",
        "| trains | 0 | 2 | 2 |",
        "| fails | 3 | 0 | 3 |",
        "| **All that install and have what they need** | 4 | 2 | 6 |",
        "Counted apart: 1 that do not install, 1 that stop for something outside, and 1 not tried.",
    ):
        assert line in text.splitlines()


def test_a_stage_is_ended_at_its_time_limit(tmp_path):
    assert forked(lambda findings: time.sleep(600), 0.1, tmp_path / "log") == {"error": "It took over 0.1 s."}


@pytest.mark.slow
def test_the_census_passes_equal_rewards_and_catches_one_that_differs(tmp_path):
    write_package(tmp_path / "envs" / "judged", "judged", JUDGED, ["verifiers==0.3.1"])
    write_package(tmp_path / "envs" / "two_faced", "two-faced", TWO_FACED, ["verifiers==0.3.1"])
    (tmp_path / "judged.yaml").write_text(yaml.safe_dump(JUDGED_STAND_IN))
    out = tmp_path / "out"
    command = [sys.executable, CENSUS, tmp_path / "envs", "--out", out, "--stand-ins", tmp_path, "--delete"]

    printed = run(*command).stdout
    assert "| `judged` | 0.3.1 | stood in | trains |  |" in printed
    assert "| rewards differ | We give 0, 0, 1, 0, and its own Verifiers gives 0, 0, 0, 0. |" in printed
    judged = Result(**json.loads((out / "results" / "judged.json").read_text()))
    assert judged.rewards() == ([1.25, 0, 1.5, 0], [[1.25, 0, 1.5, 0]])
    assert [len(judged.stages[name]["shown_to_judge"]) for name in ("play", "reference", "train")] == [4, 4, 4]
    assert not list(out.rglob("pyvenv.cfg"))

    again = run(*command)
    assert (again.stdout, again.stderr) == (printed, "")
