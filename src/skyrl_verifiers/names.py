"""What an environment and its data files are called, as far as its id tells before it is installed."""

import re
from pathlib import Path

from skyrl_verifiers.files import absolute

TRAIN_FILE, VALIDATION_FILE = "train.parquet", "validation.parquet"
HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@([\w.+!-]+))?", re.ASCII)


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


def likely_name(env_id: str) -> str:
    """A guess at the package's name from the id alone, for naming things before the environment is installed."""
    text = env_id.strip()
    if text.startswith("git+"):
        text = text.partition("subdirectory=")[2] or re.sub(r"(\.git)?/*(@[^/]*)?(#.*)?$", "", text, count=1)
    last = absolute(text).name
    return normal_name(last.partition("-")[0] if last.endswith(".whl") else last.partition("@")[0]) or "run"


def data_name(env_id: str, name: str) -> str:
    """What an environment's data folder is called: `owner/name` on the Hub, and otherwise its package's name."""
    on_hub = HUB_ID.fullmatch(env_id) if not env_id.endswith(".whl") and not is_project(absolute(env_id)) else None
    return on_hub[1].lower() if on_hub else name


def default_data_dir(env_id: str, name: str) -> Path:
    return absolute("~/data") / data_name(env_id, name)
