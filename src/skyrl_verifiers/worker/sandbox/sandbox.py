"""One sandbox: files and processes that last from one command to the next. Every method blocks."""

import re
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial

from skyrl_verifiers.worker.sandbox import link
from skyrl_verifiers.worker.sandbox.episodes import Tenancy, current_tenancy, noted
from skyrl_verifiers.worker.sandbox.link import SandboxFailure
from skyrl_verifiers.worker.sandbox.process import CommandResult, SandboxProcess
from skyrl_verifiers.worker.sandbox.requirements import pip_words, requirements_among
from skyrl_verifiers.worker.wire import ALLOW_NETWORK, SANDBOX_PACKAGES

LARGEST_FILE = 256 << 20
ENDING_SECONDS = 30
KILLED = 137
FETCHES = re.compile(r"\b(apt(-get)? (update|install)|apk add|git clone|curl|wget)\b")
NO_NETWORK = f"A sandbox has no network unless you set {ALLOW_NETWORK}=1, and only a container can add system programs."
OUTLIVED = (
    "The environment uses a sandbox of an earlier episode, which ended with that episode. To let episodes share "
    "sandboxes, and so each other's files, set rollout.sandbox.keep_undeleted=true."
)
USED_UP = "The sandbox was stopped, as it ran out of disk or processes.\n"
WRITE = 'mkdir -p -- "$(dirname -- "$0")" && cat > "$0"'
READ = '[ -f "$0" ] && exec head -c "$1" -- "$0"'
# Python's version, and where it looks for packages.
WHERE = "import site, sys; print('%d.%d' % sys.version_info[:2], site.getsitepackages()[0], sys.prefix, sep='\\n')"
ADD = (
    'echo "$0"/lib/python"$1"/site-packages > "$2/skyvf.pth"; for program in "$0"/bin/*; do '
    'case "${program##*/}" in python*|pip*|*activate*) ;; *) ln -sf "$program" "$3/bin";; esac; done'
)


