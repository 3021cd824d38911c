"""Install an environment into the store, and keep an installed one in step with its source."""

import shlex
import tempfile
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import UTC, date, datetime
from importlib.metadata import version as installed_version
from pathlib import Path
from typing import Any

from packaging.version import InvalidVersion, Version

from skyrl_verifiers.environments import virtualenv
from skyrl_verifiers.environments.confinement.view import cache_folder
from skyrl_verifiers.environments.environment import Environment, build_files_hash
from skyrl_verifiers.environments.fitting import fit
from skyrl_verifiers.environments.ids import FORMS, EnvSource
from skyrl_verifiers.environments.process import inspecting
from skyrl_verifiers.environments.releases import candidates, override_for, plausible_releases, release_for_judge
from skyrl_verifiers.environments.store import Store
from skyrl_verifiers.environments.virtualenv import Package, UvError
from skyrl_verifiers.errors import UserError
from skyrl_verifiers.files import making_folder, read_text, sha256
from skyrl_verifiers.names import bundled_folders, is_project
from skyrl_verifiers.reporter import Reporter

Args = dict[str, Any] | None


def install(
    store: Store, env_id: str, reporter: Reporter, verifiers: str | None = None, args: Args = None
) -> Environment:
    """Build the environment afresh. If that fails, the store stays as it was. `args` serve the trial episode."""
    source = store.resolve(env_id)
    _check_exists(source)
    try:
        verifiers = verifiers and str(Version(verifiers))
    except InvalidVersion as error:
        raise UserError(f"--verifiers {verifiers} is not a version. Give one such as 0.4.0.") from error
    return _Installer(store, reporter, verifiers, args or {}).install(source)


def ensure_installed(store: Store, env_id: str, reporter: Reporter, args: Args = None) -> Environment:
    """The environment, installed first if it is missing or its build is out of date."""
    source = store.resolve(env_id)
    environment = store.get(source)
    if source.kind == "bundled":  # It changes with this package, so its record says only when it was chosen.
        if environment is None:
            store.add(bundled(source.id))
        return bundled(source.id)
    if environment is None:
        return install(store, env_id, reporter, None, args)
    if source.kind == "hub" and env_id.strip().endswith("@latest"):
        return _Installer(store, reporter, None, args or {}, reuse=True).install(source)
    if _is_current(environment):
        return environment
    reporter.note(f"{environment.name} has changed since it was installed. Installing it again.")
    release = environment.verifiers if environment.user_chose_verifiers else None
    return install(store, environment.id, reporter, release, args)


def require_installable(store: Store, env_id: str) -> None:
    """Refuse an id that names nothing, and install nothing."""
    source = store.resolve(env_id)
    if store.get(source) is None:
        _check_exists(source)
        if source.kind == "hub":
            from skyrl_verifiers.environments.hub import Hub

            Hub().require(source.id)


def find_installed(store: Store, env_id: str, reporter: Reporter, args: Args = None) -> Environment:
    """The environment that a dataset's row names. A file's word is not enough to install and run new code."""
    if env_id in bundled_folders():
        return bundled(env_id)
    if store.get(store.resolve(env_id)) is None:
        raise UserError(
            f"The data is for the environment {env_id}, which is not installed. Run `skyvf install "
            f"{shlex.quote(env_id)}`, or prepare the data again if the environment has moved."
        )
    return ensure_installed(store, env_id, reporter, args)


def bundled(name: str) -> Environment:
    folder = bundled_folders()[name]
    version = tomllib.loads(read_text(folder / "pyproject.toml"))["project"]["version"]
    return Environment(
        name, "bundled", name, version, folder.name, "v1", installed_version("verifiers"), "", None, _now()
    )


def _check_exists(source: EnvSource) -> None:
    path = Path(source.id)
    if source.kind == "wheel" and not path.is_file():
        raise UserError(f"There is no wheel at {path}. Check the path.")
    if source.kind == "folder" and not is_project(path):
        problem = "has no pyproject.toml" if path.is_dir() else "is not a folder"
        raise UserError(f"{path} {problem}. {FORMS}")


