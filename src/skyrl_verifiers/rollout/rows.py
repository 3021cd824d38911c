"""Turns to rows: the one place that decides which tokens are trained."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from skyrl_verifiers.types import Row, Turn, TurnReward

if TYPE_CHECKING:
    from skyrl_verifiers.types import Routes


def turns_to_rows(turns: Sequence[Turn]) -> list[Row]:
    """Join each turn to the row that its prompt extends, token for token. Any other turn starts a row.

    So every sampled token is trained once, after the very tokens that it was sampled after. With capitals for
    sampled tokens, the turns `ab→C`, `abCd→E` and `abx→F` give the rows `ab|CdE` and `abx|F`.
    """
    return _rows_and_ends(turns)[0]


def place_rewards(turns: Sequence[Turn], rewards: list[float]) -> list[TurnReward]:
    """Each reward on the last token that its turn sampled. A turn that sampled none passes its reward on."""
    placed: list[TurnReward] = []
    owed = 0.0
    for end, reward in zip(_rows_and_ends(turns)[1], rewards, strict=True):
        owed += reward
        if end:
            placed.append(TurnReward(*end, owed))
            owed = 0.0
    if placed:  # No later turn is left to take it.
        placed[-1] = replace(placed[-1], reward=placed[-1].reward + owed)
    return placed


def _rows_and_ends(turns: Sequence[Turn]) -> tuple[list[Row], list[tuple[int, int] | None]]:
    """The rows, and for each turn that sampled any token, its row and the place of its last in the response."""
    rows: list[Row] = []
    ends: list[tuple[int, int] | None] = []
    last: Turn | None = None
    for turn in turns:
        if not turn.token_ids:
            ends.append(None)
            continue
        if len(rows) == 1 and turn.parent is last:  # The usual case, in which no prompt need be compared.
            number, shown = 0, turn.added.token_ids
        else:
            prompt = turn.prompt_ids
            extended = [number for number, row in enumerate(rows) if _begins_with(prompt, row)]
            number = max(extended, key=lambda number: _length(rows[number]), default=len(rows))
            if not extended:
                rows.append(Row(prompt, [], [], []))
            shown = prompt[_length(rows[number]) :]
        row, last = rows[number], turn
        if turn.routes is not None:
            row.routes.extend(_routes_from(sum(map(len, row.routes)), turn, _length(row) + len(shown)))
        if turn.support is not None:
            row.supports[len(row.response_ids) + len(shown)] = turn.support
        row.response_ids.extend(shown + turn.token_ids)
        row.loss_mask.extend([0] * len(shown) + [1] * len(turn.token_ids))
        row.logprobs.extend([0.0] * len(shown) + turn.logprobs)
        ends.append((number, len(row.response_ids) - 1))
    return rows, ends


def _routes_from(start: int, last: Turn, prompt_length: int) -> list["Routes"]:
    """From that token on. A row that forks from another begins with the routes of the turns that they share."""
    blocks: list[Routes] = []
    turn: Turn | None = last
    end = prompt_length + len(last.token_ids) - 1
    while end > start:
        assert turn is not None and turn.routes is not None
        begin = end - len(turn.routes)
        blocks.insert(0, turn.routes[max(start - begin, 0) :])
        turn, end = turn.parent, begin
    return blocks


def _length(row: Row) -> int:
    return len(row.prompt_ids) + len(row.response_ids)


def _begins_with(prompt: list[int], row: Row) -> bool:
    start = len(row.prompt_ids)
    return prompt[start : _length(row)] == row.response_ids and prompt[:start] == row.prompt_ids
