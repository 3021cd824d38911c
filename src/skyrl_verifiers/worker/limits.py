"""Hard limits, far above real use, past which input is refused before it can exhaust memory or the stack."""

from typing import Any

LARGEST_REQUEST = 256 << 20
LARGEST_TASK = 64 << 20
DEEPEST_JSON = 100
MOST_CALLS_AN_EPISODE = 10_000


def is_nested_too_deeply(value: Any) -> bool:
    level = [value]
    for _ in range(DEEPEST_JSON):
        inner = (item for outer in level for item in (outer.values() if isinstance(outer, dict) else outer))
        if not (level := [item for item in inner if isinstance(item, dict | list | tuple)]):
            return False
    return True
