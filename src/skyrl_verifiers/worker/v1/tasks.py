"""Turn a v1 task into a payload and back. As in Verifiers' own server, playing a task never calls `load()`."""

import ast
import json
import pkgutil
from contextlib import suppress
from typing import Any

import verifiers.v1 as vf
from pydantic import ValidationError

from skyrl_verifiers.errors import UserError
from skyrl_verifiers.worker.tasks import NOT_EXPORTED, V1_LABELS, LoadedTask, content_hash, content_of, unstorable
from skyrl_verifiers.worker.v1.release_internals import config_type, data_type, task_type
from skyrl_verifiers.worker.values import Unstorable, decode, encode, is_plain

# Present only if a task's class or config is not the one that its taskset declares.
CLASS_KEY = "__class__"
CONFIG_KEY = "__config__"
# Python literals for what JSON would change or lose: a tuple, a dict with numbers for keys, a task's own attribute.
STATE_KEY = "__state__"
# The same for what is no literal either, such as a date or an array, as `values.encode` gives it.
VALUES_KEY = "__values__"


def export_task(task: vf.Task, taskset: vf.Taskset) -> LoadedTask:
    payload = _dumped(task.data)
    task_class = type(task)
    if task_class is not task_type(taskset):
        payload[CLASS_KEY] = f"{task_class.__module__}:{task_class.__qualname__}"
    if task.config != _usual_config(task_class, taskset):
        payload[CONFIG_KEY] = task.config.model_dump(mode="json", by_alias=True)
    try:
        rebuilt = rebuild_task(json.loads(json.dumps(payload)), taskset)
    except ValidationError as error:  # A field does not accept its own JSON, as when a NaN has become null.
        names = {problem["loc"][0] for problem in error.errors() if problem["loc"]}
        refused = {name: value for name, value in task.data if {name, _alias(task.data, name)} & names}
        _add_values(payload, refused)
        rebuilt = rebuild_task(json.loads(json.dumps(payload)), taskset)
    _add_lost_state(payload, task, rebuilt)
    content = {key: value for key, value in payload.items() if key not in V1_LABELS}
    return LoadedTask(_opening_messages(task.data), payload, content)


def rebuild_task(payload: dict[str, Any], taskset: vf.Taskset) -> vf.Task:
    task_class = pkgutil.resolve_name(payload.pop(CLASS_KEY)) if CLASS_KEY in payload else task_type(taskset)
    if vf.Task not in getattr(task_class, "__mro__", ()):
        raise TypeError(f"{task_class!r} is not a Task class")
    config = _usual_config(task_class, taskset)
    if CONFIG_KEY in payload:
        config = config_type(task_class).model_validate(payload.pop(CONFIG_KEY))
    state, values = payload.pop(STATE_KEY, {}), decode(payload.pop(VALUES_KEY, {}))
    data_class = data_type(task_class)
    given = {_alias(data_class, name): value for name, value in values.get("input", {}).items()}
    task = task_class(data_class.model_validate(payload | given), config)
    for place, held in _places(task).items():
        held.update({name: ast.literal_eval(text) for name, text in state.get(place, {}).items()})
        held.update(values.get(place, {}))
    return task


def hash_any_data() -> None:
    """Each trace records the hash of its task's data as JSON, which pydantic cannot make of bytes or an array."""
    if not hasattr(vf.Task, "hash"):  # Before 0.3.1.
        return
    usual = vf.Task.hash.fget

    def hash_of(task: vf.Task) -> str:
        try:
            return usual(task)
        except ValueError:
            return content_hash(_dumped(task.data))

    vf.Task.hash = property(hash_of)


def _dumped(data: vf.TaskData) -> dict[str, Any]:
    """As pydantic writes it, but for the fields that it cannot write."""
    with suppress(ValueError):
        return data.model_dump(mode="json", by_alias=True)
    payload: dict[str, Any] = {}
    for name, value in data:
        try:
            payload |= data.model_dump(mode="json", by_alias=True, include={name})
        except ValueError:
            _add_values(payload, {name: value})
    return payload


def _add_values(payload: dict[str, Any], fields: dict[str, Any]) -> None:
    """Fields that are given to the data's class as they were, in place of their JSON."""
    try:
        payload.setdefault(VALUES_KEY, {}).setdefault("input", {}).update(encode(fields))
    except Unstorable as error:
        raise unstorable(str(error)) from error


def _alias(data: vf.TaskData | type[vf.TaskData], name: str) -> str:
    field = data.__pydantic_fields__.get(name)
    return (field and field.alias) or name


def _usual_config(task_class: type[vf.Task], taskset: vf.Taskset) -> vf.TaskConfig | None:
    config = taskset.config.task
    return config if isinstance(config, config_type(task_class)) else None


def _places(task: vf.Task) -> dict[str, dict[str, Any]]:
    return {"data": vars(task.data), "private": task.data.__pydantic_private__ or {}, "task": vars(task)}


def _add_lost_state(payload: dict[str, Any], task: vf.Task, rebuilt: vf.Task) -> None:
    """What differs after the trip. A task played without a part of itself would be scored wrongly, and look fine."""
    copies = _places(rebuilt)
    for place, values in _places(task).items():
        for name, value in values.items():
            if value is task.data or value is task.config:
                continue
            if name in copies[place] and _same(value, copies[place][name]):
                continue
            if _is_literal(value):
                payload.setdefault(STATE_KEY, {}).setdefault(place, {})[name] = repr(value)
                continue
            try:
                payload.setdefault(VALUES_KEY, {}).setdefault(place, {})[name] = encode(value)
            except Unstorable as error:
                raise UserError(
                    f"{type(task).__name__} cannot be rebuilt from its data: {name} would be lost or changed, as it "
                    f"holds a {error}. Keep a task's state in typed fields of the TaskData class that it declares, as "
                    "in `vf.Task[MyData]`.",
                    NOT_EXPORTED,
                ) from error


def _same(value: Any, copy: Any) -> bool:
    with suppress(Unstorable):
        if not is_plain(value):  # `==` would pass a datetime that has lost its zone's name, or a numpy number its type.
            return json.dumps(encode(value)) == json.dumps(encode(copy))
    if type(value) is type(copy) and type(value).__eq__ is object.__eq__:
        return True  # A client or a lock, which the task has made again for itself.
    with suppress(ValueError):  # An array has no one truth value.
        if value == copy:
            return True
    return repr(value) == repr(copy)  # NaN is not equal to itself.


def _is_literal(value: Any) -> bool:
    try:
        return bool(ast.literal_eval(repr(value)) == value)
    except (ValueError, SyntaxError):
        return False


def _opening_messages(data: vf.TaskData) -> list[dict[str, Any]]:
    messages: list[dict[str, Any]] = [{"role": "system", "content": data.system_prompt}] if data.system_prompt else []
    if isinstance(data.prompt, list) and data.prompt:
        return messages + [{"role": message.role, "content": content_of(message.content)} for message in data.prompt]
    # With no prompt the environment speaks first. SkyRL's dataset needs a user message, even an empty one.
    return [*messages, {"role": "user", "content": data.prompt or ""}]
