"""`skyvf report`."""

import os
from argparse import Namespace
from pathlib import Path

from skyrl_verifiers.cli.terminal import Terminal
from skyrl_verifiers.errors import RunError, UserError
from skyrl_verifiers.files import absolute, making_folder
from skyrl_verifiers.report.answer import named_sentences
from skyrl_verifiers.report.page import MOST_RUNS, run_names, write_page
from skyrl_verifiers.report.reader import RunReader
from skyrl_verifiers.runs.folder import RunFolder

COMPARISON = "comparison.html"


def report(args: Namespace, terminal: Terminal) -> None:
    folders = list(dict.fromkeys(map(absolute, args.run_dirs)))
    if len(folders) > MOST_RUNS:
        raise UserError(f"A page holds at most {MOST_RUNS} runs, and {len(folders)} were given. Choose fewer.")
    try:
        runs = [_run_in(folder) for folder in folders]
        output = _output(args.output, runs)
    except OSError as error:
        raise UserError(f"Cannot open {error.filename}: {error.strerror}. Check the path.") from error
    try:
        with making_folder(output.parent):
            data = write_page(output, dict(zip(run_names(folders), map(RunReader, runs), strict=True)))
    except OSError as error:
        raise RunError(f"The page {output} was not written ({error}).") from error
    terminal.result(data["headline"], "bold")
    for run in data["runs"]:
        for sentence in named_sentences(run["answers"], run["name"] if len(runs) > 1 else ""):
            terminal.result(sentence)
        for note in filter(None, (run["best"], run["overlap"])):
            terminal.result(f"{run['name']}: {note}" if len(runs) > 1 else note)
        for warning in run["warnings"]:
            terminal.warn(f"{run['name']}: {warning}")
    terminal.result(f"Report: {output}")


def _run_in(folder: Path) -> RunFolder:
    run = RunFolder(folder)
    if not folder.is_dir():
        raise UserError(f"{folder} is not a folder. Give the folder that a run printed.")
    if (folder / "run.json").exists() or not (run.metrics.is_file() or run.rollouts.is_dir()):
        if not (folder / "run.json").exists() and any(folder.glob("*/run.json")):
            raise UserError(f"{folder} holds runs, and is not one. Name them, as in {folder}/*.")
        run.read_start()  # It refuses what is not a run, and the run of a later release.
    return run


def _output(given: str | None, runs: list[RunFolder]) -> Path:
    if given is None:
        given = str(runs[0].report) if len(runs) == 1 else COMPARISON
    output = absolute(given)
    if output.is_dir() or given.endswith("/"):
        raise UserError(f"{output} is a folder. Give --output a file's name, such as {output / 'report.html'}.")
    if output.parent.is_dir() and not os.access(output.parent, os.W_OK):
        raise UserError(f"Cannot write to the folder {output.parent}. Give --output a file elsewhere.")
    return output
