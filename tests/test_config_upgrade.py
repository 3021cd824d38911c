"""A config trains as it did on SkyRL 0.4, and no key that later releases added is ignored in silence."""

import math
from dataclasses import asdict

import pytest
import yaml
from support.packages import ROOT
from support.runs import metrics, quick

from skyrl_verifiers.commands.inputs.resume import stored_settings
from skyrl_verifiers.config.keys import default_values, flatten
from skyrl_verifiers.config.placement import reading
from skyrl_verifiers.config.resolve import as_yaml, resolve, unused_keys
from skyrl_verifiers.config.settings import compose_settings
from skyrl_verifiers.errors import UserError
from skyrl_verifiers.runs.folder import RunFolder

pytestmark = pytest.mark.usefixtures("home")

# What `skyvf train --dry-run` printed on SkyRL 0.4 for the words below.
SAVED = ROOT / "tests/data/config_on_skyrl_0_4.yaml"
WORDS = ["env.id=will/wordle", "backend=gpu", "run_dir=/runs/old", "env.data_dir=/data/wordle"]
A, LORA = "trainer.algorithm", "trainer.policy.model.lora"
ALGORITHM = {f"{A}.policy_loss_type": "regular", f"{A}.loss_reduction": "token_mean", f"{A}.grpo_norm_by_std": True}


def settings_of(*words, file=None):
    return compose_settings(None, None, file, [], list(words))


def changed_since_saved(settings):
    """A key that is gone fails in `flatten`."""
    saved, now = flatten(yaml.safe_load(SAVED.read_text())), flatten(yaml.safe_load(as_yaml(resolve(settings))))
    return {key for key, value in saved.items() if now[key] != value}


def test_no_default_has_changed_but_step_wise_mode_and_when_megatron_frees_memory():
    freeing = {f"trainer.{role}.megatron_config.empty_cuda_cache" for role in ("policy", "ref")}
    assert changed_since_saved(settings_of(*WORDS)) == {*freeing, "generator.step_wise_trajectories"}


def test_a_saved_config_keeps_every_value():
    assert changed_since_saved(settings_of(file=str(SAVED))) == set()


@pytest.mark.parametrize("backend", ["local", "gpu"])
def test_a_users_file_and_a_resumed_run_keep_the_algorithm_that_they_never_named(backend, home):
    (home / "mine.yaml").write_text(f"backend: {backend}\ntrainer: {{seed: 1}}\n")
    start = {"settings": {"backend": backend, "run_dir": "/runs/old", "trainer.resume_mode": "none"}, "chosen": []}
    start["settings"] |= {"trainer.logger": "console", "trainer.train_batch_size": 8}
    for settings in (settings_of(file="mine.yaml"), stored_settings(RunFolder(home), start)):
        get = reading(resolve(settings))
        assert {key: get(key) for key in ALGORITHM} == ALGORITHM


def test_skyrls_own_defaults_can_be_chosen():
    theirs = {key: default_values()[key] for key in ALGORITHM}
    config = flatten(asdict(resolve(settings_of(*(f"{key}={value}" for key, value in theirs.items())))))
    assert {key: config[key] for key in ALGORITHM} == theirs != ALGORITHM


@pytest.mark.parametrize(
    ("backends", "words", "phrase"),
    [
        ("local gpu", f"{A}.enable_score_centering=true", "enable_score_centering off"),
        ("local gpu", f"{A}.enable_sample_support_replay=true", "top_k"),
        ("gpu", "generator.inference_engine.enable_return_routed_experts=true", "only supported with Megatron"),
        ("local gpu", "trainer.grafana_annotations.enabled=true", "grafana_annotations.enabled off"),
        ("local gpu", f"{A}.opd.kl_coef=2", "do nothing without a teacher"),
        ("local gpu", f"{LORA}.rank=8 {LORA}.init_adapter_path=mine", "init_adapter_path"),
        ("local", f"{LORA}.rank=8 {LORA}.train_mlp=false", "target_modules"),
        ("gpu", f"{LORA}.rank=8 {LORA}.train_mlp=false {LORA}.train_attn=false", "train_attn"),
        ("gpu", f"{LORA}.rank=8 {LORA}.max_lora_rank=12", "max_lora_rank '12'"),
    ],
)
def test_a_new_key_that_cannot_work_is_refused_by_name(backends, words, phrase):
    for backend in backends.split():
        with pytest.raises(UserError, match=phrase):
            resolve(settings_of(f"backend={backend}", *words.split()))


def test_a_new_key_that_only_gpus_read_is_listed_on_the_local_backend():
    given = {
        "generator.inference_engine.scale_moe_lora_rank": False,
        "trainer.log_mfu": True,
        f"{LORA}.max_lora_rank": 16,
        "trainer.step_timeout_s": 3600,
        "trainer.weight_sync_timeout_s": 1800,
    }
    words = [f"{key}={value}" for key, value in given.items()]
    local, on_gpus = (settings_of(f"backend={backend}", *words) for backend in ("local", "gpu"))
    assert (unused_keys(local), unused_keys(on_gpus)) == (list(given), [])
    assert (resolve(local).trainer.log_mfu, resolve(local).trainer.step_timeout_s) == (False, None)
    assert {key: reading(resolve(on_gpus))(key) for key in given} == given


def test_vllms_limit_follows_the_rank_unless_the_user_wrote_it(home):
    for words, expected in (([], 32), ([f"{LORA}.max_lora_rank=64"], 64)):
        first = settings_of(*WORDS, f"{LORA}.rank=4", *words)
        (home / "saved.yaml").write_text(first.heading() + as_yaml(resolve(first)))
        lora = resolve(settings_of(f"{LORA}.rank=20", file="saved.yaml")).trainer.policy.model.lora
        assert lora.max_lora_rank == expected


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["dppo", "reinforce"])
def test_the_new_default_and_the_new_loss_train_on_the_local_backend(skyvf, home, tiny_model, scenarios, loss):
    words = [f"{A}.policy_loss_type={loss}", f"{A}.loss_reduction=prompt_mean", f"{A}.grpo_norm_by_std=false"]
    result = skyvf("train", "scenarios", "run_dir=run", *quick(tiny_model), *words)
    assert result.returncode == 0, result.stderr
    assert 0 < metrics(home / "run")[1]["policy/grad_norm"] < math.inf
