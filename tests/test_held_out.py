"""No validation task is one that the model would take for a training task."""

import io
import json
from types import SimpleNamespace

import pytest
from support.packages import ROOT
from support.reports import before_and_after, data_of

from skyrl_verifiers.data.holdout import Excluding, HoldOut, Spool
from skyrl_verifiers.data.identity import count_overlap, identify
from skyrl_verifiers.data.overlap import repeats
from skyrl_verifiers.data.schema import ExportedTask, write_tasks
from skyrl_verifiers.data.tasks import TaskDataset
from skyrl_verifiers.errors import UserError
from skyrl_verifiers.reporter import Reporter
from skyrl_verifiers.trainer.task_source import TaskSource
from skyrl_verifiers.types import Task
from skyrl_verifiers.worker.classic.adapter import is_single_turn
from skyrl_verifiers.worker.tasks import classic_task, content_hash


def task(text, system="", **fields):
    prompt = [{"role": "system", "content": system}] * bool(system) + [{"role": "user", "content": text}]
    made = classic_task({"prompt": prompt, **fields})
    return ExportedTask(made.prompt, content_hash(made.content), json.dumps(made.payload))


def text_of(one):
    return one.prompt[-1]["content"]


def split(tasks, num_train=-1, **options):
    spool = Spool(iter(tasks), io.StringIO())
    chosen = HoldOut(spool, num_train, -1, 0, **options)
    validation = list(chosen.validation())
    return list(Excluding(spool.everything(), chosen.identity, chosen.held_out, endless=False)), validation


@pytest.fixture
def dataset(tmp_path):
    def make(tasks, environment="quiz", **args):
        write_tasks(tmp_path / "tasks.parquet", tasks, environment, environment, args)
        return TaskDataset.read([str(tmp_path / "tasks.parquet")])

    return make


