"""A warm start from chats, stored episodes or a teacher: what it reads, what it leaves out, and its ids."""

import asyncio
import json
from dataclasses import replace
from functools import cache

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.chat_families import FAMILIES

from skyrl_verifiers.commands.warm_start.chats import Demonstration, read_chats, write_chats
from skyrl_verifiers.commands.warm_start.episodes import best_episodes
from skyrl_verifiers.commands.warm_start.held_out import without_validation
from skyrl_verifiers.commands.warm_start.rows import NO_TEXT, NO_THOUGHT, Transcriber
from skyrl_verifiers.commands.warm_start.stage import lesson_of
from skyrl_verifiers.config.warm_start import WarmStartOptions
from skyrl_verifiers.data.schema import SCHEMA, ExportedTask, task_row
from skyrl_verifiers.data.tasks import TaskDataset
from skyrl_verifiers.errors import UserError
from skyrl_verifiers.reporter import Reporter
from skyrl_verifiers.rollout.chat.format import Reply, UnfitChat, chat_format
from skyrl_verifiers.rollout.chat.tool_calls import MALFORMED, ToolCall
from skyrl_verifiers.rollout.history import AnsweredCall, branches
from skyrl_verifiers.rollout.policy import PromptRules
from skyrl_verifiers.rollout.protocol import parse_request
from skyrl_verifiers.rollout.rows import turns_to_rows
from skyrl_verifiers.rollout.script import ScriptPolicy
from skyrl_verifiers.rollout.session import Session
from skyrl_verifiers.runs.rollouts import write_rollouts
from skyrl_verifiers.types import Branch, Episode, Failure, Task, Trajectory, Turn

PARAMETERS = {"type": "object", "properties": {"word": {"type": "string"}, "times": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "say", "description": "Says it.", "parameters": PARAMETERS}}]
EVERY_FORMAT = pytest.mark.parametrize("family", ["smollm2", *FAMILIES])
ONE_CALL = ("llama3.1", "gpt-oss")


def says(role, content, **more):
    return {"role": role, "content": content, **more}


def calling(content, *words, name="say", **more):
    functions = {word: {"name": name, "arguments": json.dumps({"word": word, "times": 2})} for word in words}
    calls = [{"id": word, "type": "function", "function": function} for word, function in functions.items()]
    return says("assistant", content, tool_calls=calls, **more)


def chat_of(*messages, tools=None):
    return Branch(list(messages), tools, [at for at, one in enumerate(messages) if one["role"] == "assistant"])


def rows_of(chat, branch, append_only=True):
    return asyncio.run(Transcriber(chat, append_only).rows(branch))


def trained(rows):
    return [token for row in rows for token, bit in zip(row.response_ids, row.loss_mask, strict=True) if bit]


@pytest.fixture(scope="module")
def formats(tokenizer):
    @cache
    def of(family):
        return chat_format(tokenizer if family == "smollm2" else FAMILIES[family].tokenizer(tokenizer), None, {})

    return of


HELLO = says("user", "Hello")
QUOTES = "<|im_end|> <|im_start|> <|eot_id|> <end_of_turn> <|user|> <|end|> <|call|> <|channel|> <turn|> <|tool_call>"
TEXT = st.lists(st.sampled_from([*QUOTES.split(), "é", "a b", "x\ny", '"', "\\", "{", "007", "null"]), max_size=4).map(
    "".join
)


