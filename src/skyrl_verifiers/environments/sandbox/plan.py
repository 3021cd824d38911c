"""What the kinds of sandbox have in common."""

from dataclasses import dataclass
from subprocess import Popen

from skyrl_verifiers.worker.sandbox.link import SandboxFailure


def await_ready(process: Popen[bytes], problem: str) -> None:
    """A sandbox's first process prints this word. What comes before it is the reason, if it never does."""
    assert process.stdout is not None
    said = b""
    while (line := process.stdout.readline()) != b"ready\n":
        if not line:
            raise SandboxFailure(f"{problem} {said.decode(errors='replace').strip()[-500:]}".strip())
        said += line


@dataclass(frozen=True)
class SandboxPlan:
    """What the user allows a worker's sandboxes. The worker has no say in it."""

    runtime: str
    network: bool
    memory: int
    disk: int
    processes: int
    packages: str
    """The folder of the packages that were installed for this environment's sandboxes."""
    environment: list[str]
    """Its virtualenv, which only a sandbox for one of its tool servers sees."""
    private: list[str]
    """Folders that stay hidden even if they lie among the system's."""