PROMPTS_TELL = {
    "another id": lambda n: task(f"Ticket {n % 10}", answer=f"team {n % 10}", info={"ticket_id": n}),
    "conflicting labels": lambda n: task(f"Ticket {n % 10}", answer=f"team {n % 7}", info={"ticket_id": n}),
    "any metadata": lambda n: task(f"Ticket {n % 10}", answer="sales", info={"customer": f"No. {n}"}),
    "no field called answer": lambda n: task(f"Ticket {n % 10}", team=n % 3, ticketId=n),
    "a label in info": lambda n: task(f"Ticket {n % 20}", answer="", info={"label": n % 4, "customer": f"No. {n}"}),
    "a label in JSON text": lambda n: task(f"Ticket {n % 20}", info=json.dumps({"label": n % 4, "customer": n})),
    "three prompts": lambda n: task(f"Ticket {n % 3}", answer="sales", info={"ticket_id": n}),
    "spaces at the ends": lambda n: task(f"Ticket {n % 10}" + " " * (n // 10), answer="sales"),
    "one board with several seeds": lambda n: task(f"Board {n % 50}", seed=n),
    "a stray greeting with many replies": lambda n: task("Hi" if n < 15 else f"Ticket {n}", answer=f"Reply {n}"),
}
OPENINGS = {
    "a hidden word": lambda n: task("Guess.", answer=f"word {n}"),
    "a board in the first observation": lambda n: task("", answer=n % 12, info={"board": f"board {n}"}),
    "one instruction and two answers": lambda n: task("Is it true?", answer=n % 2, info={"claim": f"claim {n}"}),
    "a level that only its id names": lambda n: task("Play.", info={"level_id": n, "difficulty": n % 5}),
    "a seed": lambda n: task(f"You are player {n % 2}.", info={"seed": n}),
    "words of eight lengths": lambda n: task(f"Guess {n % 8} letters.", answer=f"word {n}"),
    "a word in info": lambda n: task(f"Guess {n % 8} letters.", answer="", info={"secret": f"word {n}"}),
    "a name to guess": lambda n: task("Who am I?", name=f"person {n}", kind=n % 12),
}


@pytest.mark.parametrize("kind", PROMPTS_TELL)
def test_no_prompt_is_on_both_sides_of_a_hold_out_or_of_given_files(kind, dataset):
    tasks = list(map(PROMPTS_TELL[kind], range(200)))
    train, validation = split(tasks)
    held_out = {text_of(one).strip() for one in validation}
    assert len(held_out) == len(validation) > 0
    assert train == [one for one in tasks if text_of(one).strip() not in held_out]
    assert repeats(dataset(train), dataset(validation)) == {}

    given = {text_of(one).strip() for one in tasks[:8]}
    leaking = {one.task_id for one in tasks[8:] if text_of(one).strip() in given}
    assert repeats(dataset(tasks[8:]), dataset(tasks[:8])).keys() == leaking != set()


@pytest.mark.parametrize("kind", OPENINGS)
def test_tasks_that_rightly_begin_alike_are_split_by_content_and_counted(kind, dataset):
    train, validation = split(map(OPENINGS[kind], range(200)))
    assert (len(train), len(validation)) == (160, 40)
    assert repeats(dataset(train), dataset(validation)) == {}
    overlap = count_overlap(train, validation)
    assert (overlap.same_prompt, overlap.same_but_for_seed) == (40, 40 * (kind == "a seed"))
    assert "40 of 40 validation tasks have the same prompt" in overlap.about_prompts()


@pytest.mark.parametrize(("field", "games"), [("game_id", 200), ("player", 40)])
def test_a_hidden_word_is_not_on_both_sides_under_another_id(field, games, dataset):
    tasks = [task("Guess.", answer=f"word {n % 20}", info={field: n}) for n in range(games)]
    trained, held_out = ({json.loads(one.payload)["answer"] for one in side} for side in split(tasks))
    assert (len(trained), len(held_out), trained & held_out) == (16, 4, set())
    assert tasks[20].task_id in repeats(dataset(tasks[1:]), dataset(tasks[:1]))


@pytest.mark.parametrize(("words", "attempts"), [(60, 4), (15, 16)])
@pytest.mark.parametrize("in_info", [False, True])
def test_a_hidden_word_is_not_on_both_sides_as_another_attempt(words, attempts, in_info, dataset):
    def game(word, attempt):
        if in_info:
            return task("Guess.", info={"secret": word, "attempt": attempt})
        return task("Guess.", answer=word, info={"attempt": attempt})

    word_of = {game(word, n).task_id: word for word in range(words) for n in range(attempts)}
    tasks = [game(word, n) for word in range(words) for n in range(attempts)]
    trained, held_out = ({word_of[one.task_id] for one in side} for side in split(tasks))
    assert (len(trained), len(held_out), trained & held_out) == (words * 4 // 5, words // 5, set())
    assert len(repeats(dataset(tasks[1:]), dataset(tasks[:1]))) == attempts - 1


def test_given_files_are_compared_by_prompt_if_the_environment_is_single_turn(dataset):
    replies = [task(f"Ticket {n % 10}", answer=f"Reply {n}") for n in range(200)]
    train, validation = dataset(replies[2:]), dataset(replies[:2])
    assert [len(repeats(train, validation, {("quiz", "{}"): known}.get)) for known in (True, False)] == [38, 0]
    games = list(map(OPENINGS["a hidden word"], range(50)))
    assert repeats(dataset(games[2:]), dataset(games[:2]), lambda export: pytest.fail("It makes no difference")) == {}


@pytest.mark.parametrize(
    ("method", "expected"), [("__init__", True), ("score", True), ("setup_state", False), ("env_response", False)]
)
def test_a_classic_subclass_is_single_turn_unless_it_changes_the_turn(method, expected):
    base, own = type("SingleTurnEnv", (), {"env_response": None}), {method: lambda self: None}
    assert is_single_turn(base()) and not is_single_turn(type("ToolEnv", (), {})())
    assert is_single_turn(type("Tickets", (base,), own)()) is expected
    assert is_single_turn(type("Tickets", (base, type("Mixin", (), own)), {})()) is expected


def test_a_game_and_tickets_in_one_environment_are_each_split_their_own_way():
    tasks = [make(n) for n in range(100) for make in (OPENINGS["a hidden word"], PROMPTS_TELL["conflicting labels"])]
    train, validation = split(tasks)
    assert set(map(text_of, train)) & set(map(text_of, validation)) == {"Guess."}
    assert sum(text_of(one) == "Guess." for one in train + validation) == 100


def test_where_the_model_sees_only_the_prompt_nothing_else_tells_tasks_apart():
    replies = [task(f"Ticket {n % 10}", answer=f"Reply {n}") for n in range(200)]
    assert len(set(map(identify(lambda: replies, single_turn=True).key, replies))) == 10
    with pytest.raises(UserError, match="1 distinct task"):
        split([task("Ticket", answer="sales", info={"ticket_id": n}) for n in range(20)], single_turn=True)


def test_sorted_copies_of_one_task_are_not_taken_for_a_game():
    tasks = [task(f"Ticket {n // 20}", answer="sales", info={"ticket_id": n}) for n in range(200)]
    train, validation = split(tasks, num_train=8)
    assert not set(map(text_of, train)) & set(map(text_of, validation))


def test_a_hold_out_of_distinct_prompts_is_the_one_that_earlier_releases_chose():
    tasks = [ExportedTask([{"role": "user", "content": str(n)}], str(n), "{}") for n in range(20)]
    assert list(map(text_of, split(tasks)[1])) == ["3", "11", "15", "19"]


def test_another_environment_repeats_a_question_but_not_a_game(dataset):
    held_out = dataset([task("2+2", answer="4"), task("3+3", "Think.", answer="6"), task("", seed=1)], "other")
    same, reworded = task("2+2", answer=4), task("3+3", "Be brief.", answer=6)
    assert repeats(dataset([same, reworded, task("4+4")]), held_out).keys() == {same.task_id, reworded.task_id}
    assert repeats(dataset([task("", seed=n) for n in range(20)]), held_out) == {}


def test_a_mutant_with_a_validation_prompt_is_not_trained_on(dataset):
    source = TaskSource(dataset([task("Board 1"), task("Board 2")]), dataset([task("Board 3")]), 0, Reporter())
    mutants = [task("Board 3", seed=7), task("Board 4")]

    def mutate(parent, seed):
        made = mutants[seed]
        return SimpleNamespace(task=Task("quiz", "{}", made.task_id, made.payload), prompt=made.prompt)

    source._workers["quiz", "{}"] = SimpleNamespace(mutate=mutate)
    (level,) = source.fresh(1)
    assert [source.mutate(level, seed) is None for seed in (0, 1)] == [True, False]


def test_the_report_counts_shared_prompts_and_warns_of_repeats(skyvf, home):
    run = before_and_after(home / "run", [0, 0], [1, 1])
    run.write_start({"overlap": {"validation": 9, "same_prompt": 6, "trained_on": 3}})
    result = skyvf("report", "run")
    (shown,) = data_of(run.report)["runs"]
    assert shown["overlap"].startswith("6 of 9 validation tasks have the same prompt")
    assert shown["warnings"][0].startswith("3 of 9 validation tasks repeat a training task")
    assert "6 of 9 validation tasks" in result.stdout


@pytest.mark.parametrize(("module", "expected"), [("reverse_words", True), ("wordle", False)])
def test_only_a_plain_v1_taskset_shows_the_model_nothing_but_the_prompt(module, expected, monkeypatch):
    from skyrl_verifiers.worker.v1.adapter import V1Adapter

    monkeypatch.syspath_prepend(ROOT / "envs" / module)
    assert V1Adapter(module).tasks({}, ["train"]).single_turn is expected
