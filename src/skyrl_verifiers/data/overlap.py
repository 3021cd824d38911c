"""Keep a run's validation tasks apart from its training tasks, whichever files they come from."""

import json
from collections import defaultdict
from collections.abc import Callable
from itertools import chain
from pathlib import Path

from skyrl_verifiers.data.folder import export_of
from skyrl_verifiers.data.identity import Identity, Prompt, identify, is_blank, prompt_hash, unlabelled
from skyrl_verifiers.data.schema import ExportedTask
from skyrl_verifiers.data.tasks import Export, TaskDataset
from skyrl_verifiers.environments.install import find_installed
from skyrl_verifiers.environments.process import inspecting
from skyrl_verifiers.environments.store import Store
from skyrl_verifiers.errors import UserError, count
from skyrl_verifiers.reporter import Reporter
from skyrl_verifiers.types import Task
from skyrl_verifiers.worker.tasks import content_hash


def disjoint(
    train: TaskDataset, validation: TaskDataset, several: bool, reporter: Reporter
) -> tuple[TaskDataset, TaskDataset]:
    """The two, with no content in common. `repeats` then finds what the model would take for the same task.

    `several` says that the run lists its environments, each of which was split without knowledge of the others.
    """
    # SkyRL's own exporter writes the training set twice if there is no other.
    if repeated := train.task_ids() & validation.original_ids:
        kept = validation.without(repeated)
        result = "They are left out of validation" if kept else "So this run has no held-out reward"
        reporter.warn(
            f"The validation file repeats the training file: {len(validation) - len(kept)} of its {len(validation)} "
            f"tasks are also training tasks. {result}. `skyvf prepare` makes a split with no overlap."
        )
        validation = kept
    overlap = train.task_ids() & validation.task_ids()
    if overlap and not several:
        raise UserError(
            f"The training tasks include {count(len(overlap), 'validation task')}, so the held-out reward would "
            "mislead. Use both files of one `skyvf prepare`, or set data.val_data=[].",
            "split_overlap",
        )
    if several or train.original_ids:
        overlap |= same_questions(train, validation)
    if overlap:
        train = _leave_out(train, overlap, "with the same content as a validation task", reporter)
    return train, validation


def without_repeats(train: TaskDataset, repeated: set[str], reporter: Reporter) -> TaskDataset:
    if repeated >= train.task_ids():
        raise UserError(
            "Every training task has the prompt of a validation task, so the held-out reward would mislead. Split "
            "the tasks again with `skyvf prepare`, or set data.val_data=[].",
            "split_overlap",
        )
    return _leave_out(train, repeated, "for repeating a validation task", reporter)


def _leave_out(train: TaskDataset, task_ids: set[str], reason: str, reporter: Reporter) -> TaskDataset:
    kept = train.without(task_ids)
    reporter.note(f"Left out {count(len(train) - len(kept), 'training task')} {reason}.")
    return kept


def same_questions(tasks: TaskDataset, others: TaskDataset) -> set[str]:
    """The ids of the tasks that are among the others under other instructions, as other arguments may give."""
    asked = set(map(_content_question, others.tasks()))
    matches: dict[tuple[str, str], set[str]] = defaultdict(set)
    for task in tasks.tasks():
        if (question := _content_question(task)) in asked:
            matches[question, task.env_args].add(task.task_id)
    # Where one export has several tasks to a question, the instructions are what a task is.
    return {task_id for task_ids in matches.values() if len(task_ids) == 1 for task_id in task_ids}


def _content_question(task: Task) -> str:
    content = unlabelled(task.payload)
    content.pop("system_prompt", None)
    if isinstance(content.get("task"), str):  # Some classic releases add it, as a label.
        del content["task"]
    if isinstance(content.get("prompt"), list):
        content["prompt"] = [message for message in content["prompt"] if message.get("role") != "system"]
    return content_hash([task.environment, content])


