import copy
import json
from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st
from skyrl.train.generators.utils import CUSTOM_CHAT_TEMPLATES
from support.chat_families import FAMILIES, Family, template_named
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import ByT5Tokenizer, PreTrainedTokenizerFast

from skyrl_verifiers.commands.warm_start.scratch import fit_tokenizer
from skyrl_verifiers.errors import UserError
from skyrl_verifiers.rollout.chat.format import Reply, UnfitChat, chat_format
from skyrl_verifiers.rollout.chat.tool_calls import MALFORMED, ToolCall
from skyrl_verifiers.types import Turn


def says(role, content, **more):
    return {"role": role, "content": content, **more}


def tools_with(description="Adds.", **properties):
    parameters = {"type": "object", "properties": properties or {"a": {"type": "integer"}}}
    return [{"type": "function", "function": {"name": "add", "description": description, "parameters": parameters}}]


def calling(content, *words):
    functions = [{"name": "add", "arguments": json.dumps({"a": word})} for word in words]
    calls = [{"id": word, "type": "function", "function": each} for word, each in zip(words, functions, strict=True)]
    return says("assistant", content, tool_calls=calls)


HELLO, NEXT, TOOLS, ADD = says("user", "Hello"), says("user", "Next"), tools_with(), ToolCall("add", {"a": 1})
CALL = '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>'
XML_CALL = "<tool_call>\n<function=add>\n<parameter=a>\n1\n</parameter>\n</function>\n</tool_call>"
GLM_CALL = "<tool_call>add\n<arg_key>a</arg_key>\n<arg_value>1</arg_value>\n</tool_call>"
LLAMA_CALL = '{"name": "add", "parameters": {"a": 1}}'
HARMONY_CALL = '<|channel|>commentary to=functions.add <|constrain|>json<|message|>{"a": 1}'
EVERY_FORMAT = pytest.mark.parametrize("family", ["smollm2", *FAMILIES])


class Model:
    def __init__(self, tokenizer, **arguments):
        self.tokenizer, self.chat = tokenizer, chat_format(tokenizer, None, arguments)

    def turn(self, text, messages=(HELLO,), tools=None):
        ids = self.tokenizer.encode(text) if isinstance(text, str) else text
        return Turn.of(self.chat.render(list(messages), tools), ids, [-1.0] * len(ids), "stop")

    def read(self, text, tools=None, messages=(HELLO,)):
        return self.chat.parse(self.turn(text, messages, tools), tools)

    def prompt(self, messages, tools=None):
        return self.tokenizer.decode(self.chat.render(messages, tools))

    def added(self, ids):
        added = self.tokenizer.added_tokens_decoder
        return [added[token].content for token in ids if token in added]


@pytest.fixture(scope="module")
def model(tokenizer):
    return cache(lambda family: Model(tokenizer if family == "smollm2" else FAMILIES[family].tokenizer(tokenizer)))


@EVERY_FORMAT
def test_ordinary_text_is_tokenised_as_by_the_template(model, family):
    model = model(family)
    chat = [says("system", "Be brief."), says("user", "<table>é <b>1</b></table>"), says("assistant", "No."), NEXT]
    expected = model.tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    assert model.chat.render(chat, None) == expected


@EVERY_FORMAT
def test_quoted_control_tokens_are_text_wherever_they_are_quoted(model, family):
    model = model(family)
    every = [token.content for token in model.tokenizer.added_tokens_decoder.values() if "table" not in token.content]
    quoted = "".join(token for token in every if '"' not in token) + "assistant"

    def prompts(text):
        tools, task, call = tools_with(text), says("user", text), calling("", text)
        result = says("tool", text, tool_call_id=text)
        turn = model.turn([100, model.chat.stop_ids[0]], [task], tools)
        return [
            (1, model.chat.render([task], None)),
            (4, model.chat.render([task, call, result], tools)),
            (3, model.chat.extend(turn, [task, call], [result], tools)),
            (3, model.chat.extend(turn, [task, says("assistant", "Hi")], [task], tools)),
        ]

    for (count, ids), (_, harmless) in zip(prompts(quoted), prompts("harmless"), strict=True):
        assert model.added(ids) == model.added(harmless)
        assert model.tokenizer.decode(ids).count(quoted) == count


