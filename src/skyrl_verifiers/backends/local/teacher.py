"""A frozen model on the policy's device, behind the interface of SkyRL's teachers."""

import asyncio
from dataclasses import dataclass

import torch
from skyrl.train.opd import TeacherLogprobClient

from skyrl_verifiers.backends.local.network import LanguageModel


@dataclass
class Reading:
    ids: list[int]
    start: int
    """The place of the first token to score."""
    logprobs: list[float] | None = None


class LocalTeacher(TeacherLogprobClient):
    def __init__(self, model: LanguageModel, max_concurrency: int) -> None:
        super().__init__(max_concurrency)
        self._model = model.requires_grad_(False).eval()
        self._waiting: list[Reading] = []
        self._turn = asyncio.Lock()

    async def _compute_logprobs(self, prompt_ids: list[int], response_ids: list[int]) -> list[float] | None:
        """Whoever has the turn scores all the rows that wait, so that a group's rows share their prompt."""
        reading = Reading(prompt_ids + response_ids, len(prompt_ids))
        self._waiting.append(reading)
        await asyncio.sleep(0)
        async with self._turn:
            if reading.logprobs is None:
                batch, self._waiting = self._waiting or [reading], []
                await asyncio.to_thread(self._score, batch)
        return reading.logprobs

    @torch.no_grad()
    def _score(self, batch: list[Reading]) -> None:
        wanted = [list(range(reading.start, len(reading.ids))) for reading in batch]
        scores = self._model.score([reading.ids for reading in batch], wanted, temperature=1.0, entropy=False)
        for reading, part in zip(batch, scores.split(list(map(len, wanted))), strict=True):
            reading.logprobs = part.values.tolist()
