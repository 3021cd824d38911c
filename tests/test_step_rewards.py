"""What each turn is trained on, when an environment rewards both the turns and the episode."""

from types import SimpleNamespace

import pytest

from skyrl_verifiers.algorithms.advantages import token_rewards
from skyrl_verifiers.config.methods import AdvantageOptions
from skyrl_verifiers.rollout.episodes import join
from skyrl_verifiers.rollout.history import AnsweredCall
from skyrl_verifiers.rollout.output import generator_output
from skyrl_verifiers.types import Episode, Task, Turn
from skyrl_verifiers.worker.wire import AgentOutcome, Outcome


def trained(*played, classic=True, by_turn=True, replies=([1], [1], [1]), **options):
    """The token rewards of one group, given each episode's step rewards and its own."""
    turns = [Turn.of([1] * (number + 1), ids, [0.0] * len(ids), "stop") for number, ids in enumerate(replies)]
    calls = {
        number: AnsweredCall(number, "", None, [], {}, None, "stop", len(turn.token_ids), turn)
        for number, turn in enumerate(turns)
    }
    session = SimpleNamespace(calls=calls, classic=classic, failure=None, cutoffs={})
    agents = [AgentOutcome("agent", reward, list(calls), turn_rewards=steps) for steps, reward in played]
    episodes = [
        Episode(Task("game", "{}", "a", "{}"), "game", "a", sample, join(session, Outcome([agent])), None, 0.0)
        for sample, agent in enumerate(agents)
    ]
    output = generator_output(episodes, 0, step_wise=False, mask_truncated=False)
    assert output["rewards"] == [reward for _, reward in played]
    return token_rewards(output, output["rewards"], {"a": "game"}, AdvantageOptions(**options), by_turn)


def test_each_step_keeps_its_reward_and_the_last_gets_the_rubrics_too():
    assert trained(([1, 1, 1], 0.5), ([], 2)) == [[1, 1, 1.5], [0, 0, 2]]


def test_a_rubric_that_adds_up_the_steps_counts_once():
    assert trained(([0.1, 0.2, 0.3], 0.6), ([1, 1, 1], 3)) == [pytest.approx([0.1, 0.2, 0.3]), [1, 1, 1]]


def test_a_reward_that_meets_the_steps_sum_by_chance_still_counts():
    assert trained(([1, 0, 0], 1), ([0.5, 0, 0], 1)) == [[1, 0, 1], [0.5, 0, 1]]


def test_an_empty_last_reply_passes_its_reward_back():
    assert trained(([1, 1, 1], 3), replies=([1], [1], [])) == [[1, 2]]


def test_normalisation_shifts_the_whole_of_what_is_trained():
    assert trained(([1, 1, 1], 1), ([1, 0, 0], 1), normalization="mean") == [[1, 1, -1], [1, 0, -2]]


def test_a_group_estimator_gets_only_the_episodes_reward():
    assert trained(([1, 1, 1], 0.5), by_turn=False) == [[0, 0, 0.5]]


def test_the_turn_rewards_of_v1_are_shares_of_its_reward():
    assert trained(([1, 1, 1], 0.5), classic=False) == [[1, 1, -1.5]]
