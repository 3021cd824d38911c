"""Supervised training, RL, and both: `uv run python benchmarks/supervised/three_arms.py FOLDER [SEED ...]`.

The task is `parts_desk`, and the model a new tiny one. The demonstrations always call the tool well, but often look at
the main site, whichever site the request names. The settings were chosen on seed 0. The runs stay in FOLDER, and a
finished one is not repeated.
"""

import json
import shutil
import sys
from pathlib import Path
from random import Random

from skyrl_verifiers.cli.main import main as skyvf
from skyrl_verifiers.data.tasks import TaskDataset
from skyrl_verifiers.estimates import Estimate, paired_gain, share_of
from skyrl_verifiers.runs.folder import RunFolder
from skyrl_verifiers.runs.rollouts import read_rollouts

ENVIRONMENT = Path(__file__).with_name("parts_desk")
CHATS_A_TASK, CARELESS = 4, 0.6
RL_STEPS = 16
SUPERVISED = ("trainer.policy.model.path=scratch", "scratch.num_layers=2", "warm_start.epochs=5", "warm_start.lr=3e-3")
RL = (
    *("backend=local", "trainer.train_batch_size=16", "generator.n_samples_per_prompt=4"),
    *(f"trainer.max_training_steps={RL_STEPS}", f"trainer.eval_interval={RL_STEPS}", "trainer.ckpt_interval=-1"),
    *("trainer.policy.optimizer_config.lr=4e-4", "trainer.policy.optimizer_config.scheduler=linear"),
    *("generator.sampling_params.max_generate_length=36", "trainer.gradient_checkpointing=false"),
    *("trainer.algorithm.policy_loss_type=rollout_is", "trainer.micro_train_batch_size_per_gpu=32"),
)
ARMS = ("RL alone", "Supervised alone", "Supervised, then RL")

Solved = dict[str, list[float]]


def run(*arguments: object) -> None:
    if status := skyvf(list(map(str, arguments))):
        sys.exit(status)


def write_demonstrations(tasks: TaskDataset, seed: int, path: Path) -> None:
    rng, lines = Random(seed), []
    for task in [*tasks.exported()] * CHATS_A_TASK:
        info = json.loads(task.payload)["info"]
        arguments = info["wanted"] | ({"site": "main"} if rng.random() < CARELESS else {})
        call = {"id": "1", "type": "function", "function": {"name": "count", "arguments": arguments}}
        stock = info["stock"][arguments["site"]]
        messages = [
            {"role": "assistant", "content": None, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "1", "content": stock},
            {"role": "assistant", "content": stock},
        ]
        lines.append(json.dumps({"messages": [*task.prompt, *messages]}))
    path.write_text("\n".join(lines))


def train(path: Path, seed: int, *overrides: str) -> RunFolder:
    if RunFolder(path).status() != "finished":
        shutil.rmtree(path, ignore_errors=True)
        places = f"run_dir={path}", f"env.data_dir={path.parent}/data"
        run("train", ENVIRONMENT, *places, f"trainer.seed={seed}", *RL, *overrides)
    return RunFolder(path)


def solved(folder: RunFolder, step: int) -> Solved:
    return {row["task_id"]: [row["reward"]] for row in read_rollouts(folder.rollouts, step, "eval")}


def measure(folder: Path, seed: int) -> tuple[list[Solved], float]:
    """Each arm's held-out tasks, and all the reward that RL alone earned in training. All begin with one model."""
    chats = folder / f"chats-{seed}.jsonl"
    write_demonstrations(TaskDataset.read([str(folder / "data/train.parquet")]), seed, chats)
    both = train(folder / f"both-{seed}", seed, *SUPERVISED, f"warm_start.data={chats}")
    alone = train(folder / f"rl-{seed}", seed, f"trainer.policy.model.path={both.path}/scratch")
    steps = (read_rollouts(alone.rollouts, step, "train") for step in range(1, RL_STEPS + 1))
    earned = sum(row["reward"] or 0 for rows in steps for row in rows)
    return [solved(alone, RL_STEPS), solved(both, 0), solved(both, RL_STEPS)], earned


def written(share: Estimate, sign: str = "") -> str:
    return f"{100 * share.mean:{sign}.1f} ({100 * share.low:{sign}.1f} to {100 * share.high:{sign}.1f})"


def main(folder: Path, seeds: list[int]) -> None:
    if not (folder / "data").exists():
        run("prepare", ENVIRONMENT, "--output-dir", folder / "data")
    results = {seed: measure(folder, seed) for seed in seeds}
    print(f"\n| Seed | {' | '.join(ARMS)} | Gain over supervised alone |\n{'|---' * 5}|")
    for seed, (arms, _) in results.items():
        shares = (written(share_of(arm.values())) for arm in arms)
        print(f"| {seed} | {' | '.join(shares)} | {written(paired_gain(*arms[1:], shares=True).change, '+')} |")
    print(f"\nIn training, RL alone earned a total reward of {sum(earned for _, earned in results.values()):g}.")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), [int(seed) for seed in sys.argv[2:] or (1, 2, 3)])
