"""From settings to the config that SkyRL runs with, refusing what cannot work before any model loads."""

import copy
import traceback
from dataclasses import asdict
from itertools import product

import yaml
from skyrl.train.config.config import build_nested_dataclass
from skyrl.train.utils.utils import validate_cfg

from skyrl_verifiers.config import gpu, local, method_rules, narrowing, placement, teacher
from skyrl_verifiers.config.derive import PROCESSED_LOGPROBS, derive
from skyrl_verifiers.config.functions import is_own
from skyrl_verifiers.config.keys import default_values, nest
from skyrl_verifiers.config.methods import CRITIC_ESTIMATORS, TURN_ESTIMATORS
from skyrl_verifiers.config.mix import MIX, VALIDATION, members
from skyrl_verifiers.config.schema import RunConfig
from skyrl_verifiers.config.settings import MICRO_ROWS, SPELT_OUT, Settings
from skyrl_verifiers.errors import UserError, require_choice, require_positive
from skyrl_verifiers.secrets import embedded_secrets, named_texts, secrets_among
from skyrl_verifiers.worker.keys import check_no_keys

LOGGERS = ("console", "tensorboard", "wandb", "mlflow", "swanlab")
# The others of transformers need arguments that SkyRL's config has no keys for.
SCHEDULERS = (
    "constant",
    "constant_with_warmup",
    "linear",
    "cosine",
    "cosine_with_restarts",
    "polynomial",
    "inverse_sqrt",
)
# Keys of SkyRL's that must stay off, and why.
UNSUPPORTED = {
    "generator.merge_stepwise_output": "Turns are always merged where their tokens allow it",
    "trainer.algorithm.enable_score_centering": "The local backend and our own losses do not have score centering",
    "trainer.grafana_annotations.enabled": "Only SkyRL's own entry point writes to Grafana",
}

POSITIVE = (
    *(f"trainer.{name}" for name in ("epochs", "update_epochs_per_batch", "max_prompt_length")),
    *(f"trainer.{name}_batch_size" for name in ("train", "eval", "policy_mini", "critic_mini")),
    *(f"trainer.micro_{name}_batch_size_per_gpu" for name in ("train", "forward")),
    *(f"generator.{name}" for name in ("n_samples_per_prompt", "eval_n_samples_per_prompt", "max_input_length")),
    *(f"generator.{phase}sampling_params.max_generate_length" for phase in ("", "eval_")),
    "generator.sampling_params.temperature",
    "generator.inference_engine.max_num_seqs",
    "trainer.algorithm.temperature",
    "local.pack_tokens",
    "local.cache_tokens",
    "gpu.memory_gib",
    *(
        f"trainer.placement.{role}_num_{unit}"
        for role in ("policy", "ref", "critic")
        for unit in ("nodes", "gpus_per_node")
    ),
    *(f"trainer.{role}.sequence_parallel_size" for role in ("policy", "ref", "critic")),
    *(
        f"trainer.{role}.megatron_config.{kind}_parallel_size"
        for role in ("policy", "ref")
        for kind in ("tensor_model", "pipeline_model", "context")
    ),
    *(
        f"{engine}.{name}"
        for engine in ("generator.inference_engine", placement.TEACHER_ENGINE)
        for name in ("num_engines", "tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size")
    ),
    "trainer.teacher.request_timeout_s",
)


def resolve(settings: Settings) -> RunConfig:
    require_positive("", **{key: settings.values.get(key) for key in POSITIVE})
    if (steps := settings.values.get("trainer.max_training_steps") or 0) < 0:
        raise UserError(f"trainer.max_training_steps is {steps}. Give a positive number, or 0 for a warm start alone.")
    for key, reason in UNSUPPORTED.items():
        if settings.values.get(key):
            raise UserError(f"{reason}. Leave {key} off.")
    try:
        on_gpus = settings.values.get("backend") == "gpu"
        cfg = build_nested_dataclass(RunConfig, nest(derive(settings) | ({} if on_gpus else local.FIXED)))
        _check_own_rules(cfg)
        _check_no_secrets(settings, cfg)
        _check_optimizers(cfg)
        teacher.check(cfg)
        method_rules.check(cfg)
        (gpu if on_gpus else local).check(cfg)
        _check_skyrl_rules(cfg)
    except UserError:
        raise
    except (AssertionError, ValueError, TypeError, NotImplementedError) as error:
        # Some of SkyRL's checks are bare assertions, and then the line that failed is all there is to show.
        cause = str(error) or traceback.extract_tb(error.__traceback__)[-1].line
        raise UserError(f"SkyRL refuses this config: {cause}. Change the keys that it names.") from error
    return cfg


