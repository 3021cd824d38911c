"""`skyvf slurm`: the script that it writes, and that script under a real Slurm of two nodes on one machine."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from support.gpus import in_float32, light_vllm, quiet_variables
from support.leaks import files_holding
from support.packages import assert_refused, run
from support.runs import metrics, quick
from support.slurm import real_slurm

from skyrl_verifiers.runs.folder import RunFolder

pytestmark = pytest.mark.usefixtures("home")

GPUS, NODES = "trainer.placement.policy_num_gpus_per_node", "trainer.placement.policy_num_nodes"


@pytest.fixture
def script(skyvf, home):
    def write(*words, python=None):
        result = skyvf("slurm", *words)
        assert result.returncode == 0, result.stderr
        text = re.sub(r"(?m)^python=.*", f"python={python}", result.stdout) if python else result.stdout
        (home / "job.sh").write_text(text)
        return home / "job.sh"

    return write


def program(path, text):
    path.write_text(f"#!/bin/bash\n{text}\n")
    path.chmod(0o755)
    return path


@pytest.mark.parametrize(
    ("words", "nodes", "gpus"),
    [
        ([f"{NODES}=2", f"{GPUS}=8"], 2, 8),
        ([f"{GPUS}=4", "trainer.placement.colocate_all=false"], 2, 4),
        (["-m", f"{GPUS}=2,4"], 1, 4),
        (["backend=local"], 1, None),
    ],
)
def test_it_asks_for_the_nodes_and_gpus_that_the_config_needs(script, words, nodes, gpus):
    options = dict(re.findall(r"(?m)^#SBATCH --([\w-]+)=(.*)", script("reverse-words", *words).read_text()))
    assert (options["nodes"], options.get("gpus-per-node")) == (str(nodes), gpus and str(gpus))


def test_words_stay_text_and_each_start_does_what_the_folder_calls_for(script, home):
    python = program(home / "python", f"printf '%s\\0' \"$@\" > {home}/words")
    prompt, folder = "env.args.system_prompt=it's $(touch ran) `touch ran` @run\n#SBATCH --nodes=9", home / "my $run"
    job = script("reverse-words", prompt, f"run_dir={folder}", python=python)
    run(Path(sys.executable).with_name("shellcheck"), job)

    def start():
        variables = {"PATH": "/usr/bin:/bin", "SLURM_JOB_NUM_NODES": "1", "SLURM_RESTART_COUNT": "1"}
        done = subprocess.run(["bash", job], env=variables, capture_output=True, text=True, cwd="/")
        return done, (home / "words").read_text().split("\0")[4:-1]

    fresh = ["reverse-words", "backend=gpu", prompt, f"run_dir={folder}", f'run_dir="{folder}"']
    assert start()[1] == fresh and not (home / "ran").exists()
    (folder / "logs").mkdir(parents=True)
    assert start()[1] == fresh and len(list(home.glob("my $run.failed-*/logs"))) == 1
    script("reverse-words", f"run_dir={folder}").rename(other := home / "other.sh")
    job = script("reverse-words", f"run_dir={folder}", python=python)
    start()
    folder.mkdir()
    (folder / "run.json").touch()
    RunFolder(folder).write_summary({"status": "running"})
    assert start()[1] == ["--resume", str(folder)]
    assert RunFolder(folder).status() is None
    job = other
    assert_refused(start()[0], "this script did not start")


def test_a_job_that_could_not_work_gets_no_script(skyvf, home):
    (home / "used/logs").mkdir(parents=True)
    assert_refused(skyvf("slurm"), "No environment")
    assert_refused(skyvf("slurm", "reverse-words", "trainer.epoch=1"), "trainer.epochs")
    assert_refused(skyvf("slurm", "reverse-words", "run_dir=used"), "is not empty")
    assert_refused(skyvf("slurm", "reverse-words", "trainer.ckpt_interval=-1"), "would start over")


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    with real_slurm(tmp_path_factory.mktemp("slurm")) as slurm:
        yield slurm


def endless(model):
    """Only a signal makes it save."""
    steps = ["trainer.max_training_steps=9999", "trainer.epochs=9999", "trainer.ckpt_interval=9999"]
    return ["scenarios", *quick(model), *steps, "trainer.eval_interval=-1", "run_dir=run"]


def last_step(folder):
    return max((row["step"] for row in RunFolder(folder).read_metrics()), default=0)


def saved_step(folder):
    return max(json.loads(file.read_text())["step"] for file in folder.glob("checkpoints/*/progress.json"))


def pre_empt(slurm, job, folder):
    """A job of a higher partition takes both nodes, and then the first job starts again. Gives the step it saved."""
    slurm.submit("--partition=high", "--nodes=2", "--cpus-per-task=8", "--wrap=true")
    slurm.start_again(job)
    saved = saved_step(folder)
    slurm.until(lambda: f"Resuming after step {saved}." in slurm.log(job) and last_step(folder) > saved, job)
    return saved


@pytest.mark.slow
def test_a_run_saves_and_goes_on_when_it_is_pre_empted_or_out_of_time(scenarios, slurm, script, home, tiny_model):
    folder = home / "run"
    job = slurm.submit(script(*endless(tiny_model), "backend=local"))
    slurm.until(lambda: last_step(folder), job)
    first = pre_empt(slurm, job, folder)

    slurm("scancel", "--batch", "--signal=USR1", job)  # As Slurm does five minutes before the time limit.
    slurm.start_again(job)
    second = saved_step(folder)
    slurm.until(lambda: f"Resuming after step {second}." in slurm.log(job) and last_step(folder) > second, job)

    slurm("scancel", "--batch", "--signal=TERM", job)
    slurm.until(lambda: slurm.state(job) == "FAILED", job)
    assert 0 < first < second < saved_step(folder)
    assert [row["step"] for row in metrics(folder)] == list(range(1, last_step(folder) + 1))
    assert RunFolder(folder).status() == "interrupted"


@pytest.mark.slow
def test_ray_spans_the_nodes_and_outlives_the_signal_until_the_ranks_have_saved(
    scenarios, slurm, script, home, tiny_model
):
    folder, real = home / "run", shlex.quote(sys.executable)
    python = program(
        home / "python",
        f'[[ $3 == *allocation ]] && PYTHONPATH=$PYTHONPATH:{light_vllm()} exec {real} "$@"\n'
        f'echo "$RAY_AUTH_TOKEN" > {home}/token\n'
        f'exec {real} -m support.skyvf_on_cpus {light_vllm()} "${{@:4}}"',
    )
    words = [*endless(tiny_model), f"{NODES}=2", "trainer.algorithm.use_kl_loss=false", *in_float32("policy")]
    path = script(*words, "generator.inference_engine.num_engines=2", python=python)
    path.write_text(path.read_text().replace("#SBATCH --gpus-per-node=1\n", ""))  # This Slurm has none.
    with quiet_variables() as variables:
        (scratch := Path(variables["RAY_TMPDIR"], "ranks")).mkdir()
        variables |= {"SKYRL_TEST_FOLDER": str(scratch), "RAY_OVERRIDE_RESOURCES": '{"CPU": 3, "GPU": 1}'}
        job = slurm.submit(path, variables=variables)
        slurm.until(lambda: last_step(folder), job)
        assert pre_empt(slurm, job, folder) > 0
        slurm("scancel", job)
        slurm.until(lambda: slurm.state(job) == "CANCELLED", job)
    assert list(folder.glob("checkpoints/*/policy/model_world_size_2_rank_1.pt"))
    token = (home / "token").read_text().strip()
    assert len(token) == 64 and token not in slurm.log(job) and not files_holding(folder, token)
    assert "asks for no token" not in slurm.log(job)
