"""Find or export the files that hold a run's tasks."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

from skyrl_verifiers.config.export import ExportRequest
from skyrl_verifiers.config.keys import Values, overlay
from skyrl_verifiers.config.mix import MIX, VALIDATION, Member, members
from skyrl_verifiers.config.resolve import resolve
from skyrl_verifiers.config.settings import Settings
from skyrl_verifiers.data.export import export
from skyrl_verifiers.data.folder import MANIFEST_FILE, Manifest, export_of, read_manifest
from skyrl_verifiers.data.staleness import stale_input
from skyrl_verifiers.data.tasks import TaskDataset
from skyrl_verifiers.environments.confinement.sandboxes import chosen_sandbox
from skyrl_verifiers.environments.environment import Environment
from skyrl_verifiers.environments.install import ensure_installed
from skyrl_verifiers.environments.store import Store
from skyrl_verifiers.errors import UserError, count
from skyrl_verifiers.files import absolute, sha256
from skyrl_verifiers.names import TRAIN_FILE, VALIDATION_FILE, default_data_dir, table_of
from skyrl_verifiers.reporter import Reporter

TRAIN_DATA, VAL_DATA = "data.train_data", "data.val_data"


def with_data_paths(settings: Settings, own: Path, reporter: Reporter, validation_only: bool = False) -> Settings:
    """The settings with the run's files pinned. Installs the environments and exports their tasks if need be.

    `own` takes the tasks that are exported for this run alone. With `validation_only`, training files need not exist.
    """
    cfg = resolve(settings)
    mix, validation = members(MIX, cfg.env.mix), members(VALIDATION, cfg.env.validation)
    single = Member(cfg.env.id or "", args=cfg.env.args, data_dir=settings.values.get("env.data_dir"))
    pinned: Values = {TRAIN_DATA: cfg.data.train_data, VAL_DATA: cfg.data.val_data}
    own_validation: Values = {}
    if validation_only and (VAL_DATA in settings.values or validation):
        if not (mix or validation):
            _check_given_files(cfg.data.val_data, single, reporter)
    elif TRAIN_DATA in settings.values:
        if not mix:
            _check_given_files(cfg.data.train_data, single, reporter)
        _check_listed_files(MIX, mix, cfg.data.train_data, reporter)
    elif mix:
        if single.data_dir:
            reporter.warn("A mix does not use DATA_DIR or env.data_dir. Give each entry its own data_dir.")
        found = [_find(member, own / member.name, reporter, validation_only) for member in mix]
        pinned |= {} if validation_only else _listing(MIX, found)
        own_validation = _listing(VALIDATION, [entry for entry in found if (entry[1] / VALIDATION_FILE).exists()])
    elif single.id:
        single, folder = _find(single, own, reporter, validation_only)
        pinned |= {TRAIN_DATA: [str(folder / TRAIN_FILE)], "env.id": single.id, "env.data_dir": str(folder)}
        own_validation = {VAL_DATA: [str(path) for path in [folder / VALIDATION_FILE] if path.exists()]}
    else:
        raise UserError(
            "No environment was given. Name one, as in `skyvf train reverse-words`; `skyvf envs` lists them."
        )
    if VAL_DATA in settings.values:
        if not cfg.data.val_data:  # The user has switched validation off.
            validation = pinned[VALIDATION] = []
        _check_listed_files(VALIDATION, validation, cfg.data.val_data, reporter)
    elif validation:
        found = [_find(member, own / f"{member.name}+validation", reporter, True) for member in validation]
        pinned |= _listing(VALIDATION, found)
    else:
        pinned |= own_validation
    return settings.updated(pinned, chosen=False)


def with_own_copies(settings: Settings, own: Path) -> Settings:
    """The settings with their files copied into `own`, each beside its manifest."""
    folders: dict[Path, Path] = {}

    def copied(file: Path) -> str:
        if file.is_relative_to(own) or not file.is_file():
            return str(file)
        folder = folders.setdefault(file.parent, own / f"copy-{len(folders)}")
        folder.mkdir(parents=True, exist_ok=True)
        for source in filter(Path.is_file, (file, file.with_name(MANIFEST_FILE))):
            shutil.copyfile(source, folder / source.name)
        return str(folder / file.name)

    copies = {key: [copied(Path(file)) for file in settings.values[key]] for key in (TRAIN_DATA, VAL_DATA)}
    return settings.updated(copies, chosen=False)


def _listing(key: str, found: list[tuple[Member, Path]]) -> Values:
    """A list of environments, and their files in the same order."""
    files_key, name = (TRAIN_DATA, TRAIN_FILE) if key == MIX else (VAL_DATA, VALIDATION_FILE)
    for member, folder in found:
        if not (folder / name).exists():
            raise UserError(f"{folder} has no {name} for '{member.name}' of {key}. Give that entry a num_eval above 0.")
    return {key: [member.as_entry() for member, _ in found], files_key: [str(folder / name) for _, folder in found]}


def _find(member: Member, own: Path, reporter: Reporter, validation_only: bool = False) -> tuple[Member, Path]:
    """The member with its exact id, and a folder with its tasks: the prepared one if that fits, or else `own`.

    Only `prepare` replaces prepared data.
    """
    environment = ensure_installed(Store(), member.id, reporter, member.args)
    member = replace(member, id=environment.id)
    folder = absolute(member.data_dir or default_data_dir(environment.id, environment.name, member.args))
    manifest = read_manifest(folder)
    file = folder / (VALIDATION_FILE if validation_only else TRAIN_FILE)
    if manifest is None and file.exists() and not member.export_flags():  # Some other tool made it.
        _check_given_files([str(file)], member, reporter)
        return member, folder
    prepared = manifest.request if manifest and manifest.environment["id"] == environment.id else ExportRequest()
    # A flag that a table's command leaves out, such as a system prompt, must not come back from an earlier command.
    table = table_of(environment.id, member.args)
    args = member.args if table else overlay(prepared.env_args, member.args)
    wanted = replace(prepared, env_args=args, **member.export_flags())
    if table and manifest is None:
        pass  # A table is edited too often for its tasks to be worth keeping outside the run.
    elif reason := _why_not(folder, manifest, environment, wanted):
        reporter.note(f"{reason}, so this run exports its own.")
    elif manifest:
        _check_unchanged(folder, manifest)
        if text := manifest.about_splits():
            reporter.warn(text)
        return member, folder
    elif not validation_only and not (folder / VALIDATION_FILE).exists():
        reporter.note(f"Nothing is prepared in {folder}, so exporting the tasks there.")
        export(environment, wanted, folder, reporter)
        return member, folder
    export(environment, wanted, own, reporter, validation_only)
    return member, own


def _why_not(folder: Path, manifest: Manifest | None, environment: Environment, wanted: ExportRequest) -> str | None:
    """Why `folder` is not the place for these tasks, if it is not."""
    if manifest and manifest.environment["name"] != environment.name:
        raise UserError(
            f"{folder} holds the tasks of {manifest.environment['id']}, not of {environment.id}. Point DATA_DIR or "
            "env.data_dir at another folder, or prepare this environment there."
        )
    if manifest and manifest.environment["id"] != environment.id:
        return f"{folder} holds the tasks of {manifest.environment['id']}"
    if wanted != (manifest.request if manifest else ExportRequest()):
        return f"The arguments of {environment.name} are not those of its prepared data"
    if manifest and manifest.environment["verifiers"] != environment.verifiers:
        return f"{folder} was prepared under verifiers {manifest.environment['verifiers']}"
    if manifest and manifest.environment["fingerprint"] != environment.fingerprint():
        return f"The environment has changed since {folder} was prepared"
    if manifest and (cause := stale_input(manifest, environment)):
        return f"{cause} since {folder} was prepared"
    if manifest and environment.kind != "bundled" and chosen_sandbox() is None:
        return f"Unconfined, {environment.name} can read any file, which may have changed since {folder} was prepared"
    return None


def _check_unchanged(folder: Path, manifest: Manifest) -> None:
    for name, entry in manifest.files.items():
        if not (folder / name).is_file() or sha256(folder / name) != entry["sha256"]:
            raise UserError(
                f"{folder / name} is missing, or has changed since it was exported. Name the files with "
                "data.train_data and data.val_data to use them as they are, or move it away and run `skyvf prepare`."
            )


def _check_listed_files(key: str, listed: list[Member], paths: list[str], reporter: Reporter) -> None:
    if listed:
        for member, path in paired(key, listed, paths):
            _check_given_files([path], member, reporter)
            manifest = export_of(Path(path)) if member.export_flags() else None
            if manifest and replace(manifest.request, **member.export_flags()) != manifest.request:
                raise UserError(
                    f"{path} was not exported with the sizes and splits that '{member.name}' of {key} asks for. "
                    f"Leave {TRAIN_DATA} and {VAL_DATA} out."
                )


def paired(key: str, listed: list[Member], paths: list[str]) -> list[tuple[Member, str]]:
    if len(paths) != len(listed):
        files_key = TRAIN_DATA if key == MIX else VAL_DATA
        raise UserError(
            f"{key} has {count(len(listed), 'environment')}, and {files_key} has {count(len(paths), 'file')}. Give a "
            f"file for each, in the same order, or leave {files_key} out."
        )
    return list(zip(listed, paths, strict=True))


def _warn_if_stale(path: Path, reporter: Reporter) -> None:
    """A file that is named is used as it is, which a saved config needs in order to repeat its run."""
    if (manifest := export_of(path)) is None:
        return
    environment = next((env for env in Store().environments() if env.id == manifest.environment["id"]), None)
    if environment and (cause := stale_input(manifest, environment)):
        reporter.warn(
            f"{cause} since {path} was exported. It is used as it is, because the config names it. For new tasks, "
            f"leave {TRAIN_DATA} and {VAL_DATA} out."
        )


def _check_given_files(paths: list[str], member: Member, reporter: Reporter) -> None:
    """Rows name their own environment and arguments, so those on the command line must not say otherwise."""
    wanted = member.id and ensure_installed(Store(), member.id, reporter, member.args).id
    tasks = TaskDataset.read(paths, wanted, member.args).one_of_each_environment()
    for path in paths:
        _warn_if_stale(Path(path), reporter)
    if wanted and tasks:
        tasks = [task for task in tasks if task.environment == wanted]
        if not tasks:
            raise UserError(
                f"{', '.join(paths)} holds no task of {wanted}. Give data that `skyvf prepare` made for "
                "it, or leave the environment out."
            )
    for task in tasks:
        args = json.loads(task.env_args)
        if overlay(args, member.args) != args:
            raise UserError(
                f"The data was exported with the arguments {task.env_args}, and env.args cannot change them. Export it "
                "again with --env-args, or leave data.train_data out."
            )