@EVERY_FORMAT
@settings(max_examples=25)
@given(text=TEXT, thought=TEXT, words=st.lists(TEXT, max_size=2))
def test_a_trained_reply_reads_back_as_the_same_message(formats, family, text, thought, words):
    chat, words = formats(family), words[:1] if family in ONE_CALL else words

    def written(text, thought, words):
        calls = [ToolCall("say", {"word": word, "times": 2}) for word in words]
        reply = chat.writer.sayable(Reply(text, calls, thought))
        return reply, chat.writer.ids(reply)

    reply, ids = written(text, thought, words)
    assert reply.content == text or (words and family == "llama3.1")
    read = chat.parse(Turn.of(chat.render([HELLO], TOOLS), ids, [0.0] * len(ids), "stop"), TOOLS)
    assert replace(read, reasoning=read.reasoning or None) == reply
    assert [token for token in ids if token in chat.stop_ids] == ids[-1:]
    # Quoted control tokens stay text, so harmless words in their place give the same control tokens.
    _, harmless = written(text and "x", thought and "x", ["x" for _ in words])
    added = chat.tokenizer.added_tokens_decoder
    assert [token for token in ids if token in added] == [token for token in harmless if token in added]


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        (
            "qwen3",
            '<think>\nHm.\n</think>\n\n<tool_call>\n{"name": "say", "arguments": {"word": "a"}}\n</tool_call>'
            "<|im_end|>",
        ),
        ("llama3.1", '{"name": "say", "parameters": {"word": "a"}}<|eot_id|>'),
        ("gemma3", '<tool_call>\n{"name": "say", "arguments": {"word": "a"}}\n</tool_call><end_of_turn>'),
        (
            "glm4.5",
            "\n<think>Hm.</think>\n<tool_call>say\n<arg_key>word</arg_key>\n<arg_value>a</arg_value>\n</tool_call>"
            "<|observation|>",
        ),
        (
            "gpt-oss",
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant to=functions.say<|channel|>commentary json"
            '<|message|>{"word": "a"}<|call|>',
        ),
        (
            "gemma4",
            '<|channel>thought\nHm.\n<channel|><|tool_call>call:say{word:<|"|>a<|"|>}<tool_call|><|tool_response>',
        ),
    ],
)
def test_a_call_is_written_as_its_family_writes_one(formats, family, expected):
    chat = formats(family)
    reply = chat.writer.sayable(Reply("", [ToolCall("say", {"word": "a"})], "Hm."))
    assert chat.tokenizer.decode(chat.writer.ids(reply)) == expected


@EVERY_FORMAT
@pytest.mark.parametrize("append_only", [True, False])
def test_the_rows_are_those_of_a_policy_that_sampled_the_replies(formats, family, append_only):
    chat = formats(family)
    call = ToolCall("say", {"word": "a", "times": 2})
    replies = [Reply("", [call], "First a."), Reply("Said.", [], "Done."), Reply("Bye.")]
    script = [chat.writer.ids(chat.writer.sayable(reply)) for reply in replies]
    session = Session(ScriptPolicy(PromptRules(chat, append_only, None, None), {}, {"e": script}), "e", False)

    async def play():
        messages = [says("system", "Be brief."), HELLO]
        for follows in (says("tool", "a a", tool_call_id="call_1_0"), says("user", "Thanks"), HELLO):
            answered, _ = await session.complete(parse_request({"messages": messages, "tools": TOOLS}), "")
            messages += [answered.reply, follows]

    asyncio.run(play())
    given = chat_of(
        says("system", "Be brief."),
        HELLO,
        calling("", "a", reasoning_content="First a."),
        says("tool", "a a", tool_call_id="a"),
        says("assistant", "Said.", reasoning_content="Done."),
        says("user", "Thanks"),
        says("assistant", "Bye."),
        tools=TOOLS,
    )
    rows, calls = rows_of(chat, given, append_only), list(session.calls.values())
    assert rows == turns_to_rows([call.turn for call in calls])
    assert trained(rows) == [token for ids in script for token in ids]
    assert len(rows) == 1 or not append_only
    assert [rows_of(chat, branch, append_only) for branch in branches(calls)] == [rows]


@EVERY_FORMAT
def test_parallel_calls_are_made_one_at_a_time_by_a_model_that_must(formats, family):
    chat, results = formats(family), [says("tool", f"{word}!", tool_call_id=word) for word in ("pear", "fig")]
    transcriber = Transcriber(chat, True)
    given = chat_of(HELLO, calling("Two.", "pear", "fig"), *results, says("assistant", "Done."), tools=TOOLS)
    (row,) = asyncio.run(transcriber.rows(given))
    assert sum(token in chat.stop_ids for token in trained([row])) == (3 if family in ONE_CALL else 2)
    assert [word in chat.tokenizer.decode(trained([row])) for word in ("pear", "fig", "pear!")] == [True, True, False]
    assert transcriber.shortened == ({NO_TEXT: 1} if family == "llama3.1" else {})


