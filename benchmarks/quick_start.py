"""Time the quick start and report what it learned: `uv run python benchmarks/quick_start.py [SEED ...]`.

Each seed gets an empty store and data folder, so the time includes the export. The model is downloaded only once.
The first seed also runs the longer recipe, for comparison.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil


def memory_of(process: psutil.Process) -> int:
    """The resident memory of a process and its workers together."""
    total = 0
    with suppress(psutil.Error):
        for member in [process, *process.children(recursive=True)]:
            total += member.memory_info().rss
    return total


def measure(recipe: str, seed: int, folder: Path) -> str:
    overrides = [f"trainer.seed={seed}", f"run_dir={folder}/run", f"env.data_dir={folder}/data"]
    command = [str(Path(sys.executable).with_name("skyvf")), "train", "--config-name", recipe, *overrides]
    start, peak = time.monotonic(), 0
    variables = {**os.environ, "SKYVF_HOME": str(folder / "store")}
    with (folder / "output").open("w+") as output:
        process = psutil.Popen(command, env=variables, stdout=output, stderr=subprocess.STDOUT)
        while process.poll() is None:
            peak = max(peak, memory_of(process))
            time.sleep(0.1)
    if process.returncode:
        sys.exit((folder / "output").read_text())
    seconds = time.monotonic() - start
    summary = json.loads((folder / "run" / "summary.json").read_text())
    before, after = summary["before"]["reward"], summary["after"]["reward"]
    return f"| `{recipe}` | {seed} | {before:.3f} | {after:.3f} | {seconds:.0f} s | {peak / 1e9:.1f} GB |"


if __name__ == "__main__":
    print("| Recipe | Seed | Before | After | Time | Peak memory |\n|---|---|---|---|---|---|")
    seeds = list(map(int, sys.argv[1:])) or [42, 1, 2]
    for recipe, seed in [*(("reverse_words_cpu", seed) for seed in seeds), ("reverse_words", seeds[0])]:
        with tempfile.TemporaryDirectory() as scratch:
            print(measure(recipe, seed, Path(scratch)), flush=True)
