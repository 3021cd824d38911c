"""The optional methods of a taskset: `play_baseline` for each of its `BASELINES`, and `mutate`."""

import json
from random import Random
from typing import Any

import verifiers.v1 as vf

from skyrl_verifiers.errors import UserError
from skyrl_verifiers.worker.tasks import LoadedTask, content_of
from skyrl_verifiers.worker.v1.config import env_config
from skyrl_verifiers.worker.v1.tasks import export_task, rebuild_task


def _message(role: Any, content: Any) -> dict[str, Any]:
    if not (isinstance(role, str) and isinstance(content, str | list)):
        raise TypeError("a message is not text")
    return {"role": role, "content": content_of(content)}


class V1Extras:
    def __init__(self, module: str, args: dict[str, Any]) -> None:
        self._taskset = taskset = vf.load_taskset(env_config(module, args).taskset)
        self.baselines = list(getattr(taskset, "BASELINES", ())) if hasattr(taskset, "play_baseline") else []
        self.can_mutate = callable(getattr(taskset, "mutate", None))

    def play(self, name: str, payload: str, rng: Random) -> dict[str, Any]:
        episode = self._taskset.play_baseline(name, rebuild_task(json.loads(payload), self._taskset), rng)
        try:
            messages = [_message(message["role"], message["content"]) for message in episode["messages"]]
            if messages[0]["role"] == "assistant" or messages[-1]["role"] != "assistant":
                raise ValueError("the messages do not run from a prompt to a reply")
            metrics = {key: float(value) for key, value in episode.get("metrics", {}).items()}
            return {"messages": messages, "reward": float(episode["reward"]), "metrics": metrics}
        except (LookupError, TypeError, ValueError) as error:
            raise UserError(
                f"Its play_baseline('{name}') gave no episode ({error!r}). Return a dict with `messages`, each a "
                "dict of `role` and `content`, a `reward`, and any `metrics`."
            ) from error

    def mutate(self, payload: str, rng: Random) -> LoadedTask | None:
        task = self._taskset.mutate(rebuild_task(json.loads(payload), self._taskset), rng)
        return None if task is None else export_task(task, self._taskset)
