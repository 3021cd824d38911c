"""What `skyvf train wordle` learns on one core: `uv run python benchmarks/wordle_cpu.py FOLDER [SEED ...]`.

For comparison, each seed also gets a warm start that imitates all of the oracle's guesses. The runs stay in FOLDER, and
a finished one is not repeated.
"""

import sys
from pathlib import Path

import numpy as np
from baselines import baseline_results, read_tasks
from feedback import print_seeds
from sokoban_cpu import read_result, train

RECIPE = "wordle_cpu"
ALL_TURNS = "warm_start.max_turns=null", "trainer.max_training_steps=1"


def main(folder: Path, seeds: list[str]) -> None:
    for seed in seeds:
        train(RECIPE, folder / seed, f"trainer.seed={seed}")
        train(RECIPE, folder / f"all-turns-{seed}", f"trainer.seed={seed}", *ALL_TURNS)
    tasks = read_tasks(folder / seeds[0] / "data" / "validation.parquet")
    print("| Seed | Warm start | After RL | RL's gain | Time | CPU time |\n" + "|---" * 6 + "|")
    print_seeds({seed: read_result(folder / seed, tasks) for seed in seeds})
    imitated = np.mean([read_result(folder / f"all-turns-{seed}", tasks).before for seed in seeds])
    print(f"\nOf the {len(tasks)} held-out secrets, imitating all turns wins {imitated:.1%}.")
    for name, own in baseline_results(tasks).items():
        print(f"The baseline {name} wins {np.array(own)[:, 0].mean():.1%}.")


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]).resolve(), sys.argv[2:] or ["1", "2", "3"])
