"""Keys of GRL, RAGEN and ROLL: translated where the meaning is ours, and refused with the difference where not."""

from collections.abc import Callable
from typing import Any

from skyrl_verifiers.config.renamed import ENGINE, ENGINE_ARGUMENTS
from skyrl_verifiers.errors import UserError

Values = dict[str, Any]
Rule = Callable[[Any], Values]

A, POLICY, CRITIC = "trainer.algorithm", "trainer.policy", "trainer.critic"
ACTOR, MODEL, ROLLOUT = (f"actor_rollout_ref.{part}" for part in ("actor", "model", "rollout"))
TRAINING = "actor_train.training_args"
ESTIMATOR, LOW, HIGH = f"{A}.advantage_estimator", f"{A}.eps_clip_low", f"{A}.eps_clip_high"
ROOTS = ("actor_rollout_ref.", "actor_train.", "agent_proxy.", "algorithm.", "critic.", "es_manager.", "reward_model.")
ROLL_PG_CLIP = 0.2


def _each(ours: str, *theirs: str) -> dict[str, str]:
    return dict.fromkeys(theirs, ours)


def _under(theirs: str, ours: str, *same: str, **renamed: str) -> dict[str, str]:
    return {f"{theirs}.{old}": f"{ours}.{new}" for old, new in ({name: name for name in same} | renamed).items()}


def _roll(name: str) -> tuple[str, ...]:
    """ROLL takes a loss's parameters at the top of its file, or for its actor."""
    return name, f"actor_train.{name}"


