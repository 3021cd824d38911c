"""What RL alone learns of `guess-number`: `uv run python benchmarks/feedback.py FOLDER [SEED ...]`.

First the recipe runs as it is, and then a shorter run with each estimator. The runs stay in FOLDER, and a finished one
is not repeated.
"""

import json
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
from baselines import read_tasks
from methods import cell
from sokoban_cpu import Result, read_result, train

RECIPE, GUESSES, CANDIDATES, SHORT = "guess_number_cpu", 4, 7, 40
ESTIMATOR = "trainer.algorithm.advantage_estimator"
CRITIC = ["trainer.critic.optimizer_config.lr=3e-3", "trainer.critic.optimizer_config.adam_betas=[0.5, 0.95]"]
# These whiten their advantages, which makes them about twice as large, so the entropy's weight grows with them.
WHITENED = ["trainer.algorithm.entropy_loss_coef=0.14"]
METHODS = {"grpo": [], "gae": CRITIC + WHITENED, "turn_grpo": [], "gigpo": [], "bilevel_gae": CRITIC + WHITENED}


def by_list(solved: np.ndarray) -> np.ndarray:
    """The tasks of one list share their first guess, so the lists are the sample. They lie side by side."""
    return solved.reshape(-1, CANDIDATES).mean(-1)


def print_seeds(results: dict[str, Result], against: np.ndarray | None = None) -> None:
    """A row for each seed, and their mean. The gain is over each run's own start, unless `against` is given."""
    for name, own in ({seed: [one] for seed, one in results.items()} | {"Mean": list(results.values())}).items():
        before, after = np.array([one.before for one in own]), np.array([one.after for one in own])
        gain = cell(after, before if against is None else against)
        wall, cpu = np.mean([(one.wall_seconds, one.cpu_seconds) for one in own], 0)
        print(f"| {name} | {before.mean():.1%} | {after.mean():.1%} | {gain} | {wall:.0f} s | {cpu:.0f} s |")


def whole_runs(folder: Path, seeds: list[str]) -> None:
    for seed in seeds:
        train(RECIPE, folder / seed, f"trainer.seed={seed}")
    tasks = read_tasks(folder / seeds[0] / "data" / "validation.parquet")
    secrets = [json.loads(task.payload)["secret"] for task in tasks]
    fixed = by_list(np.isin(secrets, [number for number, _ in Counter(secrets).most_common(GUESSES)]))
    print(f"The best fixed sequence in hindsight wins {fixed.mean():.1%} of {len(tasks)} tasks.\n")
    print("| Seed | Before | After RL | Over the best fixed sequence | Time | CPU time |\n" + "|---" * 6 + "|")
    results = {seed: read_result(folder / seed, tasks) for seed in seeds}
    lists = {seed: replace(one, before=by_list(one.before), after=by_list(one.after)) for seed, one in results.items()}
    print_seeds(lists, fixed[None])


def short_runs(folder: Path, seeds: list[str]) -> None:
    length = f"trainer.max_training_steps={SHORT}", f"trainer.eval_interval={SHORT}", "trainer.ckpt_interval=-1"
    for seed in seeds:
        for name, overrides in METHODS.items():
            train(RECIPE, folder / f"{name}-{seed}", f"{ESTIMATOR}={name}", f"trainer.seed={seed}", *length, *overrides)
    tasks = read_tasks(folder / f"grpo-{seeds[0]}" / "data" / "validation.parquet")
    results = {name: [read_result(folder / f"{name}-{seed}", tasks) for seed in seeds] for name in METHODS}
    solved = {name: np.array([by_list(one.after) for one in own]) for name, own in results.items()}
    print("\n| Estimator | Won | Each seed | Over GRPO | CPU time |\n" + "|---" * 5 + "|")
    for name, won in solved.items():
        each, against = ", ".join(f"{one:.0%}" for one in won.mean(1)), cell(won, solved["grpo"]) * (name != "grpo")
        cpu = np.mean([one.cpu_seconds for one in results[name]])
        print(f"| `{name}` | {won.mean():.1%} | {each} | {against} | {cpu:.0f} s |", flush=True)


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    for part in whole_runs, short_runs:
        part(Path(sys.argv[1]).resolve(), sys.argv[2:] or ["4", "5", "6"])
