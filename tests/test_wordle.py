"""Wordle's marks, rewards, words and splits."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.games import answer
from wordle.config import WordleConfig
from wordle.game import Game
from wordle.lexicon import guesses, ignored_clues, marks, secrets
from wordle.taskset import WordleTaskset

FEW_LETTERS = st.text("abc", min_size=5, max_size=5)


def played(secret, replies, **args):
    game = Game(WordleConfig(**args), secret)
    for reply in replies:
        if not game.over:
            game.play(reply)
    return game


@pytest.mark.parametrize(
    ("guess", "secret", "expected"),
    [
        ("speed", "abide", "XXYXY"),
        ("speed", "erase", "YXYYX"),
        ("geese", "those", "XXXGG"),
        ("lolly", "allow", "YYGXX"),
    ],
)
def test_repeated_letters_worked_by_hand(guess, secret, expected):
    assert marks(guess, secret) == expected


@given(FEW_LETTERS, FEW_LETTERS)
def test_a_letter_is_marked_as_often_as_both_words_have_it(guess, secret):
    clue = marks(guess, secret)
    assert [mark == "G" for mark in clue] == [given == wanted for given, wanted in zip(guess, secret, strict=True)]
    for letter in "abc":
        own = "".join(mark for mark, given in zip(clue, guess, strict=True) if given == letter)
        assert len(own.replace("X", "")) == min(guess.count(letter), secret.count(letter))
        assert "XY" not in own.replace("G", "")


@given(FEW_LETTERS, st.lists(FEW_LETTERS, min_size=6, max_size=6), st.integers(0, 9))
def test_any_win_beats_any_loss_and_any_loss_beats_giving_up(secret, words, winning_turn):
    words = [*words[:winning_turn], secret, *words][:6]
    game = played(secret, map(answer, words), only_real_words=False)
    assert game.over
    assert game.reward() == pytest.approx(sum(game.turn_rewards()))
    if secret in words:
        assert game.reward() == pytest.approx(1.5 + 0.1 * (5 - words.index(secret)))
    else:
        assert played(secret, ["junk"] * 6).reward() < 0 <= game.reward() <= 0.5


def test_a_game_worked_by_hand():
    game = played("abide", [answer("S P E E D")])
    assert game.message().startswith("S P E E D\nX X Y X Y\nGuesses left: 5\n")
    for reply, told in ((answer("zzzzz"), "ZZZZZ is not in the dictionary"), ("<answer>abide</answer>", "no guess")):
        game.play(reply)
        assert told in game.message()
    game.play(answer("speed"))
    game.play(answer("Abide"))
    assert game.turn_rewards() == [0.1, -0.1, -0.1, 0.0, 1.5]
    assert game.metrics() == {"success": 1, "num_actions": 3, "action_is_valid": 0.6, "action_is_effective": 0.4}
    assert played("abide", ["<answer>abide</answer>"], enable_think=False).reward() == 2.0


def test_a_short_game_with_paired_marks_and_a_price_on_ignored_clues():
    args = {"word_length": 4, "feedback": "pairs", "clue_penalty": 0.1}
    assert "word of 4 letters. Each letter of a guess gets a mark: g if" in played("bake", [], **args).message()
    assert played("bake", [answer("sale")], **args).message().startswith("Marks: Sx Ag Lx Eg\nGuesses left: 5\n")
    game = played("bake", map(answer, ["sale", "kale", "lime", "abide", "bake"]), **args)
    # KALE finds K, and tries L again. LIME has the grey L, loses the green A and lacks the yellow K.
    assert game.turn_rewards() == [0.2, -0.05, -0.3, -0.9, 1.25]


@given(FEW_LETTERS, st.lists(FEW_LETTERS, max_size=5), FEW_LETTERS)
def test_a_guess_that_could_win_ignores_no_clue_and_a_repeated_miss_does(secret, words, guess):
    clues = tuple((word, marks(word, secret)) for word in words)
    assert ignored_clues(secret, clues) == 0
    assert all(ignored_clues(word, clues) for word in words if word != secret)
    assert ignored_clues(guess, clues) <= 2 * len(secret)


@pytest.mark.parametrize(("length", "sizes"), [(5, (2024, 265)), (4, (1309, 198))])
def test_the_splits_share_no_secret_whatever_their_seeds(length, sizes):
    train = [task.data for task in WordleTaskset(WordleConfig(word_length=length))]
    validation = [task.data for task in WordleTaskset(WordleConfig(word_length=length, split="validation", seed=5))]
    assert sorted(data.secret for data in train + validation) == sorted(set(secrets(length)))
    assert (len(train), len(validation)) == sizes
    assert len({data.prompt for data in train + validation}) == 1  # The prompt gives nothing away.
    assert all(len(word) == length and word.isascii() and word.islower() for word in guesses(length))


def test_the_oracle_wins_without_seeing_the_secret():
    tasks = WordleTaskset(WordleConfig(split="validation", num_eval=60))
    episodes = {name: [tasks.play_baseline(name, task, random.Random(0)) for task in tasks] for name in tasks.BASELINES}
    assert all(episode["metrics"]["success"] for episode in episodes["oracle"])
    assert len({episode["messages"][2]["content"] for episode in episodes["oracle"]}) == 1
    reward = {name: sum(episode["reward"] for episode in own) for name, own in episodes.items()}
    assert reward["random"] < reward["fixed"] < reward["oracle"]


def test_the_episodes_that_a_warm_start_imitates_name_no_held_out_word():
    tasks = WordleTaskset(WordleConfig(num_train=60))
    episodes = [tasks.play_baseline(name, task, random.Random(0)) for name in tasks.BASELINES for task in tasks]
    replies = {message["content"].lower() for episode in episodes for message in episode["messages"][2::2]}
    guessed = {reply.partition("<answer>")[2][:5] for reply in replies}
    assert len(guessed) > 60
    assert guessed <= {task.data.secret for task in WordleTaskset(WordleConfig())}
