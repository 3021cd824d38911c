"""`backend=gpu` up to the point where it would need a GPU."""

import sys

import pytest
import ray
import yaml
from support.gpus import FLASH_ATTN_STAND_IN, fake_nvidia_smi
from support.packages import assert_refused, contents, write_package

from skyrl_verifiers import machine
from skyrl_verifiers.backends.ray.cluster import Node, check_claims
from skyrl_verifiers.commands.inputs.resume import resumed_settings
from skyrl_verifiers.config.keys import flatten
from skyrl_verifiers.config.placement import claims, reading
from skyrl_verifiers.config.resolve import resolve
from skyrl_verifiers.config.settings import compose_settings
from skyrl_verifiers.errors import UserError
from skyrl_verifiers.runs.folder import RunFolder

pytestmark = pytest.mark.usefixtures("empty_store", "home")

ENGINE, PLACEMENT = "generator.inference_engine", "trainer.placement"
GPUS = f"{PLACEMENT}.policy_num_gpus_per_node"
ASYNC = "trainer.fully_async.enabled=true"

# What SkyRL's own script passes, less its paths and names.
ORIGINAL = {
    "trainer.policy.model.path": "Qwen/Qwen2.5-1.5B-Instruct",
    "trainer.algorithm.advantage_estimator": "grpo",
    GPUS: 1,
    f"{PLACEMENT}.ref_num_gpus_per_node": 1,
    "trainer.epochs": 20,
    "trainer.eval_before_train": True,
    "trainer.eval_interval": 5,
    "trainer.train_batch_size": 128,
    "trainer.policy_mini_batch_size": 128,
    "trainer.micro_forward_batch_size_per_gpu": 32,
    "trainer.micro_train_batch_size_per_gpu": 32,
    "trainer.max_prompt_length": 8192,
    "generator.max_input_length": 8192,
    "generator.sampling_params.max_generate_length": 1024,
    "generator.n_samples_per_prompt": 5,
    "trainer.project_name": "verifiers",
}


def settings_of(overrides):
    return compose_settings("some-env", None, None, [], ["backend=gpu", "run_dir=run", *overrides.split()])


def test_a_dry_run_prints_the_original_recipe_and_needs_nothing(skyvf, tmp_path, home):
    result = skyvf("train", "will/wordle", "--dry-run", "backend=gpu")
    config = flatten(yaml.safe_load(result.stdout))
    assert {key: config[key] for key in ORIGINAL} == ORIGINAL
    assert (config["trainer.max_training_steps"], config["trainer.ckpt_interval"]) == (None, 10)
    assert config[f"{PLACEMENT}.colocate_all"] and config["trainer.flash_attn"]
    assert config["trainer.policy.model.lora.lora_sync_path"].startswith(config["run_dir"])
    assert contents(tmp_path) == {home: False}
    assert "vllm" not in sys.modules
    assert not ray.is_initialized()


def test_the_original_scripts_old_keys_are_translated_with_a_note(skyvf, home):
    old = [
        *("generator.num_inference_engines=2", "generator.inference_engine_tensor_parallel_size=2", f"{GPUS}=4"),
        *("generator.gpu_memory_utilization=0.6", "generator.enable_http_endpoint=true", "generator.backend=vllm"),
        "+generator.engine_init_kwargs.max_model_len=4096",
    ]
    (home / "old.yaml").write_text("generator:\n  async_engine: true\n  enforce_eager: true\n")
    result = skyvf("train", "will/wordle", "--dry-run", "backend=gpu", "--config", "old.yaml", *old)
    engine = yaml.safe_load(result.stdout)["generator"]["inference_engine"]
    expected = {"num_engines": 2, "tensor_parallel_size": 2, "gpu_memory_utilization": 0.6, "enforce_eager": True}
    assert engine == engine | expected | {"engine_init_kwargs": {"max_model_len": 4096}}
    for note in (
        f"generator.num_inference_engines is now {ENGINE}.num_engines",
        "generator.enable_http_endpoint is left out",
        "generator.async_engine is left out",
        "No key needs a '+'",
    ):
        assert result.stderr.count(note) == 1


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (f"{GPUS}=8", {f"{PLACEMENT}.ref_num_gpus_per_node": 8, "trainer.micro_train_batch_size_per_gpu": 20}),
        (f"{GPUS}=3", {f"{ENGINE}.num_engines": 3, "trainer.train_batch_size": 129}),
        (f"{GPUS}=4 {ENGINE}.tensor_parallel_size=2", {f"{ENGINE}.num_engines": 2}),
        (f"{GPUS}=8 {PLACEMENT}.policy_num_nodes=2", {f"{ENGINE}.num_engines": 16, f"{PLACEMENT}.ref_num_nodes": 2}),
        (f"{GPUS}=2 trainer.algorithm.advantage_estimator=gae", {f"{PLACEMENT}.critic_num_gpus_per_node": 2}),
        ("trainer.policy.model.lora.rank=4", {"trainer.policy.model.lora.max_lora_rank": 8}),
        ("trainer.flash_attn=false", {"trainer.remove_microbatch_padding": False}),
        (f"{ENGINE}.external_proxy_url=http://127.0.0.1:1", {f"{PLACEMENT}.colocate_all": False}),
        ("recipe=reverse_words env.id=reverse-words", {"trainer.max_training_steps": 30, "trainer.epochs": 1}),
        (
            f"{GPUS}=8 trainer.strategy=megatron trainer.policy.megatron_config.tensor_model_parallel_size=2",
            {"trainer.strategy": "megatron", "trainer.micro_train_batch_size_per_gpu": 32},
        ),
        (
            f"{ASYNC} trainer.train_batch_size=16",
            {
                f"{PLACEMENT}.colocate_all": False,
                "trainer.algorithm.policy_loss_type": "rollout_is",
                "trainer.fully_async.num_parallel_generation_workers": 80,
            },
        ),
    ],
)
def test_values_follow_the_gpus_and_the_mode(overrides, expected):
    get = reading(resolve(settings_of(overrides)))
    assert {key: get(key) for key in expected} == expected


