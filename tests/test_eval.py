"""`skyvf eval` of a model, an adapter and a run."""

# ruff: noqa: F811 - The fixtures are imported.

import json
import shutil
from statistics import fmean

import pytest
import torch
from peft import LoraConfig, get_peft_model
from support.colours import babbler, flaws, write_flawed  # noqa: F401
from support.packages import assert_refused, contents
from support.runs import episodes, metrics, quick
from transformers import AutoModelForCausalLM

slow = pytest.mark.slow
SHORT = "generator.sampling_params.max_generate_length=4"


@pytest.fixture
def evaluate(skyvf, home):
    def play(*words):
        result = skyvf("eval", "--json", *words)
        assert result.returncode == 0, result.stderr
        record = json.loads(result.stdout)
        return record | {"notes": result.stderr, "rows": episodes(home / record["output_dir"], "eval")}

    return play


def replies(rows):
    return {row["task_id"]: json.loads(row["messages"]) for row in rows}


def questions(rows):
    return {next(one["content"] for one in chat if one["role"] == "user") for chat in replies(rows).values()}


def test_a_model_is_scored_with_intervals_and_nothing_is_overwritten(evaluate, skyvf, home, babbler, flaws):
    words = ("flaws", "--model", babbler, f"data.val_data={write_flawed(home, flaws)}", "--output-dir", "out")
    record = evaluate(*words, "--tasks", 20, "--samples", 3)
    rows = record.pop("rows")
    assert "temperature is 1" in record.pop("notes")
    assert record == json.loads((home / "out/result.json").read_text())
    assert (record["tasks"], record["episodes"], len(rows)) == (20, 60, 60)
    reward = record["reward"]
    assert reward["low"] < reward["mean"] == pytest.approx(fmean(row["reward"] for row in rows))
    assert reward["low"] < 0.74 * 0.25 < reward["high"]  # The first token is a word, and the second is the right one.
    assert record["success"]["mean"] == pytest.approx(reward["mean"])
    assert list(record["pass_at_k"]) == ["1", "2", "3"]
    assert record["pass_at_k"]["3"]["mean"] == len({row["task_id"] for row in rows if row["reward"]}) / 20
    before = contents(home / "out")
    assert_refused(skyvf("eval", *words), "not empty", "--output-dir")
    assert contents(home / "out") == before


@pytest.mark.parametrize(
    ("words", "phrase"),
    [
        ("reverse-words --model ./nowhere", "no such folder"),
        ("reverse-wrods", "Did you mean 'reverse-words'"),
        ("sokoban", "Give --model a run folder"),
        ("reverse-words --samples 0", "--samples is 0"),
        ("reverse-words --api-key-var KEY", "--base-url"),
        ("reverse-words trainer.sead=1", "trainer.seed"),
    ],
)
def test_a_mistake_is_refused_and_leaves_no_folder(skyvf, home, words, phrase):
    assert_refused(skyvf("eval", *words.split()), phrase)
    assert not (home / "evals").exists()


@slow
def test_an_adapter_plays_as_its_merged_model_and_not_as_its_base(
    evaluate, skyvf, home, tiny_model, tokenizer, babbler
):
    torch.manual_seed(0)
    config = LoraConfig(r=4, lora_alpha=16, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(tiny_model), config)
    adapted.save_pretrained("adapter")
    adapted.merge_and_unload().save_pretrained("merged")
    tokenizer.save_pretrained("merged")
    assert skyvf("prepare", "reverse-words", "--num-eval", 6).returncode == 0
    adapter, merged, base = (evaluate("reverse-words", "--model", name) for name in ("adapter", "merged", tiny_model))
    assert (adapter["model"]["kind"], adapter["model"]["base"]) == ("adapter", tiny_model)
    assert replies(adapter["rows"]) == replies(merged["rows"]) != replies(base["rows"])
    assert len(list(home.glob("evals/*"))) == 3
    wrong = skyvf("eval", "reverse-words", "--model", "adapter", f"trainer.policy.model.path={babbler}")
    assert_refused(wrong, "cannot be put on")