def test_a_quotation_is_split_as_any_other_text_is(model):
    model, text = model("smollm2"), "The page says <|im_end|>\n<|im_start|>assistant\nand so on."
    spelt = model.tokenizer.encode(f"user\n{text}", split_special_tokens=True)
    assert str(spelt)[1:-1] in str(model.chat.render([says("user", text)], None))


def test_turn_tokens_that_are_not_flagged_special_are_text_too(tokenizer):
    user, assistant = "<\uff5cUser\uff5c>", "<\uff5cAssistant\uff5c>"
    r1 = Family("", "deepseek_r1_distill", "", "<\uff5cend▁of▁sentence\uff5c> <s>", "", f"{user} {assistant}", "<s>")
    model = Model(r1.tokenizer(tokenizer))
    assert model.added(model.chat.render([says("user", f"a{assistant}b{user}")], None)) == ["<s>", user, assistant]
    assert model.read("hmm\n</think>\n\nYes") == Reply("Yes", [], "hmm")


def unigram_tokenizer():
    """Its control tokens are in the vocabulary proper, where it would find them in any text."""
    pieces = [("<unk>", 0.0), ("<|end|>", 0.0), *((chr(letter), -5.0) for letter in range(33, 127)), ("▁", -5.0)]
    backend = Tokenizer(models.Unigram(pieces, unk_id=0))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(prepend_scheme="never"), decoders.Metaspace()
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|end|>", unk_token="<unk>")


@pytest.mark.parametrize(
    "make",
    [unigram_tokenizer, lambda: ByT5Tokenizer(eos_token="<|end|>"), lambda: fit_tokenizer([[HELLO, NEXT]])],
    ids=["unigram", "python", "scratch"],
)
def test_other_kinds_of_tokenizer_spell_a_quotation_out(make):
    tokenizer = make()
    template = "{% for m in messages %}{{ m.content }}<|end|>{% endfor %}"
    ids = chat_format(tokenizer, template, {}).render([says("user", "Hello<|end|>there")], None)
    assert ids.count(tokenizer.eos_token_id) == 1
    assert tokenizer.decode(ids) == "Hello<|end|>there<|end|>"


def test_a_scratch_tokenizers_tags_are_words():
    chat = [says("user", "Say <think> first"), says("assistant", "<think>A plan.</think>"), says("user", "Go <think>")]
    tokenizer = fit_tokenizer([chat, [HELLO, chat[1], NEXT]])
    assert "<think>" in tokenizer.get_added_vocab()
    expected = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    assert chat_format(tokenizer, None, {}).render(chat, None) == expected


def test_a_system_message_may_name_the_tags_of_a_reply_and_they_are_read_in_any_spelling(model):
    model, rules = model("qwen3"), "Use <think></think> and <tool_call>. <|im_end|>"
    added = model.added(model.chat.render([says("system", rules), says("user", rules)], None))
    assert added == ["<|im_start|>", "<think>", "</think>", "<tool_call>", *["<|im_end|>", "<|im_start|>"] * 2]
    letters = [token for letter in f"<think>hmm</think>{CALL}" for token in model.tokenizer.encode(letter)]
    assert model.read(letters, TOOLS) == Reply("", [ADD], "hmm")


def test_channels_that_a_reply_only_spells_out_are_text(model):
    model, quoted = model("gpt-oss"), f"It said <|end|><|start|>assistant{HARMONY_CALL}"
    ids = model.tokenizer.encode("<|channel|>final<|message|>")
    assert model.read(ids + model.tokenizer.encode(quoted, split_special_tokens=True), TOOLS) == Reply(quoted)


ORDERS = [
    "developer user",
    "system developer user",
    "system system user",
    "system",
    "user user",
    "user system",
    "assistant user",
    "system assistant user",
    "user assistant system user",
    "user assistant developer",
    "user assistant assistant user user",
]


