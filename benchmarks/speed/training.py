"""A step of the recipe `reverse_words` on the local backend, beside TRL's with the same model, tasks and sizes."""

import json
import sys
import tempfile
from pathlib import Path
from statistics import fmean

import rig
import torch

STEPS = 30
# Those that keep float32 weights to train, as ours does. The precision, and micro-batches in a step.
TRL_SETTINGS = [("float32", "4")]
if torch.ops.mkldnn._is_mkldnn_bf16_supported():  # Otherwise a step under autocast takes minutes.
    TRL_SETTINGS += [("autocast", "1"), ("autocast", "4")]


def _ours(folder: Path, name: str) -> tuple[list[float], int]:
    settings = [f"run_dir={folder / name}", f"env.data_dir={folder}", f"trainer.max_training_steps={STEPS}"]
    only_steps = ["trainer.eval_interval=-1", "trainer.ckpt_interval=-1"]
    train = [sys.executable, "-m", "skyrl_verifiers.cli.main", "train", "--config-name", "reverse_words"]
    done = rig.run([*train, *settings, *only_steps])
    rows = map(json.loads, (folder / name / "metrics.jsonl").read_text().splitlines())
    return [row["timing/step"] for row in rows][1:], done.memory


def _trl(folder: Path, settings: tuple[str, str], steps: int) -> tuple[list[float], int]:
    done = rig.run(
        [sys.executable, str(rig.HERE / "trl_step.py"), str(folder / "train.parquet"), str(steps), *settings]
    )
    return json.loads(done.output.splitlines()[-1])[1:], done.memory


async def step() -> list[bool]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        rig.run([sys.executable, "-m", "skyrl_verifiers.cli.main", "prepare", "reverse-words", "--output-dir", scratch])
        best = min(TRL_SETTINGS, key=lambda settings: min(_trl(folder, settings, 2)[0]))
        # Steps get cheaper as replies get shorter, so each plays the whole recipe. Ours runs before TRL and after.
        before, (steps, memory), after = _ours(folder, "before"), _trl(folder, best, STEPS), _ours(folder, "after")
    ours, our_memory = fmean(before[0] + after[0]), max(before[1], after[1])
    return [
        rig.report(
            "A training step of `reverse-words`",
            f"{ours:.1f} s, {our_memory / 1e9:.1f} GB",
            f"TRL ({best[0]}, {best[1]} micro-batches), {fmean(steps):.1f} s, {memory / 1e9:.1f} GB",
            f"{fmean(steps) / ours:.1f} times faster",
            "at least 5, in less memory",
            met=fmean(steps) >= 5 * ours and our_memory < memory,
        )
    ]
