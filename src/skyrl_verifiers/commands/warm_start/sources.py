"""What a warm start imitates: the environment's oracle, a chat file, stored episodes or a teacher."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from random import Random

from skyrl_verifiers.commands.warm_start.chats import Demonstration, read_chats, write_chats
from skyrl_verifiers.commands.warm_start.episodes import best_episodes
from skyrl_verifiers.commands.warm_start.held_out import without_validation
from skyrl_verifiers.commands.warm_start.playing import first_requests, play_teacher
from skyrl_verifiers.data.identity import is_blank
from skyrl_verifiers.data.tasks import TaskDataset, task_of
from skyrl_verifiers.errors import UserError, count
from skyrl_verifiers.files import absolute
from skyrl_verifiers.images import IMAGES
from skyrl_verifiers.reporter import Reporter
from skyrl_verifiers.rollout.extras import ORACLE, extras_of
from skyrl_verifiers.runs.folder import RunFolder
from skyrl_verifiers.runs.inputs import RunInputs
from skyrl_verifiers.types import Branch, Message, Task

CHATS_FILE = "chats.jsonl"


@dataclass(frozen=True)
class Material:
    source: str
    """oracle, chats, episodes or teacher."""
    demonstrations: list[Demonstration]
    held_out: int = 0
    """How many more were dropped for showing a validation task."""


def gather(inputs: RunInputs, run: RunFolder, reporter: Reporter) -> Material:
    """The oracle and a teacher play the run's training tasks, which are already apart from its validation tasks."""
    cfg, train, options = inputs.cfg, inputs.data.train, inputs.cfg.warm_start
    if options.data:
        return _stored(inputs, options.data, run, reporter)
    if options.teacher.base_url:
        play_teacher(cfg, train, run, reporter)
        found, kept = best_episodes(run.teacher, options.min_reward, reporter), run.teacher
        if not any(IMAGES in message for one in found for message in one.chat.messages):  # That file has only text.
            write_chats(kept := run.teacher / CHATS_FILE, found)
        reporter.note(f"To learn from them again without the teacher, set warm_start.data={kept}.")
        return Material("teacher", found)
    most = len(train) if options.epochs else options.steps * options.batch_size
    return Material(ORACLE, _oracle_episodes(train, most, options.plays, cfg.trainer.seed, reporter))


def sample(tasks: TaskDataset, most: int, seed: int) -> Sequence[list[tuple[Task, list[Message]]]]:
    """At most `most` tasks with their prompts, grouped by the worker that they need."""
    groups = defaultdict(list)
    for index in Random(seed).sample(range(len(tasks)), min(most, len(tasks))):
        item = tasks[index]
        task = task_of(item)
        groups[task.environment, task.env_args].append((task, item["prompt"]))
    return list(groups.values())


def _stored(inputs: RunInputs, name: str, run: RunFolder, reporter: Reporter) -> Material:
    path, cfg, validation = absolute(name), inputs.cfg, inputs.data.validation
    found = best_episodes(path, cfg.warm_start.min_reward, reporter) if path.is_dir() else read_chats(path)
    blank = [validation[row] for row, prompt in enumerate(validation.prompts()) if is_blank(prompt)]
    openings = [request.messages for request in first_requests(cfg, blank, run, reporter)] if blank else []
    kept = without_validation(found, inputs.data.train, validation, openings)
    if not kept:
        raise UserError(
            f"Every chat in {path} shows a validation task, or begins as one does, so the held-out reward would "
            "mislead. Use chats of training tasks. `skyvf eval` plays those with "
            f"data.val_data={cfg.data.train_data[0]}."
        )
    dropped = len(found) - len(kept)
    say = reporter.warn if dropped else reporter.note
    say(f"Dropped {dropped:,} of {count(len(found), 'chat')} for showing a validation task.")
    return Material("episodes" if path.is_dir() else "chats", _with_tools(kept, inputs, run, reporter), dropped)


def _with_tools(
    found: list[Demonstration], inputs: RunInputs, run: RunFolder, reporter: Reporter
) -> list[Demonstration]:
    """If a source calls tools and does not list them, it gets the list that RL will show."""
    if not any(one.tool_names() and not one.chat.tools for one in found):
        return found
    firsts = [tasks[0] | {"uid": str(number)} for number, (_, tasks) in enumerate(inputs.data.train.by_export())]
    requests = first_requests(inputs.cfg, firsts, run, reporter)
    offers = [({tool["function"]["name"] for tool in one.tools}, one.tools) for one in requests if one.tools]

    def completed(one: Demonstration) -> Demonstration:
        called = one.tool_names()
        tools = one.chat.tools or next((tools for names, tools in offers if called <= names), None)
        if called and not tools:
            raise UserError(
                f"{one.place}: it calls {', '.join(sorted(called))}, which the environment does not offer, and has no "
                "`tools`. Correct the name, or list the tools."
            )
        return replace(one, chat=replace(one.chat, tools=tools))

    reporter.note("The chats that list no tools get the environment's.")
    return list(map(completed, found))


def _oracle_episodes(tasks: TaskDataset, most: int, plays: int, seed: int, reporter: Reporter) -> list[Demonstration]:
    found: list[Demonstration] = []
    with reporter.progress("Playing the oracle", min(most, len(tasks)) * plays) as advance:
        for group in sample(tasks, most, seed):
            with extras_of(group[0][0], reporter) as extras:
                if ORACLE not in extras.baselines:
                    raise UserError(
                        f"{group[0][0].environment} has no oracle to learn from. Set warm_start.data or "
                        "warm_start.teacher.base_url, or set warm_start.steps=0, or give its taskset a play_baseline "
                        f"method, with '{ORACLE}' among its BASELINES."
                    )
                for (task, _), play in product(group, range(plays)):
                    episode = extras.play(ORACLE, task, seed * plays + play)
                    replies = [place for place, one in enumerate(episode.messages) if one["role"] == "assistant"]
                    chat = Branch(episode.messages, None, replies)
                    found.append(
                        Demonstration(chat, f"the oracle's episode {len(found) + 1}", task.task_id, episode.reward)
                    )
                    advance()
    return [one for one in found if one.chat.replies]
