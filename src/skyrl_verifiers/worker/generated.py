"""`Dataset.from_generator` caches its rows under the generator's code, and so misses an edit to a file that it reads."""

import sys
import tempfile
from typing import Any


def generate_datasets_anew() -> None:
    """Call it once the environment is imported. Classic Verifiers has imported `datasets` by then."""
    if (datasets := sys.modules.get("datasets")) is None:
        return
    cached = datasets.Dataset.from_generator

    def anew(
        generator: Any, features: Any = None, cache_dir: Any = None, keep_in_memory: Any = None, **more: Any
    ) -> Any:
        with tempfile.TemporaryDirectory() as folder:
            return cached(generator, features, cache_dir=folder, keep_in_memory=True, **more)

    datasets.Dataset.from_generator = staticmethod(anew)