_OPTIMIZER = {"betas": "adam_betas"}
_LORA = {"lora_rank": "rank", "lora_alpha": "alpha"}
_SAMPLING = ("temperature", "top_p", "top_k")
_OWN_PARAMETERS = ("dual_clip_loss", "tis_lower_bound", "tis_upper_bound", "cispo_use_unified_mask", "kimi15_tau")
SAME = {
    **_each(f"{POLICY}.model.path", "model_path", f"{MODEL}.path"),
    **_under(MODEL, f"{POLICY}.model.lora", "target_modules", **_LORA),
    **_under("critic.model", f"{CRITIC}.model.lora", "target_modules", **_LORA),
    **_under(MODEL, "trainer", enable_gradient_checkpointing="gradient_checkpointing"),
    **_under(MODEL, "trainer", use_remove_padding="remove_microbatch_padding"),
    **_under(f"{ACTOR}.optim", f"{POLICY}.optimizer_config", "lr", "weight_decay", **_OPTIMIZER),
    **_under("critic.optim", f"{CRITIC}.optimizer_config", "lr", "weight_decay", **_OPTIMIZER),
    **_under(ACTOR, POLICY, "use_torch_compile", ulysses_sequence_parallel_size="sequence_parallel_size"),
    f"{ACTOR}.grad_clip": f"{POLICY}.optimizer_config.max_grad_norm",
    f"{ACTOR}.strategy": "trainer.strategy",
    "critic.grad_clip": f"{CRITIC}.optimizer_config.max_grad_norm",
    "critic.model.path": f"{CRITIC}.model.path",
    "critic.cliprange_value": f"{A}.value_clip",
    **_under(ACTOR, A, "use_kl_loss", "kl_loss_coef", "clip_ratio_c"),
    **_each(LOW, f"{ACTOR}.clip_ratio_low", *_roll("pg_clip_low"), "algo.pg_clip_low"),
    **_each(HIGH, f"{ACTOR}.clip_ratio_high", *_roll("pg_clip_high"), "algo.pg_clip_high"),
    **_under("algorithm", A, "gamma", "use_kl_in_reward", lam="lambd", norm_adv_by_std_in_grpo="grpo_norm_by_std"),
    **_under("algorithm.kl_ctrl", f"{A}.kl_ctrl", "type", "horizon", target_kl="kl_target"),
    "algorithm.kl_ctrl.kl_coef": f"{A}.kl_loss_coef",
    **_each("trainer.update_epochs_per_batch", "ppo_epochs", f"{ACTOR}.ppo_epochs", "critic.ppo_epochs"),
    **_each(
        "trainer.micro_train_batch_size_per_gpu",
        *(f"{section}{ppo}micro_batch_size_per_gpu" for section in ("", f"{ACTOR}.") for ppo in ("", "ppo_")),
        *("critic.ppo_micro_batch_size_per_gpu", f"{TRAINING}.per_device_train_batch_size"),
    ),
    **_each(
        "trainer.micro_forward_batch_size_per_gpu",
        *(f"actor_rollout_ref.{part}.log_prob_micro_batch_size_per_gpu" for part in ("ref", "rollout")),
        "critic.forward_micro_batch_size_per_gpu",
    ),
    **_under(ROLLOUT, "generator.sampling_params", *_SAMPLING),
    **_under(f"{ROLLOUT}.val_kwargs", "generator.eval_sampling_params", *_SAMPLING),
    f"{ROLLOUT}.val_kwargs.n": "generator.eval_n_samples_per_prompt",
    **_each("generator.sampling_params.max_generate_length", "response_length", f"{ROLLOUT}.response_length"),
    **_under(ROLLOUT, ENGINE, "gpu_memory_utilization", "enforce_eager", "max_num_batched_tokens", "max_num_seqs"),
    **_under(ROLLOUT, ENGINE, tensor_model_parallel_size="tensor_parallel_size", dtype="model_dtype", name="backend"),
    **_under(ROLLOUT, "filter", rollout_filter_ratio="ratio", rollout_filter_include_zero="include_zero"),
    **_each(
        "generator.n_samples_per_prompt",
        *("rollout.agent_group_size", "es_manager.train.group_size", "num_return_sequences_in_group"),
    ),
    **_each(
        "trainer.train_batch_size", "rollout.agent_batch_size", "es_manager.train.env_groups", "rollout_batch_size"
    ),
    "es_manager.val.group_size": "generator.eval_n_samples_per_prompt",
    "data.val_batch_size": "trainer.eval_batch_size",
    **_each("trainer.max_prompt_length", "data.max_prompt_length", "prompt_length"),
    **_each("trainer.max_training_steps", "total_training_steps", "trainer.total_training_steps", "max_steps"),
    **_each("trainer.epochs", "trainer.total_epochs", f"{TRAINING}.num_train_epochs"),
    **_each("trainer.run_name", "experiment_name", "trainer.experiment_name", "exp_name"),
    "project_name": "trainer.project_name",
    **_each("trainer.ckpt_interval", "trainer.save_freq", "save_steps"),
    **_each("trainer.eval_interval", "trainer.test_freq", "eval_steps"),
    "trainer.val_before_train": "trainer.eval_before_train",
    "trainer.default_local_dir": "trainer.ckpt_path",
    "trainer.nnodes": "trainer.placement.policy_num_nodes",
    **_each("trainer.placement.policy_num_gpus_per_node", "n_gpus_per_node", "trainer.n_gpus_per_node"),
    **_under(
        TRAINING, f"{POLICY}.optimizer_config", "weight_decay", learning_rate="lr", warmup_steps="num_warmup_steps"
    ),
    "algorithm.high_level_gamma": "advantage.turn_gamma",
    "whiten_advantages": "advantage.whiten",
    "agent_proxy.use_turn_scores": "advantage.turn_rewards",
    "agent_proxy.reward_normalization.method": "advantage.normalization",
    **_each("algo.name", *_roll("pg_variant")),
    **{
        key: f"algo.{name}"
        for name in (*_OWN_PARAMETERS, "topr_positive_weight", "topr_negative_weight")
        for key in _roll(name)
    },
    **{
        key: f"{A}.cispo.cispo_eps_clip_{side}"
        for side in ("low", "high")
        for key in (*_roll(f"cispo_epsilon_{side}"), f"algo.cispo_epsilon_{side}")
    },
}


