"""One sandbox: files and processes that last from one command to the next. Every method blocks."""

import posixpath
import re
import socket
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from functools import cache, partial

from skyrl_verifiers.worker.sandbox import link
from skyrl_verifiers.worker.sandbox.downloads import (
    Download,
    PolicyText,
    downloads_in,
    name_of,
    runs_script,
    scripts_in,
)
from skyrl_verifiers.worker.sandbox.episodes import Tenancy, current_tenancy, noted
from skyrl_verifiers.worker.sandbox.link import SandboxFailure
from skyrl_verifiers.worker.sandbox.process import CommandResult, SandboxProcess
from skyrl_verifiers.worker.sandbox.requirements import not_of_an_index, pip_words, requirements_among
from skyrl_verifiers.worker.scoring import SCORING
from skyrl_verifiers.worker.wire import ALLOW_NETWORK, KILLED, SANDBOX_PACKAGES

LARGEST_FILE = 256 << 20
ENDING_SECONDS = 30
# Of what a sandbox has put out. With more, any download may be the policy's.
MOST_REMEMBERED = 32 << 20
FETCHES = re.compile(
    r"\b((apt|apt-get|dnf|yum|conda|npm|cargo)( -\S+)* (update|install)\b|apk add\b|git (clone|fetch|pull)\b"
    r"|(curl|wget)(?= +[-\w\"'$])(?![^\n;&|]*(localhost|127\.0\.0\.1|0\.0\.0\.0)))"
)
OFFLINE = re.compile(rb"Could not resolve|Temporary failure (in name|resolving)|Network is unreachable|has no network")
PLAIN_PYTHON = re.compile(r"(docker\.io/)?(library/)?python([:@].*)?")
TOO_SMALL = "The environment's files do not fit its sandbox. Raise rollout.sandbox.disk_gb."
NO_NETWORK = f"A sandbox has no network unless you set {ALLOW_NETWORK}=1, and only a container can add system programs."
MAY_BE_THE_POLICYS = f"That may be the model's doing, so the episode has its reward. {NO_NETWORK}"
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
        self._own: link.OwnDownloads = link.settings["own"]
        self._image, self._scripts, self._put_out = image, dict[str, str](), bytearray()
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
            result = process.communicate(data, seconds, limit or int(link.settings["output_mb"] * 1e6))
        if not self.before_policy:  # The environment may build a command from a file that the policy wrote.
            self._put_out += (result.stdout + result.stderr)[: MOST_REMEMBERED - len(self._put_out)]
        return result

    def note_time_out(self, seconds: float) -> None:
        """So the commands that time out take at most twice the limit in all, which is within `rollout.env_timeout`."""
        self.seconds = max(self.seconds - seconds / 2, min(self.seconds, 1))

    def run(self, argv: list[str], folder: str = "", data: bytes = b"", limit: int | None = None) -> CommandResult:
        return self.finish(self.start(argv, None, folder), link.settings["command_timeout"], data, limit)

    def write(self, path: str, data: bytes, folder: str = "") -> None:
        """Raises OSError if the file cannot be written."""
        self._uploaded += len(data)
        self._scripts |= scripts_in(path, data)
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

        Unless the caller knows whose command it is, that is judged here. A download of the environment's that cannot
        work fails the episode before the command runs, so that nothing the policy left in the sandbox has a say.
        """
        network, words = link.settings["network"], pip_words(command)
        others = not_of_an_index(words)
        required, welcome = set[str](), _own_pip_words() | self._own.packages
        if is_own or (is_own is None and self.before_policy):
            if others and not network:
                message = f"A sandbox cannot run the environment's `pip install {' '.join(others)}`. {NO_NETWORK}"
                raise self.unusable(message, self.before_policy)
            required = {*words}
            self._own.packages.update(requirements_among(words))
            self._own.in_set_up.update(download.text for download in downloads_in(command))
        elif is_own is None:
            for download, said in self._downloads(command):
                words += pip_words(download.text)
                if self._is_own(download, said):
                    self._require_possible(download)
                    required.update(pip_words(download.text))
                    self._own.packages.update(download.packages)
                elif not said.has(download.head):
                    required |= _own_pip_words().intersection(download.packages)
                if SCORING.get():
                    welcome |= self._wanted_by_the_scorer(download, said)
        if (self.in_image and network) or not (words or "pip" in command):
            return {}
        return self._provide(words, required, welcome)

    def _provide(self, words: list[str], required: set[str], welcome: frozenset[str]) -> dict[str, str]:
        """Only what is required can fail the episode."""
        named, others = {*requirements_among(words)}, not_of_an_index(words)
        with self._installing:
            if (wanted := {*self._packages, *named & required, *["pip"] * link.settings["network"]}) != self._packages:
                self._add_packages(wanted)
            if (wanted := self._packages | named & welcome) != self._packages:
                self._add_packages(wanted, required=False)
        there = required | (welcome - named) | self._packages
        settled = [word for word in words if word in there and word not in others]
        return {"SKYVF_PIP_SETTLED": "\n".join(settled)} if settled else {}

    def _downloads(self, command: str) -> list[tuple[Download, PolicyText]]:
        """Those in a command, and in the scripts of the environment's that it runs, if it is known whom it is for."""
        scripts = {name: text for name, text in [*self._scripts.items()] if runs_script(command, name)}
        found = [(name, one) for name, text in {"": command, **scripts}.items() for one in downloads_in(text)]
        if not (found and (self.rented or current_tenancy())) or len(self._put_out) >= MOST_REMEMBERED:
            return []
        try:
            replies = [reply for tenancy in self._tenancies() for reply in tenancy.replies()]
        except SandboxFailure as failure:
            raise self.failed(str(failure)) from None
        written, said = PolicyText(replies), PolicyText([*replies, self._put_out.decode(errors="replace")])
        return [(one, said) for name, one in found if not written.has(name)] if replies else []

    def _tenancies(self) -> set[Tenancy]:
        return {*filter(None, [current_tenancy()]), *self._tenants}

    def _wanted_by_the_scorer(self, download: Download, said: PolicyText) -> set[str]:
        """A reply may well import what the tests need. It may also be the command."""
        untyped = (one for one in download.packages if not said.has("".join(download.text.partition(one)[:2])))
        return {*filter(self._is_named, untyped)} | {*pip_words(download.text)}.difference(download.targets)

    def _is_named(self, requirement: str) -> bool:
        """Whether the environment's code, its arguments or the task has the name."""
        name = re.compile(rf"(?<![\w-]){re.escape(name_of(requirement))}(?![\w-])")
        return any(map(name.search, [link.own_code(), *(tenancy.given for tenancy in self._tenancies())]))

    def _is_own(self, download: Download, said: PolicyText) -> bool:
        if not said.has_part_of(download):
            self._own.later.add(download.text)
            return True
        return SCORING.get() and download.text in self._own.later

    def _require_possible(self, download: Download) -> None:
        possible = link.settings["network"] and (self.in_image or not download.of_the_system)
        if possible or not download.needs_the_network or download.text in self._own.in_set_up:
            return
        # Any other condition may be one that the policy can bring about.
        program = download.unless_there
        if not download.conditional or (program and self._run_apart(f"command -v {program}").status):
            raise self.failed(f"A sandbox cannot run the environment's `{download.text[:200]}`. {NO_NETWORK}")

    def _run_apart(self, command: str) -> CommandResult:
        """In a sandbox like this one, which the policy has never touched."""
        with closing(Sandbox(self._image, self._variables)) as fresh:
            return fresh.run(["sh", "-c", command])

    def _add_packages(self, wanted: set[str], required: bool = True) -> None:
        problem = f"The packages {' '.join(sorted(wanted))} cannot be installed for a sandbox."
        result = self.run(["python3", "-S", "-c", WHERE] if self.in_image else ["python3", "-c", WHERE])
        if result.status == 0 and len(lines := result.texts[0].splitlines()) == 3:
            try:
                folder = packages_folder(tuple(sorted(wanted)), lines[0] if self.in_image else None)
            except SandboxFailure as failure:
                if not required:
                    return
                if link.settings["network"] and wanted != (with_pip := {*self._packages, "pip"}):
                    self._add_packages(with_pip)  # That can also build what has no wheel.
                    return
                raise self.unusable(f"{problem} {failure} {NO_NETWORK}", self.before_policy) from None
            if (result := self.run(["sh", "-c", ADD, folder, *lines])).status == 0:
                self._packages = wanted
                return
        if required and self.before_policy:  # Later, the policy may have broken its Python or filled its disk.
            raise self.unusable(f"{problem} {result.texts[1].strip()[-300:]}", fatal=True)

    def check_set_up(self, command: str, result: CommandResult, before_policy: bool) -> None:
        """An environment may not look at how its own set-up went. `before_policy` is as when the command began."""
        fetch, network = FETCHES.search(command), link.settings["network"]
        if not (result.status or result.stderr):
            return
        if not before_policy:
            self._check_download(command, result)
            return
        fatal = self.before_policy
        if fatal and b"No space left" in result.stderr:
            raise self.unusable(TOO_SMALL, fatal=True)
        # A script hides what it fetches, and a pipe hides a status, so any two of these will do.
        signs = (
            result.status,
            fetch or ((network or self.in_image) and pip_words(command)),
            OFFLINE.search(result.stderr),
        )
        if sum(map(bool, signs)) >= 2:
            cause = f"The environment's command `{command[:200]}` failed in a sandbox."
            said = f" It ended with: {last[-300:]}" if (last := result.texts[1].strip().rpartition("\n")[2]) else ""
            raise self.unusable(f"{cause} {NO_NETWORK}{said}", fatal and not network)

    def _check_download(self, command: str, result: CommandResult) -> None:
        """The policy can make any command fail and say anything. So an outage counts only if it is seen again."""
        if link.settings["network"] and OFFLINE.search(result.stdout + result.stderr):
            for download in downloads_in(command):
                if download.text in self._own.later and OFFLINE.search(
                    (again := self._run_apart(download.text)).stderr
                ):
                    cause = f"The environment's `{download.text[:200]}` failed in a sandbox."
                    raise self.failed(f"{cause} {again.texts[1].strip()[-300:]}")
        if SCORING.get() and OFFLINE.search(result.stderr):
            link.warn(f"A download failed in a sandbox while an episode was scored. {MAY_BE_THE_POLICYS}")
        elif result.status and (fetch := FETCHES.search(command)) and fetch[0] in link.own_code():
            link.warn(f"`{fetch[0]}`, which the environment's code uses, failed in a sandbox. {MAY_BE_THE_POLICYS}")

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
        if not self._tenants:
            self._put_out.clear()
        if self.rented and not (self._tenants or self.closed or link.settings["keep_undeleted"]):
            self.broken = self.broken or SandboxFailure(OUTLIVED, fatal=True)
            self.close()


@cache
def _own_pip_words() -> frozenset[str]:
    return frozenset(pip_words(link.own_code()))


def _from(folder: str, path: str) -> str:
    """Where to run a command for a file. The policy may have removed any other folder."""
    return "/" if posixpath.join(folder, path).startswith("/") else ""


@cache
def packages_folder(requirements: tuple[str, ...], python: str | None = None) -> str:
    """Where every sandbox finds them."""
    answer, connection = link.ask({"packages": requirements, "python": python})
    with connection:
        return f"{SANDBOX_PACKAGES}/{answer['folder']}"
