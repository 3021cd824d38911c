"""Qwen, Llama and Gemma in the hands of both backends: what is packed, what is sampled and what is exported."""

from pathlib import Path

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from skyrl.train.config import ModelConfig, PolicyConfig, SkyRLLoraConfig
from support.families import FAMILIES, family_config, logprobs_of, save_family
from support.workers import import_wrappers

from skyrl_verifiers.backends.local.engine import EngineSettings, LocalEngine
from skyrl_verifiers.backends.local.network import Compute, load_language_model
from skyrl_verifiers.backends.ray.export import MADE_BY, adapter_folder, save_merged
from skyrl_verifiers.config.architecture import PACKING, fitted_to_models, packing_obstacle
from skyrl_verifiers.config.resolve import resolve
from skyrl_verifiers.config.settings import compose_settings
from skyrl_verifiers.errors import RunError, UserError

CPU = Compute(torch.device("cpu"), bf16=False, pack_tokens=64)
IDS = list(range(5, 25))
TEXT_ONLY = " ".join(
    f"{section}.language_model_only=true" for section in ("trainer.policy", "trainer.ref", "generator.inference_engine")
)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {name: save_family(name, tmp_path_factory.mktemp("model")) for name in FAMILIES}


def role(path, rank=4, text_only=False, **lora):
    model = ModelConfig(path=path, lora=SkyRLLoraConfig(rank=rank, **lora))
    return PolicyConfig(model=model, language_model_only=text_only)


def as_if_trained(model):
    torch.manual_seed(1)
    with torch.no_grad():
        for weight in model.parameters():
            if weight.requires_grad:
                weight.add_(0.05 * torch.randn_like(weight))
    return model.eval()


def assert_exported(folder, trained, base):
    exported, untrained = (logprobs_of(hf.AutoModelForCausalLM.from_pretrained(path), IDS) for path in (folder, base))
    torch.testing.assert_close(exported, logprobs_of(trained, IDS), atol=1e-4, rtol=0)
    assert (exported - untrained).abs().max() > 0.01


@pytest.fixture
def workers_adapter(monkeypatch, tmp_path):
    """Load a model with SkyRL's own wrapper, and save its adapter as the workers do."""
    wrappers = import_wrappers(monkeypatch)

    def save(policy):
        options = {
            "target_modules": policy.model.lora.target_modules,
            "language_model_only": policy.language_model_only,
        }
        model = as_if_trained(wrappers.HFModelWrapper(policy.model.path, bf16=False, lora_rank=4, **options).model)
        model.save_pretrained(tmp_path / "adapter")
        return model

    return save


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in FAMILIES if name != "gpt-oss"),  # That one loads only in our workers.
        ("qwen3.5 with vision", {"text_only": True}),
        ("qwen3", {"target_modules": ".*(q_proj|lm_head)"}),  # Its head is tied to its embeddings.
    ],
)
def test_the_gpu_backend_exports_the_trained_adapter(models, workers_adapter, tmp_path, name, options):
    policy = role(models[name], **options)
    trained = workers_adapter(policy)
    save_merged(policy, tmp_path / "adapter", tmp_path / "model")
    assert_exported(tmp_path / "model", trained, models[name])


def test_an_adapter_that_matches_no_weight_is_an_error(models, workers_adapter, tmp_path):
    policy, file = role(models["llama"]), tmp_path / "adapter/adapter_model.safetensors"
    workers_adapter(policy)
    save_file({name.replace(".layers.", ".text.layers."): value for name, value in load_file(file).items()}, file)
    with pytest.raises(RunError, match="does not fit"):
        save_merged(policy, tmp_path / "adapter", tmp_path / "model")
    assert not (tmp_path / "model").exists()


@pytest.mark.parametrize("rank", [0, 4])
@pytest.mark.parametrize("name", FAMILIES)
def test_the_local_backend_exports_the_trained_model(models, tmp_path, name, rank):
    policy = as_if_trained(load_language_model(role(models[name], rank), CPU))
    policy.export(tmp_path)
    assert_exported(tmp_path, policy.model, models[name])


def test_a_checkpoint_that_lacks_weights_is_refused(tmp_path):
    file = Path(save_family("llama", tmp_path), "model.safetensors")
    save_file({name: value for name, value in load_file(file).items() if "lm_head" not in name}, file)
    with pytest.raises(UserError, match="lacks 1 of its model's weights"):
        load_language_model(role(str(tmp_path)), CPU)


