"""Which rows of a batch count. Masking a failed row is not enough: its reward would stay in the group's statistics."""

from collections import defaultdict
from itertools import batched, groupby
from typing import Any

from skyrl_verifiers.rollout.output import FAILED

Span = tuple[int, int]


def scored_rows(output: dict[str, Any]) -> list[int]:
    return [row for row, reason in enumerate(output["stop_reasons"]) if reason != FAILED]


def baselines(output: dict[str, Any], uids: list[str]) -> list[str]:
    """For each row, the name of the rows that it is compared with: those of the same task and seat."""
    return [f"{uid}/{seat}" for uid, seat in zip(uids, output["agents"], strict=True)]


def trainable_rows(output: dict[str, Any], uids: list[str], needs_peers: bool) -> list[int]:
    """Less the failed rows, and less lone survivors, whose advantage SkyRL would make their raw reward."""
    rows, names = scored_rows(output), baselines(output, uids)
    members: dict[str, set[int]] = defaultdict(set)
    for row in rows:
        members[names[row]].add(output["trajectory_ids"][row].repetition_id)
    return [row for row in rows if len(members[names[row]]) > 1 or not needs_peers]


def spans_after_removal(spans: list[Span], kept: list[int]) -> list[Span]:
    """Where consecutive spans of rows lie once only `kept` remain. A span with nothing left is dropped."""
    owner = {row: index for index, (start, end) in enumerate(spans) for row in range(start, end)}
    result, start = [], 0
    for _, rows in groupby(kept, owner.__getitem__):
        result.append((start, start := start + len(list(rows))))
    return result


def spans_of_groups(uids: list[str], size: int) -> list[Span]:
    """Where the rows lie when their groups are taken `size` at a time. The last span may have fewer."""
    result, start = [], 0
    for lengths in batched((len(list(rows)) for _, rows in groupby(uids)), size):
        result.append((start, start := start + sum(lengths)))
    return result
