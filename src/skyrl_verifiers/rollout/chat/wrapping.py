"""A saved chat template holds the model's own, and a record of how it was used. skyvf takes both out again."""

import json
import re
from dataclasses import asdict, dataclass, field
from importlib.resources import files
from typing import Any

from skyrl_verifiers.errors import UserError

FORMAT_VERSION = 1
RECORD = "{#- Saved by skyvf, which itself reads only this record and the macro skyvf_own: "
BEGIN = "{% macro skyvf_own(messages, tools, add_generation_prompt) %}\n"
END = '{{ "" }}{% endmacro %}\n'
# In a macro, transformers would put the assistant's mask in the wrong place. Without these tags it says it has none.
GENERATION = re.compile(r"(\{%[-+]?\s*)(end)?generation(?=\s*[-+]?%\})")


@dataclass(frozen=True)
class TemplateUse:
    arguments: dict[str, Any] = field(default_factory=dict)
    renderer: str | None = None
    append_only: bool | None = None


def wrapped(source: str, use: TemplateUse, findings: dict[str, Any]) -> str:
    """`findings` are what `saved.jinja` knows as `skyvf`."""
    record = json.dumps({"format_version": FORMAT_VERSION, **asdict(use)}).replace("#", r"\u0023")
    defaults = [
        f"{{%- set {name} = {name} if {name} is defined else {value!r} -%}}\n"
        for name, value in use.arguments.items()
        if name.isidentifier()
    ]
    # Jinja drops a template's last line break.
    own = GENERATION.sub(lambda tag: tag[1] + ("endif" if tag[2] else "if true"), re.sub(r"\r?\n\Z", "", source))
    logic = (files(__package__) / "saved.jinja").read_text(encoding="utf-8")
    return f"{RECORD}{record} -#}}\n{''.join(defaults)}{BEGIN}{own}{END}{{%- set skyvf = {findings!r} -%}}\n{logic}"


def unwrapped(template: str) -> tuple[str, TemplateUse]:
    """Any other template comes back as it is."""
    if not template.startswith(RECORD):
        return template, TemplateUse()
    head, _, rest = template.partition(" -#}\n")
    try:
        record = json.loads(head.removeprefix(RECORD))
        newer = record.pop("format_version") > FORMAT_VERSION
        found = (
            None if newer else (rest[rest.index(BEGIN) + len(BEGIN) : rest.rindex(END)] + "\n", TemplateUse(**record))
        )
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise UserError("The chat template that skyvf saved with this model is damaged. Export it again.") from error
    if found is None:
        raise UserError("The model's chat template was saved by a later release of skyrl-verifiers. Upgrade to use it.")
    return found
