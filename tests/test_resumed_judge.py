"""A resumed run keeps its judge's model, whose server may move."""

import pytest

from skyrl_verifiers.commands.inputs.resume import _require_same_judge
from skyrl_verifiers.errors import UserError


def judge(model, url):
    return {"judge.model": model, "judge.base_url": url}


@pytest.mark.parametrize(
    ("before", "after"),
    [(("m", "old"), ("m", "new")), ((None, "old"), ("m", "new")), ((None, "old"), (None, "old")), ((None, None),) * 2],
)
def test_a_named_model_may_move(before, after):
    assert _require_same_judge(judge(*before), judge(*after)) is None


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        (("m", "old"), ("n", "old"), "judge.model cannot change"),
        ((None, "old"), (None, "new"), "also give that model's name"),
        ((None, None), (None, "new"), "judge.base_url cannot change"),
        ((None, "old"), (None, None), "judge.base_url cannot change"),
    ],
)
def test_another_judge_is_refused(before, after, message):
    with pytest.raises(UserError, match=message):
        _require_same_judge(judge(*before), judge(*after))
