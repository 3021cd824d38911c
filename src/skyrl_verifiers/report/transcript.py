"""One saved episode as the page shows it: blocks of text, shortened in the middle if they are too long."""

import json
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from skyrl_verifiers.report.sizes import Record, label, number

COLUMNS = [
    *("data_source", "task_id", "sample", "seat", "reward", "stop_reason", "num_turns", "num_tokens", "seconds"),
    *("metrics", "messages", "error", "traceback", "retried"),
]
SHORTEST_BLOCK = 200
MOST_METRICS = 24
LONGEST_NAME = 60


def environment_name(data_source: str | None) -> str:
    return label((data_source or "unknown").removeprefix("verifiers/"))


def episode(row: dict[str, Any], characters: int, hide: Callable[[str], str]) -> Record:
    """It holds about `characters` of text at most."""
    blocks = [block | {"text": hide(block["text"])} for block in _blocks(row)]
    metrics = json.loads(row.get("metrics") or "{}")
    return {
        "environment": environment_name(row["data_source"]),
        "task": label(row["task_id"])[:12],
        "agent": label(row["seat"] or "", LONGEST_NAME),
        "sample": row["sample"],
        "reward": number(row["reward"]),
        "stop": label(row["stop_reason"], LONGEST_NAME),
        "turns": row["num_turns"],
        "tokens": row["num_tokens"],
        "seconds": number(round(row["seconds"] or 0, 2)),
        "metrics": [[label(name, LONGEST_NAME), number(x)] for name, x in islice(metrics.items(), MOST_METRICS)],
        "blocks": shortened(blocks, characters),
    }


def shortened(blocks: list[Record], characters: int) -> list[Record]:
    """Short blocks stay whole, and the long ones share what is left. If there are too many, the middle ones go."""
    if sum(min(len(block["text"]) + 40, SHORTEST_BLOCK) for block in blocks) > characters:
        end = max(characters // SHORTEST_BLOCK // 2, 1)
        if len(blocks) > 2 * end:
            blocks = [*blocks[:end], {"kind": "gap", "text": "", "cut": len(blocks) - 2 * end}, *blocks[-end:]]
    longest = characters
    for done, length in enumerate(sorted(len(block["text"]) for block in blocks)):
        longest = characters // (len(blocks) - done)
        if length > longest:
            break
        characters -= length
    return [_cut(block, max(longest, 2)) for block in blocks]


def _cut(block: Record, longest: int) -> Record:
    text, half = block["text"], longest // 2
    if len(text) <= longest:
        return block
    return block | {"text": text[:half], "cut": len(text) - 2 * half, "end": text[-half:]}


def _blocks(row: dict[str, Any]) -> Iterator[Record]:
    for message in json.loads(row.get("messages") or "[]"):
        calls = message.get("tool_calls") or []
        if reasoning := message.get("reasoning_content"):
            yield _block("reasoning", reasoning)
        if message.get("content") or not calls:
            role = message.get("role")
            known = role in ("system", "user", "assistant", "tool")
            yield _block(
                role if known else "user", message.get("content") or "", message.get("name") if known else role
            )
        for call in calls if isinstance(calls, list) else [calls]:  # An environment may send calls of any shape.
            function = call.get("function") if isinstance(call, dict) else None
            if isinstance(function, dict):
                yield _block("call", function.get("arguments", ""), function.get("name"))
            else:
                yield _block("call", call)
    for attempt in json.loads(row.get("retried") or "[]"):
        yield _block("retried", attempt["error"])
    for kind in ("error", "traceback"):
        if row.get(kind):
            yield _block(kind, row[kind])


def _block(kind: str, text: Any, name: Any = None) -> Record:
    block = {"kind": kind, "text": text if isinstance(text, str) else json.dumps(text, ensure_ascii=False)}
    return block | {"name": label(name, LONGEST_NAME)} if name else block
