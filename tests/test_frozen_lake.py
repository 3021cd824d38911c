"""FrozenLake's rules, slips, maps and splits."""

import random
from collections import Counter
from statistics import fmean

import pytest
from frozen_lake.config import FrozenLakeConfig
from frozen_lake.game import Game
from frozen_lake.lake import Lake
from frozen_lake.taskset import FrozenLakeTaskset
from hypothesis import given
from hypothesis import strategies as st
from support.games import STEPS, answer, places, symmetries


def taskset(**args):
    return FrozenLakeTaskset(FrozenLakeConfig(**args))


def maps(count, **args):
    return [tuple(task.data.board.split("\n")) for task in taskset(**args).take(count)]


def step(rows, place, name):
    y, x = place[0] + STEPS[name][0], place[1] + STEPS[name][1]
    return (y, x) if 0 <= min(y, x) <= max(y, x) < len(rows) else place


@given(
    st.sampled_from(maps(50)),
    st.lists(st.lists(st.sampled_from([*STEPS, "Jump"]), max_size=7), min_size=5, max_size=5),
)
def test_any_episode_on_firm_ice_follows_the_rules_as_written_out_again(rows, turns):
    (place,), ends = places(rows, "P"), places(rows, "OG")
    game, used, rewards = Game(FrozenLakeConfig(is_slippery=False), Lake.parse("\n".join(rows)), 0), 0, []
    for names in turns:
        if place in ends or used == 10:
            break
        assert not game.over
        assert places(game.message().split("\n")[-5:-1], "P") == {place}
        game.play(answer(*names))
        for name in names[:5]:
            if name in STEPS and used < 10 and place not in ends:
                place, used = step(rows, place, name), used + 1
        rewards.append((place in places(rows, "G")) - 0.1 * (not names or "Jump" in names[:5]))
    assert game.over
    assert game.turn_rewards() == pytest.approx(rewards)
    assert (game.metrics()["success"], game.metrics()["num_actions"]) == (place in places(rows, "G"), used)


@pytest.mark.parametrize("rate", [0.8, 1 / 3])
@pytest.mark.parametrize("name", ["Up", "Left"])
def test_a_move_slips_to_either_side_at_the_stated_rate_and_by_its_seed(rate, name):
    config, lake = FrozenLakeConfig(success_rate=rate), Lake.parse("G__\n_P_\n___")

    def end(seed):
        game = Game(config, lake, seed)
        game.play(answer(name))
        return game.place

    ends = [end(seed) for seed in range(2000)]
    ahead, *sides = {"Up": (1, 3, 5), "Left": (3, 1, 7)}[name]
    expected = {ahead: rate, **dict.fromkeys(sides, (1 - rate) / 2)}
    assert {place: count / 2000 for place, count in Counter(ends).items()} == pytest.approx(expected, abs=0.03)
    assert [end(seed) for seed in range(50)] == ends[:50]


@pytest.mark.parametrize("args", [{}, {"size": 8, "p": 0.6, "min_solution_length": 5}])
def test_every_map_has_the_stated_shortest_path(args):
    for task in taskset(**args).take(200):
        rows = task.data.board.split("\n")
        reached, length = set(places(rows, "P")), 0
        while length <= 10 and not reached & places(rows, "G"):
            reached, length = {step(rows, at, name) for at in reached for name in STEPS} - places(rows, "O"), length + 1
        assert args.get("min_solution_length", 1) <= length == task.data.solution_length <= 10
        assert f"\n{task.data.board}\n" in task.data.prompt


@pytest.mark.parametrize(("size", "count"), [(4, 2000), (3, 1500)])
def test_no_validation_map_is_a_training_map_turned_or_mirrored(size, count):
    train, validation = maps(count, size=size), maps(count // 4, size=size, split="validation", seed=1)
    assert len(set(train)) == len(train) > 1000
    assert len({min(symmetries(rows)) for rows in validation}) == len(validation) > 50
    assert not set(train) & {image for rows in validation for image in symmetries(rows)}
    assert maps(20, size=size) == train[:20]


@pytest.mark.parametrize("args", [{"min_solution_length": 11}, {"p": 1.0, "min_solution_length": 7}])
def test_impossible_settings_are_refused_by_name(args):
    with pytest.raises(ValueError, match="min_solution_length"):
        maps(1, **args)


def test_the_oracle_is_perfect_on_firm_ice_and_best_on_slippery_ice(monkeypatch):
    monkeypatch.setattr("frozen_lake.taskset.FITTING_MAPS", 200)
    firm = taskset(is_slippery=False, num_train=100)
    for task in firm:
        metrics = firm.play_baseline("oracle", task, random.Random(0))["metrics"]
        assert (metrics["success"], metrics["num_actions"]) == (1, task.data.solution_length)
    tasks, rng = taskset(split="validation", num_eval=200), random.Random(0)
    won = {name: fmean(tasks.play_baseline(name, task, rng)["reward"] for task in tasks) for name in tasks.BASELINES}
    assert won["random"] < won["fixed"] < 0.7 < won["oracle"] < 1
