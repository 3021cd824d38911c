"""`skyvf export` and `chat`, on runs that were stopped, resumed, moved or made by version 1."""

import io
import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from markdown_it import MarkdownIt
from peft import AutoPeftModelForCausalLM
from support.colours import END, save_babbler
from support.families import logprobs_of
from support.packages import assert_refused, contents
from support.runs import largest_difference, quick
from support.version_1 import FILES, PLACEHOLDER, TOKEN, replace_path
from transformers import AutoModelForCausalLM, AutoTokenizer

from skyrl_verifiers.backends.local.state import read_state, share_weights
from skyrl_verifiers.errors import UserError
from skyrl_verifiers.rollout.policy import TokenPolicy
from skyrl_verifiers.runs.folder import RunFolder
from skyrl_verifiers.trainer.trainer import VerifiersTrainer

RULES = "Answer briefly."


@pytest.fixture
def calls(monkeypatch):
    """Each model call that is made, with its turn."""
    made, complete = [], TokenPolicy.complete

    async def recorded(self, call):
        completion = await complete(self, call)
        made.append((call.request, completion.turn))
        return completion

    monkeypatch.setattr(TokenPolicy, "complete", recorded)
    return made


@pytest.fixture
def evaluations(monkeypatch, calls):
    """The calls of each step's evaluation. Its score is the next of `scores`, unless that is an error to raise."""
    found, evaluate = {"scores": []}, VerifiersTrainer.eval

    async def scored(self, *args, **kwargs):
        if isinstance(score := found["scores"].pop(0), BaseException):
            raise score
        calls.clear()
        metrics = await evaluate(self, *args, **kwargs)
        found[self.global_step] = list(calls)
        return metrics | {"eval/all/avg_score": score}

    monkeypatch.setattr(VerifiersTrainer, "eval", scored)
    return found