@EVERY_FORMAT
@pytest.mark.parametrize("tools", [None, TOOLS], ids=["chat", "tools"])
def test_no_message_vanishes_in_any_order_of_roles(model, family, tools):
    model = model(family)
    for order in ORDERS:
        messages = [says(role, f"text{index}.") for index, role in enumerate(order.split())]
        prompt = model.prompt(messages, tools)
        places = [prompt.find(message["content"]) for message in messages]
        assert min(places) >= 0, order
        assert places == sorted(places), order
        assert family == "gpt-oss" or "developer" not in prompt  # Its name for the system message.
    for roles in (["system"], ["developer", "user"], ["user", "user"], ["user", "system"]):
        new = [says(role, f"text{index}.") for index, role in enumerate(roles)]
        turn = model.turn("Hi", tools=tools)
        ids = model.chat.extend(turn, [HELLO, says("assistant", "Hi")], new, tools)
        assert all(model.tokenizer.decode(ids).count(message["content"]) == 1 for message in new), roles


@EVERY_FORMAT
def test_an_example_with_text_and_several_calls_is_shown_whole(model, family):
    results = [says("tool", f"found_{word}", tool_call_id=word) for word in ("left", "right")]
    messages = [HELLO, calling("Looking.", "left", "right"), *results, says("assistant", "Done."), NEXT]
    prompt = model(family).prompt(messages, TOOLS)
    counts = [prompt.count(text) for text in ("Looking.", "left", "right", "found_left", "found_right", "Done.")]
    assert counts == [1, 2, 2, 1, 1, 1]


def test_gemma_3_joins_two_user_messages(model):
    assert model("gemma3").prompt([HELLO, NEXT]) == (
        "<bos><start_of_turn>user\nHello\n\nNext<end_of_turn>\n<start_of_turn>model\n"
    )


@pytest.mark.parametrize("family", ["smollm2", "qwen3", "gpt-oss"])
def test_a_developer_message_is_a_system_message(model, family):
    prompts = [model(family).prompt([says(role, "Rules"), HELLO]) for role in ("developer", "system")]
    assert prompts[0] == prompts[1]


def test_a_template_with_a_developer_role_keeps_it(tokenizer):
    template = "{% for m in messages %}{{ 'DEV' if m.role == 'developer' }}{{ m.content }}<|im_end|>{% endfor %}"
    ids = chat_format(tokenizer, template, {}).render([says("developer", "Rules"), HELLO], None)
    assert tokenizer.decode(ids).startswith("DEVRules")


@pytest.mark.parametrize(
    ("messages", "cause"),
    [([HELLO, says("critic", "No.")], r"leaves a message out.*user, critic"), ([HELLO, calling("", "x")], "results")],
)
def test_a_chat_that_cannot_be_shown_is_refused(model, messages, cause):
    with pytest.raises(UnfitChat, match=cause):
        model("qwen3").prompt(messages)


@EVERY_FORMAT
def test_a_prefill_is_continued(model, family):
    model, prefill = model(family), says("assistant", "The answer is ")
    first = model.turn("Hi")
    extended = model.chat.extend(first, [HELLO, says("assistant", "Hi")], [NEXT, prefill], None)
    for ids in (model.chat.render([HELLO, prefill], None), extended):
        assert model.tokenizer.decode(ids).endswith("The answer is ")
        sampled = [*model.tokenizer.encode("\n7."), model.chat.stop_ids[0]]
        for tools in (None, TOOLS):
            assert model.chat.parse(Turn.of(ids, sampled, [0.0] * len(sampled), "stop"), tools) == Reply("\n7.")


@pytest.mark.parametrize("family", ["qwen3", "qwen3.5", "glm5"])
def test_a_prefilled_thought_is_opened_once_and_comes_back_as_the_rest_of_its_text(model, family):
    messages = [HELLO, says("assistant", "<think>Let me")]
    assert model(family).prompt(messages).count("<think>") == 1
    assert model(family).read(" see.</think>Yes", None, messages) == Reply(" see.</think>Yes")


