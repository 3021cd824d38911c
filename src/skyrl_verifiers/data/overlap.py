"""Keep a run's validation tasks apart from its training tasks, whichever files they come from."""

import json
from collections import defaultdict
from typing import Any

from skyrl_verifiers.data.identity import prompt_hash
from skyrl_verifiers.data.tasks import TaskDataset
from skyrl_verifiers.errors import UserError
from skyrl_verifiers.reporter import Reporter
from skyrl_verifiers.runs.overlap import Overlap
from skyrl_verifiers.types import Task
from skyrl_verifiers.worker.tasks import CLASSIC_LABELS, V1_LABELS, content_hash, without_seeds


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
            f"{len(overlap)} validation task(s) are also training tasks, so the held-out reward would mislead. Use "
            "both files of one `skyvf prepare`, or set data.val_data=[].",
            "split_overlap",
        )
    if several or train.original_ids:
        overlap |= same_questions(train, validation)
    if overlap:
        kept = train.without(overlap)
        reporter.note(f"Left out {len(train) - len(kept)} training task(s) with the same content as a validation task.")
        train = kept
    return train, validation


def count_overlap(train: TaskDataset, validation: TaskDataset, trained_on: set[str]) -> Overlap:
    """`trained_on` has the ids of the validation tasks that repeat a training task."""
    held_out = validation.without(trained_on)
    prompts = set(map(prompt_hash, held_out.prompts()))
    common = prompts.intersection(map(prompt_hash, train.prompts()))
    alike = held_out.where_prompt(lambda prompt: prompt_hash(prompt) in common)
    return Overlap(len(validation), len(alike), _lookalikes(train, alike), len(validation) - len(held_out))


def _lookalikes(train: TaskDataset, validation: TaskDataset) -> int:
    contents = map(_unlabelled, validation.tasks())
    seeded = [content_hash(bare) for content in contents if (bare := without_seeds(content)) != content]
    trained = {content_hash(without_seeds(_unlabelled(task))) for task in train.tasks()} if seeded else set()
    return sum(digest in trained for digest in seeded)


def same_questions(tasks: TaskDataset, others: TaskDataset) -> set[str]:
    """The ids of the tasks that are among the others under other instructions, as other arguments may give."""
    asked = set(map(_question, others.tasks()))
    matches: dict[tuple[str, str], set[str]] = defaultdict(set)
    for task in tasks.tasks():
        if (question := _question(task)) in asked:
            matches[question, task.env_args].add(task.task_id)
    # Where one export has several tasks to a question, the instructions are what a task is.
    return {task_id for task_ids in matches.values() if len(task_ids) == 1 for task_id in task_ids}


def _unlabelled(task: Task) -> dict[str, Any]:
    """The payload, less what only says where the task stands and what it is called."""
    return {
        name: value for name, value in json.loads(task.payload).items() if name not in (*CLASSIC_LABELS, *V1_LABELS)
    }


def _question(task: Task) -> str:
    content = _unlabelled(task)
    content.pop("system_prompt", None)
    if isinstance(content.get("task"), str):  # Some classic releases add it, as a label.
        del content["task"]
    if isinstance(content.get("prompt"), list):
        content["prompt"] = [message for message in content["prompt"] if message.get("role") != "system"]
    return content_hash([task.environment, content])
