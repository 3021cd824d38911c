"""Qwen, Llama, Gemma and gpt-oss train on two CPU ranks of SkyRL's FSDP workers, and export what they trained."""

import pickle
import subprocess
import sys
from contextlib import ExitStack

import pytest
import torch
from skyrl.backends.skyrl_train.training_batch import TrainingInputBatch
from skyrl.train.dataset.preprocess import convert_prompts_responses_to_batch_tensors
from support.families import FAMILIES, logprobs_of, save_family
from support.gpus import in_float32, quiet_variables
from transformers import AutoModelForCausalLM

from skyrl_verifiers.backends.ray.export import save_merged
from skyrl_verifiers.config.architecture import fitted_to_models
from skyrl_verifiers.config.resolve import resolve
from skyrl_verifiers.config.settings import compose_settings

pytestmark = pytest.mark.slow

TEMPERATURE = 0.7
# The first rank's rows are long and the second's short, so the second is mostly padding.
PROMPTS = [list(range(5, 5 + length)) for length in (20, 18, 16, 19, 2, 3, 4, 2)]
REPLIES = [list(range(40 + 5 * row, 43 + 5 * row + row % 2)) for row in range(8)]
CASES = [(name, rank) for name in FAMILIES for rank in (0, 4)]


def batch():
    zeros, ones = ([[value] * len(reply) for reply in REPLIES] for value in (0.0, 1))
    sequences, attention, responses, _, mask, *_ = convert_prompts_responses_to_batch_tensors(
        0, PROMPTS, REPLIES, zeros, ones
    )
    data = TrainingInputBatch(
        {"sequences": sequences, "attention_mask": attention, "response_mask": responses, "loss_mask": mask}
        | {"advantages": mask * torch.tensor([1.0, -1.0] * 4)[:, None] / mask.sum()}
    )
    data.metadata = {"response_length": mask.shape[1]}
    return data


def trainer_config(folder, model, lora_rank):
    overrides = [
        *("backend=gpu", f"run_dir={folder}", f"trainer.policy.model.path={model}", *in_float32("policy", "ref")),
        *(f"trainer.policy.model.lora.rank={lora_rank}", "trainer.policy.optimizer_config.lr=1e-3"),
        *(f"generator.sampling_params.temperature={TEMPERATURE}", "trainer.max_tokens_per_microbatch=50"),
        *("trainer.flash_attn=false", "trainer.gradient_checkpointing=true"),
    ]
    settings = compose_settings("some-env", None, None, [], overrides)
    return resolve(fitted_to_models(settings, resolve(settings))).trainer


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """One pair of processes trains every case, since starting them costs more than all the training."""
    root, cases = tmp_path_factory.mktemp("ranks"), {}
    for index, (name, lora_rank) in enumerate(CASES):
        folder = root / str(index)
        cfg = trainer_config(folder, save_family(name, folder / "base"), lora_rank)
        (folder / "input.pkl").write_bytes(pickle.dumps((cfg, batch())))
        cases[name, lora_rank] = folder, cfg
    for lora_rank in (0, 4):
        (cases["qwen3", lora_rank][0] / "resume").touch()
    with quiet_variables() as variables, (root / "log").open("w") as log, ExitStack() as stack:
        command = [sys.executable, "-m", "support.train_on_ranks"]
        ranks = [subprocess.Popen([*command, rank, root], env=variables, stdout=log, stderr=log) for rank in "01"]
        for rank in ranks:
            stack.callback(rank.kill)
        assert [rank.wait(1500) for rank in ranks] == [0, 0], (root / "log").read_text()[-5000:]
    return cases


def plain_logprobs(folder):
    model = AutoModelForCausalLM.from_pretrained(folder)
    pairs = zip(PROMPTS, REPLIES, strict=True)
    return torch.cat([logprobs_of(model, prompt + reply, TEMPERATURE)[-len(reply) :] for prompt, reply in pairs])


def reported(folder, name):
    return torch.cat([torch.load(folder / f"{rank}.pt")[name] for rank in (0, 1)])[batch()["loss_mask"].bool()]


@pytest.mark.parametrize(("name", "lora_rank"), CASES)
def test_the_exported_model_gives_the_trained_policys_logprobs(trained, name, lora_rank):
    folder, cfg = trained[name, lora_rank]
    exported = folder / "export"
    if lora_rank:
        save_merged(cfg.policy, folder / "export", exported := folder / "merged")
    before, after = reported(folder, "before"), reported(folder, "after")
    torch.testing.assert_close(before, plain_logprobs(folder / "base"), atol=1e-4, rtol=0)
    torch.testing.assert_close(after, plain_logprobs(exported), atol=1e-4, rtol=0)
    assert ((after - before) * batch()["advantages"][batch()["loss_mask"].bool()]).sum() > 0.01


@pytest.mark.parametrize("name", FAMILIES)
def test_tied_weights_are_trained_as_one_since_vllm_holds_one(trained, name):
    folder, _ = trained[name, 0]
    base, exported = (AutoModelForCausalLM.from_pretrained(folder / part) for part in ("base", "export"))
    tied = [torch.equal(one.lm_head.weight, one.get_input_embeddings().weight) for one in (base, exported)]
    assert tied[0] == tied[1] and (tied[0] or name != "qwen3")


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_a_checkpoint_with_parted_weights_resumes_as_the_model_that_was_sampled(trained, lora_rank):
    folder, _ = trained["qwen3", lora_rank]
    torch.testing.assert_close(reported(folder, "from tied"), reported(folder, "tied"), atol=1e-6, rtol=0)
    assert torch.load(folder / "0.pt")["steps"] == {3}
    if not lora_rank:
        model = AutoModelForCausalLM.from_pretrained(folder / "untied export")
        assert not torch.equal(model.lm_head.weight, model.get_input_embeddings().weight), "SkyRL has mended this"
        model.lm_head.weight = model.get_input_embeddings().weight
        model.save_pretrained(folder / "sampled")
        torch.testing.assert_close(reported(folder, "from export"), reported(folder, "from untied"), atol=1e-6, rtol=0)
        torch.testing.assert_close(
            reported(folder, "from untied"), plain_logprobs(folder / "sampled"), atol=1e-4, rtol=0
        )


@pytest.mark.parametrize("name", FAMILIES)
def test_the_reference_is_scored_at_the_policys_temperature(trained, name):
    folder, _ = trained[name, 0]
    torch.testing.assert_close(reported(folder, "reference"), reported(folder, "before"), atol=1e-5, rtol=0)


def test_the_ranks_make_as_many_passes_and_none_is_empty(trained):
    folder, _ = trained["llama", 0]
    first, second = (torch.load(folder / f"{rank}.pt") for rank in (0, 1))
    assert first["packed sizes"] == second["packed sizes"] == [2, 2]
    assert (second["metrics"]["num_microbatches"], second["metrics"]["num_padding_microbatches"]) == (2, 0)
