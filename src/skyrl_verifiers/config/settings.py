"""Stack the layers of a config: base < groups < recipe < the user's file < the command line."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from hydra import compose, initialize_config_dir
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from skyrl_verifiers.config.foreign import translate
from skyrl_verifiers.config.keys import Values, flatten, nest, overlay, typed
from skyrl_verifiers.config.methods import LOSS_PREFIX, NONE
from skyrl_verifiers.config.mix import outdated_by
from skyrl_verifiers.config.placement import reading
from skyrl_verifiers.config.schema import RunConfig
from skyrl_verifiers.errors import UserError, did_you_mean
from skyrl_verifiers.files import absolute, read_text
from skyrl_verifiers.gpu.machine import nvidia_gpus
from skyrl_verifiers.store.ids import bundled_folders, normal_name
from skyrl_verifiers.warm_start.options import SCRATCH

CONF = Path(__file__).parent / "conf"
RECIPE = "recipe"
POLICY = "trainer.policy.model.path"
LOSS = "trainer.algorithm.policy_loss_type"
# Groups that have a section of the same name, whose `name` is the preset.
SECTION_GROUPS = ("algo", "filter", "curriculum")
LARGEST_FILE = 1 << 20
# Two ways to say how long a run is. A layer that gives one overrules the layers below on both.
RUN_LENGTH = frozenset({"trainer.epochs", "trainer.max_training_steps"})
# These follow the run folder, so a saved config can start a new run when given another run_dir.
IN_RUN_FOLDER = {
    "trainer.ckpt_path": "checkpoints",
    "trainer.export_path": "exports",
    "trainer.log_path": "logs",
    # SkyRL's default is one folder in /tmp, through which two runs would swap adapters.
    "trainer.policy.model.lora.lora_sync_path": "exports/sampler_adapter",
}
# A saved config spells these out. While one still equals the key that it follows, it goes on following it.
FOLLOWERS = {
    "trainer.ref.model.path": "trainer.policy.model.path",
    "trainer.critic.model.path": "trainer.policy.model.path",
    "trainer.policy_mini_batch_size": "trainer.train_batch_size",
    "trainer.critic_mini_batch_size": "trainer.train_batch_size",
    "trainer.algorithm.temperature": "generator.sampling_params.temperature",
    "generator.max_input_length": "trainer.max_prompt_length",
    "generator.eval_sampling_params.max_generate_length": "generator.sampling_params.max_generate_length",
    "generator.eval_sampling_params.stop": "generator.sampling_params.stop",
    "generator.inference_engine.num_engines": "trainer.placement.policy_num_gpus_per_node",
    **{
        f"trainer.placement.{role}_{count}": f"trainer.placement.policy_{count}"
        for role in ("ref", "critic")
        for count in ("num_nodes", "num_gpus_per_node")
    },
}


@dataclass(frozen=True)
class Settings:
    """What was asked for, before any value is derived. A resumed run starts from this, not from the result."""

    values: Values
    chosen: frozenset[str]
    """The keys that the user set. The others came from presets, and may give way to these."""

    def updated(self, layer: Values, chosen: bool = True) -> "Settings":
        stale = set(RUN_LENGTH - layer.keys()) if RUN_LENGTH & layer.keys() else set()
        stale |= outdated_by(layer, self.values)
        chooses_loss = layer.get("algo.name") not in (None, NONE) and LOSS in self.chosen
        if chooses_loss or ("algo.name" in layer and str(self.values.get(LOSS)).startswith(LOSS_PREFIX)):
            stale.add(LOSS)
        if "run_dir" in layer and (old := self.values.get("run_dir")):
            stale |= {key for key in IN_RUN_FOLDER if str(self.values.get(key)).startswith(f"{old}/")}
        kept = {key: value for key, value in self.values.items() if key not in stale}
        kept |= {
            key: layer[lead]
            for key, lead in FOLLOWERS.items()
            if lead in layer and key in kept and kept[key] == kept.get(lead)
        }
        return Settings(overlay(kept, layer), (self.chosen - stale).union(layer if chosen else ()))

    def checked(self) -> "Settings":
        """With interpolations such as `${trainer.seed}` filled in, and each value of its key's type."""
        try:
            tree: Any = OmegaConf.to_container(OmegaConf.create(nest(self.values)), resolve=True)
        except OmegaConfBaseException as error:
            raise UserError(f"{error.full_key} cannot be worked out: {_first_line(error)}. Set it directly.") from error
        return Settings({key: typed(key, value) for key, value in flatten(tree).items()}, self.chosen)


