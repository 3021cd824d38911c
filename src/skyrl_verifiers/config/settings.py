"""Stack the layers of a config: base < groups < recipe < the user's file < the command line."""

import textwrap
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from skyrl_verifiers.config.file import SET_BY_USER, ConfigFile
from skyrl_verifiers.config.functions import ADVANTAGE_KEY
from skyrl_verifiers.config.groups import RECIPE
from skyrl_verifiers.config.keys import Values, flatten, nest, overlay, typed
from skyrl_verifiers.config.layers import Layer, in_our_keys, parse_overrides
from skyrl_verifiers.config.methods import LOSS_PREFIX, TURN_ESTIMATORS, names_a_loss
from skyrl_verifiers.config.mix import outdated_by
from skyrl_verifiers.config.presets import own_recipe, presets, without_swapped_presets
from skyrl_verifiers.errors import WrongSetting, first_line
from skyrl_verifiers.files import absolute
from skyrl_verifiers.names import TRAIN_FILE, default_data_dir, likely_name

POLICY = "trainer.policy.model.path"
RENDERER = "rollout.renderer"
LOSS = "trainer.algorithm.policy_loss_type"
# Two ways to say how long a run is. A layer that gives one overrules the layers below on both.
RUN_LENGTH = frozenset({"trainer.epochs", "trainer.max_training_steps"})
MICRO_ROWS = frozenset({"trainer.micro_train_batch_size_per_gpu", "trainer.micro_forward_batch_size_per_gpu"})
MICRO_TOKENS = "trainer.max_tokens_per_microbatch"
# With so many keys a config is a saved one, which spells out what was derived too.
SPELT_OUT = 150
# These follow the run folder, so a saved config can start a new run when given another run_dir.
IN_RUN_FOLDER = {
    "trainer.ckpt_path": "checkpoints",
    "trainer.export_path": "exports",
    "trainer.log_path": "logs",
    # SkyRL's default is one folder in /tmp, through which two runs would swap adapters.
    "trainer.policy.model.lora.lora_sync_path": "exports/sampler_adapter",
}
# While one of these equals the key that it follows, it goes on following it, unless the user wrote it.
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
    among_saved: frozenset[str] = frozenset()
    """The keys that the user wrote. It matters once a saved config has made all keys chosen."""

    @property
    def written(self) -> frozenset[str]:
        """The keys whose values are the user's own, and so never give way to a derived one."""
        return self.chosen if len(self.chosen) < SPELT_OUT else self.among_saved

    def updated(self, layer: Values, chosen: bool = True) -> "Settings":
        # What the layer says in other words is overruled, as it would be by the same key.
        stale = set(RUN_LENGTH - layer.keys()) if RUN_LENGTH & layer.keys() else set()
        stale |= outdated_by(layer, self.values)
        chooses_loss = names_a_loss(layer.get("algo.name")) and LOSS in self.chosen
        if chooses_loss or ("algo.name" in layer and str(self.values.get(LOSS)).startswith(LOSS_PREFIX)):
            stale.add(LOSS)
        algos = {layer["algo.name"], self.values.get("algo.name")} if "algo.name" in layer else set()
        if ADVANTAGE_KEY in self.chosen and algos.intersection(TURN_ESTIMATORS):
            stale.add(ADVANTAGE_KEY)
        if MICRO_ROWS & layer.keys() and MICRO_TOKENS not in {*layer, *self.written}:
            stale.add(MICRO_TOKENS)  # SkyRL ignores rows while tokens are set.
        derived = {key: value for key, value in self.values.items() if key not in self.written}
        if "run_dir" in layer and (old := self.values.get("run_dir")) and old != layer["run_dir"]:
            stale |= {key for key in IN_RUN_FOLDER if str(derived.get(key)).startswith(f"{old}/")}
        kept = {key: value for key, value in self.values.items() if key not in stale}
        kept |= {
            key: layer[lead]
            for key, lead in FOLLOWERS.items()
            if lead in layer and key in derived and derived[key] == kept.get(lead)
        }
        written = (self.written - stale).union(layer if chosen and len(layer) < SPELT_OUT else ())
        return Settings(overlay(kept, layer), (self.chosen - stale).union(layer if chosen else ()), written)

    def heading(self) -> str:
        """Comment lines for a saved config, by which it is later known which of its values the user wrote."""
        lines = textwrap.wrap(" ".join(sorted(self.written)), 100, break_long_words=False, break_on_hyphens=False)
        if RENDERER in self.values and RENDERER not in self.written:
            lines.append(f"(not {RENDERER}={self.values[RENDERER]}, which follows the model)")
        return "".join(f"{SET_BY_USER}{line}\n" for line in lines)

    def checked(self) -> "Settings":
        """With interpolations such as `${trainer.seed}` filled in, and each value of its key's type."""
        try:
            tree: Any = OmegaConf.to_container(OmegaConf.create(nest(self.values)), resolve=True)
        except OmegaConfBaseException as error:
            key = str(error.full_key)
            raise WrongSetting(key, f"{key} cannot be worked out: {first_line(error)}. Set it directly.") from error
        return replace(self, values={key: typed(key, value) for key, value in flatten(tree).items()})


