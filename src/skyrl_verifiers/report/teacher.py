"""What a run with a teacher adds to the words about its held-out reward."""

from skyrl_verifiers.errors import UserError, count
from skyrl_verifiers.report.sizes import Record
from skyrl_verifiers.runs.folder import RunFolder
from skyrl_verifiers.runs.teacher_kl import KlChange, kl_change


def with_teacher(found: list[Record], run: RunFolder) -> list[Record]:
    """The first answer also tells of the KL. If only that was trained, it gets a `headline` for the whole run."""
    try:
        change = kl_change(run.read_metrics())
    except UserError:  # The page says which lines cannot be read.
        change = None
    if change is None or not found:
        return found
    first, *others = found
    if change.rewarded:
        return [first | {"sentence": f"{first['sentence']} {_sentence(change)}"}, *others]
    sentence = f"{_sentence(change)} The reward was only measured, and not trained on. {first['sentence']}"
    return [first | {"sentence": sentence, "headline": _headline(change)}, *others]


def _sentence(change: KlChange) -> str:
    verb = "went" if change.could_be_noise else "fell" if change.after < change.before else "rose"
    return (
        f"Over all held-out tasks, the KL to the teacher {verb} from {change.before:.3g} to {change.after:.3g} a token "
        f"in {count(change.step, 'step')}, which {'could' if change.could_be_noise else 'is unlikely to'} be noise."
    )


def _headline(change: KlChange) -> str:
    if change.could_be_noise:
        return "The change in the model's distance from its teacher could be noise."
    return f"The model {'came closer to' if change.after < change.before else 'moved away from'} its teacher."
