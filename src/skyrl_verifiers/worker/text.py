"""Text that cannot be sent as it is."""

from typing import Any


def mended(value: Any) -> Any:
    """With a replacement character for each lone surrogate, as `surrogateescape` leaves in a file name or an output."""
    if isinstance(value, str):
        return value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    if isinstance(value, dict):
        return {mended(key): mended(item) for key, item in value.items()}
    return list(map(mended, value)) if isinstance(value, list | tuple) else value
