"""Each figure beside its peer: `uv run --group benchmarks python benchmarks/speed [PART ...]`. Linux only.

It prints a Markdown table, and exits with status 1 if a target is missed. Run it on an idle machine.
"""

import argparse
import asyncio
import logging
import os
import sys
import tempfile
from importlib import import_module

PARTS = {
    "turns": ("rollouts", "turns"),
    "waiting": ("rollouts", "waiting"),
    "workers": ("rollouts", "workers"),
    "training": ("training", "step"),
    "scaling": ("scaling", "rollouts"),
    "export": ("scaling", "export"),
    "sandbox": ("sandboxes", "start"),
    "soak": ("soak", "soak"),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="benchmarks/speed", description=__doc__)
    parser.add_argument("parts", nargs="*", choices=list(PARTS), metavar="PART", help=", ".join(PARTS))
    parts = parser.parse_args().parts or list(PARTS)
    logging.disable(logging.INFO)
    print("| Figure | Measured | Peer | Result | Target | |\n|---|---|---|---|---|---|", flush=True)
    with tempfile.TemporaryDirectory() as store:
        os.environ |= {"SKYVF_HOME": store, "HF_HUB_DISABLE_TELEMETRY": "1", "HF_DATASETS_DISABLE_PROGRESS_BARS": "1"}
        met = [asyncio.run(getattr(import_module(module), name)()) for module, name in map(PARTS.get, parts)]
    sys.exit(not all(map(all, met)))
