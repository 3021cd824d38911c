"""`skyvf train TABLE --reward ...`, and the other commands that take a table."""

import json
import shlex
import sys
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from support.colours import save_babbler
from support.packages import assert_refused, run
from support.runs import episodes, largest_difference, metrics, quick

import skyrl_verifiers
from skyrl_verifiers.cli.arguments import build_parser, parse
from skyrl_verifiers.cli.settings import split_words
from skyrl_verifiers.config.resolve import resolve
from skyrl_verifiers.config.settings import compose_settings
from skyrl_verifiers.config.table import TableFlags, table_environment

REWARD = """
import os
from helper import same

def reward(completion, answer, level):
    if level == "raises":
        raise KeyError("The scorer is broken")
    return float("nan") if level == "nan" else same(completion, answer) * float(os.environ["PRIZE"])
"""


@pytest.fixture
def table(home):
    rows = "".join(f"Ticket {number % 20};yes;{number}\n" for number in range(40))
    (home / "My Tickets.csv").write_text(f"Export\nPrompt;Answer;Level\n{rows}")
    (home / "reward.py").write_text(REWARD)
    (home / "helper.py").write_text("def same(a, b):\n    from words.split import first\n    return first(a) == b")
    (home / "words").mkdir()
    (home / "words/split.py").write_text("import numpy\ndef first(text): return text.partition(' ')[0]")
    return "My Tickets.csv"


def config(*argv):
    env_id, overrides = split_words(parse(build_parser(), ["train", *argv]).words)
    return resolve(compose_settings(env_id, None, None, [], overrides))


def test_a_table_and_its_flags_become_settings(table, home):
    text = 'Say "no": #1,\nor \\ é'
    cfg = config("trainer.seed=3", table, "--reward", "reward.py:reward", "--system-prompt", text, "backend=local")
    assert (cfg.env.id, cfg.trainer.seed) == ("table", 3)
    assert cfg.env.args == {
        "path": str(home / table),
        "validation": None,
        "instructions": text,
        "reward": str(home / "reward.py"),
        "reward_function": "reward",
        "reward_imports": [str(home / "helper.py"), str(home / "words")],
    }
    assert Path(cfg.run_dir).name.startswith("my-tickets-")
    (home / table).rename(home / "words" / table)
    assert config(f"words/{table}", "--reward", "exact").env.data_dir != cfg.env.data_dir
    assert table_environment("will/wordle", TableFlags()) == ("will/wordle", {})


def test_only_the_small_default_model_gets_short_replies(table):
    def sizes(*more):
        cfg = config(table, "--reward", "exact", *more)
        return cfg.trainer.max_training_steps, cfg.generator.sampling_params.max_generate_length

    assert sizes() == (30, 16)
    assert sizes("trainer.policy.model.path=Qwen/Qwen3-0.6B") == (100, 256)
    assert sizes("backend=gpu") == (100, 1024)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train 'My Ticket.csv' --reward exact", "Did you mean 'My Tickets.csv'?"),
        ("train TABLE", "needs a reward"),
        ("check TABLE --reward exakt", "Did you mean 'exact'?"),
        ("eval TABLE --reward rewards.py", "Did you mean 'reward.py'?"),
        ("train TABLE --reward broken.py", "broken.py, line 2"),
        ("train TABLE --reward exact --prompt-column text", "The columns are 'Prompt', 'Answer', 'Level'"),
        ("train TABLE --reward reward.py --answer-column team", "no column 'team'"),
        ("train TABLE --reward exact --validation test", "There is no file"),
        ("train TABLE --reward exact --system-prompt 'Fill in ${x}'", "env.args.system_prompt=FILE"),
        ("train owner/name --reward exact", "write hf:owner/name"),
        ("train hf:name --reward exact", "hf:OWNER/NAME"),
        ("train book.xlsx", "choose CSV UTF-8"),
    ],
)
def test_a_mistake_is_named_as_the_command_is_read(table, home, capsys, line, message):
    (home / "broken.py").write_text("\ndef reward(:")
    (home / "book.xlsx").touch()
    with pytest.raises(SystemExit, match="2"):
        parse(build_parser(), [table if word == "TABLE" else word for word in shlex.split(line)])
    assert message in capsys.readouterr().err


def test_reading_a_tables_command_imports_only_the_standard_library(table):
    script = (
        "import sys; before = set(sys.modules)\n"
        "from skyrl_verifiers.cli.arguments import build_parser, parse\n"
        f"parse(build_parser(), ['train', '{table}', '--reward', 'reward.py'])\n"
        "print(*{name.partition('.')[0] for name in set(sys.modules) - before})"
    )
    assert set(run(sys.executable, "-c", script).stdout.split()) - sys.stdlib_module_names == {"skyrl_verifiers"}


