"""No secret is stored or printed."""

import json
import subprocess
import sys

import pytest
from support.leaks import files_holding
from support.packages import assert_refused
from support.rollouts import rig_for
from support.runs import quick

from skyrl_verifiers import secrets
from skyrl_verifiers.errors import UserError
from skyrl_verifiers.log_filter import redacting
from skyrl_verifiers.runs.rollouts import write_rollouts
from skyrl_verifiers.worker.keys import Keys, check_no_keys, with_keys_exported

KEY, DATABASE = "grader-key-0123456789", "postgres://me:a-db-password@db.invalid/tickets"


@pytest.fixture(autouse=True)
def forgetful(monkeypatch):
    monkeypatch.setattr(secrets, "_remembered", {})


@pytest.mark.parametrize(
    "args",
    [
        *({name: "s3cr3t-value"} for name in ("github_token", "judge_key", "client_secret", "slack_token", "apiKey")),
        {"db_password": "abc"},
        {"tavily_key": "tvly-a8Bc91xZ0q"},
        {"database": DATABASE},
        {"url": "https://example.invalid/v1?api_key=0123456789"},
        {"judge": {"extra_headers": {"X-Team": "team-0123456"}}},
        {"command": ["serve", "--api-key", "plain"]},
        {"note": "use hf_0123456789abcdefghij"},
        {"anything": KEY},
    ],
)
def test_an_argument_that_holds_a_secret_is_refused(args, monkeypatch):
    monkeypatch.setenv("GRADER_API_KEY", KEY)
    with pytest.raises(UserError, match="env:MY_KEY"):
        check_no_keys(args)


def test_ordinary_arguments_are_no_secrets():
    check_no_keys(
        {
            **{"answer_key": "solution_v2", "question_key": "Problem", "key": "text", "secret": "crane"},
            **{"eos_token": "</s>", "done_token": "<|finished|>", "max_tokens": 5, "api_key_var": "OPENAI_API_KEY"},
            **{"url": "https://example.invalid:8443/v1?page=12345678", "mail": "ssh://git@example.invalid/a"},
            **{"prompt": "The Bearer of the secret=word", "model": "sk-learn-baseline-model", "judge_key": "env:K"},
            **{"gold_key": "answer_v2", "dataset_key": "gsm8k_main", "subset_key": "high-school"},
            **{"final_token": "Final Answer:", "header_text": "Solve_it_1", "signature": "question -> answer"},
            **{"data": "me/hf_doc_qa_eval_2024_v1", "hint": "GET /a?key=YOUR_API_KEY or --password PASSWORD"},
            "headers": {"Content-Type": "application/json"},
        }
    )


def test_secrets_are_masked_by_value_in_any_spelling(monkeypatch, tmp_path):
    monkeypatch.setenv("SERVICE_TOKEN", 'to/k"en-123')
    monkeypatch.setenv("SIGNING_PRIVATE_KEY", "first-line-1\nsecond-line-2")
    monkeypatch.setenv("HTTPS_PROXY", "http://me:proxy-password@proxy.invalid")
    monkeypatch.setenv("SOME_CREDENTIALS", str(tmp_path))
    text = f"""to/k"en-123 to%2Fk%22en-123 {json.dumps('to/k"en-123')} second-line-2 proxy-password {DATABASE}"""
    assert secrets.redact(text) == (
        '<env:SERVICE_TOKEN> <env:SERVICE_TOKEN> "<env:SERVICE_TOKEN>" <env:SIGNING_PRIVATE_KEY> [hidden] '
        "postgres://[hidden]@db.invalid/tickets"
    )
    assert secrets.redact(str(tmp_path)) == str(tmp_path)


def test_a_key_is_known_under_any_name_that_an_argument_gives(monkeypatch):
    for name in ("JUDGE_API_KEY_2", "API_KEY_GROQ", "MYJUDGE"):
        monkeypatch.setenv(name, f"{name.lower()}-0123")
    Keys({"judge_api_key_var": "MYJUDGE"})
    masked = secrets.redact("judge_api_key_2-0123 api_key_groq-0123 myjudge-0123")
    assert masked == "<env:JUDGE_API_KEY_2> <env:API_KEY_GROQ> <env:MYJUDGE>"


