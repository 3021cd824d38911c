"""The Hydra groups in `conf/`, and their options. Shell completion reads this, so it must not import SkyRL."""

from pathlib import Path
from typing import Any

from skyrl_verifiers.config.errors import WrongSetting
from skyrl_verifiers.errors import did_you_mean
from skyrl_verifiers.machine import nvidia_gpus

CONF = Path(__file__).parent / "conf"
RECIPE = "recipe"
AUTO = "auto"
# Groups that have a section of the same name, whose `name` is the preset.
SECTION_GROUPS = ("algo", "filter", "curriculum")


def group_options() -> dict[str, list[str]]:
    return {
        folder.name: sorted(file.stem for file in folder.glob("*.yaml")) for folder in CONF.iterdir() if folder.is_dir()
    }


def option_named(group: str, given: Any) -> str:
    option, options = str(given).lower().removesuffix(".yaml").replace("-", "_"), group_options()[group]
    if (group, option) == ("backend", AUTO):
        return "gpu" if nvidia_gpus() else "local"
    if option not in options:
        raise WrongSetting(
            group,
            f"There is no {group} '{given}'.{did_you_mean(str(given), options)} Choose from: {', '.join(options)}.",
        )
    return option
