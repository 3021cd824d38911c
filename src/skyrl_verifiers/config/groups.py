"""The Hydra groups in `conf/`, and their options. Shell completion reads this, so it must not import SkyRL."""

from pathlib import Path

from skyrl_verifiers.config.functions import FUNCTION_KEYS, is_own, locate
from skyrl_verifiers.config.registry import REGISTERED
from skyrl_verifiers.errors import require_choice
from skyrl_verifiers.machine import nvidia_gpus

CONF = Path(__file__).parent / "conf"
RECIPE = "recipe"
AUTO = "auto"
# Groups that have a section of the same name, whose `name` is the preset.
SECTION_GROUPS = ("algo", "filter", "curriculum")


def group_options() -> dict[str, list[str]]:
    """Those that have a preset, and those that are only in the registry."""
    return {
        folder.name: sorted({file.stem for file in folder.glob("*.yaml")}.union(REGISTERED.get(folder.name, ())))
        for folder in CONF.iterdir()
        if folder.is_dir()
    }


def option_named(group: str, given: object) -> str:
    if f"{group}.name" in FUNCTION_KEYS and is_own(given):
        return str(locate(f"{group}.name", str(given)))
    option = str(given).lower().removesuffix(".yaml").replace("-", "_")
    if (group, option) == ("backend", AUTO):
        return "gpu" if nvidia_gpus() else "local"
    require_choice(group, option, group_options()[group])
    return option
