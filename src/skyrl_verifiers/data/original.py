"""Rows as SkyRL's own Verifiers integration exported them.

Their `verifiers` column holds `answer`, `task`, the environment's bare name and perhaps `info`. The rest of the
environment's row stands beside it, in columns of its own.
"""

import json
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

from skyrl_verifiers.data.schema import ExportedTask, args_text, task_row
from skyrl_verifiers.environments.environment import Environment
from skyrl_verifiers.environments.store import Store
from skyrl_verifiers.errors import UserError
from skyrl_verifiers.names import normal_name
from skyrl_verifiers.worker.tasks import classic_task, content_hash

ADDED_COLUMNS = ("data_source", "env_class", "verifiers")


def is_original(fields: Iterable[str]) -> bool:
    """`fields` are those of a row's `verifiers` column."""
    return {"environment", "payload"}.intersection(fields) == {"environment"}


class OriginalRows:
    """Turns such rows into ours. `env_id` tells environments of one name apart, and `args` are for that one."""

    def __init__(self, store: Store, env_id: str | None = None, args: dict[str, Any] | None = None) -> None:
        self._store, self._env_id, self._args = store, env_id, args or {}
        self._environment = cache(self._find)

    def convert(self, row: Mapping[str, Any]) -> dict[str, Any]:
        added = row["verifiers"] or {}
        environment = self._environment(str(added.get("environment")))
        own = {name: value for name, value in row.items() if name not in ADDED_COLUMNS}
        # The exporter filled in an empty answer and the task "default" where the environment had none.
        own = {name: added[name] for name in ("answer", "task", "info") if added.get(name) not in (None, "")} | own
        if isinstance(own.get("task"), str) and normal_name(own["task"]) in ("default", environment.name):
            del own["task"]
        try:
            task = classic_task(own, plain=isinstance(own.get("prompt"), str))
        except UserError as error:
            raise UserError(f"A row of {environment.name} cannot be used. {error}") from error
        exported = ExportedTask(task.prompt, content_hash(task.content), json.dumps(task.payload))
        ours = task_row(exported, environment.id, environment.name, args_text(self._args))
        return ours | {"data_source": row.get("data_source") or ours["data_source"]}

    def _find(self, given: str) -> Environment:
        """Only a classic environment can play such a row, whatever else has the name."""
        name = normal_name(given.rpartition("/")[2].partition("@")[0])
        matches = [env for env in self._store.environments() if env.name == name and env.api == "classic"]
        if self._env_id and (chosen := self._store.get(self._store.resolve(self._env_id))) in matches:
            matches = [env for env in matches if env == chosen]
        if not matches:
            raise UserError(
                f"The data is from SkyRL's own integration, for a classic environment named '{name}', and none is "
                f"installed. Run `skyvf install OWNER/{name}`, with @VERSION if it has since moved to Verifiers v1."
            )
        if len(matches) > 1:
            raise UserError(
                f"The data names its environment only as '{name}'. Give the ENV_ID that it was made with: "
                f"{', '.join(env.id for env in matches)}."
            )
        return matches[0]
