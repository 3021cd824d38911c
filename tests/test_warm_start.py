"""The model from scratch, and supervised steps on an oracle's episodes."""

import asyncio
import random
from collections import Counter

import pytest
import torch
import yaml
from hypothesis import given
from hypothesis import strategies as st
from sokoban.config import SokobanConfig
from sokoban.taskset import SokobanTaskset
from support.packages import assert_refused
from transformers import AutoModelForCausalLM, AutoTokenizer

from skyrl_verifiers.backends.lesson import Lesson
from skyrl_verifiers.backends.local.network import Compute, LanguageModel
from skyrl_verifiers.backends.local.supervised import fit
from skyrl_verifiers.commands.warm_start.rows import Transcriber
from skyrl_verifiers.commands.warm_start.scratch import save_scratch_model
from skyrl_verifiers.commands.warm_start.sources import _oracle_episodes
from skyrl_verifiers.config.warm_start import ScratchOptions
from skyrl_verifiers.data.tasks import TaskDataset
from skyrl_verifiers.reporter import Reporter
from skyrl_verifiers.rollout.chat.format import chat_format
from skyrl_verifiers.types import Branch, Row

TASKS = SokobanTaskset(SokobanConfig(num_train=100))
CHATS = [TASKS.play_baseline("oracle", task, random.Random(0))["messages"] for task in TASKS]


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scratch")
    save_scratch_model(ScratchOptions(num_layers=2, hidden_size=32), CHATS, 0, folder)
    return folder


@pytest.fixture(scope="module")
def fitted(scratch):
    return AutoTokenizer.from_pretrained(scratch)


@given(text=st.text() | st.sampled_from([message["content"][3:-3] for message in CHATS[0]]))
def test_the_fitted_tokenizer_spells_any_text(fitted, text):
    assert fitted.decode(fitted.encode(text, add_special_tokens=False)) == text


def test_instructions_cost_a_token_and_each_cell_keeps_its_place(fitted):
    # Four rows of four cells, three joints between them, and the text on either side.
    assert {len(fitted.encode(chat[1]["content"], add_special_tokens=False)) for chat in CHATS} == {21}


def test_a_later_board_costs_few_tokens_whatever_its_numbers(fitted):
    seen = next(chat for chat in CHATS if len(chat) == 5)[3]["content"]
    unseen = seen.replace("-0.5", "-0.2").replace("Turn 2", "Turn 3")
    ours, theirs = fitted.encode(unseen), fitted.encode(seen)
    assert len(ours) == len(theirs) == 30
    assert [fitted.decode(one) for one, other in zip(ours, theirs, strict=True) if one != other] == ["2", "3"]


@pytest.mark.parametrize("which", ["fitted", "tokenizer"])
@pytest.mark.parametrize("append_only", [True, False])
def test_only_the_replies_and_their_ends_are_trained(request, which, append_only):
    tokenizer = request.getfixturevalue(which)
    chat = next(chat for chat in CHATS if len(chat) == 5)

    def rows(messages, max_turns=None):
        transcriber = Transcriber(chat_format(tokenizer, None, {}), append_only, max_turns)
        return asyncio.run(transcriber.rows(Branch(messages, None, list(range(2, len(messages), 2)))))

    (row,) = rows(chat)
    assert rows(chat, max_turns=1) == rows(chat[:3])
    trained = [token for token, bit in zip(row.response_ids, row.loss_mask, strict=True) if bit]
    assert tokenizer.decode(trained) == "".join(message["content"] + tokenizer.eos_token for message in chat[2::2])
    whole = tokenizer.apply_chat_template(chat, tokenize=False).removesuffix("\n")
    assert tokenizer.decode(row.prompt_ids + row.response_ids) == whole


@pytest.mark.parametrize("shared", [0, 40], ids=["padded", "tree"])
def test_the_loss_is_the_mean_cross_entropy_of_the_trained_tokens(scratch, shared):
    rng, model = random.Random(0), AutoModelForCausalLM.from_pretrained(scratch)
    rows, total = [], 0.0
    for length in (3, 4, 9, 12):
        prompt, response = [7] * shared + rng.sample(range(200), 2), rng.sample(range(200), length)
        mask = [1, *rng.choices((0, 1), k=length - 2), 1]
        rows.append(Row(prompt, response, mask, [0.0] * length))
        labels = [-100] * len(prompt) + [token if bit else -100 for token, bit in zip(response, mask, strict=True)]
        total += model(torch.tensor([prompt + response]), labels=torch.tensor([labels])).loss.item() * sum(mask)
    policy = LanguageModel(model, Compute(torch.device("cpu"), False, 64))
    first, *_, last = fit(policy, Lesson([[row] for row in rows], 20, 4, 0.01, seed=0))
    assert first == pytest.approx(total / sum(sum(row.loss_mask) for row in rows), rel=1e-5)
    assert last < first / 2


@pytest.mark.slow
def test_an_environment_without_an_oracle_is_refused_and_leaves_no_run(skyvf, home, tiny_model):
    model = f"trainer.policy.model.path={tiny_model}"
    result = skyvf("train", "reverse-words", "run_dir=run", "env.args.num_tasks=20", model, "warm_start.steps=2")
    assert_refused(result, "no oracle", "warm_start.steps=0")
    assert not list(home.glob("run/*"))


@pytest.mark.parametrize(
    "setting", ["warm_start.steps=-1", "warm_start.lr=0", "warm_start.plays=0", "scratch.hidden_size=36"]
)
def test_bad_settings_are_refused_by_name(skyvf, home, setting):
    assert_refused(skyvf("train", "sokoban", "--dry-run", setting), setting.partition("=")[0])


@pytest.mark.slow
def test_the_oracle_plays_each_task_anew_as_often_as_asked(skyvf, home):
    assert skyvf("prepare", "wordle", "--num-train", 3, "--num-eval", 1, "--output-dir", "tasks").returncode == 0
    tasks = TaskDataset.read([str(home / "tasks/train.parquet")], "wordle", {})
    played = _oracle_episodes(tasks, most=99, plays=4, seed=0, reporter=Reporter())
    assert list(Counter(one.task_id for one in played).values()) == [4, 4, 4]
    assert len({str(one.chat.messages) for one in played}) == 12


@pytest.mark.slow
def test_a_recipe_gives_way_to_the_length_of_the_replies_that_it_teaches(skyvf, home):
    game = "env.args={num_train: 8, num_eval: 1, max_turns: 1, max_actions_per_turn: 10, min_solution_length: 10}"
    result = skyvf("train", "sokoban", game, "warm_start.steps=1", "trainer.max_training_steps=1", "run_dir=run")
    assert result.returncode == 0, result.stderr
    limit = yaml.safe_load((home / "run/config.yaml").read_text())["generator"]["eval_sampling_params"]
    assert limit["max_generate_length"] > 10
    assert f"take up to {limit['max_generate_length']} tokens" in result.stderr
