"""Which settings work with a teacher. The keys are SkyRL's own, and so are most of the rules."""

import copy
from collections.abc import Iterator

from skyrl.train.opd import TEACHER_BACKENDS, OPDConfig, TeacherConfig, validate_opd_cfg

from skyrl_verifiers.config.functions import ADVANTAGE_KEY, is_own
from skyrl_verifiers.config.methods import BILEVEL_GAE
from skyrl_verifiers.config.schema import RunConfig
from skyrl_verifiers.errors import UserError, require_choice

TEACHER = "trainer.teacher.model"
SERVER = "trainer.teacher.server_url"
TASK_REWARD = "trainer.algorithm.opd.use_task_reward"


def has_teacher(cfg: RunConfig) -> bool:
    return bool(cfg.trainer.teacher.model)


def is_served(cfg: RunConfig) -> bool:
    """Whether the teacher is on a server of the user's. Otherwise the run's backend starts it."""
    return cfg.trainer.teacher.backend == "vllm"


def trains_on_reward(cfg: RunConfig) -> bool:
    return not has_teacher(cfg) or cfg.trainer.algorithm.opd.use_task_reward


def check(cfg: RunConfig) -> None:
    teacher = cfg.trainer.teacher
    if not has_teacher(cfg):
        if teacher != TeacherConfig() or cfg.trainer.algorithm.opd != OPDConfig():
            raise UserError(
                f"trainer.teacher.* and trainer.algorithm.opd.* do nothing without a teacher. Set {TEACHER}, or leave "
                "them out."
            )
        return
    require_choice("trainer.teacher.backend", teacher.backend, TEACHER_BACKENDS)
    if teacher.server_url and not teacher.server_url.startswith(("http://", "https://")):
        raise UserError(f"{SERVER} is not a URL. Give the server's root, such as http://localhost:8000.")
    window = teacher.inference_engine.engine_init_kwargs.get("max_model_len")
    if window is not None and not (isinstance(window, int) and window > 2):
        raise UserError(f"The teacher's engine_init_kwargs.max_model_len is {window}. Give a number of tokens.")
    _check_skyrl_rules(cfg)
    if not trains_on_reward(cfg):
        for conflict in _conflicts_without_reward(cfg):
            raise UserError(f"{conflict}, or set {TASK_REWARD}=true.")


def warnings_about(cfg: RunConfig) -> Iterator[str]:
    if not has_teacher(cfg):
        return
    if (temperature := cfg.generator.sampling_params.temperature) != 1:
        yield (
            f"The teacher is read at temperature 1, so the student learns to match it when sampled at {temperature:g}, "
            "and not at 1. Leave generator.sampling_params.temperature out."
        )
    if cfg.filter.active:
        yield f"The groups that filter={cfg.filter.name} leaves out do not learn from the teacher either."


def _check_skyrl_rules(cfg: RunConfig) -> None:
    """Run `validate_opd_cfg`, less two rules that do not hold for our trainer."""
    view = copy.deepcopy(cfg)
    # The teacher's term needs only a token's own row, and each sampled token is in one row.
    view.generator.step_wise_trajectories = False
    # It bars the losses that skip the policy's forward pass. With a teacher, we never skip it.
    view.trainer.algorithm.policy_loss_type = "regular"
    validate_opd_cfg(view)


def _conflicts_without_reward(cfg: RunConfig) -> Iterator[str]:
    algorithm = cfg.trainer.algorithm
    if algorithm.opd.kl_coef == 0:
        yield "With trainer.algorithm.opd.kl_coef=0 and no task reward, nothing is trained. Raise it"
    if cfg.filter.active:
        yield f"filter={cfg.filter.name} chooses groups by a reward that is not trained on. Set filter=none"
    if is_own(algorithm.advantage_estimator):
        yield f"{ADVANTAGE_KEY}={algorithm.advantage_estimator} would be given rewards that are all 0. Leave it out"
    if algorithm.advantage_estimator == BILEVEL_GAE:  # SkyRL itself refuses gae.
        yield f"With no reward, {BILEVEL_GAE} would train on its critic's errors. Leave it out"
    if algorithm.use_kl_in_reward:
        yield (
            "trainer.algorithm.use_kl_in_reward would be the whole reward, and its advantages could drown the "
            "teacher's. Use trainer.algorithm.use_kl_loss in its place"
        )
