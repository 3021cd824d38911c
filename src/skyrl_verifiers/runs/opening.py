"""How a run's episodes begin, which whoever prompts its model must know."""

import json
from dataclasses import dataclass
from itertools import islice, takewhile

from skyrl_verifiers.rollout.chat.arranging import INSTRUCTING
from skyrl_verifiers.runs.folder import RunFolder
from skyrl_verifiers.runs.rollouts import list_rollouts

MOST_FILES, MOST_EPISODES_A_FILE = 8, 512


@dataclass(frozen=True)
class Opening:
    system_prompt: str | None
    """None unless all tasks have the same."""
    examples: int
    """Replies that every task shows before the model's first."""


def shared_opening(run: RunFolder) -> Opening:
    """From the episodes of the first steps, since the environment and not the task's row builds the real prompt."""
    prompts, examples = set(), set()
    for file in list_rollouts(run.rollouts)[:MOST_FILES]:
        for _, row in islice(file.rows(["messages", "num_turns"]), MOST_EPISODES_A_FILE):
            if row["num_turns"]:
                messages = json.loads(row["messages"])
                instructions = takewhile(lambda message: message["role"] in INSTRUCTING, messages)
                prompts.add("\n\n".join(message["content"] for message in instructions))
                examples.add(sum(message["role"] == "assistant" for message in messages) - row["num_turns"])
    return Opening(prompts.pop() or None if len(prompts) == 1 else None, max(min(examples, default=0), 0))
