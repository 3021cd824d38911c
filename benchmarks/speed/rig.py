"""What the measurements share: the engine, the game's batches, and a meter."""

import asyncio
import functools
import json
import resource
import subprocess
import sys
import tempfile
import time
import zlib
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

import psutil
from loguru import logger
from server import REPLY_TOKENS
from skyrl.backends.skyrl_train.inference_servers.engine_utils import get_sampling_params_for_backend
from skyrl.backends.skyrl_train.inference_servers.remote_inference_client import RemoteInferenceClient
from skyrl.train.config import GeneratorConfig
from skyrl.train.generators.base import BatchMetadata, TrajectoryID
from transformers import AutoTokenizer

from skyrl_verifiers import RolloutOptions, VerifiersGenerator
from skyrl_verifiers.environments.environment import Environment
from skyrl_verifiers.environments.install import ensure_installed
from skyrl_verifiers.environments.store import Store
from skyrl_verifiers.reporter import Reporter

HERE = Path(__file__).parent
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GROUP_SIZE = 8
RULES = "You are in a warehouse, and must push every box onto a goal. Think, and then give your moves. " * 6
OBSERVATION = "The box moved one square. Now the wall is on your left and a goal is two squares up. " * 2

logger.remove()


@dataclass(frozen=True)
class Play:
    number: int
    turns: int = 5
    fault: str = ""


@dataclass(frozen=True)
class Cost:
    """In seconds. `own` and `workers` are CPU time."""

    wall: float
    own: float
    workers: float


@dataclass(frozen=True)
class Finished:
    output: str
    cpu: float
    memory: int


@functools.cache
def tokenizer() -> Any:
    return AutoTokenizer.from_pretrained(MODEL)


@functools.cache
def game(api: str) -> Environment:
    return ensure_installed(Store(), str(HERE / "games" / api), Reporter(), {})


def signature(number: int, reply: str) -> float:
    return number + zlib.crc32(reply.strip().encode()) % 1024 / 1024


def plays(count: int, turns: int = 5) -> list[Play]:
    return [Play(index // GROUP_SIZE, turns) for index in range(count)]


def config() -> GeneratorConfig:
    cfg = GeneratorConfig(max_turns=10_000, max_input_length=1 << 19)
    cfg.sampling_params.max_generate_length = 2 * REPLY_TOKENS
    return cfg


def batch(api: str, wanted: list[Play]) -> dict[str, Any]:
    """For our generator if `api` is v1 or classic, and for SkyRL's if it is gym."""
    prompts, extras = [], []
    for play in wanted:
        prompts.append([{"role": "user", "content": f"Game {play.number}. {RULES}"}])
        fields = {"number": play.number, "turns": play.turns, "observation": OBSERVATION}
        if api == "gym":
            extras.append(fields)
            continue
        classic = {"prompt": prompts[-1], "info": fields, "example_id": play.number}
        payload = {"prompt": prompts[-1][0]["content"], "fault": play.fault, **fields} if api == "v1" else classic
        task = {"environment": game(api).id, "env_args": "{}", "task_id": "", "payload": json.dumps(payload)}
        extras.append({"verifiers": task})
    return {
        "prompts": prompts,
        "env_classes": ["relay"] * len(wanted),
        "env_extras": extras,
        "sampling_params": get_sampling_params_for_backend("vllm", config().sampling_params),
        "trajectory_ids": [TrajectoryID(f"{play.fault}-{play.number}", index) for index, play in enumerate(wanted)],
        "batch_metadata": BatchMetadata(1, "train"),
    }


def check_played(output: dict[str, Any], wanted: list[Play]) -> None:
    """A path that played less than it should would only look fast."""
    if [sum(mask) for mask in output["loss_masks"]] != [play.turns * REPLY_TOKENS for play in wanted]:
        raise RuntimeError(f"Not every turn was played: {set(output['stop_reasons'])}")


@asynccontextmanager
async def engine(delay: float = 0.0) -> AsyncIterator[RemoteInferenceClient]:
    command = [sys.executable, str(HERE / "server.py"), MODEL, str(delay)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout is not None
        url = f"http://127.0.0.1:{int(await asyncio.to_thread(process.stdout.readline))}"
        client = RemoteInferenceClient(url, [url], 1, model_name="base", tokenizer=tokenizer())
        try:
            yield client
        finally:
            await client.teardown()


@asynccontextmanager
async def generator(client: RemoteInferenceClient, **options: Any) -> AsyncIterator[VerifiersGenerator]:
    ours = VerifiersGenerator(config(), client, tokenizer(), "base", RolloutOptions(**options))
    try:
        yield ours
    finally:
        await ours.aclose()


def workers() -> list[psutil.Process]:
    found = []
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            found += [child] if any(word.endswith("launch.py") for word in child.cmdline()[:3]) else []
    return found


def cpu_seconds(process: psutil.Process) -> float:
    return sum(process.cpu_times()[:4])


def peak_memory(process: psutil.Process) -> int:
    """Linux keeps each process's high-water mark."""
    return 1024 * int(Path(f"/proc/{process.pid}/status").read_text().partition("VmHWM:")[2].split()[0])


def own_seconds() -> float:
    """With the children that have ended, such as those that stock Verifiers starts for each turn."""
    return sum(sum(resource.getrusage(who)[:2]) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))


async def metered[Result](work: Awaitable[Result]) -> tuple[Result, Cost]:
    warm = workers()
    wall, own, theirs = time.monotonic(), own_seconds(), sum(map(cpu_seconds, warm))
    result = await work
    return result, Cost(time.monotonic() - wall, own_seconds() - own, sum(map(cpu_seconds, warm)) - theirs)


def run(command: list[str]) -> Finished:
    """Memory is the peak of a process and its children together, looked at ten times a second."""
    peak, before = 0, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        process = psutil.Popen(command, stdout=output, stderr=errors)
        while process.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, sum(one.memory_info().rss for one in (process, *process.children(recursive=True))))
            time.sleep(0.1)
        output.seek(0), errors.seek(0)
        if process.returncode:
            raise RuntimeError(f"{command} failed:\n{errors.read()}")
        return Finished(output.read(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before, peak)


def spread(values: list[float], shape: str = ".2f") -> str:
    """The median, and the range."""
    return f"{median(values):{shape}} ({min(values):{shape}} to {max(values):{shape}})"


def report(*cells: str, met: bool) -> bool:
    print("| " + " | ".join([*cells, "met" if met else "MISSED"]) + " |", flush=True)
    return met
