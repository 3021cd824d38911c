"""From the words of `skyvf eval` to its settings. A run's own settings take the place of a recipe."""

import json
from dataclasses import dataclass

from skyrl_verifiers.commands.evaluate.models import Weights, run_holding, weights_named, weights_of_run
from skyrl_verifiers.commands.inputs.data_files import TRAIN_DATA, VAL_DATA
from skyrl_verifiers.commands.inputs.models import with_absolute_paths, with_trained_history
from skyrl_verifiers.commands.inputs.resume import stored_settings, with_saved_template
from skyrl_verifiers.config.keys import Values
from skyrl_verifiers.config.layers import parse_overrides
from skyrl_verifiers.config.resolve import resolve
from skyrl_verifiers.config.settings import POLICY, Settings, compose_settings
from skyrl_verifiers.config.warm_start import SCRATCH
from skyrl_verifiers.environments.store import Store
from skyrl_verifiers.errors import UserError
from skyrl_verifiers.files import absolute
from skyrl_verifiers.runs.folder import RunFolder

SAMPLES, TEMPERATURE = "generator.eval_n_samples_per_prompt", "generator.eval_sampling_params.temperature"
CONCURRENCY, SERVER_CONCURRENCY = "rollout.max_concurrent", 32
# How a run's model is built and prompted, wherever it plays.
OF_THE_MODEL = ("rollout.renderer", "generator.chat_template", "trainer.policy.model")


@dataclass(frozen=True)
class Words:
    env_id: str | None
    recipe: str | None
    file: str | None
    overrides: list[str]
    model: str | None
    samples: int | None
    checkpoint: str | None = None


@dataclass(frozen=True)
class Request:
    settings: Settings
    weights: Weights | None
    """None for a server's model."""
    run: RunFolder | None = None
    own_tasks: bool = False
    """Whether the tasks are to be those that the run was validated on."""
    only: str | None = None
    """One environment of the run's."""


def served_request(words: Words, notes: list[str]) -> Request:
    if words.checkpoint:
        raise UserError("A server plays the weights that it has loaded. Leave --checkpoint out.")
    # A game's recipe for a tiny new model would leave a server's model no room to reply.
    settings = _composed(words, [f"{POLICY}=served"], notes)
    if CONCURRENCY not in settings.chosen:
        settings = settings.updated({CONCURRENCY: SERVER_CONCURRENCY}, chosen=False)
    return Request(_with_samples(settings, words.samples, notes), None)


def local_request(words: Words, notes: list[str]) -> Request:
    if words.checkpoint and not (words.model and (absolute(words.model) / "run.json").is_file()):
        raise UserError("--checkpoint chooses among a run's weights. Give --model a run folder, or leave it out.")
    if words.model and (run := run_holding(words.model)):
        return _of_run(words, words.model, run, notes)
    named = [f"{POLICY}={json.dumps(words.model, ensure_ascii=False)}"] if words.model else []
    settings = with_trained_history(_composed(words, named, notes))
    configured = resolve(settings).trainer.policy.model.path
    model = words.model or configured
    if model == SCRATCH:
        raise UserError("This recipe makes its model as it trains. Give --model a run folder, or a model's name.")
    # An adapter's base may be given, but a recipe's or a backend's default is no sign of it.
    given = parse_overrides(words.overrides).values.get(POLICY) if words.model else None
    weights = weights_named(model, given and settings.values[POLICY])
    if given and weights.kind == "model" and given != words.model:
        raise UserError(f"--model and {POLICY} name different models. Leave one out.")
    return Request(_with_samples(settings, words.samples, notes), weights)


def _of_run(words: Words, model: str, run: RunFolder, notes: list[str]) -> Request:
    start = run.read_start()
    stored, (groups, values) = stored_settings(run, start), parse_overrides(words.overrides, notes)
    stored = with_saved_template(stored, run)
    env_id = words.env_id or values.get("env.id")
    only = _among(env_id, start["environments"]) if env_id else None
    own_tasks = False
    if words.recipe or words.file or values.get("env.mix") or (env_id and not only):
        notes.append("The run gives its model and chat template. The other settings are not the run's.")
        inherited = {key: value for key, value in stored.values.items() if key.startswith(OF_THE_MODEL)}
        settings, only = _composed(words, [f"{POLICY}=trained"], notes).updated(inherited).updated(values), None
    else:
        if "recipe" in groups:
            raise UserError("A run brings its own recipe. To use another, give it with --config-name.")
        changed: Values = {key: value for key, value in values.items() if key != "env.id"}
        own_tasks = not any(key.startswith(("env.", "data.")) for key in changed)
        settings = (stored if own_tasks else without_files(stored)).updated(changed)
    settings = with_absolute_paths(settings.checked())
    cfg = resolve(settings)
    if absolute(model) == run.path:
        own = resolve(stored.updated({POLICY: cfg.trainer.policy.model.path}))
        weights = weights_of_run(run, own, words.checkpoint or "last", notes)
    else:
        weights = weights_named(model, cfg.trainer.policy.model.path)
    return Request(_with_samples(settings, words.samples, notes), weights, run, own_tasks, only)


def without_files(settings: Settings) -> Settings:
    """So that the tasks are found or exported anew."""
    pinned = {TRAIN_DATA, VAL_DATA} if settings.values.get("env.id") or settings.values.get("env.mix") else {VAL_DATA}
    return Settings(
        {key: value for key, value in settings.values.items() if key not in pinned}, settings.chosen - pinned
    )


def _among(env_id: str, ids: dict[str, str]) -> str | None:
    source = Store().resolve(env_id)
    return next((known for known in ids if known == source.id or known.startswith(f"{source.id}@")), None)


def _composed(words: Words, defaults: list[str], notes: list[str]) -> Settings:
    return with_absolute_paths(
        compose_settings(words.env_id, words.recipe, words.file, defaults, words.overrides, notes)
    )


def _with_samples(settings: Settings, samples: int | None, notes: list[str]) -> Settings:
    if samples is None:
        return settings
    generator = resolve(settings).generator
    if samples > 1 and not generator.eval_sampling_params.temperature and TEMPERATURE not in settings.chosen:
        temperature = generator.sampling_params.temperature
        notes.append(f"Greedy samples would all be alike, so {TEMPERATURE} is {temperature:g}, as in training.")
        settings = settings.updated({TEMPERATURE: temperature})
    return settings.updated({SAMPLES: samples})