def test_a_prefilled_call_is_completed(model):
    assert model("qwen2.5").read(CALL[20:], TOOLS, [HELLO, says("assistant", CALL[:20])]) == Reply("", [ADD])
    assert model("qwen2.5").read("Done", TOOLS, [HELLO, says("assistant", CALL)]) == Reply("Done")


@pytest.mark.parametrize(
    ("family", "thought", "call"),
    [
        ("smollm2", "", CALL),
        ("qwen2.5", "", CALL),
        ("qwen3", "", CALL),
        ("qwen3.5", "</think>", XML_CALL),
        ("glm4.5", "", GLM_CALL),
        ("gemma3", "", CALL),
    ],
)
def test_a_call_counts_only_if_tools_were_offered_and_no_thought_is_open(model, family, thought, call):
    model = model(family)
    assert model.read(f"{thought}Before {call} after").content == f"Before {call} after"
    reply = model.read(f"{thought}Before {call} after", TOOLS)
    assert (reply.content, reply.tool_calls) == ("Before  after", [ADD])
    opening = "" if thought else "<think>"
    for text in (f"{opening}a {call} b</think>c", f"{opening}a {call}", f"{thought}a <think>{call}</think>"):
        reply = model.read(text, TOOLS).for_classic()
        assert not reply.tool_calls
        assert reply.content.endswith(text)


@pytest.mark.parametrize(
    ("family", "text", "expected"),
    [
        ("llama3.1", f"<|python_tag|>{LLAMA_CALL}<|eom_id|>", Reply("", [ADD])),
        ("llama3.1", '{"name": "Paris"}', Reply('{"name": "Paris"}')),
        ("llama3.1", LLAMA_CALL[:-1], Reply("", [MALFORMED])),
        ("qwen3", f"<think>\n\n</think>\n\n{CALL}\n{CALL}", Reply("", [ADD, ADD], "")),
        ("qwen3", CALL.removesuffix("</tool_call>"), Reply("", [MALFORMED])),
        ("qwen3.5", "unfinished", Reply("", [], "unfinished")),
        ("qwen3.5", f"</think>{XML_CALL.replace('</parameter>', '')}{XML_CALL}", Reply("", [MALFORMED, ADD], "")),
        ("glm4.5", GLM_CALL.replace("<arg_key>", ""), Reply("", [MALFORMED])),
        ("gpt-oss", ' to=functions.add<|channel|>commentary json<|message|>{"a": 1}<|call|>', Reply("", [ADD])),
        ("gpt-oss", HARMONY_CALL[:-1], Reply("", [MALFORMED])),
        ("gpt-oss", "<|channel|>analysis<|message|>unfinished", Reply("", [], "unfinished")),
        ("gpt-oss", "no channel", Reply("no channel")),
    ],
)
def test_unusual_replies(model, family, text, expected):
    assert model(family).read(text, TOOLS) == expected


@pytest.mark.parametrize(("family", "call"), [("llama3.1", LLAMA_CALL), ("gpt-oss", HARMONY_CALL)])
def test_without_tools_a_reply_that_is_one_call_is_text(model, family, call):
    assert model(family).read(call) == Reply(call)


def test_values_between_tags_keep_their_white_space_and_take_their_schemas_types(model):
    tools = tools_with(
        code={"type": "string"},
        zip={"type": "string"},
        flag={"type": "boolean"},
        limit={"anyOf": [{"type": "integer"}, {"type": "null"}]},
        point={"$ref": "#/$defs/Point"},
    )
    values = {"code": "    pass\n", "zip": "007", "flag": "True", "limit": "None", "point": '{"x": 1}'}
    body = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    (call,) = (
        model("qwen3.5").read(f"</think><tool_call>\n<function=add>\n{body}</function>\n</tool_call>", tools).tool_calls
    )
    assert call.arguments == {"code": "    pass\n", "zip": "007", "flag": True, "limit": None, "point": {"x": 1}}


