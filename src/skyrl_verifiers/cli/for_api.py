"""`python -m skyrl_verifiers.cli.for_api FILE CALLER WORDS...`: `skyvf WORDS`, which leaves its outcome in FILE.

`commands/child.py` starts it for the Python API. CALLER is that process's id.
"""

import json
import os
import signal
import sys
import threading
import time
from pathlib import Path
from typing import Any

from skyrl_verifiers.cli.arguments import build_parser, parse
from skyrl_verifiers.cli.main import dispatch, run_command
from skyrl_verifiers.cli.terminal import Terminal
from skyrl_verifiers.errors import CheckFailed, Interrupted, RunError, UserError
from skyrl_verifiers.files import write_text
from skyrl_verifiers.secrets import Redactor


def main(argv: list[str]) -> int:
    file, caller, *words = argv
    args = parse(build_parser(), words)
    args.again = ["skyrl_verifiers.cli.for_api", *argv]
    threading.Thread(target=_stop_without, args=[int(caller)], daemon=True).start()

    def command(terminal: Terminal) -> None:
        ending: dict[str, Any] = {}
        try:
            dispatch(args, terminal)
        except CheckFailed:
            pass  # Its result says so.
        except UserError as error:
            ending["refused"] = str(error)
        except RunError as error:
            ending["failed"] = str(error)
        except (Interrupted, KeyboardInterrupt) as stop:
            ending["stopped"] = str(stop)
        write_text(Path(file), json.dumps(Redactor().tree(terminal.outcome | ending)))

    return run_command(command)


def _stop_without(caller: int) -> None:
    """A notebook's kernel may be killed, and nobody would then see the run or stop it."""
    while os.getppid() == caller:
        time.sleep(1)
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