@pytest.mark.slow
def test_a_table_is_prepared_trained_on_edited_resumed_and_evaluated(skyvf, table, home, tokenizer, monkeypatch):
    monkeypatch.setenv("PRIZE", "2")
    model = save_babbler(home / "model", tokenizer, {" yes": 0.5, " no": 0.3, "<|im_end|>": 0.2})
    refused = skyvf("prepare", table, "--reward", "reward.py:score")
    assert_refused(refused, f"error: {home}/reward.py has no function 'score'.")
    assert refused.stderr.endswith("FILE:FUNCTION.\n")

    assert skyvf("prepare", table, "--reward", "reward.py", "--system-prompt", "Be brief.").returncode == 0
    (folder,) = home.glob("data/table/my-tickets-*")
    train, held_out = (pq.read_table(folder / f"{name}.parquet").to_pylist() for name in ("train", "validation"))
    assert (len(train), len(held_out)) == (32, 4)
    assert not [row for row in held_out if row["prompt"] in [other["prompt"] for other in train]]
    assert {(row["data_source"], row["prompt"][0]["content"]) for row in train} == {
        ("verifiers/my-tickets", "Be brief.")
    }

    trained = skyvf("train", table, "--reward", "reward.py", "run_dir=run", *quick(model))
    assert trained.returncode == 0, trained.stderr
    assert {episode["reward"] for episode in episodes(home / "run")} == {0, 2}
    assert {len(prompt) for prompt in pq.read_table(home / "run/data/train.parquet")["prompt"].to_pylist()} == {1}

    (home / "words/split.py").write_text("def first(text): return 'yes'")
    (home / table).write_text("prompt,answer,level\nNew,yes,1")
    monkeypatch.chdir(home / "words")
    resumed = skyvf("train", "--resume", home / "run", "trainer.max_training_steps=3")
    assert "split.py has changed since this run began, so its rewards" in resumed.stderr
    assert "Tickets.csv has changed since this run began, which goes on" in resumed.stderr
    assert metrics(home / "run")[-1]["reward/avg_raw_reward"] == 2

    chat = [{"role": role, "content": "Hi"} for role in ("system", "user", "assistant", "user")]
    cases = {"1": chat, "2": "Plain", "nan": "No number", "raises": "No reward"}
    rows = [{"prompt": prompt, "answer": "yes", "level": level} for level, prompt in cases.items()]
    Path("test.jsonl").write_text("\n".join(map(json.dumps, rows)))
    evaluated = skyvf("eval", home / "run", "--validation", "test.jsonl", "--json", "rollout.max_failed_share=0.9")
    result = json.loads(evaluated.stdout)
    assert (result["episodes"], result["failed"], result["reward"]["mean"]) == (4, 2, 2)


@pytest.mark.slow
def test_prepared_tasks_are_not_used_once_the_table_has_changed(skyvf, table, home):
    from skyrl_verifiers.commands.inputs.data_files import with_data_paths
    from skyrl_verifiers.reporter import Reporter

    def answers():
        env_id, overrides = split_words(parse(build_parser(), ["train", table, "--reward", "exact"]).words)
        found = with_data_paths(compose_settings(env_id, None, None, [], overrides), home / "own", Reporter())
        (path,) = found.values["data.val_data"]
        return [json.loads(row["payload"])["answer"] for row in pq.read_table(path)["verifiers"].to_pylist()]

    assert skyvf("prepare", table, "--reward", "exact", "--num-eval", "2").returncode == 0
    assert answers() == ["yes"] * 2
    assert not (home / "own").exists()
    (home / table).write_text((home / table).read_text().replace("yes", "yep"))
    assert answers() == ["yep"] * 2


@pytest.mark.slow
def test_python_warms_a_model_on_a_table_and_it_is_used_with_and_without_rl(
    skyvf, table, home, tiny_model, monkeypatch
):
    def done(*words):
        result = skyvf(*words)
        assert result.returncode == 0, result.stderr
        return result

    (home / "lib/desk").mkdir(parents=True)
    (home / "lib/desk/__init__.py").write_text("SIZE = 100")
    (home / "lib/desk/pay.py").write_text("from . import SIZE\ndef pay(completion): return SIZE + len(completion)")
    monkeypatch.syspath_prepend(home / "lib")
    from desk.pay import pay

    chats = [[("system", "Be brief."), ("user", f"Ticket {number}"), ("assistant", "yes")] for number in range(20)]
    lines = ({"messages": [{"role": role, "content": text} for role, text in chat]} for chat in chats)
    (home / "chats.jsonl").write_text("\n".join(map(json.dumps, lines)))
    alone = {"warm_start.data": "chats.jsonl", "trainer.max_training_steps": 0, "trainer.policy.model.lora.rank": 2}
    trained = skyrl_verifiers.train(Path(table), quick(tiny_model), alone, reward=pay, system_prompt="Be brief.")
    folder, (row,) = trained.run_dir, trained.metrics
    record = json.loads((folder / "warm_start/warm_start.json").read_text())
    assert (record["episodes"], record["dropped"]["validation"]) == (16, 4)
    assert row["eval/all/avg_score"] > 100

    (home / table).unlink()
    assert "Exported step 0 as a whole model" in done("export", folder, "--output", "warm").stdout
    assert largest_difference("warm", folder / "warm_start") == 0 < largest_difference("warm", tiny_model)
    assert "as in training: Be brief." in done("chat", folder, "Ticket 1", "--max-tokens", 2).stderr
    scored = json.loads(done("eval", folder, "--json").stdout)
    assert scored["reward"]["mean"] == pytest.approx(row["eval/all/avg_score"])

    done("train", "--resume", folder, "trainer.max_training_steps=1")
    done("export", folder, "--output", "adapter", "--adapter")
    assert largest_difference("adapter/base", "warm") == 0
    assert str(home) not in (home / "adapter/README.md").read_text()