def test_the_pypi_runtime_trains_unpacked(monkeypatch):
    monkeypatch.syspath_prepend(FLASH_ATTN_STAND_IN)
    trainer = resolve(settings_of("")).trainer
    assert (trainer.flash_attn, trainer.remove_microbatch_padding) == (False, False)
    with pytest.raises(UserError, match="no flash-attn"):
        resolve(settings_of("trainer.flash_attn=true"))


@pytest.mark.parametrize(
    ("overrides", "phrase"),
    [
        (f"{GPUS}=3 trainer.train_batch_size=128", "a multiple of 3"),
        (f"{GPUS}=0", "Give a positive number"),
        (f"{ENGINE}.tensor_parallel_size=2", "Colocated engines must fill"),
        (f"{GPUS}=2 {PLACEMENT}.ref_num_gpus_per_node=1", "Colocated models must all have"),
        ("generator.gpu_memory_utilization=80", "a share of a GPU"),
        ("generator.backend=sglang", "no engine 'sglang'"),
        ("trainer.strategy=deepspeed", "Choose from: fsdp, fsdp2, megatron"),
        ("generator.sampling_params.top_p=2", "top_p must be"),
        ("generator.sampling_params.additional_kwargs.max_completion_tokens=3", "not a sampling"),
        ("trainer.policy.optimizer_config.scheduler=nope", "no trainer.policy.optimizer_config.scheduler 'nope'"),
        ("trainer.strategy=megatron trainer.policy.optimizer_config.scheduler=linear", "constant_with_warmup"),
        ("trainer.policy.sequence_parallel_size=2", "must divide its 1 GPU"),
        (f"{GPUS}=2 trainer.ref.sequence_parallel_size=2 trainer.flash_attn=false", "needs trainer.flash_attn"),
        ("trainer.policy.model.lora.rank=8 trainer.policy.model.lora.init_method=pissa", "another model"),
        (f"{ENGINE}.model_dtype=bf16", "bfloat16"),
        (f"{ENGINE}.engine_init_kwargs.tensor_parallel_size=2", "would not reserve"),
        (f"{ENGINE}.engine_init_kwargs.logprobs_mode=raw_logits", "not logits"),
        (f"{ENGINE}.engine_init_kwargs.logprobs_mode=raw_logprobs", "logprobs_mode out"),
        (f"{ENGINE}.engine_init_kwargs.hf_token=not-a-token", "export HF_TOKEN"),
        ("generator.sampling_params.additional_kwargs.temperature=0.5", "SkyRL ignores temperature"),
        ("trainer.export_path=s3://bucket/run", "must be a folder on disk"),
        ("run_dir=s3://bucket/run", "give the URL as trainer.ckpt_path"),
        ("trainer.ckpt_path=az://bucket/run", "begins s3:// or gs://"),
        ("trainer.ckpt_path=s3://bucket", "a bucket and a folder"),
        ("trainer.ckpt_path=s3://bucket/run*", "a bucket and a folder"),
        (f"{ASYNC} trainer.algorithm.policy_loss_type=regular", "such as rollout_is"),
        (f"{ASYNC} {PLACEMENT}.colocate_all=true", "colocate_all=false"),
        ("", "rehearse here with backend=local"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_set_up(skyvf, home, tmp_path, overrides, phrase):
    assert_refused(skyvf("train", write_package(tmp_path / "some-env"), "backend=gpu", *overrides.split()), phrase)
    assert not any(home.iterdir())


@pytest.mark.parametrize(
    ("overrides", "phrase"),
    [
        (
            "generator.sampling_params.top_k=20",
            "With top_p, top_k",
        ),
        ("generator.sampling_params.top_p=0.7 trainer.algorithm.policy_loss_type=rollout_is", "scale down or drop"),
        ("generator.sampling_params.additional_kwargs.presence_penalty=1", "With top_p, top_k"),
        (
            f"backend=local generator.sampling_params.temperature=0.7 {ENGINE}.engine_init_kwargs.logprobs_mode=raw",
            "ignore the temperature",
        ),
        (
            f"generator.sampling_params.temperature=0.7 {ENGINE}.external_proxy_url=http://127.0.0.1:1",
            "ignore the temp",
        ),
    ],
)
def test_logprobs_that_cannot_match_the_trainers_are_warned_of(skyvf, overrides, phrase):
    biased = "trainer.algorithm.enable_sample_support_replay=false"
    assert phrase in skyvf("train", "some-env", "--dry-run", "backend=gpu", biased, *overrides.split()).stderr


@pytest.mark.parametrize(
    ("visible", "count"), [(None, 4), ("1,3", 2), ("GPU-2abc", 1), ("0,9,1", 1), ("", 0), ("-1", 0)]
)
def test_auto_means_gpu_when_one_is_visible(monkeypatch, tmp_path, visible, count):
    monkeypatch.setenv("PATH", fake_nvidia_smi(tmp_path / "bin", 4))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES") if visible is None else monkeypatch.setenv(
        "CUDA_VISIBLE_DEVICES", visible
    )
    assert len(machine.nvidia_gpus()) == count
    assert compose_settings("some-env", None, None, [], []).values["backend"] == ("gpu" if count else "local")


@pytest.mark.parametrize(
    ("overrides", "nodes", "free", "phrase"),
    [
        (f"{GPUS}=4", [(4, 8)], 4, None),
        (f"{GPUS}=4", [(2, 8)], 2, "needs 4 GPU.*Ray has 2"),
        (f"{GPUS}=4", [(4, 8)], 1, "Other jobs hold 3"),
        (f"{GPUS}=4", [(4, 2), (0, 64)], 4, "--num-cpus"),
        (f"{GPUS}=2 {ASYNC}", [(2, 8), (2, 8)], 4, None),
        (f"{GPUS}=2 {ASYNC} trainer.algorithm.advantage_estimator=gae", [(4, 8)], 4, "2 for the critic, 2 for the eng"),
        (f"{GPUS}=4 {ASYNC}", [(2, 8)] * 4, 8, "No node has 4 GPUs left for the policy"),
    ],
)
def test_gpus_are_counted_before_they_are_claimed(overrides, nodes, free, phrase):
    wanted = claims(reading(resolve(settings_of(overrides))))
    cluster = [Node("id", "127.0.0.1", {"GPU": gpus, "CPU": cpus}) for gpus, cpus in nodes]
    if phrase is None:
        check_claims(wanted, cluster, free)
    else:
        with pytest.raises(UserError, match=phrase):
            check_claims(wanted, cluster, free)


def test_a_gpu_runs_config_can_be_rehearsed_and_its_gpu_keys_are_listed_once(skyvf, home):
    arguments = ["some-env", "--dry-run", "backend=gpu", f"{GPUS}=8", "generator.gpu_memory_utilization=0.6"]
    (home / "gpu.yaml").write_text(skyvf("train", *arguments, "gpu.worker_nodes=cpu").stdout)
    small = ["--dry-run", "backend=local", "trainer.policy.model.path=small"]
    result = skyvf("train", "--config", "gpu.yaml", *small)
    (listed,) = (line for line in result.stderr.splitlines() if "mean nothing on the local backend" in line)
    assert all(key in listed for key in (GPUS, f"{ENGINE}.gpu_memory_utilization", "gpu.worker_nodes"))
    assert "megatron_config.tensor" not in listed

    on_gpus = flatten(yaml.safe_load((home / "gpu.yaml").read_text()))
    learning = [key for key in on_gpus if key.startswith(("trainer.algorithm", "generator.sampling", "trainer.epochs"))]
    learning += ["trainer.train_batch_size", "generator.n_samples_per_prompt", "trainer.policy.optimizer_config.lr"]
    for printed in (result.stdout, skyvf("train", "some-env", "--config-name", "original", *small).stdout):
        config = flatten(yaml.safe_load(printed))
        assert {key: config[key] for key in learning} == {key: on_gpus[key] for key in learning}
        assert (config["backend"], config["trainer.ref.model.path"]) == ("local", "small")


@pytest.mark.parametrize("override", [f"{GPUS}=2", "trainer.policy.optimizer_config.lr=0.1", ASYNC])
def test_what_skyrls_checkpoint_fixes_cannot_change_on_resume(home, override):
    settings = settings_of("")
    start = {"settings": settings.values, "chosen": list(settings.chosen)}
    with pytest.raises(UserError, match="cannot change when a run is resumed"):
        resumed_settings(RunFolder(home / "run"), start, [override], [])


@pytest.mark.parametrize("command", ["check", "eval"])
def test_the_local_engine_does_not_play_a_model_without_its_initial_adapter(skyvf, home, command):
    lora = "trainer.policy.model.lora"
    keys = "backend=gpu", "trainer.strategy=megatron", f"{lora}.rank=8", f"{lora}.init_adapter_path={home}"
    assert_refused(skyvf(command, "reverse-words", *keys), "cannot load", "init_adapter_path")
