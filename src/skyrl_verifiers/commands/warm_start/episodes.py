"""The best of the episodes that a run, an evaluation or a teacher has stored."""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import pyarrow as pa

from skyrl_verifiers.commands.warm_start.chats import Demonstration
from skyrl_verifiers.errors import UserError, count
from skyrl_verifiers.reporter import Reporter
from skyrl_verifiers.rollout.chat.tool_calls import MALFORMED
from skyrl_verifiers.runs.images import images_beside, with_images_read
from skyrl_verifiers.runs.rollouts import RolloutFile, branches_of, list_rollouts, task_of
from skyrl_verifiers.secrets import HIDDEN, REFERENCE
from skyrl_verifiers.types import SUCCESS, Branch

SCORES = ["data_source", "task_id", "seat", "reward", "stop_reason", "metrics", "reward_errors"]
TEXTS = ["messages", "branches", "num_turns"]
MASKS = (HIDDEN, f"<{REFERENCE}")


@dataclass(frozen=True, slots=True)
class StoredEpisode:
    reward: float
    solved: bool | None
    """None if the environment does not say."""
    whole: bool
    task: tuple[str, str, str]
    place: int


def best_episodes(folder: Path, min_reward: float | None, reporter: Reporter) -> list[Demonstration]:
    """For each task and agent, the best good episode. Of equals it takes the latest."""
    files = list_rollouts(folder / "rollouts")
    files = [file for file in files if file.phase != "eval"] or files  # A run's evaluations are of validation tasks.
    if not files:
        raise UserError(
            f"{folder} has no episodes in rollouts/. Set warm_start.data to the folder of a run or of `skyvf eval`, or "
            "to a chat JSONL file."
        )
    left_out = Counter[str]()
    try:
        scored = {file: _scored(file, left_out) for file in files}
        total = left_out.total() + sum(map(len, scored.values()))
        is_good = _rule([one for own in scored.values() for one in own], min_reward)
        best: dict[tuple[str, str, str], tuple[float, list[Demonstration]]] = {}
        for file in reversed(files):
            wanted = {}
            for one in scored[file]:
                if not (one.whole and is_good(one)):
                    left_out["not good enough" if one.whole else "cut off"] += 1
                elif one.task not in best or one.reward > best[one.task][0]:
                    wanted[one.place] = one
            for place, row in file.rows(TEXTS, wanted.__contains__):
                one, chats = wanted[place], [chat for chat in branches_of(row) if chat.replies]
                if flaw := _flaw(chats):
                    left_out[flaw] += 1
                elif one.task not in best or one.reward > best[one.task][0]:
                    where = f"{file.path}, row {place}"
                    chats = [with_images_read(chat, images_beside(file.path.parent)) for chat in chats]
                    best[one.task] = one.reward, [Demonstration(chat, where, one.task[1], one.reward) for chat in chats]
    except (pa.ArrowException, OSError) as error:
        raise UserError(f"A file in {folder / 'rollouts'} cannot be read ({error}). Move it away.") from error
    reasons = ", ".join(f"{number:,} {reason}" for reason, number in left_out.most_common())
    if not best:
        rewards = [one.reward for own in scored.values() for one in own if one.whole]
        fix = f"The best whole one earned {max(rewards):g}. Set warm_start.min_reward, or u" if rewards else "U"
        raise UserError(
            f"None of the {count(total, 'episode')} in {folder} can be imitated: {reasons}. {fix}se others."
        )
    reporter.note(
        f"Of {count(total, 'episode')} in {folder}, {len(best):,} are the best of their task, with a mean reward of "
        f"{fmean(reward for reward, _ in best.values()):.3g}.{f' Left out: {reasons}.' if reasons else ''}"
    )
    return [one for task in sorted(best) for one in best[task][1]]


def _scored(file: RolloutFile, left_out: Counter[str]) -> list[StoredEpisode]:
    found = []
    for place, row in file.rows(SCORES):
        if row["reward"] is None or not math.isfinite(row["reward"]) or _parsed(row, "reward_errors"):
            left_out["failed"] += 1
            continue
        success = _parsed(row, "metrics").get(SUCCESS)
        solved = None if success is None else success >= 1
        found.append(StoredEpisode(row["reward"], solved, row["stop_reason"] == "stop", task_of(row), place))
    return found


def _parsed(row: dict[str, Any], column: str) -> dict[str, Any]:
    return json.loads(row.get(column) or "{}")


def _rule(episodes: list[StoredEpisode], min_reward: float | None) -> Callable[[StoredEpisode], bool]:
    """Good is solved. Where nothing says what that is, it is above the mean of the same environment and agent."""
    if min_reward is not None:
        return lambda one: one.reward >= min_reward
    rewards = defaultdict(list)
    for one in episodes:
        rewards[one.task[::2]].append(one.reward)
    # If all earned the same, they are all good or all bad.
    bars = {player: fmean(own) if min(own) < max(own) else 0.0 for player, own in rewards.items()}
    return lambda one: one.reward > bars[one.task[::2]] if one.solved is None else one.solved


def _flaw(chats: list[Branch]) -> str | None:
    replies = [chat.messages[place] for chat in chats for place in chat.replies]
    if not replies:
        return "cut off"
    if any(call["function"]["name"] == MALFORMED.name for one in replies for call in one.get("tool_calls", ())):
        return "with a malformed tool call"
    text = json.dumps(replies)
    return "with a masked secret in a reply" if any(mask in text for mask in MASKS) else None
