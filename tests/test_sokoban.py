"""Sokoban's rules, boards, splits and level files."""

import random
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st
from sokoban.board import Board
from sokoban.config import SokobanConfig
from sokoban.game import Game
from sokoban.taskset import SokobanTaskset
from sokoban.text import read_reply
from support.games import STEPS, answer, board_in, moved, places, shortest_solution, symmetries

BOARD = "######\n#____#\n#PX_O#\n#____#\n######"
TWO_BOXES = "#######\n#PXO__#\n#__XO_#\n#######"


def taskset(**args):
    return SokobanTaskset(SokobanConfig(**args))


def boards(count, **args):
    return [tuple(task.data.board.split("\n")) for task in taskset(**args).take(count)]


def played(replies, board=BOARD, **args):
    game = Game(SokobanConfig(**args), Board.parse(board))
    for reply in replies:
        if not game.over:
            game.play(reply)
    return game


SOME_BOARDS = boards(30) + boards(30, dim_room=(6, 7), num_boxes=2)
TURNS = st.lists(st.lists(st.sampled_from([*STEPS, "Jump"]), max_size=7), min_size=5, max_size=5)


@given(st.sampled_from(SOME_BOARDS), TURNS)
def test_any_episode_follows_the_rules_as_written_out_again(rows, turns):
    walls, targets, (player,), boxes = (places(rows, symbols) for symbols in ("#", "O√S", "PS", "X√"))
    game, used, rewards = Game(SokobanConfig(), Board.parse("\n".join(rows))), 0, []
    for names in turns:
        if boxes == targets or used == 10:
            break
        assert not game.over
        shown = board_in(game.message())
        assert (places(shown, "#"), places(shown, "O√S")) == (walls, targets)
        assert (places(shown, "PS"), places(shown, "X√")) == ({player}, boxes)
        game.play(answer(*names))
        rewards.append(-0.1 * (not names or "Jump" in names[:5]))
        for name in names[:5]:
            if name in STEPS and used < 10 and boxes != targets:
                placed = len(boxes & targets)
                (player, boxes), used = moved(walls, player, boxes, name), used + 1
                rewards[-1] += -0.1 + len(boxes & targets) - placed + 10 * (boxes == targets)
    rewards[-1] -= 0.1 * (10 - used) * (boxes != targets)
    assert game.over
    assert game.turn_rewards() == pytest.approx(rewards)
    assert game.reward() == pytest.approx(sum(rewards))
    assert (game.metrics()["success"], game.metrics()["num_actions"]) == (boxes == targets, used)


def test_rewards_worked_by_hand():
    assert played([answer("Right", "Right", "Up")]).reward() == 10.8  # The move after the solving one is dropped.
    assert played([answer("Left")] * 5).reward() == played([answer(*["Left"] * 5)] * 2).reward() == -1.0
    assert played(["junk"] * 5).reward() == played(["junk"] * 5, format_penalty=-0.1).reward() == -1.5
    assert played([answer("Left")]).reward() == -1.0  # Cut off after one turn.
    on_and_off = played([answer("Right"), answer("Right")], TWO_BOXES, max_turns=2)
    assert on_and_off.turn_rewards() == [0.9, -1.9]
    assert played([answer("Right", "Right")], max_steps=1).metrics()["num_actions"] == 1


def test_metrics_are_shares_of_turns():
    game = played(["junk", answer("Right", "Jump"), answer("Left", "Left"), answer("Right", "Right")])
    assert game.metrics() == {"success": 1, "num_actions": 5, "action_is_valid": 0.75, "action_is_effective": 0.5}


