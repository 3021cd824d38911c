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
from skyrl_verifiers.report.sizes import Record
from skyrl_verifiers.runs.folder import RunFolder

COMPARISON = "comparison.html"


def report(args: Namespace, terminal: Terminal) -> None:
    given = list(dict.fromkeys(map(absolute, args.run_dirs)))
    try:
        folders = list(dict.fromkeys(run for folder in given for run in _runs_in(folder)))
        if len(folders) > MOST_RUNS:
            raise UserError(f"A page holds at most {MOST_RUNS} runs, and {len(folders)} were given. Choose fewer.")
        runs = [_opened(folder, len(folders) > 1) for folder in folders]
        default = str(RunFolder(given[0]).report) if len(given) == 1 else COMPARISON
        output = _output(default if args.output is None else args.output)
    except OSError as error:
        raise UserError(f"Cannot open {error.filename}: {error.strerror}. Check the path.") from error
    try:
        with making_folder(output.parent):
            data = write_page(output, dict(zip(run_names(folders), map(RunReader, runs), strict=True)))
    except OSError as error:
        raise RunError(f"The page {output} was not written ({error}).") from error
    terminal.result(data["learned"], "bold")
    for run in data["runs"]:
        for sentence in named_sentences(run["answers"], run["name"] if len(runs) > 1 else ""):
            terminal.result(sentence)
        for note in filter(None, (run["best"], run["overlap"])):
            terminal.result(f"{run['name']}: {note}" if len(runs) > 1 else note)
        for warning in run["warnings"]:
            terminal.warn(f"{run['name']}: {warning}")
    if data["comparison"]:
        _print_comparison(data["comparison"], terminal)
    terminal.result(f"Report: {output}")


def _print_comparison(comparison: Record, terminal: Terminal) -> None:
    terminal.result("")
    if comparison["headline"]:
        terminal.result(comparison["headline"], "bold")
    for result in comparison["results"]:
        terminal.result(f"{result['about']}: {result['sentence']}" if result["about"] else result["sentence"])
        rows = [
            (comparison["arms"][row["arm"]]["name"], row["mean"], row["spread"], row["gap"], row["standing"])
            for row in result["rows"]
        ]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for row in rows if len(rows) > 1 else ():
            terminal.result("  " + "  ".join(map(str.ljust, row, widths)).rstrip())
    for note in comparison["notes"]:
        terminal.result(note)


def _runs_in(folder: Path) -> list[Path]:
    """The folder itself, unless it only holds runs, as a sweep's does."""
    if not folder.is_dir() or _has_begun(folder):
        return [folder]
    return sorted(filter(_has_begun, folder.iterdir())) or [folder]


def _has_begun(folder: Path) -> bool:
    run = RunFolder(folder)
    return any(map(os.path.exists, (folder / "run.json", run.metrics, run.rollouts, run.logs / "trainer.log")))


def _opened(folder: Path, among_others: bool) -> RunFolder:
    """Among others, a run that failed before its first step is named on the page, and not refused."""
    run = RunFolder(folder)
    if not folder.is_dir():
        raise UserError(f"{folder} is not a folder. Give the folder that a run printed.")
    readable = run.metrics.is_file() or run.rollouts.is_dir() or (among_others and _has_begun(folder))
    if (folder / "run.json").exists() or not readable:
        run.read_start()  # It refuses what is not a run, and the run of a later release.
    return run


def _output(given: str) -> Path:
    output = absolute(given)
    if output.is_dir() or given.endswith("/"):
        raise UserError(f"{output} is a folder. Give --output a file's name, such as {output / 'report.html'}.")
    if output.parent.is_dir() and not os.access(output.parent, os.W_OK):
        raise UserError(f"Cannot write to the folder {output.parent}. Give --output a file elsewhere.")
    return output
