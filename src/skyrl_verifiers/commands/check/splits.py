"""What the tasks say without being played: how many there are, and whether validation is apart from training."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from skyrl_verifiers.commands.check.evidence import WARNING, Finding
from skyrl_verifiers.commands.inputs.data import Silent, fitting, read_side
from skyrl_verifiers.commands.inputs.models import format_of
from skyrl_verifiers.data.folder import export_of
from skyrl_verifiers.data.identity import Overlap
from skyrl_verifiers.errors import count
from skyrl_verifiers.runs.inputs import RunInputs


@dataclass(frozen=True)
class Splits:
    train: int
    validation: int
    too_long: int
    """Tasks that are left out for their prompts."""
    overlap_removed: int
    """Training tasks that are left out for repeating a validation task."""
    same_prompt: int
    """Validation tasks that rightly begin as a training task does, and are told from it by their content."""
    same_but_for_seed: int


def splits_of(inputs: RunInputs) -> Splits:
    cfg, data = inputs.cfg, inputs.data
    chat = format_of(inputs.tokenizer, cfg)
    read = read_side(cfg, "training", cfg.data.train_data), read_side(cfg, "validation", cfg.data.val_data)
    short = [fitting(tasks, "", cfg, chat, Silent()) for tasks in read]
    manifests = filter(None, (export_of(Path(path)) for path in cfg.data.train_data))
    in_export = sum(manifest.splits.get("overlap", 0) for manifest in manifests)
    return Splits(
        train=len(data.train),
        validation=len(data.validation),
        too_long=sum(map(len, read)) - sum(map(len, short)),
        overlap_removed=in_export + len(short[0]) - len(data.train),
        same_prompt=data.overlap.same_prompt,
        same_but_for_seed=data.overlap.same_but_for_seed,
    )


def split_findings(splits: Splits) -> Iterator[Finding]:
    if not splits.validation:
        yield Finding(
            WARNING,
            "no_validation",
            "There are no validation tasks, so a run cannot show that it learned. Make some with `skyvf prepare "
            "--num-eval N`, or set data.val_data.",
        )
    if splits.too_long:
        cause = f"Training leaves out {count(splits.too_long, 'task')} with too long a prompt."
        yield Finding(WARNING, "prompts_too_long", f"{cause} Raise trainer.max_prompt_length.")
    if splits.overlap_removed:
        yield Finding(
            WARNING,
            "split_overlap",
            f"Training leaves out {count(splits.overlap_removed, 'task')} that validation also has, so the held-out "
            "reward is sound. To train on more, choose another split with `skyvf prepare --eval-split`.",
        )
    if text := Overlap(splits.validation, splits.same_prompt, splits.same_but_for_seed).about_prompts():
        yield Finding(WARNING, "same_prompt", text)
