"""The advantages that credit each turn, on cases worked by hand."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from skyrl.backends.skyrl_train.training_batch import TrainingInputBatch
from support.reports import played

from skyrl_verifiers.algorithms.advantages import over_sampled_tokens
from skyrl_verifiers.algorithms.turns import bilevel_gae, gigpo, observations, turn_grpo
from skyrl_verifiers.config.resolve import resolve
from skyrl_verifiers.config.settings import compose_settings
from skyrl_verifiers.rollout.episodes import zero_truncated
from skyrl_verifiers.rollout.output import generator_output
from skyrl_verifiers.trainer.batch import build_batch
from skyrl_verifiers.trainer.updates import add_token_advantages
from skyrl_verifiers.types import Row, TurnReward

# Three episodes of one task, with 3, 2 and 1 turns, and one of another task. Rows are padded on the left.
MASK = torch.tensor([[1.0, 1, 0, 1, 0, 1], [0, 0, 1, 0, 1, 1], [0, 0, 0, 0, 1, 1], [0, 0, 0, 1, 0, 1]])
REWARDS = torch.tensor([[0.0, 1, 0, 0, 0, 8], [0, 0, 0, 0, 0, 2], [0, 0, 0, 0, 0, -1], [0, 0, 0, 5, 0, 7]])
GROUPS = ["a", "a", "a", "b"]
# At a discount of a half, the turns' returns are 3, 4, 8; then 1, 2; then -1; then 8.5, 7.


def close(rows):
    return [pytest.approx(row, abs=1e-5) for row in rows]


def test_a_turn_is_compared_with_the_same_turn_of_its_group():
    # The first turns' mean is 1 and the second turns' is 3. The third turn has no peer, and neither has task b.
    expected = [[2, 2, 0, 1, 0, 0], [0, 0, 0, 0, -1, -1], [0, 0, 0, 0, -2, -2], [0] * 6]
    assert turn_grpo(REWARDS, MASK, GROUPS, 0.5, by_std=False).tolist() == expected
    half = 0.5**0.5  # The deviations are 2 and the root of 2.
    expected = [[1, 1, 0, half, 0, 0], [0, 0, 0, 0, -half, -half], [0, 0, 0, 0, -1, -1], [0] * 6]
    assert turn_grpo(REWARDS, MASK, GROUPS, 0.5, by_std=True).tolist() == close(expected)


def test_returns_that_differ_only_by_rounding_are_equal():
    rewards = torch.tensor([[1000.1, 0, 0.2], [0.3, 0, 1000.0]])
    assert rewards.double().sum(-1).diff().abs() > 1e-5
    mask = torch.tensor([[1.0, 0, 1]] * 2)
    assert turn_grpo(rewards, mask, ["a", "a"], 1.0, by_std=True)[:, 0].tolist() == [0, 0]


def test_gigpo_adds_a_comparison_among_equal_states_to_the_episodes():
    # The first episode comes back to the start, and its third turn meets the second episode's second.
    states = [["example", "start", "start", "hall"], ["start", "hall"], ["start"], ["start", "hall"]]
    episodes = [9 - 10 / 3, 2 - 10 / 3, -1 - 10 / 3, 0]
    # At the start the returns are 3, 4, 1 and -1, whose mean is 1.75. In the hall they are 8 and 2.
    turns = [[1.25, 1.25, 0, 2.25, 0, 3], [0, 0, -0.75, 0, -3, -3], [0, 0, 0, 0, -2.75, -2.75], [0] * 6]
    expected = (torch.tensor(episodes)[:, None] * MASK + 2 * torch.tensor(turns)).tolist()
    assert gigpo(REWARDS, MASK, GROUPS, states, 0.5, weight=2, by_std=False).tolist() == close(expected)


def test_gigpo_numbers_the_turns_of_a_reply_that_was_continued():
    mask, rewards = torch.tensor([[1.0, 0, 1]] * 2), torch.tensor([[2.0, 0, 0], [0, 0, 2]])
    assert gigpo(rewards, mask, ["a", "a"], [["start"]] * 2, 0.5, 1, False).tolist() == [[0.5, 0, -1], [-0.5, 0, 1]]


def test_bilevel_gae_discounts_between_turns_and_then_within_each():
    rewards, mask = torch.tensor([[0.0, 0, 0, 0, 4]]), torch.tensor([[1.0, 1, 0, 1, 1]])
    advantages, returns = bilevel_gae(rewards, torch.tensor([[1.0, 2, 99, 3, 1]]), mask, 0.5, gamma=0.8, lambd=0.5)
    # The turns' errors are 0 + 0.5 x 1 - 2 and 4 - 1, and the first adds a quarter of the second. It is a turn
    # although it earned nothing. The tokens before have errors of 0.8 x 2 - 1 and 0.8 x 1 - 3, and add 0.4 of the next.
    assert advantages.tolist() == close([[0.3, -0.75, 0, -1, 3]])
    assert returns.tolist() == close([[1.3, 1.25, 0, 2, 4]])


@given(st.lists(st.tuples(st.integers(-3, 3), st.integers(-3, 3), st.booleans()), min_size=2, max_size=12))
def test_without_discounts_bilevel_gae_is_skyrls_gae_even_with_a_reward_on_every_token(tokens):
    rewards, values, mask = torch.tensor([tokens], dtype=torch.float64).unbind(-1)
    plain = SimpleNamespace(advantage_estimator="gae", gamma=1.0, lambd=1.0)
    theirs = over_sampled_tokens(rewards * mask, values, mask, plain, whiten=False)
    for ours, expected in zip(bilevel_gae(rewards * mask, values, mask, 1, 1, 1), theirs, strict=True):
        assert ours.tolist() == close(expected.tolist())


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def test_a_state_is_what_was_said_since_the_last_reply():
    def picture(url):
        return said("user", [{"type": "image_url", "image_url": {"url": url}}])

    news = [picture("a"), picture("b"), picture("a"), *(said("tool", "ok", tool_call_id=name) for name in "xy")]
    seen = observations([one for number, item in enumerate(news) for one in (item, said("assistant", str(number)))])
    assert [seen.index(state) for state in seen] == [0, 1, 0, 3, 3]


def config(*overrides):
    return resolve(compose_settings("any", None, None, [], list(overrides)))


def test_each_row_that_is_trained_on_has_its_own_agents_states():
    def episode(sample, reward):
        one = played(0, reward, sample=sample)
        parts = [
            replace(part, agent=agent, messages=[said("user", f"{agent}{sample}"), said("assistant", "")])
            for part in one.trajectories
            for agent in "xy"
        ]
        return replace(one, trajectories=parts)

    episodes = [episode(0, 1.0), episode(1, "broke"), episode(2, 0.0)]
    output = generator_output(episodes, 0, step_wise=True, mask_truncated=False)
    uids = [name.instance_id for name in output["trajectory_ids"]]
    batch = build_batch(episodes, output, uids, config("algo=gigpo"))
    assert batch.states == [
        observations([said("user", text), said("assistant", "")]) for text in ("x0", "y0", "x2", "y2")
    ]


@pytest.mark.parametrize(
    ("overrides", "whitened"),
    [
        ("algo=turn_grpo", False),
        ("algo=gigpo", False),
        ("algo=gigpo advantage.whiten=true", True),
        ("algo=bilevel_gae", True),
        ("algo=bilevel_gae advantage.whiten=false", False),
    ],
)
def test_rows_that_pad_a_batch_for_the_gpus_change_nothing(overrides, whitened):
    def advantages(padding):
        rows = [0, 1, 2, 3] + [0] * padding
        mask = torch.cat([MASK, torch.zeros(padding, 6)])
        data = TrainingInputBatch({"rewards": REWARDS[rows], "loss_mask": mask, "values": MASK[rows]})
        data.metadata = {"uids": GROUPS + [f"pad{row}" for row in range(padding)], "pad_size": padding}
        add_token_advantages(data, config(*overrides.split()), [list("sss"), list("ss"), ["s"], list("ss")])
        return data["advantages"]

    alone = advantages(0)
    assert advantages(2).tolist() == close([*alone.tolist(), [0] * 6, [0] * 6])
    assert (abs(alone[MASK > 0].std() - 1) < 1e-4) == whitened


@pytest.mark.parametrize("choice", ["algo=turn_grpo", "algo=gigpo", "trainer.algorithm.advantage_estimator=gae"])
def test_an_episode_that_is_zeroed_for_its_length_earns_nothing_on_any_turn(choice):
    def episode(sample, first, second, stop_reason):
        one, turns = played(0, first + second, sample=sample), [TurnReward(0, 0, first), TurnReward(0, 2, second)]
        rows = [Row([0], [1, 9, 2], [1, 0, 1], [0.0] * 3)]
        own = replace(one.trajectories[0], rows=rows, turn_rewards=turns, stop_reason=stop_reason)
        return zero_truncated(replace(one, trajectories=[own]))

    episodes = [episode(0, 3.0, 10.0, "length"), episode(1, 0.5, 1.0, "stop")]
    output = generator_output(episodes, 0, step_wise=True, mask_truncated=False)
    batch = build_batch(episodes, output, [one.group for one in episodes], config(choice))
    assert batch.token_rewards == [[0, 0, 0], [0.5, 0, 1]]
