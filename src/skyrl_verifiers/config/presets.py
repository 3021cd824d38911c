"""What the base, the groups and a recipe set, and which recipe a bundled environment brings."""

from functools import cache
from typing import Any

from hydra import compose, initialize_config_dir
from omegaconf import DictConfig, OmegaConf

from skyrl_verifiers.config.groups import AUTO, CONF, RECIPE, SECTION_GROUPS, group_options, option_named
from skyrl_verifiers.config.keys import Values, default_values, flatten
from skyrl_verifiers.config.warm_start import SCRATCH
from skyrl_verifiers.names import bundled_folders, normal_name

# An option that has no file in `conf/` gets this one's values, under its own name.
PLAIN_PRESET = {"algo": "vanilla", "filter": "none", "curriculum": "random", "backend": "local"}


def presets(groups: dict[str, str]) -> Values:
    options = {group: option_named(group, given) for group, given in {"backend": AUTO, **groups}.items()}
    plain = {group: option for group, option in options.items() if not (CONF / group / f"{option}.yaml").exists()}
    overrides = (f"{group}={PLAIN_PRESET[group] if group in plain else option}" for group, option in options.items())
    tree: Any = OmegaConf.to_container(_composed(*overrides))
    values = flatten(tree)
    values |= {f"{group}.name" if group in SECTION_GROUPS else group: option for group, option in plain.items()}
    if values.get("trainer.max_training_steps"):  # A recipe's steps take the place of the GPU backend's epochs.
        values.pop("trainer.epochs", None)
    return values


@cache
def _composed(*overrides: str) -> DictConfig:
    with initialize_config_dir(str(CONF), version_base=None):
        return compose("base", list(overrides))


def method_of(group: str, option: str) -> str:
    """A preset such as `topr_soft` only gives other settings to a method, which its file names."""
    file = CONF / group / f"{option}.yaml"
    return OmegaConf.select(OmegaConf.load(file), f"{group}.name") if file.exists() else option


def is_in_effect(group: str, option: str, values: Values) -> bool:
    """Whether the values are those of a preset such as `topr_soft`, whose own name they do not hold."""
    if group not in SECTION_GROUPS or option not in group_options()[group]:
        return False
    own = {key: value for key, value in presets({group: option}).items() if key.startswith(f"{group}.")}
    return own.items() <= values.items()


def own_recipe(env_id: str, model: str | None, groups: dict[str, str]) -> str | None:
    """A bundled environment's recipe has the name of its folder. `model` is the one that the user named."""
    folder, recipes = bundled_folders().get(normal_name(env_id)), group_options()[RECIPE]
    if not folder or folder.name not in recipes:
        return None
    # A `_cpu` recipe is tuned for its own small model. One for a game's usual recipe would take days on a laptop.
    for_cpu = model == SCRATCH or (model is None and presets(groups | {RECIPE: folder.name})["backend"] == "local")
    return f"{folder.name}_cpu" if for_cpu and f"{folder.name}_cpu" in recipes else folder.name


def without_swapped_presets(from_file: Values, groups: dict[str, str]) -> Values:
    """A saved config spells out what its presets gave it. When one is swapped, those values must go with it."""
    kept = dict(from_file)
    for group in SECTION_GROUPS:
        old = kept.get(f"{group}.name")
        if old in (None, groups.get(group)):
            continue
        before, after = presets(groups | {group: old}), presets(groups)
        for key in kept.keys() & {key for key in before | after if before.get(key) != after.get(key)}:
            if kept[key] == before.get(key, default_values()[key]):
                del kept[key]
    return kept
