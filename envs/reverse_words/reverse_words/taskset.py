"""Say a few words in reverse order: small enough for a 135M model to learn on a laptop."""

import math
import random
import re
from collections.abc import Iterator, Sequence

import verifiers.v1 as vf
from pydantic import Field

WORDS = (
    "apple bird boat book bread chair cloud coat desk door fire fish frog gold grass hand hill horse house key "
    "king lake lamp leaf milk moon rain ring river road rock salt sand ship snow star stone train tree wind"
)
VOCABULARY = tuple(WORDS.split())


def words_in(text: str) -> list[str]:
    """The words of a reply. Case and punctuation do not count."""
    return re.findall(r"[^\W_]+", text.lower())


def right_prefix(reply: Sequence[str], answer: Sequence[str]) -> float:
    """The share of `answer` that `reply` gets right before its first mistake.

    Paying for each right position would give a copy of the input a third of the reward, as the middle word stays
    in place. Models settle for that.
    """
    right = 0
    while right < min(len(reply), len(answer)) and reply[right] == answer[right]:
        right += 1
    return right / len(answer)


class ReverseWordsData(vf.TaskData):
    answer: str


class ReverseWordsTask(vf.Task[ReverseWordsData]):
    @vf.reward(weight=1.0)
    async def right_words(self, trace: vf.Trace) -> float:
        return right_prefix(words_in(trace.last_reply), self.data.answer.split())

    @vf.reward(weight=-0.1)
    async def wrong_length(self, trace: vf.Trace) -> float:
        return float(len(words_in(trace.last_reply)) != len(self.data.answer.split()))

    @vf.metric
    async def success(self, trace: vf.Trace) -> float:
        return float(words_in(trace.last_reply) == self.data.answer.split())


class ReverseWordsConfig(vf.TasksetConfig):
    num_words: int = Field(3, ge=2, le=10)
    """Words in each task."""
    num_tasks: int = Field(640, ge=1, le=1_000_000)
    """Distinct tasks to make, or as many as exist."""
    seed: int = 0


class ReverseWordsTaskset(vf.Taskset[ReverseWordsTask, ReverseWordsConfig]):
    def load(self) -> Iterator[ReverseWordsTask]:
        config = self.config
        rng = random.Random(config.seed)
        seen: set[tuple[str, ...]] = set()
        while len(seen) < min(config.num_tasks, math.perm(len(VOCABULARY), config.num_words)):
            words = tuple(rng.sample(VOCABULARY, config.num_words))
            if words in seen:
                continue
            seen.add(words)
            data = ReverseWordsData(
                system_prompt="Answer briefly.",
                prompt=f"Reverse the order: {' '.join(words)}",
                answer=" ".join(reversed(words)),
            )
            yield ReverseWordsTask(data, config.task)
