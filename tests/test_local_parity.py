"""The local backend's gradients against those of SkyRL's own workers, on the same batch and weights."""

from types import SimpleNamespace

import pytest
import torch
from skyrl.backends.skyrl_train.training_batch import TrainingInputBatch
from skyrl.backends.skyrl_train.utils.ppo_utils import PolicyLossRegistry, ppo_critic_loss
from skyrl.backends.skyrl_train.workers.worker import CriticWorkerBase, PolicyWorkerBase, RefWorkerBase
from skyrl.train.config import SkyRLTrainConfig
from skyrl.train.dataset.preprocess import convert_prompts_responses_to_batch_tensors
from support.workers import import_wrappers

from skyrl_verifiers.backends.local.dispatch import LocalDispatch
from skyrl_verifiers.backends.local.engine import EngineSettings, LocalEngine
from skyrl_verifiers.backends.local.learner import PROPORTIONAL_LOSSES
from skyrl_verifiers.backends.local.network import Compute, load_language_model
from skyrl_verifiers.backends.micro_batches import MicroBatches
from skyrl_verifiers.backends.ray.fsdp_workers import score_at

pytestmark = pytest.mark.filterwarnings("ignore:.*CUDA is not available")


@pytest.fixture
def wrappers(monkeypatch):
    return import_wrappers(monkeypatch)


def skyrl_worker(kind, cfg, model):
    """A worker without its process group."""
    worker = kind.__new__(kind)
    worker.cfg, worker.model, worker.optimizer = cfg, model, None
    worker.scheduler = SimpleNamespace(get_last_lr=lambda: [0.0])
    worker.mesh_rank, worker.device_mesh = SimpleNamespace(dp_size=1), SimpleNamespace(get_group=lambda name: None)
    worker.strategy = SimpleNamespace(
        backward=lambda loss, *_: loss.backward(),
        all_reduce=lambda values, **_: dict(values),
        optimizer_step=lambda *_, **__: None,
    )
    worker.policy_loss_fn, worker.critic_loss_fn = (
        PolicyLossRegistry.get(cfg.algorithm.policy_loss_type),
        ppo_critic_loss,
    )
    worker._micro_batches_accumulated = 0
    return worker


def setup(tiny_model, tokenizer, overrides, pack_tokens=1024):
    defaults = {
        "trainer.policy.model.path": tiny_model,
        "trainer.critic.model.path": tiny_model,
        "trainer.algorithm.use_entropy_loss": True,
        "trainer.algorithm.kl_loss_coef": 0.3,
        "trainer.micro_train_batch_size_per_gpu": 2,
        "generator.sampling_params.temperature": 0.8,
    }
    cfg = SkyRLTrainConfig.from_cli_overrides(defaults | overrides).trainer
    policy = load_language_model(cfg.policy, Compute(torch.device("cpu"), False, pack_tokens))
    engine = LocalEngine(policy, tokenizer, EngineSettings("tiny", 64, 8, 512, False, 0))
    return cfg, LocalDispatch(cfg, policy, engine, total_steps=1)


def batch():
    """Two groups of multi-turn rows with shared prompts, a repeated reply, and a row that is all masked."""
    prompts = [[1, 5, 6, 7, 8, 9]] * 4 + [[1, 5, 6, 30]] * 4
    responses = [[40, 41, 42, 43, 44], [40, 41, 50], [40, 41, 50], [60], [70, 71, 72, 73], [70, 2], [80, 81, 82], [90]]
    masks = [[1, 1, 0, 0, 1], [1, 1, 1], [1, 1, 1], [1], [1, 0, 0, 1], [1, 1], [0, 0, 0], [1]]
    zeros = [[0.0] * len(response) for response in responses]
    sequences, attention, response_mask, _, loss_mask, *_ = convert_prompts_responses_to_batch_tensors(
        0, prompts, responses, zeros, masks
    )
    generator = torch.Generator().manual_seed(0)

    def noise(mean, spread):
        return mean + spread * torch.randn(loss_mask.shape, generator=generator)

    data = TrainingInputBatch(
        {"sequences": sequences, "attention_mask": attention, "response_mask": response_mask, "loss_mask": loss_mask}
        | {name: noise(-11.5, 1) for name in ("action_log_probs", "base_action_log_probs", "rollout_logprobs")}
        | {name: noise(0, 0.3) for name in ("advantages", "values", "returns")}
    )
    data.metadata = {"response_length": loss_mask.shape[1]}
    return data


