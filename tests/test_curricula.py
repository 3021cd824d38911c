"""Scores, buffers and curricula, on cases worked by hand. A task here is a number, with a set chance of success."""

import json
from collections import Counter

import numpy as np
import pytest

from skyrl_verifiers.algorithms.curricula.base import curriculum_for
from skyrl_verifiers.algorithms.curricula.buffer import Buffer, Entry, Level
from skyrl_verifiers.algorithms.curricula.scores import score
from skyrl_verifiers.config.methods import CurriculumOptions
from skyrl_verifiers.types import Trajectory


def outcome(rewards, successes=None):
    metrics = [{"success": success} for success in successes] if successes else [{}] * len(rewards)
    return {
        "p": [Trajectory("p", reward, [], "stop", 1, 0, own, []) for reward, own in zip(rewards, metrics, strict=True)]
    }


@pytest.mark.parametrize(
    ("options", "played", "best", "expected"),
    [
        ({}, outcome([9, -1, -2, -1], [1, 0, 0, 0]), {}, 3 / 16),
        ({}, outcome([-1, -2], [0, 0]), {}, 0),
        ({}, outcome([1, 5]), {}, 4),
        ({"success_threshold": 5}, outcome([1, 5], [0, 0]), {}, 1 / 4),
        ({"score": "positive_advantage"}, outcome([0, 0, 3, 5]), {}, 1),
        ({"score": "regret"}, outcome([0, 0, 3, 5]), {}, 3),
        ({"score": "regret"}, outcome([0, 0]), {"p": 7}, 7),
    ],
)
def test_scores(options, played, best, expected):
    assert score(played, CurriculumOptions(**options), best).value == expected


def level(number):
    return Level(str(number), number)


def buffer(scores, stamps, **options):
    entries = [Entry(level(at), *pair[:1], {}, 0, pair[1]) for at, pair in enumerate(zip(scores, stamps, strict=True))]
    return Buffer(CurriculumOptions(buffer_size=len(scores), **options), entries, max(stamps))


@pytest.mark.parametrize(
    ("scores", "stamps", "options", "expected"),
    [
        ([1, 9, 5], [0, 0, 0], {"staleness": 0}, [2 / 11, 6 / 11, 3 / 11]),
        ([1, 9, 5], [0, 0, 0], {"staleness": 0, "temperature": 0.5}, [4 / 49, 36 / 49, 9 / 49]),
        ([5, 9, 5], [0, 0, 0], {"staleness": 0}, [2.5 / 11, 6 / 11, 2.5 / 11]),
        ([1, 9, 5], [0, 0, 0], {"staleness": 1}, [1 / 3] * 3),
        ([1, 9, 5], [1, 4, 3], {}, [0.7 * 2 / 11 + 0.3 * 3 / 4, 0.7 * 6 / 11, 0.7 * 3 / 11 + 0.3 / 4]),
    ],
)
def test_the_replay_distribution(scores, stamps, options, expected):
    assert buffer(scores, stamps, **options).probabilities() == pytest.approx(expected)
    rng = np.random.RandomState(0)
    counts = Counter(buffer(scores, stamps, **options).draw(1, rng)[0].row for _ in range(1500))
    assert [counts[row] / 1500 for row in range(3)] == pytest.approx(expected, abs=0.04)
    assert {drawn.row for drawn in buffer(scores, stamps, **options).draw(5, rng)} == {0, 1, 2}


def test_a_new_task_must_beat_the_least_likely_one_and_a_known_one_is_updated():
    full = buffer([1, 9, 5], [1, 4, 3])  # The chances are 0.35, 0.38 and 0.27.
    for number, value in ((7, 5), (8, 6), (1, 0)):
        full.offer(Entry(level(number), value, {}, 0))
    assert [(entry.level.row, entry.score) for entry in full.entries] == [(0, 1), (1, 0), (8, 6)]


class Numbers:
    size, drawn = 1000, 0

    def fresh(self, count):
        self.drawn += count
        return [level(number) for number in range(self.drawn - count, self.drawn)]

    def mutate(self, parent, seed):
        return None if parent.row == 0 else Level(f"{parent.key}+{seed}", parent.row, {"seed": seed})


