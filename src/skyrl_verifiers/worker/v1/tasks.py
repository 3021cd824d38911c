"""Turn a v1 task into a payload and back. As in Verifiers' own server, playing a task never calls `load()`."""

import ast
import json
import pkgutil
from contextlib import suppress
from typing import Any

import verifiers.v1 as vf

from skyrl_verifiers.errors import UserError
from skyrl_verifiers.worker.tasks import NOT_EXPORTED, V1_LABELS, Task, text_of

# Present only if a task's class or config is not the one that its taskset declares.
CLASS_KEY = "__class__"
CONFIG_KEY = "__config__"
# Python literals for what JSON would change or lose: a tuple, a dict with numbers for keys, a task's own attribute.
STATE_KEY = "__state__"


def export_task(task: vf.Task, taskset: vf.Taskset) -> Task:
    payload = task.data.model_dump(mode="json", by_alias=True)
    task_class = type(task)
    if task_class is not taskset.task_type():
        payload[CLASS_KEY] = f"{task_class.__module__}:{task_class.__qualname__}"
    if task.config != _usual_config(task_class, taskset):
        payload[CONFIG_KEY] = task.config.model_dump(mode="json", by_alias=True)
    if state := _lost_state(task, rebuild_task(json.loads(json.dumps(payload)), taskset)):
        payload[STATE_KEY] = state
    content = {key: value for key, value in payload.items() if key not in V1_LABELS}
    return Task(_opening_messages(task.data), payload, content)


def rebuild_task(payload: dict[str, Any], taskset: vf.Taskset) -> vf.Task:
    task_class = pkgutil.resolve_name(payload.pop(CLASS_KEY)) if CLASS_KEY in payload else taskset.task_type()
    if vf.Task not in getattr(task_class, "__mro__", ()):
        raise TypeError(f"{task_class!r} is not a Task class")
    config = _usual_config(task_class, taskset)
    if CONFIG_KEY in payload:
        config = task_class.config_type().model_validate(payload.pop(CONFIG_KEY))
    state = payload.pop(STATE_KEY, {})
    task = task_class(task_class.data_type().model_validate(payload), config)
    for place, values in state.items():
        _places(task)[place].update({name: ast.literal_eval(text) for name, text in values.items()})
    return task


def _usual_config(task_class: type[vf.Task], taskset: vf.Taskset) -> vf.TaskConfig | None:
    config = taskset.config.task
    return config if isinstance(config, task_class.config_type()) else None


def _places(task: vf.Task) -> dict[str, dict[str, Any]]:
    return {"data": vars(task.data), "private": task.data.__pydantic_private__ or {}, "task": vars(task)}


def _lost_state(task: vf.Task, rebuilt: vf.Task) -> dict[str, dict[str, str]]:
    """What differs after the trip. A task played without a part of itself would be scored wrongly, and look fine."""
    state: dict[str, dict[str, str]] = {}
    copies = _places(rebuilt)
    for place, values in _places(task).items():
        for name, value in values.items():
            if value is task.data or value is task.config:
                continue
            if name in copies[place] and _same(value, copies[place][name]):
                continue
            if not _is_literal(value):
                raise UserError(
                    f"{type(task).__name__} cannot be rebuilt from its data: {name} would be lost or changed. Keep a "
                    "task's state in typed fields of the TaskData class that it declares, as in `vf.Task[MyData]`.",
                    NOT_EXPORTED,
                )
            state.setdefault(place, {})[name] = repr(value)
    return state


def _same(value: Any, copy: Any) -> bool:
    if type(value) is type(copy) and type(value).__eq__ is object.__eq__:
        return True  # A client or a lock, which the task has made again for itself.
    with suppress(ValueError):  # An array has no one truth value.
        if value == copy:
            return True
    return repr(value) == repr(copy)  # NaN is not equal to itself.


def _is_literal(value: Any) -> bool:
    try:
        return ast.literal_eval(repr(value)) == value
    except (ValueError, SyntaxError):
        return False


def _opening_messages(data: vf.TaskData) -> list[dict[str, str]]:
    messages = [{"role": "system", "content": data.system_prompt}] if data.system_prompt else []
    if isinstance(data.prompt, list) and data.prompt:
        return messages + [{"role": message.role, "content": text_of(message.content)} for message in data.prompt]
    # With no prompt the environment speaks first. SkyRL's dataset needs a user message, even an empty one.
    return [*messages, {"role": "user", "content": data.prompt or ""}]
