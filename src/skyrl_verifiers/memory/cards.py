"""The hardware that a plan is for, as `--gpus` names it."""

import re
from dataclasses import dataclass

from skyrl_verifiers import machine
from skyrl_verifiers.errors import UserError, did_you_mean
from skyrl_verifiers.memory.records import GIB

# What is left to programs, which on some cards is less than the name says.
CARD_GIB = {
    "A10": 22.5,
    "A10G": 22.5,
    "A100": 80.0,
    "A100-40GB": 40.0,
    "A100-80GB": 80.0,
    "A40": 45.0,
    "A6000": 48.0,
    "B200": 179.0,
    "H100": 79.6,
    "H200": 140.4,
    "L4": 22.5,
    "L40S": 45.0,
    "RTX3090": 24.0,
    "RTX4090": 24.0,
    "RTX5090": 31.8,
}
FULL_NODE = 8
COUNT = r"(?:([1-9]\d{0,3})X)?"
SPEC = re.compile(rf"{COUNT}{COUNT}(?:([1-9]\d{{0,3}}(?:\.\d+)?)GI?B|(.*))", re.DOTALL)


@dataclass(frozen=True)
class Hardware:
    nodes: int
    gpus_per_node: int
    card: int
    """The bytes of one GPU."""

    @property
    def gpus(self) -> int:
        return self.nodes * self.gpus_per_node


def this_machine() -> Hardware:
    if not (cards := machine.gpu_memory()):
        raise UserError("nvidia-smi shows no GPU's memory here. Name the GPUs to plan for, like --gpus 8xH100.")
    return Hardware(1, len(cards), max(cards))


def parse_hardware(text: str) -> Hardware:
    """Such as `H100`, `8xH100`, `2x4xH100` or `4x48GB`."""
    match = SPEC.fullmatch(text.upper().replace(" ", ""))
    assert match
    first, second, size, name = match.groups()
    if not size and name not in CARD_GIB:
        raise UserError(
            f"--gpus {text} names no card that is known.{did_you_mean(name, CARD_GIB)} Write it like 8xH100, or give "
            f"each card's memory, like 8x80GB. The known cards are {', '.join(CARD_GIB)}."
        )
    card = round((float(size) if size else CARD_GIB[name]) * GIB)
    if second:
        return Hardware(int(first), int(second), card)
    gpus = int(first or 1)
    if gpus > FULL_NODE and gpus % FULL_NODE:
        raise UserError(f"{gpus} GPUs do not fill nodes of {FULL_NODE}. Give the nodes too, like --gpus 3x4xH100.")
    return Hardware(max(1, gpus // FULL_NODE), min(gpus, FULL_NODE), card)