def repeats(
    train: TaskDataset, validation: TaskDataset, single_turn: Callable[[Export], bool] = lambda export: False
) -> dict[str, set[str]]:
    """For the id of each such training task, the ids of the validation tasks that it repeats.

    `single_turn` may have to start a worker, so it is asked only where its answer matters.
    """
    held_out = {export: list(tasks.exported()) for export, tasks in validation.by_export()}
    asked = {_question(task.prompt) for tasks in held_out.values() for task in tasks}
    found: dict[str, set[str]] = defaultdict(set)
    for export, tasks in train.by_export():
        suspects = list(tasks.where_prompt(lambda prompt: _question(prompt) in asked).exported())
        if not suspects:
            continue
        related = [task for other, own in held_out.items() if other[0] == export[0] for task in own]
        identity = identity_of(tasks, related)
        if identity.openings and (plain := identity_of(tasks, related, True)) != identity and single_turn(export):
            identity = plain
        for task_id, ids in chain(
            _same_keys(suspects, export, held_out, identity), _same_questions(suspects, export, held_out, identity)
        ):
            found[task_id] |= ids
    return dict(found)


def identity_of(train: TaskDataset, validation: list[ExportedTask], single_turn: bool = False) -> Identity:
    """Of one export and the validation tasks that look like it. Only some exports of a mix may be games."""
    prompts = {prompt_hash(task.prompt) for task in validation}
    common = prompts.intersection(map(prompt_hash, train.prompts()))
    alike = [task for task in validation if prompt_hash(task.prompt) in common]
    return identify(lambda: chain(train.exported(), alike), single_turn)


def _same_keys(
    tasks: list[ExportedTask], export: Export, held_out: dict[Export, list[ExportedTask]], identity: Identity
) -> list[tuple[str, set[str]]]:
    ids = defaultdict(set)
    for other, own in held_out.items():
        for task in own:
            # A prompt is the same in any environment. What lies behind an opening means something only in its own.
            if other[0] == export[0] or prompt_hash(task.prompt) not in identity.openings:
                ids[identity.key(task)].add(task.task_id)
    return [(task.task_id, ids[key]) for task in tasks if (key := identity.key(task)) in ids]


def _same_questions(
    tasks: list[ExportedTask], export: Export, held_out: dict[Export, list[ExportedTask]], identity: Identity
) -> list[tuple[str, set[str]]]:
    """Another export may ask the same question under other instructions."""
    ids, wordings = defaultdict(set), defaultdict(set)
    for task in chain.from_iterable(own for other, own in held_out.items() if other != export):
        if not is_blank(_spoken(task.prompt)):
            ids[_question(task.prompt)].add(task.task_id)
    for task in tasks:
        wordings[_question(task.prompt)].add(prompt_hash(task.prompt))
    # Where one export asks a question in several ways, the instructions are what a task is.
    plain = {question for question, own in wordings.items() if len(own) == 1 and own.isdisjoint(identity.openings)}
    plain &= ids.keys()
    return [(task.task_id, ids[question]) for task in tasks if (question := _question(task.prompt)) in plain]


def _question(prompt: Prompt) -> str:
    return prompt_hash(_spoken(prompt))


def _spoken(prompt: Prompt) -> Prompt:
    return [message for message in prompt if message["role"] not in ("system", "developer")]


def is_single_turn(paths: list[str], reporter: Reporter, export: Export) -> bool:
    """As recorded for the file among `paths` that holds these tasks, or else as their environment says."""
    for path in paths:
        manifest = export_of(Path(path))
        if manifest and manifest.single_turn is not None:
            tasks = TaskDataset.read([path]).one_of_each_environment()
            if any((task.environment, task.env_args) == export for task in tasks):
                return manifest.single_turn
    args = json.loads(export[1])
    with inspecting(find_installed(Store(), export[0], reporter, args), args=args) as worker:
        header, _ = worker.tasks(args, [])
    return bool(header["single_turn"])
