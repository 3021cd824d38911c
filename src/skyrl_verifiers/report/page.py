"""`report.html`: one file that holds its data, its code and the plotting library, and may load nothing else."""

import re
import secrets
from collections.abc import Sequence
from datetime import UTC, datetime
from functools import cache
from importlib.metadata import version
from importlib.resources import files
from pathlib import Path

from skyrl_verifiers.errors import UserError
from skyrl_verifiers.files import replacing
from skyrl_verifiers.report.answer import headline
from skyrl_verifiers.report.reader import RunReader
from skyrl_verifiers.report.settings import table
from skyrl_verifiers.report.sizes import Record, encoded, label

FORMAT_VERSION = 1
LARGEST_PAGE = 9_800_000
MOST_RUNS = 50
SETTINGS_BYTES = 200_000
SCRIPTS = ("dom.js", "answer.js", "charts.js", "episodes.js", "settings.js", "main.js")
# In the head of every page that any release wrote.
MARKS = (b"<title>Training report</title>", b"default-src 'none'; script-src 'nonce-")
SLOT = re.compile(rb"\{\{(\w+)\}\}")


def write_page(path: Path, readers: dict[str, RunReader], status: str | None = None) -> Record:
    """`readers` has each run under its name. Returns the data that the page holds."""
    if path.exists() and not path.is_dir() and not _is_our_page(path):
        raise UserError(f"{path} exists and is not a report, so it is left alone. Move it, or give another --output.")
    parts = _fixed_parts()
    room = (LARGEST_PAGE - sum(map(len, parts.values())) - SETTINGS_BYTES) // len(readers)
    first = next(iter(readers.values()))
    runs: list[Record] = []
    for name, reader in readers.items():
        rival = None if reader is first else first.last_evaluation
        runs.append({"name": label(name), **reader.read(room, status, rival)})
    data = {
        "format_version": FORMAT_VERSION,
        "written": f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC",
        "release": version("skyrl-verifiers"),
        "headline": headline([answer for run in runs for answer in run["answers"]], len(runs)),
        "runs": runs,
        "settings": table([reader.settings for reader in readers.values()], SETTINGS_BYTES),
    }
    slots = parts | {"data": encoded(data), "nonce": secrets.token_hex(16).encode()}
    with replacing(path) as temporary:
        temporary.write_bytes(SLOT.sub(lambda slot: slots[slot[1].decode()], parts["frame"]))
    return data


def _is_our_page(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        head = file.read(1024)
    return not head or all(mark in head for mark in MARKS)


def run_names(folders: Sequence[Path]) -> list[str]:
    """The folders' own names, with as many parents as tell them apart."""
    depth = 1
    while len({folder.parts[-depth:] for folder in folders}) < len(set(folders)):
        depth += 1
    return [str(Path(*folder.parts[-depth:])) for folder in folders]


@cache
def _fixed_parts() -> dict[str, bytes]:
    from plotly.offline import get_plotlyjs  # Here, so that a broken install costs a run only its page.

    assets = files(__package__) / "assets"
    return {
        "frame": (assets / "page.html").read_bytes(),
        "style": (assets / "page.css").read_bytes(),
        "plotly": get_plotlyjs().encode(),
        "script": b"\n".join((assets / name).read_bytes() for name in SCRIPTS),
    }