class Run:
    """Of four samples, task n has n % 5 successes."""

    def __init__(self, failing=False, **options):
        self.curriculum = curriculum_for(CurriculumOptions(**options), Numbers(), batch_size=4, seed=1)
        self.scouted, self.failing = [], failing

    def play(self, levels):
        return [{} if self.failing else outcome([at < one.row % 5 for at in range(4)]) for one in levels]

    async def scout(self, levels):
        self.scouted += levels
        return self.play(levels)

    async def steps(self, count):
        batches = []
        for step in range(count):
            batches.append(await self.curriculum.next_batch(step, self.scout))
            self.curriculum.observe(batches[-1], self.play(batches[-1]))
        return batches


async def test_sfl_draws_half_of_each_batch_evenly_from_the_most_learnable_and_then_scouts_again():
    run = Run(name="sfl", buffer_size=4, scout_size=20, refresh_interval=400)
    batches = await run.steps(400)
    assert all(len({one.row for one in batch if one.row < 20}) == 2 == len(set(batch)) - 2 for batch in batches)
    counts = Counter(one.row for batch in batches for one in batch if one.row < 20)
    assert counts == pytest.approx(dict.fromkeys([2, 7, 12, 17], 200), abs=30)
    assert len(run.scouted) == 20
    await run.steps(1)
    assert len(run.scouted) == 40
    assert [entry.level.row > 800 and entry.score for entry in run.curriculum.buffer.entries] == [0.25] * 4


@pytest.mark.parametrize(
    ("options", "tasks", "sizes"),
    [({}, 9999, (256, 1024)), ({}, 400, (100, 400)), ({}, 200, (64, 200)), ({"buffer_size": 70}, 9999, (70, 280))],
)
def test_sfl_keeps_a_part_of_what_it_scouts_however_few_the_tasks(options, tasks, sizes):
    sized = CurriculumOptions("sfl", **options).sized(128, tasks)
    assert (sized.buffer_size, sized.scout_size) == sizes


async def test_plr_fills_first_then_replays_whole_batches_at_its_rate():
    run, seen, replays = Run(name="plr", buffer_size=16, minimum_fill_ratio=0.75, replay_prob=0.8), set(), []
    for batch in await run.steps(400):
        (replay,) = {one in seen for one in batch}
        replays.append(replay)
        seen.update(batch)
    assert replays[:3] == [False] * 3
    assert np.mean(replays) == pytest.approx(0.8, abs=0.05)
    assert not run.scouted
    assert min(entry.score for entry in run.curriculum.buffer.entries) > 0


async def test_robust_plr_trains_only_on_what_it_has_scored():
    run = Run(name="robust_plr", buffer_size=16, train_on_new=False)
    assert {one for batch in await run.steps(200) for one in batch} <= set(run.scouted)
    assert len(run.scouted) / 4 == pytest.approx(200, rel=0.25)


async def test_in_accel_the_mutants_of_a_replayed_batch_come_next():
    _, replayed, children = await Run(name="accel", buffer_size=4, replay_prob=1).steps(3)
    assert {one.row for one in replayed} == {0, 1, 2, 3}
    # Task 0 has no neighbour, so a fresh task takes its child's place.
    assert sorted((one.row, one.key.count("+")) for one in children) == [(1, 2), (2, 2), (3, 2), (4, 0)]


@pytest.mark.parametrize("name", ["sfl", "plr", "robust_plr", "accel"])
async def test_a_saved_teacher_goes_on_as_it_would_have_and_failures_enter_no_buffer(name):
    options = {"name": name, "buffer_size": 8, "scout_size": 12, "refresh_interval": 3}
    options["train_on_new"] = name != "robust_plr"
    for stop in range(1, 8):
        whole, resumed = Run(**options), Run(**options)
        await whole.steps(stop)
        resumed.curriculum.restore(json.loads(json.dumps(whole.curriculum.state())))
        assert await resumed.steps(6) == await whole.steps(6)
    broken = Run(failing=True, **options)
    assert [len(batch) for batch in await broken.steps(2)] == [4, 4]
    assert not broken.curriculum.buffer.entries