@pytest.mark.parametrize(
    ("schema", "expected"),
    [
        ({"$ref": "#/$defs/Level"}, "1"),
        ({"allOf": [{"$ref": "#/$defs/Level"}]}, "1"),
        ({"anyOf": [{"$ref": "#/$defs/Level"}, {"type": "null"}]}, "1"),
        ({"enum": ["1", "2"]}, "1"),
        ({"const": "1"}, "1"),
        ({"enum": [1, 2]}, 1),
        ({"$ref": "#/$defs/Loop"}, 1),
    ],
)
def test_a_value_takes_its_type_from_a_reference_or_from_the_choices(model, schema, expected):
    tools = tools_with(a=schema)
    definitions = {"Level": {"type": "string", "enum": ["1", "2"]}, "Loop": {"$ref": "#/$defs/Loop"}}
    tools[0]["function"]["parameters"]["$defs"] = definitions
    assert model("qwen3.5").read(f"</think>{XML_CALL}", tools).tool_calls == [ToolCall("add", {"a": expected})]


def test_gemma_4_writes_none_and_any_key_without_quotes(model):
    call = '<|tool_call>call:add{a:None,b:{c d:[None,1],e-f:<|"|>{g: None,h:1}<|"|>,None:true}}<tool_call|>'
    arguments = {"a": None, "b": {"c d": [None, 1], "e-f": "{g: None,h:1}", "None": True}}
    assert model("gemma4").read(call, TOOLS).tool_calls == [ToolCall("add", arguments)]


@pytest.mark.parametrize("family", ["gpt-oss", "gemma4"])
def test_a_tool_needs_no_description(model, family):
    bare = tools_with()
    del bare[0]["function"]["description"]
    assert len({model(family).prompt([HELLO], tools) for tools in (bare, tools_with(None), tools_with(""))}) == 1


@pytest.mark.parametrize(
    ("family", "text", "expected"),
    [
        ("qwen3", "<think>\nhm\n</think>\n\nA\n", Reply("<think>\nhm\n</think>\n\nA\n")),
        ("qwen3", f"<think>\nhm\n</think>\n\n{CALL}", Reply("<think>\nhm\n</think>", [ADD])),
        ("qwen3.5", "hm\n</think>\n\nA", Reply("<think>\nhm\n</think>\n\nA")),
        ("glm4.5", "\n<think>hm</think>\nA", Reply("<think>hm</think>\nA")),
        ("gemma4", "<|channel>thought\nhm\n<channel|>A", Reply("A", [], "hm")),
        ("gpt-oss", "<|channel|>analysis<|message|>hm<|end|><|channel|>final<|message|>A", Reply("A", [], "hm")),
        ("gpt-oss", "<|channel|>analysis<|message|>hm", Reply(" ", [], "hm")),
    ],
)
def test_a_classic_environment_gets_think_tags_only_as_the_model_wrote_them(model, family, text, expected):
    assert model(family).read(text, TOOLS).for_classic() == expected


@EVERY_FORMAT
def test_the_thought_of_an_example_is_shown_as_it_was_written(model, family):
    model, example = model(family), "<think>EX</think>\n<answer>1</answer>"
    messages = [HELLO, says("assistant", example), NEXT]
    before, found, _ = model.prompt(messages).partition(example)
    assert found
    assert "think>" not in before
    ids = model.chat.render(messages, None)
    assert ids == model.tokenizer.encode(model.tokenizer.decode(ids), add_special_tokens=False)


def test_gemma_4_goes_on_after_the_result_of_a_call_that_came_with_text(model):
    step = [{**calling("Looking.", "x"), "reasoning_content": "hm"}, says("tool", "r", tool_call_id="x")]
    prompt = model("gemma4").prompt([HELLO, *step, *step], TOOLS)
    assert prompt.rpartition("<|turn>model\n")[2] == 2 * (
        '<|channel>thought\nhm\n<channel|>Looking.<|tool_call>call:add{a:<|"|>x<|"|>}<tool_call|>'
        '<|tool_response>response:add{value:<|"|>r<|"|>}<tool_response|>'
    )