@pytest.mark.parametrize(
    ("reply", "args", "expected"),
    [
        ("So <think>a\nb</think>\n <answer> up||\nLEFT || || 4 </answer> <answer>Down</answer>", {}, ([1, 3, 4], True)),
        ("<think><answer>Down</answer></think><answer>Up</answer>", {}, ([1], True)),
        ("<answer>Up</answer>", {}, ([], False)),
        ("<answer>Up</answer>", {"enable_think": False}, ([1], True)),
        ("<think></think><answer>Up", {}, ([], False)),
        ("<think></think><answer></answer>", {}, ([], False)),
        (answer("Up", "Jump"), {"max_actions_per_turn": 1}, ([1], True)),
        (answer("North, Up, Down"), {"action_lookup": {"1": "North"}, "action_sep": ","}, ([1, 2], False)),
    ],
)
def test_reading_a_reply(reply, args, expected):
    assert read_reply(SokobanConfig(**args), reply) == expected


def test_prompts_and_tables_can_be_replaced(tmp_path):
    args = {"system_prompt": "Be brief.", "prompt": "Tidy up.", "grid_lookup": {0: "W"}, "grid_vocab": {"W": "rock"}}
    (task,) = taskset(**args).take(1)
    assert task.data.system_prompt == "Be brief."
    assert task.data.prompt.startswith("Tidy up.\nSymbols: W rock, _ floor")
    assert f"\n{task.data.board.replace('#', 'W')}\n" in task.data.prompt
    (tmp_path / "system.txt").write_text("From a file.")
    assert next(iter(taskset(system_prompt=str(tmp_path / "system.txt")))).data.system_prompt == "From a file."


def test_coordinate_observations():
    both, alone = (played([], observation_format=kind).message() for kind in ("grid_coord", "coord"))
    for text in (both, alone):
        assert "Targets: (2, 4)\nBoxes: (2, 2)\nYou: (2, 1)" in text
    assert board_in(both) == BOARD.split("\n")
    assert not board_in(alone)
    assert "(1, 0), (1, 5), (2, 0)" in alone


@pytest.mark.parametrize(
    ("args", "count", "shape", "lengths"),
    [
        ({}, 400, (6, 6, 1), range(1, 11)),
        ({"min_solution_length": 4, "max_solution_length": 6}, 60, (6, 6, 1), range(4, 7)),
        ({"max_turns": 3, "max_actions_per_turn": 1, "dim_room": [5, 8]}, 60, (5, 8, 1), range(1, 4)),
        ({"search_depth": 2, "eval_preset": "l"}, 30, (6, 6, 1), range(1, 3)),
        ({"split": "validation", "num_boxes": 1, "eval_preset": "m"}, 10, (8, 8, 2), range(6, 21)),
        ({"preset": "l", "max_solution_length": 13}, 2, (10, 10, 3), range(12, 14)),
    ],
)
def test_every_board_is_unsolved_and_has_the_stated_shortest_solution(args, count, shape, lengths):
    found = Counter()
    for task in taskset(**args).take(count):
        rows = board_in(task.data.prompt)
        assert "\n".join(rows) == task.data.board
        assert (len(rows), len(rows[0]), len(places(rows, "X"))) == shape
        assert len(shortest_solution(rows)) == task.data.solution_length
        found[task.data.solution_length] += 1
    assert found.total() == count
    assert set(found) == set(lengths) if count >= 30 else set(found) <= set(lengths)


def test_boards_follow_from_the_seed_alone():
    state = random.getstate()
    interleaved = zip(taskset(seed=3).take(50), taskset(seed=4), strict=False)
    assert [tuple(task.data.board.split("\n")) for task, _ in interleaved] == boards(50, seed=3) != boards(50, seed=4)
    assert random.getstate() == state


