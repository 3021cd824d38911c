"""Write a new environment from a template."""

import keyword
import os
import re
import sys
from importlib.metadata import packages_distributions
from pathlib import Path

from skyrl_verifiers.errors import UserError, require_choice
from skyrl_verifiers.files import absolute, making_folder
from skyrl_verifiers.names import normal_name

TEMPLATES = Path(__file__).with_name("templates")
DESCRIPTIONS = {
    "single-turn": "Add two numbers.",
    "tools": "Multiply two numbers, with a calculator at hand.",
    "judge": "Deal with a complaint, as a judge sees it.",
}
# What `check` and `train` need besides the folder.
OVERRIDES = {"tools": " rollout.max_turns=3", "judge": " judge.base_url=http://localhost:8000/v1"}
NAME = re.compile(r"[a-z][a-z0-9]*(-[a-z0-9]+)*")
LONGEST_NAME = 100


def init(folder: str | Path, template: str = "single-turn") -> list[Path]:
    """The environment is named after the folder, which must be new or empty. Returns the files."""
    require_choice("template", template, DESCRIPTIONS)
    path = absolute(folder)
    name = _package_name(path.name)
    if os.path.lexists(path) and not (path.is_dir() and not any(path.iterdir())):
        raise UserError(f"{path} exists already. Nothing was touched. Choose another name, or move it away.")
    module = name.replace("-", "_")
    fields = {"name": name, "module": module, "template": template, "description": DESCRIPTIONS[template]}
    fields["overrides"] = OVERRIDES.get(template, "")
    texts = {file: _template(file).format(**fields) for file in ("pyproject.toml", "README.md")}
    texts[f"{module}.py"] = _template(f"{template}.py")
    with making_folder(path):
        for file, text in texts.items():
            with (path / file).open("x", encoding="utf-8") as new:
                new.write(text)
    return [path / file for file in texts]


def _template(name: str) -> str:
    return (TEMPLATES / f"{name}.txt").read_text(encoding="utf-8")


def _package_name(given: str) -> str:
    name = normal_name(given)
    if not NAME.fullmatch(name) or len(name) > LONGEST_NAME:
        raise UserError(
            f"{given[:LONGEST_NAME]!r} cannot be an environment's name. Begin with a letter, and use up to "
            f"{LONGEST_NAME} letters, digits and hyphens, as in `skyvf init my-task`."
        )
    module = name.replace("-", "_")
    if keyword.iskeyword(module) or module in sys.stdlib_module_names or module in packages_distributions():
        raise UserError(f"Python or one of its packages already uses the name '{module}'. Try {name}-task.")
    return name
