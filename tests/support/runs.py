"""Short real training runs of a tiny model, and readers for their folders."""

import json

import pyarrow.parquet as pq
from safetensors.torch import load_file


def quick(model):
    return [
        f"trainer.policy.model.path={model}",
        "trainer.policy.optimizer_config.lr=1e-3",
        "trainer.train_batch_size=4",
        "trainer.max_training_steps=2",
        "generator.n_samples_per_prompt=3",
        "generator.sampling_params.max_generate_length=4",
    ]


def metrics(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def episodes(run, phase="train"):
    return [row for row in pq.read_table(run / "rollouts").to_pylist() if row["phase"] == phase]


def largest_difference(first, second):
    one, other = (load_file(f"{folder}/model.safetensors") for folder in (first, second))
    assert one.keys() == other.keys()
    return max((one[name] - other[name]).abs().max().item() for name in one)
