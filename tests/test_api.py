"""`train`, `evaluate` and `check` from Python."""

import asyncio
import dataclasses
import inspect
import io
import json
import logging
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import psutil
import pytest
from support.packages import run, running
from support.runs import metrics, quick

import skyrl_verifiers
from skyrl_verifiers import RunError, Stopped, UserError, check, evaluate, train
from skyrl_verifiers.algorithms.losses import vanilla
from skyrl_verifiers.cli.arguments import build_parser
from skyrl_verifiers.commands import child
from skyrl_verifiers.commands.words import TableArguments, command_line
from skyrl_verifiers.config.settings import compose_settings

pytestmark = pytest.mark.usefixtures("home")


def process_state():
    return (
        (sys.stdout, sys.stderr, os.fstat(1).st_ino, os.fstat(2).st_ino, Path.cwd(), dict(os.environ), list(sys.path)),
        [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        (list(logging.root.handlers), logging.root.level, logging.root.manager.disable),
        set(psutil.Process().children()),
    )


def test_the_functions_and_their_records_load_neither_torch_nor_skyrl():
    script = """
import sys, skyrl_verifiers
assert not {"pydantic", "yaml", "scipy"} & set(sys.modules)
from skyrl_verifiers import CheckReport, EvalResult, Finding, Scores, TrainResult, check, evaluate, train
assert not {"torch", "skyrl", "loguru"} & set(sys.modules)
"""
    run(sys.executable, "-c", script)
    assert all(getattr(skyrl_verifiers, name).__name__ == name for name in skyrl_verifiers.__all__)


@pytest.mark.parametrize(("function", "command"), [(train, "train"), (evaluate, "eval"), (check, "check")])
def test_every_flag_of_a_command_is_an_argument(function, command):
    flags = vars(build_parser().parse_args([command])).keys() - {"function", "json", "version"}
    flags -= {"multirun"}  # In Python a sweep is a loop, and each run has its own result.
    named = inspect.signature(function).parameters.keys() - {"env_id", "overrides", "table"}
    assert named | TableArguments.__annotations__.keys() == flags


def test_a_mapping_gives_its_values_unchanged():
    args = {"answer": "007", "big": "1e3", "text": 'a: "b" # c\n\U0001f600', "yes": "no", "list": [1, None, True, 1e-7]}
    given = {
        "env": {"args": args},
        "algo": {"name": vanilla, "anchor": "rollout"},
        "filter": "std",
        "run_dir": Path("my run"),
        "trainer.epochs": np.int64(3),
        "trainer.policy.optimizer_config.lr": np.float64(1e-6),
    }
    words = command_line(None, [given, "trainer.seed=1", ["rollout.max_turns=2"]], {})
    values = compose_settings("any", None, None, [], words).values
    assert values["env.args"] == args
    assert values["algo.name"].endswith("/skyrl_verifiers.algorithms.losses:vanilla")
    keys = "algo.anchor filter.ratio run_dir trainer.epochs trainer.policy.optimizer_config.lr trainer.seed"
    assert [values[key] for key in keys.split()] == ["rollout", 0.25, "my run", 3, 1e-6, 1]
    flags = {"output_dir": Path("-x"), "tasks": 0, "dry_run": True, "model": None, "json": False}
    assert command_line(Path("env"), [], flags) == ["env", "--output-dir=-x", "--tasks=0", "--dry-run"]


def test_wrong_input_is_a_user_error():
    def in_a_cell(batch):
        return batch.reinforce

    with pytest.raises(UserError, match="%%writefile"):
        train("sokoban", {"algo": in_a_cell})
    with pytest.raises(UserError, match="give a flag as a keyword argument"):
        train("sokoban", "--dry-run")
    with pytest.raises(UserError, match="Give these as overrides="):
        train({"trainer.epochs": 1})
    with pytest.raises(UserError, match=r"Did you mean 'trainer\.epochs'"):
        check("sokoban", {"trainer.epoch": 1})
    with pytest.raises(UserError, match=r"^argument --tasks: invalid int value: 'all'$"):
        evaluate("sokoban", tasks="all")


def test_a_child_that_is_killed_is_a_run_error(home, monkeypatch):
    (home / "dying.py").write_text("import os\nos.write(2, b'Out of memory')\nos.kill(os.getpid(), 9)\n")
    monkeypatch.setenv("PYTHONPATH", str(home))
    monkeypatch.setattr(child, "CHILD", "dying")
    with pytest.raises(RunError, match=r"killed by signal 9.*\nOut of memory"):
        train("sokoban")


class InterruptingAtStep2(io.StringIO):
    def write(self, text):
        if "2/1000" in text:
            signal.raise_signal(signal.SIGINT)
        return super().write(text)


@pytest.mark.slow
def test_a_notebook_trains_interrupts_resumes_evaluates_and_checks(scenarios, tiny_model, home, monkeypatch, capsys):
    (home / "lib").mkdir()
    (home / "lib/notebooks_own.py").write_text("def loss(batch):\n    return batch.reinforce, {'one': 1}\n")
    monkeypatch.syspath_prepend(home / "lib")
    from notebooks_own import loss

    async def cell():
        before = process_state()
        with pytest.raises(Stopped, match="To resume after step") as stop, redirect_stdout(InterruptingAtStep2()):
            train("scenarios", quick(tiny_model), {"trainer.max_training_steps": 1000, "algo": loss})
        steps = metrics(stop.value.run_dir)[-1]["step"] + 1
        trained = train(resume=stop.value.run_dir, overrides={"trainer.max_training_steps": steps})
        assert f"Resuming after step {steps - 1}." in capsys.readouterr().err
        assert (trained.run_dir, trained.steps, trained.after.step) == (stop.value.run_dir, steps, steps)
        assert trained.metrics == metrics(trained.run_dir)
        assert trained.metrics[-1]["policy/loss_metrics/one"] == 1
        assert (trained.report.is_file(), len(trained.verdicts)) == (True, 1)
        with pytest.raises(dataclasses.FrozenInstanceError):
            trained.steps = 0

        result = await asyncio.to_thread(evaluate, model=trained.run_dir, output_dir=home / "scores")
        assert result.scores.reward.mean == pytest.approx(trained.after.reward)
        saved = json.loads((home / "scores/result.json").read_text())
        assert saved == {"format_version": 1, **json.loads(json.dumps(result.record()))}

        report = check("scenarios", quick(tiny_model), "env.args.fault=raise", tasks=1)
        assert (report.passed, report.findings[0].code) == (False, "scorer_error")
        assert report.scores.failed == report.details["failed"] > 0
        assert process_state() == before

    # A kernel's loop leaves Ctrl-C alone, which asyncio.run does not.
    loop = asyncio.new_event_loop()
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job ignores it.
    try:
        loop.run_until_complete(cell())
    finally:
        signal.signal(signal.SIGINT, previous)
        loop.close()


def test_a_command_is_interrupted_when_its_caller_is_killed(home, empty_store):
    """This one waits for a Hub that never answers."""
    command = [sys.executable, "-c", "import skyrl_verifiers; skyrl_verifiers.train('ann/slow')"]
    with socket.create_server(("127.0.0.1", 0)) as hub:
        hub.settimeout(120)
        variables = {
            **os.environ,
            "TMPDIR": str(home),
            "PRIME_API_BASE_URL": f"http://127.0.0.1:{hub.getsockname()[1]}",
        }
        with subprocess.Popen(command, env=variables) as caller, hub.accept()[0]:
            started = psutil.Process(caller.pid).children()
            caller.kill()
            caller.wait()
            deadline = time.monotonic() + 50
            while running(started) and time.monotonic() < deadline:
                time.sleep(0.1)
    assert (len(started), running(started)) == (1, [])
    assert [json.loads(file.read_text()) for file in home.glob("skyvf-api-*/outcome.json")] == [{"stopped": ""}]
