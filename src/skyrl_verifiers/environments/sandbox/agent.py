"""Process 1 of a bubblewrap sandbox: `python agent.py SETUP`, with the door as its standard input.

A message at the door is one byte with descriptors, of which the first is a socket for that call alone.

- With three more, which are a command's input, output and errors, the call's first line is `{"argv", "variables",
  "folder", "child_seconds"}`. Each later byte is a signal for the command. The answer is a line with its exit status.
- Alone, it is answered by a new TCP socket of the sandbox's own network.

No command can signal process 1, and they all end with it. Importing `json`, `signal` and `socket` would be a third
of a sandbox's start, so it uses the C modules beneath them.
"""
# ruff: noqa: PTH101, PTH103, PTH116, PTH118, PTH123, PTH208, PTH211

import _json
import _signal as signal  # type: ignore[import-not-found]
import _socket as socket
import ctypes
import os
import resource
import select
import struct
import sys
import time
import warnings  # noqa: F401 - `os.execvpe` would import it anew for each command.

NOBODY = 65534
SET_DUMPABLE, CAPABILITY_VERSION = 4, 0x20080522
WATCH_SECONDS = 0.25
# A sandbox with more threads at work than this gives way to the others.
FAIR_THREADS = 4
PAGE, TICKS = os.sysconf("SC_PAGE_SIZE"), os.sysconf("SC_CLK_TCK")
# What the kernel keeps for a file, however empty.
FILE_BYTES = 1024

libc = ctypes.CDLL(None, use_errno=True)


class Running:
    """A process of the sandbox, from its line in /proc."""

    def __init__(self, pid: int) -> None:
        fields = _read(f"/proc/{pid}/stat").rpartition(b")")[2].split()
        self.pid, self.parent, self.group = pid, int(fields[1]), int(fields[2])
        self.session, self.has_ended = int(fields[3]), fields[0] == b"Z"
        self.busy_threads = int(fields[17]) if fields[0] == b"R" else 0
        self.age = time.clock_gettime(time.CLOCK_BOOTTIME) - int(fields[19]) / TICKS
        self.memory = int(fields[21]) * PAGE

    def own_memory(self) -> int:
        """With a share of the pages that it has in common with others. This is slower to find."""
        try:
            return int(_read(f"/proc/{self.pid}/smaps_rollup").partition(b"Pss:")[2].split()[0]) * 1024
        except (OSError, IndexError):
            return self.memory


class _JsonOptions:
    strict, object_hook, object_pairs_hook, parse_float, parse_int, parse_constant = True, None, None, float, int, float


def _parsed(text: str) -> dict:
    return _json.make_scanner(_JsonOptions)(text, 0)[0]  # type: ignore[arg-type]


