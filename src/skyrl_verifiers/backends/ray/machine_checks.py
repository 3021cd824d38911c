"""Whether a machine can run the GPU runtime. It is asked before gigabytes are installed, so nothing of them is used."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from packaging.version import Version

from skyrl_verifiers.backends.ray.runtime import missing_modules
from skyrl_verifiers.errors import UserError
from skyrl_verifiers.machine import Gpu, all_nvidia_gpus

OLDEST_DRIVER, OLDEST_CUDA = 580, 13000
OLDEST_CAPABILITY = Version("8.0")  # For bfloat16 and flash-attn.
ASK_CUDA = (
    "import ctypes; version = ctypes.c_int(); "
    "ctypes.CDLL('libcuda.so.1').cuDriverGetVersion(ctypes.byref(version)); print(version.value)"
)


def check(gpus: list[Gpu], bfloat16: bool = False) -> None:
    """A machine without GPUs, such as a cluster's head, runs no kernel and so needs nothing."""
    found = [*_driver_faults(gpus), *_compiler_faults(), *(_card_faults(gpus) if bfloat16 else [])] if gpus else []
    if found:
        raise UserError("\n".join(found))


@dataclass(frozen=True)
class NodeReport:
    version: str
    missing_modules: list[str]
    missing_paths: list[str]
    faults: list[str]


def report_node(strategy: str, paths: list[str]) -> NodeReport:
    """For a task on a node with GPUs, to which Ray has given none of them."""
    unseen = [path for path in paths if not Path(path).exists()]
    faults = [*_driver_faults(all_nvidia_gpus()), *_compiler_faults()]
    return NodeReport(version("skyrl-verifiers"), missing_modules(strategy), unseen, faults)


def _driver_faults(gpus: list[Gpu]) -> list[str]:
    major = gpus[0].driver.partition(".")[0] if gpus else ""
    if not major.isdigit() or int(major) >= OLDEST_DRIVER or _cuda_version() >= OLDEST_CUDA:
        return []
    return [
        f"The NVIDIA driver is {gpus[0].driver}, and CUDA 13 needs {OLDEST_DRIVER} or later. Upgrade it, or put "
        "NVIDIA's forward-compatibility libraries on LD_LIBRARY_PATH."
    ]


def _cuda_version() -> int:
    """Of the library that a worker would load. The forward-compatibility one is newer than the driver."""
    answer = subprocess.run([sys.executable, "-I", "-c", ASK_CUDA], capture_output=True, text=True)
    return 0 if answer.returncode else int(answer.stdout)


def _card_faults(gpus: list[Gpu]) -> list[str]:
    old = {gpu.name for gpu in gpus if gpu.capability[:1].isdigit() and Version(gpu.capability) < OLDEST_CAPABILITY}
    return [f"The {name} has no bfloat16, which this run computes in. Use backend=local on it." for name in sorted(old)]


def _compiler_faults() -> list[str]:
    """Triton builds a Python extension for each kernel, with the compiler that is chosen here."""
    compiler = shutil.which(os.environ["CC"]) if "CC" in os.environ else shutil.which("gcc") or shutil.which("clang")
    if compiler is None:
        lack = f"CC={os.environ['CC']} is no program" if "CC" in os.environ else "neither gcc nor clang is on PATH"
        return [f"vLLM needs a C compiler, and {lack}. Install one (`apt install build-essential`), or name it in CC."]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "trial.c").write_text("#include <Python.h>\n")
        command = [compiler, "trial.c", "-shared", "-fPIC", f"-I{sysconfig.get_path('include')}", "-o", "trial.so"]
        trial = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    if not trial.returncode:
        return []
    return [
        f"vLLM needs to compile Python extensions, and {compiler} cannot:\n{trial.stderr.strip()[-500:]}\nInstall the "
        f"headers of C and of this Python (`apt install build-essential python{sysconfig.get_python_version()}-dev`)."
    ]
