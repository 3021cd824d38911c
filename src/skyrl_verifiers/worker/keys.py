"""Secrets among an environment's arguments. They are given as `env:NAME`, so that no stored file ever holds one."""

import json
import os
import re
from functools import partial
from typing import Any

from skyrl_verifiers.errors import UserError
from skyrl_verifiers.secrets import (
    HIDDEN,
    PLAIN_VALUE,
    REFERENCE,
    is_secret,
    is_secret_variable,
    known_secrets,
    map_texts,
    named_texts,
    remember,
    secrets_among,
)

STRING = re.compile(r'"(?:[^"\\]|\\.)*"')
NAMES_A_KEY = re.compile(r"(key|token|secret|password)_(var|variable|env|env_var)$", re.IGNORECASE)
MASK = re.compile(rf"<{REFERENCE}(\w+)>")


def check_no_keys(args: dict[str, Any]) -> None:
    exported = [value for value in known_secrets() if not PLAIN_VALUE.fullmatch(value)]
    for name, text in named_texts(args):
        if secrets_among({name: text}) or any(value in text for value in exported):
            raise UserError(
                f"The argument '{name}' holds a key or a password, which would be stored with the data. Export the "
                f'whole value as a variable, and give its name instead: "{REFERENCE}MY_KEY".'
            )


def with_keys_exported(settings: Any) -> Any:
    """A stored run's settings, with each key that they spell out moved into a variable of this process."""

    def export(name: str, text: str) -> str:
        if not secrets_among({name: text}):
            return text
        variable = re.sub(r"\W", "_", name).upper()
        os.environ[variable] = text
        return REFERENCE + variable

    return map_texts(settings, export)


def variable_of(name: str, text: str) -> str | None:
    """The variable that an argument stands for. A text such as "env:prod" is only that, under an ordinary name."""
    variable = text.removeprefix(REFERENCE)
    named = variable != text and (re.fullmatch(r"[A-Z_][A-Z0-9_]*", variable) or is_secret(name, text))
    return variable if named else None


def key_variables(args: dict[str, Any]) -> list[str]:
    names = (
        text if NAMES_A_KEY.search(name) and text.isidentifier() else variable_of(name, text)
        for name, text in named_texts(args)
    )
    return [name for name in names if name]


def remember_keys(args: dict[str, Any]) -> None:
    for variable in key_variables(args):
        remember(os.environ.get(variable, ""), variable)
    for value in secrets_among(args):  # Data that was prepared earlier may spell one out.
        remember(value)


class Keys:
    """The arguments with their keys read. A key that the environment copies into a task is stored as `<env:NAME>`."""

    def __init__(self, args: dict[str, Any]) -> None:
        self.args: dict[str, Any] = map_texts(args, _read)
        remember_keys(args)
        # Only what can be put back is taken out of a task, so that the environment gets the task as it made it.
        self._masks = {_escaped(value): mask for value, mask in known_secrets().items() if mask != HIDDEN}
        self._masks |= {
            _escaped(value): f"<{REFERENCE}{name}>"
            for name, value in os.environ.items()
            if _escaped(value) not in self._masks and secrets_among(value)
        }

    def hide(self, json_text: str) -> str:
        for key in sorted(self._masks, key=len, reverse=True):
            if key in json_text:  # Only inside strings, as a password may be all digits.
                json_text = STRING.sub(partial(_replaced, key, self._masks[key]), json_text)
        return json_text

    def reveal(self, json_text: str) -> str:
        return MASK.sub(self._revealed, json_text)

    def _revealed(self, mask: re.Match[str]) -> str:
        """Other text of this form, such as SOAP's `<env:Body>`, is left as it is."""
        name = mask[1]
        if mask[0] not in self._masks.values() and not (name.isupper() and is_secret_variable(name, "a-secret-value")):
            return mask[0]
        if value := os.environ.get(name):
            return _escaped(value)
        raise UserError(f"A task holds the value of the variable {name}, which is not set. Export it.")


def _replaced(key: str, mask: str, string: re.Match[str]) -> str:
    return string[0].replace(key, mask)


def _escaped(text: str) -> str:
    return json.dumps(text)[1:-1]


def _read(name: str, text: str) -> str:
    if (variable := variable_of(name, text)) is None:
        return text
    if not (key := os.environ.get(variable)):
        raise UserError(f"The argument '{name}' reads the variable {variable}, which is not set. Export it.")
    return key
