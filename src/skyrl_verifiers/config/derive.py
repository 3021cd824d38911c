"""Values that follow from others. A key that the user set is never changed here."""

import math
import secrets
from datetime import datetime
from typing import Any

from skyrl_verifiers.buckets import bucket_url, is_url
from skyrl_verifiers.config import placement
from skyrl_verifiers.config.functions import ADVANTAGE_KEY
from skyrl_verifiers.config.keys import Values, default_values, overlay
from skyrl_verifiers.config.methods import CRITIC_ESTIMATORS, LOSS_PREFIX, NONE, TURN_ESTIMATORS, names_a_loss
from skyrl_verifiers.config.narrowing import CAPTURE, REPLAY, can_replay
from skyrl_verifiers.config.renamed import ENGINE, ENGINE_ARGUMENTS
from skyrl_verifiers.config.settings import IN_RUN_FOLDER, LOSS, MICRO_ROWS, MICRO_TOKENS, Settings
from skyrl_verifiers.config.teacher import SERVER, TASK_REWARD, TEACHER
from skyrl_verifiers.errors import UserError
from skyrl_verifiers.files import absolute
from skyrl_verifiers.machine import has_flash_attn_stand_in
from skyrl_verifiers.names import TRAIN_FILE, VALIDATION_FILE, default_data_dir, likely_name

BATCH = "trainer.train_batch_size"
MINI_BATCHES = ("trainer.policy_mini_batch_size", "trainer.critic_mini_batch_size")
# Unpacked, every row is as long as the batch's longest, and has logits for all of that.
UNPACKED_MICRO_BATCH = 4
PROCESSED_LOGPROBS = "processed_logprobs"
MEGATRON_SCHEDULER = "constant_with_warmup"
MAX_LORA_RANK = "trainer.policy.model.lora.max_lora_rank"
VLLM_LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)
CHECKPOINTS = "trainer.ckpt_path"
ROUTES = f"{ENGINE}.enable_return_routed_experts"


class Derivation:
    def __init__(self, settings: Settings) -> None:
        self.values, self.chosen, self.written = dict(settings.values), settings.chosen, settings.written

    def __getitem__(self, key: str) -> Any:
        return self.values[key] if key in self.values else default_values()[key]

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
    rules = _paths, _models, _gpus, _micro_batches, _batch_sizes, _lengths, _sampling, _methods, _asynchrony, _timeouts
    for rule in (_teacher, _recipes_methods, _estimator, *rules, _algorithm, _rows):
        rule(config)
    return config.values


def _paths(config: Derivation) -> None:
    args = config["env.args"]
    name = likely_name(config["env.id"], args) if config["env.id"] else "mix" if config["env.mix"] else "run"
    label = config.values.get("trainer.run_name", name).replace("/", "-")
    config.fill("run_dir", f"runs/{label}-{datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(2)}")
    run_dir = absolute(config["run_dir"])
    config.fill("env.data_dir", str(default_data_dir(config["env.id"] or name, name, args)))
    config.fill("trainer.run_name", run_dir.name)
    config.fill("environment.env_class", name)
    for key, folder in IN_RUN_FOLDER.items():
        config.fill(key, str(run_dir / folder))
    for key in ("run_dir", "env.data_dir", *IN_RUN_FOLDER):
        if not is_url(config[key]):
            config.values[key] = str(absolute(config[key]))
        elif key == CHECKPOINTS:
            config.values[key] = bucket_url(key, config[key])
        else:
            raise UserError(
                f"{key} must be a folder on disk. To keep a run in a bucket, give the URL as {CHECKPOINTS}."
            )
    if "data.train_data" not in config.values and not (config["env.mix"] or config["env.validation"]):
        config.fill("data.val_data", [f"{config['env.data_dir']}/{VALIDATION_FILE}"])
    config.fill("data.train_data", [] if config["env.mix"] else [f"{config['env.data_dir']}/{TRAIN_FILE}"])
    config.fill("data.val_data", [])
    for key in ("data.train_data", "data.val_data"):
        config.values[key] = [str(absolute(path)) for path in config[key]]


