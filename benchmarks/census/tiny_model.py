"""Small random models with a real tokenizer: a Llama, and a Qwen3-VL for environments with images."""

from dataclasses import dataclass
from pathlib import Path

import torch
from support.vision import save_vision_model
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerBase

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
WINDOW = 32768


@dataclass(frozen=True)
class TinyModel:
    folder: Path
    tokenizer: PreTrainedTokenizerBase


def tiny_vision_model(folder: Path) -> TinyModel:
    if not (folder / "preprocessor_config.json").exists():
        save_vision_model("qwen3-vl", folder, AutoTokenizer.from_pretrained(TOKENIZER), WINDOW)
    return TinyModel(folder, AutoTokenizer.from_pretrained(folder))


def tiny_model(folder: Path) -> TinyModel:
    if not (folder / "model.safetensors").exists():
        tokenizer = AutoTokenizer.from_pretrained(TOKENIZER, model_max_length=WINDOW)
        tokenizer.save_pretrained(folder)
        config = LlamaConfig(
            vocab_size=len(tokenizer),
            hidden_size=16,
            intermediate_size=32,
            num_hidden_layers=1,
            num_attention_heads=1,
            max_position_embeddings=WINDOW,
            eos_token_id=tokenizer.eos_token_id,
        )
        torch.manual_seed(0)
        LlamaForCausalLM(config).save_pretrained(folder)
    return TinyModel(folder, AutoTokenizer.from_pretrained(folder))
