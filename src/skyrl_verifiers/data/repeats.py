"""Find the training tasks that the model would take for validation tasks, by the rule that an export splits by."""

from collections import defaultdict
from collections.abc import Callable
from itertools import chain

from skyrl_verifiers.data.identity import Identity, Prompt, identify, is_blank, prompt_hash
from skyrl_verifiers.data.schema import ExportedTask
from skyrl_verifiers.data.tasks import TaskDataset

# An environment and its arguments.
Export = tuple[str, str]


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
