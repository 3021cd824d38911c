"""One sandbox: files and processes that last from one command to the next. Every method blocks."""

import posixpath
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
from skyrl_verifiers.worker.sandbox.requirements import not_of_an_index, pip_words, requirements_among
from skyrl_verifiers.worker.wire import ALLOW_NETWORK, SANDBOX_PACKAGES

LARGEST_FILE = 256 << 20
ENDING_SECONDS = 30
KILLED = 137
FETCHES = re.compile(
    r"\b((apt|apt-get|dnf|yum|conda|npm|cargo)( -\S+)* (update|install)\b|apk add\b|git (clone|fetch|pull)\b"
    r"|(curl|wget)(?= +[-\w\"'$])(?![^\n;&|]*(localhost|127\.0\.0\.1|0\.0\.0\.0)))"
)
OFFLINE = re.compile(rb"Could not resolve|Temporary failure (in name|resolving)|Network is unreachable|has no network")
PLAIN_PYTHON = re.compile(r"(docker\.io/)?(library/)?python([:@].*)?")
TOO_SMALL = "The environment's files do not fit its sandbox. Raise rollout.sandbox.disk_gb."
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
    'mkdir -p "$2" && echo "$0"/lib/python"$1"/site-packages > "$2/skyvf.pth" || exit; for program in "$0"/bin/*; do '
    'case "${program##*/}" in python*|pip*|*activate*) ;; '
    '*) [ ! -e "$program" ] || ln -sf "$program" "$3/bin";; esac; done'
)


