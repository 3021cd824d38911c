"""Keys among an environment's arguments. They are given as `env:NAME`, so that no stored file ever holds one."""

import json
import os
from collections.abc import Callable
from typing import Any

from skyrl_verifiers.errors import UserError

PREFIX = "env:"
NAMES = ("api_key", "apikey", "secret_key", "access_token", "auth_token", "hf_token", "authorization")
# A shorter value is a placeholder such as "EMPTY", and may occur in a task by chance.
SHORTEST_KEY = 8


def map_keys(value: Any, change: Callable[[str, str], str], name: str = "") -> Any:
    """A copy of `value` with `change(name, text)` in place of each text that is named like a key."""
    if isinstance(value, dict):
        return {key: map_keys(item, change, str(key)) for key, item in value.items()}
    if isinstance(value, list):
        return [map_keys(item, change, name) for item in value]
    named_like_a_key = name.lower().replace("-", "_").endswith(NAMES)
    return change(name, value) if named_like_a_key and isinstance(value, str) and value else value


def check_no_keys(args: dict[str, Any]) -> None:
    def check(name: str, text: str) -> str:
        if not text.startswith(PREFIX):
            raise UserError(
                f"The argument '{name}' holds a key, which would be stored with the data. Export the key as a "
                f'variable, and give its name instead: "{PREFIX}MY_KEY".'
            )
        return text

    map_keys(args, check)


class Keys:
    """The arguments with their keys read. An environment may copy a key into its tasks, so it can be hidden again."""

    def __init__(self, args: dict[str, Any]) -> None:
        self._references: dict[str, str] = {}
        self.args: dict[str, Any] = map_keys(args, self._read)

    def hide(self, json_text: str) -> str:
        for key, reference in self._references.items():
            json_text = json_text.replace(key, reference)
        return json_text

    def reveal(self, json_text: str) -> str:
        for key, reference in self._references.items():
            json_text = json_text.replace(reference, key)
        return json_text

    def _read(self, name: str, text: str) -> str:
        variable = text.removeprefix(PREFIX)
        if variable == text:
            return text
        if not (key := os.environ.get(variable)):
            raise UserError(f"The argument '{name}' reads the variable {variable}, which is not set. Export it.")
        if len(key) >= SHORTEST_KEY:
            self._references[json.dumps(key)[1:-1]] = json.dumps(f"<{text}>")[1:-1]
        return key
