"""Progress and messages for a person. Results go to standard output, and everything else to standard error."""

import os
import re
import shlex
import shutil
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

from rich.console import Console
from rich.progress import BarColumn, Progress, ProgressColumn, SpinnerColumn, Task, TextColumn, TimeElapsedColumn
from rich.text import Text

from skyrl_verifiers.reporter import Reporter
from skyrl_verifiers.secrets import redact

# Control characters, and those that reorder or break a line: text from a model must not drive the terminal.
UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
LONGEST_WARNING = 1000


def plain(text: str, style: str = "") -> Text:
    """Text that is shown as it is: no markup, no escape sequences and no secrets."""
    return Text(UNSAFE.sub(lambda match: ascii(match[0])[1:-1], redact(text)), style)


class CountColumn(ProgressColumn):
    def render(self, task: Task) -> Text:
        if task.total is not None:
            return Text(f"{task.completed:.0f}/{task.total:.0f}")
        return Text(f"{task.completed:.0f}" if task.completed else "")


class Terminal(Reporter):
    def __init__(self) -> None:
        self.out = Console(highlight=False, soft_wrap=True)
        self.err = Console(highlight=False, soft_wrap=True, stderr=True)
        self.program = _program()
        columns = (SpinnerColumn(), TextColumn("{task.description}", markup=False), BarColumn(), CountColumn())
        self._bars = Progress(
            *columns,
            TimeElapsedColumn(),
            console=self.err,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
            refresh_per_second=4,
            disable=not self.err.is_terminal,
        )
        self._announced: set[str] = set()
        self.outcome: dict[str, Any] = {}
        """For the Python API, in JSON's types: the command's `result`, and the `run_dir` of a run."""

    def note(self, text: str) -> None:
        self.err.print(plain(text))

    def warn(self, text: str) -> None:
        self.err.print(Text.assemble(("warning: ", "bold yellow"), plain(text)[:LONGEST_WARNING]))

    def error(self, text: str) -> None:
        self.err.print(Text.assemble(("error: ", "bold red"), plain(text)))

    def result(self, line: Text | str, style: str = "") -> None:
        # Live bars must be redrawn below a new line, which only their own console can do.
        console = self.err if self._bars.tasks and self.err.is_terminal and self.out.is_terminal else self.out
        console.print(plain(line, style) if isinstance(line, str) else line)

    def step(self, step: int, total: int, metrics: Mapping[str, float]) -> None:
        line = Text(f"step {step:>{len(str(total))}}/{total}", "dim")
        for label, key, shape in (
            ("reward", "reward/avg_raw_reward", "6.3f"),
            ("teacher KL", "opd/reverse_kl", "6.3f"),
            ("entropy", "policy/policy_entropy", "5.2f"),
            ("tokens", "generate/avg_assistant_tokens", "5.1f"),
            ("cut off", "rollout/avg_truncated", "4.0%"),
        ):
            if key in metrics:
                line.append(f"  {label} ").append(format(metrics[key], shape), "not dim")
        if "timing/step" in metrics:
            line.append(f"  {metrics['timing/step']:.1f} s")
        if failed := metrics.get("rollout/num_failed"):
            line.append(f"  {failed} failed", "not dim yellow")
        if metrics.get("trainer/skipped_update"):
            line.append("  no update", "not dim yellow")
        if "eval/all/avg_score" in metrics:
            line.append(f"  held-out {metrics['eval/all/avg_score']:.3f}", "not dim bold")
        if "eval/all/opd/reverse_kl" in metrics:
            line.append(f"  held-out KL {metrics['eval/all/opd/reverse_kl']:.3f}", "not dim bold")
        self.result(line)

    @contextmanager
    def progress(self, label: str, total: int | None = None, done: int = 0) -> Iterator[Callable[[], None]]:
        if not self.err.is_terminal and label not in self._announced:
            self._announced.add(label)
            self.note(f"{label}...")
        task = self._bars.add_task(plain(label).plain, total=total, completed=done)
        self._bars.start()
        try:
            yield lambda: self._bars.advance(task)
        finally:
            self._bars.remove_task(task)
            if not self._bars.tasks and self.err.is_terminal:
                self._bars.stop()

    @contextmanager
    def diverting_output(self, log: IO[str]) -> Iterator[None]:
        # By descriptor, since libraries keep their own references to the streams and some write from C.
        with ExitStack() as stack:
            for console, stream, descriptor in ((self.out, sys.stdout, 1), (self.err, sys.stderr, 2)):
                stream.flush()
                original = os.dup(descriptor)
                copy = stack.enter_context(
                    os.fdopen(original, "w", encoding=stream.encoding, errors="backslashreplace")
                )
                stack.callback(setattr, console, "file", stream)
                stack.callback(os.dup2, original, descriptor)
                stack.callback(stream.flush)
                console.size = console.size  # Fixed now, while it can still be asked for.
                console.file = copy
                os.dup2(log.fileno(), descriptor)
            yield


def _program() -> str:
    """`skyvf`, or its whole path if a new shell would not find it: `uv run` lends its own PATH."""
    path = Path(sys.executable).with_name("skyvf")
    found = shutil.which("skyvf")
    on_path = (
        found is not None and Path(found).resolve() == path.resolve() and "UV_RUN_RECURSION_DEPTH" not in os.environ
    )
    return "skyvf" if on_path or not path.exists() else shlex.quote(str(path))
