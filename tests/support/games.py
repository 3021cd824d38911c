"""The rules of Sokoban written out again on plain text, sharing no code with the game."""

from collections import deque

STEPS = {"Up": (-1, 0), "Down": (1, 0), "Left": (0, -1), "Right": (0, 1)}


def board_in(text):
    """The board that a prompt or an observation shows."""
    return [line for line in text.split("\n") if line and not set(line) - set("#_O√XPS")]


def places(rows, symbols):
    return frozenset((y, x) for y, row in enumerate(rows) for x, symbol in enumerate(row) if symbol in symbols)


def moved(walls, player, boxes, name):
    down, right = STEPS[name]
    step, beyond = (player[0] + down, player[1] + right), (player[0] + 2 * down, player[1] + 2 * right)
    if step in walls or (step in boxes and (beyond in walls or beyond in boxes)):
        return player, boxes
    return step, (boxes - {step} | {beyond} if step in boxes else boxes)


def shortest_solution(rows):
    walls, targets, (player,) = places(rows, "#"), places(rows, "O√S"), places(rows, "PS")
    start = (player, places(rows, "X√"))
    queue, paths = deque([start]), {start: []}
    while queue:
        state = queue.popleft()
        if state[1] == targets:
            return paths[state]
        for name in reversed(STEPS):
            if (following := moved(walls, *state, name)) not in paths:
                paths[following] = [*paths[state], name]
                queue.append(following)
    return None


def symmetries(rows):
    found = set()
    for _ in range(4):
        rows = tuple("".join(row[x] for row in reversed(rows)) for x in range(len(rows[0])))
        found |= {rows, tuple(row[::-1] for row in rows)}
    return found


def answer(*actions):
    return f"<think>Let me see.</think><answer>{' || '.join(actions)}</answer>"
