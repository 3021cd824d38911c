"""Model families: the real chat template that TRL ships, on a real tokenizer with the family's control tokens added."""

import copy
import json
from dataclasses import dataclass
from importlib.metadata import distribution

from tokenizers import AddedToken
from transformers import PreTrainedTokenizerFast

QWEN = "<|im_end|> <|endoftext|> <|im_start|>"
THINKING_AND_TOOLS = "<think> </think> <tool_call> </tool_call> <tool_response> </tool_response>"


@dataclass(frozen=True)
class Family:
    name: str
    template: str
    renderer: str
    special: str
    """The first is the tokenizer's EOS."""
    ends: str
    """Those of generation_config.json."""
    unflagged: str = ""
    """Added tokens that are not flagged special."""
    bos: str | None = None

    def tokenizer(self, base):
        backend = copy.deepcopy(base.backend_tokenizer)
        backend.add_special_tokens(self.special.split())
        backend.add_tokens([AddedToken(text, normalized=False) for text in self.unflagged.split()])
        return PreTrainedTokenizerFast(
            tokenizer_object=backend,
            eos_token=self.special.split()[0],
            bos_token=self.bos,
            chat_template=template_named(self.template),
        )

    def save(self, base, folder):
        tokenizer = self.tokenizer(base)
        tokenizer.save_pretrained(folder)
        (folder / "config.json").write_text("{}")
        ends = tokenizer.convert_tokens_to_ids(self.ends.split())
        (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": ends}))


def template_named(name):
    return distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja").read_text()


QWEN_ENDS = "<|im_end|> <|endoftext|>"
GLM = {
    "special": "<|endoftext|> [gMASK] <sop> <|system|> <|user|> <|assistant|> <|observation|>",
    "ends": "<|endoftext|> <|user|> <|observation|>",
    "unflagged": f"{THINKING_AND_TOOLS} <arg_key> </arg_key> <arg_value> </arg_value>",
}
FAMILIES = {
    "qwen2.5": Family("Qwen/Qwen2.5-7B-Instruct", "qwen2_5", "qwen2.5", QWEN, QWEN_ENDS, "<tool_call> </tool_call>"),
    "qwen3": Family("Qwen/Qwen3-8B", "qwen3", "qwen3", QWEN, QWEN_ENDS, THINKING_AND_TOOLS),
    "qwen3.5": Family("Qwen/Qwen3.5-9B", "qwen3_5_think", "qwen3.5", QWEN, QWEN_ENDS, THINKING_AND_TOOLS),
    "llama3.1": Family(
        "meta-llama/Llama-3.1-8B-Instruct",
        "llama3_1",
        "llama-3",
        "<|eot_id|> <|begin_of_text|> <|end_of_text|> <|start_header_id|> <|end_header_id|> <|eom_id|> <|python_tag|>",
        "<|end_of_text|> <|eom_id|> <|eot_id|>",
        bos="<|begin_of_text|>",
    ),
    "gemma3": Family(
        "google/gemma-3-4b-it",
        "gemma3",
        "plain",
        "<eos> <bos> <start_of_turn> <end_of_turn>",
        "<eos> <end_of_turn>",
        "<table> </table>",
        bos="<bos>",
    ),
    "glm4.5": Family("zai-org/GLM-4.5-Air", "glm4moe", "glm", **GLM),
    "glm5": Family("zai-org/GLM-5", "glm5", "glm", **GLM),
    "gpt-oss": Family(
        "openai/gpt-oss-20b",
        "gptoss",
        "gpt-oss",
        "<|return|> <|endoftext|> <|start|> <|end|> <|message|> <|channel|> <|constrain|> <|call|>",
        "<|return|> <|endoftext|> <|call|>",
    ),
    "gemma4": Family(
        "google/gemma-4-31B-it",
        "gemma4",
        "gemma4",
        '<eos> <bos> <|turn> <turn|> <|tool> <tool|> <|tool_call> <tool_call|> <|tool_response> <tool_response|> <|"|> '
        "<|channel> <channel|> <|think|>",
        "<eos> <turn|> <|tool_response>",
        bos="<bos>",
    ),
}