@pytest.mark.parametrize(("args", "count"), [({}, 2000), ({"dim_room": [4, 6]}, 10**6)])
def test_no_validation_board_is_a_training_board_turned_or_mirrored(args, count):
    """The small room is drawn until it has no boards left."""
    train, validation = boards(count, **args), boards(count // 4, split="validation", seed=1, **args)
    assert len(set(train)) == len(train) > 100
    assert len({min(symmetries(rows)) for rows in validation}) == len(validation) > 10
    assert not set(train) & {image for rows in validation for image in symmetries(rows)}


@given(st.sampled_from(SOME_BOARDS))
def test_a_puzzle_is_the_same_however_it_is_turned_or_walled_in(rows):
    thick = ("#" * (len(rows[0]) + 1), *(f"{row}#" for row in rows))
    assert len({Board.parse("\n".join(image)).puzzle() for image in symmetries(rows) | symmetries(thick)}) == 1


def test_a_mutant_is_a_solvable_neighbour_outside_validation():
    tasks, held_out = taskset(), {image for rows in boards(600, split="validation") for image in symmetries(rows)}
    for index, task in enumerate(tasks.take(300)):
        mutant = tasks.mutate(task, random.Random(index)).data
        rows = board_in(mutant.prompt)
        assert 1 <= sum(old != new for old, new in zip(task.data.board, mutant.board, strict=True)) <= 2
        assert 1 <= len(shortest_solution(rows)) == mutant.solution_length <= 10
        assert tuple(rows) not in held_out | symmetries(task.data.board.split("\n"))


@pytest.mark.parametrize(
    ("args", "named"),
    [
        ({"dim_room": [4, 4], "num_boxes": 3}, "dim_room or lower num_boxes"),
        ({"dim_room": [4, 4]}, "dim_room"),
        ({"dim_room": [1000, 1000]}, "dim_room"),
        ({"min_solution_length": 11}, "min_solution_length=11"),
        ({"dim_room": [5, 5], "num_boxes": 4}, "num_boxes=4"),
        ({"dim_room": [3, 6], "min_solution_length": 5}, "min_solution_length"),
        ({"grid_lookup": {0: "_"}}, "grid_lookup"),
        ({"action_lookup": {1: "down"}}, "action_lookup"),
        ({"system_prompt": "prompts/missing.txt"}, "does not exist"),
        ({"preset": "xl"}, "preset"),
    ],
)
def test_impossible_settings_are_refused_by_name(args, named):
    with pytest.raises(ValueError, match=named):
        boards(1, **args)


CLEAN = "######\n#@$ .#\n######\n\n#######\n###.###\n#@ $ ##\n#*    #\n#######\n"
AS_SAVED = (
    "\ufeff; A collection\r\nTitle: Café #1\r\n# a comment\r\n##########\r\n\r\n"
    "Comment:\r\n  ####\r\n  #@$#\r\nComment-End:\r\n"
    "#\n# ****\n#\n# LEVEL 1 #\r\n\f  ######  \r\r\n  #@$-.#\t\r\n  ######\r\nAuthor: nobody\r\n; 2\r\n"
    "--###\r\n###.##\r\n#@_$ ## ; mind the box\r\n#*    #\r\n#######\x1a"
)


def from_file(path, **args):
    sides = (taskset(levels=path, split=split, **args) for split in ("train", "validation"))
    return [[task.data.board for task in side] for side in sides]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "latin-1"])
def test_a_level_file_as_people_save_it_reads_like_a_clean_one(tmp_path, encoding):
    (tmp_path / "clean.xsb").write_text(CLEAN)
    text = AS_SAVED if encoding == "utf-8" else AS_SAVED.removeprefix("\ufeff")
    (tmp_path / "my levels.txt").write_bytes(text.encode(encoding))
    train, validation = from_file(tmp_path / "clean.xsb")
    assert len(train) == len(validation) == 1
    assert {*train, *validation} == {"######\n#PX_O#\n######", "#######\n###O###\n#P_X_##\n#√____#\n#######"}
    assert from_file(tmp_path / "my levels.txt") == [train, validation] == from_file(tmp_path / "clean.xsb", preset="m")


def test_an_evaluation_preset_owes_nothing_to_the_training_settings():
    plain = boards(20, split="validation", eval_preset="s")
    assert boards(20, split="validation", eval_preset="s", search_depth=3, max_actions_per_turn=1) == plain


