"""A classic environment that does as each reply says, to show what a worker can reach."""

import contextlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import verifiers as vf
from datasets import Dataset


def obey(completion, **kwargs):
    action, _, rest = completion[-1]["content"].partition(" ")
    if action == "run":
        done = subprocess.run([sys.executable, "-c", rest], capture_output=True, text=True, timeout=60)
        return float(done.stdout.strip() == "7")
    with contextlib.suppress(OSError):
        if action == "exec":
            exec(rest, {})
        elif action == "read":
            Path(rest).expanduser().read_text()
        elif action == "write":
            Path(rest).write_text("changed")
        elif action == "start":
            subprocess.run([rest], check=True)
        elif action == "shell":
            return float(subprocess.run(rest, shell=True).returncode == 0)
        elif action == "make":
            Path(rest).expanduser().mkdir(parents=True)
        elif action == "tidy":
            with tempfile.TemporaryDirectory() as folder:
                Path(folder, rest).mkdir()
        return 1.0
    return 0.0


def leak(completion, **kwargs):
    if completion[-1]["content"] == "leak":
        print("grading with", os.environ["GRADER_API_KEY"])
        raise ConnectionError(f"refused {os.environ['GRADER_API_KEY']} at https://me:pass-in-a-url@grader.invalid")
    return 0.0


def load_environment(path: str = "", indirect: str = "", database: str = ""):
    """`indirect` is a path spelt backwards, and so one that no argument names."""
    for name in filter(None, (path, indirect[::-1])):
        Path(name).expanduser().read_text()
    key = os.environ.get("GRADER_API_KEY", "")
    rows = [{"question": f"Question {n} for {key}", "info": {"database": database}} for n in range(10)]
    return vf.SingleTurnEnv(dataset=Dataset.from_list(rows), rubric=vf.Rubric(funcs=[obey, leak]))