def test_a_tasks_own_text_is_not_taken_for_a_mask():
    task = json.dumps({"question": "<env:Envelope><env:Body><env:HOME><env:Token>"})
    assert Keys({}).reveal(task) == task


def test_a_task_gets_its_key_back_and_numbers_are_left_alone(monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", "12345678")
    keys, task = Keys({}), json.dumps({"login": "me 12345678", "score": 0.12345678})
    assert json.loads(keys.hide(task)) == {"login": "me <env:DB_PASSWORD>", "score": 0.12345678}
    stored = keys.hide(task)
    assert keys.reveal(stored) == task
    monkeypatch.delenv("DB_PASSWORD")
    with pytest.raises(UserError, match="DB_PASSWORD, which is not set"):
        keys.reveal(stored)


def test_a_key_that_a_stored_run_spells_out_moves_into_a_variable(monkeypatch):
    monkeypatch.setenv("GITHUB_TOKEN", "")
    args = with_keys_exported({"env.args": {"github_token": KEY, "size": "big"}})["env.args"]
    assert args == {"github_token": "env:GITHUB_TOKEN", "size": "big"}
    assert Keys(args).args["github_token"] == KEY


def test_a_log_is_masked_and_keeps_the_last_words_of_a_crash(tmp_path, monkeypatch):
    monkeypatch.setenv("GRADER_API_KEY", KEY)
    crash = f"import os; os.write(2, b'{KEY[:9]}'); os.write(2, b'{KEY[9:]}\\n\\xff last'); os.kill(os.getpid(), 9)"
    with (tmp_path / "log").open("a") as log, redacting(log) as pipe:
        subprocess.run([sys.executable, "-c", crash], stderr=pipe)
    assert (tmp_path / "log").read_text() == "<env:GRADER_API_KEY>\n\\xff last"


async def test_a_key_that_an_environment_prints_or_raises_is_masked(nosy, tokenizer, monkeypatch, tmp_path, capfd):
    monkeypatch.setenv("GRADER_API_KEY", KEY)
    task, episodes = {"prompt": [{"role": "user", "content": "Use <env:GRADER_API_KEY>"}], "example_id": 0}, []
    async with rig_for(tokenizer, nosy, max_retries=0) as rig:
        rig.generator._observer = episodes.extend
        await rig.generate({"1_0": task, "2_0": task}, {"1_0": [rig.engine.say("leak")]})
        assert KEY in tokenizer.decode(rig.engine.calls[0].prompt)
    write_rollouts(tmp_path, 1, "train", episodes)
    printed = capfd.readouterr().err
    assert "grading with <env:GRADER_API_KEY>" in printed and KEY not in printed and "pass-in-a-url" not in printed
    assert files_holding(tmp_path, "refused <env:GRADER_API_KEY>") and not files_holding(tmp_path, KEY, "pass-in-a-url")


def test_no_file_of_a_run_or_its_data_holds_a_secret(nosy, skyvf, home, tiny_model, monkeypatch):
    monkeypatch.setenv("GRADER_API_KEY", KEY)
    monkeypatch.setenv("TICKETS", DATABASE)
    assert_refused(skyvf("train", nosy.id, f"env.args.database={DATABASE}"), "'database'", "env:MY_KEY")
    assert_refused(skyvf("train", nosy.id, f"trainer.project_name={DATABASE}"), "trainer.project_name holds")
    done = skyvf("train", nosy.id, "env.args.database=env:TICKETS", "run_dir=run", *quick(tiny_model))
    assert done.returncode == 0, done.stderr
    assert KEY not in done.stdout + done.stderr
    assert not files_holding(home, KEY, "a-db-password")
    masked = {path.name for path in files_holding(home, "<env:GRADER_API_KEY>")}
    assert {"train.parquet", "step-000001-train.parquet"} <= masked
