"""Install an environment into the store, and keep an installed one in step with its source."""

import shlex
import tempfile
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import UTC, date, datetime
from importlib.metadata import version as installed_version
from pathlib import Path
from typing import Any

from packaging.version import InvalidVersion, Version

from skyrl_verifiers.environments import virtualenv
from skyrl_verifiers.environments.environment import Environment, build_files_hash
from skyrl_verifiers.environments.fitting import Needs, described, fit
from skyrl_verifiers.environments.hub import Hub
from skyrl_verifiers.environments.ids import FORMS, EnvSource
from skyrl_verifiers.environments.process import inspecting
from skyrl_verifiers.environments.releases import V1, candidates, override_for, pins, plausible_releases, wants_early_v1
from skyrl_verifiers.environments.store import Store
from skyrl_verifiers.errors import UserError
from skyrl_verifiers.files import read_text, sha256
from skyrl_verifiers.names import bundled_folders, is_project
from skyrl_verifiers.reporter import Reporter

Args = dict[str, Any] | None


def install(
    store: Store, env_id: str, reporter: Reporter, verifiers: str | None = None, args: Args = None
) -> Environment:
    """Build the environment afresh. If that fails, the store stays as it was. `args` serve the probe episode."""
    source = store.resolve(env_id)
    _check_exists(source)
    try:
        verifiers = verifiers and str(Version(verifiers))
    except InvalidVersion as error:
        raise UserError(f"--verifiers {verifiers} is not a version. Give one such as 0.4.0.") from error
    if source.kind == "bundled":
        environment = _install_bundled(store, source, reporter, verifiers)
    elif source.kind == "hub":
        environment = _install_from_hub(store, source, reporter, verifiers, args or {})
    else:
        environment = _install_package(store, source, reporter, verifiers, args or {})
    store.delete_unused_builds()
    return environment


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
        environment = _install_from_hub(store, source, reporter, None, args or {}, reuse=True)
        store.delete_unused_builds()
        return environment
    if _is_current(environment):
        return environment
    reporter.note(f"{environment.name} has changed since it was installed. Installing it again.")
    return install(store, environment.id, reporter, _chosen_release(environment), args)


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


def _install_bundled(store: Store, source: EnvSource, reporter: Reporter, verifiers: str | None) -> Environment:
    environment = bundled(source.id)
    if verifiers not in (None, environment.verifiers):
        raise UserError(
            f"Bundled environments run on this package's verifiers {environment.verifiers}. To use another release, "
            f"install the folder {environment.folder}."
        )
    with reporter.progress(f"Checking {environment.name}"), inspecting(environment) as worker:
        environment = described(environment, worker.description)
    store.add(environment)
    return environment


def _install_package(
    store: Store, source: EnvSource, reporter: Reporter, verifiers: str | None, args: dict[str, Any]
) -> Environment:
    with store.new_build() as build:
        with _fetching(source, reporter):
            package = virtualenv.create(build, source)
        unfitted = _unfitted(source, package, build)
        return _complete(store, unfitted, package, reporter, verifiers, args)


def _install_from_hub(
    store: Store,
    source: EnvSource,
    reporter: Reporter,
    verifiers: str | None,
    args: dict[str, Any],
    reuse: bool = False,
) -> Environment:
    """With `reuse`, a file that is installed already is not built again."""
    hub = Hub()
    with store.new_build() as build:
        with _fetching(source, reporter), tempfile.TemporaryDirectory(dir=build) as scratch:
            download = hub.download(source.id, Path(scratch))
            same = [env for env in store.environments() if (env.url, env.revision) == (download.url, download.sha256)]
            if reuse and same and _is_current(same[-1]):
                store.add(replace(same[-1], installed_at=_now()))
                return same[-1]
            wheel = virtualenv.build_wheel(download.path) if download.path.is_dir() else download.path
            package = virtualenv.create(build, EnvSource("wheel", str(wheel)))
        env_id = source.id if "@" in source.id else f"{source.id}@{package.version}"
        unfitted = replace(
            _unfitted(EnvSource("hub", env_id), package, build), revision=download.sha256, url=download.url
        )
        package = replace(package, url_dependencies=download.url_dependencies)
        return _complete(store, unfitted, package, reporter, verifiers, args, hub.published(env_id, package.version))


@contextmanager
def _fetching(source: EnvSource, reporter: Reporter) -> Iterator[None]:
    try:
        with reporter.progress(f"Installing {source.id}"):
            yield
    except virtualenv.UvError as error:
        raise UserError(f"Cannot install {source.id}. uv says:\n{error}\nCheck the address and the package.") from error


def _unfitted(source: EnvSource, package: virtualenv.Package, build: Path) -> Environment:
    """Its module, API and release are not known until it has run."""
    return Environment(source.id, source.kind, package.name, package.version, "", "", "", package.revision, build, "")


def _complete(
    store: Store,
    environment: Environment,
    package: virtualenv.Package,
    reporter: Reporter,
    verifiers: str | None,
    args: dict[str, Any],
    published: date | None = None,
) -> Environment:
    """Give the build its Verifiers release, and record it."""
    requires, known = [*package.requires, *package.url_dependencies], plausible_releases(package.sources)
    override = verifiers and override_for(requires, verifiers)
    if override:
        reporter.warn(f"{package.name} asks for another release than {verifiers}. --verifiers overrules it.")
    if verifiers:
        releases = [f"verifiers=={verifiers}"]
    elif known == V1 and wants_early_v1(requires):
        raise UserError(
            f"{package.name} is a v1 environment that asks for verifiers{pins(requires)}, and v1 is supported from "
            f"{V1[0]} on. Many run there unchanged: to try, install it with --verifiers {V1[0]}."
        )
    else:
        earlier = store.get(EnvSource(environment.kind, environment.id))
        releases = candidates(requires, known, earlier.verifiers if earlier else None, published)
    needs = Needs([package.requirement, *package.url_dependencies], package.modules, args, override)
    fitted = fit(environment, needs, releases, reporter)
    fitted = replace(fitted, installed_at=_now(), user_chose_verifiers=bool(verifiers))
    store.add(fitted)
    return fitted


def _chosen_release(environment: Environment) -> str | None:
    return environment.verifiers if environment.user_chose_verifiers else None


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="microseconds")
