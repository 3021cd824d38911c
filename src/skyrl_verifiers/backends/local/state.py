"""A learner's checkpoint. That of a finished run shares its weights with the run's model, through hard links."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from skyrl_verifiers.errors import UserError
from skyrl_verifiers.files import replacing, sha256

STATE_FILE, FORMAT_VERSION, SHARED_VERSION = "state.pt", 1, 2
# A network's name for the model that it holds.
PREFIX = "model."


def read_state(folder: Path, mmap: bool = False) -> dict[str, Any]:
    path = folder / STATE_FILE
    try:
        state: dict[str, Any] = torch.load(path, map_location="cpu", mmap=mmap)
    except Exception as error:
        raise UserError(f"The checkpoint {path} cannot be read. Restore it, or delete {folder.parent}.") from error
    if state["format_version"] > SHARED_VERSION:
        raise UserError(f"{path} was written by a later release of skyrl-verifiers. Upgrade to read it.")
    for digest, names in state.pop("shared", {}).items():
        file = _link(folder, digest)
        if not file.is_file() or sha256(file) != digest:
            raise UserError(
                f"{file} is missing or has changed. It is one file with the weights in the run's model/, so writing "
                "over those changes it too. Restore it, or start a new run from that model."
            )
        weights = load_file(file)
        state["weights"] |= {name: weights[name.removeprefix(PREFIX)] for name in names}
    return state


def share_weights(folder: Path, model: Path) -> None:
    """Take the weights that `model` also holds out of the checkpoint. Either folder can still be moved or deleted."""
    state, shared = read_state(folder, mmap=True), {}
    own = state["weights"]
    # Without hard links, or without room to write the rest again, the checkpoint stays as it is.
    with suppress(OSError, RuntimeError):
        for file in sorted(model.glob("*.safetensors")):
            theirs = {PREFIX + name: weight for name, weight in load_file(file).items()}
            if names := [name for name in own if name in theirs and torch.equal(own[name], theirs[name])]:
                shared[digest := sha256(file)] = names
                with replacing(_link(folder, digest)) as temporary:
                    temporary.hardlink_to(file)
                own = {name: weight for name, weight in own.items() if name not in names}
        if shared:
            with replacing(folder / STATE_FILE) as temporary, temporary.open("wb") as stream:
                torch.save(state | {"format_version": SHARED_VERSION, "weights": own, "shared": shared}, stream)
            for stale in set(folder.glob("*.safetensors")) - {_link(folder, digest) for digest in shared}:
                stale.unlink()


def _link(folder: Path, digest: str) -> Path:
    return folder / f"{digest[:16]}.safetensors"
