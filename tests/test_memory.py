"""`skyvf plan`, and what `skyvf train` does with the same figures. benchmarks/memory.py measures their error."""

import math
import re
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest
import transformers as hf
import yaml
from support.families import FAMILIES, family_config
from support.gpus import fake_nvidia_smi, quiet_variables
from support.packages import ROOT, assert_refused
from support.public_models import public_config

from skyrl_verifiers import machine
from skyrl_verifiers.backends.ray import runtime
from skyrl_verifiers.commands.new_run import new_run_inputs
from skyrl_verifiers.config.resolve import resolve
from skyrl_verifiers.config.settings import compose_settings
from skyrl_verifiers.errors import UserError
from skyrl_verifiers.memory import planner, vllm
from skyrl_verifiers.memory.cards import Hardware, parse_hardware
from skyrl_verifiers.memory.phases import longest_row
from skyrl_verifiers.memory.records import GIB, ServedModel
from skyrl_verifiers.memory.shapes import shape_of
from skyrl_verifiers.reporter import Reporter
from skyrl_verifiers.runs.folder import RunFolder

pytestmark = pytest.mark.usefixtures("home")

ENGINE, MODEL = "generator.inference_engine", "trainer.policy.model.path"
GPUS, NODES = "trainer.placement.policy_num_gpus_per_node", "trainer.placement.policy_num_nodes"
TOKENS, SPLIT = "trainer.max_tokens_per_microbatch", f"{ENGINE}.tensor_parallel_size"
OFFLOAD, LORA = "trainer.policy.fsdp_config.cpu_offload", "trainer.policy.model.lora.rank"
NO_KL, SLICES = "trainer.algorithm.use_kl_loss=false", "trainer.policy.sequence_parallel_size"
H100 = parse_hardware("H100").card


@cache
def public_shape(name):
    return shape_of(public_config(name))


def planner_for(name, *overrides, card=H100, host=math.inf):
    settings = compose_settings("some-env", None, None, ["backend=gpu"], list(overrides))
    shapes = dict.fromkeys(("policy", "ref", "critic", "engine"), public_shape(name))
    return planner.Planner(settings, shapes, card, True, host)


def phase(plan, name, row_tokens=1024):
    return next(phase for phase in plan.phases({}, row_tokens) if phase.name == name)


@pytest.fixture
def model(tmp_path):
    """The override for a folder that holds only a public model's config."""

    def save(name):
        public_config(name).save_pretrained(tmp_path / name)
        return f"{MODEL}={tmp_path / name}"

    return save


@pytest.mark.parametrize(
    ("name", "billions", "cache_kib"),
    [
        ("Qwen2.5-1.5B", 1.54, 28),
        ("Qwen2.5-72B", 72.7, 320),
        ("Qwen3-30B-A3B", 30.5, 96),
        ("Llama-3.1-8B", 8.03, 128),
        ("Gemma-3-4B", 4.30, 136),
        ("gpt-oss-20b", 20.9, 48),
    ],
)
def test_a_models_sizes_are_those_that_its_publisher_gives(name, billions, cache_kib):
    shape = public_shape(name)
    assert shape.parameters / 1e9 == pytest.approx(billions, rel=0.003)
    assert vllm.cache(ServedModel(shape, 1), 1) == cache_kib * 1024
    assert shape.routed == (name in ("Qwen3-30B-A3B", "gpt-oss-20b"))


@pytest.mark.parametrize("name", FAMILIES)
def test_the_text_model_is_found_in_every_family(name):
    shape = shape_of(family_config(name))
    assert (shape.layers, shape.hidden, shape.vocabulary, shape.cache_heads, shape.window) == (2, 32, 128, 2, 512)
    spans = {"qwen3.5": (None,), "gemma3": (8, None), "gpt-oss": (8, None)}
    assert shape.cache_spans == spans.get(name.split()[0], (None, None))


def test_a_vision_tower_counts_unless_it_is_left_out():
    config = family_config("qwen3.5 with vision")
    text = shape_of(family_config("qwen3.5")).parameters
    assert shape_of(config, text_only=True).parameters == text < shape_of(config).parameters


def test_latent_attention_caches_one_vector_that_gpus_cannot_share():
    shape = shape_of(hf.DeepseekV3Config(num_hidden_layers=4))
    assert {vllm.cache(ServedModel(shape, 1, tensor_parallel=gpus), 1) for gpus in (1, 8)} == {4 * (512 + 64) * 2}


