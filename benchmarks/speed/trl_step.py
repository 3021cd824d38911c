"""`python trl_step.py TASKS STEPS PRECISION`: the quick start on TRL. It prints the seconds of each step, as JSON."""

import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq
from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

sys.path.append(str(Path(__file__).parents[2] / "envs" / "reverse_words"))
from reverse_words.taskset import right_prefix, words_in


def reward(completions: list[Any], answer: list[str], **others: Any) -> list[float]:
    pairs = [(words_in(reply[0]["content"]), right.split()) for reply, right in zip(completions, answer, strict=True)]
    return [right_prefix(reply, right) - 0.1 * (len(reply) != len(right)) for reply, right in pairs]


class Clock(TrainerCallback):
    def __init__(self) -> None:
        self.seconds: list[float] = []

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self._start = time.monotonic()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.seconds.append(time.monotonic() - self._start)


def train(tasks: str, steps: str, precision: str, accumulation: str = "1") -> list[float]:
    rows = pq.read_table(tasks).to_pylist()
    data = [{"prompt": row["prompt"], "answer": json.loads(row["verifiers"]["payload"])["answer"]} for row in rows]
    clock = Clock()
    with tempfile.TemporaryDirectory() as folder:
        config = GRPOConfig(
            folder,
            use_cpu=True,
            bf16=precision == "autocast",
            model_init_kwargs={"dtype": "bfloat16" if precision == "bfloat16" else "float32"},
            gradient_checkpointing=False,
            optim="adamw_torch_fused",
            per_device_train_batch_size=64 // int(accumulation),
            gradient_accumulation_steps=int(accumulation),
            num_generations=8,
            max_completion_length=8,
            beta=0.0,
            learning_rate=4e-5,
            warmup_steps=3,
            max_steps=int(steps),
            save_strategy="no",
            report_to="none",
        )
        model = "HuggingFaceTB/SmolLM2-135M-Instruct"
        GRPOTrainer(model, reward, config, Dataset.from_list(data), callbacks=[clock]).train()
    return clock.seconds


if __name__ == "__main__":
    print(f"\n{json.dumps(train(*sys.argv[1:]))}")
