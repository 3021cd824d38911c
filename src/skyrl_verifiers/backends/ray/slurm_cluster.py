"""Ray across the nodes of a Slurm job. As a program, this module is one node, which runs until its input closes."""

import os
import secrets
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from skyrl_verifiers.errors import RunError
from skyrl_verifiers.reporter import Reporter

HEAD, READY = "head", "ray-node "


@contextmanager
def across_the_job(shielded: bool, reporter: Reporter) -> Iterator[dict[str, str]]:
    """Yields the variables by which a run joins. The token is in no file and on no command line."""
    token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    others = int(os.environ["SLURM_JOB_NUM_NODES"]) - 1
    srun = [
        *("srun", "--overlap", "--whole", "--cpu-bind=none", "--export=ALL", "--input=all", "--kill-on-bad-exit=1"),
        *("--job-name=ray", f"--nodes={others}", f"--ntasks={others}", f"--exclude={os.environ['SLURMD_NODENAME']}"),
    ]
    with ExitStack() as stack:

        def start(launcher: list[str], head: str, number: int) -> str:
            command = [*launcher, sys.executable, "-P", "-m", __name__, head, *["shielded"] * shielded]
            pipe = subprocess.PIPE
            nodes = subprocess.Popen(command, env=os.environ | token, stdin=pipe, stdout=pipe, text=True)
            stack.enter_context(nodes)  # Leaving it closes their input, and waits for them.
            assert nodes.stdout is not None
            ready = (line.partition(READY)[2].strip() for line in nodes.stdout if READY in line)
            addresses = [next(ready, "") for _ in range(number)]
            if not all(addresses):
                raise RunError("Ray did not start on every node, and says why above.")
            return addresses[0]

        with reporter.progress(f"Starting Ray on {others + 1} nodes"):
            address = start([], HEAD, 1)
            start(srun, address, others)
        yield token | {"RAY_ADDRESS": address}


def run_node(head: str, shielded: bool) -> None:
    if shielded:
        # Slurm announces a pre-emption with SIGTERM to every process of a step, and the save needs the ranks alive.
        # Ray's programs set handlers of their own, so ignoring it would not do. They do inherit the mask.
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    with os.fdopen(os.dup(1), "w") as answer:
        os.dup2(2, 1)
        from skyrl_verifiers.backends.ray.internals import ray_node

        # Only its owner can enter it. It is not under TMPDIR, which may be too long for the path of a socket.
        with (
            tempfile.TemporaryDirectory(prefix="skyvf-", dir="/tmp", ignore_cleanup_errors=True) as folder,
            ray_node(None if head == HEAD else head, len(os.sched_getaffinity(0)), folder) as address,
        ):
            print(f"{READY}{address}", file=answer, flush=True)
            sys.stdin.read()


if __name__ == "__main__":
    run_node(sys.argv[1], "shielded" in sys.argv[2:])