def trainable(model):
    return [weight for weight in model.parameters() if weight.requires_grad]


def copy_weights(source, target):
    """Also moves them off their start, where half of an adapter has no gradient."""
    torch.manual_seed(1)
    with torch.no_grad():
        for ours, theirs in zip(trainable(source), trainable(target), strict=True):
            theirs.copy_(ours.add_(0.02 * torch.randn_like(ours)))


def assert_same_gradients(ours, theirs):
    mine, oracle = (torch.cat([weight.grad.flatten() for weight in trainable(model)]) for model in (ours, theirs))
    assert oracle.norm() > 1e-3
    assert (mine - oracle).norm() / oracle.norm() < 1e-5


@pytest.mark.parametrize(
    ("overrides", "pack_tokens"),
    [
        ({}, 1024),
        ({}, 4),  # Many passes, with gradient checkpointing.
        ({"trainer.algorithm.policy_loss_type": "rollout_is", "trainer.algorithm.use_entropy_loss": False}, 1024),
        ({"trainer.algorithm.policy_loss_type": "gspo", "trainer.micro_train_batch_size_per_gpu": 8}, 4),
        ({"trainer.max_tokens_per_microbatch": 24}, 1024),
        ({"trainer.policy.model.lora.rank": 4}, 1024),
        ({"trainer.policy.model.lora.rank": 4}, 4),
    ],
)
def test_policy_gradients_and_metrics(wrappers, monkeypatch, tiny_model, tokenizer, overrides, pack_tokens):
    if "trainer.max_tokens_per_microbatch" in overrides:  # As in our workers.
        monkeypatch.setattr("skyrl.backends.skyrl_train.workers.worker.get_microbatch_iterator", MicroBatches)
    cfg, dispatch = setup(tiny_model, tokenizer, overrides, pack_tokens)
    model = wrappers.HFModelWrapper(
        tiny_model, bf16=False, lora_rank=cfg.policy.model.lora.rank, target_modules="all-linear"
    )
    copy_weights(dispatch.networks["policy"], model)
    expected = skyrl_worker(PolicyWorkerBase, cfg, model).forward_backward(batch()).metrics
    metrics = dispatch.forward_backward_from_staged("policy", batch()).metrics
    assert_same_gradients(dispatch.networks["policy"], model)
    for name in metrics.keys() - {"policy_lr"}:
        assert metrics[name] == pytest.approx(expected[name], rel=1e-4, abs=1e-6), name


@pytest.mark.parametrize("loss", [*PROPORTIONAL_LOSSES, "kl_cov"])
def test_rows_with_no_advantage_change_nothing_by_skipping_the_backward_pass(wrappers, tiny_model, tokenizer, loss):
    algorithm = {"policy_loss_type": loss, "use_entropy_loss": False, "use_kl_loss": False}
    cfg, dispatch = setup(tiny_model, tokenizer, {f"trainer.algorithm.{key}": x for key, x in algorithm.items()})
    model, data = wrappers.HFModelWrapper(tiny_model, bf16=False), batch()
    copy_weights(dispatch.networks["policy"], model)
    data["advantages"][[0, 2, 5]] = 0
    with_gradient = []
    embeddings = dispatch.networks["policy"].model.get_input_embeddings()
    embeddings.register_forward_hook(lambda *_: with_gradient.append(torch.is_grad_enabled()))
    expected = skyrl_worker(PolicyWorkerBase, cfg, model).forward_backward(data).metrics
    metrics = dispatch.forward_backward_from_staged("policy", data).metrics
    assert all(with_gradient) == (loss == "kl_cov")
    assert_same_gradients(dispatch.networks["policy"], model)
    assert metrics["policy_entropy"] == pytest.approx(expected["policy_entropy"], rel=1e-4)

    dispatch.optim_step("policy")
    data["advantages"][:] = 0
    dispatch.forward_backward_from_staged("policy", data)
    assert all(weight.grad is not None for weight in trainable(dispatch.networks["policy"]))


