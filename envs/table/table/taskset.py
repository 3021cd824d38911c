"""Each row of a table is a task of one turn."""

import copy
from collections.abc import Iterator
from typing import Any

import verifiers.v1 as vf

from table.built_in import BUILT_IN, check_answer, choices_among, is_right
from table.own_reward import OwnReward, own_reward, values_of
from table.rows import HUGGING_FACE, Row, TableError, read_rows

VALIDATION = "validation"


class RowData(vf.TaskData):
    answer: Any = None
    row: dict[str, Any]
    """The other columns."""
    choices: list[str]
    """For the reward `choice`."""


class RowConfig(vf.TaskConfig):
    """The taskset fills these in from its own arguments."""

    reward: str = ""
    reward_function: str = ""
    reward_imports: tuple[str, ...] = ()

    def own_reward(self) -> OwnReward | None:
        return None if self.reward in BUILT_IN else own_reward(self.reward, self.reward_function, self.reward_imports)


class RowTask(vf.Task[RowData, vf.State, RowConfig]):
    @vf.reward
    async def reward(self, trace: vf.Trace) -> float:
        data, completion = self.data, without_thought(trace.last_reply)
        if (function := self.config.own_reward()) is None:
            return float(is_right(self.config.reward, completion, data.answer, data.choices))
        prompt = data.prompt if isinstance(data.prompt, str) else [_as_dict(message) for message in data.prompt]
        # A copy, since the function may change a list that it is given, and a failed call is repeated.
        return await function.score(completion, copy.deepcopy(values_of(prompt, data.answer, data.row)))


def without_thought(reply: str) -> str:
    """A server without a reasoning parser leaves it in the text. The prompt may have held the opening tag."""
    _, closed, said = reply.partition("</think>")
    return said.strip() if closed else "" if reply.startswith("<think>") else reply


def _as_dict(message: Any) -> dict[str, Any]:
    return {"role": message.role, "content": message.content}


class TableConfig(vf.TasksetConfig):
    path: str = ""
    """A CSV, TSV, JSONL, JSON or Parquet file, or `hf:OWNER/NAME[:SUBSET]`."""
    validation: str | None = None
    """Another such table, or the name of a split of the same Hugging Face dataset."""
    split: str = "train"
    prompt_column: str = "prompt"
    answer_column: str | None = None
    """By default `answer`, which only a reward that takes it needs."""
    instructions: str | None = None
    """The system prompt."""
    reward: str = ""
    """`exact`, `number`, `choice` or a Python file."""
    reward_function: str = "reward"
    reward_imports: tuple[str, ...] = ()
    """The modules and packages that the file imports and that are not installed, by their paths."""
    task: RowConfig = RowConfig()


class TableTaskset(vf.Taskset[RowTask, TableConfig]):
    def __init__(self, config: TableConfig) -> None:
        if not config.path:
            raise TableError("No table was given. Name its file, as in `skyvf train tickets.csv --reward reward.py`.")
        if not config.reward:
            raise TableError("A table needs a reward. Give --reward a Python file, or exact, number or choice.")
        scoring = {name: getattr(config, name) for name in ("reward", "reward_function", "reward_imports")}
        super().__init__(config.model_copy(update={"task": config.task.model_copy(update=scoring)}))

    def load(self) -> Iterator[RowTask]:
        config, choices = self.config, []
        if config.reward == "choice":
            splits = {config.split, *(["train", VALIDATION] if config.validation else [])}
            choices = choices_among(row for split in splits for row in self._rows(split))
        for row in self._rows(config.split):
            has_own = isinstance(row.prompt, list) and row.prompt[0]["role"] == "system"
            if has_own and (config.instructions or config.system_prompt):
                raise TableError(f"{row.place}: the prompt has a system message of its own. Leave --system-prompt out.")
            data = RowData(
                prompt=row.prompt, system_prompt=config.instructions, answer=row.answer, row=row.others, choices=choices
            )
            yield RowTask(data, config.task)

    def _rows(self, split: str) -> Iterator[Row]:
        config, function = self.config, self.config.task.own_reward()
        needs_answer = function is None or function.needs_answer or config.answer_column is not None
        columns = config.prompt_column, config.answer_column or "answer"
        for row in read_rows(*self._source(split), *columns, needs_answer):
            if function:
                function.check(row.place, values_of(row.prompt, row.answer, row.others))
            else:
                check_answer(config.reward, row)
            yield row

    def _source(self, split: str) -> tuple[str, str]:
        """The table that holds a split, and the split's name there."""
        path, other = self.config.path, self.config.validation
        if split == VALIDATION and other:
            return (path, other) if path.startswith(HUGGING_FACE) and other.isidentifier() else (other, "train")
        if split != "train" and not path.startswith(HUGGING_FACE):
            raise TableError(f"{path} has no split {split!r}. To validate on another file, name it with --validation.")
        return path, split
