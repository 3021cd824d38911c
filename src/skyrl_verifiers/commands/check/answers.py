"""The tasks' own answers as replies, which show what the reward pays for success even if the model has none.

A reward may read a format that we cannot guess. So an answer counts as right only in a form in which it earns more
than another task's answer does.
"""

import json
import re
from statistics import fmean

from skyrl_verifiers.commands.check.scripts import JUNK_TEXT
from skyrl_verifiers.types import Message

FORMS = range(5)
MOST_TAGS = 4
# If the reward reads only the length, a task's own answer is ahead about half the time.
MOSTLY_AHEAD = 0.75


def answer_in(payload: str) -> str | None:
    task = json.loads(payload)
    answer = task.get("answer") if isinstance(task, dict) else None
    return str(answer) if isinstance(answer, str | int | float) and answer != "" else None


def wrong_answers(answers: list[str]) -> list[str]:
    """For each, the next one that differs."""
    return [
        next((other for other in answers[place:] + answers[:place] if other != answer), JUNK_TEXT)
        for place, answer in enumerate(answers)
    ]


def in_form(form: int, answer: str, prompt: list[Message]) -> str:
    named = re.findall(r"</?([A-Za-z_]\w*)>", "\n".join(message["content"] for message in prompt))
    tags = list(dict.fromkeys(named))[:MOST_TAGS] or ["answer"]
    tagged = "\n".join(f"<{tag}>\n{answer}\n</{tag}>" for tag in tags)
    return (answer, f"Answer: {answer}", f"\\boxed{{{answer}}}", f"#### {answer}", tagged)[form]


def best_form(rewards: dict[int, list[tuple[float, float]]]) -> int | None:
    """The best paid form that the reward reads. Each has, for each task, what a right and a wrong answer earned."""
    read = [form for form, pairs in rewards.items() if fmean(right > wrong for right, wrong in pairs) > MOSTLY_AHEAD]
    return max(read, key=lambda form: fmean(right for right, _ in rewards[form]), default=None)
