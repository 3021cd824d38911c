"""What makes two tasks the same one, as far as holding tasks out goes.

A task is its prompt, since that is what the model sees: ids, metadata and even the answer do not make it another. The
exception is an *opening*, a prompt that many different tasks begin with, such as the rules of a game with a hidden
word. Behind an opening, a task is its content.
"""

import hashlib
import json
import re
import sqlite3
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import astuple, dataclass
from typing import Any

from skyrl_verifiers.data.schema import ExportedTask
from skyrl_verifiers.worker.tasks import CLASSIC_LABELS, V1_LABELS, without_seeds

# One prompt with fewer answers than this has conflicting labels. With as many, it hides something.
MANY = 10
# Fewer tasks than this cannot be split one in five.
FEW = 5
# Prompts with many answers that are rarer than this, all together, are stray repeats such as "Hi".
LEAST_SHARE = 0.1
ANSWER_FIELDS = ("answer", "label", "target", "solution", "ground_truth", "gold", "reference", "expected", "secret")
PROMPT_FIELDS = ("prompt", "system_prompt", "question")
BOOKKEEPING = re.compile(
    r"(?i:(.*_)?(id|uid|uuid|guid|idx|index|split|timestamp))|.*[a-z](Id|ID)|(created|updated)(_at)?"
)

Prompt = list[dict[str, str]]
Tasks = Callable[[], Iterable[ExportedTask]]


@dataclass(frozen=True)
class Hidden:
    """Hashes of what a task holds beside its prompt."""

    answer: str | None
    rest: str
    """The content without the answer."""
    content: str
    """Without ids and other bookkeeping."""
    task_id: str


@dataclass(frozen=True)
class Identity:
    openings: dict[str, str]
    """For the hash of each opening, the field of `Hidden` that tells its tasks apart."""

    def key(self, task: ExportedTask) -> str:
        """Equal for two tasks of one environment that may not be on different sides of a split."""
        prompt = prompt_hash(task.prompt)
        if prompt not in self.openings:
            return prompt
        hidden = _hidden(task)
        return _hash([prompt, getattr(hidden, self.openings[prompt]) or hidden.content])


@dataclass(frozen=True)
class _Counts:
    """The tasks that have one prompt, and the distinct values among them."""

    prompt: str
    blank: bool
    rows: int
    answers: int
    rests: int
    contents: int

    @property
    def variants(self) -> int:
        return self.answers or self.contents


def identify(tasks: Tasks, single_turn: bool = False) -> Identity:
    """Find the openings among one environment's tasks, which are read twice and counted on disk.

    `single_turn` says that the model is never shown more than the prompt.
    """
    with closing(sqlite3.connect("")) as db:
        db.execute("CREATE TABLE seen (prompt)")
        db.executemany("INSERT INTO seen VALUES (?)", ([prompt_hash(task.prompt)] for task in tasks()))
        rows, prompts = db.execute("SELECT COUNT(*), COUNT(DISTINCT prompt) FROM seen").fetchone()
        if rows == prompts or (single_turn and prompts > 1):
            return Identity({})
        db.execute("CREATE TABLE hidden (prompt, blank, answer, rest, content, task_id)")
        marks = ((prompt_hash(task.prompt), is_blank(task.prompt), *astuple(_hidden(task))) for task in tasks())
        db.executemany("INSERT INTO hidden VALUES (?, ?, ?, ?, ?, ?)", marks)

        def repeated() -> Iterator[_Counts]:
            query = (
                "SELECT prompt, blank, COUNT(*), COUNT(DISTINCT answer), COUNT(DISTINCT rest), COUNT(DISTINCT content) "
                "FROM hidden GROUP BY prompt HAVING COUNT(*) > 1"
            )
            return (_Counts(*row) for row in db.execute(query))

        common = sum(one.rows for one in repeated() if one.variants >= MANY) >= LEAST_SHARE * rows
        return Identity(
            {
                one.prompt: _telling_field(one, single_turn)
                for one in repeated()
                if one.blank
                or prompts == 1
                or (common and one.variants >= MANY)
                or (prompts < FEW and one.contents >= MANY)
            }
        )