def test_critic_gradients(wrappers, tiny_model, tokenizer):
    cfg, dispatch = setup(tiny_model, tokenizer, {})
    model = wrappers.get_llm_for_sequence_regression(tiny_model, "critic", bf16=False, init_value_head=True)
    copy_weights(dispatch.networks["critic"], model)
    worker = skyrl_worker(CriticWorkerBase, cfg, model)
    expected = worker.forward_backward(batch()).metrics
    worker.optim_step()  # This is where it averages over micro-batches.
    metrics = dispatch.forward_backward_from_staged("critic", batch()).metrics
    assert_same_gradients(dispatch.networks["critic"], model)
    assert metrics["critic_loss"] == pytest.approx(expected["critic_loss"], rel=1e-4)


@pytest.mark.parametrize(("role", "kind"), [("policy", PolicyWorkerBase), ("ref", RefWorkerBase)])
def test_forward_logprobs(wrappers, tiny_model, tokenizer, role, kind):
    cfg, dispatch = setup(tiny_model, tokenizer, {})
    data = batch()
    inputs = data.select(["sequences", "attention_mask"], ["response_length"])
    worker = skyrl_worker(kind, cfg, wrappers.HFModelWrapper(tiny_model, bf16=False))
    if role == "ref":
        score_at(worker.model, cfg.algorithm.temperature)
    ours, theirs = (
        torch.tensor([row["logprobs"] for row in output.loss_fn_outputs])[data["response_mask"].bool()]
        for output in (dispatch.forward(role, inputs), worker.forward(inputs))
    )
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


def test_an_untrained_policy_has_no_kl_from_its_reference_at_any_temperature(tiny_model, tokenizer):
    cfg, dispatch = setup(tiny_model, tokenizer, {})
    data = batch()
    data["base_action_log_probs"] = torch.tensor(
        [row["logprobs"] for row in dispatch.forward("ref", data).loss_fn_outputs]
    )
    assert cfg.algorithm.temperature != 1
    assert dispatch.forward_backward_from_staged("policy", data).metrics["policy_kl"] == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("model", ["policy", "critic"])
def test_the_gradient_does_not_depend_on_how_micro_batches_are_cut(tiny_model, tokenizer, model):
    networks = []
    for tokens in (-1, 25):
        overrides = {"trainer.max_tokens_per_microbatch": tokens, "trainer.algorithm.use_entropy_loss": False}
        torch.manual_seed(0)
        _, dispatch = setup(tiny_model, tokenizer, overrides)
        dispatch.forward_backward_from_staged(model, batch())
        networks.append(dispatch.networks[model])
    assert [len(part) for part in MicroBatches(batch(), 2, 25)] == [2, 3, 3]
    assert_same_gradients(*networks)


def test_training_computes_each_distinct_prefix_once(tiny_model, tokenizer):
    _, dispatch = setup(tiny_model, tokenizer, {"trainer.micro_train_batch_size_per_gpu": 1})
    computed = []
    embeddings = dispatch.networks["policy"].model.get_input_embeddings()
    embeddings.register_forward_hook(lambda _, inputs, __: computed.append(inputs[0].numel()))
    data = batch()
    dispatch.forward_backward_from_staged("policy", data)
    rows = [row[mask.bool()].tolist() for row, mask in zip(data["sequences"], data["attention_mask"], strict=True)]
    assert computed == [len({tuple(row[:end]) for row in rows for end in range(1, len(row))})]


def test_a_gradient_that_is_not_finite_changes_nothing(tiny_model, tokenizer):
    _, dispatch = setup(tiny_model, tokenizer, {})
    before = [weight.clone() for weight in trainable(dispatch.networks["policy"])]
    data = batch()
    data["advantages"][0, -1] = torch.nan
    dispatch.forward_backward_from_staged("policy", data)
    dispatch.optim_step("policy")
    assert all(map(torch.equal, before, trainable(dispatch.networks["policy"])))


async def test_an_update_empties_the_cache_that_an_episode_has_kept(tiny_model, tokenizer):
    _, dispatch = setup(tiny_model, tokenizer, {})
    model, computed = dispatch.networks["policy"].model, []

    async def turn(prompt):
        request = {"prompt_token_ids": [prompt], "sampling_params": {"max_tokens": 1}, "session_ids": ["one"]}
        with model.get_input_embeddings().register_forward_hook(lambda _, ids, __: computed.append(ids[0].numel())):
            await dispatch._engine.generate(request)

    await turn([5] * 10)
    await turn([5] * 12)
    dispatch.forward_backward_from_staged("policy", batch())
    dispatch.optim_step("policy")
    await turn([5] * 14)
    assert computed == [10, 2, 14]
