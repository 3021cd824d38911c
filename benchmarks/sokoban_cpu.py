"""What a Sokoban recipe learns on one core: `uv run python benchmarks/sokoban_cpu.py RECIPE FOLDER [SEED ...]`.

The runs stay in FOLDER, and a finished one is not repeated. They differ from the recipe only in having more validation
boards. A last, short run has no warm start, to score the model as it is made.
"""

import json
import os
import resource
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from baselines import baseline_results, read_tasks

from skyrl_verifiers.runs.rollouts import read_rollouts
from skyrl_verifiers.types import Task

sys.path.insert(0, str(Path(__file__).parents[1] / "envs" / "sokoban"))
from sokoban.board import ACTIONS, Board

BOARDS, FEW_BOARDS, BUDGET = 1000, 100, 10
BANDS = ((1, 2), (3, 4), (5, 6), (7, 8), (9, 10))


@dataclass(frozen=True)
class Result:
    before: np.ndarray
    after: np.ndarray
    wall_seconds: float
    cpu_seconds: float


def train(recipe: str, run: Path, *overrides: str) -> None:
    if (run / "time.json").exists():
        return

    def clocks() -> np.ndarray:
        return np.array([time.monotonic(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])])

    command = [
        str(Path(sys.executable).with_name("skyvf")),
        "train",
        "--config-name",
        recipe,
        "backend=local",
        f"run_dir={run}",
    ]
    start = clocks()
    variables = {**os.environ, "OMP_NUM_THREADS": "1"}
    subprocess.run([*command, f"env.data_dir={run}/data", *overrides], env=variables, stdout=sys.stderr, check=True)
    (run / "time.json").write_text(json.dumps((clocks() - start).tolist()))


def read_result(run: Path, tasks: list[Task], most_turns: float = np.inf) -> Result:
    def solved(step: int) -> np.ndarray:
        rows = {row["task_id"]: row for row in read_rollouts(run / "rollouts", step, "eval")}
        played = (rows[task.task_id] for task in tasks)
        return np.array([json.loads(row["metrics"])["success"] * (row["num_turns"] <= most_turns) for row in played])

    last = json.loads((run / "summary.json").read_text())["steps"]
    return Result(solved(0), solved(last), *json.loads((run / "time.json").read_text()))


def best_string_in_hindsight(boards: list[Board]) -> np.ndarray:
    """Which boards the best of all 4^10 strings solves, when it is chosen on these very boards."""
    states = list(boards)
    numbers = {board: number for number, board in enumerate(states)}
    moves = []
    for state in states:  # It grows as positions are found.
        following = [state if state.solved else state.after(action) for action in ACTIONS]
        for board in following:
            if numbers.setdefault(board, len(states)) == len(states):
                states.append(board)
        moves.append([numbers[board] for board in following])
    table, solved = np.array(moves, np.int32).T.copy(), np.array([state.solved for state in states])

    def best(places: np.ndarray, left: int) -> np.ndarray:
        if left > 4:
            return max((best(row[places], left - 1) for row in table), key=np.sum)
        for _ in range(left):
            places = table[:, places].reshape(-1, len(boards))
        return solved[places[solved[places].sum(1).argmax()]]

    return best(np.arange(len(boards)), BUDGET)


def with_interval(differences: np.ndarray) -> str:
    """In points. The boards are the sample, and each is compared with itself."""
    mean, half = 100 * differences.mean(), 100 * 1.96 * differences.std(ddof=1) / len(differences) ** 0.5
    return f"{mean:+.1f} ({mean - half:+.1f} to {mean + half:+.1f})"


def report(results: dict[str, Result], tasks: list[Task]) -> None:
    payloads = [json.loads(task.payload) for task in tasks]
    lengths = np.array([payload["solution_length"] for payload in payloads])
    played = {name: np.array(own)[:, 0] for name, own in baseline_results(tasks).items()}
    hindsight = best_string_in_hindsight([Board.parse(payload["board"]) for payload in payloads])
    before, after = (np.mean([getattr(one, when) for one in results.values()], 0) for when in ("before", "after"))
    players = {
        "Random": played["random"],
        "Fixed reply": played["fixed"],
        "Best fixed reply in hindsight": hindsight,
        "After the warm start": before,
        "After RL": after,
        "Oracle": played["oracle"],
    }
    bands = [lengths > 0, *((low <= lengths) & (lengths <= high) for low, high in BANDS)]
    print(f"| Shortest solution | All | {' | '.join(f'{low}-{high}' for low, high in BANDS)} |\n{'|---' * 7}|")
    print(f"| Boards | {' | '.join(str(band.sum()) for band in bands)} |")
    for name, solved in players.items():
        print(f"| {name} | {' | '.join(f'{solved[band].mean():.1%}' for band in bands)} |")
    print(
        f"\n| Seed | Warm start | After RL | RL's gain | Over the best fixed reply | Time | CPU time |\n{'|---' * 7}|"
    )
    times = np.mean([(one.wall_seconds, one.cpu_seconds) for one in results.values()], 0)
    for seed, one in (results | {"Mean": Result(before, after, *times)}).items():
        print(
            f"| {seed} | {one.before.mean():.1%} | {one.after.mean():.1%} | {with_interval(one.after - one.before)} | "
            f"{with_interval(one.after - hindsight)} | {one.wall_seconds:.0f} s | {one.cpu_seconds:.0f} s |"
        )


def main(recipe: str, folder: Path, seeds: list[str]) -> None:
    boards = f"env.args.num_eval={BOARDS}"
    for seed in seeds:
        train(recipe, folder / seed, boards, f"trainer.seed={seed}")
    untrained = ["warm_start.steps=0", "trainer.max_training_steps=1", "trainer.train_batch_size=2"]
    train(recipe, folder / "new", f"env.args.num_eval={FEW_BOARDS}", *untrained)
    tasks = read_tasks(folder / seeds[0] / "data" / "validation.parquet")
    report({seed: read_result(folder / seed, tasks) for seed in seeds}, tasks)
    at_once = [read_result(folder / seed, tasks, most_turns=1) for seed in seeds]
    before, after = np.mean([(one.before.mean(), one.after.mean()) for one in at_once], 0)
    print(f"\nThe first reply solves {before:.1%} after the warm start, and {after:.1%} after RL.")
    solved = read_result(folder / "new", tasks[:FEW_BOARDS]).before.sum()
    print(f"\nBefore the warm start, a new model solves {solved:.0f} of the first {FEW_BOARDS} boards.")


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    main(sys.argv[1], Path(sys.argv[2]).resolve(), sys.argv[3:] or ["1", "2", "3"])
