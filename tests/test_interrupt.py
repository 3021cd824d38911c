"""Ctrl-C, SIGTERM and `kill -9`, on a real process."""

import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from support.packages import run, running
from support.runs import episodes, metrics, quick

SKYVF = Path(sys.executable).with_name("skyvf")


@pytest.fixture
def training(scenarios, home, tiny_model):
    """A process that has just logged its third step, and its workers."""
    command = [SKYVF, "train", "scenarios", "run_dir=my run", *quick(tiny_model), "trainer.max_training_steps=1000"]

    def start(*overrides):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        started.append(process := subprocess.Popen([*command, *overrides], start_new_session=True, **pipes))
        assert any(line.split()[1] == "3/1000" for line in process.stdout), process.stderr.read()
        return process, psutil.Process(process.pid).children(recursive=True)

    started = []
    yield start
    for process in started:
        process.kill()
        process.communicate()


@pytest.mark.parametrize("stop", [signal.SIGINT, pytest.param(signal.SIGTERM, marks=pytest.mark.slow)])
def test_a_signal_saves_stops_everything_and_prints_a_command_that_resumes(training, skyvf, home, stop):
    process, workers = training("trainer.ckpt_interval=500")
    assert "Another run is using" in skyvf("train", "--resume", "my run").stderr
    os.killpg(process.pid, stop)
    _, errors = process.communicate(timeout=60)
    assert process.returncode == 1
    assert "Traceback" not in errors
    assert workers
    assert not running(workers)

    last = metrics(home / "my run")[-1]["step"]
    assert (home / f"my run/checkpoints/global_step_{last}/progress.json").exists()
    resume = shlex.split(errors.splitlines()[-1])
    assert resume[1:] == ["train", "--resume", str(home / "my run")]
    run(*resume, f"trainer.max_training_steps={last + 2}", cwd="/")
    assert [row["step"] for row in metrics(home / "my run")] == list(range(last + 3))


@pytest.mark.slow
def test_after_kill_9_no_worker_stays_and_no_step_is_logged_twice(training, skyvf, home):
    process, workers = training("trainer.ckpt_interval=2")
    process.kill()
    process.wait()
    deadline = time.monotonic() + 60
    while running(workers) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not running(workers)

    folder = home / "my run"
    with (folder / "metrics.jsonl").open("a") as file:
        file.write('{"step": 99, "torn')
    (folder / "checkpoints/global_step_98/policy").mkdir(parents=True)
    result = skyvf("train", "--resume", folder, "trainer.max_training_steps=8")
    assert "Resuming after step" in result.stderr
    assert [row["step"] for row in metrics(folder)] == list(range(9))
    assert len(episodes(folder)) == 8 * 4 * 3