def group_options() -> dict[str, list[str]]:
    return {
        folder.name: sorted(file.stem for file in folder.glob("*.yaml")) for folder in CONF.iterdir() if folder.is_dir()
    }


def compose_settings(
    env_id: str | None,
    recipe: str | None,
    file: str | None,
    defaults: list[str],
    overrides: list[str],
    notes: list[str] | None = None,
) -> Settings:
    """`defaults` and `overrides` are `key=value` arguments. The file outranks the first, and not the second.

    `notes` gains a sentence for each key that was translated.
    """
    named, written = _read_file(absolute(file), notes) if file else ({}, {})
    from_file = _layer(named, written, {}, notes)
    parsed = [parse_overrides(defaults), from_file, parse_overrides(overrides, notes, written)]
    if env_id:
        parsed.append(({}, {"env.id": env_id}))
    groups = {name: option for selected, _ in parsed for name, option in selected.items()}
    naming = [values for _, values in parsed if values.get("env.id") or values.get("env.mix")]
    env_id = naming[-1].get("env.id") if naming else None
    if recipe:
        groups[RECIPE] = recipe
    elif RECIPE not in groups and (own := _own_recipe(str(env_id))):
        groups[RECIPE] = own
        # A model that is big enough for a game's usual recipe would take days on a laptop.
        model = next((values[POLICY] for _, values in reversed(parsed) if POLICY in values), None)
        tiny = model == SCRATCH or (model is None and _presets(groups)["backend"] == "local")
        if tiny and f"{own}_cpu" in group_options()[RECIPE]:
            groups[RECIPE] = f"{own}_cpu"
    _leave_room_for_swaps(from_file[1], groups)
    settings = Settings(_presets(groups), frozenset())
    for _, values in parsed:
        settings = settings.updated(values)
    return settings.checked()


def parse_overrides(
    arguments: list[str], notes: list[str] | None = None, below: Values | None = None
) -> tuple[dict[str, str], Values]:
    """The groups that the arguments select, and the values that they set.

    OmegaConf parses the values, since Hydra's grammar refuses new keys and lists such as `[</answer>]`.
    """
    groups: dict[str, str] = {}
    values: Values = {}
    for argument in arguments:
        given, equals, text = argument.partition("=")
        key = given.strip().lstrip("+")
        if notes is not None and key != given.strip():
            notes.append(f"{given.strip()} is read as {key}. No key needs a '+'.")
        if not equals or not key:
            raise UserError(f"'{argument}' is not an override. Write key=value, with no spaces around the '='.")
        if key in group_options():
            groups[key] = text
            continue
        try:
            holder: Any = OmegaConf.to_container(OmegaConf.from_dotlist([f"value={text}"]))
        except (yaml.YAMLError, OmegaConfBaseException, RecursionError) as error:
            raise UserError(
                f"The value of {key} cannot be read: {getattr(error, 'problem', None) or _first_line(error)}. Close "
                f"""each bracket, and put text in quotes, as in '{key}="[text]"'."""
            ) from error
        tree = {key: holder["value"]}
        values = overlay(values, flatten(nest(tree), notes=notes))
    return _layer(groups, values, below or {}, notes)


def _layer(
    groups: dict[str, str], values: Values, below: Values, notes: list[str] | None
) -> tuple[dict[str, str], Values]:
    """In our own keys, with `algo=topr` and `algo.name=topr` each implying the other."""
    values = translate(values, below, overlay, [] if notes is None else notes)
    for group in SECTION_GROUPS:
        key = f"{group}.name"
        given = {_option(group, name) for name in (groups.get(group), values.get(key)) if name is not None}
        if len(given) > 1:
            raise UserError(f"{group}={groups[group]} and {key}={values[key]} differ. Leave one out.")
        values.pop(key, None)
        for option in given:
            groups[group] = values[key] = option
    return groups, values


