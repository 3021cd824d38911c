from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from skyrl_verifiers.rollout.rows import turns_to_rows
from skyrl_verifiers.types import Row, Turn

# Few distinct tokens, so that histories often agree by accident.
tokens = st.lists(st.integers(0, 2), max_size=4)


@st.composite
def episodes(draw, forks):
    turns = []
    for number in range(draw(st.integers(1, 8))):
        history, parent = [9], None
        if turns:
            parent = draw(st.sampled_from(turns)) if forks else turns[-1]
            history = parent.prompt_ids + parent.token_ids
            history = history[: draw(st.integers(1, len(history)))] if forks and draw(st.booleans()) else history
        sampled = draw(tokens)
        logprobs = [-(number + 1 + index / 8) for index in range(len(sampled))]
        prompt = history + draw(tokens)
        turns.append(Turn.of(prompt, sampled, logprobs, "stop", after=parent))
        assert turns[-1].prompt_ids == prompt
    return turns


@given(episodes(forks=True))
def test_each_sampled_token_is_trained_once_in_its_own_context(turns):
    sampled = Counter(
        (tuple(turn.prompt_ids + turn.token_ids[:index]), token, turn.logprobs[index])
        for turn in turns
        for index, token in enumerate(turn.token_ids)
    )
    trained = Counter(
        (tuple(row.prompt_ids + row.response_ids[:index]), token, row.logprobs[index])
        for row in turns_to_rows(turns)
        for index, token in enumerate(row.response_ids)
        if row.loss_mask[index]
    )
    assert trained == sampled


@given(episodes(forks=True))
def test_a_row_starts_and_ends_with_a_sampled_token(turns):
    for row in turns_to_rows(turns):
        assert len(row.response_ids) == len(row.loss_mask) == len(row.logprobs)
        assert row.loss_mask[0] == row.loss_mask[-1] == 1
        assert all(logprob == 0 for logprob, trained in zip(row.logprobs, row.loss_mask, strict=True) if not trained)


@given(episodes(forks=False))
def test_a_history_that_only_grows_is_one_row(turns):
    assert len(turns_to_rows(turns)) == any(turn.token_ids for turn in turns)


def test_a_fork_starts_a_row():
    turns = [
        Turn.of([1, 2], [3], [-1.0], "stop"),
        Turn.of([1, 2, 3, 4], [5], [-2.0], "stop"),
        Turn.of([1, 2, 7], [6], [-3.0], "stop"),
    ]
    assert turns_to_rows(turns) == [
        Row([1, 2], [3, 4, 5], [1, 0, 1], [-1.0, 0.0, -2.0]),
        Row([1, 2, 7], [6], [1], [-3.0]),
    ]


def test_a_turn_needs_a_logprob_for_each_token():
    with pytest.raises(ValueError, match="2 sampled tokens came with 1 logprobs"):
        Turn.of([1], [2, 3], [-1.0], "stop")
