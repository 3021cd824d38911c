"""Tiny random vision models, each with its family's real chat template, and a plain pass of transformers over them."""

import io
import random
from dataclasses import replace

import PIL.Image
import torch
import transformers as hf
from transformers.models.gemma3.image_processing_pil_gemma3 import Gemma3ImageProcessorPil
from transformers.models.gemma4.image_processing_pil_gemma4 import Gemma4ImageProcessorPil
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from skyrl_verifiers.images import data_url
from support.chat_families import FAMILIES, Family
from support.families import EYE, GEMMA3, QWEN35, SMALL

QWEN_TOKENS = " <|vision_start|> <|vision_end|> <|image_pad|> <|video_pad|>"
SMOL_TOKENS = "<end_of_utterance> <fake_token_around_image> <global-img> <image>"


def _with(name, more, **changes):
    return replace(FAMILIES[name], special=FAMILIES[name].special + more, **changes)


CHATS = {
    "qwen2.5-vl": _with("qwen2.5", QWEN_TOKENS, template="qwen2_5_vl"),
    "qwen3-vl": _with("qwen3", QWEN_TOKENS, template="qwen3_vl"),
    "qwen3-vl-moe": _with("qwen3", QWEN_TOKENS, template="qwen3_vl"),
    "qwen3.5": _with("qwen3.5", QWEN_TOKENS),
    "gemma3": _with("gemma3", " <start_of_image> <end_of_image> <image_soft_token>"),
    "gemma4": _with("gemma4", " <|image> <image|> <|image|>", template="gemma4_v10"),
    "smolvlm": Family("", "smolvlm_v2", "", SMOL_TOKENS, "<end_of_utterance>"),
}


def picture(seed, size=(64, 96)):
    return PIL.Image.frombytes("RGB", size, random.Random(seed).randbytes(3 * size[0] * size[1]))


def file_of(image, kind="png", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def part(image, kind="png"):
    return {"type": "image_url", "image_url": {"url": data_url(file_of(image, kind), kind)}}


def image_processor(name):
    if name.startswith("qwen"):
        return Qwen2VLImageProcessorPil(patch_size=16, size={"shortest_edge": 32 * 32, "longest_edge": 128 * 128})
    return {
        "gemma3": lambda: Gemma3ImageProcessorPil(size={"height": 32, "width": 32}),
        "gemma4": lambda: Gemma4ImageProcessorPil(patch_size=4, max_soft_tokens=70, pooling_kernel_size=2),
        "smolvlm": lambda: Idefics3ImageProcessorPil(
            size={"longest_edge": 64}, max_image_size={"longest_edge": 32}, do_image_splitting=False
        ),
    }[name]()


def _config(name, tokenizer, window):
    number = tokenizer.convert_tokens_to_ids
    text = SMALL | {"vocab_size": len(tokenizer), "max_position_embeddings": window, "pad_token_id": 0}
    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}}
    tower = EYE | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32, "initializer_range": 0.2}
    if name.startswith("qwen"):
        tower = EYE | {"depth": 2, "num_heads": 2, "out_hidden_size": 32, "patch_size": 16, "initializer_range": 0.2}
        ids = {"image_token_id": number("<|image_pad|>"), "video_token_id": number("<|video_pad|>")}
        kind, more, more_tower = {
            "qwen2.5-vl": (hf.Qwen2_5_VLConfig, {}, {"fullatt_block_indexes": [1], "window_size": 64}),
            "qwen3-vl": (hf.Qwen3VLConfig, {}, {"deepstack_visual_indexes": [0]}),
            "qwen3-vl-moe": (
                hf.Qwen3VLMoeConfig,
                {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
                {"deepstack_visual_indexes": [0]},
            ),
            "qwen3.5": (hf.Qwen3_5Config, QWEN35 | {"head_dim": 32}, {}),
        }[name]
        return kind(text_config=text | rope | more, vision_config=tower | more_tower, **ids)
    if name == "gemma3":
        ids = {"image_token_index": number("<image_soft_token>"), "initializer_range": 0.2}
        return hf.Gemma3Config(text_config=text | GEMMA3, vision_config=tower, mm_tokens_per_image=4, **ids)
    if name == "gemma4":
        text |= {"layer_types": GEMMA3["layer_types"], "sliding_window": 128, "use_bidirectional_attention": "vision"}
        text |= {"global_head_dim": 8, "hidden_size_per_layer_input": 0}
        tower |= {"num_key_value_heads": 2, "head_dim": 8, "patch_size": 4, "pooling_kernel_size": 2}
        return hf.Gemma4Config(text_config=text, vision_config=tower, image_token_id=number("<|image|>"))
    ids = {"image_token_id": number("<image>"), "pad_token_id": 0}
    return hf.Idefics3Config(text_config=text, vision_config=tower | {"patch_size": 8}, scale_factor=2, **ids)


def save_vision_model(name, folder, base, window=1024):
    folder.mkdir(parents=True, exist_ok=True)
    CHATS[name].save(base, folder)
    ends = hf.GenerationConfig.from_pretrained(folder)
    torch.manual_seed(0)
    model = hf.AutoModelForImageTextToText.from_config(_config(name, CHATS[name].tokenizer(base), window))
    for weight in (weight for key, weight in model.named_parameters() if key.endswith("mm_input_projection_weight")):
        torch.nn.init.normal_(weight, std=0.2)  # Gemma 3 starts it at zero, and would see nothing.
    model.generation_config = ends
    model.save_pretrained(folder)
    image_processor(name).save_pretrained(folder)
    return str(folder)


@torch.no_grad()
def plain_logprobs(name, model, ids, pictures, temperature=1.0):
    """Of each token but the first. Nothing of ours takes part."""
    tokens, inputs = torch.tensor([list(map(int, ids))]), {}
    if pictures:
        inputs = dict(image_processor(name)([pictures] if name == "smolvlm" else pictures, return_tensors="pt"))
        for extra in ("num_crops", "num_soft_tokens_per_image"):
            inputs.pop(extra, None)
        if name != "smolvlm":
            inputs["token_type_ids" if name == "gemma3" else "mm_token_type_ids"] = (
                tokens == model.config.image_token_id
            ).long()
    logits = model(input_ids=tokens, **inputs, use_cache=False).logits[0, :-1]
    return (logits / temperature).log_softmax(-1)[range(len(ids) - 1), tokens[0, 1:]]