def unused_keys(settings: Settings) -> list[str]:
    """Keys that the user set and that mean nothing on the run's backend."""
    backend = gpu if settings.values.get("backend") == "gpu" else local
    keys = sorted(filter(backend.is_unused, settings.chosen))
    if len(settings.chosen) < SPELT_OUT:
        return keys
    # A saved config names them all, and then only the changed ones are of interest.
    return [key for key in keys if settings.values[key] != default_values().get(key)]


def as_yaml(cfg: RunConfig) -> str:
    tree = asdict(cfg)
    # Until a run starts, the files of listed environments are unknown, and an empty list would mean that it has none.
    if not cfg.data.train_data:
        del tree["data"]["train_data"]
    if not cfg.data.val_data and (cfg.env.validation or not cfg.data.train_data):
        del tree["data"]["val_data"]
    if cfg.env.mix:
        tree["env"]["data_dir"] = None
    return yaml.safe_dump(tree, sort_keys=False, allow_unicode=True)


def logger_names(cfg: RunConfig) -> list[str]:
    given = cfg.trainer.logger
    return list(dict.fromkeys(name.strip() for name in (given.split(",") if isinstance(given, str) else given)))


def require_comparison(cfg: RunConfig) -> None:
    """Only training needs this of a config."""
    estimator = cfg.trainer.algorithm.advantage_estimator
    compares = method_rules.compares_samples(estimator) and teacher.trains_on_reward(cfg)
    if compares and cfg.generator.n_samples_per_prompt == 1:
        raise UserError(
            f"{estimator} compares the samples of a task, and generator.n_samples_per_prompt=1 gives it nothing to "
            "compare. Raise that, or set trainer.algorithm.advantage_estimator to gae or reinforce++, which work "
            "with one."
        )


def warnings_about(cfg: RunConfig, chosen: frozenset[str]) -> list[str]:
    """Settings that run, but probably do not train what the user thinks."""
    sampling, algorithm = cfg.generator.sampling_params, cfg.trainer.algorithm
    found = list(narrowing.warnings_about(cfg))
    if algorithm.temperature != sampling.temperature:
        found.append("trainer.algorithm.temperature differs from the sampling temperature, which biases the gradient.")
    mode = cfg.generator.inference_engine.engine_init_kwargs.get("logprobs_mode", PROCESSED_LOGPROBS)
    elsewhere = cfg.backend == "gpu" and not placement.has_own_engines(placement.reading(cfg))
    if (sampling.temperature != 1 or algorithm.enable_sample_support_replay) and (
        elsewhere or mode != PROCESSED_LOGPROBS
    ):
        found.append(
            "Unless the engines run with logprobs_mode=processed_logprobs, their logprobs ignore the temperature "
            "and top_k, which biases every ratio against them."
        )
    if cfg.trainer.max_tokens_per_microbatch > 0 and len(chosen) < SPELT_OUT and MICRO_ROWS & chosen:
        found.append("Micro-batches are sized by trainer.max_tokens_per_microbatch. To count rows, set that to -1.")
    if cfg.generator.max_turns != 1:
        found.append("generator.max_turns serves SkyRL's own gym and is not used. To cap turns, set rollout.max_turns.")
    return [*found, *teacher.warnings_about(cfg), *method_rules.warnings_about(cfg, chosen)]


