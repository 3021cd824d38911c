"""A sandbox of the system's programs, a bare Python, and a small disk in memory."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from skyrl_verifiers.environments.sandbox.plan import SandboxPlan, await_ready
from skyrl_verifiers.worker.sandbox.link import SandboxFailure
from skyrl_verifiers.worker.wire import SANDBOX_PACKAGES

HERE = Path(__file__).parent
PYTHON = Path(sys.executable).resolve()
VERSION = sysconfig.get_python_version()
VIRTUALENV, AGENT = "/opt/python", "/opt/agent.py"
# Before this, a user's processes were counted all together, so one sandbox could use up the others' limit.
OLDEST_LINUX = (5, 14)
SYSTEM = ("/bin", "/sbin", "/lib", "/lib32", "/lib64", "/nix/store", "/gnu/store")
# The rest of /etc may hold passwords, such as a package index's.
SETTINGS = ("alternatives", "ld.so.cache", "ssl/certs", "pki/ca-trust", "pki/tls/certs", "fonts", "java*", "os-release")
SHARED_MEMORY = 64 << 20
VARIABLES = {
    "PATH": f"{VIRTUALENV}/bin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
    "HOME": "/root",
    "LANG": "C.UTF-8",
    # A thread for each core of a large machine would use up the limits on processes and memory.
    **dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1"),
}


@contextmanager
def running(plan: SandboxPlan, door: socket.socket, with_environment: bool) -> Iterator[Callable[[], object]]:
    """Yields, once the sandbox answers at the door, a function that waits for its end."""
    if sys.platform != "linux" or tuple(map(int, re.findall(r"\d+", os.uname().release)[:2])) < OLDEST_LINUX:
        raise SandboxFailure("It needs Linux 5.14 or later.", fatal=True)
    if (program := shutil.which("bwrap")) is None:
        raise SandboxFailure("bwrap is not on the PATH.", fatal=True)
    Path(plan.packages).mkdir(parents=True, exist_ok=True)
    Path(plan.packages).chmod(0o755)
    root = os.geteuid() == 0 and Path("/proc/self/uid_map").read_text().split()[:2] == ["0", "0"]
    setup = {"root": root, "memory": plan.memory, "processes": plan.processes, **_furniture(plan.network)}
    argv = [program, *_isolation(plan, root), *_mounts(plan, with_environment)]
    argv += ["--", str(PYTHON), "-I", "-S", AGENT, json.dumps(setup)]
    with subprocess.Popen(
        argv, env=VARIABLES, stdin=door.fileno(), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, process_group=0
    ) as process:
        try:
            await_ready(process, "bubblewrap cannot start a sandbox.")
            yield process.wait
        finally:
            if process.poll() is None:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)


def _isolation(plan: SandboxPlan, root: bool) -> list[str]:
    words = ["--unshare-pid", "--unshare-ipc", "--unshare-uts", "--unshare-cgroup-try", "--hostname", "sandbox"]
    words += ["--as-pid-1", "--die-with-parent", "--cap-drop", "ALL", *([] if plan.network else ["--unshare-net"])]
    if root:  # Only root can mount what is in root's folders. The agent then gives all of this up.
        return [*words, "--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID", "--cap-add", "CAP_CHOWN"]
    return [*words, "--unshare-user", "--disable-userns", "--uid", "0", "--gid", "0"]


def _mounts(plan: SandboxPlan, with_environment: bool) -> list[str]:
    words = ["--size", str(plan.disk), "--tmpfs", "/", "--proc", "/proc", "--dev", "/dev"]
    words += ["--size", str(SHARED_MEMORY), "--tmpfs", "/dev/shm", "--remount-ro", "/dev"]
    system = [path for path in Path("/usr").iterdir() if path.name not in ("src", "local")] + list(map(Path, SYSTEM))
    for link in filter(Path.is_symlink, system):
        words += ["--symlink", str(link.readlink()), str(link)]
    shown = [path for path in system if path.is_dir() and not path.is_symlink()]
    shown += [path for name in SETTINGS for path in Path("/etc").glob(name)]
    shown += [Path("/etc", name) for name in ("resolv.conf", "hosts") if plan.network]
    library = PYTHON.parents[1] / "lib"
    for path in sorted({PYTHON, library, *map(Path, plan.environment if with_environment else ())}):
        shown += [] if any(map(path.is_relative_to, shown)) else [path]
    for folder in sorted({parent for path in shown for parent in path.parents[:-1]}):
        words += ["--dir", str(folder)]  # Those that a mount makes for itself are closed to other users.
    for path in shown:
        words += ["--ro-bind-try", str(path), str(path)]
    for path in sorted({*library.glob("python*/*-packages"), *(Path(name).resolve() for name in plan.private)}):
        if path.is_dir() and any(parent in shown for parent in path.parents) and not PYTHON.is_relative_to(path):
            words += ["--tmpfs", str(path), "--remount-ro", str(path)]
    return [
        *words,
        "--dir",
        "/opt",
        "--ro-bind",
        plan.packages,
        SANDBOX_PACKAGES,
        "--ro-bind",
        str(HERE / "agent.py"),
        AGENT,
    ]


def _furniture(network: bool) -> dict[str, object]:
    """What the agent puts on the disk. The first folder is the current one."""
    site = f"{VIRTUALENV}/lib/python{VERSION}/site-packages"
    files = {
        "/etc/passwd": "root:x:0:0:root:/root:/bin/bash\n",
        "/etc/group": "root:x:0:\n",
        f"{VIRTUALENV}/pyvenv.cfg": f"home = {PYTHON.parent}\ninclude-system-site-packages = false\n",
        **{f"{VIRTUALENV}/bin/{name}": '#!/bin/sh\nexec python -m pip "$@"\n' for name in ("pip", "pip3")},
    }
    if not network:
        files |= {
            "/etc/hosts": "127.0.0.1 localhost sandbox\n",
            f"{site}/pip.py": (HERE / "offline_pip.py").read_text(),
        }
    links = {f"{VIRTUALENV}/bin/{name}": str(PYTHON) for name in ("python", "python3")}
    return {"folders": ["/workspace", "/root", "/tmp", "/var/tmp", site], "files": files, "links": links}
