"""A real model whose replies are known in law, and the environment that it plays."""

import json
import math

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from skyrl_verifiers.data.schema import ExportedTask, write_tasks
from skyrl_verifiers.environments.install import ensure_installed
from skyrl_verifiers.environments.store import Store
from skyrl_verifiers.reporter import Reporter
from support.packages import ROOT

WIDTH = 8
END = "<|im_end|>"
CHANCES = {" red": 0.3, " green": 0.22, " blue": 0.22, END: 0.26}


def save_babbler(folder, tokenizer, chances=CHANCES):
    """A Llama that draws each token by `chances`, whatever came before."""
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=WIDTH,
        intermediate_size=WIDTH,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=2048,
        eos_token_id=tokenizer.eos_token_id,
    )
    model = LlamaForCausalLM(config)
    with torch.no_grad():
        model.model.embed_tokens.weight.fill_(1.0)
        model.model.layers[0].self_attn.o_proj.weight.zero_()
        model.model.layers[0].mlp.down_proj.weight.zero_()
        model.lm_head.weight.fill_(-50 / WIDTH)
        for text, chance in chances.items():
            (token,) = tokenizer.encode(text)
            model.lm_head.weight[token] = math.log(chance) / WIDTH
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def write_flawed(folder, environment, flaw="healthy", numbers=range(40)):
    """A file of the environment's tasks, under the flaw's name. It saves the two workers of an export."""
    tasks = []
    for number in numbers:
        answer = ("red", "green", "blue")[number % 3]
        data = {"prompt": f"Task {number}: say a word, then {answer}.", "answer": answer, "flaw": flaw}
        tasks.append(ExportedTask([{"role": "user", "content": data["prompt"]}], f"{flaw} {number}", json.dumps(data)))
    path = folder / f"{flaw.replace(' ', '-')}.parquet"
    write_tasks(path, tasks, environment.id, flaw, {})
    return str(path)


@pytest.fixture(scope="session")
def babbler(tmp_path_factory, tokenizer):
    return save_babbler(tmp_path_factory.mktemp("babbler"), tokenizer)


@pytest.fixture(scope="session")
def flaws(shared_store):
    return ensure_installed(Store(), str(ROOT / "tests/envs/flaws"), Reporter())
