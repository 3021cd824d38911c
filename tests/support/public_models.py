"""The configs of public models, with the sizes that their publishers give, so that none has to be downloaded."""

import transformers as hf


def _sizes(layers, hidden, inner, heads, kv_heads, vocabulary, tied=False, window=32768, **more):
    return {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocabulary,
        "tie_word_embeddings": tied,
        "max_position_embeddings": window,
        **more,
    }


QWEN3 = {"window": 40960, "head_dim": 128}
ROUTED = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
SIGLIP = {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27, "num_attention_heads": 16}
MODELS = {
    "SmolLM2-135M": (hf.LlamaConfig, _sizes(30, 576, 1536, 9, 3, 49152, True, 8192)),
    "SmolLM2-360M": (hf.LlamaConfig, _sizes(32, 960, 2560, 15, 5, 49152, True, 8192)),
    "Llama-3.1-8B": (hf.LlamaConfig, _sizes(32, 4096, 14336, 32, 8, 128256, window=131072)),
    "Qwen2.5-0.5B": (hf.Qwen2Config, _sizes(24, 896, 4864, 14, 2, 151936, True)),
    "Qwen2.5-1.5B": (hf.Qwen2Config, _sizes(28, 1536, 8960, 12, 2, 151936, True)),
    "Qwen2.5-3B": (hf.Qwen2Config, _sizes(36, 2048, 11008, 16, 2, 151936, True)),
    "Qwen2.5-7B": (hf.Qwen2Config, _sizes(28, 3584, 18944, 28, 4, 152064)),
    "Qwen2.5-32B": (hf.Qwen2Config, _sizes(64, 5120, 27648, 40, 8, 152064)),
    "Qwen2.5-72B": (hf.Qwen2Config, _sizes(80, 8192, 29568, 64, 8, 152064)),
    "Qwen3-1.7B": (hf.Qwen3Config, _sizes(28, 2048, 6144, 16, 8, 151936, True, **QWEN3)),
    "Qwen3-4B": (hf.Qwen3Config, _sizes(36, 2560, 9728, 32, 8, 151936, True, **QWEN3)),
    "Qwen3-8B": (hf.Qwen3Config, _sizes(36, 4096, 12288, 32, 8, 151936, **QWEN3)),
    "Qwen3-30B-A3B": (hf.Qwen3MoeConfig, _sizes(48, 2048, 6144, 32, 4, 151936, **QWEN3, **ROUTED)),
    "Qwen1.5-MoE-A2.7B": (hf.Qwen2MoeConfig, {}),  # The class's defaults, as for the next.
    "Gemma-2-2B": (hf.Gemma2Config, {}),
    "Gemma-3-270M": (hf.Gemma3TextConfig, _sizes(18, 640, 2048, 4, 1, 262144, True, sliding_window=512)),
    "Gemma-3-4B": (
        hf.Gemma3Config,
        {
            "text_config": _sizes(34, 2560, 10240, 8, 4, 262208, True, 131072, sliding_window=1024),
            "vision_config": SIGLIP | {"image_size": 896, "patch_size": 14, "vision_use_head": False},
        },
    ),
    "gpt-oss-20b": (hf.GptOssConfig, {"num_hidden_layers": 24, "num_local_experts": 32}),
}


def public_config(name):
    kind, sizes = MODELS[name]
    return kind(**sizes)
