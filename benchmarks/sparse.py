"""Curricula where rewards are sparse: `uv run python benchmarks/sparse.py FOLDER [SEED ...]`.

A model that has imitated solutions of up to six moves trains on boards that need more. The runs stay in FOLDER, and a
finished one is not repeated.
"""

import json
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
from methods import cell, rollouts_spent, solved, steps_of
from sokoban_cpu import train

from skyrl_verifiers.runs.folder import RunFolder
from skyrl_verifiers.runs.rollouts import read_rollouts

RECIPE, BOARDS, TASKS, SAMPLES, STEPS, LOOKS = "sokoban_one_turn", 1000, 16, 8, 144, 6
BUDGET = STEPS * TASKS * SAMPLES
START = "env.args.max_solution_length=6", "env.args.num_eval=8", "warm_start.steps=500", "trainer.max_training_steps=1"
METHODS = {
    "random": {},
    "sfl": {"buffer_size": TASKS // 2, "scout_size": 8 * TASKS},
    "plr": {"replay_prob": 0.7, "temperature": 0.3, "staleness": 0.1},
    "accel_sparse": {},
}


def mixed_share(run: RunFolder, steps: int) -> float:
    """Of the groups that were trained on, those with both a success and a failure."""
    groups = defaultdict(set)
    for step in range(1, steps + 1):
        for row in read_rollouts(run.rollouts, step, "train"):
            groups[step, row["task_id"]].add(json.loads(row["metrics"])["success"])
    return np.mean([len(outcomes) > 1 for outcomes in groups.values()])


def measure(folder: Path, name: str, seed: str) -> tuple[np.ndarray, float]:
    """Which boards are solved at the start and after each sixth of the budget, and the share of mixed groups."""
    run, steps = RunFolder(folder / f"{name}-{seed}"), steps_of(f"curriculum={name}", STEPS)
    train(
        RECIPE,
        run.path,
        *(f"curriculum={name}", *(f"curriculum.{key}={value}" for key, value in METHODS[name].items())),
        *("env.args.min_solution_length=7", f"env.args.num_eval={BOARDS}", f"trainer.seed={seed}"),
        *(f"trainer.policy.model.path={folder}/start/warm_start", "warm_start.steps=0"),
        *(f"trainer.train_batch_size={TASKS}", f"generator.n_samples_per_prompt={SAMPLES}"),
        *(f"trainer.max_training_steps={steps}", f"trainer.eval_interval={steps // LOOKS}"),
        *("trainer.policy.optimizer_config.lr=4e-4", "trainer.ckpt_interval=-1"),
    )
    spent, looks = rollouts_spent(run), range(0, steps + 1, steps // LOOKS)
    if [spent[step - 1] for step in looks[1:]] != [BUDGET * look // LOOKS for look in range(1, LOOKS + 1)]:
        sys.exit(f"{run.path} did not spend a sixth of {BUDGET} rollouts between its evaluations.")
    return np.array([solved(run, step) for step in looks]), mixed_share(run, steps)


def main(folder: Path, seeds: list[str]) -> None:
    train(RECIPE, folder / "start", *START)
    results = {name: [measure(folder, name, seed) for seed in seeds] for name in METHODS}
    curves = {name: np.array([curve for curve, _ in own]) for name, own in results.items()}
    uniform = curves["random"][:, -1]
    print(f"The warm start solves {curves['random'][:, 0].mean():.1%} of {uniform.shape[1]} boards.\n")
    print("| Curriculum | Mixed groups | Half | Over uniform | End | Over uniform ", end="")
    print("| Rollouts to reach uniform's end |\n" + "|---" * 7 + "|")
    for name, runs in curves.items():
        half, end, mixed = runs[:, LOOKS // 2], runs[:, -1], np.mean([share for _, share in results[name]])
        reached = np.flatnonzero(runs.sum((0, 2)) >= uniform.sum())
        cells = (
            f"{mixed:.1%}",
            f"{half.mean():.1%}",
            cell(half, curves["random"][:, LOOKS // 2]) * (name != "random"),
            f"{end.mean():.1%}",
            cell(end, uniform) * (name != "random"),
            f"{reached[0] * BUDGET // LOOKS:,}" if reached.size else "Not reached",
        )
        print(f"| `{name}` | {' | '.join(cells)} |")


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]).resolve(), sys.argv[2:] or ["1", "2", "3"])
