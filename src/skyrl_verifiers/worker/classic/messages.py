"""Messages that are dicts as well as objects.

They were dicts until 0.1.11. Code that skips whatever is not a dict raises nothing under a later release: it sees no
reply, and scores all alike.
"""

import functools
from collections.abc import Callable
from typing import Any

from pydantic import BaseModel


class DictMessage(dict[str, Any]):
    """A message, a part of its content or a tool call. `isinstance` also takes it for the class that it stands for."""

    def __init__(self, model: BaseModel) -> None:
        super().__init__((name, _as_dicts(value)) for name, value in model if value is not None or name == "content")
        vars(self)["_model"] = model
        if type(model).__name__ == "ToolCall":  # As OpenAI's were.
            self.update(type="function", function={"name": self["name"], "arguments": self["arguments"]})

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._model)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_model"], name)

    def __missing__(self, name: str) -> Any:
        if name not in type(self._model).model_fields:
            raise KeyError(name)
        return None

    def __setitem__(self, name: str, value: Any) -> None:
        super().__setitem__(name, value)
        setattr(self._model, name, value)

    __setattr__ = __setitem__

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return DictMessage, (self._model,)

    def __deepcopy__(self, memo: Any) -> "DictMessage":
        return DictMessage(self._model.model_copy(deep=True))

    def __repr__(self) -> str:
        return repr(self._model)

    def __str__(self) -> str:
        return str(self._model)


def offer_dicts(state: Any) -> None:
    """For the rubric, once the episode is over."""
    for holder in (state, *state["trajectory"]):
        for name in ("prompt", "completion"):
            if isinstance(holder.get(name), list):
                holder[name] = _as_dicts(holder[name])


def with_dicts(env_response: Callable[..., Any]) -> Callable[..., Any]:
    """The list is changed in place and then changed back, since an environment may edit it."""

    @functools.wraps(env_response)
    async def responding(messages: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(messages, list):
            return await env_response(messages, *args, **kwargs)
        messages[:] = _as_dicts(messages)
        try:
            return _as_models(await env_response(messages, *args, **kwargs))
        finally:
            messages[:] = _as_models(messages)

    return responding


def _as_dicts(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_as_dicts, value))
    is_ours = isinstance(value, BaseModel) and type(value).__module__.startswith("verifiers.")
    return DictMessage(value) if is_ours else value


def _as_models(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_as_models, value))
    return value._model if type(value) is DictMessage else value
