"""What `skyvf train wordle` learns on one core: `uv run python benchmarks/wordle_cpu.py FOLDER [SEED ...]`.

For comparison, each seed also gets a warm start that imitates all of the oracle's guesses. The runs stay in FOLDER, and
a finished one is not repeated.
"""

import sys
from pathlib import Path

import numpy as np
from baselines import baseline_results, read_tasks
from feedback import cell
from sokoban_cpu import read_result, train

RECIPE = "wordle_cpu"
ALL_TURNS = "warm_start.max_turns=null", "trainer.max_training_steps=1"


def main(folder: Path, seeds: list[str]) -> None:
    for seed in seeds:
        train(RECIPE, folder / seed, f"trainer.seed={seed}")
        train(RECIPE, folder / f"all-turns-{seed}", f"trainer.seed={seed}", *ALL_TURNS)
    tasks = read_tasks(folder / seeds[0] / "data" / "validation.parquet")
    results = {seed: [read_result(folder / seed, tasks)] for seed in seeds}
    print("| Seed | Warm start | After RL | RL's gain | Time | CPU time |\n" + "|---" * 6 + "|")
    for name, own in (results | {"Mean": [one for (one,) in results.values()]}).items():
        before, after = np.array([one.before for one in own]), np.array([one.after for one in own])
        wall, cpu = np.mean([(one.wall_seconds, one.cpu_seconds) for one in own], 0)
        times = f"{wall:.0f} s | {cpu:.0f} s"
        print(f"| {name} | {before.mean():.1%} | {after.mean():.1%} | {cell(after, before)} | {times} |")
    imitated = np.mean([read_result(folder / f"all-turns-{seed}", tasks).before for seed in seeds])
    print(f"\nOf the {len(tasks)} held-out secrets, imitating all turns wins {imitated:.1%}.")
    for name, own in baseline_results(tasks).items():
        print(f"The baseline {name} wins {np.array(own)[:, 0].mean():.1%}.")


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]).resolve(), sys.argv[2:] or ["1", "2", "3"])
