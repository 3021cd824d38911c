"""The bundled environment for tables: reading files, and scoring replies."""

import json
import sys
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from table.built_in import BUILT_IN, is_right
from table.own_reward import own_reward
from table.rows import TableError, read_rows
from table.taskset import TableConfig, TableTaskset

from skyrl_verifiers.config.functions import SEARCH_PATH
from skyrl_verifiers.config.table import BUILT_IN_REWARDS, TableFlags, table_environment

ROWS = [("Hi, there", "007"), ('Two\n"lines"', "NA"), ("é; x", "1e3")]
CLEAN = 'prompt,answer\n"Hi, there",007\n"Two\n""lines""",NA\né; x,1e3\n'
SEMICOLONS = 'prompt;answer\nHi, there;007\n"Two\n""lines""";NA\n"é; x";1e3\n'
JSONL = "".join(json.dumps({"prompt": prompt, "answer": answer}) + "\n" for prompt, answer in ROWS)


@pytest.fixture(autouse=True)
def own_imports(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    own_reward.cache_clear()


def read(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return [(row.prompt, row.answer) for row in read_rows(str(path), "train", "prompt", "answer", True)]


def tasks(folder, content, reward, name="t.csv", **flags):
    (folder / name).write_text(content, encoding="utf-8")
    if reward not in BUILT_IN:
        (folder / "r.py").write_text(reward)
    _, args = table_environment(name, TableFlags(reward if reward in BUILT_IN else "r.py", **flags))
    return list(TableTaskset(TableConfig(**args)))


async def score(task, reply):
    return await task.reward(SimpleNamespace(last_reply=reply))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.csv", CLEAN),
        ("t.csv", SEMICOLONS),
        ("t.TSV", 'prompt\tanswer\nHi, there\t007\n"Two\n""lines"""\tNA\né; x\t1e3'),
        ("t.csv", "\ufeff" + CLEAN.replace("\n", "\r\n")),
        ("t.csv", CLEAN.replace("\n", "\r")),
        ("t.csv", "sep=;\n" + SEMICOLONS),
        ("t.csv", CLEAN.replace("prompt,answer", ' PROMPT , "Answer",,')),
        ("t.csv", 'Prompt\nTickets, 5" wide\n,\n\n' + CLEAN.replace("NA\n", "NA,,\n,\n \nprompt,answer\n")),
        ("t.csv", CLEAN.replace("answer", "answer,note")),
        ("t.csv", "\ufeff" + CLEAN.replace("NA\n", "NA\n\ufeffprompt,answer\n")),
        ("t.jsonl", JSONL.replace("{", "\ufeff{")),
        ("t.jsonl", "\ufeff\n" + JSONL.replace("\n", "\r\n\r\n").replace('"1e3"', "1e3").replace("prompt", "Prompt")),
        ("t.json", json.dumps([json.loads(line) for line in JSONL.splitlines()], indent=2)),
    ],
)
def test_files_as_people_save_them_read_like_clean_ones(tmp_path, name, content):
    assert read(tmp_path / name, content) == ROWS


@pytest.mark.parametrize("content", [";prompt\n0;Hi", "prompt;;\nHi;;", "|prompt|\n|Hi|", "prompt\t\nHi\t"])
def test_a_column_without_a_name_is_no_part_of_a_lone_prompt(tmp_path, content):
    (task,) = tasks(tmp_path, content, "def reward(completion): ...")
    assert task.data.prompt == "Hi"


