"""Tiny random models in the architectures that users bring."""

import torch
import transformers as hf

SMALL = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 512,
    "initializer_range": 0.2,
}
QWEN35 = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
GEMMA3 = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 8, "query_pre_attn_scalar": 8}
EYE = {"hidden_size": 16, "intermediate_size": 16}
FAMILIES = ("llama", "qwen3", "qwen3.5", "qwen3.5 with vision", "gemma3", "gemma3 with vision", "gpt-oss")


def family_config(name, vocabulary=128, **changes):
    text = SMALL | {"vocab_size": vocabulary} | changes
    return {
        "llama": lambda: hf.LlamaConfig(**text),
        "qwen3": lambda: hf.Qwen3Config(**text, tie_word_embeddings=True),
        "qwen3.5": lambda: hf.Qwen3_5TextConfig(**text, **QWEN35),
        "qwen3.5 with vision": lambda: hf.Qwen3_5Config(
            text_config=text | QWEN35, vision_config=EYE | {"depth": 1, "num_heads": 2, "out_hidden_size": 32}
        ),
        "gemma3": lambda: hf.Gemma3TextConfig(**text, **GEMMA3),
        "gemma3 with vision": lambda: hf.Gemma3Config(
            text_config=text | GEMMA3,
            vision_config=EYE | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32},
            mm_tokens_per_image=4,
            initializer_range=0.2,
        ),
        "gpt-oss": lambda: hf.GptOssConfig(**text, num_local_experts=4, num_experts_per_tok=2, sliding_window=8),
    }[name]()


def save_family(name, folder, vocabulary=128, **changes):
    torch.manual_seed(0)
    kind = hf.AutoModelForImageTextToText if "vision" in name else hf.AutoModelForCausalLM
    kind.from_config(family_config(name, vocabulary, **changes)).save_pretrained(folder)
    return str(folder)


@torch.no_grad()
def logprobs_of(model, ids, temperature=1.0):
    """Of each token but the first, from a plain pass over that sequence alone."""
    logits = model(torch.tensor([ids]), use_cache=False).logits[0, :-1]
    return (logits / temperature).log_softmax(-1)[range(len(ids) - 1), ids[1:]]
