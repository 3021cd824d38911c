"""Train the runs of a sweep that have not finished, one after another, each in a child process."""

import shlex
from contextlib import ExitStack, chdir
from pathlib import Path

from skyrl_verifiers.buckets import is_url
from skyrl_verifiers.commands.child import run_in_child
from skyrl_verifiers.commands.inputs.data_files import TRAIN_DATA, VAL_DATA
from skyrl_verifiers.commands.sweep.checks import override
from skyrl_verifiers.config.keys import Values
from skyrl_verifiers.data.folder import files_at_start
from skyrl_verifiers.errors import Interrupted, RunError, UserError
from skyrl_verifiers.files import locked, sha256
from skyrl_verifiers.reporter import Reporter
from skyrl_verifiers.runs.sweep import Sweep, SweepFolder, SweptRun
from skyrl_verifiers.secrets import map_texts


def finish_sweep(folder: SweepFolder, reporter: Reporter) -> list[str]:
    """The names of the runs that failed. A failure does not stop the others."""
    sweep, failed = folder.read(), []
    with ExitStack() as stack:
        try:
            stack.enter_context(locked(folder.path, wait=False))
        except BlockingIOError as error:
            raise UserError(f"The sweep in {folder.path} is still going. Stop it, or wait for it.") from error
        for number, run in enumerate(sweep.runs, 1):
            heading = f"Run {number} of {len(sweep.runs)} ({' '.join(run.swept) or run.name})"
            try:
                if folder.run(run.name).status() == "finished":
                    reporter.note(f"{heading} has already finished.")
                else:
                    reporter.note(f"\n{heading}")
                    _train(folder, sweep, run)
            except (UserError, RunError, OSError) as error:
                reporter.note(str(error))
                reporter.warn(f"{heading} failed.")
                failed.append(run.name)
            except KeyboardInterrupt:
                raise Interrupted(f"To go on with the sweep:\n  {resume_command(folder, reporter)}") from None
    return failed


def resume_command(folder: SweepFolder, reporter: Reporter) -> str:
    return f"{reporter.program} train --resume {shlex.quote(str(folder.path))}"


def _train(folder: SweepFolder, sweep: Sweep, swept: SweptRun) -> None:
    run, tasks = folder.run(swept.name), _tasks_now(folder, sweep, swept)
    if (run.path / "run.json").exists():
        has_copies = is_url(run.read_start()["settings"].get("trainer.ckpt_path") or "")
        words = [
            f"--resume={run.path}",
            *(override(key, tasks[key]) for key in (TRAIN_DATA, VAL_DATA) if not has_copies),
        ]
    else:
        if run.path.exists():
            folder.set_aside(run)
        words = [*swept.words, *(override(*item) for item in (tasks | {"run_dir": str(run.path)}).items())]
        words += [f"--config={folder.config}"] * sweep.has_config + [f"--config-name={sweep.recipe}"] * bool(
            sweep.recipe
        )
    with chdir(sweep.cwd):
        run_in_child(["train", *words])


def _tasks_now(folder: SweepFolder, sweep: Sweep, run: SweptRun) -> Values:
    """The sweep's folder may have moved, and `skyvf prepare` may have put other tasks in the place of its own."""

    def moved(name: str, text: str) -> str:
        return str(folder.path) + text.removeprefix(sweep.path) if text.startswith(f"{sweep.path}/") else text

    tasks: Values = map_texts(run.tasks, moved)
    files = files_at_start([*tasks[TRAIN_DATA], *tasks[VAL_DATA]], run.digests, fit=lambda files: True)
    for file, digest in zip(map(Path, files), run.digests, strict=True):
        if not file.is_file() or sha256(file) != digest:
            raise UserError(
                f"{file} is missing, or has changed since the sweep began. Restore it, or start a new sweep."
            )
    training = len(tasks[TRAIN_DATA])
    return tasks | {TRAIN_DATA: files[:training], VAL_DATA: files[training:]}