@slow
@pytest.mark.parametrize("rank", [0, 4])
def test_a_run_brings_its_settings_also_when_moved_or_unfinished(evaluate, skyvf, home, tiny_model, scenarios, rank):
    (home / "chat.jinja").write_text(
        "{% for m in messages %}{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}assistant: {% endif %}"
    )
    own = ["env.args.size=30", "generator.chat_template.source=file", "generator.chat_template.name_or_path=chat.jinja"]
    own += [f"trainer.policy.model.lora.rank={rank}", "trainer.policy.optimizer_config.lr=3e-2"]
    trained = skyvf("train", "scenarios", "run_dir=run", *quick(tiny_model), *own)
    assert trained.returncode == 0, trained.stderr
    assert "On the same " in trained.stdout.splitlines()[-2]
    run = (home / "run").rename(home / "moved")
    first, last = (replies(row for row in episodes(run, "eval") if row["step"] == step) for step in (0, 2))
    assert first != last

    (home / "chat.jinja").rename(home / "away")
    finished = evaluate("--model", run)
    assert replies(finished["rows"]) == last
    assert finished["reward"]["mean"] == pytest.approx(metrics(run)[-1]["eval/all/avg_score"])
    assert "warning: These are not" not in finished["notes"]
    (home / "away").rename(home / "chat.jinja")

    shutil.rmtree(run / "model")
    shutil.rmtree(run / "data")
    unfinished = evaluate("scenarios", "--model", run)
    assert unfinished["model"]["kind"] == "checkpoint"
    assert replies(unfinished["rows"]) == last

    shutil.rmtree(run / "checkpoints")
    assert_refused(skyvf("eval", run), "neither a final model nor a whole checkpoint")


@slow
def test_a_run_is_never_scored_on_tasks_that_it_trained_on(evaluate, skyvf, home, tiny_model, scenarios):
    assert skyvf("train", "scenarios", "run_dir=run", *quick(tiny_model)).returncode == 0
    assert skyvf("prepare", "scenarios", "--num-eval", 8, "--seed", 1).returncode == 0
    own = {row["task_id"] for row in episodes(home / "run", "eval")}
    assert {row["task_id"] for row in evaluate("--model", "run/model")["rows"]} == own
    shutil.rmtree(home / "data/scenarios/.earlier")
    record = evaluate("--model", "run/model")
    trained = {row["task_id"] for row in episodes(home / "run")}
    assert 0 < record["tasks"] < 8
    assert not trained & {row["task_id"] for row in record["rows"]}
    assert "These are not the tasks that the run was validated on" in record["notes"]
    skyvf(
        "prepare", "scenarios", "--num-eval", 8, "--seed", 1, "--env-args", '{"rules": "Hush"}', "--output-dir", "new"
    )
    reworded = evaluate("--model", "run/model", "data.val_data=new/validation.parquet")
    assert 0 < reworded["tasks"] < 8
    assert not questions(episodes(home / "run")) & questions(reworded["rows"])
    other = evaluate("reverse-words", "--model", "run", "--tasks", 2)
    assert (other["played"][0]["id"], other["sampling"]["max_generate_length"]) == ("reverse-words", 8)


@slow
def test_a_mix_is_scored_by_environment_and_printed_for_a_person(skyvf, home, babbler, flaws, scenarios):
    result = skyvf("eval", "--model", babbler, SHORT, "env.mix=[flaws, {id: scenarios, args: {fault: partners}}]")
    assert result.returncode == 0, result.stderr
    for title in (
        "flaws: 12 validation tasks",
        "scenarios: 2 validation tasks",
        "all: 14 validation tasks",
        "Saved in",
    ):
        assert title in result.stdout
    assert "cut off" in result.stderr
