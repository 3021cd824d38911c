"""Micro-batches are sized in tokens, unless the user counts rows."""

from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from skyrl.backends.skyrl_train.training_batch import TrainingInputBatch

from skyrl_verifiers.backends.micro_batches import MicroBatches, cuts
from skyrl_verifiers.config.resolve import as_yaml, resolve
from skyrl_verifiers.config.settings import compose_settings


@given(st.lists(st.integers(1, 20), min_size=1, max_size=12), st.integers(1, 40), st.data())
def test_every_row_is_in_one_micro_batch_and_none_is_empty_or_over_the_budget(costs, budget, data):
    wanted = data.draw(st.integers(1, len(costs)))
    runs = [costs[start:end] for start, end in pairwise(cuts(costs, budget, wanted))]
    assert [cost for run in runs for cost in run] == costs
    assert all(len(run) == 1 or 0 < sum(run) <= budget for run in runs)
    assert len(runs) == max(wanted, len(cuts(costs, budget)) - 1)


@pytest.mark.parametrize(("packed", "rows"), [(True, [9]), (False, [2, 2, 2, 2, 1])])
def test_padding_counts_unless_it_is_removed(packed, rows):
    mask = torch.arange(100) >= torch.tensor([0] + [90] * 8)[:, None]
    data = TrainingInputBatch({"attention_mask": mask})
    assert [len(part) for part in MicroBatches(data, 32, 200, packed)] == rows


def resolved(overrides, file=None):
    return resolve(compose_settings("some-env", None, file, [], ["run_dir=run", *overrides.split()]))


@pytest.mark.usefixtures("home")
@pytest.mark.parametrize(
    ("overrides", "tokens", "rows"),
    [
        ("backend=gpu", 8192, None),
        ("backend=gpu trainer.flash_attn=false", 8192, None),
        ("backend=local recipe=original", 8192, None),
        ("backend=gpu trainer.micro_train_batch_size_per_gpu=2", -1, (2, 2)),
        ("backend=gpu trainer.micro_forward_batch_size_per_gpu=64", -1, (32, 64)),
        ("backend=gpu trainer.micro_train_batch_size_per_gpu=2 trainer.max_tokens_per_microbatch=99", 99, None),
        ("backend=gpu trainer.strategy=megatron trainer.remove_microbatch_padding=false", -1, (4, 4)),
    ],
)
def test_the_default_is_in_tokens_and_gives_way_to_the_users_rows(overrides, tokens, rows):
    trainer = resolved(overrides).trainer
    assert trainer.max_tokens_per_microbatch == tokens
    assert rows in (None, (trainer.micro_train_batch_size_per_gpu, trainer.micro_forward_batch_size_per_gpu))


def test_rows_on_the_command_line_beat_a_saved_configs_tokens(home):
    (home / "saved.yaml").write_text(as_yaml(resolved("backend=gpu")))
    assert resolved("", "saved.yaml").trainer.max_tokens_per_microbatch == 8192
    assert resolved("trainer.micro_train_batch_size_per_gpu=2", "saved.yaml").trainer.max_tokens_per_microbatch == -1
