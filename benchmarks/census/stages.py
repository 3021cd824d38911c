"""What the census does with one environment. Each stage runs in a process of its own, and adds to its `findings`."""

import asyncio
import json
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import pyarrow.parquet as pq
from isolation import Findings, leave_network, left_behind
from outside import JUDGE, JUDGE_MODEL, POLICY, Outside
from script import MAX_TURNS, Script, as_text
from skyrl.train.config import GeneratorConfig
from skyrl.train.generators.base import TrajectoryID
from stand_in import StandIn
from support.bytecode import SharedBytecode
from tiny_model import WINDOW, TinyModel

from skyrl_verifiers import JudgeOptions, RolloutOptions, VerifiersGenerator
from skyrl_verifiers.cli.arguments import build_parser, parse
from skyrl_verifiers.cli.terminal import Terminal
from skyrl_verifiers.environments import virtualenv
from skyrl_verifiers.environments.command import LAUNCHER, worker_command
from skyrl_verifiers.environments.environment import Environment, source_files
from skyrl_verifiers.environments.sandbox import packages
from skyrl_verifiers.environments.sandbox.offer import _plan, sandbox_settings
from skyrl_verifiers.environments.store import Store
from skyrl_verifiers.errors import RunError
from skyrl_verifiers.types import Episode

TASKS = 2
REFERENCE = Path(__file__).with_name("reference.py")
# No episode is played twice, so that no failure is hidden.
ROLLOUT = {"num_workers": 1, "max_retries": 0}
TRAINING = {
    "backend": "local",
    "local.device": "cpu",
    "data.val_data": "[]",
    "trainer.max_training_steps": 1,
    "trainer.ckpt_interval": -1,
    "trainer.max_prompt_length": WINDOW - 1024,
    "generator.n_samples_per_prompt": 2,
    "generator.sampling_params.max_generate_length": 8,
    "rollout.max_turns": 2,
    **{f"rollout.{key}": value for key, value in ROLLOUT.items()},
}


