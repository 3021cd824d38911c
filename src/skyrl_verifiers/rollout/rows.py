"""Turns to rows: the one place that decides which tokens are trained."""

from collections.abc import Sequence

from skyrl_verifiers.types import Row, Turn


def turns_to_rows(turns: Sequence[Turn]) -> list[Row]:
    """Join each turn to the row that its prompt extends, token for token. Any other turn starts a row.

    So every sampled token is trained once, after the very tokens that it was sampled after. With capitals for
    sampled tokens, the turns `ab→C`, `abCd→E` and `abx→F` give the rows `ab|CdE` and `abx|F`.
    """
    return [_row([turns[number] for number in chain]) for chain in _chains(turns)]


def last_tokens(turns: Sequence[Turn]) -> dict[int, tuple[int, int]]:
    """For each turn that sampled any, the row that holds its last token and that token's place in the response."""
    return {
        number: (row, _end(turns[number]) - len(turns[chain[0]].prompt_ids) - 1)
        for row, chain in enumerate(_chains(turns))
        for number in chain
    }


def _chains(turns: Sequence[Turn]) -> list[list[int]]:
    chains: list[list[int]] = []
    for number, turn in enumerate(turns):
        if not turn.token_ids:
            continue
        extended = [chain for chain in chains if _extends(turn, turns[chain[-1]])]
        if extended:
            max(extended, key=lambda chain: _end(turns[chain[-1]])).append(number)
        else:
            chains.append([number])
    return chains


def _end(turn: Turn) -> int:
    return len(turn.prompt_ids) + len(turn.token_ids)


def _extends(turn: Turn, earlier: Turn) -> bool:
    start = len(earlier.prompt_ids)
    return turn.prompt_ids[start : _end(earlier)] == earlier.token_ids and turn.prompt_ids[:start] == earlier.prompt_ids


def _row(chain: list[Turn]) -> Row:
    start = len(chain[0].prompt_ids)
    response = chain[-1].prompt_ids[start:] + chain[-1].token_ids
    mask, logprobs = [0] * len(response), [0.0] * len(response)
    for turn in chain:
        sampled = slice(len(turn.prompt_ids) - start, _end(turn) - start)
        mask[sampled] = [1] * len(turn.token_ids)
        logprobs[sampled] = turn.logprobs
    return Row(chain[0].prompt_ids, response, mask, logprobs)
