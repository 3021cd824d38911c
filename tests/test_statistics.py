"""Intervals cover the truth as often as they say, although a task's episodes are alike."""

import itertools
from statistics import fmean

import numpy as np
import pytest
from scipy import special, stats

from skyrl_verifiers.estimates import mean_of, paired_gain, pass_at_k, share_of

TASKS, TRIALS = 100, 1500


def solved(rng, shape, samples):
    """Tasks differ widely in how hard they are: their chances follow a beta distribution."""
    return rng.random((TASKS, samples)) < rng.beta(*shape, (TASKS, 1))


def chance_within(k, a, b):
    return 1 - special.beta(a, b + k) / special.beta(a, b)


def normal_rewards(rng):
    return mean_of((rng.normal(3, 2, (TASKS, 1)) + rng.normal(0, 1, (TASKS, 4))).tolist()), 3


def rare_jackpot(rng):
    return mean_of((10 * solved(rng, (0.2, 1.8), 4) - rng.random((TASKS, 4))).tolist()), 0.5


def even_success(rng):
    return share_of(solved(rng, (0.5, 0.5), 8).tolist()), 0.5


def rare_success(rng):
    return share_of(solved(rng, (0.2, 2.3), 4).tolist()), 0.08


def greedy_success(rng):
    return share_of(solved(rng, (3, 7), 1).tolist()), 0.3


def best_of_four(rng):
    return pass_at_k(solved(rng, (0.5, 2), 8).tolist(), 4), chance_within(4, 0.5, 2)


def gain(rng):
    chances = rng.uniform(0, 0.9, (TASKS, 1))
    before, after = (dict(enumerate((rng.random((TASKS, 2)) < chances + lift).tolist())) for lift in (0, 0.1))
    return paired_gain(before, after).change, 0.1


@pytest.mark.parametrize(
    "trial", [normal_rewards, rare_jackpot, even_success, rare_success, greedy_success, best_of_four, gain]
)
def test_an_interval_covers_the_truth_95_times_in_100(trial):
    rng = np.random.default_rng(0)
    results = (trial(rng) for _ in range(TRIALS))
    assert 0.93 <= fmean(estimate.low <= truth <= estimate.high for estimate, truth in results) <= 0.97


def test_pass_at_k_is_the_mean_over_every_choice_of_k_tries():
    tries = [True, False, False, True, False, False, False]
    for k in range(1, 8):
        assert pass_at_k([tries], k).mean == pytest.approx(fmean(map(any, itertools.combinations(tries, k))))
    assert pass_at_k([tries], 8) is None


def test_no_success_still_leaves_room_for_some():
    estimate = share_of([[0, 0]] * 20)
    assert (estimate.low, estimate.mean) == (0, 0)
    assert 0.1 < estimate.high < 0.2
    assert mean_of([[0, 0]] * 20) == estimate
    assert mean_of([[2.0, 3.0]]).low is mean_of([[2.0]] * 20).low is None


def test_a_gain_is_taken_over_shared_tasks_and_says_when_it_could_be_noise():
    before, after = [0.1, 0.5, 0.2, 0.9, 0.4, 0.3, 0.6], [0.3, 0.6, 0.5, 1.0, 0.7, 0.4, 0.9]
    found = paired_gain(
        {"lost": [9], **{at: [one] for at, one in enumerate(before)}}, {at: [one] for at, one in enumerate(after)}
    )
    assert (found.change.low, found.change.high) == pytest.approx(stats.ttest_rel(after, before).confidence_interval())
    assert (found.better, found.worse, found.could_be_noise) == (7, 0, False)
    assert paired_gain({at: [0] for at in range(3)}, {at: [1] for at in range(3)}).could_be_noise
    assert paired_gain({1: [0]}, {2: [1]}) is None


@pytest.mark.parametrize("tasks", [*range(2, 12), 100, 1001, 20_000])
def test_the_interval_of_a_gain_is_students(tasks):
    changes = np.random.default_rng(0).normal(size=tasks)
    gain = paired_gain(dict.fromkeys(range(tasks), (0.0,)), dict(enumerate(changes[:, None].tolist())))
    assert (gain.change.low, gain.change.high) == pytest.approx(stats.ttest_1samp(changes, 0).confidence_interval())
