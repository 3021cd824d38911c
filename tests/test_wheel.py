"""What users do, done with the wheel in a virtualenv of its own and away from the checkout."""

import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import time
from collections import Counter
from contextlib import contextmanager

import pyarrow.parquet as pq
import pytest
from support.packages import ROOT, build_wheel, copy_source, run
from support.runs import episodes, largest_difference, metrics, quick
from uv import find_uv_bin

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("activated", "empty_store")]

TICKET, PORT = "My kettle is late.", "8000"


@pytest.fixture(scope="module")
def venv(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    wheel = build_wheel(copy_source(folder / "source"))
    shutil.rmtree(folder / "source")
    run(find_uv_bin(), "venv", "--python", sys.executable, "venv", cwd=folder)
    run(find_uv_bin(), "pip", "install", "--python", "venv/bin/python", wheel, cwd=folder)
    return folder / "venv"


@pytest.fixture
def activated(venv, home, monkeypatch):
    for name in ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE", "PYTHONPYCACHEPREFIX"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("VIRTUAL_ENV", str(venv))
    monkeypatch.setenv("PATH", str(venv / "bin"), prepend=os.pathsep)
    assert run("python", "-c", "import skyrl_verifiers as own; print(own.__file__)").stdout.startswith(str(venv))


def shell(commands):
    return run("bash", "-e", "-o", "pipefail", "-c", commands, stdin=subprocess.DEVNULL).stdout


@contextmanager
def serving(command, log):
    """Yields the free port that takes the place of the command's own."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = free.getsockname()
    words = shlex.split(command.replace(PORT, str(address[1])))
    offline = {**os.environ, "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_UPDATE_CHECK": "1"}
    with log.open("w") as file, subprocess.Popen(words, env=offline, stdout=file, stderr=file) as server:
        try:
            deadline = time.monotonic() + 600
            while not listens(address):
                assert server.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(0.5)
            yield str(address[1])
        finally:
            server.kill()


def listens(address):
    with socket.socket() as client:
        return client.connect_ex(address) == 0


def test_the_quick_start_trains(home):
    run("skyvf", "train", "reverse-words", "run_dir=run", "trainer.max_training_steps=2")
    assert [row["step"] for row in metrics(home / "run")] == [0, 1, 2]


def test_the_tutorial_goes_from_a_table_to_a_served_model(home, monkeypatch):
    tutorial = (ROOT / "docs/your-data.md").read_text()
    (reward,) = re.findall(r"(?s)```python\n(.*?)```", tutorial)
    *training, use, serve, ask = re.findall(r"(?s)```bash\n(.*?)```", tutorial)
    (home / "reward.py").write_text(reward)
    (home / "docs").mkdir()
    shutil.copy(ROOT / "docs/make_tickets.py", home / "docs")
    shell("".join(training))

    (folder,) = home.glob("runs/tickets-*")
    first, *_, last = (row for row in metrics(folder) if "eval/all/avg_score" in row)
    held_out = pq.read_table(folder / "data/validation.parquet")["verifiers"].to_pylist()
    tasks = {task["task_id"]: json.loads(task["payload"]) for task in held_out}
    commonest = max(Counter(task["answer"] for task in tasks.values()).values()) / len(tasks)
    assert last["eval/all/avg_score"] >= max(first["eval/all/avg_score"], commonest) + 0.3

    # For each team, a held-out ticket that the run's own model got right.
    right = (one for one in episodes(folder, "eval") if (one["step"], one["reward"]) == (last["step"], 1))
    tickets = {task["answer"]: task["prompt"].splitlines()[0] for task in (tasks[one["task_id"]] for one in right)}
    assert len(tickets) > 1
    team, ticket = min(tickets.items())
    said = shell(use.replace("RUN_DIR", str(folder)).replace(TICKET, ticket))
    assert said.splitlines()[-1].strip(" .").title() == team

    shutil.rmtree(folder)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    *installing, server = serve.splitlines()
    shell("\n".join(installing))
    with serving(server, home / "server.log") as port:
        for team, ticket in tickets.items():
            reply = json.loads(shell(ask.replace(PORT, port).replace(TICKET, ticket)))
            assert reply["choices"][0]["message"]["content"].strip(" .\n").title() == team


def test_python_trains_a_new_environment_on_chats_and_then_from_a_teacher(home, tiny_model):
    run("skyvf", "init", "sums")
    chat = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "7"}]
    (home / "chats.jsonl").write_text(json.dumps({"messages": chat}))
    settings = {"warm_start.data": "chats.jsonl", "trainer.teacher.model": tiny_model, "env.args.below": 6}
    script = (
        "from skyrl_verifiers import train\n"
        f"trained = train('./sums', {quick(tiny_model)}, {settings}, 'run_dir=run')\n"
        "print(trained.steps, trained.failed, trained.run_dir)"
    )
    assert run("python", "-c", script).stdout.splitlines()[-1] == f"2 0 {home / 'run'}"
    losses = json.loads((home / "run/warm_start/warm_start.json").read_text())["losses"]
    assert losses[-1] < losses[0]
    # The task's reward is not trained on, so only the teacher can have moved the warmed model.
    assert all(row["policy/grad_norm"] > 0 for row in metrics(home / "run")[1:])
    assert largest_difference(home / "run/model", home / "run/warm_start") > 0
