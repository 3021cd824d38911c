"""A LongRoPE model, such as Phi-4-mini, encodes all positions anew once a sequence passes its original window."""

import asyncio

import pytest
import torch
from test_local_engine import CPU, LLAMA_LIKE
from test_local_turns import check, turn
from transformers import AutoModelForCausalLM, Phi3Config

from skyrl_verifiers.backends.local.backend import load_engine
from skyrl_verifiers.backends.local.network import LanguageModel
from skyrl_verifiers.config.architecture import fitted_to_models
from skyrl_verifiers.config.resolve import resolve
from skyrl_verifiers.config.settings import compose_settings
from skyrl_verifiers.errors import UserError

pytestmark = pytest.mark.usefixtures("home")
ARGUMENTS = "generator.inference_engine.engine_init_kwargs"
SHORT, LONG = [1.0] * 4, [4.0] * 4


def phi(short_factor):
    rope = {"rope_type": "longrope", "rope_theta": 100.0, "short_factor": short_factor, "long_factor": LONG}
    lengths = {"original_max_position_embeddings": 16, "max_position_embeddings": 64}
    return Phi3Config(**LLAMA_LIKE, **lengths, rope_parameters=rope, pad_token_id=0)


def settings_with(*overrides):
    return compose_settings("some-env", None, None, [], ["run_dir=run", *overrides])


@pytest.mark.parametrize(("short_factor", "window"), [(SHORT, 16), (LONG, 64)])
async def test_replies_up_to_the_window_have_the_logprobs_of_a_plain_pass(short_factor, window, tokenizer):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(phi(short_factor))
    engine = load_engine(resolve(settings_with("backend=local")), tokenizer, LanguageModel(model, CPU))
    first = list(range(1, 7))
    second = first + (await turn(engine, "one", first))[0] + [1, 2, 3]
    long, short = await asyncio.gather(turn(engine, "one", second, max_tokens=99), turn(engine, "two", first))
    check(model, second, *long)
    check(model, first, *short)
    assert len(second + long[0]) == window


def test_vllm_gets_the_window_in_which_it_agrees_with_the_trainer(tmp_path):
    def arguments(short_factor, *overrides):
        phi(short_factor).save_pretrained(tmp_path)
        settings = settings_with("backend=gpu", f"trainer.policy.model.path={tmp_path}", *overrides)
        return resolve(fitted_to_models(settings, resolve(settings))).generator.inference_engine.engine_init_kwargs

    assert arguments(SHORT, f"{ARGUMENTS}.swap_space=1").items() >= {"max_model_len": 16, "swap_space": 1}.items()
    assert arguments(SHORT, f"{ARGUMENTS}.max_model_len=12")["max_model_len"] == 12
    assert arguments(LONG, f"{ARGUMENTS}.max_model_len=32")["max_model_len"] == 32
    assert "max_model_len" not in arguments(LONG)
    with pytest.raises(UserError, match=r"past 16 tokens.*long_factor"):
        arguments(SHORT, f"{ARGUMENTS}.max_model_len=17")


def test_the_local_backend_refuses_a_longer_window(tokenizer):
    cfg = resolve(settings_with("backend=local", f"{ARGUMENTS}.max_model_len=17"))
    with pytest.raises(UserError, match=r"past 16 tokens.*long_factor"):
        load_engine(cfg, tokenizer, LanguageModel(AutoModelForCausalLM.from_config(phi(SHORT)), CPU))