def _choice(key: str, **names: str) -> Rule:
    """A value that is not listed goes on unchanged, and is checked as ours."""
    return lambda value: {key: names.get(str(value).replace("-", "_"), value)}


def _number(value: Any) -> float:
    if isinstance(value, bool):
        raise ValueError
    return float(value)


def _game_arguments(value: Any) -> Values:
    return {"env.args": {name: item for name, item in dict(value).items() if (name, item) != ("render_mode", "text")}}


_KL = _choice(f"{A}.kl_estimator_type", kl="k1", mse="k2", low_var_kl="k3")
CONVERTED: dict[str, Rule] = {
    "algorithm.adv_estimator": _choice(ESTIMATOR, reinforce_plus_plus="reinforce++", reinforce="reinforce++"),
    "adv_estimator": _choice(ESTIMATOR, reinforce="reinforce++"),
    "algorithm.kl_penalty": _KL,
    f"{ACTOR}.kl_loss_type": _KL,
    f"{ACTOR}.policy_loss.loss_mode": _choice(f"{A}.policy_loss_type", vanilla="dual_clip"),
    f"{ACTOR}.loss_agg_mode": _choice(
        f"{A}.loss_reduction", token_mean="token_mean", seq_mean_token_mean="sequence_mean"
    ),
    f"{ACTOR}.entropy_coeff": lambda value: {
        f"{A}.entropy_loss_coef": value,
        f"{A}.use_entropy_loss": _number(value) != 0,
    },
    f"{ACTOR}.optim.lr_warmup_steps": lambda value: {
        f"{POLICY}.optimizer_config.num_warmup_steps": max(0, _number(value))
    },
    f"{ROLLOUT}.rollout_filter_type": _choice("filter.name", largest="std", smallest="std_rev"),
    f"{ROLLOUT}.max_model_len": lambda value: {ENGINE_ARGUMENTS: {"max_model_len": value}},
    "agent_proxy.reward_normalization.grouping": _choice("advantage.grouping", state="task", inductive="environment"),
    "sokobanAgent.agent_config": _game_arguments,
    "sokobanAgent.env_config": _game_arguments,
}

_PG_CLIP, _PG_CLIP_RANGE = ((*_roll(name), f"algo.{name}") for name in ("pg_clip", "use_pg_clip_range"))
# What a key implies, unless another key beside it says otherwise.
IMPLIED: dict[str, Rule] = {
    f"{ACTOR}.clip_ratio": lambda value: {LOW: value, HIGH: value},
    **dict.fromkeys(_PG_CLIP, lambda value: {LOW: value, HIGH: value, f"{A}.clip_ratio_c": 1 + 2 * _number(value)}),
    **dict.fromkeys(_PG_CLIP_RANGE, lambda value: {}),
    "adv_estimator": lambda value: {"advantage.whiten": False} if value in ("reinforce", "gae") else {},
}

