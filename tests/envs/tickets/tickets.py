"""A classic environment that sorts the support tickets of a CSV file, which lies outside its package."""

import csv
from pathlib import Path

import verifiers as vf
from datasets import Dataset


def sorted_rightly(completion, answer, **_):
    return float(answer in completion[-1]["content"]) + len(completion[-1]["content"]) / 100


def load_environment(path: str = ""):
    def rows():
        lines = Path(path).read_text().splitlines() if path else ["text,team", "Hello,sales"]
        for row in csv.DictReader(lines):
            yield {"question": row.pop("text"), "answer": row.pop("team"), "info": {"kind": "ticket", **row}}

    return vf.SingleTurnEnv(dataset=Dataset.from_generator(rows), rubric=vf.Rubric(funcs=[sorted_rightly]))