def _check_own_rules(cfg: RunConfig) -> None:
    algorithm = cfg.trainer.algorithm
    if cfg.backend == "gpu" and cfg.judge.is_local and cfg.judge.device == "auto":
        raise UserError(
            "judge.model would be loaded on a GPU that training needs. Serve it with vLLM and set judge.base_url, or "
            "set judge.device to cpu or to a GPU that training does not use."
        )
    members(VALIDATION, cfg.env.validation)
    if members(MIX, cfg.env.mix) and (cfg.env.id or cfg.env.args):
        raise UserError(
            "env.mix names the environments and their arguments itself. Leave ENV_ID, env.id and env.args out, or "
            "set env.mix=[]."
        )
    for name in logger_names(cfg):
        require_choice("trainer.logger", name, LOGGERS)
    if not cfg.trainer.policy.model.path:
        raise UserError("trainer.policy.model.path is empty. Give a Hugging Face model's name, or a folder.")
    if cfg.trainer.resume_mode not in (None, "none") or cfg.trainer.resume_path:
        raise UserError(
            "Leave trainer.resume_mode and resume_path unset, and resume with `skyvf train --resume RUN_DIR`."
        )
    resampling = algorithm.dynamic_sampling.type
    if resampling not in (None, "filter"):
        raise UserError(
            f"trainer.algorithm.dynamic_sampling.type={resampling} cannot work here: SkyRL can train only with "
            "'filter'."
        )
    if algorithm.loss_reduction == "token_mean_legacy" and cfg.trainer.micro_train_batch_size_per_gpu > 1:
        raise UserError(
            "trainer.algorithm.loss_reduction=token_mean_legacy gives no gradient to a micro-batch that a failed "
            "episode has left short. Use token_mean, or set trainer.micro_train_batch_size_per_gpu=1."
        )
    require_choice("trainer.algorithm.kl_estimator_type", algorithm.kl_estimator_type, ("k1", "k2", "k3", "abs"))
    require_choice("trainer.algorithm.kl_ctrl.type", algorithm.kl_ctrl.type, ("fixed", "adaptive"))


def _check_no_secrets(settings: Settings, cfg: RunConfig) -> None:
    check_no_keys(cfg.env.args)
    engines = cfg.generator.inference_engine, cfg.trainer.teacher.inference_engine
    for engine, kind in product(engines, ("engine", "prefill", "decode", "router")):
        for name, text in named_texts(getattr(engine, f"{kind}_init_kwargs")):
            if secrets_among({name: text}):
                raise UserError(
                    f"The engine's argument '{name}' holds a key, which would be written to the run folder. Leave it "
                    "out. For a gated model, export HF_TOKEN."
                )
    for key, text in named_texts(settings.values):
        if embedded_secrets(text):
            raise UserError(
                f"{key} holds a key or a password, which would be written to the run folder. Leave that out."
            )


def _check_optimizers(cfg: RunConfig) -> None:
    for role in ("policy", "critic"):
        optimizer = getattr(cfg.trainer, role).optimizer_config
        if (cfg.backend, cfg.trainer.strategy) != ("gpu", "megatron"):
            require_choice(f"trainer.{role}.optimizer_config.scheduler", optimizer.scheduler, SCHEDULERS)
        betas_fit = len(optimizer.adam_betas) == 2 and all(0 <= beta < 1 for beta in optimizer.adam_betas)
        if min(optimizer.lr, optimizer.weight_decay, optimizer.num_warmup_steps) < 0 or not betas_fit:
            raise UserError(
                f"In trainer.{role}.optimizer_config, lr, weight_decay and num_warmup_steps must not be negative, and "
                "adam_betas must be two numbers from 0 up to 1."
            )


def _check_skyrl_rules(cfg: RunConfig) -> None:
    """Run `validate_cfg`, less its rules for parts of SkyRL that we do not use. It also fills in a few keys."""
    trainer, generator = copy.copy(cfg.trainer), copy.copy(cfg.generator)
    trainer.logger = "console"  # It knows of one logger only, and would ask for W&B's key even in a dry run.
    trainer.max_training_steps = trainer.max_training_steps or None  # A run of no steps never enters its loop.
    generator.max_turns = 2  # With one turn it insists that an input be no longer than a prompt.
    # It bars that mode for gae and reinforce++, which we compute, and for token_mean_legacy, which we hold to one row.
    generator.step_wise_trajectories = False
    if cfg.algo.is_loss:  # Ours is not in its registry until a run starts.
        trainer.algorithm = copy.copy(trainer.algorithm)
        trainer.algorithm.policy_loss_type = "regular"
    estimator = trainer.algorithm.advantage_estimator
    if is_own(estimator) or estimator in TURN_ESTIMATORS:
        trainer.algorithm = copy.copy(trainer.algorithm)
        trainer.algorithm.advantage_estimator = "gae" if estimator in CRITIC_ESTIMATORS else "grpo"
    view = copy.copy(cfg)
    view.trainer, view.generator = trainer, generator
    if cfg.backend != "gpu":
        local.as_one_device(view)
    validate_cfg(view)
    if cfg.backend == "gpu":
        cfg.trainer.strategy = trainer.strategy  # It translates an old name.
