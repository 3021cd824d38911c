"""`skyvf`. Exit status 0 means done, 2 that the input is wrong, and 1 anything else."""

import os
import signal
import sys
import time
from argparse import Namespace
from collections.abc import Callable
from pkgutil import resolve_name
from types import FrameType
from typing import TYPE_CHECKING, Any

from skyrl_verifiers.cli.arguments import build_parser, parse
from skyrl_verifiers.errors import Interrupted, RunError, UserError

if TYPE_CHECKING:
    from skyrl_verifiers.cli.terminal import Terminal

# `uv run` passes on a Ctrl-C that has already reached us, and the echo must not cut the clean-up short.
ECHO_SECONDS = 1.0


def main(argv: list[str] | None = None) -> int:
    parser = build_parser()
    if "_ARGCOMPLETE" in os.environ:  # A shell is asking, and this exits with the answer.
        resolve_name("skyrl_verifiers.cli.completion:answer")(parser)
    args = parse(parser, argv)
    # How the GPU runtime's Python runs the same command.
    args.again = ["skyrl_verifiers.cli.main", *(sys.argv[1:] if argv is None else argv)]
    return run_command(lambda terminal: dispatch(args, terminal))


def dispatch(args: Namespace, terminal: "Terminal") -> None:
    # Imported only now, so that `--help` is quick and only the commands that need torch load it.
    resolve_name(f"skyrl_verifiers.cli.{args.function}")(args, terminal)


def run_command(command: Callable[["Terminal"], None]) -> int:
    from skyrl_verifiers.cli.terminal import Terminal

    terminal = Terminal()
    previous = _interrupt_at_once()
    try:
        command(terminal)
    except UserError as error:
        terminal.error(str(error))
        return 2
    except RunError as error:
        terminal.error(str(error))
        return 1
    except (Interrupted, KeyboardInterrupt) as stop:
        terminal.note(f"Stopped. {stop}".strip())
        return 1
    except BrokenPipeError:  # As under `| head`.
        sys.stdout = None
        return 1
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    return 0


def _interrupt_at_once() -> dict[signal.Signals, Any]:
    """asyncio's own handler would wait for the next `await`, and a training step has none."""
    last = -ECHO_SECONDS

    def interrupt(number: int, frame: FrameType | None) -> None:
        nonlocal last
        if time.monotonic() - last >= ECHO_SECONDS:
            last = time.monotonic()
            raise KeyboardInterrupt

    return {number: signal.signal(number, interrupt) for number in (signal.SIGINT, signal.SIGTERM)}


if __name__ == "__main__":
    sys.exit(main())
