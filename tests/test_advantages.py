"""Estimators, reward normalisation, the filter and the signs of collapse, on cases worked by hand."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from skyrl.train.generators.base import TrajectoryID

from skyrl_verifiers.algorithms.advantages import normalised, over_sampled_tokens, token_rewards
from skyrl_verifiers.algorithms.collapse import DEVIATION, ENTROPY, GAPS, signs
from skyrl_verifiers.algorithms.groups import Spread, kept_groups, spreads
from skyrl_verifiers.config.methods import AdvantageOptions, FilterOptions
from skyrl_verifiers.trainer.batch import spans_of_groups
from skyrl_verifiers.types import Episode, Failure, Trajectory


def estimate(name, rewards, mask, values=None, whiten=False, gamma=1.0, lambd=1.0):
    algorithm = SimpleNamespace(advantage_estimator=name, gamma=gamma, lambd=lambd)
    tensors = (x and torch.tensor(x, dtype=torch.float64) for x in (rewards, values, mask))
    return [result.tolist() for result in over_sampled_tokens(*tensors, algorithm, whiten)]


def test_whitened_reinforce_is_rolls():
    vectors = json.loads((Path(__file__).parent / "data" / "policy_loss_vectors.json").read_text())
    case = vectors["reinforce_whitened"]
    advantages, _ = estimate("reinforce++", case["token_rewards"], vectors["inputs"]["loss_mask"], whiten=True)
    assert advantages == [pytest.approx(row, abs=1e-6) for row in case["advantages"]]


def test_discounting_steps_over_observations():
    rewards, mask = [[0, 1, 0, 0, 0, 4], [0, 0, 0, 0, 0, 2]], [[1, 1, 0, 0, 1, 1], [0, 0, 0, 0, 0, 1]]
    assert estimate("reinforce++", rewards, mask, gamma=0.5)[0] == [[1, 2, 0, 0, 2, 4], [0, 0, 0, 0, 0, 2]]
    # Backwards, the errors are 4 - 2, 1 - 4, 1 + 2 - 2 and 1 - 1. Each advantage adds a quarter of the next.
    values = [[1, 2, 99, 99, 4, 2], [99, 99, 99, 99, 99, 3]]
    advantages, returns = estimate("gae", rewards, mask, values, gamma=0.5, lambd=0.5)
    assert advantages == [[0.09375, 0.375, 0, 0, -2.5, 2], [0, 0, 0, 0, 0, -1]]
    assert returns == [[1.09375, 2.375, 0, 0, 1.5, 4], [0, 0, 0, 0, 0, 2]]


def test_one_token_or_none_has_nothing_to_be_whitened_against():
    assert estimate("gae", [[0, 3]], [[0, 1]], [[1, 1]], whiten=True) == [[[0, 0]], [[0, 3]]]
    assert estimate("reinforce++", [[0, 3]], [[0, 0]], whiten=True) == [[[0, 0]], [[0, 0]]]


@pytest.mark.parametrize(
    ("method", "rewards", "expected"),
    [
        ("identity", [1, 3], [1, 3]),
        ("mean", [1, 3, 8], [-3, -1, 4]),
        ("mean_std", [0, 2, 4], [-1, 0, 1]),
        ("mean_std", [-0.7] * 6, [0] * 6),
        ("asym_clip", [0] * 15 + [16], [-0.25] * 15 + [3]),
        ("asym_clip", [16] * 15 + [0], [0.25] * 15 + [-1]),
    ],
)
def test_normalisation(method, rewards, expected):
    assert normalised(rewards, method)[0] == pytest.approx(expected, abs=1e-5)


def rewards_of(scores, by_turn=False, **options):
    """Three tasks of two samples, of which the last is another environment's. Each first turn earned 1."""
    output = {
        "trajectory_ids": [TrajectoryID(group, sample) for group in "abc" for sample in (0, 1)],
        "agents": ["player"] * 6,
        "response_ids": [[0, 0, 0]] * 6,
        "turn_rewards": [[(0, 1.0), (2, score - 1.0)] for score in scores],
    }
    return token_rewards(output, scores, {"a": "x", "b": "x", "c": "y"}, AdvantageOptions(**options), by_turn)


