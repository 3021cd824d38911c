"""YAML as config is written in it. PyYAML follows YAML 1.1, whose numbers are not always what a person means."""

import re
from collections.abc import Iterator
from typing import Any

import yaml

from skyrl_verifiers.config.keys import key_types

TEXT, INTEGER, FLOAT, DATE = (f"tag:yaml.org,2002:{kind}" for kind in ("str", "int", "float", "timestamp"))
EXPONENT = re.compile(r"[-+]?[0-9][0-9_]*(\.[0-9_]*)?[eE][-+]?[0-9]+")
PADDED = re.compile(r"[-+]?0[0-9]+")
CURLY_QUOTED = re.compile("[\u201c\u2018][^\u201c\u201d\u2018\u2019]*[\u201d\u2019]")


def value_of(root: yaml.Node | None, key: str = "") -> Any:
    """The value of what `yaml.compose` gave. Raises a `MarkedYAMLError`, which has the line."""
    if root is None:
        return None
    for name, node, _ in walk(root, key, root.start_mark):
        if isinstance(node, yaml.ScalarNode) and not node.style:
            _settle_type(name, node)
    return yaml.constructor.SafeConstructor().construct_document(root)


def walk(node: yaml.Node, key: str, mark: yaml.Mark) -> Iterator[tuple[str, yaml.Node, yaml.Mark]]:
    """Every node, with its dotted key and where that key stands. The items of a list share its key."""
    yield key, node, mark
    if isinstance(node, yaml.SequenceNode):
        for item in node.value:
            yield from walk(item, key, item.start_mark)
    elif isinstance(node, yaml.MappingNode):
        seen = set()
        for name, child in node.value:
            if str(name.value) in seen and name.tag == TEXT:  # PyYAML would take the last one, without a word.
                raise yaml.MarkedYAMLError(problem=f"found duplicate key {name.value}", problem_mark=name.start_mark)
            seen.add(str(name.value))
            yield from walk(child, f"{key}.{name.value}".lstrip("."), name.start_mark)


def _settle_type(key: str, node: yaml.ScalarNode) -> None:
    """To YAML 1.1, a run called 1.10 is the number 1.1, 1:30 is 90, 010 is 8, and 1e-6 is text."""
    if CURLY_QUOTED.fullmatch(node.value):
        problem = f'curly quotes would become part of the value. Write "{node.value[1:-1]}" instead'
        raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
    if EXPONENT.fullmatch(node.value):
        node.tag = FLOAT
    if node.tag not in (INTEGER, FLOAT, DATE):
        return
    if key_types().get(key) in (str, str | None) or ":" in node.value or node.tag == DATE:
        node.tag = TEXT
    elif PADDED.fullmatch(node.value):
        node.value = str(int(node.value))
