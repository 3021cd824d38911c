"""What a teacher changes about a check's findings."""

from dataclasses import replace

from skyrl_verifiers.commands.check.evidence import NEVER_SUCCEEDS, WARNING, Finding
from skyrl_verifiers.config.resolve import require_comparison
from skyrl_verifiers.config.schema import RunConfig
from skyrl_verifiers.config.teacher import TASK_REWARD, has_teacher, trains_on_reward
from skyrl_verifiers.errors import UserError

NO_SIGNAL = ("no_signal", "constant_reward", "little_signal", NEVER_SUCCEEDS)
MISLEADING_REWARD = ("trivial_reply_wins", "trivial_reply_beats_model", "length_only")
# They are errors because a reply that is cut off earns nothing. A teacher still scores its tokens.
LIMITS = ("reply_limit", "context_limit", "turn_limit")


def given_the_teacher(found: list[Finding], cfg: RunConfig) -> list[Finding]:
    """A teacher gives a signal whatever the reward does, and a reward that is not trained on can spoil nothing."""
    if not has_teacher(cfg):
        return found
    if trains_on_reward(cfg):
        note = "That holds for the reward alone: the teacher still gives a signal."
        return [_milder(one, note) if one.code in NO_SIGNAL and _can_start(cfg) else one for one in found]
    note = f"The reward is only measured in this run, since {TASK_REWARD} is off."
    harmless = (*MISLEADING_REWARD, *(() if cfg.generator.apply_overlong_filtering else LIMITS))
    return [_milder(one, note) if one.code in harmless else one for one in found if one.code not in NO_SIGNAL]


def before_the_teachers_chats(found: list[Finding], cfg: RunConfig) -> list[Finding]:
    """A check pays no teacher, so the model that it plays is weaker than the one that RL begins with."""
    note = "This model has not yet imitated warm_start.teacher, which may be all that it lacks."
    return [_milder(one, note) if one.code in NO_SIGNAL and _can_start(cfg) else one for one in found]


def _can_start(cfg: RunConfig) -> bool:
    """If not, a finding of no signal is the run's refusal."""
    try:
        require_comparison(cfg)
    except UserError:
        return False
    return True


def _milder(finding: Finding, note: str) -> Finding:
    return replace(finding, severity=WARNING, message=f"{finding.message} {note}")
