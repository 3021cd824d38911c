"""Where YAML reads a value otherwise than its writer meant it."""

import re
from typing import Any

import yaml

from skyrl_verifiers.config.errors import WrongSetting
from skyrl_verifiers.config.keys import key_types

CURLY_QUOTED = re.compile("[\u201c\u2018][^\u201c\u201d\u2018\u2019]*[\u201d\u2019]")
PADDED = re.compile(r"[-+]?0[0-9]+")


def as_meant(key: str, value: Any, node: yaml.Node | None) -> Any:
    """`value` is what YAML made of `node`."""
    if isinstance(node, yaml.MappingNode) and isinstance(value, dict):
        children = {name.value: child for name, child in node.value}
        return {
            name: as_meant(f"{key}.{name}".lstrip("."), item, children.get(str(name))) for name, item in value.items()
        }
    if isinstance(node, yaml.SequenceNode) and isinstance(value, list):
        return [as_meant(key, item, child) for item, child in zip(value, node.value, strict=True)]
    if not isinstance(node, yaml.ScalarNode) or node.style:
        return value
    if CURLY_QUOTED.fullmatch(node.value):
        raise WrongSetting(
            key, f'{key} is in curly quotes, which would become part of it. Write "{node.value[1:-1]}" instead.'
        )
    if type(value) not in (int, float):
        return value
    # To YAML, a run called 1.10 is the number 1.1, 1:30 is 90, and 010 is 8.
    if key_types().get(key) in (str, str | None) or ":" in node.value:
        return node.value
    return int(node.value) if PADDED.fullmatch(node.value) else value
