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
from skyrl_verifiers.report.comparison import Entrant, compare
from skyrl_verifiers.report.reader import RunReader
from skyrl_verifiers.report.settings import table
from skyrl_verifiers.report.sizes import Record, encoded, label

FORMAT_VERSION = 1
LARGEST_PAGE = 9_800_000
MOST_RUNS = 50
SETTINGS_BYTES = COMPARISON_BYTES = 200_000
SCRIPTS = ("dom", "address", "answer", "arms", "charts", "hover", "episodes", "settings", "main")
# In the head of every page that any release wrote.
MARKS = (b"<title>Training report</title>", b"default-src 'none'; script-src 'nonce-")
SLOT = re.compile(rb"\{\{(\w+)\}\}")


def write_page(path: Path, readers: dict[str, RunReader], status: str | None = None) -> Record:
    """`readers` has each run under its name. Returns the data that the page holds."""
    if path.exists() and not path.is_dir() and not _is_our_page(path):
        raise UserError(f"{path} exists and is not a report, so it is left alone. Move it, or give another --output.")
    parts = _fixed_parts()
    room = LARGEST_PAGE - sum(map(len, parts.values())) - SETTINGS_BYTES - COMPARISON_BYTES * (len(readers) > 1)
    runs = [{"name": label(name), **reader.read(room // len(readers), status)} for name, reader in readers.items()]
    entrants = [
        Entrant(run["name"], run["status"], run["steps"], reader.settings, reader.last_evaluation)
        for run, reader in zip(runs, readers.values(), strict=True)
    ]
    comparison = compare(entrants, COMPARISON_BYTES) if len(runs) > 1 else None
    learned = headline([one for run in runs for one in run["answers"]], len(runs), all(run["warmed"] for run in runs))
    data = {
        "format_version": FORMAT_VERSION,
        "written": f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC",
        "release": version("skyrl-verifiers"),
        "headline": (comparison and comparison["headline"]) or learned,
        "learned": learned,
        "comparison": comparison,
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
        "script": b"\n".join((assets / f"{name}.js").read_bytes() for name in SCRIPTS),
    }
