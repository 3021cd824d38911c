"""The command that starts a worker, confined."""

import json
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from skyrl_verifiers.config.rollout import RolloutOptions
from skyrl_verifiers.environments.confinement.sandboxes import Confinement, chosen_sandbox
from skyrl_verifiers.environments.confinement.view import View, bytecode_folder, cache_variables, confirmed, view_of
from skyrl_verifiers.environments.environment import Environment
from skyrl_verifiers.environments.sandbox.offer import offering_sandboxes, sandbox_settings
from skyrl_verifiers.environments.variables import ALLOW_VARIABLES, all_variables, passed_variables
from skyrl_verifiers.environments.writable import writable_copy
from skyrl_verifiers.files import locked
from skyrl_verifiers.worker.keys import remember_keys
from skyrl_verifiers.worker.writable import COPIES_VARIABLE

LAUNCHER = Path(__file__).parents[1] / "worker" / "launch.py"
# A download may want a login that the environment's code never mentions.
NEEDS_A_LOGIN = re.compile(r"\bgated (dataset|repo)|GatedRepo|DatasetNotFoundError|RepositoryNotFoundError")


@dataclass(frozen=True)
class Command:
    argv: list[str]
    variables: dict[str, str]
    sandbox: dict[str, Any]
    """The settings of the worker's sandboxes, with the `descriptor` that it must inherit in order to ask for one."""
    folder: Path | None = None
    view: View | None = None
    """None if the worker is not confined."""
    roots: dict[str, str] = field(default_factory=dict)
    """The view as the worker is told it, so that it can report what it misses."""
    own_folders: dict[Path, Path] = field(default_factory=dict)
    """The worker's home and current folders, and the user's that they take the place of."""

    def denial(self, report: dict[str, Any]) -> str | None:
        if self.view is None:
            return None
        name = report["denied"]
        for own, users in self.own_folders.items():
            if Path(report["denied"]).is_relative_to(own):
                name = str(users / Path(report["denied"]).relative_to(own))
        return confirmed(self.view, name, report["write"])

    def advice(self, error: str) -> str:
        """How to grant a path or a variable that an error shows the worker to lack."""
        if self.view is None:
            return ""
        if NEEDS_A_LOGIN.search(error) and "HF_TOKEN" not in self.variables:
            return f"If that needs your Hugging Face login, export HF_TOKEN and add it to {ALLOW_VARIABLES}."
        for name in re.findall(r"\b[A-Z][A-Z0-9]*_\w+", error):
            if name in all_variables() and name not in self.variables:
                return f"The environment is not given your {name}. To pass it on, add it to {ALLOW_VARIABLES}."
        return self.view.advice(error)


def in_use(environment: Environment) -> AbstractContextManager[object]:
    """Keep a later install from deleting the virtualenv under a running worker."""
    return locked(environment.build, shared=True) if environment.build else nullcontext()


@contextmanager
def worker_command(
    environment: Environment, args: dict[str, Any], sandbox: dict[str, Any] | None = None
) -> Iterator[Command]:
    """The worker's virtualenv, its scratch folder and its sandboxes last as long as the block."""
    remember_keys(args)
    argv = [str(environment.python), "-P", str(LAUNCHER)]
    sandbox = sandbox or sandbox_settings(RolloutOptions())
    copying: AbstractContextManager[tuple[Path | None, dict[str, str]]]
    copying = writable_copy(environment) if environment.writes_beside_code else nullcontext((None, {}))
    with in_use(environment), copying as (copy, copies), offering_sandboxes(environment, sandbox) as descriptor:
        sandbox = {**sandbox, "descriptor": descriptor}
        if (confine := chosen_sandbox()) is None:
            yield Command(argv, _for_python(environment, all_variables(), copies), sandbox)
            return
        view = view_of(environment, args)
        view = replace(view, write=[*view.write, copy]) if copy else view
        with tempfile.TemporaryDirectory(prefix="skyvf-", ignore_cleanup_errors=True) as scratch:
            confined = confine(view, Path(scratch).resolve())
            variables = _for_python(environment, passed_variables(environment, args), copies) | cache_variables(
                view, environment.build
            )
            variables |= {"HOME": str(confined.home), "TMPDIR": str(confined.temporary), "PWD": str(confined.folder)}
            if environment.build:
                variables["PYTHONPYCACHEPREFIX"] = str(bytecode_folder(environment.build))
            folders = {confined.home: Path.home(), confined.folder: Path.cwd()}
            argv = [*confined.prefix, *argv]
            yield Command(argv, variables, sandbox, confined.folder, view, _roots(view, confined), folders)


def _roots(view: View, confined: Confinement) -> dict[str, str]:
    read = [path for path in view.read if not view.allows(path, write=True)]
    modes = (("scratch", confined.scratch), ("read", read), ("write", view.write))
    return {str(one): mode for mode, paths in modes for path in paths for one in (path, path.resolve())}


def _for_python(environment: Environment, given: dict[str, str], copies: dict[str, str]) -> dict[str, str]:
    variables = {name: value for name, value in given.items() if name not in ("PYTHONPATH", "PYTHONHOME")}
    variables[COPIES_VARIABLE] = json.dumps(copies)
    variables["PYTHONHASHSEED"] = "0"  # Otherwise the order of a set of strings differs between processes.
    variables["PATH"] = os.pathsep.join([str(environment.python.parent), os.environ.get("PATH", os.defpath)])
    # Calls to the gateway must not go through the user's proxy.
    direct = [os.environ.get("no_proxy") or os.environ.get("NO_PROXY"), "127.0.0.1", "localhost"]
    variables["NO_PROXY"] = variables["no_proxy"] = ",".join(filter(None, direct))
    if environment.build:
        variables["VIRTUAL_ENV"] = str(environment.python.parents[1])
        # Without bytecode, imports take three times as long. Compiling all of it at install takes longer still.
        variables.pop("PYTHONDONTWRITEBYTECODE", None)
    else:
        variables["PYTHONPATH"] = str(environment.folder)
    return variables