_IN_TASKS = "counts episodes, and {} counts tasks. Divide by generator.n_samples_per_prompt, and set that"
DIFFERENT = {
    **_each(_IN_TASKS.format("trainer.train_batch_size"), "train_batch_size", "data.train_batch_size"),
    **_each(_IN_TASKS.format("trainer.policy_mini_batch_size"), "ppo_mini_batch_size", f"{ACTOR}.ppo_mini_batch_size"),
    "critic.ppo_mini_batch_size": _IN_TASKS.format("trainer.critic_mini_batch_size"),
    f"{TRAINING}.gradient_accumulation_steps": (
        "counts micro-batches, and trainer.policy_mini_batch_size counts the tasks of an update. Set that to "
        "micro-batch size x accumulation steps x GPUs / generator.n_samples_per_prompt"
    ),
    f"{ROLLOUT}.n": "multiplies the agent layer's groups. Set the size of a group, generator.n_samples_per_prompt",
    f"{ACTOR}.optim.lr_warmup_steps_ratio": f"is a share. Set {POLICY}.optimizer_config.num_warmup_steps, in updates",
    f"{ACTOR}.use_ref": f"is implied here. There is a reference model when {A}.use_kl_loss or use_kl_in_reward is on",
    **_each(
        "keeps groups by one of several rules. Choose filter=std with filter.ratio, or filter=top_p with filter.top_p",
        *(f"{ROLLOUT}.rollout_filter_{name}" for name in ("strategy", "value")),
    ),
    **_each(
        "names files of prompts, and ours hold tasks. Make them with `skyvf prepare`, and set data.train_data and "
        "data.val_data",
        *("data.train_files", "data.val_files"),
    ),
    **_each("lists agents. List environments in env.mix and env.validation", "rollout.train", "rollout.validation"),
    **_each(
        "counts what validation draws, and ours is a fixed set. Size it with `skyvf prepare --num-eval N`",
        *("trainer.validation_steps", "es_manager.val.env_groups"),
    ),
    "agent_proxy.max_turn": "is a rule of the game. Set the environment's argument, such as env.args.max_turns",
    "algorithm.bi_level_gae": "is an estimator of its own here. Choose it with algo=bilevel_gae",
    "actor_train.device_mapping": "names devices, and trainer.placement.policy_num_gpus_per_node counts them. Set that",
    "actor_train.worker_cls": "names a worker, and here the loss is a function. Choose it with algo=NAME",
}


def is_foreign(key: str) -> bool:
    return any(key in table for table in (SAME, CONVERTED, IMPLIED, DIFFERENT))


def translate(layer: Values, below: Values, merge: Callable[[Values, Values], Values], notes: list[str]) -> Values:
    """One layer of config, in our keys alone. `below` is the layer under it, and `merge` lays values over others."""
    values = {key: value for key, value in layer.items() if not is_foreign(key)}
    givers = {key: key for key in values}
    meanings = {key: _meaning(key, layer[key]) for key in filter(is_foreign, layer)}
    for key, (stated, _) in meanings.items():
        for ours, value in stated.items():
            if values.get(ours, value) != value and not isinstance(value, dict):
                raise UserError(f"{givers[ours]} and {key} differ, and both are {ours} here. Set that key alone.")
            givers[ours] = key
        values = merge(values, stated)
    # At home, a general key gives way to a particular one wherever that stands.
    settled = {*values, *(SAME[key] for key in below if key in SAME)}
    implied: Values = {}
    for key, (stated, weak) in meanings.items():
        implied |= weak
        read = stated | {ours: value for ours, value in weak.items() if ours not in settled}
        values = read | values
        if parts := [ours if isinstance(item, dict) else f"{ours}={item}" for ours, item in read.items()]:
            notes.append(f"{key} is read as {', '.join(parts)}.")
    if any(layer.get(key) is False for key in _PG_CLIP_RANGE):  # Then ROLL does not read its separate bounds.
        values |= dict.fromkeys((LOW, HIGH), implied.get(LOW, ROLL_PG_CLIP))
        notes.append(f"With use_pg_clip_range=false, {LOW} and eps_clip_high are both {values[LOW]}.")
    if values.get(ESTIMATOR) == "reinforce":
        values[ESTIMATOR] = "reinforce++"
        notes.append("reinforce is read as reinforce++, which is whitened unless advantage.whiten=false.")
    return values


def _meaning(key: str, value: Any) -> tuple[Values, Values]:
    if key in DIFFERENT:
        raise UserError(f"{key} {DIFFERENT[key]}.")
    try:
        stated = {SAME[key]: value} if key in SAME else CONVERTED[key](value) if key in CONVERTED else {}
        return stated, IMPLIED[key](value) if key in IMPLIED else {}
    except (TypeError, ValueError) as error:
        raise UserError(
            f"{key} cannot be {value!r}. Give it a number, or keys and values if it is a section."
        ) from error
