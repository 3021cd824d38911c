"""Try each environment of a folder, compare our rewards with its own Verifiers', and print a table. Linux only."""

import argparse
import gc
import json
import os
import shutil
import signal
import sys
import time
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from isolation import Findings, forked
from results import DIFFERS, Result, compare, table
from stand_in import StandIn, read_stand_in

from skyrl_verifiers.cli.settings import PROCESS_DEFAULTS
from skyrl_verifiers.errors import UserError, did_you_mean
from skyrl_verifiers.files import write_text

if TYPE_CHECKING:
    from tiny_model import TinyModel

HERE = Path(__file__).parent
# A reward that is the toss of a coin passes for steady once in 256 times.
MORE_ROUNDS = 8
# What the commands would import in each fork.
WARM = ("cli.commands", "cli.train", "commands.train", "backends.local.backend")


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="benchmarks/census", description=__doc__)
    add = parser.add_argument
    add("folder", type=Path, metavar="FOLDER", help="it has a folder for each environment")
    add("names", nargs="*", metavar="NAME", help="try only these, in this order")
    add("--out", type=Path, required=True, metavar="DIR", help="for results and logs; one that has a result is skipped")
    add("--stand-ins", type=Path, default=HERE / "stand_ins", metavar="DIR", help="the folder of stand-ins")
    add("--redo", action="store_true", help="try again those that have a result")
    add("--try-all", action="store_true", help="also try those that need something outside")
    add("--delete", action="store_true", help="delete each virtualenv once its environment has been tried")
    add("--seconds", type=float, default=600, help="the time limit of each stage")
    add("--table", action="store_true", help="try nothing, and print the results so far")
    return parser.parse_intermixed_args()


def chosen(folder: Path, names: list[str]) -> list[str]:
    known = sorted(path.parent.name for path in folder.glob("*/pyproject.toml"))
    if not known:
        raise UserError(f"No folder in {folder} has a pyproject.toml. Give the folder that holds the environments.")
    for name in (name for name in names if name not in known):
        raise UserError(f"{folder} has no environment '{name}'.{did_you_mean(name, known)}")
    return names or known


@cache
def warm_up(out: Path) -> "TinyModel":
    # A fork has no threads, so nothing here may start any.
    os.environ |= {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false", "CUDA_VISIBLE_DEVICES": ""}
    os.environ |= PROCESS_DEFAULTS
    sys.path.append(str(HERE.parents[1] / "tests"))
    gc.disable()
    for module in ("stages", *(f"skyrl_verifiers.{name}" for name in WARM)):
        import_module(module)
    model = import_module("tiny_model").tiny_model(out / "model")
    gc.freeze()
    gc.enable()
    return model


def attempt(name: str, stand_in: StandIn, args: argparse.Namespace) -> Result:
    result = Result(name, bool(stand_in.files))
    if stand_in.needs and not args.try_all:
        return result
    out = args.out.resolve()
    model, folder, log = warm_up(out), out / "work" / name, out / "logs" / f"{name}.log"
    if stand_in.images:
        model = import_module("tiny_model").tiny_vision_model(out / "vision model")
    stages = import_module("stages").Stages(folder, stand_in, model, out / "bytecode")
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(args.folder / name, folder / "source", symlinks=True)  # A build may write beside the source.
    for path in (path for path in stand_in.files if "://" not in path):
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(stand_in.files[path])
    log.parent.mkdir(exist_ok=True)
    log.write_text("")

    def passes(label: str, stage: Callable[[Findings], None]) -> bool:
        with log.open("a") as file:
            print(f"===== {label}", file=file)
        start = time.monotonic()
        findings = result.stages[label] = forked(stage, args.seconds, log)
        findings["seconds"] = round(time.monotonic() - start, 1)
        return "error" not in findings

    if passes("install", stages.install) and passes("prepare", stages.prepare):
        played = passes("play", stages.play)
        # If we fail for no known need, the reference says whether the environment is at fault.
        scored = (played or not stand_in.needs) and passes("reference", stages.reference)
        if played and scored and compare(*result.rewards())[0] == DIFFERS:
            passes("repeat", partial(stages.reference, rounds=MORE_ROUNDS))
        if played:
            passes("train", stages.train)
    if args.delete:
        for part in ("store", "source", "run/model"):
            shutil.rmtree(folder / part, ignore_errors=True)
    return result


def read_result(name: str, args: argparse.Namespace) -> Result:
    """With the need that its stand-in states now, since what a need looks like is learned from a result."""
    stand_in = read_stand_in(args.stand_ins / f"{name}.yaml")
    result = Result(**json.loads((args.out / "results" / f"{name}.json").read_text()))
    return replace(result, needs=stand_in.needs, stops_with=stand_in.stops_with)


def main(args: argparse.Namespace) -> None:
    names, results = chosen(args.folder, args.names), args.out / "results"
    results.mkdir(parents=True, exist_ok=True)
    waiting = [name for name in names if not args.table and (args.redo or not (results / f"{name}.json").exists())]
    stand_ins = {name: read_stand_in(args.stand_ins / f"{name}.yaml") for name in waiting}
    for name, stand_in in stand_ins.items():
        result = attempt(name, stand_in, args)
        write_text(results / f"{name}.json", json.dumps(asdict(result), indent=1))
        seconds = sum(findings["seconds"] for findings in result.stages.values())
        print(f"{name}: {read_result(name, args).verdict()[0]} ({seconds:.0f} s)", file=sys.stderr, flush=True)
    print(table([read_result(path.stem, args) for path in results.glob("*.json")]))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the stage in progress is ended too.
    try:
        main(arguments())
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
