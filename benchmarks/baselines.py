"""Each game's baselines on its validation tasks: `uv run python benchmarks/baselines.py [ENV_ID ...]`."""

import sys
import tempfile
from pathlib import Path
from statistics import fmean

import pyarrow.parquet as pq

from skyrl_verifiers.cli.main import main
from skyrl_verifiers.reporter import Reporter
from skyrl_verifiers.rollout.extras import extras_of
from skyrl_verifiers.types import Task

RANDOM_ATTEMPTS = 20


def baseline_results(tasks: list[Task]) -> dict[str, list[tuple[float, float]]]:
    """Each baseline's success and reward on each task."""
    results: dict[str, list[tuple[float, float]]] = {}
    with extras_of(tasks[0], Reporter()) as extras:
        for name in extras.baselines:
            seeds = range(RANDOM_ATTEMPTS if name == "random" else 1)
            played = ([extras.play(name, task, seed) for seed in seeds] for task in tasks)
            results[name] = [
                (fmean(one.metrics["success"] for one in own), fmean(one.reward for one in own)) for own in played
            ]
    return results


def read_tasks(path: Path) -> list[Task]:
    return [Task(**row) for row in pq.read_table(path)["verifiers"].to_pylist()]


def row_for(env_id: str, folder: Path) -> str:
    if main(["prepare", env_id, "--output-dir", str(folder), "--num-train", "1"]):
        sys.exit(1)
    tasks = read_tasks(folder / "validation.parquet")
    means = ([fmean(column) for column in zip(*own, strict=True)] for own in baseline_results(tasks).values())
    return f"| {env_id} | {len(tasks)} | {' | '.join(f'{won:.1%} ({reward:.2f})' for won, reward in means)} |"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        games = sys.argv[1:] or ["sokoban", "wordle", "frozen-lake", "guess-number"]
        rows = [row_for(game, Path(scratch) / str(number)) for number, game in enumerate(games)]
    print("| Game | Tasks | Random | Fixed reply | Oracle |\n|---|---|---|---|---|", *rows, sep="\n")