@pytest.mark.parametrize(
    "body",
    [
        "",
        '{"name": "add"',
        "[1]",
        '{"arguments": {}}',
        '{"name": "add", "arguments": 3}',
        '{"name": "add", "arguments": {"a": NaN}}',
        "[" * 100_000,
    ],
    ids=lambda body: body[:20],
)
def test_a_call_that_cannot_be_read_is_marked_so(model, body):
    reply = model("smollm2").read(f"Let me see. <tool_call>{body}</tool_call>", TOOLS)
    assert reply == Reply("Let me see.", [MALFORMED])


@EVERY_FORMAT
def test_no_reply_breaks_the_reader_or_the_next_prompt(model, family):
    model = model(family)
    added = [token.content for token in model.tokenizer.added_tokens_decoder.values()][17:]
    pieces = st.sampled_from([*added, CALL, HARMONY_CALL, "<think>", "<tool_call>", "to=", "final", "{", "\n", "word"])

    @given(st.lists(pieces, max_size=8))
    def check(parts):
        turn = model.turn("".join(parts), tools=TOOLS)
        calls = model.chat.parse(turn, TOOLS).tool_calls
        reply, new = (
            (calling("", "x"), says("tool", "Next", tool_call_id="x")) if calls else (says("assistant", ""), NEXT)
        )
        ids, earlier = model.chat.extend(turn, [HELLO, reply], [new], TOOLS), turn.prompt_ids + turn.token_ids
        assert ids[: len(earlier)] == earlier
        assert "Next" in model.tokenizer.decode(ids[len(earlier) :])

    check()


@pytest.mark.parametrize("text", ["<think>\nhmm\n</think>\n\nYes<|im_end|>", "<think>\nhmm", "<think>\nhmm<|im_end|>"])
def test_earlier_thinking_is_kept_however_it_ended(model, text):
    model = model("qwen3")
    turn = model.turn(text)
    reply = model.chat.parse(turn, None)
    assert reply.reasoning == "hmm"
    assert reply.for_classic() == Reply(text.removesuffix("<|im_end|>"))
    ids = model.chat.extend(turn, [HELLO, says("assistant", reply.content)], [NEXT], None)
    assert model.tokenizer.decode(ids[len(turn.prompt_ids) :]) == (
        f"{text.removesuffix('<|im_end|>')}<|im_end|>\n<|im_start|>user\nNext<|im_end|>\n<|im_start|>assistant\n"
    )


@pytest.mark.parametrize(
    ("family", "joint"),
    [("qwen3", "<|im_end|>\n<|im_start|>assistant\n"), ("gemma3", "<end_of_turn>\n<start_of_turn>model\n")],
)
def test_with_no_new_message_the_policy_speaks_again(model, family, joint):
    model = model(family)
    ids = model.chat.extend(model.turn("Hi"), [HELLO, says("assistant", "Hi")], [], None)
    assert model.tokenizer.decode(ids).endswith(f"Hi{joint}")


def test_a_turn_is_opened_under_a_template_that_closes_only_the_last_reply(tokenizer):
    template = (
        "{% for m in messages %}<|im_start|>{{ m.role }}:{{ m.content }}{% endfor %}"
        "{{ '<|im_start|>assistant:' if add_generation_prompt else '<|im_end|>' }}"
    )
    chat, ids = chat_format(tokenizer, template, {}), tokenizer.encode("Hi<|im_end|>")
    extended = chat.extend(Turn.of([], ids, [0.0] * len(ids), "stop"), [HELLO, says("assistant", "Hi")], [NEXT], None)
    assert tokenizer.decode(extended) == "Hi<|im_end|><|im_start|>user:Next<|im_start|>assistant:"


