"""Every config key and its type, as `docs/update_keys.py` has written them down from the schema.

The schema imports SkyRL, which takes ten seconds. So it is this list that judges what the user wrote, and that shells
complete from. A test holds it to the schema.
"""

import typing
from functools import cache
from pathlib import Path
from typing import Any

KEY_LIST = Path(__file__).with_name("keys.txt")


def listed_keys() -> dict[str, str]:
    """Each key that holds a value, and the name of its type."""
    lines = (line.partition(": ") for line in KEY_LIST.read_text(encoding="utf-8").splitlines())
    return {key: name for key, _, name in lines}


@cache
def key_types() -> dict[str, Any]:
    names = dict(vars(typing))
    return {key: eval(name, names) for key, name in listed_keys().items()}


def type_name(annotation: Any) -> str:
    return annotation.__name__ if isinstance(annotation, type) else str(annotation).replace("typing.", "")
