"""`skyvf train --multirun`, and `skyvf train --resume` of a sweep's folder."""

import sys
from argparse import Namespace

from skyrl_verifiers.cli.arguments import build_parser
from skyrl_verifiers.cli.plan import require_room
from skyrl_verifiers.cli.settings import loading_skyrl, require_environments, silenced, split_words
from skyrl_verifiers.cli.terminal import Terminal
from skyrl_verifiers.errors import RunError, UserError, count
from skyrl_verifiers.files import absolute
from skyrl_verifiers.runs.sweep import SweepFolder


def train(args: Namespace, terminal: Terminal) -> None:
    """One run or a sweep, whichever the words ask for."""
    if args.resume and (folder := SweepFolder(absolute(args.resume))).record.is_file():
        if args.words or args.dry_run:
            raise UserError(
                "A sweep goes on as it began. Give --resume alone, or give it the folder of one run and change that."
            )
        _finish(folder, terminal)
    elif args.multirun and args.resume:
        raise UserError(f"{absolute(args.resume)} is not a sweep's folder. To resume one run, leave --multirun out.")
    elif args.multirun:
        _start(args, terminal)
    else:
        from skyrl_verifiers.cli.train import train as one_run

        one_run(args, terminal)


def _start(args: Namespace, terminal: Terminal) -> None:
    env_id, overrides = split_words(args.words)
    notes: list[str] = []
    with loading_skyrl(terminal):
        from skyrl_verifiers.commands.sweep.checks import SweepRequest, checked_runs, naming
        from skyrl_verifiers.commands.sweep.start import start_sweep
        from skyrl_verifiers.config.resolve import as_yaml, warnings_about

        request = SweepRequest(env_id, args.config_name, args.config, overrides)
        path, runs = checked_runs(request, [], notes)
    for note in dict.fromkeys(notes):
        terminal.note(note)
    for warning in dict.fromkeys(text for run in runs for text in warnings_about(run.cfg, run.settings.chosen)):
        terminal.warn(warning)
    for run in (run for run in runs if run.cfg.backend == "gpu"):
        with naming(run.combination):
            require_room(run.settings, run.cfg, args.dry_run, terminal)
    if args.dry_run:
        sys.stdout.write("".join(f"---\n{run.settings.heading()}{as_yaml(run.cfg)}" for run in runs))
        return
    for run in runs:
        with naming(run.combination):
            require_environments(run.settings)
    with silenced(terminal):
        start_sweep(folder := SweepFolder(path), request, runs, terminal)
    terminal.note(f"Sweep folder: {path}, for {count(len(runs), 'run')}.")
    _finish(folder, terminal)


def _finish(folder: SweepFolder, terminal: Terminal) -> None:
    with loading_skyrl(terminal):
        from skyrl_verifiers.cli.report import report
        from skyrl_verifiers.commands.sweep.runs import finish_sweep, resume_command
    failed = finish_sweep(folder, terminal)
    names = [run.name for run in folder.read().runs]
    if len(failed) < len(names):
        terminal.result("")
        report(build_parser().parse_args(["report", str(folder.path)]), terminal)
    if failed:
        raise RunError(
            f"{len(failed)} of {count(len(names), 'run')} failed, and no result counts them: {', '.join(failed)}. "
            f"To try them again:\n  {resume_command(folder, terminal)}"
        )