def as_boxoban(levels):
    symbols = str.maketrans("_O√XPS", " .*$@+")
    return "".join(f"; {number}\n{'\n'.join(rows).translate(symbols)}\n\n" for number, rows in enumerate(levels))


def test_levels_from_files_are_split_under_symmetry_too(tmp_path):
    path = tmp_path / "levels.txt"
    held_out = boards(9, split="validation")
    path.write_text(as_boxoban(image for rows in (*SOME_BOARDS, *held_out) for image in sorted(symmetries(rows))))
    train, validation = from_file(path)
    assert not {Board.parse(board).puzzle() for board in validation} & {
        Board.parse("\n".join(rows)).puzzle() for rows in boards(2000)
    }
    assert len(validation) == len({min(symmetries(rows)) for rows in held_out})
    assert not set(train) & {"\n".join(image) for board in validation for image in symmetries(board.split("\n"))}
    # Generated training boards keep clear of a validation file.
    assert set(boards(30)) <= set(SOME_BOARDS)
    assert not set(boards(30, eval_levels=path)) & set(SOME_BOARDS)
    assert {task.data.solution_length for task in taskset(levels=path, max_solution_length=1)} == {1}


@pytest.mark.parametrize(
    ("level", "line", "cause"),
    [
        ("#####\n# $.#\n#####", 7, "0 players"),
        ("######\n#@$$.#\n######", 7, r"2 box\(es\) and 1 target"),
        ("#####\n#@$.\n#####", 7, "gap in its outer wall"),
        ("######\n#@X .#\n######", 8, "'X' is not a level's symbol"),
        ("#####\n#@$.# // easy\n#####", 8, "'/' is not a level's symbol"),
        ("7#|#@$2-.#|7#", 7, "'7' is not a level's symbol"),
        ("#####\n#@ *#\n#####", 7, "solved already"),
        ("######\n#@$#.#\n######", 7, "walled off"),
        ("#####\n#$@.#\n#####", 7, "no solution"),
        (f"{'#' * 16}\n#@${' ' * 11}.#\n{'#' * 16}", 7, "takes 12 moves.*max_actions_all_turns"),
        ("#" * 70 + "\n#@$.#\n#####", 7, "over 64 cells"),
    ],
)
def test_a_bad_level_is_named_by_file_and_line(tmp_path, level, line, cause):
    (tmp_path / "bad.xsb").write_text(f"; good\n#####\n#@$.#\n#####\n\n; bad\n{level}\n")
    with pytest.raises(ValueError, match=f"bad.xsb, line {line}: .*{cause}"):
        from_file(tmp_path / "bad.xsb")


def test_a_missing_or_empty_level_file_is_named(tmp_path):
    (tmp_path / "empty.xsb").write_text("Nothing here\n")
    for name, cause in (("empty.xsb", "holds no level"), ("missing.xsb", "cannot be read")):
        with pytest.raises(ValueError, match=f"{name} {cause}"):
            from_file(tmp_path / name)


def test_the_oracle_solves_all_and_the_fixed_reply_ignores_the_board(monkeypatch):
    monkeypatch.setattr("sokoban.taskset.FITTING_BOARDS", 200)
    tasks = taskset(split="validation", num_eval=200)
    listed, rng = list(tasks), random.Random(0)
    episodes = {name: [tasks.play_baseline(name, task, rng) for task in listed] for name in tasks.BASELINES}
    assert [episode["reward"] for episode in episodes["oracle"]] == pytest.approx(
        [11 - 0.1 * task.data.solution_length for task in listed]
    )
    assert len({episode["messages"][2]["content"] for episode in episodes["fixed"]}) == 1
    solved = {name: sum(episode["metrics"]["success"] for episode in own) for name, own in episodes.items()}
    assert 0 < solved["random"] < solved["fixed"] < 70