def test_the_trainers_state_follows_sharding_lora_and_offloading():
    def state(*overrides):
        parts = phase(planner_for("Qwen2.5-1.5B", f"{GPUS}=4", *overrides), "policy update", 32768).counted
        return [parts.get(part, 0) for part in ("weights", "gradients", "optimiser")]

    size, adapter = public_shape("Qwen2.5-1.5B").parameters, 18_464_768  # As PEFT counts it at rank 16.
    assert state() == [size, size, 2 * size]
    assert state("trainer.policy.fsdp_config.fsdp_size=2") == [2 * size, 2 * size, 4 * size]
    assert state(f"{LORA}=16") == [size // 2 + adapter, adapter, 2 * adapter]
    assert state(f"{OFFLOAD}=true") == [0, 0, 0]


def test_colocated_models_take_turns_unless_an_optimiser_is_told_to_stay():
    size, ppo = public_shape("Qwen2.5-1.5B").parameters, "trainer.algorithm.advantage_estimator=gae"
    plan = planner_for("Qwen2.5-1.5B", ppo)
    assert phase(plan, "reference scoring").counted.keys() == {"weights", "gathered weights", "logits"}
    assert phase(plan, "reference scoring").counted["weights"] == 2 * size
    assert "logits" not in phase(plan, "critic update").counted
    staying = planner_for("Qwen2.5-1.5B", ppo, "trainer.policy.optimizer_config.offload_after_step=false")
    assert phase(staying, "reference scoring").counted["optimiser"] == 8 * size
    assert phase(staying, "policy update") == phase(plan, "policy update")


def example(model, nodes, gpus, split, rows, prompt, reply, *more):
    sizes = [f"{NODES}={nodes}", f"{GPUS}={gpus}", f"{SPLIT}={split}", f"trainer.max_prompt_length={prompt}"]
    sizes += [
        f"trainer.micro_train_batch_size_per_gpu={rows[0]}",
        f"trainer.micro_forward_batch_size_per_gpu={rows[1]}",
    ]
    # Large enough to fill every micro-batch.
    sizes += [f"generator.sampling_params.max_generate_length={reply}", "trainer.train_batch_size=1024"]
    return model, [*sizes, *more]


SHARE = f"{ENGINE}.gpu_memory_utilization"
# The sizes in the FSDP scripts of SkyRL's examples/train. The prompt is the longest input, where a script allows more.
EXAMPLES = {
    "gsm8k": example("Qwen2.5-1.5B", 1, 4, 1, (64, 64), 512, 1024),
    "gsm8k 32B": example("Qwen2.5-32B", 2, 8, 4, (8, 8), 512, 1024, NO_KL),
    "ppo": example("Qwen2.5-1.5B", 1, 4, 1, (64, 64), 512, 1024, "trainer.algorithm.advantage_estimator=gae"),
    "lora": example("Qwen2.5-0.5B", 1, 4, 1, (64, 64), 512, 1024, f"{LORA}=32"),
    "no packing": example("Qwen2.5-1.5B", 1, 4, 1, (8, 32), 512, 1024, "trainer.remove_microbatch_padding=false"),
    "asynchronous": example("Qwen2.5-1.5B", 1, 2, 1, (8, 8), 512, 1024, "trainer.placement.colocate_all=false"),
    "dapo 1.7B": example("Qwen3-1.7B", 1, 8, 1, (4, 8), 2048, 8192, NO_KL),
    "dapo 4B": example("Qwen3-4B", 2, 8, 1, (4, 8), 2048, 8192, NO_KL, "trainer.policy.fsdp_config.fsdp_size=8"),
    "dapo 7B": example("Qwen2.5-7B", 1, 8, 4, (16, 16), 2048, 8192, NO_KL),
    "dapo 32B": example("Qwen2.5-32B", 2, 8, 4, (2, 2), 2048, 20480, NO_KL, f"{SLICES}=4"),
    "livecodebench": example("Qwen2.5-3B", 1, 8, 4, (2, 16), 29000, 3000, f"{SHARE}=0.7"),
    "search": example("Qwen2.5-3B", 1, 8, 2, (4, 4), 4096, 500, f"{SHARE}=0.5"),
    "sql": example("Qwen2.5-7B", 1, 8, 4, (1, 8), 29000, 3000, NO_KL, f"{SHARE}=0.7"),
    "sql 32B": example("Qwen2.5-32B", 2, 8, 4, (2, 4), 29000, 3000, f"{SHARE}=0.7", f"{OFFLOAD}=true", f"{SLICES}=2"),
    "swe 8B": example("Qwen3-8B", 1, 8, 2, (1, 1), 30720, 4096, f"{SLICES}=2"),
    "swe 30B": example("Qwen3-30B-A3B", 2, 8, 4, (1, 1), 30720, 4096, f"{SLICES}=4"),
    "moe": example("Qwen1.5-MoE-A2.7B", 1, 4, 4, (8, 8), 512, 1024, f"{ENGINE}.expert_parallel_size=4"),
    "gpt-oss": example("gpt-oss-20b", 1, 8, 4, (1, 1), 512, 4096, "trainer.flash_attn=false"),
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_skyrls_examples_are_accepted_on_h100s(name):
    plan = planner_for(EXAMPLES[name][0], *EXAMPLES[name][1])
    limit = longest_row(plan.cfg, plan.window)
    assert plan.hopeless({}) == []
    # These count rows in a micro-batch, which would be too many tokens if every row reached the limit.
    smaller = {TOKENS: 8192} if name in ("dapo 7B", "livecodebench", "sql") else {}
    assert (plan.propose(limit, plan.remedies), plan.excess(smaller, limit)) == (smaller, 0)


@pytest.mark.parametrize(
    ("text", "hardware"),
    [("8xH100", (1, 8, H100)), ("h100", (1, 1, H100)), ("16xH100", (2, 8, H100)), ("3x4x48GB", (3, 4, 48 * GIB))],
)
def test_gpus_are_named_by_card_or_by_size(text, hardware):
    assert parse_hardware(text) == Hardware(*hardware)


@pytest.mark.parametrize("text", ["", "8", "0xH100", "8xH10", "8x0GB", "12xH100", "1x2x3xH100"])
def test_other_names_are_refused_with_an_example(text):
    with pytest.raises(UserError, match=r"like .*xH100"):
        parse_hardware(text)


def test_a_plan_shows_each_part_and_the_override_that_uses_the_gpus(skyvf, model):
    result = skyvf("plan", "--gpus", "8xH100", model("Qwen2.5-1.5B"))
    assert result.returncode == 0
    assert "Rows of up to 9,216 tokens" in result.stdout
    assert re.search(r"\nweights +0\.7 +0\.7 +0\.4 +0\.7\n", result.stdout)
    assert result.stdout.endswith(f"It fits. Train with:\n  {GPUS}=8\n")


@pytest.mark.parametrize(
    ("name", "gpus", "keys"),
    [
        ("Qwen2.5-72B", "4x8xH100", {NODES, GPUS, SPLIT}),
        ("Qwen2.5-7B", "H100", {OFFLOAD, LORA}),
    ],
)
def test_a_proposal_fits_once_it_is_pasted(skyvf, model, name, gpus, keys):
    result = skyvf("plan", "--gpus", gpus, model(name))
    proposals = [line.split() for line in result.stdout.partition("It may not fit")[2].splitlines() if "=" in line]
    assert {word.partition("=")[0] for words in proposals for word in words} == keys
    for words in proposals:
        assert skyvf("plan", "--gpus", gpus, model(name), *words).stdout.endswith("It fits.\n")


def test_72b_does_not_fit_on_one_card(skyvf, model):
    result = skyvf("plan", "--gpus", "1x80GB", model("Qwen2.5-72B"))
    assert_refused(result, "Nothing fits", "Choose a smaller model")
    assert re.search(r"engine's weights .* 135\.4\n", result.stdout)


def test_separate_engines_get_half_the_gpus_and_too_few_are_refused(skyvf, model):
    words = ["plan", model("Qwen2.5-0.5B"), "trainer.placement.colocate_all=false", "--gpus"]
    assert skyvf(*words, "8xH100").stdout.endswith(f"{GPUS}=4\n")
    assert_refused(skyvf(*words, "H100"), "needs 2 GPUs, and the plan is for 1")


def test_what_cannot_be_estimated_is_said(skyvf, model, tmp_path):
    assert_refused(skyvf("plan", model("Qwen2.5-0.5B")), "--gpus 8xH100")
    words = ["plan", "--gpus", "H100"]
    assert_refused(skyvf(*words, "backend=local"), "Set backend=gpu")
    assert_refused(skyvf(*words, f"{MODEL}={tmp_path}"), "cannot be read")
    assert "Megatron's memory is not" in skyvf(*words, model("Qwen2.5-0.5B"), "trainer.strategy=megatron").stdout
    hf.LlamaConfig(quantization_config={"quant_method": "fp8"}).save_pretrained(tmp_path)
    assert_refused(skyvf(*words, f"{MODEL}={tmp_path}"), "is quantised")


class Installing(BaseException):
    pass


@pytest.fixture
def one_h100(tmp_path, monkeypatch):
    def enter(*_):
        raise Installing

    monkeypatch.setenv("PATH", fake_nvidia_smi(tmp_path / "bin", 1))
    with (tmp_path / "bin/nvidia-smi").open("a") as script:
        script.write("case $1 in *memory.total) echo 'GPU-0abc, 81559 MiB';; esac\n")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    monkeypatch.setattr(runtime, "enter", enter)


def test_train_refuses_72b_before_it_installs_anything(one_h100, skyvf, model, monkeypatch):
    assert machine.gpu_memory() == [81559 * 2**20]
    words = ["train", "reverse-words", model("Qwen2.5-72B")]
    assert_refused(skyvf(*words), "cannot fit on GPUs of 79.6 GiB", "gpu.check_memory=false")
    assert list(Path().iterdir()) == []
    dry = skyvf(*words, "--dry-run")
    assert (dry.returncode, yaml.safe_load(dry.stdout)["backend"], "cannot fit" in dry.stderr) == (0, "gpu", True)
    with pytest.raises(Installing):
        skyvf(*words, "gpu.check_memory=false")
    monkeypatch.setenv("RAY_ADDRESS", "auto")  # Its cards may be larger.
    with pytest.raises(Installing):
        skyvf(*words)


def test_train_refuses_only_beyond_the_error_and_whatever_the_limits_allow(one_h100, skyvf, model):
    words = ["train", "reverse-words", model("Qwen2.5-1.5B"), f"{OFFLOAD}=false", "generator.max_input_length=1000000"]
    needed = 20 * public_shape("Qwen2.5-1.5B").parameters / GIB
    with pytest.raises(Installing):
        skyvf(*words, f"gpu.memory_gib={0.81 * needed}")
    assert_refused(skyvf(*words, f"gpu.memory_gib={0.79 * needed}"), "Policy update needs")


def test_train_changes_only_what_is_unset_and_never_what_is_learned():
    def automatic(name, *overrides, card=H100):
        return planner_for(name, *overrides, card=card).automatic(1024)

    assert automatic("Qwen2.5-1.5B") == {}
    assert automatic("Qwen2.5-0.5B", card=14 * GIB).keys() == {TOKENS}
    assert automatic("Qwen2.5-0.5B", f"{TOKENS}=8192", card=14 * GIB) == {}
    assert automatic("Qwen2.5-0.5B", "trainer.micro_train_batch_size_per_gpu=16", card=14 * GIB) == {}
    assert automatic("Qwen2.5-7B") == {OFFLOAD: True}
    assert automatic("Qwen2.5-7B", f"{OFFLOAD}=false").keys().isdisjoint({OFFLOAD, LORA})
    assert OFFLOAD in automatic("Qwen2.5-1.5B", card=24 * GIB)
    small_host = planner_for("Qwen2.5-7B", host=64 * GIB)
    assert small_host.hopeless(small_host.automatic(1)) and LORA in small_host.propose(1024, small_host.remedies)
    many = [f"{GPUS}=8", f"{NODES}=4"]
    assert SPLIT in automatic("Qwen2.5-72B", *many)
    assert SPLIT not in automatic("Qwen2.5-72B", *many, f"{ENGINE}.num_engines=32")


@pytest.mark.slow
def test_a_run_and_its_plan_use_the_environments_prompts(skyvf, home, tokenizer, model):
    override = model("Qwen2.5-0.5B")
    tokenizer.save_pretrained(override.partition("=")[2])
    words = [override, "gpu.memory_gib=14", f"{TOKENS}=8192", "generator.sampling_params.max_generate_length=1000"]
    shown = skyvf("plan", "reverse-words", "--gpus", "14GB", "trainer.train_batch_size=64", *words)
    rows, prompt = re.search(r"up to 1,0(\d\d) tokens, from a longest prompt of (\d+)", shown.stdout).groups()
    assert int(rows) == int(prompt) > 10
    proposed = int(re.search(rf"{TOKENS}=(\d+)", shown.stdout)[1])

    def started(*overrides):
        settings = compose_settings("reverse-words", None, None, ["backend=gpu"], list(overrides))
        return new_run_inputs(settings, RunFolder(home / "run"), Reporter(), lambda inputs: None)

    assert started(*words).cfg.trainer.max_tokens_per_microbatch == 8192
    unset = started("trainer.train_batch_size=64", *(word for word in words if TOKENS not in word))
    assert resolve(unset.settings).trainer.max_tokens_per_microbatch == proposed < 8192
    assert unset.cfg.trainer.max_tokens_per_microbatch == proposed and TOKENS not in unset.settings.written


@pytest.mark.slow
def test_the_benchmark_holds_the_stated_error():
    command = [sys.executable, ROOT / "benchmarks/memory.py", "--only", "traced | Qwen2.5-1.5B"]
    with quiet_variables() as variables:
        result = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