def _teacher(config: Derivation) -> None:
    """Presets are tuned for learning from a reward, and give way where that would work against a teacher."""
    if not config[TEACHER]:
        return
    if config[SERVER] and "trainer.teacher.backend" not in config.written:
        config.values["trainer.teacher.backend"] = "vllm"
    config.follow("generator.sampling_params.temperature", 1.0)
    for term in ("use_kl_loss", "use_kl_in_reward"):  # They would pull the student back to where it began.
        config.follow(f"trainer.algorithm.{term}", False)
    if config[TASK_REWARD]:
        return
    config.follow(ADVANTAGE_KEY, "grpo")
    _give_way(config, "filter.")


def _estimator(config: Derivation) -> None:
    if config["algo.name"] in TURN_ESTIMATORS:
        config.follow(ADVANTAGE_KEY, config["algo.name"])


def _gpus(config: Derivation) -> None:
    get = config.__getitem__
    for role in ("ref", "critic"):
        for count in ("num_nodes", "num_gpus_per_node"):
            config.follow(f"trainer.placement.{role}_{count}", config[f"trainer.placement.policy_{count}"])
    engines = math.prod(placement.layout(get, "policy")) // placement.gpus_per_engine(get)
    config.follow(f"{ENGINE}.num_engines", max(1, engines))
    if config["backend"] != "gpu":
        return
    if config["trainer.fully_async.enabled"] or not placement.has_own_engines(get):
        config.follow("trainer.placement.colocate_all", False)
    if config["trainer.strategy"] == "megatron":
        config.follow("trainer.policy.optimizer_config.scheduler", MEGATRON_SCHEDULER)
    if ROUTES not in config.written:
        config.values[ROUTES] = config["trainer.policy.megatron_config.moe_enable_routing_replay"]
    if has_flash_attn_stand_in():
        config.follow("trainer.flash_attn", False)
    if not config["trainer.flash_attn"] and config["trainer.strategy"] != "megatron":
        config.follow("trainer.remove_microbatch_padding", False)
    if not config["trainer.remove_microbatch_padding"]:
        for key in MICRO_ROWS:
            config.follow(key, min(config[key], UNPACKED_MICRO_BATCH))
    # By default SkyRL gives vLLM the adapter's rank as its limit, and vLLM takes only a few numbers for that.
    rank = config["trainer.policy.model.lora.rank"]
    if 0 < rank <= VLLM_LORA_RANKS[-1] and (MAX_LORA_RANK not in config.written or not config[MAX_LORA_RANK]):
        config.values[MAX_LORA_RANK] = min(limit for limit in VLLM_LORA_RANKS if limit >= rank)


def _recipes_methods(config: Derivation) -> None:
    """A recipe's loss and filter give way to the user's settings that they cannot work with."""
    own_loss = LOSS in config.chosen and not str(config[LOSS]).startswith(LOSS_PREFIX)
    rivals = "advantage_batch_normalize", "use_tis", "off_policy_correction.tis_ratio_type"
    if own_loss or any(config[f"trainer.algorithm.{key}"] for key in rivals):
        _give_way(config, "algo.")
    if config["trainer.algorithm.dynamic_sampling.type"] or config["generator.n_samples_per_prompt"] == 1:
        _give_way(config, "filter.")


def _give_way(config: Derivation, section: str) -> None:
    if not any(key.startswith(section) for key in config.chosen):
        config.values |= {key: default_values()[key] for key in config.values if key.startswith(section)}


def _methods(config: Derivation) -> None:
    if names_a_loss(config["algo.name"]):
        if config.values.get(LOSS) == "rollout_is" and LOSS not in config.chosen:
            config.follow("algo.anchor", "rollout")  # As the recipe does.
        config.follow(LOSS, LOSS_PREFIX + config["algo.name"])
    if config["filter.name"] == NONE and config["filter.ratio"] < 1:
        config.follow("filter.name", "std")
    if config["filter.ratio"] * config[BATCH] < 1:  # A preset keeps at least one group.
        config.follow("filter.ratio", 1 / config[BATCH])


def _asynchrony(config: Derivation) -> None:
    if config["backend"] == "gpu" and config["trainer.fully_async.enabled"]:
        config.fill(LOSS, "rollout_is")
        if names_a_loss(config["algo.name"]):
            config.follow("algo.anchor", "rollout")
        in_flight = config[BATCH] * (config["trainer.fully_async.max_staleness_steps"] + 1)
        config.follow("trainer.fully_async.num_parallel_generation_workers", in_flight)
        if config["trainer.fully_async.sample_full_batch"]:
            config.follow("trainer.algorithm.zero_variance_filter", True)