@pytest.mark.parametrize("name", FAMILIES)
async def test_the_local_backend_samples_and_scores_exactly(models, tokenizer, name):
    """Some sequences fit in Gemma's window, some outgrow it while they are sampled, and some start beyond it."""
    policy = load_language_model(role(models[name], 0), CPU)
    prompts = [[5, 6]] * 3 + [[5, 7, 8]] + [IDS[:6]] * 3 + [IDS[:12], IDS]
    engine = LocalEngine(policy, tokenizer, EngineSettings(name, 64, 64, 4096, False, 0))
    params = {"logprobs": 0, "max_tokens": 5, "ignore_eos": True}
    output = await engine.generate({"prompt_token_ids": prompts, "sampling_params": params})
    sequences = [prompt + ids for prompt, ids in zip(prompts, output["response_ids"], strict=True)]
    expected = torch.stack([logprobs_of(policy.model, ids)[-5:] for ids in sequences])
    scored = policy.score(sequences, [list(range(len(ids) - 5, len(ids))) for ids in sequences], 1.0, False)
    torch.testing.assert_close(torch.tensor(output["response_logprobs"]), expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(scored.values.view(-1, 5), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["llama", "qwen3", "qwen3.5", "gemma3"])
def test_packing_is_allowed_just_where_packed_rows_get_their_own_logits(models, name):
    model, positions = hf.AutoModelForCausalLM.from_pretrained(models[name]), [*range(8), *range(12)]
    packed = model(torch.tensor([IDS]), position_ids=torch.tensor([positions]), use_cache=False).logits[0, 8:]
    exact = torch.allclose(packed, model(torch.tensor([IDS[8:]]), use_cache=False).logits[0], atol=1e-4)
    assert (packing_obstacle(family_config(name), False) is None) == exact == (name != "qwen3.5")


@pytest.mark.parametrize("kind", ["jamba", "mamba2", "recurrent_gemma", "falcon_h1", "lfm2", "bloom", "gpt_oss"])
def test_other_recurrent_or_special_layers_are_not_packed(kind):
    layers = {"layer_types": ["conv", "full_attention"], "num_hidden_layers": 2} if kind == "lfm2" else {}
    assert packing_obstacle(hf.AutoConfig.for_model(kind, **layers), False)


@pytest.mark.parametrize(
    "kind", ["qwen2", "qwen3_moe", "mistral", "ministral3", "gpt_bigcode", "glm4", "phi3", "olmo3", "smollm3", "gemma2"]
)
def test_packing_is_allowed_just_where_attention_is_told_the_positions(kind):
    """flash-attn finds the ends of packed rows by them. The model has no weights, and stops at its first attention."""

    def attention(*args, position_ids=None, **kwargs):
        raise StopIteration(position_ids is not None)

    hf.AttentionInterface.register("asks_for_positions", attention)
    config = hf.AutoConfig.for_model(kind, num_hidden_layers=1)
    obstacle = packing_obstacle(config, False)
    with torch.device("meta"), pytest.raises(StopIteration) as told:
        model = hf.AutoModelForCausalLM.from_config(config, attn_implementation="asks_for_positions")
        model(torch.arange(6)[None], position_ids=torch.arange(6)[None], use_cache=False)
    assert told.value.value == (obstacle is None)


def fitted(path, overrides=""):
    arguments = ["backend=gpu", "run_dir=run", f"trainer.policy.model.path={path}", *overrides.split()]
    settings = compose_settings("some-env", None, None, [], arguments)
    return resolve(fitted_to_models(settings, resolve(settings))).trainer


@pytest.mark.usefixtures("home")
@pytest.mark.parametrize(
    ("name", "overrides", "packed"),
    [
        *((name, "", name in ("llama", "qwen3", "gemma3")) for name in FAMILIES),
        ("qwen3.5 with vision", TEXT_ONLY, False),
        ("qwen3.5 with vision", "trainer.strategy=megatron", False),
        ("qwen3.5 with vision", f"trainer.strategy=megatron {TEXT_ONLY}", True),
    ],
)
def test_packing_follows_the_model(models, name, overrides, packed):
    assert fitted(models[name], overrides).remove_microbatch_padding == packed


@pytest.mark.usefixtures("home")
def test_flash_attn_follows_the_model(models):
    assert [fitted(models[name]).flash_attn for name in ("qwen3.5", "gpt-oss")] == [True, False]


@pytest.mark.usefixtures("home")
def test_packing_follows_the_reference_too(models):
    assert not fitted(models["qwen3"], f"trainer.ref.model.path={models['qwen3.5']}").remove_microbatch_padding


@pytest.mark.usefixtures("home")
@pytest.mark.parametrize(
    ("name", "overrides", "phrase"),
    [
        ("qwen3.5", f"{PACKING}=true", "linear_attention layers"),
        ("gemma3 with vision", f"{PACKING}=true", "vision tower"),
        (
            "qwen3.5",
            "trainer.placement.policy_num_gpus_per_node=2 trainer.policy.sequence_parallel_size=2",
            "Set trainer.policy.sequence_parallel_size to 1",
        ),
        ("gpt-oss", "trainer.flash_attn=true", "cannot run on flash-attn 2"),
        ("gemma3 with vision", TEXT_ONLY, "would not recognise the trained weights"),
        ("qwen3.5 with vision", "trainer.algorithm.advantage_estimator=gae", "cannot make a critic"),
    ],
)
def test_a_choice_that_would_corrupt_training_is_refused(models, name, overrides, phrase):
    with pytest.raises(UserError, match=phrase):
        fitted(models[name], overrides)


def test_an_adapter_that_is_not_the_runs_own_is_never_replaced(tmp_path):
    run, exports = tmp_path / "run", tmp_path / "mine"
    assert adapter_folder(exports, run) == exports / "adapter"
    (exports / "adapter").mkdir(parents=True)
    assert adapter_folder(exports, run) == exports / "adapter-run"
    (exports / "adapter" / MADE_BY).write_text(str(run))
    assert adapter_folder(exports, run) == exports / "adapter"
