"""`Dataset.from_generator` caches its rows under the generator's code, and so misses an edit to a data file."""

import sys
import tempfile
from typing import Any


def generate_datasets_anew() -> None:
    """Call it once the environment is imported. Classic Verifiers has imported `datasets` by then."""
    if (datasets := sys.modules.get("datasets")) is None:
        return
    cached = datasets.Dataset.from_generator

    def anew(generator: Any, features: Any = None, *more: Any, **named: Any) -> Any:
        named = {name: value for name, value in named.items() if name not in ("cache_dir", "keep_in_memory")}
        with tempfile.TemporaryDirectory() as folder:
            return cached(generator, features, folder, True, *more[2:], **named)  # Those two, by position.

    datasets.Dataset.from_generator = staticmethod(anew)
