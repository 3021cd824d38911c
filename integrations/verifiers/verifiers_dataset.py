#!/usr/bin/env python3
"""Export an environment's tasks to Parquet: `verifiers_dataset.py --env_id ENV_ID [--output_dir DIR] ...`."""

import importlib.util
import os
import sys
from pathlib import Path

if __name__ == "__main__":
    if importlib.util.find_spec("skyrl_verifiers") is None:
        # This is not the project's Python. The script finds that one.
        os.execvp("bash", ["bash", str(Path(__file__).resolve().with_name("prepare_dataset.sh")), *sys.argv[1:]])

    from skyrl_verifiers.cli.scripts import prepare

    sys.exit(prepare(sys.argv[1:]))
