"""The six losses against ROLL's own numbers, in the plain form and as SkyRL's trainer and workers compute them."""

import json
from collections import defaultdict
from pathlib import Path

import cloudpickle
import pytest
import torch
from skyrl.backends.skyrl_train.training_batch import TrainingInputBatch
from skyrl.backends.skyrl_train.workers.worker_utils import get_microbatch_iterator, reduce_metrics

from skyrl_verifiers.algorithms.losses import policy_loss
from skyrl_verifiers.algorithms.worker_loss import PREFIX, finished_metrics
from skyrl_verifiers.config.resolve import resolve
from skyrl_verifiers.config.settings import compose_settings
from skyrl_verifiers.trainer.trainer import VerifiersTrainer
from skyrl_verifiers.trainer.updates import EPISODE_SCORES, configured_loss

VECTORS = json.loads((Path(__file__).parent / "data" / "policy_loss_vectors.json").read_text())
RESULTS = [
    pytest.param(case, reduction, id=f"{case['name']}-{reduction}")
    for case in VECTORS["cases"]
    for reduction in case["results"]
]


def inputs(dtype=torch.float64):
    tensors = {name: torch.tensor(value, dtype=dtype) for name, value in VECTORS["inputs"].items()}
    del tensors["ref_log_probs"]
    tensors["log_probs"].requires_grad_()
    return tensors


def assert_matches(case, reduction, loss, gradient, metrics, tolerance):
    expected = case["results"][reduction]
    assert float(loss) == pytest.approx(expected["loss"], abs=tolerance)
    torch.testing.assert_close(gradient, torch.tensor(expected["grad_log_probs"]).to(gradient), atol=tolerance, rtol=0)
    assert {name: metrics[name] for name in case["metrics"]} == pytest.approx(case["metrics"], abs=tolerance)


@pytest.mark.parametrize(("case", "reduction"), RESULTS)
def test_the_plain_form_is_rolls(case, reduction):
    assert len(RESULTS) == 26
    given = inputs()
    loss, metrics = policy_loss(case["variant"], **given, reduction=reduction, **case["params"])
    loss.backward()
    assert_matches(case, reduction, loss.detach(), given["log_probs"].grad, metrics, 1e-6)


def as_the_workers_get_it(cfg, given):
    # The first token of each sequence is its row's number, since packing by tokens reorders the rows.
    sequences = torch.arange(4)[:, None].expand(4, 8).clone()
    batch = TrainingInputBatch(
        {
            "sequences": sequences,
            "attention_mask": torch.ones_like(sequences),
            "response_mask": torch.ones(4, 6),
            "action_log_probs": given["old_log_probs"],
            "advantages": given["advantages"],
            "loss_mask": given["loss_mask"],
        }
    )
    batch.metadata = {"response_length": 6, EPISODE_SCORES: given["episode_scores"].tolist()}
    trainer = VerifiersTrainer.__new__(VerifiersTrainer)
    trainer.cfg = cfg
    return trainer._normalize_advantages(batch, [(0, 4)], [(0, 2), (2, 4)])


def config(*overrides):
    return resolve(compose_settings("any", None, None, [], list(overrides)))


@pytest.mark.parametrize(("case", "reduction"), RESULTS)
def test_skyrls_scaling_and_micro_batches_give_the_same(case, reduction):
    cfg = config(
        f"pg_variant={case['variant']}",
        f"trainer.algorithm.loss_reduction={reduction}",
        *(f"{name}={value}" for name, value in case["params"].items()),
    )
    function = cloudpickle.loads(cloudpickle.dumps(configured_loss(cfg)))
    for rows, tokens in ((1, -1), (3, -1), (4, -1), (1, 16)):
        given, total, logged = inputs(torch.float32), 0, defaultdict(list)
        for part in get_microbatch_iterator(as_the_workers_get_it(cfg, given), rows, tokens):
            loss, status = function(
                given["log_probs"][part["sequences"][:, 0]],
                part["action_log_probs"],
                part["advantages"],
                config=cfg.trainer.algorithm,
                loss_mask=part["loss_mask"],
            )
            total = total + loss
            for name, value in status.items():
                logged[PREFIX + name].append(value)
        total.backward()
        metrics = finished_metrics(reduce_metrics(logged, sum_loss_metrics=True), mini_batches=1)
        named = {name.removeprefix(PREFIX): value for name, value in metrics.items()}
        assert_matches(case, reduction, total.detach(), given["log_probs"].grad, named, 1e-5)


def test_skyrls_filler_batch_adds_nothing_and_has_the_same_metrics():
    cfg, given = config("algo=kimi15"), inputs(torch.float32)
    function, real = configured_loss(cfg), as_the_workers_get_it(cfg, given)
    common = {"log_probs": given["log_probs"], "old_log_probs": given["old_log_probs"], "config": cfg.trainer.algorithm}
    loss, metrics = function(**common, advantages=given["advantages"], loss_mask=torch.zeros(4, 6, dtype=int))
    loss.backward()
    assert not given["log_probs"].grad.any()
    assert metrics == dict.fromkeys(
        function(**common, advantages=real["advantages"], loss_mask=real["loss_mask"])[1], 0
    )
    with pytest.raises(ValueError, match="own trainer"):
        function(**common, advantages=given["advantages"], loss_mask=given["loss_mask"])


@pytest.mark.parametrize("variant", ["vanilla", "ppo", "tis", "topr", "cispo", "kimi15"])
def test_on_policy_all_have_one_gradient_whatever_lies_under_the_mask(variant):
    mask = torch.tensor([[1, 1, 0], [0, 0, 0]])
    log_probs = torch.tensor([[-1.0, -2.0, -torch.inf], [torch.nan] * 3], requires_grad=True)
    advantages = torch.tensor([[2.0, -4.0, torch.nan], [1.0] * 3])
    loss, _ = policy_loss(variant, log_probs, log_probs, advantages, mask, torch.zeros(2), "sequence_mean")
    loss.backward()
    assert log_probs.grad.tolist() == [[-1, 2, 0], [0, 0, 0]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"variant": "trpo"}, "Choose from: vanilla"),
        ({"reduction": "sum"}, "token_mean or sequence_mean"),
        ({"topr_weight": 2}, "topr_positive_weight"),
        ({"episode_scores": None}, "each row"),
        ({"advantages": torch.zeros(4)}, "one shape"),
    ],
)
def test_a_wrong_argument_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        policy_loss(**{"variant": "topr", **inputs(), **change})
