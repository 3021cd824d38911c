"""The warm start on one device, with SkyRL's cross-entropy loss on the replies."""

import gc
from collections.abc import Generator, Iterator
from pathlib import Path

import torch
from skyrl.backends.skyrl_train.utils.ppo_utils import PolicyLossRegistry, PolicyLossType
from transformers import get_scheduler

from skyrl_verifiers.backends.lesson import BETAS, MAX_GRAD_NORM, WEIGHT_DECAY, Lesson, require_finite
from skyrl_verifiers.backends.local.backend import load_policy
from skyrl_verifiers.backends.local.network import LanguageModel
from skyrl_verifiers.config.schema import RunConfig
from skyrl_verifiers.types import Row

# A padded pass takes no row that is this many times as long as its shortest.
MOST_PADDING = 1.5


def imitate_locally(cfg: RunConfig, lesson: Lesson, folder: Path) -> Generator[float]:
    policy = load_policy(cfg)
    policy.set_checkpointing(cfg.trainer.gradient_checkpointing and lesson.longest_row > cfg.local.pack_tokens)
    yield from fit(policy, lesson)
    policy.export(folder)
    del policy
    gc.collect()
    torch.cuda.empty_cache()  # The run's own models are about to need the device.


def fit(policy: LanguageModel, lesson: Lesson) -> Iterator[float]:
    """Take the updates one by one, and yield each one's loss a token."""
    weights = [weight for weight in policy.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, lr=lesson.lr, betas=BETAS, weight_decay=WEIGHT_DECAY, fused=True)
    scheduler = get_scheduler("linear", optimizer, lesson.warm_up_steps, lesson.steps)
    cross_entropy = PolicyLossRegistry.get(PolicyLossType.CROSS_ENTROPY)
    policy.train()
    for step, rows in enumerate(lesson.batches(), 1):
        num_tokens, total = sum(sum(row.loss_mask) for row in rows), 0.0
        for logprobs in _trained_logprobs(policy, rows):
            loss = cross_entropy(logprobs, None, None, None)[0] / num_tokens
            loss.backward()
            total += loss.item()
        require_finite(torch.nn.utils.clip_grad_norm_(weights, MAX_GRAD_NORM).item(), step)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        yield total


def _trained_logprobs(policy: LanguageModel, rows: list[Row]) -> Iterator[torch.Tensor]:
    """The logprobs under the loss mask, a pass at a time. A tree pays only if the rows share much of their text."""
    rows = sorted(rows, key=_ids)
    trees = policy.trees([_ids(row) for row in rows])
    if not policy.sight and 3 * sum(map(len, trees)) > 2 * sum(len(_ids(row)) for row in rows):
        for part in _of_like_length(rows, policy.compute.pack_tokens):
            yield _padded_logprobs(policy, part)
        return
    for tree in trees:
        part, rows = rows[: len(tree.paths)], rows[len(tree.paths) :]
        wanted = [[place for place, bit in enumerate(row.loss_mask, len(row.prompt_ids)) if bit] for row in part]
        yield policy.score([_ids(row) for row in part], wanted, temperature=1.0, entropy=False).values


def _ids(row: Row) -> list[int]:
    return row.prompt_ids + row.response_ids


def _of_like_length(rows: list[Row], budget: int) -> Iterator[list[Row]]:
    part: list[Row] = []
    for row in sorted(rows, key=lambda row: len(_ids(row))):
        length = len(_ids(row))
        if part and (length > MOST_PADDING * len(_ids(part[0])) or length * (len(part) + 1) > budget):
            yield part
            part = []
        part.append(row)
    yield part


def _padded_logprobs(policy: LanguageModel, rows: list[Row]) -> torch.Tensor:
    width = max(len(_ids(row)) for row in rows)

    def padded(lists: list[list[int]]) -> torch.Tensor:
        # On the right, where no real token attends to it.
        return torch.tensor([items + [0] * (width - len(items)) for items in lists], device=policy.compute.device)

    ids = padded([_ids(row) for row in rows])
    trained = padded([[0] * len(row.prompt_ids) + row.loss_mask for row in rows])[:, 1:].bool()
    with policy.compute.autocast():
        logits = policy.model(input_ids=ids[:, :-1], use_cache=False).logits[trained]
    return logits.float().log_softmax(-1).gather(-1, ids[:, 1:][trained][:, None])[:, 0]
