"""The store of installed environments.

    records/<hash of the id>.json  one for each environment; writing it is what completes an install
    builds/<random>/               a virtualenv and its lock, never changed once a record names it

So a failed install changes nothing, and installing again does not disturb a run that uses the old build.
"""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path

from skyrl_verifiers.environments.environment import Environment
from skyrl_verifiers.environments.ids import FORMS, EnvSource, parse_source
from skyrl_verifiers.errors import UserError, did_you_mean
from skyrl_verifiers.files import absolute, locked, making_folder, read_record, write_record
from skyrl_verifiers.names import bundled_folders, normal_name

FORMAT_VERSION = 1


def default_root() -> Path:
    data_home = os.environ.get("XDG_DATA_HOME") or "~/.local/share"
    return absolute(os.environ.get("SKYVF_HOME") or f"{data_home}/skyvf")


class Store:
    def __init__(self, root: Path | None = None) -> None:
        self.root = root or default_root()
        self._records, self._builds = self.root / "records", self.root / "builds"

    def environments(self) -> list[Environment]:
        """Everything installed, the latest last."""
        return sorted(map(self._read, self._records.glob("*.json")), key=lambda env: env.installed_at)

    def get(self, source: EnvSource) -> Environment | None:
        if source.kind == "hub" and "@" not in source.id:  # The version installed last, so that no network is needed.
            return next((env for env in reversed(self.environments()) if env.id.startswith(f"{source.id}@")), None)
        path = self._record_path(source.id)
        return self._read(path) if path.is_file() else None

    def resolve(self, env_id: str) -> EnvSource:
        """The source that an ENV_ID stands for. An installed environment also answers to its package's name."""
        if source := parse_source(env_id):
            return self._as_installed(source, env_id) if source.kind == "hub" else source
        installed = self.environments()
        matches = [env for env in installed if env.name == normal_name(env_id.strip())]
        if len(matches) > 1:
            ids = ", ".join(env.id for env in matches)
            raise UserError(f"Several installed environments are named '{env_id}'. Give one of: {ids}.")
        if not matches:
            names = {*bundled_folders(), *(env.name for env in installed)}
            raise UserError(
                f"There is no environment '{env_id}'.{did_you_mean(env_id, names)} {FORMS} "
                "`skyvf envs` lists the names."
            )
        return EnvSource(matches[0].kind, matches[0].id)

    def _as_installed(self, source: EnvSource, env_id: str) -> EnvSource:
        """A record may spell its id with capitals, and then so do the datasets and runs that name it."""
        (name, at, version), typed = source.id.partition("@"), env_id.strip().partition("@")[0]
        known = [env.id.partition("@")[0] for env in self.environments() if env.id.lower().startswith(f"{name}@")]
        return EnvSource("hub", (typed if typed in known else known[-1] if known else name) + at + version)

    @contextmanager
    def new_build(self) -> Iterator[Path]:
        """Yield an empty folder to build in. It is deleted if the block fails."""
        with making_folder(self._builds), ExitStack() as stack:
            with locked(self.root):
                build = Path(tempfile.mkdtemp(dir=self._builds, prefix=""))
                stack.enter_context(locked(build, shared=True))
            try:
                build.chmod(self._builds.stat().st_mode)
                yield build
            except BaseException:
                shutil.rmtree(build, ignore_errors=True)
                raise

    def add(self, environment: Environment) -> None:
        record = {**asdict(environment), "build": environment.build and environment.build.name}
        with making_folder(self._records), locked(self.root):
            write_record(self._record_path(environment.id), FORMAT_VERSION, record)

    def delete_unused_builds(self) -> None:
        """Builds that were replaced, or left by an install that was killed. Only a lock shows that nothing uses one."""
        with locked(self.root) as alone, suppress(UserError):  # A record that cannot be read may name any build.
            named = {env.build for env in self.environments()}
            for build in set(self._builds.glob("*")) - named:
                with suppress(OSError), locked(build, wait=False) as unused:
                    if alone and unused:
                        shutil.rmtree(build)

    def _record_path(self, env_id: str) -> Path:
        return self._records / f"{hashlib.sha256(env_id.encode()).hexdigest()[:16]}.json"

    def _read(self, path: Path) -> Environment:
        record = read_record(path, FORMAT_VERSION)
        try:
            return Environment(**{**record, "build": record["build"] and self._builds / record["build"]})
        except (KeyError, TypeError) as error:
            raise UserError(f"{path} is damaged. Delete it, and install its environment again.") from error
