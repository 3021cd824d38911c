"""On-policy distillation: the teacher reads the student's rows, and SkyRL's term joins their advantages.

SkyRL's `OPDTrainer` is not used itself, since it lays out every row that was played, and we leave some out.
"""

import asyncio
import math
from dataclasses import replace

from skyrl.backends.skyrl_train.training_batch import TrainingInputBatch
from skyrl.train.generators.base import GeneratorOutput
from skyrl.train.opd import TEACHER_LOGPROBS_KEY, TeacherLogprobClient, apply_opd_to_advantages, pad_teacher_logprobs

from skyrl_verifiers.config.teacher import TEACHER
from skyrl_verifiers.errors import RunError, describe
from skyrl_verifiers.reporter import Reporter
from skyrl_verifiers.rollout.engine import LOGPROB_FLOOR
from skyrl_verifiers.runs.teacher_kl import HELD_OUT_KL, HELD_OUT_KL_ERROR, HELD_OUT_UNREAD, token_mean
from skyrl_verifiers.trainer.batch import Batch
from skyrl_verifiers.types import Episode, Row

UNREAD = math.nan
"""In place of a logprob that the teacher was not asked for. SkyRL's client lets no real NaN through."""
UNREAD_SHARE = "opd/unread_share"
LONGER_WINDOW = f"Give the teacher a larger max_model_len, choose another {TEACHER}, or shorten the episodes."


class Teacher:
    """`longest` is the most tokens that it reads of a row, if that is known. The tokenizer has `num_ids` ids."""

    def __init__(self, client: TeacherLogprobClient, longest: int | None, num_ids: int, reporter: Reporter) -> None:
        self.client, self._longest, self._num_ids, self._reporter = client, longest, num_ids, reporter
        self._warned = False

    async def annotate(self, output: GeneratorOutput) -> None:
        """Add the teacher's logprobs as one more list of the rows, so that they go wherever their row goes."""
        columns = (output[key] for key in ("prompt_token_ids", "response_ids", "loss_masks", "rollout_logprobs"))
        output[TEACHER_LOGPROBS_KEY] = await self._read_all([Row(*row) for row in zip(*columns, strict=True)])

    async def held_out_metrics(self, episodes: list[Episode]) -> dict[str, float]:
        """The mean, over sampled tokens, of the sampler's logprob less the teacher's."""
        rows = [(episode.task, row) for episode in episodes for part in episode.trajectories for row in part.rows]
        gaps: dict[object, list[float]] = {task: [] for task, _ in rows}
        for (task, row), theirs in zip(rows, await self._read_all([row for _, row in rows]), strict=True):
            tokens = zip(row.logprobs, theirs, row.loss_mask, strict=True)
            gaps[task] += [ours - other for ours, other, sampled in tokens if sampled and not math.isnan(other)]
        if not (read := [values for values in gaps.values() if values]):
            return {}
        mean, error = token_mean(read)
        unread = 1 - sum(map(len, read)) / sum(sum(row.loss_mask) for _, row in rows)
        return {HELD_OUT_KL: mean, HELD_OUT_UNREAD: unread} | ({} if error is None else {HELD_OUT_KL_ERROR: error})

    async def _read_all(self, rows: list[Row]) -> list[list[float]]:
        try:
            async with asyncio.TaskGroup() as group:
                readings = [group.create_task(self._read(row)) for row in rows]
        except ExceptionGroup as errors:
            cause = describe(errors.exceptions[0])[:1000].rstrip(".")
            raise RunError(f"The teacher failed, so the run stops. {cause}.") from errors
        return [reading.result() for reading in readings]

    async def _read(self, row: Row) -> list[float]:
        """A token's logprob depends only on those before it, so the part of a row that can be read is read exactly."""
        ids, start = row.prompt_ids + row.response_ids, len(row.prompt_ids)
        # Models of one family pad their embeddings to different sizes, so the teacher may lack an id of no token.
        end = next((place for place, token in enumerate(ids) if token >= self._num_ids), len(ids))
        if self._longest is not None and end > self._longest and any(row.loss_mask):
            end = self._longest
            self._warn_once(len(ids))
        mask = row.loss_mask[: max(0, end - start)]
        logprobs = await self.client.compute_logprobs(row.prompt_ids, ids[start:end]) if any(mask) else []
        if any(sampled and value <= LOGPROB_FLOOR for value, sampled in zip(logprobs, mask, strict=False)):
            raise RuntimeError("It gave a sampled token a logprob of minus infinity.")
        return logprobs + [UNREAD] * (len(row.response_ids) - len(logprobs))

    def _warn_once(self, length: int) -> None:
        if not self._warned:
            self._warned = True
            self._reporter.warn(
                f"A row has {length:,} tokens, and the teacher reads only {self._longest:,}. Later tokens do not learn "
                f"from it, and {UNREAD_SHARE} counts them. {LONGER_WINDOW}"
            )


def without_rewards(batch: Batch) -> Batch:
    """For a run that only measures the task's reward. The scores go too, since TOPR weighs episodes by them."""
    zeros = [[0.0] * len(row) for row in batch.token_rewards]
    return replace(batch, scores=[0.0] * len(batch.scores), token_rewards=zeros)


def lay_out_logprobs(data: TrainingInputBatch, output: GeneratorOutput) -> None:
    """`output` has the rows that `data` was made of."""
    padding = data.metadata.get("pad_size", 0)
    data[TEACHER_LOGPROBS_KEY] = pad_teacher_logprobs(output[TEACHER_LOGPROBS_KEY], data["response_mask"], padding)


def add_teacher_term(data: TrainingInputBatch, coefficient: float) -> dict[str, float]:
    """It comes after the estimator and any whitening, which would otherwise centre it away. Returns the metrics."""
    theirs, trained = data.pop(TEACHER_LOGPROBS_KEY), data["loss_mask"] > 0
    read = trained & ~theirs.isnan()
    if trained.any() and not read.any():
        raise RunError(f"The teacher could read none of this step's sampled tokens. {LONGER_WINDOW}")
    data["advantages"], metrics = apply_opd_to_advantages(
        data["advantages"], data["action_log_probs"], theirs, read, coefficient
    )
    return metrics | {UNREAD_SHARE: 1 - (read.sum() / trained.sum()).item()} if trained.any() else {}
