"""A tiny model with random weights, and a tokenizer that is fitted to one environment's text."""

import os.path
import re
from collections import Counter, defaultdict
from pathlib import Path

import torch
from tokenizers import AddedToken, Tokenizer, decoders, models
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from skyrl_verifiers.config.warm_start import ScratchOptions
from skyrl_verifiers.types import Message

END = "<|end|>"
ROLES = ("system", "user", "assistant", "tool")
CHAT_TEMPLATE = (
    "{% for message in messages %}<|{{ message.role }}|>{{ message.content }}"
    "{% if message.role == 'assistant' %}<|end|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
CONTEXT_WINDOW = 8192
# A word with the space or the separator before it, a run of tags, or a line break between two equal symbols. Capitals
# and symbols stay single, so that each cell of a board is a token and its neighbours lie at fixed distances.
PIECE = re.compile(r"(?:</?\w+>)+|(?: [^\w\s]{1,2})? ?[A-Za-z][a-z]+|([^\w\s])\n\1")
NUMBER = re.compile(r"-?\d+(?:\.\d+)?")
LEAST_SHARE, MOST_PIECES = 0.01, 2000


def save_scratch_model(options: ScratchOptions, chats: list[list[Message]], seed: int, folder: Path) -> None:
    tokenizer = fit_tokenizer(chats)
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=options.hidden_size,
        intermediate_size=2 * options.hidden_size,
        num_hidden_layers=options.num_layers,
        num_attention_heads=options.num_heads,
        max_position_embeddings=CONTEXT_WINDOW,
        # The usual values suit wide models and long texts. With them a model this small is slow to start learning.
        rope_parameters={"rope_type": "default", "rope_theta": 100.0},
        initializer_range=0.5 * options.hidden_size**-0.5,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
    )
    torch.manual_seed(seed)
    LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def fit_tokenizer(chats: list[list[Message]]) -> PreTrainedTokenizerFast:
    """Characters, common words, and a token for each stretch that never varies. Any other text is spelt in bytes."""
    characters = {character for chat in chats for message in chat for character in message["content"]}
    spelt = [f"<0x{byte:02X}>" for byte in range(256)]
    vocabulary = {token: number for number, token in enumerate([*spelt, *sorted(characters)])}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges=[], byte_fallback=True))
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.add_special_tokens([END, *(f"<|{role}|>" for role in ROLES)])
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in _fixed_text(chats) + _common_pieces(chats)])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        eos_token=END,
        pad_token=END,
        chat_template=CHAT_TEMPLATE,
        model_max_length=CONTEXT_WINDOW,
    )


def _fixed_text(chats: list[list[Message]]) -> list[str]:
    """How all opening messages of a role begin and end, and all later ones. Instructions then cost one token."""
    kinds: dict[tuple[str, bool], list[str]] = defaultdict(list)
    for chat in chats:
        for index, message in enumerate(chat):
            opening = all(other["role"] != "assistant" for other in chat[: index + 1])
            kinds[message["role"], opening].append(message["content"])
    found: set[str] = set()
    for (_, opening), texts in kinds.items():
        start, end = _common_start(texts), _common_start([text[::-1] for text in texts])[::-1]
        for text in start.rstrip(" "), end:  # A space belongs to the word after it.
            # Scripted players may all take two turns, but a model will see other counts and rewards than theirs.
            found |= {text} if opening else set(NUMBER.split(text))
    return sorted(text for text in found if len(text) > 1)


def _common_start(texts: list[str]) -> str:
    return os.path.commonprefix(texts)  # noqa: RUF071 - These are not paths.


def _common_pieces(chats: list[list[Message]]) -> list[str]:
    counts = Counter(
        piece
        for chat in chats
        for piece in sorted({match[0] for message in chat for match in PIECE.finditer(message["content"])})
    )
    return sorted(piece for piece, count in counts.most_common(MOST_PIECES) if count >= LEAST_SHARE * len(chats))