class Sandbox:
    def __init__(self, image: str, variables: dict[str, str], with_environment: bool = False) -> None:
        tenancy = current_tenancy()
        try:
            answer, self._door = link.ask({"image": image, "with_environment": with_environment})
        except SandboxFailure as failure:
            raise noted(failure) from None
        self.in_image: bool = answer["in_image"]
        self.closed = False
        self.broken: SandboxFailure | None = None
        self.seconds: float = link.settings["command_timeout"]
        """For the next command."""
        self._variables, self._packages, self._uploaded = dict(variables), set[str](), 0
        self._overflowed = self._played = False
        self._lock, self._installing = threading.Lock(), threading.Lock()
        # One that no episode made, such as a shared tool server's, lasts as long as the worker.
        self.rented, self._tenants = tenancy is not None, set[Tenancy]()
        self._enter(tenancy)
        if tenancy and tenancy.ended:  # It was cancelled while it waited.
            self._leave(tenancy)
        if image and not self.in_image:
            self._go_without(image)

    def _go_without(self, image: str) -> None:
        if link.settings["runtime"] == "auto" and not PLAIN_PYTHON.fullmatch(image):
            self.close()
            raise self.failed(
                f"The environment's sandboxes need the image {image}. That takes Podman or Docker, and a sandbox with "
                "no toolset in it. To use this machine's programs instead, set rollout.sandbox.runtime=bubblewrap.",
                fatal=True,
            )
        link.warn(
            f"The environment's sandboxes do not use the image {image}, which takes Podman or Docker. They have "
            "this machine's programs instead, so code that needs the image will fail and be scored so."
        )

    @property
    def before_policy(self) -> bool:
        """Whether nothing in it can be the policy's doing yet. Only then may a command's failure stop the run."""
        if not self.rented or link.settings["keep_undeleted"]:
            return "policy_called" not in link.settings
        return not (any(one and one.called for one in (current_tenancy(), *self._tenants)) or self._played)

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

    def note_time_out(self, seconds: float) -> None:
        """So the commands that time out take at most twice the limit in all, which is within `rollout.env_timeout`."""
        self.seconds = max(self.seconds - seconds / 2, min(self.seconds, 1))

    def run(self, argv: list[str], folder: str = "", data: bytes = b"", limit: int | None = None) -> CommandResult:
        return self.finish(self.start(argv, None, folder), link.settings["command_timeout"], data, limit)

    def write(self, path: str, data: bytes, folder: str = "") -> None:
        """Raises OSError if the file cannot be written."""
        self._uploaded += len(data)
        result = self.run(["sh", "-c", WRITE, posixpath.join(folder, path)], _from(folder, path), data)
        if result.status == 0 or self._overflowed:
            return
        if result.status != KILLED and not re.search(rb"No space left|(Cannot|can't) fork|: fork: ", result.stderr):
            raise OSError(f"Cannot write {path} in the sandbox. {result.texts[1].strip()}")
        if self.before_policy or self._uploaded > link.settings["disk_gb"] * 1e9:
            raise self.unusable(TOO_SMALL, self.before_policy)
        # Commands used it up. Going on with half of a file, such as the tests, could earn a reward.
        self._overflowed = True

    def read(self, path: str, folder: str = "", most: int = LARGEST_FILE) -> bytes:
        """The first `most` bytes. Raises FileNotFoundError if it is no plain file."""
        result = self.run(["sh", "-c", READ, posixpath.join(folder, path), str(most)], _from(folder, path), limit=most)
        if result.status == KILLED and not self.before_policy:
            return b""  # The policy has used the sandbox up, which is scored.
        if result.status:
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

    def provide_for(self, command: str, is_own: bool | None = None) -> dict[str, str]:
        """Add the packages that a command would have pip install, and return the variables that tell pip so.

        A command may be the policy's. Unless it is the environment's, only what that one's code installs is added.
        """
        network = link.settings["network"]
        if "pip" not in command or (self.in_image and network):
            return {}
        if is_own is None:
            is_own = self.before_policy or _is_in_own_code(command)
        others = not_of_an_index(words := pip_words(command))
        if others and is_own and not network:
            message = f"A sandbox cannot run the environment's `pip install {' '.join(others)}`. {NO_NETWORK}"
            raise self.unusable(message, self.before_policy)
        settled = [word for word in words if word not in others and (is_own or word in _own_pip_words())]
        named = {*requirements_among(words)}.intersection(settled)
        with self._installing:
            if (wanted := {*self._packages, *named, *["pip"] * network}) != self._packages:
                self._add_packages(wanted)
        return {"SKYVF_PIP_SETTLED": "\n".join(settled)} if settled else {}

    def _add_packages(self, wanted: set[str]) -> None:
        problem = f"The packages {' '.join(sorted(wanted))} cannot be installed for a sandbox."
        result = self.run(["python3", "-S", "-c", WHERE] if self.in_image else ["python3", "-c", WHERE])
        if result.status == 0 and len(lines := result.texts[0].splitlines()) == 3:
            try:
                folder = packages_folder(tuple(sorted(wanted)), lines[0] if self.in_image else None)
            except SandboxFailure as failure:
                if link.settings["network"] and wanted != (with_pip := {*self._packages, "pip"}):
                    self._add_packages(with_pip)  # That can also build what has no wheel.
                    return
                raise self.unusable(f"{problem} {failure} {NO_NETWORK}", self.before_policy) from None
            if (result := self.run(["sh", "-c", ADD, folder, *lines])).status == 0:
                self._packages = wanted
                return
        if self.before_policy:  # Later, the policy may have broken its Python or filled its disk.
            raise self.unusable(f"{problem} {result.texts[1].strip()[-300:]}", fatal=True)

    def check_set_up(self, command: str, result: CommandResult, before_policy: bool) -> None:
        """An environment may not look at how its own set-up went. `before_policy` is as when the command began."""
        fetch, network = FETCHES.search(command), link.settings["network"]
        if not (result.status or result.stderr):
            return
        if not (before_policy or (fetch and _is_in_own_code(command))):
            if result.status and fetch and fetch[0] in link.own_code():
                link.warn(f"`{fetch[0]}`, which the environment's code uses, failed in a sandbox. {NO_NETWORK}")
            return
        fatal = before_policy and self.before_policy
        if fatal and b"No space left" in result.stderr:
            raise self.unusable(TOO_SMALL, fatal=True)
        # A script hides what it fetches, and a pipe hides a status, so any two of these will do.
        signs = (
            result.status,
            fetch or ((network or self.in_image) and pip_words(command)),
            OFFLINE.search(result.stderr),
        )
        if sum(map(bool, signs)) >= 2:
            cause = f"The environment's command `{command[:200]}` failed in a sandbox. {result.texts[1].strip()[-300:]}"
            raise self.unusable(f"{cause} {NO_NETWORK}", fatal and not network)

    def unusable(self, message: str, fatal: bool) -> SandboxFailure:
        """A fatal failure lasts, since no episode hears of one that comes as the environment loads."""
        failure = self.failed(message, fatal)
        self.broken = failure if fatal else self.broken
        return failure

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
        self._enter(current_tenancy())
        try:
            yield
        except OSError as error:
            if self.closed:
                raise ProcessLookupError("The sandbox has been deleted.") from None
            raise self.failed(f"A sandbox broke, and not by the policy's doing ({error}).") from error

    def _enter(self, tenancy: Tenancy | None) -> None:
        if tenancy and tenancy not in self._tenants:
            self.seconds = link.settings["command_timeout"]
            self._tenants.add(tenancy)
            tenancy.on_leaving.append(partial(self._leave, tenancy))

    def _leave(self, tenancy: Tenancy) -> None:
        self._played |= tenancy.called
        self._tenants.discard(tenancy)
        if self.rented and not (self._tenants or self.closed or link.settings["keep_undeleted"]):
            self.broken = self.broken or SandboxFailure(OUTLIVED, fatal=True)
            self.close()


@cache
def _own_pip_words() -> frozenset[str]:
    return frozenset(pip_words(link.own_code()))


def _from(folder: str, path: str) -> str:
    """Where to run a command for a file. The policy may have removed any other folder."""
    return "/" if posixpath.join(folder, path).startswith("/") else ""


def _is_in_own_code(command: str) -> bool:
    return any(f"{quote}{command}{quote}" in link.own_code() for quote in "'\"")


@cache
def packages_folder(requirements: tuple[str, ...], python: str | None = None) -> str:
    """Where every sandbox finds them."""
    answer, connection = link.ask({"packages": requirements, "python": python})
    with connection:
        return f"{SANDBOX_PACKAGES}/{answer['folder']}"