@dataclass(frozen=True)
class Stages:
    folder: Path
    """It has a copy of the environment in `source`, and gets the store, the data and the run."""
    stand_in: StandIn
    model: TinyModel
    bytecode: Path

    def install(self, findings: Findings) -> None:
        bytecode, sync = SharedBytecode(self.bytecode), virtualenv.sync

        def sync_and_lend(build: Path) -> None:
            sync(build)
            findings["has_packages"] = True
            bytecode.lend(build)

        def uv(*words: str, **named: str) -> None:
            try:
                online(*words, **named)
            except virtualenv.UvError:
                findings.setdefault("has_packages", False)
                raise

        online = left_behind(virtualenv._uv)  # uv alone keeps the network. The trial episode is a stranger's code.
        for_sandboxes = left_behind(_install_for_sandboxes)
        virtualenv._uv, virtualenv.sync = uv, sync_and_lend
        with self._offline(findings):
            _skyvf("install", *self._naming())
        bytecode.take_back()
        if wanted := self.stand_in.sandbox_packages:
            for_sandboxes(_plan(self._environment(), sandbox_settings(RolloutOptions())).packages, wanted)
        findings["release"] = self._environment().verifiers

    def prepare(self, findings: Findings) -> None:
        with self._offline(findings):
            _skyvf(
                "prepare", *self._naming(), "--output-dir", self.folder / "data", "--num-train", TASKS, "--num-eval", 0
            )

    def play(self, findings: Findings) -> None:
        with self._offline(findings) as outside:
            episodes = asyncio.run(self._play(JudgeOptions(base_url=outside.url + JUDGE, model=JUDGE_MODEL)))
        for failure in (episode.failure for episode in episodes if episode.failure):
            raise RunError(failure.cause)
        findings["episodes"] = [
            {name: getattr(one, name) for name in ("reward", "metrics", "reward_errors", "num_turns", "stop_reason")}
            for episode in episodes
            for one in episode.trajectories
        ]

    def reference(self, findings: Findings, rounds: int = 1) -> None:
        with self._offline(findings) as outside:
            outside.judges_any_host = True
            environment, rows = self._environment(), self._rows()
            if environment.api != "classic":
                raise RunError("The reference plays classic environments only.")
            args = json.loads(rows[0]["verifiers"]["env_args"])
            job = {"module": environment.module, "args": args, "prompts": [row["prompt"] for row in rows]}
            job |= {"url": outside.url + POLICY, "episodes": len(self.stand_in.script.replies), "rounds": rounds}
            with worker_command(environment, args) as command:  # For its confinement. No worker starts.
                job |= {"sandbox": command.sandbox, "package": str(LAUNCHER.parents[1] / "__init__.py")}
                done = subprocess.run(
                    [*command.argv[: command.argv.index(str(LAUNCHER))], "-c", REFERENCE.read_text()],
                    input=json.dumps(job).encode(),
                    stdout=subprocess.PIPE,
                    env=command.variables | self._dummy_keys(),
                    cwd=command.folder,
                    pass_fds=[command.sandbox["descriptor"]],
                )
        findings |= json.loads(done.stdout or "{}") or {"error": f"It ended with status {done.returncode}."}

    def train(self, findings: Findings) -> None:
        run = self.folder / "run"
        with self._offline(findings) as outside:
            keys = {"run_dir": str(run), "trainer.policy.model.path": str(self.model.folder)}
            keys |= {"data.train_data": [str(self.folder / "data" / "train.parquet")]}
            keys |= {"judge.base_url": outside.url + JUDGE, "judge.model": JUDGE_MODEL}
            given = {key: json.dumps(value) for key, value in keys.items()} | TRAINING
            _skyvf("train", *(f"{key}={value}" for key, value in given.items()))
        episodes = pq.read_table(run / "rollouts", columns=["reward_errors", "error"]).to_pylist()
        findings["episodes"] = [{"reward_errors": json.loads(one["reward_errors"] or "{}")} for one in episodes]
        for error in filter(None, (one["error"] for one in episodes)):
            raise RunError(error)
        step = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])
        if step["step"] != 1 or step.get("trainer/skipped_update"):
            raise RunError("The run ended without an update.")

    @contextmanager
    def _offline(self, findings: Findings) -> Iterator[Outside]:
        leave_network()
        # An environment may read relative paths, and must get none of the user's keys.
        os.chdir(self.folder)
        for name in [name for name in os.environ if re.search(r"_(KEY|TOKEN|BASE_URL)$", name)]:
            del os.environ[name]
        os.environ |= dict.fromkeys(self.stand_in.keys, "stand-in-for-a-key")
        os.environ["SKYVF_HOME"] = str(self.folder / "store")
        with tempfile.TemporaryDirectory() as scratch:
            outside = Outside(self.stand_in, Path(scratch))
            try:
                yield outside
            finally:
                findings |= {"shown_to_judge": outside.shown_to_judge, "refused": outside.refused}

    def _naming(self) -> list[str]:
        return [str(self.folder / "source"), "--env-args", json.dumps(self.stand_in.args)]

    def _environment(self) -> Environment:
        (environment,) = Store().environments()
        return environment

    def _rows(self) -> list[dict[str, Any]]:
        return pq.read_table(self.folder / "data" / "train.parquet").to_pylist()

    def _dummy_keys(self) -> dict[str, str]:
        code = (
            path.read_text(errors="replace") for path in source_files(self.folder / "source") if path.suffix == ".py"
        )
        return dict.fromkeys(["OPENAI_API_KEY", *re.findall(r"\b[A-Z][A-Z0-9_]*_API_KEY\b", "\n".join(code))], "none")

    async def _play(self, judge: JudgeOptions) -> list[Episode]:
        config, script, tokenizer = GeneratorConfig(), self.stand_in.script, self.model.tokenizer
        config.max_input_length = config.sampling_params.max_generate_length = WINDOW
        engine, options = ScriptedEngine(script, tokenizer), RolloutOptions(max_turns=MAX_TURNS, **ROLLOUT)
        generator = VerifiersGenerator(
            config, engine, tokenizer, "scripted", options, judge=judge, reporter=Terminal(), worker_log=sys.stderr
        )
        episodes = [
            (row, TrajectoryID(str(place), sample))
            for place, row in enumerate(self._rows())
            for sample in range(len(script.replies))
        ]
        batch = {
            "prompts": [row["prompt"] for row, _ in episodes],
            "env_extras": [row for row, _ in episodes],
            "trajectory_ids": [name for _, name in episodes],
        }
        try:
            return await generator.play(batch, None)
        finally:
            await generator.aclose()


class ScriptedEngine:
    """As much of SkyRL's engine as a generator uses. A session is named after its task and its sample."""

    max_model_len, reads_image_tokens = WINDOW, True

    def __init__(self, script: Script, tokenizer: Any) -> None:
        self._script, self._tokenizer, self._turns = script, tokenizer, Counter[str]()

    async def generate(self, request: dict[str, Any], model: str) -> dict[str, Any]:
        (session,) = request["session_ids"]
        reply = self._script.reply(int(session.rpartition("_")[2]), self._turns[session])
        self._turns[session] += 1
        ids = [*self._tokenizer.encode(as_text(reply)), self._tokenizer.eos_token_id]
        return {"response_ids": [ids], "stop_reasons": ["stop"], "response_logprobs": [[-1.0] * len(ids)]}

    async def finish_session(self, session: str) -> None:
        del self._turns[session]


def _install_for_sandboxes(folder: str, requirements: list[str]) -> None:
    """As a run would when a sandbox first asks, by which time the census has no network."""
    packages.installed(Path(folder), requirements, None)


def _skyvf(*words: object) -> None:
    """The command, in this process, with its errors raised and not printed."""
    args = parse(build_parser(), list(map(str, words)))
    args.again = []
    resolve_name(f"skyrl_verifiers.cli.{args.function}")(args, Terminal())
