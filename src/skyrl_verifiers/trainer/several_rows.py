"""What SkyRL's step-wise mode leaves to us when an episode has several rows. None of it changes an episode of one."""

from collections.abc import Iterable, Sequence
from typing import Any

from skyrl.train.generators.base import GeneratorOutput
from skyrl.train.generators.utils import slice_generator_output
from skyrl.train.utils.trajectory_logging import TrajectoryLogger
from torch import Tensor

from skyrl_verifiers.algorithms.advantages import TOKEN_ESTIMATORS
from skyrl_verifiers.algorithms.groups import spreads
from skyrl_verifiers.config.schema import RunConfig
from skyrl_verifiers.errors import UserError
from skyrl_verifiers.rollout.output import FORKED, why_several_rows
from skyrl_verifiers.trainer.batch import spans_of_groups
from skyrl_verifiers.types import Episode


def check_forks(episodes: Iterable[Episode], cfg: RunConfig) -> None:
    """Of episodes to train on. Several agents are no fork, as each has its own row and its own reward."""
    estimator = cfg.trainer.algorithm.advantage_estimator
    if estimator not in TOKEN_ESTIMATORS:
        return
    for episode in episodes:
        if any(len(trajectory.rows) > 1 for trajectory in episode.trajectories):
            append = (
                "" if cfg.rollout.append_only else " If the chat template is the cause, set rollout.append_only=true."
            )
            raise UserError(
                f"An episode of {episode.data_source} {FORKED}, and {estimator} cannot pass a reward from one row to "
                "another. Set trainer.algorithm.advantage_estimator to grpo or rloo, with "
                f"generator.n_samples_per_prompt above 1.{append}"
            )


def about_rows(episodes: Iterable[Episode]) -> str | None:
    for episode in episodes:
        if cause := why_several_rows(episode):
            return (
                f"An episode of {episode.data_source} {cause}. Such episodes are trained as several rows, in SkyRL's "
                "step-wise mode, and each sampled token is still trained once."
            )
    return None


def rows_to_sample_from(episodes: list[Episode], uids: list[str]) -> list[int]:
    """Less the groups of several-row episodes in which no agent's rewards differ.

    SkyRL's dynamic sampling compares rows, so it would take a difference between two agents for signal.
    """
    differing = {group for group, spread in spreads(episodes).items() if spread.std > 0}
    alike = {episode.group for episode in episodes if why_several_rows(episode)} - differing
    return [row for row, uid in enumerate(uids) if uid not in alike]


def first_groups(output: GeneratorOutput, uids: list[str], number: int) -> tuple[GeneratorOutput, list[str]]:
    """SkyRL's dynamic sampling cuts what it has collected after so many rows, which may be inside an episode."""
    _, end = spans_of_groups(uids, number)[0]
    return slice_generator_output(output, list(range(end))), uids[:end]


def gather_penalties(penalised: Tensor, plain: Tensor, is_last_step: Sequence[bool]) -> None:
    """SkyRL reads only an episode's last row for its reward, so that row also takes the KL penalties of the others."""
    first = 0
    for row, last in enumerate(is_last_step):
        if last:
            penalised[row, -1] += (penalised[first:row] - plain[first:row]).sum()
            first = row + 1


class RowLogger(TrajectoryLogger):
    """For W&B's samples. SkyRL takes a row for a turn, and pairs the nth row with the nth episode's prompt."""

    def log(self, *, prompts: list[Any], generator_output: GeneratorOutput, **others: Any) -> None:
        shown = generator_output["prompt_token_ids"]
        if len(prompts) != len(shown) and others["num_samples"] > 0:
            prompts = others["tokenizer"].batch_decode(shown)
        super().log(prompts=prompts, generator_output=generator_output, **others | {"num_turns_list": None})
