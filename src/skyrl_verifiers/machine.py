"""What this machine has: GPUs, libraries and Pythons. Nothing here imports torch or starts CUDA."""

import ctypes
import importlib.util
import os
import re
import subprocess
import sys
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

QUERY = ("nvidia-smi", "--query-gpu=uuid,driver_version,compute_cap,name", "--format=csv,noheader")
MEMORY_QUERY = ("nvidia-smi", "--query-gpu=uuid,memory.total", "--format=csv,noheader")


@dataclass(frozen=True)
class Gpu:
    uuid: str
    driver: str
    capability: str
    name: str


def all_nvidia_gpus() -> list[Gpu]:
    if sys.platform != "linux":
        return []
    try:
        listing = subprocess.run(QUERY, capture_output=True, text=True, timeout=60, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    return [Gpu(*fields) for line in listing.splitlines() if len(fields := line.split(", ", 3)) == 4]


def nvidia_gpus() -> list[Gpu]:
    """Those that CUDA_VISIBLE_DEVICES leaves us, if this is Linux."""
    gpus = all_nvidia_gpus()
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None or not gpus:
        return gpus

    def named(name: str) -> Gpu | None:
        if name.startswith("MIG-"):  # A slice of a card, which the listing does not name.
            return gpus[0]
        matches = (gpu for at, gpu in enumerate(gpus) if name == str(at) or (name and gpu.uuid.startswith(name)))
        return next(matches, None)

    # CUDA stops reading at the first entry that names no device.
    return [gpu for gpu in takewhile(bool, (named(name.strip()) for name in visible.split(","))) if gpu]


def gpu_memory() -> list[int]:
    """The bytes of each of those, unless one does not tell, as a card that shares the host's memory does not."""
    if not (gpus := nvidia_gpus()):
        return []
    listing = subprocess.run(MEMORY_QUERY, capture_output=True, text=True, timeout=60).stdout
    sizes = {uuid: int(mib) * 2**20 for uuid, mib in re.findall(r"(?m)^(\S+), (\d+) MiB$", listing)}
    return [sizes[gpu.uuid] for gpu in gpus] if all(gpu.uuid in sizes for gpu in gpus) else []


def cluster_address() -> str | None:
    """The Ray cluster that the user asks us to join."""
    address = os.environ.get("RAY_ADDRESS", "").strip()
    return None if address in ("", "local") else address


def has_module(name: str) -> bool:
    return importlib.util.find_spec(name) is not None


def has_flash_attn_stand_in() -> bool:
    """Whether `flash_attn` is the one file of the PyPI-only runtime. The real package has an `__init__.py`."""
    spec = importlib.util.find_spec("flash_attn")
    return spec is not None and spec.origin is None


def load_cpp_library_for_torch() -> None:
    """Conda's torch needs conda's libstdc++. A wheel that is imported before it would load the system's older one."""
    library = Path(sys.prefix, "lib/libstdc++.so.6")
    if library.exists() and library.with_name("libtorch.so").exists():
        ctypes.CDLL(library)
