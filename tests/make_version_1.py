"""Write `tests/version_1`: a store, a dataset and a run in the first stored formats, those of commit fe7477c.

That commit's code writes them, so run this with its Python:

    mkdir ../old && git archive fe7477c | tar -x -C ../old
    uv run --project ../old python tests/make_version_1.py

The folder that they were written in is then replaced by a placeholder. The virtualenv, the logs and all but the head
of the report are left out. `next_step.json` holds the metrics that the same commit gives when it resumes the run.
"""

import json
import os
import shutil
import tempfile
from pathlib import Path

from support.packages import contents, write_package
from support.version_1 import FILES, PLACEHOLDER, TOKEN, replace_path, update_hashes

from skyrl_verifiers.cli.main import main

ENVIRONMENT = """import verifiers.v1 as vf
from pydantic import field_validator


class Data(vf.TaskData):
    word: str


class Say(vf.Task[Data]):
    @vf.reward
    async def checksum(self, trace: vf.Trace) -> float:
        return sum(map(ord, trace.last_reply)) % 10 / 10


class Config(vf.TasksetConfig):
    github_token: str | None = None

    @field_validator("github_token")
    @classmethod
    def _is_the_right_one(cls, token: str | None) -> str | None:
        assert token is None or token.endswith("-4821")
        return token


class Words(vf.Taskset[Say, Config]):
    def load(self):
        return [Say(Data(prompt=f"Say {word}", word=str(word)), self.config.task) for word in range(16)]


__all__ = ["Words"]
"""
TRAINING = (
    "backend=local",
    "curriculum=plr",
    "curriculum.success_threshold=0.5",
    "trainer.policy.optimizer_config.lr=1e-2",
    "trainer.train_batch_size=4",
    "trainer.max_training_steps=2",
    "generator.n_samples_per_prompt=3",
    "generator.sampling_params.max_generate_length=4",
)


def skyvf(*arguments):
    assert main([str(argument) for argument in arguments]) == 0


def write(folder):
    # These are the names of that commit, so any other fails here.
    from skyrl_verifiers.warm_start.options import ScratchOptions
    from skyrl_verifiers.warm_start.scratch import save_scratch_model

    os.environ["SKYVF_HOME"] = str(folder / "store")
    environment = write_package(folder / "environment", "old-words", ENVIRONMENT)
    chats = [[{"role": "user", "content": f"Say {word}"}] for word in range(16)]
    save_scratch_model(ScratchOptions(hidden_size=8, num_layers=1, num_heads=2), chats, 0, folder / "model")
    arguments = json.dumps({"github_token": TOKEN})
    skyvf("install", environment)
    skyvf("prepare", environment, "--output-dir", folder / "data", "--num-eval", 4, "--env-args", arguments)
    places = [f"env.data_dir={folder}/data", f"trainer.policy.model.path={folder}/model", f"run_dir={folder}/run"]
    skyvf("train", environment, f"env.args.github_token={TOKEN}", *places, *TRAINING)


def keep(folder):
    shutil.rmtree(FILES, ignore_errors=True)
    shutil.copytree(folder, FILES, ignore=shutil.ignore_patterns("venv", "bytecode", "__pycache__", "caches", "logs"))
    os.truncate(FILES / "run/report.html", 1024)
    written = contents(FILES)
    update_hashes(FILES)
    assert contents(FILES) == written, "The formulas of `update_hashes` are not this commit's."
    replace_path(FILES, str(folder), PLACEHOLDER)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary).resolve()
        write(folder)
        keep(folder)
        skyvf("train", "--resume", folder / "run", "trainer.max_training_steps=3")
        (FILES / "next_step.json").write_text((folder / "run/metrics.jsonl").read_text().splitlines()[-1] + "\n")
