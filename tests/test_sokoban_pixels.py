"""Sokoban with `observation=image`. Boards are read back from the pictures, by the colours that the prompt names."""

import base64
import io
from contextlib import asynccontextmanager
from random import Random
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import verifiers.v1 as vf
from PIL import Image
from sokoban.board import Board
from sokoban.config import SokobanConfig
from sokoban.game import Game
from sokoban.taskset import SokobanEnv, SokobanTaskset
from support.games import answer, board_in, shortest_solution

COLOURS = {
    "black": (0, 0, 0),
    "white": (255, 255, 255),
    "red": (255, 0, 0),
    "orange": (255, 165, 0),
    "blue": (0, 0, 255),
}
# By the colours near a cell's edge and at its centre.
SYMBOLS = {
    ("black", "black"): "#",
    ("white", "white"): "_",
    ("red", "white"): "O",
    ("red", "orange"): "√",
    ("white", "orange"): "X",
    ("white", "blue"): "P",
    ("red", "blue"): "S",
}


def tasksets(**args):
    return [SokobanTaskset(SokobanConfig(observation=kind, **args)) for kind in ("text", "image")]


def seen(parts):
    """The board in a message's one picture. Its text must not give the board away."""
    assert not board_in("\n".join(part["text"] for part in parts if part["type"] == "text"))
    (url,) = (part["image_url"]["url"] for part in parts if part["type"] == "image_url")
    head, _, data = url.partition(",")
    image = Image.open(io.BytesIO(base64.b64decode(data, validate=True)))
    assert (head, image.format, image.width % 32, image.height % 32) == ("data:image/png;base64", "PNG", 0, 0)

    def colour(x, y):
        pixel = image.getpixel((x, y))
        return min(COLOURS, key=lambda name: sum(abs(a - b) for a, b in zip(pixel, COLOURS[name], strict=True)))

    return [
        "".join(SYMBOLS[colour(x + 3, y + 16), colour(x + 16, y + 16)] for x in range(0, image.width, 32))
        for y in range(0, image.height, 32)
    ]


def parts_of(messages):
    (message,) = messages
    assert isinstance(message, vf.UserMessage)
    return message.model_dump()["content"]


def test_every_kind_of_cell_can_be_read_from_the_picture():
    for rows in (["#######", "#S_X√O#", "#__X__#", "#######"], ["#####", "#PXO#", "#####"]):
        assert seen(Game(SokobanConfig(observation="image"), Board.parse("\n".join(rows))).message()) == rows


@pytest.mark.parametrize("args", [{}, {"split": "validation"}, {"dim_room": (6, 8), "num_boxes": 2}])
def test_the_pictures_show_the_boards_of_the_text_game(args):
    texts, pictures = (list(taskset.take(30)) for taskset in tasksets(**args))
    assert [seen(parts_of(task.data.prompt)) for task in pictures] == [board_in(task.data.prompt) for task in texts]
    opening = parts_of(pictures[0].data.prompt)[0]["text"]
    assert all(colour in opening for colour in COLOURS)
    assert "Symbols" not in opening


@pytest.mark.parametrize("name", SokobanTaskset.BASELINES)
def test_a_baseline_plays_the_same_game_from_pictures(name):
    text, picture = (
        [taskset.play_baseline(name, task, Random(0)) for task in taskset.take(8)] for taskset in tasksets()
    )
    for ours, theirs in zip(picture, text, strict=True):
        assert (ours["reward"], ours["messages"][2::2]) == (theirs["reward"], theirs["messages"][2::2])
        shown = [seen(message["content"]) for message in ours["messages"][1::2]]
        assert shown == [board_in(message["content"]) for message in theirs["messages"][1::2]]


async def test_a_player_that_sees_only_pictures_solves_a_board_a_move_at_a_time():
    taskset = tasksets(min_solution_length=4, max_solution_length=4)[1]
    (task,) = taskset.take(1)
    trace = Mock(info={})

    async def turn(messages):
        reply = answer(shortest_solution(seen(parts_of(messages or task.data.prompt)))[0])
        return SimpleNamespace(terminated=False, messages=[vf.AssistantMessage(content=reply)], last_reply=reply)

    @asynccontextmanager
    async def interaction(_):
        yield SimpleNamespace(turn=turn, trace=trace)

    await SokobanEnv.run(Mock(taskset=taskset), task, Mock(player=Mock(interaction=interaction)))
    assert trace.info["turn_rewards"] == pytest.approx([-0.1, -0.1, -0.1, 10.9])


def test_a_mutant_has_a_picture_of_its_own_board():
    taskset = tasksets()[1]
    (task,) = taskset.take(1)
    mutant = taskset.mutate(task, Random(0)).data
    assert "\n".join(seen(parts_of(mutant.prompt))) == mutant.board != task.data.board


@pytest.mark.parametrize(
    "args", [{"observation_format": "coord"}, {"grid_lookup": {0: "W"}}, {"grid_vocab": {"#": "x"}}]
)
def test_the_settings_of_a_board_in_text_are_refused_beside_a_picture(args):
    with pytest.raises(ValueError, match=f"{next(iter(args))} is for a board in text"):
        SokobanConfig(observation="image", **args)
