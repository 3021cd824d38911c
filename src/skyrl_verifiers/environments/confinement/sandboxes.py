"""The ways to hold a worker to its view: bubblewrap, Landlock, and Seatbelt on macOS."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from skyrl_verifiers.environments.confinement.view import View, system_paths
from skyrl_verifiers.errors import UserError

CONFINE, OFF = "SKYVF_CONFINE", "off"
DEVICES = ("null", "zero", "full", "random", "urandom", "tty", "ptmx", "shm")


@dataclass(frozen=True)
class Confinement:
    prefix: list[str]
    """What goes before the worker's command."""
    home: Path
    temporary: Path
    folder: Path
    """The worker's current folder."""
    scratch: list[Path]
    """Where it can write freely. All of that goes when it ends."""


def bubblewrap(view: View, scratch: Path) -> Confinement:
    """The scratch folder is the root, so the home and current folders keep their paths, and start empty."""
    home, folder, temporary = Path.home().resolve(), Path.cwd(), Path("/tmp")
    words = [shutil.which("bwrap") or "bwrap", "--unshare-all", "--share-net", "--cap-drop", "ALL"]
    words += ["--bind", str(scratch), "/", "--proc", "/proc", "--dev", "/dev"]
    for path in (home, folder, temporary, Path("/var/tmp")):
        words += ["--dir", str(path)]
    mounts = {path.resolve(): "--ro-bind" for path in view.read if not view.allows(path, write=True)}
    mounts |= {path.resolve(): "--dev-bind" if path.is_relative_to("/dev") else "--bind" for path in view.write}
    for link in _cache_links(home):
        # A mount below the link would be made inside the cache, where the last worker may have left links of its own.
        if not any(path.is_relative_to(link) for path in (*mounts, *view.read, *view.write, folder)):
            words += ["--symlink", str(view.cache.resolve()), str(link)]
    links = {link: link.resolve() for path in (*view.read, *view.write, Path.home()) for link in (path, *path.parents)}
    for link, target in sorted(links.items()):
        # A link inside a mounted folder, or behind another link, is there already.
        if link != target and link.parent == link.parent.resolve() and not any(map(link.is_relative_to, mounts)):
            words += ["--symlink", str(target), str(link)]
    for path, kind in sorted(mounts.items()):
        words += [kind, str(path), str(path)]
    # All else ends with process 1. Bubblewrap's own would outlive the worker, and hold its pipes open.
    words += ["--chdir", str(folder), "--as-pid-1", "--", "/bin/sh", "-c", '"$@"; exit $?', "sh"]
    return Confinement(words, home, temporary, folder, [Path("/")])


def landlock(view: View, scratch: Path) -> Confinement:
    devices = [path for name in DEVICES if (path := Path("/dev", name)).exists()]
    rules = {"read": [*view.read, Path("/proc")], "write": [*view.write, *devices, scratch], "listed": view.listed}
    script = Path(__file__).with_name("landlock.py")
    return _in_place([sys.executable, "-I", "-S", str(script), json.dumps(rules, default=str)], view, scratch)


def seatbelt(view: View, scratch: Path) -> Confinement:
    """Paths go in as parameters, so that none is read as a part of the profile."""
    paths = [*view.read, *view.write, scratch, Path("/dev")]
    words = ["/usr/bin/sandbox-exec"]
    rules = ["(version 1)", "(allow default)", "(deny file-read-data file-write* appleevent-send lsopen job-creation)"]
    rules += ['(allow file-read-data (literal "/"))', "(deny network-outbound (remote unix-socket))"]
    rules += ['(allow network-outbound (literal "/private/var/run/mDNSResponder"))']
    for number, path in enumerate(view.listed):
        words += ["-D", f"L{number}={path.resolve()}"]
        rules.append(f'(allow file-read-data (require-all (vnode-type DIRECTORY) (subpath (param "L{number}"))))')
    for number, path in enumerate(paths):
        rights = "file-read-data" if number < len(view.read) else "file-read-data file-write* network-outbound"
        words += ["-D", f"P{number}={path.resolve()}"]
        rules.append(f'(allow {rights} (subpath (param "P{number}")))')
    return _in_place([*words, "-p", "\n".join(rules)], view, scratch)


CONFINERS: dict[str, Callable[[View, Path], Confinement]] = {
    "bubblewrap": bubblewrap,
    "landlock": landlock,
    "seatbelt": seatbelt,
}


def chosen_sandbox() -> Callable[[View, Path], Confinement] | None:
    """The first that works here. None only if the user has turned confinement off."""
    wanted = os.environ.get(CONFINE) or "auto"
    if wanted == OFF:
        return None
    if wanted not in ("auto", *CONFINERS):
        raise UserError(f"{CONFINE} is '{wanted}'. Give auto, {', '.join(CONFINERS)} or {OFF}.")
    names = ["seatbelt"] if sys.platform == "darwin" else ["bubblewrap", "landlock"]
    problems = []
    for name in names if wanted == "auto" else [wanted]:
        if (problem := _problem(name)) is None:
            return CONFINERS[name]
        problems.append(f"\n  {name}: {problem}")
    raise UserError(
        f"Environment code cannot be confined on this machine:{''.join(problems)}\nInstall bubblewrap and allow user "
        "namespaces, or use Linux 6.2 or later with Landlock. To let the environment, and any of the policy's code "
        f"that it runs, reach all your files, set {CONFINE}={OFF}."
    )


@cache
def _problem(name: str) -> str | None:
    """Hosts forbid user namespaces and Landlock in many ways, so the only sure test is to run something."""
    with TemporaryDirectory() as scratch:
        prefix = CONFINERS[name](View(system_paths(), [], Path(scratch), False, []), Path(scratch)).prefix
        try:
            done = subprocess.run([*prefix, "/bin/sh", "-c", ":"], capture_output=True, text=True, errors="replace")
        except OSError as error:
            return f"{prefix[0]} cannot be run ({error.strerror})."
    return (done.stderr.strip() or f"It ended with status {done.returncode}.") if done.returncode else None


def _cache_links(home: Path) -> list[Path]:
    """Libraries that know nothing of XDG_CACHE_HOME keep their downloads here."""
    return [home / ".cache", home / "nltk_data"]


def _in_place(prefix: list[str], view: View, scratch: Path) -> Confinement:
    """Without mounts, the home is a new folder with links to what the worker may reach of the user's."""
    home, temporary, folder = (scratch / name for name in ("home", "tmp", "work"))
    for path in (home, temporary, folder):
        path.mkdir()
    own = [path for path in (*view.read, *view.write) if path.is_relative_to(Path.home()) and path != Path.home()]
    links = dict.fromkeys(_cache_links(home), view.cache) | {home / path.relative_to(Path.home()): path for path in own}
    for link, target in sorted(links.items()):
        if not any(parent in links for parent in link.parents):
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(target)
    if view.allows(Path.home(), write=True):
        home = Path.home()
    # A relative path must lead where the user meant. Failing any, the worker gets a folder that it can write to.
    return Confinement(prefix, home, temporary, Path.cwd() if view.near_current_folder else folder, [scratch])
