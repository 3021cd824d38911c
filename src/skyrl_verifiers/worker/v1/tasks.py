"""Turn a v1 task into a payload and back. As in Verifiers' own server, playing a task never calls `load()`."""

import json
import pkgutil
from typing import Any

import verifiers.v1 as vf

from skyrl_verifiers.errors import UserError
from skyrl_verifiers.worker.adapter import Task

# These say where a task stands and what it is called. Tasks that differ in nothing else are the same task.
LABELS = ("idx", "id", "name")

# Present only if a task's class or config is not the one that its taskset declares.
CLASS_KEY = "__class__"
CONFIG_KEY = "__config__"


def export_task(task: vf.Task, taskset: vf.Taskset) -> Task:
    payload = task.data.model_dump(mode="json", by_alias=True)
    task_class = type(task)
    if task_class is not taskset.task_type():
        payload[CLASS_KEY] = f"{task_class.__module__}:{task_class.__qualname__}"
    if task.config != _usual_config(task_class, taskset):
        payload[CONFIG_KEY] = task.config.model_dump(mode="json", by_alias=True)
    _check_survives(task, rebuild_task(json.loads(json.dumps(payload)), taskset))
    content = {key: value for key, value in payload.items() if key not in LABELS}
    return Task(_opening_messages(task.data), payload, content)


def rebuild_task(payload: dict[str, Any], taskset: vf.Taskset) -> vf.Task:
    task_class = pkgutil.resolve_name(payload.pop(CLASS_KEY)) if CLASS_KEY in payload else taskset.task_type()
    if vf.Task not in getattr(task_class, "__mro__", ()):
        raise TypeError(f"{task_class!r} is not a Task class")
    config = _usual_config(task_class, taskset)
    if CONFIG_KEY in payload:
        config = task_class.config_type().model_validate(payload.pop(CONFIG_KEY))
    return task_class(task_class.data_type().model_validate(payload), config)


def _usual_config(task_class: type[vf.Task], taskset: vf.Taskset) -> vf.TaskConfig | None:
    config = taskset.config.task
    return config if isinstance(config, task_class.config_type()) else None


def _check_survives(task: vf.Task, rebuilt: vf.Task) -> None:
    """Refuse a task that would be played without a part of itself, and so be scored wrongly."""
    fields = type(task.data).model_fields
    lost = [name for name, field in fields.items() if field.exclude or not hasattr(rebuilt.data, name)]
    lost += sorted(vars(task).keys() - vars(rebuilt).keys())
    if lost:
        raise UserError(
            f"{type(task).__name__} cannot be rebuilt from its data: {', '.join(lost)} would be lost. Keep a task's "
            "state in serialisable fields of the TaskData class that it declares, as in `vf.Task[MyData]`."
        )


def _opening_messages(data: vf.TaskData) -> list[dict[str, str]]:
    messages = [{"role": "system", "content": data.system_prompt}] if data.system_prompt else []
    if isinstance(data.prompt, list) and data.prompt:
        return messages + [{"role": message.role, "content": _text(message.content)} for message in data.prompt]
    # With no prompt the environment speaks first. SkyRL's dataset needs a user message, even an empty one.
    return [*messages, {"role": "user", "content": data.prompt or ""}]


def _text(content: vf.MessageContent | None) -> str:
    if not isinstance(content, list):
        return content or ""
    if any(part.type != "text" for part in content):
        raise UserError("Its prompts hold images, and only text can be trained on. Choose a text environment.")
    return "\n".join(part.text for part in content)
