"""Measuring and trimming what goes into the page."""

import json
import math
from collections.abc import Iterable
from typing import Any

Record = dict[str, Any]

LONGEST_LABEL = 200


def encoded(value: object) -> bytes:
    """JSON that cannot end the element that holds it. Half of a surrogate pair becomes JSON's own escape."""
    text = json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    return text.replace("<", "\\u003c").encode(errors="backslashreplace")


def size(value: object) -> int:
    """In bytes, as an item of a list."""
    return len(encoded(value)) + 1


def within[Item](items: Iterable[Item], room: int) -> list[Item]:
    """As many of the first items as fit into `room` bytes."""
    kept = []
    for item in items:
        room -= size(item)
        if room < 0:
            break
        kept.append(item)
    return kept


def label(value: object, longest: int = LONGEST_LABEL) -> str:
    text = str(value)
    return text if len(text) <= longest else f"{text[: longest - 1]}…"


def number(value: object) -> float | None:
    """To six digits. None for what is not a finite number."""
    if not isinstance(value, int | float) or not math.isfinite(value):
        return None
    return int(value) if float(value).is_integer() and abs(value) < 1e15 else float(f"{value:.6g}")