def _telling_field(counts: _Counts, single_turn: bool) -> str:
    """The least that tells the tasks apart. An answer that most boards share does not, and an id may name a level."""
    # A board fixes its answer. What recurs with other answers, such as the number of an attempt, is no board.
    if counts.answers >= MANY and (counts.answers >= counts.contents / 2 or counts.rests <= counts.contents / 2):
        return "answer"
    return "content" if single_turn or counts.answers >= FEW or counts.contents >= MANY else "task_id"


def prompt_hash(prompt: Prompt) -> str:
    return _hash([(message["role"], message["content"].strip()) for message in prompt])


def is_blank(prompt: Prompt) -> bool:
    return not any(message["content"].strip() for message in prompt)


def _hidden(task: ExportedTask) -> Hidden:
    payload = json.loads(task.payload)
    if isinstance(payload.get("info"), str):  # Classic environments may keep it as JSON text.
        with suppress(ValueError):
            payload["info"] = json.loads(payload["info"])
    # Only v1 has `system_prompt`, and there `name` is a label. A classic row's may be the name to guess.
    left_out = (*PROMPT_FIELDS, "name") if "system_prompt" in payload else PROMPT_FIELDS
    content = _without_bookkeeping({name: value for name, value in payload.items() if name not in left_out})
    answers, rest = _take_answers(content)
    if not answers and isinstance(rest.get("info"), dict):
        answers, rest["info"] = _take_answers(rest["info"])
    return Hidden(_hash(answers) if answers else None, _hash(rest), _hash(content), task.task_id)


def _take_answers(fields: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    answers = [fields[name] for name in ANSWER_FIELDS if fields.get(name) not in (None, "")]
    return answers, {name: value for name, value in fields.items() if name not in ANSWER_FIELDS}


def _without_bookkeeping(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {name: _without_bookkeeping(item) for name, item in value.items() if not BOOKKEEPING.fullmatch(name)}


def _hash(value: object) -> str:
    return hashlib.blake2b(json.dumps(value, sort_keys=True).encode(), digest_size=12).hexdigest()


@dataclass(frozen=True)
class Overlap:
    """Counts of validation tasks."""

    validation: int = 0
    same_prompt: int = 0
    """Those that rightly begin as a training task does, and are told from it by their content."""
    same_but_for_seed: int = 0
    """Those among them whose content differs by a random seed alone."""
    trained_on: int = 0
    """Those that repeat a training task. Only a resumed run that an earlier release began can have any."""

    def about_prompts(self) -> str | None:
        if not self.same_prompt:
            return None
        text = (
            f"{self.same_prompt} of {self.validation} validation tasks have the same prompt as a training task. Many "
            "different tasks begin with that prompt, as in a game with a hidden word, so they were split by their "
            "content."
        )
        if self.same_but_for_seed:
            text += f" For {self.same_but_for_seed} of them, that content differs only by a random seed."
        return text

    def about_repeats(self) -> str | None:
        if not self.trained_on:
            return None
        return (
            f"{self.trained_on} of {self.validation} validation tasks repeat a training task, so the held-out reward "
            "is too high. This run keeps the tasks that it began with. A new run leaves the repeats out."
        )


def count_overlap(train: Iterable[ExportedTask], validation: Iterable[ExportedTask]) -> Overlap:
    """Each is read once, and nothing of `train` is kept in memory."""
    marks = [(prompt_hash(task.prompt), _unseeded_id(task)) for task in validation]
    prompts, unseeded = {prompt for prompt, _ in marks}, {digest for _, digest in marks if digest}
    met_prompts, met_unseeded = set(), set()
    for task in train if marks else ():
        if (prompt := prompt_hash(task.prompt)) in prompts:
            met_prompts.add(prompt)
            if unseeded and (digest := _unseeded_id(task)) in unseeded:
                met_unseeded.add(digest)
    alike = [digest for prompt, digest in marks if prompt in met_prompts]
    return Overlap(len(marks), len(alike), sum(digest in met_unseeded for digest in alike))


def unlabelled(payload: str) -> dict[str, Any]:
    """The payload, less what only says where the task stands and what it is called."""
    return {name: value for name, value in json.loads(payload).items() if name not in (*CLASSIC_LABELS, *V1_LABELS)}


def _unseeded_id(task: ExportedTask) -> str | None:
    """None if the task has no random seed."""
    content = unlabelled(task.payload)
    bare = without_seeds(content)
    return _hash(bare) if bare != content else None