def _read(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return file.read(4096)


def _write(path: str, text: str) -> None:
    with open(path, "w", encoding="utf-8") as file:
        file.write(text)


def _leave_root() -> None:
    """Root has no limit on processes, and owns the system's files. Commands still see themselves as root."""
    for path in ("/", *(entry.path for entry in os.scandir("/") if entry.is_dir(follow_symlinks=False))):
        if os.stat(path).st_dev == os.stat("/").st_dev:
            os.chown(path, NOBODY, NOBODY)
    os.chown("/dev/shm", NOBODY, NOBODY)
    os.setgroups([])
    os.setgid(NOBODY)
    os.setuid(NOBODY)
    libc.prctl(SET_DUMPABLE, ctypes.c_ulong(1))
    os.unshare(os.CLONE_NEWUSER)  # Processes are counted for each such namespace.
    _write("/proc/self/setgroups", "deny")
    _write("/proc/self/uid_map", f"0 {NOBODY} 1")
    _write("/proc/self/gid_map", f"0 {NOBODY} 1")
    _write("/proc/sys/user/max_user_namespaces", "0")  # In one of its own, a command could mount a larger disk.
    if libc.capset((ctypes.c_uint32 * 2)(CAPABILITY_VERSION, 0), bytes(24)):
        raise OSError(ctypes.get_errno(), "Capabilities cannot be dropped")


def _furnish(setup: dict) -> None:
    os.umask(0o022)
    for path in (*setup["folders"], *map(os.path.dirname, [*setup["files"], *setup["links"]])):
        os.makedirs(path, exist_ok=True)
    for path, text in setup["files"].items():
        _write(path, text)
        os.chmod(path, 0o755 if text.startswith("#!") else 0o644)
    for path, target in setup["links"].items():
        os.symlink(target, path)


def _start(request: dict, streams: list[int], setup: dict) -> int:
    if pid := os.fork():
        return pid
    try:
        os.setsid()
        for number, stream in enumerate(streams):
            os.dup2(stream, number)
        # A Python that was built for an old glibc, as conda's is, tries each number of the range in turn.
        os.closerange(3, max(map(int, os.listdir("/proc/self/fd"))) + 1)
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and a command would too.
            signal.signal(number, signal.SIG_DFL)
        limits = {resource.RLIMIT_NPROC: setup["processes"], resource.RLIMIT_DATA: setup["memory"]}
        for kind, limit in {**limits, resource.RLIMIT_CORE: 0}.items():
            hard = resource.getrlimit(kind)[1]
            resource.setrlimit(kind, (limit if hard < 0 else min(limit, hard),) * 2)
        os.chdir(os.path.join(setup["folders"][0], request["folder"]))
        os.execvpe(request["argv"][0], request["argv"], {**os.environ, **request["variables"]})
    except BaseException as error:
        os.write(2, f"The command cannot be started: {error}\n".encode(errors="replace"))
    finally:
        os._exit(127)


def _quietly(function, *arguments):  # type: ignore[no-untyped-def]
    """A process or a caller may have gone at any time."""
    try:
        return function(*arguments)
    except (OSError, IndexError):
        return None


def _watch(memory: int, child_seconds: dict[int, float]) -> None:
    """Keep the limits that the kernel has only for one process at a time."""
    pids = (int(name) for name in os.listdir("/proc") if name.isdigit() and name != "1")
    processes = [process for pid in pids if (process := _quietly(Running, pid))]
    if sum(process.busy_threads for process in processes) > FAIR_THREADS:
        for group in {process.group for process in processes if process.busy_threads and process.group}:
            _quietly(os.setpriority, os.PRIO_PGRP, group, 19)
    doomed = []
    for pid, seconds in child_seconds.items():
        late = {one.session for one in processes if one.parent == pid and one.age > seconds}
        # By session, since `timeout` and shells with job control make groups of their own.
        if started := [one.pid for one in processes if one.session in late and one.pid != pid and not one.has_ended]:
            doomed += started
            child_seconds[pid] = max(seconds / 2, min(seconds, 1))
    disk = os.statvfs("/")
    memory -= (disk.f_files - disk.f_ffree) * FILE_BYTES
    if sum(process.memory for process in processes) > memory:
        sizes = sorted((process.own_memory(), process.pid) for process in processes)
        while sizes and sum(size for size, _ in sizes) > memory:
            doomed.append(sizes.pop()[1])
    for pid in doomed:
        _quietly(os.kill, pid, signal.SIGKILL)


def _serve(door: socket.socket, setup: dict) -> None:
    calls: dict[int, socket.socket] = {}
    child_seconds: dict[int, float] = {}
    woken, wake = os.pipe2(os.O_NONBLOCK)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    watched = time.monotonic()
    while True:
        poll = select.poll()
        for source in (door.fileno(), woken, *map(socket.socket.fileno, calls.values())):
            poll.register(source, select.POLLIN)
        ready = dict(poll.poll(WATCH_SECONDS * 1000))
        for pid, call in list(calls.items()):
            if call.fileno() in ready:
                if not (number := _quietly(call.recv, 1)):
                    calls.pop(pid).close()
                kill = os.killpg if _quietly(os.getpgid, pid) == pid else os.kill  # It may not have its group yet.
                _quietly(kill, pid, number[0] if number else signal.SIGKILL)
        _quietly(os.read, woken, 4096)
        while (ended := _quietly(os.waitpid, -1, os.WNOHANG)) and ended[0]:
            child_seconds.pop(ended[0], None)
            if caller := calls.pop(ended[0], None):
                status = os.waitstatus_to_exitcode(ended[1])
                _quietly(caller.sendall, b"%d\n" % (status if status >= 0 else 128 - status))
                caller.close()
        if door.fileno() in ready:
            message, attached, *_ = door.recvmsg(1, socket.CMSG_LEN(16))
            if not message:
                return
            descriptors = memoryview(attached[0][2]).cast("i").tolist()
            call, streams = socket.socket(fileno=descriptors[0]), descriptors[1:]
            if not streams:
                rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", (new := socket.socket()).fileno())
                _quietly(call.sendmsg, [b"s"], [rights])
                new.close()
                call.close()
            elif line := _quietly(read_request, call):
                request = _parsed(line.decode())
                calls[pid := _start(request, streams, setup)] = call
                if request["child_seconds"]:
                    child_seconds[pid] = request["child_seconds"]
            for stream in streams:
                os.close(stream)
        if time.monotonic() - watched >= WATCH_SECONDS:
            _watch(setup["memory"], child_seconds)
            watched = time.monotonic()


def read_request(call: socket.socket) -> bytes:
    """The first line, and none of the signals behind it."""
    line = b""
    while not line.endswith(b"\n"):
        if not (waiting := call.recv(1 << 16, socket.MSG_PEEK)):
            return b""
        line += call.recv(waiting.find(b"\n") + 1 or len(waiting))
    return line


def main(setup: dict) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Process 1 gets only the signals that it handles.
    if setup["root"]:
        _leave_root()
    libc.prctl(SET_DUMPABLE, ctypes.c_ulong(0))  # No command may read our memory or take our descriptors.
    _furnish(setup)
    os.chdir(setup["folders"][0])
    door = socket.socket(fileno=0)
    os.write(1, b"ready\n")
    _serve(door, setup)
    os._exit(0)


if __name__ == "__main__":
    main(_parsed(sys.argv[1]))