def _leave_room_for_swaps(from_file: Values, groups: dict[str, str]) -> None:
    """A saved config spells out what its presets gave it. When one is swapped, those values must go with it."""
    default = reading(RunConfig())
    for group in SECTION_GROUPS:
        old = from_file.get(f"{group}.name")
        if old in (None, groups.get(group)):
            continue
        before, after = _presets(groups | {group: old}), _presets(groups)
        for key in from_file.keys() & {key for key in before | after if before.get(key) != after.get(key)}:
            if from_file[key] == before.get(key, default(key)):
                del from_file[key]


def _option(group: str, given: Any) -> str:
    option, options = str(given).removesuffix(".yaml").replace("-", "_"), group_options()[group]
    if (group, option) == ("backend", "auto"):
        return "gpu" if nvidia_gpus() else "local"
    if option not in options:
        raise UserError(
            f"There is no {group} '{given}'.{did_you_mean(str(given), options)} Choose from: {', '.join(options)}."
        )
    return option


def _own_recipe(env_id: str) -> str | None:
    """A bundled environment's recipe has the name of its folder."""
    folder = bundled_folders().get(normal_name(env_id))
    return folder.name if folder and folder.name in group_options()[RECIPE] else None


def _presets(groups: dict[str, str]) -> Values:
    overrides = [f"{group}={_option(group, given)}" for group, given in {"backend": "auto", **groups}.items()]
    with initialize_config_dir(str(CONF), version_base=None):
        tree: Any = OmegaConf.to_container(compose("base", overrides))
    values = flatten(tree)
    if values.get("trainer.max_training_steps"):  # A recipe's steps take the place of the GPU backend's epochs.
        values.pop("trainer.epochs", None)
    return values


def _read_file(path: Path, notes: list[str] | None) -> tuple[dict[str, str], Values]:
    if path.is_file() and path.stat().st_size > LARGEST_FILE:
        raise UserError(f"{path} is over 1 MiB, so it is not a config. Give --config a YAML file.")
    # YAML forbids indenting with tabs, but editors do it.
    text = re.sub(r"(?m)^[ \t]+", lambda indent: indent[0].expandtabs(4), read_text(path))
    try:
        if not isinstance(yaml.safe_load(text), dict | None):
            raise UserError(f"{path} must hold keys and values, such as `trainer: {{epochs: 2}}`.")
        tree: Any = OmegaConf.to_container(OmegaConf.create(text))
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UserError(f"{path}, line {line}: {error.problem}. Fix the YAML there.") from error
    except (yaml.YAMLError, OmegaConfBaseException, RecursionError) as error:
        raise UserError(f"{path} cannot be read: {_first_line(error)}. Fix the YAML.") from error
    groups = _selected_groups(tree.pop("defaults", None) or [], path)
    groups |= {group: str(tree.pop(group)) for group in group_options() if isinstance(tree.get(group), str)}
    try:
        return groups, flatten(tree, notes=notes)
    except UserError as error:
        raise UserError(f"{path}: {error}") from error


def _selected_groups(defaults: Any, path: Path) -> dict[str, str]:
    """Read a Hydra defaults list, in which a bare name is a recipe."""
    groups = {}
    for entry in defaults if isinstance(defaults, list) else [defaults]:
        if entry in ("_self_", "base"):
            continue
        for name, option in entry.items() if isinstance(entry, dict) else [(RECIPE, entry)]:
            group = str(name).removeprefix("override ").strip("/ ")
            if group not in group_options():
                raise UserError(
                    f"{path}: there is no group '{group}'. Choose from: {', '.join(sorted(group_options()))}."
                )
            groups[group] = str(option)
    return groups


def _first_line(error: BaseException) -> str:
    return str(error).partition("\n")[0]
