"""What an environment and its data files are called, as far as its id tells before it is installed."""

import hashlib
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from skyrl_verifiers.files import absolute

TRAIN_FILE, VALIDATION_FILE = "train.parquet", "validation.parquet"
HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@([\w.+!-]+))?", re.ASCII)
# The bundled environment that makes tasks of a table's rows, and how a Hugging Face dataset is told from a file.
TABLE, HUGGING_FACE = "table", "hf:"
# Also the kinds that cannot be read, which the environment refuses with advice.
TABLE_FILE = re.compile(r"\.(csv|tsv|jsonl?|ndjson|parquet|xls[xmb]?|ods|numbers)(\.(gz|zip|zst))?$", re.IGNORECASE)
LONGEST_TABLE_NAME = 60

Args = Mapping[str, Any] | None


def normal_name(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def bundled_folders() -> dict[str, Path]:
    """The bundled environments by name. A wheel holds them inside the package, a checkout beside `src`."""
    package = Path(__file__).parent
    root = package / "bundled" if (package / "bundled").is_dir() else package.parents[1] / "envs"
    return {normal_name(file.parent.name): file.parent for file in sorted(root.glob("*/pyproject.toml"))}


def is_project(folder: Path) -> bool:
    try:
        return (folder / "pyproject.toml").is_file() or (folder / "setup.py").is_file()
    except OSError:  # The name is too long to be a path.
        return False


def is_table(text: str) -> bool:
    if text.startswith(HUGGING_FACE):
        return True
    return bool(TABLE_FILE.search(text)) and not text.startswith("git+") and not is_project(absolute(text))


def table_of(env_id: str, args: Args) -> str | None:
    """The file or dataset that these arguments name, if the environment is the one for tables."""
    path = (args or {}).get("path")
    return path if normal_name(env_id) == TABLE and path and isinstance(path, str) else None


def table_name(env_id: str, args: Args) -> str | None:
    """One environment serves all tables, so runs and metrics are named after the file."""
    if (table := table_of(env_id, args)) is None:
        return None
    name = re.sub(r"[^a-z0-9]+", "-", TABLE_FILE.sub("", Path(table).name).lower())
    return name[:LONGEST_TABLE_NAME].strip("-") or TABLE


def likely_name(env_id: str, args: Args = None) -> str:
    """A guess at the package's name from the id alone, for naming things before the environment is installed."""
    if name := table_name(env_id, args):
        return name
    text = env_id.strip()
    if text.startswith("git+"):
        text = text.partition("subdirectory=")[2] or re.sub(r"(\.git)?/*(@[^/]*)?(#.*)?$", "", text, count=1)
    last = absolute(text).name
    return normal_name(last.partition("-")[0] if last.endswith(".whl") else last.partition("@")[0]) or "run"


def data_name(env_id: str, name: str) -> str:
    """What an environment's data folder is called: `owner/name` on the Hub, and otherwise its package's name."""
    on_hub = HUB_ID.fullmatch(env_id) if not env_id.endswith(".whl") and not is_project(absolute(env_id)) else None
    return on_hub[1].lower() if on_hub else name


def default_data_dir(env_id: str, name: str, args: Args = None) -> Path:
    if table := table_of(env_id, args):  # Many tables are called train.csv.
        place = hashlib.sha256(os.fsencode(table if table.startswith(HUGGING_FACE) else absolute(table))).hexdigest()
        return absolute("~/data") / TABLE / f"{table_name(env_id, args)}-{place[:6]}"
    return absolute("~/data") / data_name(env_id, name)