def _algorithm(config: Derivation) -> None:
    """SkyRL 0.4's defaults. They are not a preset, so that they also hold for a resumed run that never stored them."""
    config.fill(LOSS, "regular")
    config.fill("trainer.algorithm.loss_reduction", "token_mean")
    config.fill("trainer.algorithm.grpo_norm_by_std", True)


def _rows(config: Derivation) -> None:
    """An episode may first fork at any step, and the mode changes nothing for episodes of one row."""
    config.fill("generator.step_wise_trajectories", True)


def _timeouts(config: Derivation) -> None:
    """By default the router would give a request up after half an hour, before we do."""
    if config["backend"] != "gpu":
        return
    key, name = f"{ENGINE}.router_init_kwargs", "request_timeout_secs"
    if isinstance(theirs := config[key].get(name), int) and theirs > 0:
        config.follow("rollout.engine_timeout", float(theirs))
    elif config["rollout.engine_timeout"] > 0:
        config.values[key] = overlay({name: math.ceil(min(config["rollout.engine_timeout"], 2**31))}, config[key])


def _micro_batches(config: Derivation) -> None:
    rows = [config[key] for key in MICRO_ROWS if key in config.chosen]
    # Megatron counts only real tokens, although an unpacked row costs the whole width of its batch.
    megatron = (config["backend"], config["trainer.strategy"]) == ("gpu", "megatron")
    if rows or (megatron and not config["trainer.remove_microbatch_padding"]):
        config.follow(MICRO_TOKENS, -1)  # Otherwise SkyRL ignores the rows.
    if rows:  # Whoever lowers one to save memory needs the other lowered too.
        for key in MICRO_ROWS:
            config.follow(key, min(config[key], *rows))


def _batch_sizes(config: Derivation) -> None:
    get = config.__getitem__
    wanted = math.lcm(placement.task_multiple(get), *(config[key] for key in MINI_BATCHES if key in config.chosen))
    config.follow(BATCH, math.ceil(config[BATCH] / wanted) * wanted)
    for key in MINI_BATCHES:  # By default the critic's follows the policy's.
        ceiling = config.values.get(key, config.values.get(MINI_BATCHES[0], config[BATCH]))
        config.follow(key, _largest_divisor(config[BATCH], ceiling))
    rows = math.gcd(*(config[key] for key in MINI_BATCHES)) * config["generator.n_samples_per_prompt"]
    ranks = [placement.data_parallel_size(get, role) for role in placement.roles(get) if role != "ref"]
    rows_a_rank = max(1, math.gcd(*(rows // count for count in ranks)))
    for key in MICRO_ROWS:
        config.follow(key, _largest_divisor(rows_a_rank, config[key]))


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
    if REPLAY not in config.written:
        config.values[REPLAY] = can_replay(config.__getitem__)
    if CAPTURE not in config.written:
        config.values[CAPTURE] = config[REPLAY]
    config.fill("trainer.algorithm.enable_score_centering", False)  # SkyRL would switch it on beside the replay.
    if config["backend"] != "gpu" and (config["generator.sampling_params.temperature"] != 1 or config[REPLAY]):
        # The trainer's logprobs follow these settings. SkyRL's engines always do, and the local one if asked.
        config.values[ENGINE_ARGUMENTS] = {"logprobs_mode": PROCESSED_LOGPROBS} | config[ENGINE_ARGUMENTS]


def _models(config: Derivation) -> None:
    # Setting any key under `model` makes SkyRL forget its default path.
    config.values.setdefault("trainer.policy.model.path", config["trainer.policy.model.path"])
    if config[ADVANTAGE_KEY] in CRITIC_ESTIMATORS:
        config.fill("trainer.critic.model.path", config["trainer.policy.model.path"])
    if config["trainer.algorithm.use_kl_loss"] and "trainer.algorithm.use_kl_loss" in config.chosen:
        config.follow("trainer.algorithm.use_kl_in_reward", False)
    if config["trainer.algorithm.use_kl_in_reward"]:
        config.follow("trainer.algorithm.use_kl_loss", False)
