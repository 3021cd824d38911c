"""How fast Sokoban's default boards are made, and that every process makes the same: `python benchmarks/boards.py`.

Each round is a new process with another hash seed. It makes whole tasks, with their prompts and the split's test.
"""

import hashlib
import os
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

COUNT, ROUNDS, TARGET = 4096, 5, 2000


def one_round() -> None:
    sys.path.insert(0, str(Path(__file__).parents[1] / "envs" / "sokoban"))
    from sokoban.config import SokobanConfig
    from sokoban.taskset import SokobanTaskset

    start = time.process_time()
    boards = [task.data.board for task in SokobanTaskset(SokobanConfig()).take(COUNT)]
    rate = len(boards) / (time.process_time() - start)
    print(rate, hashlib.sha256(" ".join(boards).encode()).hexdigest()[:16])


def main() -> None:
    rates, digests = [], set()
    for number in range(ROUNDS):
        variables = {**os.environ, "PYTHONHASHSEED": str(number)}
        rate, digest = subprocess.check_output([sys.executable, __file__, "round"], env=variables, text=True).split()
        rates.append(float(rate))
        digests.add(digest)
    print(f"{median(rates):,.0f} boards a CPU-second ({min(rates):,.0f} to {max(rates):,.0f}), target {TARGET:,}")
    print(f"{ROUNDS} processes made {len(digests)} different list(s) of {COUNT:,} boards: {' '.join(digests)}")
    sys.exit(len(digests) > 1 or median(rates) < TARGET)


if __name__ == "__main__":
    one_round() if sys.argv[1:] == ["round"] else main()
