"""`python -m skyrl_verifiers.cli.allocation STRATEGY shielded|exposed COMMAND...`, which a Slurm script calls.

It starts Ray on every node of the job, and runs COMMAND on that cluster.
"""

import os
import subprocess
import sys

from skyrl_verifiers.backends.ray import runtime
from skyrl_verifiers.backends.ray.slurm_cluster import across_the_job
from skyrl_verifiers.cli.main import run_command
from skyrl_verifiers.cli.terminal import Terminal


def main(argv: list[str]) -> int:
    strategy, shield, *command = argv
    status = 0

    def on_the_cluster(terminal: Terminal) -> None:
        nonlocal status
        runtime.enter(strategy, ["skyrl_verifiers.cli.allocation", *argv], terminal)
        with (
            across_the_job(shield == "shielded", terminal) as variables,
            subprocess.Popen(command, env=os.environ | variables) as trainer,
        ):
            while trainer.returncode is None:
                try:
                    status = trainer.wait()
                except KeyboardInterrupt:
                    trainer.terminate()  # It saves the run, for which it still needs Ray.

    return run_command(on_the_cluster) or status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