class Sandbox:
    def __init__(self, image: str, variables: dict[str, str], with_environment: bool = False) -> None:
        try:
            answer, self._door = link.ask({"image": image, "with_environment": with_environment})
        except SandboxFailure as failure:
            raise noted(failure) from None
        self.in_image: bool = answer["in_image"]
        if image and not self.in_image:
            link.warn(
                f"The environment's sandboxes do not use the image {image}, which takes Podman or Docker. They have "
                "this machine's programs instead, so code that needs the image will fail and be scored so."
            )
        self.closed = False
        self.broken: SandboxFailure | None = None
        self._variables, self._packages, self._uploaded = dict(variables), set[str](), 0
        self._overflowed = False
        self._lock, self._installing = threading.Lock(), threading.Lock()
        # One that no episode made, such as a shared tool server's, lasts as long as the worker.
        self._rented, self._tenants = current_tenancy() is not None, set[Tenancy]()
        self._enter()

    def start(
        self, argv: list[str], variables: dict[str, str] | None = None, folder: str = "", child_seconds: float = 0
    ) -> SandboxProcess:
        """If a child of the command lasts `child_seconds`, all that the command has started is ended."""
        if self._overflowed:
            argv, folder = ["sh", "-c", 'printf %s "$0" >&2; exit "$1"', USED_UP, str(KILLED)], "/"
        variables = self._variables | (variables or {})
        request = {"argv": argv, "variables": variables, "folder": folder, "child_seconds": child_seconds}
        with self.in_use():
            return SandboxProcess(self._door, request)

    def finish(
        self, process: SandboxProcess, seconds: float | None, data: bytes = b"", limit: int | None = None
    ) -> CommandResult:
        with self.in_use():
            return process.communicate(data, seconds, limit or int(link.settings["output_mb"] * 1e6))

    def run(self, argv: list[str], folder: str = "", data: bytes = b"", limit: int | None = None) -> CommandResult:
        return self.finish(self.start(argv, None, folder), link.settings["command_timeout"], data, limit)

    def write(self, path: str, data: bytes, folder: str = "") -> None:
        """Raises OSError if the file cannot be written."""
        self._uploaded += len(data)
        if (result := self.run(["sh", "-c", WRITE, path], folder, data)).status == 0 or self._overflowed:
            return
        if not re.search(rb"No space left|(Cannot|can't) fork|: fork: ", result.stderr):
            raise OSError(f"Cannot write {path} in the sandbox. {result.texts[1].strip()}")
        if self._uploaded > link.settings["disk_gb"] * 1e9 / 2:
            raise self.failed("The environment's files do not fit its sandbox. Raise rollout.sandbox.disk_gb.", True)
        # Commands used it up. Going on with half of a file, such as the tests, could earn a reward.
        self._overflowed = True

    def read(self, path: str, folder: str = "", most: int = LARGEST_FILE) -> bytes:
        """The first `most` bytes. Raises FileNotFoundError if it is no plain file."""
        if (result := self.run(["sh", "-c", READ, path, str(most)], folder, limit=most)).status:
            raise FileNotFoundError(f"There is no file {path} in the sandbox.")
        return result.stdout

    def new_socket(self) -> socket.socket:
        """A TCP socket of the sandbox's own network. A container has none to give."""
        ours, theirs = socket.socketpair()
        with ours, self.in_use():
            with theirs:
                socket.send_fds(self._door, [b"s"], [theirs.fileno()])
            if not (descriptors := socket.recv_fds(ours, 1, 1)[1]):
                raise ConnectionResetError("It gave no socket")
        return socket.socket(fileno=descriptors[0])

    def provide_for(self, command: str, is_own: bool = False) -> dict[str, str]:
        """Add the packages that a command would have pip install, and return the variables that tell pip so.

        A command may be the policy's. Unless it `is_own`, only what the environment's code installs is added.
        """
        network = link.settings["network"]
        if "pip" not in command or (self.in_image and network):
            return {}
        words = [word for word in pip_words(command) if is_own or word in _own_pip_words()]
        if skipped := [word for word in words if "/" in word and not network]:
            link.warn(f"A sandbox's `pip install` goes without {' '.join(skipped)}. {NO_NETWORK}")
        with self._installing:
            if (wanted := {*self._packages, *requirements_among(words), *["pip"] * network}) != self._packages:
                self._add_packages(wanted)
        return {"SKYVF_PIP_SETTLED": "\n".join(words)} if words else {}

    def _add_packages(self, wanted: set[str]) -> None:
        where = self.run(["python3", "-S", "-c", WHERE] if self.in_image else ["python3", "-c", WHERE])
        if where.status or len(lines := where.texts[0].splitlines()) != 3:
            return
        try:
            folder = packages_folder(tuple(sorted(wanted)), lines[0])
        except SandboxFailure as failure:
            link.warn(f"Sandboxes go without {' '.join(sorted(wanted))}, which cannot be installed. {failure}")
        else:
            self.run(["sh", "-c", ADD, folder, *lines])
            self._packages = wanted

    def note_failed_download(self, command: str, result: CommandResult) -> None:
        """An environment may not look at how its own set-up went."""
        if result.status and (fetch := FETCHES.search(command)) and fetch[0] in link.own_code():
            link.warn(f"`{fetch[0]}`, which the environment's code uses, failed in a sandbox. {NO_NETWORK}")

    def failed(self, message: str, fatal: bool = False) -> SandboxFailure:
        return noted(SandboxFailure(message, fatal), *self._tenants)

    def close(self) -> None:
        """Returns when all its processes have ended."""
        with self._lock:
            if not self.closed:
                self.closed = True
                with self._door, suppress(OSError):
                    self._door.shutdown(socket.SHUT_WR)
                    self._door.settimeout(ENDING_SECONDS)
                    self._door.recv(1)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Raises ProcessLookupError if the environment has closed it."""
        if self.broken:
            raise self.failed(str(self.broken), self.broken.fatal)
        self._enter()
        try:
            yield
        except OSError as error:
            if self.closed:
                raise ProcessLookupError("The sandbox has been deleted.") from None
            raise self.failed(f"A sandbox broke, and not by the policy's doing ({error}).") from error

    def _enter(self) -> None:
        if (tenancy := current_tenancy()) and tenancy not in self._tenants:
            self._tenants.add(tenancy)
            tenancy.on_leaving.append(partial(self._leave, tenancy))

    def _leave(self, tenancy: Tenancy) -> None:
        self._tenants.discard(tenancy)
        if self._rented and not (self._tenants or self.closed or link.settings["keep_undeleted"]):
            self.broken = self.broken or SandboxFailure(OUTLIVED, fatal=True)
            self.close()


@cache
def _own_pip_words() -> frozenset[str]:
    return frozenset(pip_words(link.own_code()))


def packages_folder(requirements: tuple[str, ...], python: str | None = None) -> str:
    """Where every sandbox finds them. A failure is kept too, so that a worker's episodes all have the same."""
    if isinstance(found := _installed(requirements, python), SandboxFailure):
        raise SandboxFailure(str(found))
    return f"{SANDBOX_PACKAGES}/{found}"


@cache
def _installed(requirements: tuple[str, ...], python: str | None) -> str | SandboxFailure:
    try:
        answer, connection = link.ask({"packages": requirements, "python": python})
    except SandboxFailure as failure:
        return failure
    with connection:
        return str(answer["folder"])