def test_huge_cells_and_json_values_stay_as_typed(tmp_path):
    assert read(tmp_path / "t.csv", f"prompt,answer\n{'x' * 500_000},1") == [("x" * 500_000, "1")]
    lines = (f'{{"prompt": "a\u2028b", "answer": {answer}}}' for answer in ("1.50", "0", "true", "[1, 2]"))
    assert read(tmp_path / "t.jsonl", "\n".join(lines)) == [("a\u2028b", one) for one in ("1.50", "0", "true", [1, 2])]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", CLEAN.encode("utf-16"), "line 1: this is not UTF-8"),
        ("t.csv", "prompt,answer".encode("utf-16-le"), "not UTF-8"),
        ("t.csv", CLEAN.encode("cp1252"), "line 5: this is not UTF-8"),
        ("t.xlsx", b"PK", "choose CSV UTF-8"),
        ("t.parquet", b"PK", "cannot be read as Parquet"),
        ("t.csv", "\n", "no rows"),
        ("t.csv", "prompt,answer\n", "no rows"),
        ("t.csv", "Title\nquestion;answer\na;b", "line 2: .* are 'question', 'answer'. .* --prompt-column"),
        ("t.csv", "prompt,label\na,b", "--answer-column"),
        ("t.csv", CLEAN + "Hi, you,1", "line 6: the row has 3 cells"),
        ("t.csv", "prompt,answer,,\nHi, you,1,", "line 2: the row has 3 cells"),
        ("t.csv", CLEAN + "Total", "line 6: the column 'answer' is empty"),
        ("t.csv", CLEAN + ",1", "line 6: the column 'prompt' is empty"),
        ("t.csv", CLEAN + '"Open,1\nb,2', "line 6: a quoted cell"),
        ("t.csv", "prompt,answer,answer\na,b,c", "two columns"),
        ("t.csv", "prompt,Answer,ANSWER\na,b,c", "could be the column"),
        ("t.csv", "prompt,answer\n\"[{'role': 'user', 'content': 'a'}]\",b", "chat messages as text"),
        ("t.jsonl", JSONL + "{'prompt': 1}", "line 4: this is not valid JSON"),
        ("t.jsonl", JSONL + "7", "line 4: a row must be an object"),
        ("t.jsonl", JSONL + '{"prompt": "a", "answer": NaN}', "line 4: the column 'answer' is empty"),
        ("t.jsonl", '{"prompt": [{"role": "assistant", "content": "a"}], "answer": 1}', "must be the user's"),
        ("t.jsonl", '{"prompt": [{"from": "human"}], "answer": 1}', "a list of messages"),
    ],
)
def test_any_other_file_is_refused_with_its_cause(tmp_path, name, content, message):
    with pytest.raises(TableError, match=message):
        read(tmp_path / name, content)


def test_parquet_is_read(tmp_path):
    pq.write_table(pa.table({"Prompt": ["a", None, "b"], "answer": [0, None, 12]}), tmp_path / "a.parquet")
    assert read(tmp_path / "b.parquet", (tmp_path / "a.parquet").read_bytes()) == [("a", "0"), ("b", "12")]