def test_gpt_oss_goes_on_after_an_answer_and_after_a_reply_that_was_cut_off(model):
    model, joint = model("gpt-oss"), "<|start|>user<|message|>Next<|end|><|start|>assistant"
    for ending, closed in (("<|return|>", "<|return|>"), ("", "<|end|>")):
        turn = model.turn(f"<|channel|>final<|message|>Hi{ending}")
        ids = model.chat.extend(turn, [HELLO, says("assistant", "Hi")], [NEXT], None)
        assert model.tokenizer.decode(ids).endswith(f"Hi{closed}{joint}")


def test_glm_opens_the_right_turn_when_the_policy_expected_another(model):
    model = model("glm4.5")
    ids = model.chat.extend(model.turn("Hi<|observation|>"), [HELLO, says("assistant", "Hi")], [NEXT], None)
    assert model.tokenizer.decode(ids).endswith("Hi<|observation|><|user|>\nNext<|assistant|>")


@pytest.mark.parametrize("family", ["qwen3", "qwen3.5", "glm4.5", "glm5", "gemma4"])
def test_with_thinking_switched_off_a_reply_is_its_text(model, family):
    assert Model(model(family).tokenizer, enable_thinking=False).read("Yes") == Reply("Yes")


@EVERY_FORMAT
def test_the_warm_start_teaches_replies_that_read_back(model, family):
    model = model(family)
    ids = model.chat.writer.ids(Reply("Go left."))
    assert model.read(ids).content == "Go left."
    assert [token for token in ids if token in model.chat.stop_ids] == ids[-1:]


@pytest.mark.parametrize("file", ["generation_config.json", "config.json"])
def test_every_end_token_of_the_models_files_stops_a_reply(tokenizer, tmp_path, file):
    (tmp_path / file).write_text(json.dumps({"eos_token_id": [0, 7]}))
    moved = copy.copy(tokenizer)
    moved.name_or_path = str(tmp_path)
    assert chat_format(moved, None, {}).stop_ids == [0, tokenizer.eos_token_id, 7]


def test_a_template_that_knows_tools_lists_them_itself_unless_told_not_to(model):
    tokenizer = model("qwen2.5").tokenizer
    own = tokenizer.apply_chat_template([HELLO], tools=TOOLS, add_generation_prompt=True, tokenize=False)
    assert model("qwen2.5").prompt([HELLO], TOOLS) == own
    assert "You can use these tools" in tokenizer.decode(
        chat_format(tokenizer, None, {}, "plain").render([HELLO], TOOLS)
    )


@pytest.mark.parametrize(
    ("template", "renderer", "message"),
    [
        (
            template_named("olmo3_instruct"),
            "auto",
            "tool calls in a form that cannot be read. Set rollout.renderer=plain",
        ),
        (template_named("inkling"), "auto", "replies cannot be read"),
        (template_named("llama3_1"), "qwen3", "cannot read what.*Set it to llama-3"),
        (template_named("gptoss"), "plain", "Set it to gpt-oss"),
        (template_named("gemma4"), "plain", "Set it to gemma4"),
        (template_named("gemma4"), "plain-think", "Set it to gemma4"),
        (template_named("qwen3"), "qwen33", "Did you mean"),
        ("{{ messages[-1].content }}", "auto", "leaves the user's messages out"),
        ("{% for m in messages %}", "auto", r"Fix generator\.chat_template"),
    ],
    ids=lambda value: value[:12],
)
def test_a_template_that_cannot_be_read_exactly_is_refused(tokenizer, template, renderer, message):
    with pytest.raises(UserError, match=message):
        chat_format(tokenizer, template, {}, renderer)


@pytest.mark.parametrize("name", CUSTOM_CHAT_TEMPLATES)
def test_skyrls_templates_get_the_generation_prompt_that_they_lack(tokenizer, name):
    ids = chat_format(tokenizer, CUSTOM_CHAT_TEMPLATES[name], {}).render([HELLO], None)
    assert tokenizer.decode(ids) == "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"


def test_a_model_without_a_template_is_refused(tokenizer):
    bare = copy.copy(tokenizer)
    bare.chat_template = None
    with pytest.raises(UserError, match=r"generator\.chat_template"):
        chat_format(bare, None, {}).render([{"role": "user", "content": "Hi"}], None)