@pytest.mark.parametrize(
    ("grouping", "expected"),
    [("task", [-1, 1, -1, 1, -4, 4]), ("environment", [-3, -1, 1, 3, -4, 4]), ("batch", [-5, -3, -1, 1, 0, 8])],
)
def test_rewards_are_normalised_within_their_grouping(grouping, expected):
    rows = rewards_of([0, 2, 4, 6, 5, 13], normalization="mean", grouping=grouping)
    assert rows == [[0, 0, reward] for reward in expected]


def test_a_turns_reward_stays_on_its_turn_and_the_total_is_kept():
    assert rewards_of([0, 2, 4, 6, 5, 13], by_turn=True)[:2] == [[1, 0, -1], [1, 0, 1]]
    root = 2**0.5
    scaled = rewards_of([0, 2, 4, 6, 5, 13], by_turn=True, normalization="mean_std")
    assert scaled[0] == pytest.approx([1 / root, 0, -2 / root], abs=1e-5)


DEVIATIONS = dict(zip("abcdefgh", [0.1, 0.0, 0.4, 0.1, 0.3, 0.0, 0.1 + 1e-13, 0.0], strict=True))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"name": "std", "ratio": 0.25}, "ce"),
        ({"name": "std", "ratio": 0.55}, "acde"),
        ({"name": "std", "ratio": 0.75}, "abcdeg"),
        ({"name": "std", "ratio": 0.75, "include_zero": False}, "acdeg"),
        ({"name": "std_rev", "ratio": 0.25}, "bf"),
        ({"name": "std_rev", "ratio": 0.25, "include_zero": False}, "ad"),
        ({"name": "top_p", "top_p": 0.71}, "ce"),  # 0.4 + 0.3 just reaches 0.71 - 0.01.
        ({"name": "top_p", "top_p": 0.72}, "ace"),
        ({"name": "top_p", "top_p": 0.999}, "acdeg"),
        ({"name": "top_p", "top_p": 1}, "abcdefgh"),
        # The softmax, in descending order, adds up to 0.163, 0.310, 0.431, 0.552, 0.672, 0.782, 0.891 and 1.
        ({"name": "top_p", "top_p": 0.3, "mode": "softmax"}, "ce"),
        ({"name": "top_p", "top_p": 0.7, "mode": "softmax"}, "abcdeg"),
    ],
)
def test_the_filter(options, expected):
    assert kept_groups(DEVIATIONS, FilterOptions(**options), 8) == set(expected)


def test_a_batch_of_equal_rewards_leaves_top_p_nothing_and_a_share_is_not_rounded_down_by_mistake():
    assert not kept_groups({"a": 0.0, "b": 0.0}, FilterOptions("top_p"), 2)
    assert not kept_groups({"a": 0.0}, FilterOptions("top_p", mode="softmax", include_zero=False), 1)
    assert FilterOptions("std", 0.29).most_kept(100) == 29
    assert spans_of_groups(list("aabccc"), 2) == [(0, 3), (3, 6)]


def test_a_spread_leaves_out_failures_and_does_not_compare_agents():
    def episode(group, **rewards):
        agents = [Trajectory(agent, reward, [], "stop", 1, 0, {}, []) for agent, reward in rewards.items()]
        return Episode(None, "x", group, 0, agents, None if agents else Failure("broke", None, []), 0)

    episodes = [episode("a", p=0), episode("a", p=2), episode("a", p=4), episode("a"), episode("b", p=1), episode("b")]
    episodes += [episode("c", first=1, second=-1)] * 2
    assert spreads(episodes) == {"a": Spread(2, 4, 2), "c": Spread(0, 0, 0)}


def test_a_sign_of_collapse_must_last():
    def found(key, values):
        return [(sign.steps, sign.no_signal) for sign in signs([{key: value} for value in values], patience=2)]

    assert found(DEVIATION, [1, 3, 0.1]) == found(DEVIATION, [1, 3, 0.1, 0.3, 0.1]) == []
    assert found(DEVIATION, [1, 3, 0.19, 0.1, 0]) == [(3, True)]
    assert found(DEVIATION, [0, 0]) == found("filter/num_kept", [3, 0, 0]) == [(2, True)]
    assert found("rollout/chosen_in_group_std", [0, 0]) == [(2, True)]
    assert found(ENTROPY, [2, 2, 0.1, 0.1]) == found(GAPS[0], [0.02, 0.5, 0.5]) == [(2, False)]
    assert found(GAPS[1], [0.02] * 9) == found(DEVIATION, [None] * 3) == []
