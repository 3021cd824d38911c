"""Find or export the tasks of a run, and refuse data that would train or measure the wrong thing."""

import json
from dataclasses import dataclass, replace
from pathlib import Path

from skyrl_verifiers.config.keys import overlay
from skyrl_verifiers.config.schema import EnvConfig, RunConfig
from skyrl_verifiers.config.settings import Settings
from skyrl_verifiers.dataset.export import default_data_dir, export
from skyrl_verifiers.dataset.manifest import read_manifest
from skyrl_verifiers.dataset.request import ExportRequest
from skyrl_verifiers.dataset.schema import TRAIN_FILE, VALIDATION_FILE
from skyrl_verifiers.errors import UserError
from skyrl_verifiers.files import absolute, sha256
from skyrl_verifiers.reporter import Reporter
from skyrl_verifiers.rollout.chat_format import ChatFormat
from skyrl_verifiers.rollout.records import Message
from skyrl_verifiers.runs.folder import RunFolder
from skyrl_verifiers.store.environment import Environment
from skyrl_verifiers.store.install import ensure_installed
from skyrl_verifiers.store.store import Store
from skyrl_verifiers.training.tasks import TaskDataset

# More than any chat template adds to a message.
TEMPLATE_TOKENS = 512


@dataclass(frozen=True)
class RunData:
    train: TaskDataset
    validation: TaskDataset

    def fingerprints(self) -> dict[str, str]:
        return {"training": self.train.fingerprint(), "validation": self.validation.fingerprint()}


def with_data_paths(settings: Settings, cfg: RunConfig, run: RunFolder, reporter: Reporter) -> Settings:
    """The settings with the run's files pinned. Installs the environment and exports its tasks if need be."""
    paths = {"data.train_data": cfg.data.train_data, "data.val_data": cfg.data.val_data}
    if "data.train_data" in settings.values:
        _check_given_files(cfg.data.train_data, cfg.env, reporter)
        return settings.updated(paths, chosen=False)
    if not cfg.env.id:
        raise UserError(
            "No environment was given. Name one, as in `skyvf train reverse-words`; `skyvf envs` lists them."
        )
    environment = ensure_installed(Store(), cfg.env.id, reporter, cfg.env.args)
    given = settings.values.get("env.data_dir")
    folder = _prepared(
        environment,
        cfg,
        absolute(given) if given else default_data_dir(environment.id, environment.name),
        run,
        reporter,
    )
    paths["data.train_data"] = [str(folder / TRAIN_FILE)]
    if "data.val_data" not in settings.values:
        paths["data.val_data"] = [str(path) for path in [folder / VALIDATION_FILE] if path.exists()]
    return settings.updated({**paths, "env.id": environment.id, "env.data_dir": str(folder)}, chosen=False)


def _prepared(environment: Environment, cfg: RunConfig, folder: Path, run: RunFolder, reporter: Reporter) -> Path:
    """A folder with the right tasks. Prepared data is never overwritten, since another run may resume from it."""
    manifest = read_manifest(folder)
    if manifest is None and (folder / TRAIN_FILE).exists():
        _check_given_files([str(folder / TRAIN_FILE)], cfg.env, reporter)
        return folder
    request = manifest.request if manifest else ExportRequest()
    wanted = replace(request, env_args=overlay(request.env_args, cfg.env.args))
    if manifest and manifest.environment["name"] != environment.name:
        raise UserError(
            f"{folder} holds the tasks of {manifest.environment['id']}, not of {environment.id}. Point DATA_DIR or "
            "env.data_dir at another folder, or prepare this environment there."
        )
    if manifest and manifest.environment["id"] != environment.id:
        reason, wanted = f"{folder} holds the tasks of {manifest.environment['id']}", ExportRequest(cfg.env.args)
    elif wanted != request:
        reason = "The environment's arguments are not those of its prepared data"
    elif manifest and manifest.environment["fingerprint"] != environment.fingerprint():
        reason = f"The environment has changed since {folder} was prepared"
    elif manifest is None:
        reporter.note(f"Nothing is prepared in {folder}, so exporting the tasks there.")
        export(environment, request, folder, reporter)
        return folder
    else:
        for name, entry in manifest.files.items():
            if not (folder / name).is_file() or sha256(folder / name) != entry["sha256"]:
                raise UserError(
                    f"{folder / name} is missing, or has changed since it was exported. Run `skyvf prepare` again, or "
                    "name the files with data.train_data and data.val_data to use them as they are."
                )
        return folder
    reporter.note(f"{reason}, so this run exports its own.")
    export(environment, wanted, run.data, reporter)
    return run.data


def _check_given_files(paths: list[str], env: EnvConfig, reporter: Reporter) -> None:
    """Rows name their own environment and arguments, so those on the command line must not say otherwise."""
    tasks = TaskDataset.read(paths).one_of_each_environment()
    if env.id and tasks:
        wanted = ensure_installed(Store(), env.id, reporter, env.args).id
        tasks = [task for task in tasks if task.environment == wanted]
        if not tasks:
            raise UserError(
                f"{', '.join(paths)} holds no task of {wanted}. Give data that `skyvf prepare` made for "
                "it, or leave the environment out."
            )
    for task in tasks:
        args = json.loads(task.env_args)
        if overlay(args, env.args) != args:
            raise UserError(
                f"The data was exported with the arguments {task.env_args}, and env.args cannot change them. Export it "
                "again with --env-args, or leave data.train_data out."
            )


def load_data(cfg: RunConfig, chat: ChatFormat, reporter: Reporter) -> RunData:
    limit = cfg.trainer.max_prompt_length

    def fits(prompt: list[Message]) -> bool:
        surely = sum(len(message["content"].encode()) + TEMPLATE_TOKENS for message in prompt) <= limit
        return surely or len(chat.render(prompt, None)) <= limit

    def load(paths: list[str], kind: str) -> TaskDataset:
        everything = TaskDataset.read(paths)
        kept = everything.where_prompt(fits)
        if len(kept) < len(everything):
            cause = f"{len(everything) - len(kept)} of {len(everything)} {kind} prompts are over {limit} tokens"
            if not kept:
                raise UserError(f"{cause}. Raise trainer.max_prompt_length.")
            reporter.warn(f"{cause} (trainer.max_prompt_length), and are left out.")
        return kept

    data = RunData(load(cfg.data.train_data, "training"), load(cfg.data.val_data, "validation"))
    if not data.train:
        raise UserError("data.train_data holds no tasks. Make them with `skyvf prepare ENV_ID`.")
    if overlap := data.train.task_ids() & data.validation.task_ids():
        raise UserError(
            f"{len(overlap)} validation task(s) are also training tasks, so the held-out reward would mislead. Use "
            "both files of one `skyvf prepare`, or set data.val_data=[]."
        )
    return data
