"""Sandboxes for this process, and stand-ins for Podman and Docker, so that no test reaches a real engine."""

import os
import sys
from contextlib import contextmanager

import psutil

from skyrl_verifiers.config.rollout import RolloutOptions, SandboxOptions
from skyrl_verifiers.environments.install import bundled
from skyrl_verifiers.environments.sandbox.offer import offering_sandboxes, sandbox_settings
from skyrl_verifiers.worker.sandbox import link

# It keeps no command apart from the machine: it only answers as an engine does, and notes what it was asked.
ENGINE = """
import json, os, pathlib, sys

here, (verb, *words) = pathlib.Path(__file__).parent, sys.argv[1 + sys.argv[1].startswith("--") :]
with open(here / "calls", "a") as calls:
    print(json.dumps(sys.argv[1:]), file=calls)
if verb == "run":
    if any("missing" in word for word in words):
        sys.exit("manifest unknown")
    (here / words[words.index("--name") + 1]).touch()
    os.execvp("sh", ["sh", *words[-2:]])
if verb == "exec":
    name, *argv = (word for word in words if word != "--interactive")
    if not (here / name).exists():
        sys.exit("no such container")
    os.setsid()
    os.execvp(argv[0], [str(here / word[9:]) if word.startswith("/dev/shm/") else word for word in argv])
if verb == "inspect":
    print(0 if "--size" in words else str((here / words[-1]).exists()).lower())
if verb == "rm":
    (here / words[-1]).unlink(missing_ok=True)
"""


def stand_in(folder, patch, **programs):
    """Puts programs first on the PATH. An engine that is not given is there, but does not work."""
    folder.mkdir(exist_ok=True)
    for name, code in (dict.fromkeys(("podman", "docker"), "raise SystemExit('no server')") | programs).items():
        (folder / name).write_text(f"#!{sys.executable} -IS\n{code}\n")
        (folder / name).chmod(0o755)
    patch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")


@contextmanager
def linked(**options):
    """This process takes a worker's place."""
    settings = sandbox_settings(RolloutOptions(sandbox=SandboxOptions(**options)))
    with offering_sandboxes(bundled("reverse-words"), settings) as descriptor:
        link.connect({**settings, "descriptor": os.dup(descriptor)}, [])
        try:
            yield
        finally:
            link.settings.pop("service").close()
            link.settings.clear()
            link.warnings.clear()


def agents():
    """The first process of each sandbox that this process has led to."""
    found = []
    for child in psutil.Process().children(recursive=True):
        try:
            found += [child] if child.cmdline()[3:4] == ["/opt/agent.py"] else []
        except psutil.Error:
            continue
    return found
