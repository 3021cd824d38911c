"""Start a worker: `python -P launch.py`.

The package is loaded by its path. Putting its parent on `sys.path` would show the environment every library of the
trainer's virtualenv.
"""

import importlib.util
import sys
from pathlib import Path

if __name__ == "__main__":
    spec = importlib.util.spec_from_file_location("skyrl_verifiers", Path(__file__).parents[1] / "__init__.py")
    assert spec is not None and spec.loader is not None
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])

    from skyrl_verifiers.worker.main import main

    main()
