"""Keep validation tasks out of a warm start, whatever they are called in its source.

A chat from elsewhere may put other instructions around a question, or leave the environment's own out. So it is
searched for the words of each validation task, and for those words without what all tasks begin and end with.
"""

import os.path
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

from skyrl_verifiers.commands.warm_start.chats import Demonstration
from skyrl_verifiers.data.identity import is_blank, prompt_hash
from skyrl_verifiers.data.tasks import TaskDataset
from skyrl_verifiers.types import Message

Words = tuple[str, ...]
# Thai, Japanese and Chinese put no spaces between words, so there each character counts as one.
WORD = re.compile(r"[^\W\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff]+|\S")
SENTENCE_ENDS = frozenset(".:?!\u3002\uff1a\uff1f\uff01")
# A shorter question occurs in other texts by chance, so it counts only as a whole message.
FEWEST_WORDS = 5


def without_validation(
    demonstrations: list[Demonstration], train: TaskDataset, validation: TaskDataset, openings: list[list[Message]]
) -> list[Demonstration]:
    """`openings` are the first messages of the validation tasks whose stored prompts are blank."""
    prompts, held_out = list(train.prompts()), [*validation.prompts(), *openings]
    theirs, ours = _by_source(validation), _by_source(train)
    parts = [*((own, ours.get(source, [])) for source, own in theirs.items()), (openings, [])]
    shared = {_words(message) for prompt in prompts for message in prompt}
    questions = Questions(words for own, peers in parts for words in _telling(own, peers, shared))
    by_id = dict(zip(train.ordered_ids(), prompts, strict=True))
    lengths = sorted({len(prompt) for prompt in prompts})
    only_in_training = set(map(prompt_hash, prompts)) - set(map(prompt_hash, held_out))

    def plays_training_task(one: Demonstration) -> bool:
        """Only the id tells apart the tasks that share a prompt, as in a game with a hidden word."""
        prompt = by_id.get(one.task_id or "")
        if prompt is None:
            return False
        return is_blank(prompt) or prompt_hash(one.chat.messages[: len(prompt)]) == prompt_hash(prompt)

    def shows_validation_task(one: Demonstration) -> bool:
        messages = one.chat.messages
        # The run has already told its own prompts from the validation tasks.
        known = max((length for length in lengths if prompt_hash(messages[:length]) in only_in_training), default=0)
        return any(questions.occur_in(_words(message)) for message in messages[known:])

    safe = {one.task_id for one in demonstrations if plays_training_task(one)}
    # The other branches of an episode need not repeat its prompt.
    shown = [one for one in demonstrations if one.task_id not in safe and shows_validation_task(one)]
    places, ids = {one.place for one in shown}, validation.task_ids()
    return [one for one in demonstrations if one.place not in places and one.task_id not in ids]


class Questions:
    """Runs of words, indexed by how they begin."""

    def __init__(self, questions: Iterable[Words]) -> None:
        self._all = set(filter(None, questions))
        self._lengths: dict[Words, set[int]] = defaultdict(set)
        for question in self._all:
            if len(question) >= FEWEST_WORDS:
                self._lengths[question[:FEWEST_WORDS]].add(len(question))

    def occur_in(self, words: Words) -> bool:
        return words in self._all or any(
            words[start : start + length] in self._all
            for start in range(len(words))
            for length in self._lengths.get(words[start : start + FEWEST_WORDS], ())
        )


def _by_source(tasks: TaskDataset) -> dict[str, list[list[Message]]]:
    """Each environment of a mix has instructions of its own."""
    found = defaultdict(list)
    for source, prompt in zip(tasks.table["data_source"].to_pylist(), tasks.prompts(), strict=True):
        found[source].append(prompt)
    return found


def _telling(held_out: list[list[Message]], train: list[list[Message]], shared: set[Words]) -> Iterator[Words]:
    """What each validation task says that no training task does. If there is nothing, then its last message."""
    lasts = [_words(prompt[-1]) for prompt in (*held_out, *train) if not is_blank(prompt)]
    head, tail = _common_start(lasts), _common_start([words[::-1] for words in lasts])
    # Questions may all begin and end alike too, as with "What is" and "?". So they are also cut at whole sentences.
    start = max((place + 1 for place, word in enumerate(head) if word in SENTENCE_ENDS), default=0)
    end = max((place for place, word in enumerate(tail) if word in SENTENCE_ENDS), default=0)
    for prompt in held_out:
        if is_blank(prompt):
            continue
        last = _words(prompt[-1])
        own = [
            words for message in prompt if message["role"] != "assistant" and (words := _words(message)) not in shared
        ]
        yield from own or [last]
        if last in own:
            yield last[len(head) : len(last) - len(tail)]
            yield last[start : len(last) - end]


def _common_start(texts: list[Words]) -> Words:
    return tuple(os.path.commonprefix(texts))  # noqa: RUF071 - These are not paths.


def _words(message: Message) -> Words:
    return tuple(WORD.findall(message["content"].casefold()))
