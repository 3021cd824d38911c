"""A classic environment for the completions API, for any release."""

import verifiers as vf
from datasets import Dataset

OLD = not hasattr(vf.Environment, "run_group")


def text_of(completion):
    return completion if isinstance(completion, str) else "".join(message["content"] for message in completion)


def length(completion, **kwargs):
    return len(text_of(completion)) / 100


class Story(vf.MultiTurnEnv):
    async def env_response(self, messages, state, **kwargs):
        line = " huge" * 1000 if text_of(messages).endswith("flood") else " Then"
        return (line, state) if OLD else line

    if OLD:

        async def is_completed(self, messages, state, **kwargs):
            return state["turn"] >= 2


def load_environment(turns: int = 2):
    rows = Dataset.from_list([{"prompt": f"Story {number}: once", "answer": "end"} for number in range(10)])
    shared = {"dataset": rows, "rubric": vf.Rubric(funcs=[length]), "message_type": "completion"}
    return vf.SingleTurnEnv(**shared) if turns == 1 else Story(max_turns=turns, **shared)
