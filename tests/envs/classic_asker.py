"""A classic environment that has its own wishes about model calls."""

import contextlib

import verifiers as vf
from datasets import Dataset

SAMPLING = {"stop": ["</guess>"], "temperature": 0.3, "extra_body": {"include_stop_str_in_output": True}}


def closed(completion, **kwargs):
    return float(completion[-1]["content"].endswith("</guess>"))


def file_name() -> str:
    """Name a file."""
    return b"caf\xe9.txt".decode(errors="surrogateescape")


class Asker(vf.ToolEnv):
    async def get_model_response(self, *args, **kwargs):
        """For some tasks it tries JSON mode, and falls back to a plain call."""
        if "In JSON." in repr([*args[1:], kwargs.get("prompt")]):
            with contextlib.suppress(Exception):
                forced = {"response_format": {"type": "json_object"}}
                return await super().get_model_response(*args, **{**kwargs, "sampling_args": forced})
        return await super().get_model_response(*args, **kwargs)


def load_environment():
    dataset = Dataset.from_list([{"question": "Guess.", "answer": "x"}])
    rubric = vf.Rubric(funcs=[closed])
    return Asker(tools=[file_name], max_turns=2, sampling_args=SAMPLING, dataset=dataset, rubric=rubric)
