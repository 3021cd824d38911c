"""Run the GPU backend on a machine that has no GPU, with Ray on loopback and silent."""

import hashlib
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
from uv import find_uv_bin

from skyrl_verifiers.files import locked
from support.packages import ROOT, run

# As much of vLLM as its request classes, its web app and SkyRL's arguments import. The whole is 7 GB.
LIGHT_VLLM = (
    *("vllm==0.33.0", "vllm-router", "apache-tvm-ffi==0.1.11", "cachetools", "cbor2", "einops", "fastapi<0.137"),
    *("llguidance<1.8", "msgspec", "partial-json-parser", "prometheus-client", "py-cpuinfo", "setproctitle", "uvloop"),
    *("xgrammar", "jmespath", "model-hosting-container-standards<1", "prometheus-fastapi-instrumentator", "watchfiles"),
)
FLASH_ATTN_STAND_IN = ROOT / "skyrl_train" / "pypi"


def light_vllm():
    """A folder to import vLLM from. It is installed once, inside the project's virtualenv but off its path."""
    folder = Path(sys.prefix) / f"vllm-{hashlib.sha256(repr(LIGHT_VLLM).encode()).hexdigest()[:8]}"
    folder.mkdir(exist_ok=True)
    with locked(folder):
        if not (folder / "installed").exists():
            options = ["--python", sys.executable, "--target", folder, "--no-deps", "--no-compile-bytecode"]
            run(find_uv_bin(), "pip", "install", *options, *LIGHT_VLLM, cwd=ROOT)
            (folder / "installed").touch()
    return folder


def fake_nvidia_smi(folder, count=2, driver="580.65.06", capability="9.0"):
    """A PATH on which `nvidia-smi` lists so many GPUs."""
    folder.mkdir(exist_ok=True)
    lines = "".join(f"echo 'GPU-{index}abc, {driver}, {capability}, Some GPU'\n" for index in range(count))
    (folder / "nvidia-smi").write_text(f"#!/bin/sh\n{lines}")
    (folder / "nvidia-smi").chmod(0o755)
    return f"{folder}{os.pathsep}{os.environ['PATH']}"


@contextmanager
def quiet_variables():
    """The environment of a process that may start Ray or import vLLM."""
    with tempfile.TemporaryDirectory(prefix="ray") as temporary:  # Short, since Ray's sockets go under it.
        folder = Path(temporary)
        (folder / "ray_bootstrap_config.yaml").write_text("cluster_name: local\n")
        cache = os.environ.get("XDG_CACHE_HOME", str(Path.home() / ".cache"))
        variables = {
            **os.environ,
            "HOME": temporary,
            "XDG_CACHE_HOME": cache,
            "XDG_CONFIG_HOME": os.environ.get("XDG_CONFIG_HOME", str(Path.home() / ".config")),
            "RAY_TMPDIR": temporary,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "disabled",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
            "GLOO_SOCKET_IFNAME": "lo",
            "HF_HUB_OFFLINE": "1",
            "VLLM_NO_USAGE_STATS": "1",
            "DO_NOT_TRACK": "1",
            "VLLM_HOST_IP": "127.0.0.1",
            "OMP_NUM_THREADS": "1",
            "PYTHONPATH": os.pathsep.join(map(str, [ROOT / "src", ROOT / "tests", FLASH_ATTN_STAND_IN])),
            # Or Ray would start an idle process for each CPU that it is told of.
            "RAY_prestart_worker_first_driver": "0",
            "RAY_enable_worker_prestart": "0",
            "RAY_memory_monitor_refresh_ms": "0",
        }
        for name in ("CUDA_VISIBLE_DEVICES", "PYTHONDONTWRITEBYTECODE"):
            variables.pop(name, None)
        yield variables


class CpuRun:
    """One `skyvf` process whose GPUs are CPU stand-ins. With no RAY_ADDRESS in `variables`, it starts its own Ray."""

    def __init__(self, variables, *arguments, gpus=2):
        self.scratch = Path(tempfile.mkdtemp(dir=variables["RAY_TMPDIR"]))
        variables = {**variables, "SKYRL_TEST_FOLDER": str(self.scratch)}
        if "RAY_ADDRESS" not in variables:
            variables["PATH"] = fake_nvidia_smi(self.scratch / "bin", gpus)
            variables["RAY_OVERRIDE_RESOURCES"] = json.dumps({"CPU": gpus + 2, "GPU": gpus})
        command = [sys.executable, "-m", "support.skyvf_on_cpus", light_vllm(), *arguments]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        self.process = subprocess.Popen(list(map(str, command)), env=variables, start_new_session=True, **pipes)

    def wait(self, status=0):
        try:
            self.stdout, self.stderr = self.process.communicate(timeout=1500)
        finally:
            self.process.kill()
        self.returncode = self.process.returncode
        assert self.returncode == status, self.stdout + self.stderr
        return self

    @contextmanager
    def paused_once(self, path):
        """Hold the trainer still as soon as that file exists, and yield it with every process that it has started."""
        while not path.exists():
            assert self.process.poll() is None, "".join(self.process.communicate())
            time.sleep(0.1)
        trainer = psutil.Process(self.process.pid)
        trainer.suspend()
        try:
            yield [trainer, *trainer.children(recursive=True)]
        finally:
            trainer.resume()

    def requests(self):
        return [json.loads(line) for line in (self.scratch / "requests.jsonl").read_text().splitlines()]


def in_float32(*roles):
    """So that the trainer's logprobs can be held to the sampler's."""
    keys = [f"trainer.{role}.fsdp_config.mixed_precision.param_dtype=fp32" for role in roles]
    return [*keys, "trainer.bf16=false", "trainer.gradient_checkpointing=false"]