def compose_settings(
    env_id: str | None,
    recipe: str | None,
    file: str | None,
    defaults: list[str],
    overrides: list[str],
    notes: list[str] | None = None,
) -> Settings:
    """`defaults` and `overrides` are `key=value` arguments. The file outranks the first, and not the second.

    `notes` gains a sentence for each key that was translated, and one if a recipe gave way to prepared tasks.
    """
    with stacked_settings(env_id, recipe, file, defaults, overrides, notes) as settings:
        return settings.checked()


@contextmanager
def stacked_settings(
    env_id: str | None,
    recipe: str | None,
    file: str | None,
    defaults: list[str],
    overrides: list[str],
    notes: list[str] | None = None,
) -> Iterator[Settings]:
    """Their keys and groups are right, but their values are not checked. An error in the block gets its file's line."""
    source, written, from_file = ConfigFile(absolute(file)) if file else None, Layer({}, {}), Layer({}, {})
    if source:
        with source.naming_lines():
            written = source.layer(notes)
            from_file = in_our_keys(written, {}, notes)
    below, above = parse_overrides(defaults), parse_overrides(overrides, notes, written.values)
    if env_id:
        above.values["env.id"] = env_id
    if recipe:
        above.groups[RECIPE] = recipe
    with source.naming_lines({*above.groups, *above.values}) if source else nullcontext():
        yield _stack(below, from_file, above, source.set_by_user() if source else frozenset(), notes)


def _recipe_args(args: Values, asked: Values, named: bool, notes: list[str] | None) -> Values:
    """A recipe must neither replace the user's tasks nor have them refused, unless they asked for its kind of task."""
    kept = {name: value for name, value in args.items() if named and name != "num_train"}
    if "data.train_data" in asked or "data.val_data" in asked:
        return kept
    env_id = str(asked.get("env.id"))
    folder = absolute(str(asked.get("env.data_dir") or default_data_dir(env_id, likely_name(env_id, {}), {})))
    if not (folder / TRAIN_FILE).exists():
        return args
    settled = kept | (asked.get("env.args") or {})
    dropped = [f"env.args.{name}={value}" for name, value in args.items() if name not in settled]
    if dropped and notes is not None:
        notes.append(f"{folder} has tasks already. For those that the recipe is tuned on, add: {' '.join(dropped)}")
    return kept


def _stack(
    below: Layer, from_file: Layer, above: Layer, set_by_user: frozenset[str], notes: list[str] | None
) -> Settings:
    groups = below.groups | from_file.groups | above.groups
    if not (named := RECIPE in groups):
        given = (above.values, from_file.values, below.values)
        env_id = next((values.get("env.id") for values in given if values.get("env.id") or values.get("env.mix")), None)
        model = next((values[POLICY] for values in given if POLICY in values), None)
        if own := own_recipe(str(env_id), model, groups):
            groups[RECIPE] = own
    values = from_file.values
    if f"{RENDERER}={values.get(RENDERER)}," in set_by_user:  # A run's pin does not hold for another model.
        values = {key: value for key, value in values.items() if key != RENDERER}
    if len(values) >= SPELT_OUT:
        values = without_swapped_presets(values, groups) | {key: values[key] for key in set_by_user & values.keys()}
    preset = presets(groups)
    if args := preset.get("env.args"):
        asked = reduce(overlay, (preset | {"env.args": {}}, below.values, values, above.values))
        preset["env.args"] = _recipe_args(args, asked, named, notes)
    settings = Settings(preset, frozenset()).updated(below.values).updated(values)
    settings = replace(settings, among_saved=settings.written | (set_by_user & values.keys()))
    return settings.updated(above.values)
