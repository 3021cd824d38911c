"""What the tasks say without being played: how many there are, and whether validation is apart from training."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from skyrl_verifiers.check.evidence import ERROR, WARNING, Finding
from skyrl_verifiers.dataset.manifest import read_manifest
from skyrl_verifiers.reporter import Reporter
from skyrl_verifiers.rollout.chat_format import chat_format
from skyrl_verifiers.training.data import fitting, read_training, read_validation
from skyrl_verifiers.training.overlap import unlabelled
from skyrl_verifiers.training.plan import Plan
from skyrl_verifiers.training.tasks import TaskDataset
from skyrl_verifiers.worker.tasks import content_hash, without_seeds

OVERLAP = "split_overlap"
# If so many of the training prompts are unlike any other, a prompt is what a task is. In Wordle it is not.
DISTINCT = 0.9


@dataclass(frozen=True)
class Splits:
    train: int
    validation: int
    too_long: int
    """Tasks that are left out for their prompts."""
    overlap_removed: int
    """Training tasks that are left out for being validation tasks."""
    same_prompt: int
    """Validation tasks that have the prompt of a training task, where prompts tell tasks apart."""
    same_but_for_seed: int


def splits_of(plan: Plan) -> Splits:
    cfg, data = plan.cfg, plan.data
    chat = chat_format(plan.tokenizer, None, cfg.generator.chat_template_kwargs)
    read = read_training(cfg), read_validation(cfg)
    short = [fitting(tasks, "", cfg, chat, _Silent()) for tasks in read]
    manifests = filter(None, (read_manifest(Path(path).parent) for path in cfg.data.train_data))
    in_export = sum(manifest.splits.get("overlap", 0) for manifest in manifests)
    return Splits(
        train=len(data.train),
        validation=len(data.validation),
        too_long=sum(map(len, read)) - sum(map(len, short)),
        overlap_removed=in_export + len(short[0]) - len(data.train),
        same_prompt=_same_prompts(data.train, data.validation),
        same_but_for_seed=_lookalikes(data.train, data.validation),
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
        cause = f"{splits.too_long} task(s) are left out for the length of their prompts."
        yield Finding(WARNING, "prompts_too_long", f"{cause} Raise trainer.max_prompt_length.")
    if splits.overlap_removed:
        yield Finding(
            WARNING,
            OVERLAP,
            f"{splits.overlap_removed} training task(s) are also validation tasks. They are left out of training, so "
            "the held-out reward is sound. To keep them, choose another split with `skyvf prepare --eval-split`.",
        )
    if splits.same_prompt:
        yield Finding(
            ERROR if 2 * splits.same_prompt >= splits.validation else WARNING,
            OVERLAP,
            f"{splits.same_prompt} of {splits.validation} validation tasks have the very prompt of a training task. "
            "They differ in another field, so they are trained on, and the held-out reward would mislead. Take that "
            "field out of the task, or hold tasks out of one split with `skyvf prepare --eval-split`.",
        )
    elif splits.same_but_for_seed:
        yield Finding(
            WARNING,
            OVERLAP,
            f"{splits.same_but_for_seed} validation task(s) differ from a training task only by a random seed, and two "
            "seeds can give one puzzle. Store the puzzle in the task, or name other tasks with data.val_data.",
        )


class _Silent(Reporter):
    def warn(self, text: str) -> None:
        """Planning has said it."""


def _same_prompts(train: TaskDataset, validation: TaskDataset) -> int:
    """Each environment of a mix is judged alone, since only some may have prompts that tell tasks apart."""
    trained, held_out = _prompts(train), _prompts(validation)
    tasks, prompts = (
        Counter(source for source, _ in trained.values()),
        Counter(source for source, _ in set(trained.values())),
    )
    telling = {prompt for source, prompt in trained.values() if prompts[source] >= DISTINCT * tasks[source] > 1}
    return sum(prompt in telling for _, prompt in held_out.values())


def _prompts(tasks: TaskDataset) -> dict[str, tuple[str, str]]:
    """For each distinct task, its environment and a hash of its prompt."""
    rows = (
        row for batch in tasks.table.select(["data_source", "prompt"]).to_batches(4096) for row in batch.to_pylist()
    )
    return {
        task_id: (row["data_source"], content_hash(row["prompt"]))
        for task_id, row in zip(tasks.ordered_ids(), rows, strict=True)
    }


def _lookalikes(train: TaskDataset, validation: TaskDataset) -> int:
    contents = map(unlabelled, validation.tasks())
    seeded = [content_hash(bare) for content in contents if (bare := without_seeds(content)) != content]
    trained = {content_hash(without_seeds(unlabelled(task))) for task in train.tasks()} if seeded else set()
    return sum(digest in trained for digest in seeded)