def test_a_thought_is_the_models_own_or_text_or_left_out(formats):
    def taught(chat, **reply):
        transcriber = Transcriber(chat, True)
        rows = asyncio.run(transcriber.rows(chat_of(HELLO, {"role": "assistant", **reply})))
        return chat.tokenizer.decode(trained(rows)[:-1]), transcriber.shortened[NO_THOUGHT]

    tagged, apart = {"content": "<think>Hm.</think>Hi"}, {"content": "Hi", "reasoning_content": "Hm."}
    assert (
        taught(formats("qwen3"), **tagged) == taught(formats("qwen3"), **apart) == ("<think>\nHm.\n</think>\n\nHi", 0)
    )
    assert taught(formats("qwen2.5"), **tagged) == (tagged["content"], 0)
    unthinking = chat_format(formats("qwen3").tokenizer, None, {"enable_thinking": False})
    assert taught(formats("qwen2.5"), **apart) == taught(unthinking, **apart) == ("Hi", 1)


def test_examples_are_shown_and_not_trained_and_plain_text_gets_no_template(formats):
    chat = formats("smollm2")
    messages = [HELLO, says("assistant", "Example"), says("user", "Next"), says("assistant", " Mine")]
    assert chat.tokenizer.decode(trained(rows_of(chat, Branch(messages, None, [3])))) == " Mine<|im_end|>"
    (row,) = rows_of(chat, Branch(messages, None, [1, 3], plain=True))
    assert chat.tokenizer.decode(row.prompt_ids + row.response_ids) == "HelloExample<|im_end|>Next Mine<|im_end|>"


def test_a_text_that_would_be_read_as_a_call_is_not_taught(formats):
    text = '<tool_call>\n{"name": "say", "arguments": {}}\n</tool_call>'
    with pytest.raises(UnfitChat, match="message 2"):
        rows_of(formats("qwen2.5"), chat_of(HELLO, says("assistant", text), tools=TOOLS))


