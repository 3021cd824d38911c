"""Choose a syntax by trial: the right one reads back exactly what the model's own template writes."""

from typing import Any

from transformers import PreTrainedTokenizerBase

from skyrl_verifiers.errors import UserError, did_you_mean
from skyrl_verifiers.rollout.chat.control import ControlTokens
from skyrl_verifiers.rollout.chat.model_files import declared_ends
from skyrl_verifiers.rollout.chat.reading import Reader, Reply
from skyrl_verifiers.rollout.chat.syntax import SYNTAXES, THINK_TAGS, Syntax
from skyrl_verifiers.rollout.chat.template import MARK, REPLIED, TOOL, Template, call_of
from skyrl_verifiers.rollout.chat.tool_calls import ToolCall

AUTO = "auto"
CHANNELS = ("<|channel>", "<|channel|>")
THOUGHT = f"{MARK}thought"


def syntax_name(template: Template, wanted: str) -> str:
    if wanted == AUTO:
        wanted = template.use.renderer or AUTO
    if wanted != AUTO and wanted not in SYNTAXES:
        raise UserError(
            f"There is no rollout.renderer '{wanted}'.{did_you_mean(wanted, SYNTAXES)} "
            f"Give {AUTO} or one of {', '.join(SYNTAXES)}."
        )
    own_tools, thinks = template.shows_tools(), "</think>" in template.source or "<think>" in template.opening
    exact = [name for name, syntax in SYNTAXES.items() if _reads_back(syntax, template, own_tools)]
    natural = [name for name in exact if SYNTAXES[name].own_tools == own_tools]
    natural.sort(key=lambda name: SYNTAXES[name].thinks != thinks)
    if wanted in exact:
        return wanted
    if wanted != AUTO:
        fix = f"Set it to {natural[0]}." if natural else "Leave it out."
        raise UserError(f"rollout.renderer={wanted} cannot read what this model's chat template writes. {fix}")
    if natural:
        return natural[0]
    if exact:
        raise UserError(
            "This model's chat template writes tool calls in a form that cannot be read. Set "
            f"rollout.renderer={'plain-think' if thinks else 'plain'}: any tools are then described in the system "
            "message, in a form that can. Or choose another model."
        )
    raise UserError(
        f"This model's replies cannot be read: its chat template writes one as {_example(template)!r}. Choose another "
        "model, or set generator.chat_template to a template whose generation prompt leads straight to the reply."
    )


def end_ids(
    tokenizer: PreTrainedTokenizerBase, template: Template, control: ControlTokens, syntax: Syntax
) -> list[int]:
    """Every token that ends a reply."""
    declared = declared_ends(tokenizer.name_or_path)
    ends = {tokenizer.eos_token_id, closing_id(template, control), *map(control.ids.get, syntax.ends), *declared}
    return sorted(end for end in ends if end is not None)


def closing_id(template: Template, control: ControlTokens) -> int | None:
    """The token with which the template closes a reply. It need not be the tokenizer's EOS, and GLM has none."""
    match = control.pattern.match(template.closing.lstrip())
    return control.ids[match[0]] if match else None


def _reads_back(syntax: Syntax, template: Template, own_tools: bool) -> bool:
    if (syntax.own_tools and not own_tools) or any(token not in template.source for token in syntax.markup[:1]):
        return False
    if not syntax.markup and any(token in template.source for token in CHANNELS):
        return False  # The tokens that mark a thought would be dropped, and it would run into the answer.
    reader = Reader(syntax)
    closing = template.closing.strip()

    def read(message: dict[str, Any], tools: list[Any] | None) -> Reply:
        text = template.written({"role": "assistant", "content": "", **message}, tools)
        for end in filter(None, (*syntax.ends, closing)):
            text = text.partition(end)[0]
        return reader.read("", text, tools) if tools else _without_thought(reader, syntax, text)

    if read({"content": REPLIED}, None).content.strip() != REPLIED:
        return False
    if not syntax.own_tools:
        return True
    thoughtful = read({"content": REPLIED, "reasoning_content": THOUGHT, "thinking": THOUGHT}, None)
    call = ToolCall("look_up", {"word": REPLIED})
    return THOUGHT not in thoughtful.content and read({"tool_calls": [call_of(REPLIED)]}, [TOOL]).tool_calls == [call]


def _without_thought(reader: Reader, syntax: Syntax, text: str) -> Reply:
    """Think tags are understood in every syntax that has no others, whether or not they stay in the text."""
    return reader.read("", text.rpartition("</think>")[2] if syntax.thought == THINK_TAGS else text, None)


def _example(template: Template) -> str:
    return f"{template.lead}TEXT{template.closing}"