@pytest.mark.slow
def test_a_dataset_gives_its_subsets_splits_and_the_names_of_its_classes(tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    folder = tmp_path / "owner/moods"  # The library looks here before it asks the Hub.
    features = datasets.Features({"text": datasets.Value("string"), "label": datasets.ClassLabel(names=["sad", "ok"])})
    for split, labels in {"train": [0, 1], "test": [1]}.items():
        rows = {"text": [f"{split} {label}" for label in labels], "label": labels}
        datasets.Dataset.from_dict(rows, features).to_parquet(folder / f"small/{split}.parquet")
    (folder / "README.md").write_text("---\nconfigs:\n- config_name: small\n  data_dir: small\n---\n")
    _, args = table_environment("hf:owner/moods:small", TableFlags("choice", "text", "label", validation="test"))

    def loaded(split):
        return [(task.data.prompt, task.data.answer) for task in TableTaskset(TableConfig(**args, split=split))]

    assert loaded("train") == [("train 0", "sad"), ("train 1", "ok")]
    assert loaded("validation") == [("test 1", "ok")]
    with pytest.raises(TableError, match=r"'dev' of hf:owner/moods:small cannot be loaded.*'test'"):
        loaded("dev")


@pytest.mark.parametrize(
    ("reward", "answer", "right", "wrong"),
    [
        ("exact", "007", [" 007\n"], ["7", "It is 007", ""]),
        ("number", "1e3", ["1000", "So 1,000.", "$1000.00", "2 * 500 = 1e3"], ["1000 1001", "", "-1000", "1/0"]),
        ("number", "5", ["8-5", r"\boxed{5} in 2 steps", "x5"], ["-5", "0.5", "1.2.5", r"\boxed{4, 5}", "5e999999999"]),
        ("number", "5", ["005"], ["5" * 9000, " ".join(map(str, range(10)))]),
        ("number", "-0.5", ["\u22121/2", "= -.5", r"\boxed{-\frac{1}{2}}"], ["0.5"]),
        ("number", "2 * 600 = 1200\n#### 1,200", ["1200"], ["600"]),
        ("choice", "spam", ["Spam.", "It is SPAM, yes spam"], ["not spam", "spam or ham", "ham\nspam", "spammer", ""]),
        ("choice", "not spam", ["Not  spam", "spam? <answer>not spam</answer>"], ["spam", r"\boxed{ham, not spam}"]),
        ("choice", "B", ["b", "(B)", "It is a B."], ["A B", "B or A", "a b"]),
    ],
)
def test_a_built_in_reward_pays_for_one_answer_only(reward, answer, right, wrong):
    choices = ["spam", "not spam", "ham", "A", "B"]
    assert [reply for reply in right + wrong if is_right(reward, reply, answer, choices)] == right


@pytest.mark.parametrize(("reward", "answer"), [("number", "3,5"), ("number", "1,234"), ("number", "3 kg")])
def test_an_answer_that_is_no_plain_number_is_refused(tmp_path, reward, answer):
    with pytest.raises(TableError, match=r"line 3: .* is not a plain number"):
        tasks(tmp_path, f"prompt;answer\na;1\nb;{answer}", reward)


async def test_the_choices_are_the_answers_of_both_files_and_a_thought_does_not_count(tmp_path):
    (tmp_path / "v.csv").write_text("prompt,answer\nc,blue")
    task, _ = tasks(tmp_path, "prompt,answer\na,red\nb,green", "choice", validation="v.csv")
    replies = ("red", "<think>green?</think> red", "green?</think>red", "red or blue", "<think>red")
    assert [await score(task, reply) for reply in replies] == [1, 1, 1, 0, 0]
    assert BUILT_IN == BUILT_IN_REWARDS


@pytest.mark.parametrize(
    "source",
    [
        "def reward(completion, answer): return completion == answer",
        "def reward(answer, completion, /): return int(completion == answer)",
        "async def reward(completion, *, ticket_id, bonus=0): return (completion, ticket_id) == ('yes', '007')",
        "import numpy\ndef reward(completion, prompt): return numpy.bool_((completion, prompt) == ('yes', 'Well?'))",
        "def reward(completion, answer, **row):\n"
        "    assert (row['Ticket ID'], row['completion_column'], row['answer_column']) == ('007', 'c', 'x')\n"
        "    return float(completion == answer == row['label'])",
    ],
)
async def test_a_reward_gets_what_it_asks_for(tmp_path, source):
    content = "prompt,Label,Ticket ID,completion,answer\nWell?,yes,007,c,x"
    (task,) = tasks(tmp_path, content, source, answer_column="label")
    assert [await score(task, reply) for reply in ("yes", "no")] == [1, 0]


@pytest.mark.parametrize(
    ("package", "file", "line"),
    [
        ("near", "inner/score.py", "from ..prizes import PRIZE"),
        ("whole", "inner/score.py", "from whole.prizes import PRIZE"),
        ("top", "inner/__init__.py", "from ..prizes import PRIZE"),
        ("far", "../../score.py", "from far.prizes import PRIZE"),
    ],
)
async def test_a_reward_imports_from_its_package_and_from_its_callers_path(tmp_path, monkeypatch, package, file, line):
    folder = tmp_path / "lib" / package
    (folder / "inner").mkdir(parents=True)
    sources = {"__init__.py": "", "inner/__init__.py": "", "prizes.py": "PRIZE = 3"}
    for name, source in (sources | {file: f"{line}\ndef reward(completion): return PRIZE"}).items():
        (folder / name).write_text(source)
    if package == "far":
        monkeypatch.setenv(SEARCH_PATH, str(folder.parent))
    (tmp_path / "t.csv").write_text(CLEAN, encoding="utf-8")
    _, args = table_environment("t.csv", TableFlags(str(folder / file)))
    assert args["reward_imports"] == [str(folder)]
    assert await score(next(iter(TableTaskset(TableConfig(**args)))), "") == 3


async def test_a_chat_needs_no_answer_and_keeps_its_json_types(tmp_path):
    chat = [{"role": "system", "content": "Add."}, {"role": "user", "content": "1, 2"}]
    source = f"def reward(completion, prompt, terms): return (prompt == {chat}) * terms.pop()"
    content = json.dumps({"prompt": chat, "terms": [1, 2]})
    (task,) = tasks(tmp_path, content, source, "t.jsonl")
    assert [await score(task, ""), await score(task, "")] == [2, 2]
    with pytest.raises(TableError, match="system message of its own"):
        tasks(tmp_path, content, source, "t.jsonl", system_prompt="Be brief.")


@pytest.mark.parametrize("result", ["None", "'1'", "[1.0]"])
async def test_what_is_no_number_is_no_reward(tmp_path, result):
    task, *_ = tasks(tmp_path, CLEAN, f"def reward(completion): return {result}")
    with pytest.raises(TypeError, match=r"r\.py returned .* must return a number"):
        await score(task, "")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def score(completion): ...", "no function 'reward'"),
        ("def reward(completions, **kwargs): ...", "no parameter 'completion'"),
        ("def reward(completion, level): ...", "asks for 'level'"),
        ("\nimport not_installed_here", r"line 2: ModuleNotFoundError: .* Install it in"),
        ("import sys; sys.exit(3)", "line 1: SystemExit"),
    ],
)
def test_a_reward_that_cannot_work_is_refused_with_the_tasks(tmp_path, source, message):
    with pytest.raises(TableError, match=message):
        tasks(tmp_path, CLEAN, source)