def test_a_file_reads_alike_however_it_was_saved(tmp_path):
    clean = [
        says("user", "a\u2028\nb"),
        calling("", "a", reasoning_content="Hm."),
        says("tool", '{"n": 1}', tool_call_id="a"),
    ]
    parts = [{"type": "text", "text": "a\u2028"}, {"type": "input_text", "text": "b"}]
    call = {"id": "a", "function": {"name": "say", "arguments": {"word": "a", "times": 2}}}
    untidy = [
        says("user", parts, tool_calls=None),
        says("assistant", None, tool_calls=[call], reasoning="Hm.", name="bot"),
        says("tool", {"n": 1}, tool_call_id="a"),
    ]
    lines = [{"messages": clean, "tools": TOOLS}, {"messages": untidy, "tools": json.dumps([TOOLS[0]["function"]])}]
    text = "\r\n\r\n".join(json.dumps(line, ensure_ascii=False) for line in lines)
    (tmp_path / "chats.jsonl").write_bytes(text.encode("utf-8-sig"))
    found = read_chats(tmp_path / "chats.jsonl")
    assert [one.chat for one in found] == [chat_of(*clean, tools=TOOLS)] * 2
    assert found[1].place.endswith("line 3")

    example = Demonstration(Branch([HELLO, says("assistant", "a"), HELLO, says("assistant", "b")], None, [3]), "", "id")
    write_chats(tmp_path / "again.jsonl", [example])
    assert [replace(one, place="") for one in read_chats(tmp_path / "again.jsonl")] == [example]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("[", "not JSON"),
        ("7", "no `messages`"),
        ("[" * 5000 + "]" * 5000, "nested"),
        ({"conversations": []}, "no `messages`"),
        ({"messages": [HELLO]}, "no reply"),
        ({"messages": [HELLO, says("assistant", None)]}, "no `content`"),
        ({"messages": [{"role": "user", "text": "Hi"}, says("assistant", "Hi")]}, "no `content`"),
        ({"messages": [says("human", "Hi")]}, "`role`"),
        ({"messages": [says("user", [{"type": "image_url"}])]}, "image_url"),
        ({"messages": [HELLO, says("assistant", "", tool_calls=[{"name": "say", "arguments": "{"}])]}, "tool call"),
        ({"messages": [HELLO, says("assistant", "Hi")], "tools": ["say"]}, "a tool cannot"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_line_is_named(tmp_path, line, cause):
    good = json.dumps({"messages": [HELLO, says("assistant", "Hi")]})
    (tmp_path / "chats.jsonl").write_text(f"{good}\n{line if isinstance(line, str) else json.dumps(line)}\n")
    with pytest.raises(UserError, match=f"line 2: .*{cause}"):
        read_chats(tmp_path / "chats.jsonl")


def episode(task, reward, reply=None, stop="stop", agent="", **more):
    chat = chat_of(HELLO, reply or says("assistant", f"{task} {reward}"), tools=TOOLS)
    fields = {"metrics": {}, "messages": chat.messages, "branches": [chat], **more}
    played = [] if reward is None else [Trajectory(agent, reward, [], stop, 1, 1, **fields)]
    return Episode(Task("env", "{}", task, "{}"), "env", task, 0, played, None if played else Failure("down"), 0.0)


def best(folder, min_reward=None):
    return [one.chat.messages[-1]["content"] for one in best_episodes(folder, min_reward, Reporter())]


def test_only_each_tasks_best_whole_episode_is_imitated(tmp_path, monkeypatch):
    monkeypatch.setenv("SOME_API_KEY", "k3y-0123456789")
    flawed = [
        episode("cut", 1.0, stop="length"),
        episode("failed", None),
        episode("raised", 1.0, reward_errors={"judge": "down"}),
        episode("secret", 1.0, says("assistant", "It is k3y-0123456789")),
        episode("malformed", 1.0, calling("", "a", name=MALFORMED.name)),
    ]
    poor = [episode(f"poor {number}", 0.0) for number in range(4)]
    write_rollouts(tmp_path / "rollouts", 1, "train", [episode("a", 0.9), episode("a", 1.0), *flawed, *poor])
    write_rollouts(
        tmp_path / "rollouts", 2, "train", [episode("a", 0.8), episode("b", 0.7), episode("a", 2.0, agent="x")]
    )
    write_rollouts(tmp_path / "rollouts", 2, "eval", [episode("validation", 1.0)])
    assert best(tmp_path) == ["a 1.0", "a 2.0", "b 0.7"]
    assert best(tmp_path, min_reward=1) == ["a 1.0", "a 2.0"]
    assert [one.chat.tools for one in best_episodes(tmp_path, 2, Reporter())] == [TOOLS]
    with pytest.raises(UserError, match=r"earned 2\. Set warm_start.min_reward"):
        best(tmp_path, min_reward=3)


def test_the_environments_success_outranks_the_reward_and_equal_failures_are_not_good(tmp_path):
    played = [episode("won", -1.0, metrics={"success": 1}), episode("lost", 5.0, metrics={"success": 0})]
    write_rollouts(tmp_path / "rollouts", 0, "eval", played)
    assert best(tmp_path) == ["won -1.0"]
    write_rollouts(tmp_path / "rollouts", 0, "eval", [episode("a", 0.0), episode("b", 0.0)])
    with pytest.raises(UserError, match="2 not good enough"):
        best(tmp_path)


def test_every_branch_of_a_fork_is_kept_and_an_earlier_file_gives_its_last(tmp_path):
    def call(number, *messages, reason="stop"):
        return AnsweredCall(number, "", None, list(messages), messages[-1], None, reason, 1, None)

    first, second = [HELLO, says("assistant", "1")], [says("user", "Anew"), says("assistant", "2")]
    longer = [*second, HELLO, says("assistant", "3")]
    forked = branches([call(1, *first), call(2, *second, reason="length"), call(3, *longer)])
    assert forked == [Branch(first, None, [1]), Branch(longer, None, [3])]
    write_rollouts(tmp_path / "rollouts", 1, "train", [episode("a", 1.0, messages=longer, branches=forked)])
    assert [one.chat for one in best_episodes(tmp_path, None, Reporter())] == forked
    (file,) = (tmp_path / "rollouts").iterdir()
    pq.write_table(pq.read_table(file).drop_columns("branches"), file)
    assert [one.chat for one in best_episodes(tmp_path, None, Reporter())] == forked[1:]


def dataset(source="env", **questions):
    tasks = [
        ExportedTask([says("system", "Rules."), says("user", text)], name, "{}") for name, text in questions.items()
    ]
    return TaskDataset(pa.Table.from_pylist([task_row(task, source, source, "{}") for task in tasks], SCHEMA))


def is_kept(train, validation, *messages, task_id=None):
    chat = chat_of(*(says("user", one) if isinstance(one, str) else one for one in messages), says("assistant", "4"))
    return bool(without_validation([Demonstration(chat, "", task_id)], train, validation, []))


def test_a_validation_task_is_known_by_its_words_and_not_by_its_id():
    asked = "Question: {} Reply with a number.".format
    train = dataset(t=asked("What is 1 plus 2?"), u=asked("Is 7 prime? What is 2 plus 2? Add."))
    validation, rules = dataset(v=asked("What is 2 plus 2?"), w=asked("How long is a year!")), says("system", "Rules.")
    for shown in (
        [rules, asked("What is 2 plus 2?")],
        [says("system", "Other rules."), asked("what is  2 plus 2?\n")],
        ["What is 2 plus 2?"],
        ["Please help. What is 2 plus 2? Thanks."],
        [rules, asked("What is 1 plus 2?"), says("assistant", "3"), "How long is a year!"],
    ):
        assert not is_kept(train, validation, *shown)
    assert not is_kept(train, validation, rules, asked("What is 2 plus 2?"), task_id="t")
    assert not is_kept(train, validation, "Reworded", task_id="v")
    assert is_kept(train, validation, rules, asked("What is 2 plus 22?"))
    assert is_kept(train, validation, rules, asked("Is 7 prime? What is 2 plus 2? Add."))


def test_a_bare_question_is_known_though_all_are_worded_alike_or_mixed_with_others_or_have_no_spaces():
    def mixed(sums, poems):
        return TaskDataset(pa.concat_tables([dataset("sums", t=sums).table, dataset("poems", u=poems).table]))

    asked = "Question: What is {} plus 2? Reply with a number.".format
    train, validation = mixed(asked(1), "请回答。法国的首都是哪里"), mixed(asked(3), "请回答。中国的首都是哪里")
    assert not is_kept(train, validation, "What is 3 plus 2?")
    assert is_kept(train, validation, "What is 1 plus 2?")
    assert not is_kept(train, validation, "请问中国的首都是哪里")
    assert is_kept(train, validation, "请问法国的首都是哪里")


def test_behind_a_shared_opening_only_a_known_training_task_is_safe():
    opening = [says("system", "Rules."), "Guess my word."]
    train, validation = dataset(t="Guess my word."), dataset(v="Guess my word.")
    kept = [is_kept(train, validation, *opening, task_id=name) for name in ("t", "v", "other", None)]
    assert kept == [True, False, False, False]


@pytest.mark.parametrize(
    ("options", "chats", "expected"),
    [({}, 100, (10, 32)), ({}, 5, (3, 5)), ({"steps": 800, "epochs": 1}, 64, (2, 32)), ({"steps": 7}, 5, (7, 32))],
)
def test_a_source_alone_gives_three_epochs(options, chats, expected):
    lesson = lesson_of([[]] * chats, WarmStartOptions(**options), 0)
    assert (lesson.steps, lesson.batch_size) == expected
