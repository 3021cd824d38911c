"""What a run's validation tasks have in common with its training tasks, and how every command says so."""

from dataclasses import dataclass

from skyrl_verifiers.errors import UserError
from skyrl_verifiers.runs.folder import RunFolder


@dataclass(frozen=True)
class Overlap:
    """Counts of validation tasks."""

    validation: int = 0
    same_prompt: int = 0
    """Those that rightly begin as a training task does, and are told from it by their content."""
    same_but_for_seed: int = 0
    """Those among them whose content differs by a random seed alone."""
    trained_on: int = 0
    """Those that repeat a training task. Only a resumed run that an earlier release began can have any."""

    def about_prompts(self) -> str | None:
        if not self.same_prompt:
            return None
        text = (
            f"{self.same_prompt} of {self.validation} validation tasks have the same prompt as a training task. Many "
            "different tasks begin with that prompt, as in a game with a hidden word, so they were split by their "
            "content."
        )
        if self.same_but_for_seed:
            text += f" For {self.same_but_for_seed} of them, that content differs only by a random seed."
        return text

    def about_repeats(self) -> str | None:
        if not self.trained_on:
            return None
        return (
            f"{self.trained_on} of {self.validation} validation tasks repeat a training task, so the held-out reward "
            "is too high. This run keeps the tasks that it began with. A new run leaves the repeats out."
        )


def overlap_of(run: RunFolder) -> Overlap:
    """Nothing is known of a run that has no such record."""
    try:
        return Overlap(**run.read_start()["overlap"])
    except (UserError, KeyError, TypeError):
        return Overlap()