def _is_current(environment: Environment) -> bool:
    path = Path(environment.id)
    if not environment.python.exists():  # The interpreter that it was built from has gone.
        return False
    if environment.kind == "folder":
        return build_files_hash(path) == environment.revision
    if environment.kind == "wheel" and path.is_file():
        return sha256(path) == environment.revision
    return True


@dataclass(frozen=True)
class _Installer:
    store: Store
    reporter: Reporter
    verifiers: str | None
    args: dict[str, Any]
    reuse: bool = False
    """Whether a file from the Hub that is installed already is kept as it was built."""

    def install(self, source: EnvSource) -> Environment:
        if source.kind == "bundled":
            self.store.add(environment := self._bundled(source.id))
        else:
            with self.store.new_build() as build:
                built = self._from_hub(source, build) if source.kind == "hub" else self._from_package(source, build)
                self.store.add(environment := replace(built, installed_at=_now()))
        self.store.delete_unused_builds()
        return environment

    def _bundled(self, name: str) -> Environment:
        environment = bundled(name)
        if self.verifiers not in (None, environment.verifiers):
            raise UserError(
                f"Bundled environments run on this package's verifiers {environment.verifiers}. To use another "
                f"release, install the folder {environment.folder}."
            )
        with self.reporter.progress(f"Checking {name}"), inspecting(environment):
            return environment

    def _from_package(self, source: EnvSource, build: Path) -> Environment:
        with self._fetching(source):
            package = virtualenv.create(build, source)
        return self._fitted(source, package, build)

    def _from_hub(self, source: EnvSource, build: Path) -> Environment:
        from skyrl_verifiers.environments.hub import Hub  # Its HTTP client would slow the start of every command.

        hub = Hub()
        with self._fetching(source), tempfile.TemporaryDirectory(dir=build) as scratch:
            download, installed = hub.download(source.id, Path(scratch)), self.store.environments()
            same = [env for env in installed if (env.url, env.revision) == (download.url, download.sha256)]
            if self.reuse and same and _is_current(same[-1]):
                return same[-1]
            wheel = virtualenv.build_wheel(download.path) if download.path.is_dir() else download.path
            package = virtualenv.create(build, EnvSource("wheel", str(wheel)))
        source = source if "@" in source.id else replace(source, id=f"{source.id}@{package.version}")
        package = replace(package, revision=download.sha256, url_dependencies=download.url_dependencies)
        published = hub.published(source.id, package.version)
        return replace(self._fitted(source, package, build, published), url=download.url)

    @contextmanager
    def _fetching(self, source: EnvSource) -> Iterator[None]:
        try:
            with self.reporter.progress(f"Installing {source.id}"):
                yield
        except UvError as error:
            advice = "Check the address and the package."
            raise UserError(f"Cannot install {source.id}. uv says:\n{error}\n{advice}") from error

    def _fitted(self, source: EnvSource, package: Package, build: Path, published: date | None = None) -> Environment:
        """Give the build its Verifiers release."""
        requires, known = [*package.requires, *package.url_dependencies], plausible_releases(package.sources)
        if chosen := self.verifiers:
            releases, package = [f"verifiers=={chosen}"], replace(package, override=override_for(requires, chosen))
            if package.override:
                self.reporter.warn(f"{package.name} asks for another release than {chosen}. --verifiers overrules it.")
        else:
            earlier = self.store.get(source)
            preferred = earlier.verifiers if earlier else release_for_judge(package.sources, requires, published)
            releases = candidates(requires, known, preferred, published)
        # Its module, API and release are not known until it has run.
        untried = Environment(
            source.id, source.kind, package.name, package.version, "", "", "", package.revision, build, ""
        )
        with making_folder(cache_folder(untried)):  # A failure takes it back, unless it holds downloads.
            fitted = fit(untried, package, releases, self.args, self.reporter)
        return replace(fitted, user_chose_verifiers=bool(chosen))


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="microseconds")
