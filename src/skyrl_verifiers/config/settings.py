"""Stack the layers of a config: base < groups < recipe < the user's file < the command line."""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from skyrl_verifiers.config.errors import WrongSetting, first_line
from skyrl_verifiers.config.file import ConfigFile
from skyrl_verifiers.config.groups import RECIPE
from skyrl_verifiers.config.keys import Values, flatten, nest, overlay, typed
from skyrl_verifiers.config.layers import Layer, in_our_keys, parse_overrides
from skyrl_verifiers.config.methods import LOSS_PREFIX, NONE
from skyrl_verifiers.config.mix import outdated_by
from skyrl_verifiers.config.presets import own_recipe, presets, without_swapped_presets
from skyrl_verifiers.files import absolute

POLICY = "trainer.policy.model.path"
LOSS = "trainer.algorithm.policy_loss_type"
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
            key = str(error.full_key)
            raise WrongSetting(key, f"{key} cannot be worked out: {first_line(error)}. Set it directly.") from error
        return Settings({key: typed(key, value) for key, value in flatten(tree).items()}, self.chosen)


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
        return _stack(below, from_file, above)


def _stack(below: Layer, from_file: Layer, above: Layer) -> Settings:
    groups = below.groups | from_file.groups | above.groups
    if RECIPE not in groups:
        given = (above.values, from_file.values, below.values)
        env_id = next((values.get("env.id") for values in given if values.get("env.id") or values.get("env.mix")), None)
        model = next((values[POLICY] for values in given if POLICY in values), None)
        if own := own_recipe(str(env_id), model, groups):
            groups[RECIPE] = own
    settings = Settings(presets(groups), frozenset())
    for values in (below.values, without_swapped_presets(from_file.values, groups), above.values):
        settings = settings.updated(values)
    return settings.checked()
