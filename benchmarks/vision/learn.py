"""Does a vision model learn from what it sees? `uv run python benchmarks/vision/learn.py FOLDER [SEED ...]`."""

import os
import sys
import time
from pathlib import Path

import skyrl_verifiers as skyvf

HERE = Path(__file__).parent


def measure(seed: int, folder: Path) -> str:
    start, used = time.monotonic(), sum(os.times()[:4])
    run = skyvf.train(HERE / "shapes", f"run_dir={folder}", f"trainer.seed={seed}", config=HERE / "shapes.yaml")
    seconds, cpu = time.monotonic() - start, sum(os.times()[:4]) - used
    shuffled = skyvf.evaluate(
        HERE / "shapes", "env.args.shuffled=true", model=folder / "model", output_dir=f"{folder}-shuffled"
    )
    rewards = run.before.reward, run.after.reward, shuffled.scores.reward.mean
    return f"| {seed} | {' | '.join(f'{reward:.1%}' for reward in rewards)} | {seconds:.0f} s | {cpu:.0f} s |"


if __name__ == "__main__":
    print("| Seed | Before | After | After, with the images shuffled | Time | CPU time |\n" + "|---" * 6 + "|")
    for given in sys.argv[2:] or ["1", "2", "3"]:
        print(measure(int(given), Path(sys.argv[1]).absolute() / given), flush=True)
