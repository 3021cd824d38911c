"""Refuse a teacher whose token ids are not the student's. It would score other text than was sampled, with no error."""

from itertools import zip_longest

from transformers import PreTrainedTokenizerBase

from skyrl_verifiers.commands.inputs.models import tokenizer_at
from skyrl_verifiers.config.schema import RunConfig
from skyrl_verifiers.config.teacher import TEACHER, has_teacher, is_served
from skyrl_verifiers.errors import UserError
from skyrl_verifiers.reporter import Reporter
from skyrl_verifiers.trainer.teacher_server import served_teacher, text_of

SHOWN = 24
"""Characters of each text, around where they first differ."""


def check_teacher(cfg: RunConfig, student: PreTrainedTokenizerBase, reporter: Reporter) -> None:
    """Tokenizers are compared and not embeddings, which a family pads to different sizes."""
    if not has_teacher(cfg):
        return
    name = cfg.trainer.teacher.model
    if is_served(cfg):
        difference = _served_difference(cfg, student, reporter)
    else:
        difference = _difference(student.get_vocab(), tokenizer_at(name, cfg, TEACHER).get_vocab())
    if difference:
        raise UserError(
            f"The teacher '{name}' has other token ids than the student: {difference}. Set {TEACHER} to a model with "
            "the student's tokenizer, such as a larger one of the same family and release."
        )


def _difference(ours: dict[str, int], theirs: dict[str, int]) -> str | None:
    first = min((number for _, number in ours.items() ^ theirs.items()), default=None)
    if first is None:
        return None
    own, other = (
        next((repr(token) for token, number in vocabulary.items() if number == first), "no token")
        for vocabulary in (ours, theirs)
    )
    return f"id {first} is {own} to the student and {other} to the teacher"


def _served_difference(cfg: RunConfig, student: PreTrainedTokenizerBase, reporter: Reporter) -> str | None:
    """A server does not give its vocabulary away, but it does turn any ids into text."""
    teacher = cfg.trainer.teacher
    client, _ = served_teacher(teacher)
    url, seconds = client.server_url, teacher.request_timeout_s
    ids = sorted(student.get_vocab().values())
    served = text_of(url, teacher.model, ids, seconds)
    if served is None:
        reporter.warn(
            f"The server at {url} does not answer /detokenize, so the teacher's token ids are not checked. Unless it "
            "has the student's tokenizer, the student learns nonsense."
        )
        return None
    # Equal tokenizers may be set to tidy up spaces differently.
    ours, theirs = (text.replace(" ", "") for text in (str(student.decode(ids)), served))
    if ours != theirs:
        first = next(place for place, (one, other) in enumerate(zip_longest(ours, theirs)) if one != other)
        start = max(0, first - SHOWN // 3)
        own, other = (text[start : start + SHOWN] for text in (ours, theirs))
        return f"the same ids read {own!r} to the student and {other!r} to the teacher"
    if extra := text_of(url, teacher.model, [ids[-1] + 1], seconds):
        return f"id {ids[-1] + 1} is no token to the student and {extra[:SHOWN]!r} to the teacher"
    return None
