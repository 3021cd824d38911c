"""Losses, the filter and curricula, at one budget of rollouts: `uv run python benchmarks/methods.py FOLDER [SEED ...]`.

Every run starts from one warm start of the recipe `sokoban_one_turn`. The runs stay in FOLDER, and a finished one is
not repeated. It ends with a table, and draws `FOLDER/methods.png`.
"""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from skyrl_verifiers.cli.main import main as skyvf
from skyrl_verifiers.runs.folder import RunFolder
from skyrl_verifiers.runs.rollouts import read_rollouts

BOARDS, TASKS, SAMPLES, STEPS = 1000, 16, 8, 48
BUDGET = STEPS * TASKS * SAMPLES
BASELINE = "curriculum=random"
# Four updates a batch, so that the losses differ.
LOSSES = {
    f"algo={name}": [f"trainer.policy_mini_batch_size={TASKS // 2}"]
    for name in ("vanilla", "ppo", "tis", "topr", "cispo", "kimi15")
}
METHODS = {BASELINE: [], **{f"curriculum={name}": [] for name in ("sfl", "plr", "accel")}, "filter=std": [], **LOSSES}
RESAMPLES = 4000


def train(run: Path, *overrides: str) -> RunFolder:
    if RunFolder(run).status() != "finished":
        shutil.rmtree(run, ignore_errors=True)
        common = ["backend=local", f"env.args.num_eval={BOARDS}", f"env.data_dir={run.parent}/data", f"run_dir={run}"]
        if status := skyvf(["train", "--config-name", "sokoban_one_turn", *common, *overrides]):
            sys.exit(status)
    return RunFolder(run)


def solved(run: RunFolder, step: int) -> np.ndarray:
    rows = sorted(read_rollouts(run.rollouts, step, "eval"), key=lambda row: row["task_id"])
    return np.array([json.loads(row["metrics"])["success"] for row in rows])


def steps_of(method: str, uniform_steps: int) -> int:
    """A third of SFL's rollouts go on scouting."""
    return uniform_steps * 2 // 3 if method == "curriculum=sfl" else uniform_steps


def rollouts_spent(run: RunFolder) -> np.ndarray:
    """By the end of each step, scouting included."""
    rows = [row for row in run.read_metrics() if row["step"]]
    return np.cumsum([row["rollout/num_episodes"] + row.get("curriculum/scouting_rollouts", 0) for row in rows])


def measure(folder: Path, start: RunFolder, method: str, seed: str) -> np.ndarray:
    """Which boards are solved after half of the budget, and after all of it."""
    steps = steps_of(method, STEPS)
    run = train(
        folder / f"{method.replace('=', '-')}-{seed}",
        *(method, *METHODS[method], f"trainer.seed={seed}", f"trainer.policy.model.path={start.path}/warm_start"),
        *("warm_start.steps=0", f"trainer.train_batch_size={TASKS}", f"generator.n_samples_per_prompt={SAMPLES}"),
        *(f"trainer.max_training_steps={steps}", f"trainer.eval_interval={steps // 2}"),
        *("trainer.eval_before_train=false", "trainer.ckpt_interval=-1"),
    )
    spent = rollouts_spent(run)
    if (spent[steps // 2 - 1], spent[-1]) != (BUDGET // 2, BUDGET):
        sys.exit(f"{run.path} spent {spent[-1]} rollouts, and the budget is {BUDGET}.")
    return np.array([solved(run, steps // 2), solved(run, steps)])


def difference(ours: np.ndarray, theirs: np.ndarray) -> tuple[float, float, float]:
    """In points, with a 95% interval. Both are [seeds, boards], and the bootstrap redraws seeds and boards."""
    rng, means = np.random.default_rng(0), []
    for _ in range(RESAMPLES):
        first, second = (runs[rng.integers(len(runs), size=len(runs))].mean(0) for runs in (ours, theirs))
        means.append((first - second)[rng.integers(len(first), size=len(first))].mean())
    low, high = 100 * np.percentile(means, [2.5, 97.5])
    return 100 * (ours.mean() - theirs.mean()), low, high


def cell(ours: np.ndarray, theirs: np.ndarray) -> str:
    return "{:+.1f} ({:+.1f} to {:+.1f})".format(*difference(ours, theirs))


def report(results: dict[str, np.ndarray], before: np.ndarray) -> None:
    uniform = results[BASELINE][:, 1]
    print(f"The warm start solves {before.mean():.1%} of {before.size} boards.\n")
    print("| Method | Half | End | Gain | Over uniform's end | Half, over uniform's end |\n" + "|---" * 6 + "|")
    for method, runs in results.items():
        half, end = runs[:, 0], runs[:, 1]
        against = "" if method == BASELINE else cell(end, uniform)
        figures = f"{half.mean():.1%} | {end.mean():.1%} | {cell(end, before)} | {against} | {cell(half, uniform)}"
        print(f"| `{method}` | {figures} |")


def draw(results: dict[str, np.ndarray], before: np.ndarray, path: Path) -> None:
    figure = Figure(figsize=(8, 5.2), layout="constrained")
    axes = figure.subplots()
    for column, (rollouts, colour, shift) in enumerate(((BUDGET // 2, "#9db4d6", -0.16), (BUDGET, "#1f4e96", 0.16))):
        mean, low, high = np.array([difference(runs[:, column], before) for runs in results.values()]).T
        places = np.arange(len(results)) + shift
        axes.errorbar(
            mean, places, xerr=[mean - low, high - mean], fmt="o", color=colour, label=f"{rollouts:,} rollouts"
        )
    axes.axvline(0, color="#888", linewidth=1)
    axes.axvline(100 * (results[BASELINE][:, 1].mean() - before.mean()), color="#1f4e96", linewidth=1, linestyle=":")
    axes.set_yticks(range(len(results)), list(results))
    axes.invert_yaxis()
    axes.set_xlabel("Held-out boards solved, in points over the warm start (95% intervals)")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    figure.savefig(path, dpi=130)


def main(folder: Path, seeds: list[str]) -> None:
    start = train(folder / "start", "trainer.max_training_steps=1")
    results = {method: np.array([measure(folder, start, method, seed) for seed in seeds]) for method in METHODS}
    before = solved(start, 0)[None]
    report(results, before)
    draw(results, before, folder / "methods.png")


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]).resolve(), sys.argv[2:] or ["1", "2", "3"])
