"""What this machine has for a GPU run. Nothing here imports torch or starts CUDA."""

import importlib.util
import os
import subprocess
import sys
from dataclasses import dataclass
from itertools import takewhile

from packaging.version import Version

QUERY = ("nvidia-smi", "--query-gpu=uuid,driver_version,compute_cap,name", "--format=csv,noheader")
OLDEST_DRIVER = 580  # For CUDA 13.
OLDEST_CAPABILITY = Version("8.0")  # For bfloat16 and flash-attn.


@dataclass(frozen=True)
class Gpu:
    uuid: str
    driver: str
    capability: str
    name: str


def nvidia_gpus() -> list[Gpu]:
    """Those that CUDA_VISIBLE_DEVICES leaves us, if this is Linux."""
    if sys.platform != "linux":
        return []
    try:
        listing = subprocess.run(QUERY, capture_output=True, text=True, timeout=60, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    gpus = [Gpu(*fields) for line in listing.splitlines() if len(fields := line.split(", ", 3)) == 4]
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None or not gpus:
        return gpus

    def named(name: str) -> Gpu | None:
        if name.startswith("MIG-"):  # A slice of a card, which the listing does not name.
            return gpus[0]
        matches = (gpu for at, gpu in enumerate(gpus) if name == str(at) or (name and gpu.uuid.startswith(name)))
        return next(matches, None)

    # CUDA stops reading at the first entry that names no device.
    return [gpu for gpu in takewhile(bool, (named(name.strip()) for name in visible.split(","))) if gpu]


def warnings_about(gpus: list[Gpu]) -> list[str]:
    found = []
    for gpu in gpus:
        if (major := gpu.driver.partition(".")[0]).isdigit() and int(major) < OLDEST_DRIVER:
            found.append(
                f"The NVIDIA driver is {gpu.driver}, and CUDA 13 needs {OLDEST_DRIVER} or later. Upgrade it, or put "
                "NVIDIA's forward-compatibility libraries on LD_LIBRARY_PATH."
            )
        if gpu.capability[:1].isdigit() and Version(gpu.capability) < OLDEST_CAPABILITY:
            found.append(f"The {gpu.name} has no bfloat16, which SkyRL's workers train in. Use backend=local on it.")
    return list(dict.fromkeys(found))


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
