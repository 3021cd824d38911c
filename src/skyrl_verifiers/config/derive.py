"""Values that follow from others. A key that the user set is never changed here."""

import math
import secrets
from datetime import datetime
from functools import cache, reduce
from typing import Any

from skyrl_verifiers.config.keys import Values, overlay
from skyrl_verifiers.config.schema import RunConfig
from skyrl_verifiers.config.settings import Settings
from skyrl_verifiers.dataset.export import default_data_dir
from skyrl_verifiers.dataset.schema import TRAIN_FILE, VALIDATION_FILE
from skyrl_verifiers.files import absolute
from skyrl_verifiers.store.ids import likely_name

BATCH = "trainer.train_batch_size"
MINI_BATCHES = ("trainer.policy_mini_batch_size", "trainer.critic_mini_batch_size")
ENGINE_ARGUMENTS = "generator.inference_engine.engine_init_kwargs"


@cache
def _defaults() -> RunConfig:
    return RunConfig()


class Derivation:
    def __init__(self, settings: Settings) -> None:
        self.values, self.chosen = dict(settings.values), settings.chosen

    def __getitem__(self, key: str) -> Any:
        return self.values[key] if key in self.values else reduce(getattr, key.split("."), _defaults())

    def follow(self, key: str, value: Any) -> None:
        """Overrule a preset."""
        if key not in self.chosen:
            self.values[key] = value

    def fill(self, key: str, value: Any) -> None:
        """Supply what nobody has set."""
        if self.values.get(key) is None:
            self.values[key] = value


def derive(settings: Settings) -> Values:
    config = Derivation(settings)
    for rule in (_paths, _batch_sizes, _lengths, _sampling, _models):
        rule(config)
    return config.values


def _paths(config: Derivation) -> None:
    name = likely_name(config["env.id"]) if config["env.id"] else "mix" if config["env.mix"] else "run"
    label = config.values.get("trainer.run_name", name).replace("/", "-")
    config.fill("run_dir", f"runs/{label}-{datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(2)}")
    run_dir = absolute(config["run_dir"])
    config.fill("env.data_dir", str(default_data_dir(config["env.id"] or name, name)))
    config.fill("trainer.run_name", run_dir.name)
    config.fill("environment.env_class", name)
    for key, folder in (("ckpt_path", "checkpoints"), ("export_path", "exports"), ("log_path", "logs")):
        config.fill(f"trainer.{key}", str(run_dir / folder))
    for key in ("run_dir", "env.data_dir", "trainer.ckpt_path", "trainer.export_path", "trainer.log_path"):
        config.values[key] = str(absolute(config[key]))
    if "data.train_data" not in config.values and not (config["env.mix"] or config["env.validation"]):
        config.fill("data.val_data", [f"{config['env.data_dir']}/{VALIDATION_FILE}"])
    config.fill("data.train_data", [] if config["env.mix"] else [f"{config['env.data_dir']}/{TRAIN_FILE}"])
    config.fill("data.val_data", [])
    for key in ("data.train_data", "data.val_data"):
        config.values[key] = [str(absolute(path)) for path in config[key]]


def _batch_sizes(config: Derivation) -> None:
    wanted = math.lcm(*(config[key] for key in MINI_BATCHES if key in config.chosen))
    config.follow(BATCH, math.ceil(config[BATCH] / wanted) * wanted)
    for key in MINI_BATCHES:  # By default the critic's follows the policy's.
        ceiling = config.values.get(key, config.values.get(MINI_BATCHES[0], config[BATCH]))
        config.follow(key, _largest_divisor(config[BATCH], ceiling))
    rows = math.gcd(*(config[key] for key in MINI_BATCHES)) * config["generator.n_samples_per_prompt"]
    for key in ("trainer.micro_train_batch_size_per_gpu", "trainer.micro_forward_batch_size_per_gpu"):
        config.follow(key, _largest_divisor(rows, config[key]))


def _largest_divisor(number: int, ceiling: int) -> int:
    return next(divisor for divisor in range(min(number, ceiling), 0, -1) if number % divisor == 0)


def _lengths(config: Derivation) -> None:
    if longest_input := config.values.get("generator.max_input_length"):
        config.follow("trainer.max_prompt_length", min(config["trainer.max_prompt_length"], longest_input))


def _sampling(config: Derivation) -> None:
    # Setting any evaluation field makes SkyRL reset the others, to temperature 1 and 1,024 tokens.
    config.fill("generator.eval_sampling_params.temperature", 0.0)
    for name in ("max_generate_length", "stop", "repetition_penalty", "additional_kwargs"):
        config.values.setdefault(f"generator.eval_sampling_params.{name}", config[f"generator.sampling_params.{name}"])
    if config["generator.sampling_params.temperature"] != 1:
        # The trainer divides its logits by the temperature, and by default an engine's logprobs do not.
        config.values[ENGINE_ARGUMENTS] = overlay({"logprobs_mode": "processed_logprobs"}, config[ENGINE_ARGUMENTS])


def _models(config: Derivation) -> None:
    if config["trainer.algorithm.advantage_estimator"] == "gae":
        config.fill("trainer.critic.model.path", config["trainer.policy.model.path"])
    if config["trainer.algorithm.use_kl_in_reward"]:
        config.follow("trainer.algorithm.use_kl_loss", False)
