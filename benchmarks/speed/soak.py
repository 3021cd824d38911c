"""100,000 episodes, one in twenty with a fault, under a hard limit of 256 open files."""

import asyncio
import json
import logging
import random
import resource
import sys
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import psutil
import rig

EPISODES, AT_ONCE, OPEN_FILES = 100_000, 4096, 256
FAULTY_SHARE = 0.05
# By weight. A dropped connection passes, and the others come back in every retry.
FAULTS = {"raise": 7, "scorer": 7, "nan": 7, "missing": 7, "500": 7, "abort": 7, "logprob": 7, "drop": 1, "hang": 0.5}
DEADLY = ["exit"] * 8 + ["kill"] * 8 + ["hoard"] * 2 + ["block"] * 2
OPTIONS = {"env_timeout": 10, "max_retries": 1, "max_worker_memory_gb": 0.9, "num_workers": 1}
MOST_GROWTH = 1.1


@dataclass
class Tally:
    counts: Counter[str] = field(default_factory=Counter)
    trainer_mb: list[float] = field(default_factory=list)
    worker_mb: list[float] = field(default_factory=list)
    files: list[int] = field(default_factory=list)
    """The most that any one process held during each batch."""


def seeded_plays(count: int) -> list[rig.Play]:
    """Workers only die in the first half, so that the second shows whether one that lives on grows."""
    rng = random.Random(0)
    deadly = dict(zip(rng.sample(range(count // 2), len(DEADLY)), DEADLY, strict=True))
    others = rng.sample(sorted(set(range(count)) - deadly.keys()), round(count * FAULTY_SHARE) - len(DEADLY))
    faults = deadly | dict(zip(others, rng.choices(list(FAULTS), list(FAULTS.values()), k=len(others)), strict=True))
    return [rig.Play(number, 2, faults.get(number, "")) for number in range(count)]


def judge(play: rig.Play, output: dict[str, Any], row: int) -> str:
    failed, mask = output["stop_reasons"][row] == "error", output["loss_masks"][row]
    if play.fault not in ("", "drop"):
        return "failed" if failed and not any(mask) else "false reward"
    if failed:
        return "lost"
    decode, reply = rig.tokenizer().decode, output["response_ids"][row][-rig.REPLY_TOKENS : -1]
    own_task = f"Game {play.number}. " in decode(output["prompt_token_ids"][row])
    return "right" if own_task and output["rewards"][row] == rig.signature(play.number, decode(reply)) else "wrong row"


async def _watch_files(tally: Tally) -> None:
    while True:
        with suppress(psutil.Error):
            tally.files[-1] = max(tally.files[-1], *(one.num_fds() for one in (psutil.Process(), *rig.workers())))
        await asyncio.sleep(0.5)


async def _play(wanted: list[rig.Play]) -> Tally:
    tally = Tally(files=[0])
    async with rig.engine() as client, rig.generator(client, **OPTIONS) as ours:
        watching = asyncio.create_task(_watch_files(tally))
        for start in range(0, len(wanted), AT_ONCE):
            plays = wanted[start : start + AT_ONCE]
            output = await ours.generate(rig.batch("v1", plays))
            tally.counts.update(judge(play, output, row) for row, play in enumerate(plays))
            del output
            tally.trainer_mb.append(psutil.Process().memory_info().rss / 1e6)
            tally.worker_mb.append(max((one.memory_info().rss / 1e6 for one in rig.workers()), default=0))
            tally.files.append(0)
            print(start + len(plays), dict(tally.counts), tally.trainer_mb[-1], tally.worker_mb[-1], file=sys.stderr)
        watching.cancel()
    tally.files.pop()
    return tally


async def soak() -> list[bool]:
    """In a process of its own, since a hard limit cannot be raised again."""
    rig.game("v1")
    start = time.monotonic()
    process = await asyncio.create_subprocess_exec(sys.executable, __file__, stdout=asyncio.subprocess.PIPE)
    tally = Tally(**json.loads((await process.communicate())[0].splitlines()[-1]))
    counts, half = Counter(tally.counts), len(tally.files) // 2 + 1

    def flat(figure: str, values: list[float] | list[int], unit: str) -> bool:
        early, late = max(values[: len(values) // 3]), max(values[len(values) // 3 :])
        cells = f"{late:.0f}{unit} at most", f"Its first third, {early:.0f}{unit}", f"{late / early:.2f} times", "flat"
        return rig.report(figure, *cells, met=late <= MOST_GROWTH * early)

    return [
        rig.report(
            f"Soak of {counts.total():,} episodes, in {(time.monotonic() - start) / 60:.0f} minutes",
            f"{counts['right']:,} right, {counts['failed']:,} failed as they should",
            "",
            ", ".join(f"{counts[kind]} {kind}" for kind in ("lost", "wrong row", "false reward")),
            "none",
            met=counts["right"] + counts["failed"] == counts.total(),
        ),
        flat("The soak's trainer, memory", tally.trainer_mb, " MB"),
        flat("The soak's last worker, memory", tally.worker_mb[half:], " MB"),
        flat("The soak's open files", tally.files, ""),
    ]


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    resource.setrlimit(resource.RLIMIT_NOFILE, (OPEN_FILES, OPEN_FILES))
    print(json.dumps(vars(asyncio.run(_play(seeded_plays(int(sys.argv[1]) if sys.argv[1:] else EPISODES))))))
