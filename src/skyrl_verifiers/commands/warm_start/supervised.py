"""Teach a model to imitate chats, with SkyRL's cross-entropy loss on the replies."""

from collections.abc import Iterator
from random import Random

import torch
from skyrl.backends.skyrl_train.utils.ppo_utils import PolicyLossRegistry, PolicyLossType
from transformers import get_scheduler

from skyrl_verifiers.backends.local.network import LanguageModel
from skyrl_verifiers.config.warm_start import WarmStartOptions
from skyrl_verifiers.errors import RunError
from skyrl_verifiers.rollout.chat.format import ChatFormat
from skyrl_verifiers.rollout.rows import turns_to_rows
from skyrl_verifiers.types import Message, Row, Turn

WARM_UP_SHARE, BETAS, MAX_GRAD_NORM = 0.05, (0.9, 0.98), 1.0
# A padded pass takes no row that is this many times as long as its shortest.
MOST_PADDING = 1.5


def chat_rows(chat: ChatFormat, messages: list[Message], append_only: bool, max_turns: int | None = None) -> list[Row]:
    """The rows that a chat would get if the policy had sampled its replies through the gateway."""
    turns: list[Turn] = []
    known = 0
    replies = [(index, message) for index, message in enumerate(messages) if message["role"] == "assistant"]
    for index, message in replies[:max_turns]:
        prompt = None
        if turns and append_only:
            prompt = chat.extend(turns[-1], messages[:known], messages[known:index], None)
        ids = chat.reply_ids(message["content"])
        turns.append(Turn.of(prompt or chat.render(messages[:index], None), ids, [0.0] * len(ids), "stop"))
        known = index + 1
    return turns_to_rows(turns)


def fit(policy: LanguageModel, episodes: list[list[Row]], options: WarmStartOptions, seed: int) -> Iterator[float]:
    """Take the updates one by one, and yield each one's loss a token."""
    weights = [weight for weight in policy.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, lr=options.lr, betas=BETAS, fused=True)
    scheduler = get_scheduler("linear", optimizer, int(WARM_UP_SHARE * options.steps), options.steps)
    cross_entropy = PolicyLossRegistry.get(PolicyLossType.CROSS_ENTROPY)
    order = _epochs(episodes, Random(seed))
    policy.train()
    for step in range(1, options.steps + 1):
        rows = [row for _ in range(options.batch_size) for row in next(order)]
        num_tokens, total = sum(sum(row.loss_mask) for row in rows), 0.0
        for logprobs in _trained_logprobs(policy, rows):
            loss = cross_entropy(logprobs, None, None, None)[0] / num_tokens
            loss.backward()
            total += loss.item()
        if not torch.nn.utils.clip_grad_norm_(weights, MAX_GRAD_NORM).isfinite():
            raise RunError(f"The warm start's gradient is not finite at step {step}. Lower warm_start.lr.")
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        yield total


def _epochs(episodes: list[list[Row]], rng: Random) -> Iterator[list[Row]]:
    while True:
        yield from rng.sample(episodes, len(episodes))


def _trained_logprobs(policy: LanguageModel, rows: list[Row]) -> Iterator[torch.Tensor]:
    """The logprobs under the loss mask, a pass at a time. A tree pays only if the rows share much of their text."""
    rows = sorted(rows, key=_ids)
    trees = policy.trees([_ids(row) for row in rows])
    if 3 * sum(map(len, trees)) > 2 * sum(len(_ids(row)) for row in rows):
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