def assert_is_the_model_of(folder, calls):
    """Only a first turn's ids are compared: a random model samples tokens that no tokenizer would choose."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    kind = AutoPeftModelForCausalLM if Path(folder, "adapter_config.json").exists() else AutoModelForCausalLM
    model = kind.from_pretrained(folder, dtype="float32")
    assert any(len(request.messages) == 2 for request, _ in calls)
    for request, turn in calls:
        assert request.tools
        if len(request.messages) == 2:
            options = {"tools": request.tools, "add_generation_prompt": True, "return_dict": False}
            assert tokenizer.apply_chat_template(request.messages, **options) == turn.prompt_ids
        logprobs = logprobs_of(model, turn.prompt_ids + turn.token_ids)[-len(turn.token_ids) :]
        torch.testing.assert_close(logprobs, torch.tensor(turn.logprobs), atol=1e-4, rtol=0)


def run_the_cards_example(folder, monkeypatch):
    (code,) = re.findall(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)
    with monkeypatch.context() as patch:
        patch.chdir(folder)
        exec(code.replace("=256", "=4"), names := {})
    return names


@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, 4])
def test_an_export_gives_the_runs_own_prompts_and_logprobs(
    skyvf, scenarios, home, tiny_model, evaluations, calls, monkeypatch, rank
):
    def export(run, name, *flags):
        done = skyvf("export", run, "--output", name, *flags)
        assert done.returncode == 0, done.stderr
        return home / name

    words = [*quick(tiny_model), f"trainer.policy.model.lora.rank={rank}", "trainer.policy.optimizer_config.lr=1e-2"]
    words += ["env.args.tools=true", f"env.args.rules={RULES}", "trainer.eval_interval=1", "trainer.ckpt_interval=2"]
    evaluations["scores"] = [0.1, 0.5, 0.2, 0.9, MemoryError()]
    with pytest.raises(MemoryError):  # As after a kill, nothing more is saved.
        skyvf("train", "scenarios", "run_dir=first", *words, "trainer.max_training_steps=4")
    assert sorted(path.name for path in home.glob("first/best/*")) == ["global_step_1", "global_step_3"]
    assert [file.name for file in home.glob("first/best/*_1/*.safetensors")] == [
        "adapter_model.safetensors" if rank else "model.safetensors"
    ]
    assert_is_the_model_of(export("first", "killed"), evaluations[2])
    assert_is_the_model_of(export("first", "killed-best", "--checkpoint", "best"), evaluations[3])
    if rank:
        assert_is_the_model_of(export("first", "killed-adapter", "--adapter"), evaluations[2])

    evaluations["scores"] = [0.3, 0.4]
    resumed = skyvf("train", "--resume", "first")
    assert "Step 1 is the best of 5 evaluations, with 0.500." in resumed.stdout
    run = (home / "first").rename(home / "run")
    assert json.loads((run / "summary.json").read_text())["best"]["step"] == 1
    assert sorted(str(path.relative_to(run)) for path in run.glob("*/global_step_*")) == [
        "best/global_step_1",
        "checkpoints/global_step_4",
    ]
    assert (run / "model/model.safetensors").stat().st_nlink == (1 if rank else 2)
    assert_is_the_model_of(run / "model", evaluations[4])
    assert_is_the_model_of(best := export(run, "best", "--checkpoint", "best"), evaluations[1])
    assert "no fresh estimate" in (best / "README.md").read_text()
    assert_is_the_model_of(last := export(run, "last", *["--adapter"] * bool(rank)), evaluations[4])
    assert "no fresh estimate" not in (last / "README.md").read_text()
    assert str(home.parent.parent) not in (last / "README.md").read_text()
    assert run_the_cards_example(best, monkeypatch)["messages"][0]["content"] == RULES

    request, turn = evaluations[1][0]
    for model in ([best], [run, "--checkpoint", "best"]):
        calls.clear()
        assert skyvf("chat", *model, "--max-tokens", 4, "Hello").returncode == 0
        assert calls[0][0].messages == [request.messages[0], {"role": "user", "content": "Hello"}]
    if rank:
        assert_is_the_model_of(export(run, "best-adapter", "--adapter", "--checkpoint", "best"), evaluations[1])
        return
    assert_refused(skyvf("export", run, "--output", "none", "--adapter"), "no adapter")
    for model in ([run, "--checkpoint", "best"], ["scenarios", "--model", best, *words[1:]]):
        calls.clear()
        assert skyvf("eval", *model).returncode == 0
        assert (turn.prompt_ids, turn.token_ids) in [(one.prompt_ids, one.token_ids) for _, one in calls]


@pytest.fixture
def old(home):
    folder = home.resolve() / "old"
    shutil.copytree(FILES, folder)
    replace_path(folder, PLACEHOLDER, str(folder))
    return folder / "run"


def edit_settings(run, **changes):
    start = json.loads((run / "run.json").read_text())
    start["settings"] |= {key.replace("__", "."): value for key, value in changes.items()}
    (run / "run.json").write_text(json.dumps(start))


def test_a_run_of_version_1_is_exported_with_a_card_that_is_safe_to_share(old, skyvf, home, monkeypatch):
    hostile = "`\n# Heading <script>alert(1)</script> [link](https://host.invalid) ``"
    edit_settings(
        old, env__args__rules=hostile, env__args__file=f"{home}/my data/a.csv", env__args__run=f"cat {home}/b"
    )
    before = contents(old)
    done = skyvf("export", old, "--output", "out")
    assert done.returncode == 0, done.stderr
    assert contents(old) == before
    assert largest_difference(home / "out", old / "model") == 0
    for data in contents(home / "out").values():
        assert str(home).encode() not in (data or b"")
        assert TOKEN.encode() not in (data or b"")
    card = (home / "out/README.md").read_text()
    assert "weights of step 2" in card
    assert "On the same 4 held-out tasks" in card
    assert "a.csv" in card
    assert not re.search("<script|<a |<h1>Heading", MarkdownIt().render(card))
    names = run_the_cards_example(home / "out", monkeypatch)
    assert names["config"].eos_token_id == [names["tokenizer"].eos_token_id]

    written = contents(home / "out")
    assert_refused(skyvf("export", old, "--output", "out"), "nothing is overwritten")
    assert_refused(skyvf("export", old, "--output", "out/README.md"), "nothing is overwritten")
    assert contents(home / "out") == written
    assert_refused(skyvf("export", old, "--output", old / "model/new"), "would delete")
    assert_refused(skyvf("export", "out", "--output", "new"), "not a run folder")
    with RunFolder(old).held():
        assert_refused(skyvf("export", old, "--output", "new"), "still going")
    (old / "summary.json").unlink()
    assert skyvf("export", old, "--output", "from-checkpoint").returncode == 0
    assert largest_difference(home / "from-checkpoint", old / "model") == 0
    shutil.rmtree(old / "checkpoints")
    assert_refused(skyvf("export", old, "--output", "new"), "neither a final model nor a whole checkpoint")
    assert not (home / "new").exists()


def test_an_adapter_takes_its_warm_started_base_along(old, skyvf, home, monkeypatch):
    from peft import LoraConfig, get_peft_model

    shutil.copytree(old / "model", old / "warm_start")
    (old / "warm_start/warm_start.json").write_text(json.dumps({"model": "owner/cold"}))
    edit_settings(old, trainer__policy__model__path=f"{old}/warm_start", trainer__policy__model__lora__rank=2)
    config = LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    trained = get_peft_model(AutoModelForCausalLM.from_pretrained(old / "warm_start"), config)
    trained.save_pretrained(old / "exports/adapter")
    done = skyvf("export", old.rename(home / "moved"), "--output", "out", "--adapter")
    assert done.returncode == 0, done.stderr
    shutil.rmtree(home / "moved")
    expected = logprobs_of(trained, [1, 2, 3])
    torch.testing.assert_close(logprobs_of(AutoPeftModelForCausalLM.from_pretrained("out"), [1, 2, 3]), expected)
    out = (home / "out").rename(home / "elsewhere")
    torch.testing.assert_close(logprobs_of(run_the_cards_example(out, monkeypatch)["model"], [1, 2, 3]), expected)
    card = (out / "README.md").read_text()
    assert "It began with `owner/cold`" in card
    assert "base_model:" not in card
    assert skyvf("chat", out, "Hello", "--max-tokens", 2).returncode == 0


def test_a_checkpoint_that_shares_its_weights_outlives_the_model_and_notices_a_change(old):
    folder = old / "checkpoints/global_step_2/policy"
    before, size = read_state(folder), (folder / "state.pt").stat().st_size
    for _ in range(2):
        share_weights(folder, old / "model")
    assert (folder / "state.pt").stat().st_size < 0.75 * size
    (link,) = folder.glob("*.safetensors")
    assert link.samefile(old / "model/model.safetensors")
    shutil.rmtree(old / "model")
    after = read_state(folder)
    for part in ("weights", "moments"):
        torch.testing.assert_close(after[part], before[part], atol=0, rtol=0)
    link.write_bytes(link.read_bytes()[:-4] + b"else")
    with pytest.raises(UserError, match="has changed"):
        read_state(folder)


class Keyboard(io.StringIO):
    def isatty(self):
        return True


def test_a_chat_takes_lines_a_pipe_or_an_argument_and_prints_only_text(skyvf, home, tokenizer, calls, monkeypatch):
    save_babbler(home / "model", tokenizer, {"\x1b": 0.9, END: 0.1})
    monkeypatch.setattr("sys.stdin", Keyboard("One\n\nTwo\n"))
    typed = skyvf("chat", "model", "--max-tokens", 2, "--system", "Hush.")
    assert typed.stdout == "\\x1b\\x1b\n" * 2
    assert "cut off" in typed.stderr
    (_, first), (request, second) = calls
    assert [message["content"] for message in request.messages] == ["Hush.", "One", "\x1b\x1b", "Two"]
    assert second.prompt_ids[: len(first.prompt_ids) + 2] == first.prompt_ids + first.token_ids

    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"Two\nlines\n")))
    assert skyvf("chat", "model", "--max-tokens", 1).stdout == "\\x1b\n"
    assert calls[-1][0].messages == [{"role": "user", "content": "Two\nlines"}]
    assert_refused(skyvf("chat", "model"), "message is empty")
    assert_refused(skyvf("chat", "model", "word " * 3000), "longer than the model's 2,048 tokens")
    assert_refused(skyvf("chat", "model", "--checkpoint", "best", "Hello"), "not a run folder")
    assert_refused(skyvf("chat", "nowhere", "Hello"), "not a folder")
