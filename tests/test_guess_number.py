"""The game of guessing a number: its hints, rewards, splits and baselines."""

from collections import Counter
from random import Random
from statistics import fmean

import pytest
from guess_number.config import GuessNumberConfig
from guess_number.game import Game, read_reply
from guess_number.taskset import GuessNumberTaskset


def tasks(**args):
    return list(GuessNumberTaskset(GuessNumberConfig(**args)).load())


def play(secret, *replies):
    game, hints = Game(GuessNumberConfig(), [0, 1, 3, 4, 6, 8, 9], secret), []
    for reply in replies:
        assert not game.over
        game.play(reply)
        hints.append(game.message())
    return game, hints


def test_a_guess_costs_the_share_of_the_candidates_that_it_might_have_left():
    game, hints = play(6, "4", "Is it 9?", "eight", "6")
    assert hints == ["Higher", "Lower", "Invalid", "Correct"]
    assert game.turn_rewards() == pytest.approx([-3 / 7, -2 / 3, -1.5, 1 - 1 / 2])
    assert game.metrics() == {"success": 1, "num_actions": 3, "action_is_valid": 0.75, "action_is_effective": 0.75}


def test_a_guess_that_tells_nothing_costs_the_most_and_the_turns_run_out():
    game, _ = play(6, "4", "4", "2", "77")
    assert game.turn_rewards() == pytest.approx([-3 / 7, -1, -1, -1])
    assert (game.over, game.metrics()["success"], game.metrics()["action_is_effective"]) == (True, 0, 0.25)


@pytest.mark.parametrize(
    ("reply", "guess"),
    [("7", 7), ("Not 3, so 12.", 12), ("<think>4 or 5</think>5", 5), ("<think>4</think>", None), ("9" * 5000, None)],
    ids=range(5),
)
def test_the_last_number_outside_the_thought_is_the_guess(reply, guess):
    assert read_reply(reply) == guess


@pytest.mark.parametrize("args", [{}, {"largest": 14, "num_candidates": 5}])
def test_no_seed_puts_a_validation_prompt_into_training_and_no_prompt_hints_at_its_secret(args):
    train, validation = tasks(seed=1, **args), tasks(seed=2, split="validation", **args)
    assert not {task.data.prompt for task in train} & {task.data.prompt for task in validation}
    secrets = {}
    for task in train + validation:
        secrets.setdefault(task.data.prompt, []).append(task.data.secret)
    for prompt, own in secrets.items():
        assert prompt.split("\n")[0].endswith(f": {' '.join(map(str, own))}")


def test_only_a_player_that_follows_the_hints_does_well():
    taskset, train = GuessNumberTaskset(GuessNumberConfig()), tasks()
    won = {
        name: fmean(taskset.play_baseline(name, task, Random(n))["metrics"]["success"] for n, task in enumerate(train))
        for name in taskset.BASELINES
    }
    best_four = sum(count for _, count in Counter(task.data.secret for task in train).most_common(4))
    assert won["random"] < won["fixed"] == pytest.approx(best_four / len(train))
    assert (won["fixed"] < 0.45, won["oracle"]) == (True, 1)


def test_settings_that_leave_nothing_to_hold_out_are_refused():
    with pytest.raises(ValueError, match="Lower num_candidates or raise largest"):
        GuessNumberConfig(num_candidates=10)
    with pytest.raises(ValueError, match="too few to split"):
        tasks(largest=3, num_candidates=3, split="validation")
