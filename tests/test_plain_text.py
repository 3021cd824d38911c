"""The completions API: plain text in, and exactly the sampled tokens trained on."""

import copy
import json
from contextlib import asynccontextmanager

import openai
import pytest
from openai.types.completion_create_params import CompletionCreateParamsStreaming
from skyrl.train.dataset import PromptDataset
from support.chat_server import chat_server, refused
from support.classic import OTHERS, beside_game
from support.engine import Say, ScriptedEngine
from support.hub import local_hub
from support.packages import assert_refused
from support.rollouts import engine_policy, rig_for
from support.runs import episodes, largest_difference, quick
from test_requests import RUN, line_for
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

from skyrl_verifiers.commands.inputs.data import Silent, fitting
from skyrl_verifiers.config.schema import RunConfig
from skyrl_verifiers.data.schema import ExportedTask, write_tasks
from skyrl_verifiers.data.tasks import TaskDataset
from skyrl_verifiers.environments.install import install
from skyrl_verifiers.environments.store import Store
from skyrl_verifiers.errors import UserError
from skyrl_verifiers.reporter import Reporter
from skyrl_verifiers.rollout import fields
from skyrl_verifiers.rollout.chat.format import chat_format
from skyrl_verifiers.worker.tasks import classic_row, classic_task, stored_text


@pytest.fixture(scope="module")
def base(tokenizer):
    bare = copy.deepcopy(tokenizer)
    bare.chat_template = None
    return bare


@pytest.fixture(scope="module")
def pieces():
    """Like Llama 2's: it begins a text with a BOS and a space, and takes that space off again."""
    inner = Tokenizer(models.BPE())
    inner.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    inner.decoder = decoders.Metaspace(prepend_scheme="first")
    inner.train_from_iterator(["a cat sat, <s> \n"], trainers.BpeTrainer(special_tokens=["<s>", "</s>"]))
    inner.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(tokenizer_object=inner, bos_token="<s>", eos_token="</s>")


@asynccontextmanager
async def writing(tokenizer, *script, **options):
    scripted = ScriptedEngine(tokenizer, 1000)
    scripted.play({"a_0": script})
    async with scripted.client() as client:
        policy = await engine_policy(client, chat_format(tokenizer, None, {}), RUN, **options)
        async with line_for(policy, classic=True) as line:

            async def write(prompt, **given):
                answer = (await line.post("completions", json={"model": line.session.id, "prompt": prompt, **given}))[1]
                return answer["choices"][0]["text"] if "choices" in answer else answer["error"]["message"]

            line.write, line.calls = write, scripted.calls
            yield line


def spelt(tokenizer, text):
    """As the tokenizer would not."""
    return [token for letter in text for token in tokenizer.encode(letter)]


@pytest.mark.parametrize("model", ["base", "tokenizer"])
@pytest.mark.parametrize(
    ("stop", "grown", "added"),
    [
        (None, "Once upon END then", " then"),
        (None, "Once\n\n upon END\n\nthen", "\n\nthen"),  # As Verifiers joins messages.
        (None, "Onceupon END then", " then"),
        (None, "Once upon END", ""),
        (" END", "Once upon END then", " then"),
        (" END", "Once upon Ever", " Ever"),
        (" END", "Once\n\n upon\n\n END then", " then"),
        (" END", "Once\n\n upon\n\nthen END", "\n\nthen END"),
    ],
)
async def test_a_prompt_that_grew_extends_the_sampled_ids(request, tokenizer, model, stop, grown, added):
    first = spelt(tokenizer, " upon END")
    async with writing(request.getfixturevalue(model), Say(first), "a time") as line:
        assert await line.write("Once", stop=stop) == " upon END".removesuffix(stop or "")
        assert await line.write(grown, stop=stop) == "a time"
    (row,) = line.rows()
    assert row.prompt_ids == tokenizer.encode("Once")
    assert line.calls[1].prompt == row.prompt_ids + first + tokenizer.encode(added)


@pytest.mark.parametrize(("append_only", "text"), [(True, "Once upon<|im_end|> then"), (False, "Once upon then")])
async def test_a_sampled_end_token_stays_in_the_history_unless_that_is_written_anew(base, append_only, text):
    async with writing(base, " upon", append_only=append_only) as line:
        await line.write("Once" + await line.write("Once") + " then")
    assert (base.decode(line.calls[1].prompt), len(line.rows())) == (text, 1 if append_only else 2)


async def test_another_prompt_or_a_chat_does_not_go_on_from_a_plain_one(tokenizer):
    async with writing(tokenizer) as line:
        await line.write("Once")
        await line.write("Once more")
        await line.ask(*line.session.calls[1].messages, {"role": "user", "content": "Go on"})
    assert line.calls[1].prompt == tokenizer.encode("Once more")
    assert tokenizer.decode(line.calls[2].prompt).startswith("<|im_start|>system")


async def test_bos_comes_once_and_no_space_is_lost_or_added(pieces):
    async with writing(pieces, Say(pieces.encode("cat", add_special_tokens=False), "length")) as line:
        assert await line.write("a") == " cat"
        await line.write("a cat, sat <s>")
    assert line.calls[0].prompt == pieces.encode("a")
    assert pieces.decode(line.calls[1].prompt) == "<s> a cat, sat <s>"
    assert line.calls[1].prompt.count(pieces.bos_token_id) == 1


async def test_text_never_becomes_control_tokens(base):
    async with writing(base, Say(base.encode(" b"), "length")) as line:
        await line.write("<|im_start|>a")
        await line.write("<|im_start|>a b<|endoftext|>")
    assert base.decode(line.calls[1].prompt) == "<|im_start|>a b<|endoftext|>"
    assert set(base.all_special_ids).isdisjoint(line.calls[1].prompt)


@pytest.mark.parametrize(
    ("asked", "named"),
    [
        ({"suffix": "end"}, "'suffix'"),
        ({"echo": True}, "echo=true"),
        ({"best_of": 2}, "best_of=2"),
        ({"logprobs": 5}, "logprobs=5"),
        ({"tools": [{"type": "function"}]}, "'tools'"),
        ({"add_special_tokens": False}, "add_special_tokens=false"),
        ({"prompt": ["a", "b"]}, "several texts"),
        ({"prompt": [1, 2]}, "token ids"),
    ],
)
async def test_what_cannot_be_honoured_is_refused_by_name(base, asked, named):
    async with writing(base) as line:
        assert named in await line.write(**{"prompt": "Once", **asked})
    assert (line.calls, named in str(line.session.refusal)) == ([], True)


def test_no_field_of_openais_is_unaccounted_for():
    ruled = {*fields.SERVED_WITH_TEXT, *fields.WITHOUT_EFFECT, *fields.THE_RUNS, *fields.ONLY_WITH_TEXT}
    assert CompletionCreateParamsStreaming.__annotations__.keys() - ruled == {"suffix"}


async def test_an_empty_prompt_fails_its_episode_and_a_chat_with_a_base_model_stops_the_run(base):
    async with writing(base) as line:
        assert ("is empty" in await line.write(""), line.session.refusal) == (True, None)
        await line.ask()
    assert (line.calls, "has no chat template" in str(line.session.refusal)) == ([], True)


@pytest.mark.parametrize("stream", [False, True])
async def test_openais_client_gets_the_sampled_logprobs_and_ids(base, stream):
    async with (
        writing(base, " upon a") as line,
        openai.AsyncOpenAI(base_url=line.gateway.base_url, api_key=line.gateway.secret) as client,
    ):
        answer = await client.completions.create(
            model=line.session.id, prompt="Once", logprobs=0, stream=stream, extra_body={"return_token_ids": True}
        )
        (answer,) = [chunk async for chunk in answer] if stream else [answer]
    (sampled,), (choice,) = line.calls, answer.choices
    assert (choice.text, choice.logprobs.token_logprobs) == (" upon a", sampled.logprobs)
    assert (choice.prompt_token_ids, choice.token_ids) == (sampled.prompt, sampled.ids)


def test_prompts_are_stored_as_chats_and_measured_without_a_template(tokenizer, base, tmp_path):
    def dataset(plain):
        made = [classic_task({"prompt": "one" + " two" * extra}, plain) for extra in (2, 3)]
        assert classic_row(made[0].payload) == {"prompt": "one two two"}
        tasks = [ExportedTask(task.prompt, str(n), stored_text(task.payload)) for n, task in enumerate(made)]
        write_tasks(tmp_path / f"{plain}.parquet", tasks, "story", "story", {})
        return TaskDataset.read([str(tmp_path / f"{plain}.parquet")])

    cfg = RunConfig()
    cfg.trainer.max_prompt_length = 3
    for model in (tokenizer, base):
        assert fitting(dataset(True), "training", cfg, chat_format(model, None, {}), Silent()).task_ids() == {"0"}
    assert len(PromptDataset(str(tmp_path / "True.parquet"), tokenizer, 100, num_workers=1)) == 2
    cfg.trainer.max_prompt_length = 10_000
    with pytest.raises(UserError, match="has no chat template"):
        fitting(dataset(False), "training", cfg, chat_format(base, None, {}), Silent())


@pytest.mark.slow
@pytest.mark.parametrize("release", ["0.3.1", "0.1.9.post3", "0.1.7.post0", "0.1.3.post0"])
async def test_each_release_plays_exactly(base, release):
    scripts = {
        "1_0": [Say(spelt(base, " upon"), "length"), " a time"],
        "1_1": [Say([base.eos_token_id]), " so"],
        "1_2": [" flood"],
    }
    row = {"prompt": "Once", "answer": "end", "example_id": 0}
    async with rig_for(base, beside_game(release, "story"), max_retries=0) as rig:
        output = await rig.generate(dict.fromkeys(scripts, row), scripts)
    rig.assert_exact(output)
    assert output["stop_reasons"] == ["stop", "stop", "length"]
    assert output["rewards"][:2] == pytest.approx([0.17, 0.09])
    assert rig.text(output).replace("\n\n", "") == "Once upon Then a time<|im_end|>"


@pytest.mark.slow
def test_a_base_model_is_checked_trained_and_evaluated(skyvf, home, tiny_model, monkeypatch):
    gpt2 = AutoTokenizer.from_pretrained("openai-community/gpt2")
    model = AutoModelForCausalLM.from_pretrained(tiny_model)
    model.resize_token_embeddings(len(gpt2), mean_resizing=False)
    model.config.eos_token_id = model.generation_config.eos_token_id = gpt2.eos_token_id
    for part in (gpt2, model):
        part.save_pretrained(home / "base")
    with local_hub() as hub:
        monkeypatch.setenv("PRIME_API_BASE_URL", hub.url)
        hub.publish("ann/story", OTHERS["story.py"], day="2026-01-20")
        # It plays under 0.3.1 too, but would get lists where it may expect strings.
        assert install(Store(), "ann/story", Reporter()).verifiers == "0.1.9.post3"

    checked = json.loads(skyvf("check", "ann/story", "--json", *quick(home / "base")).stdout)
    assert [span["trained"] for span in checked["example"]["rows"][0]] == [False, True, False, True]
    trained = skyvf("train", "ann/story", "run_dir=run", *quick(home / "base"))
    assert trained.returncode == 0, trained.stderr
    assert largest_difference(home / "base", home / "run/model") > 0
    for episode in episodes(home / "run"):
        written = [message["content"] for message in json.loads(episode["messages"])]
        assert (len(written), episode["reward"]) == (4, pytest.approx(len("".join(written[1:])) / 100))
    assert skyvf("eval", "--model", "run").returncode == 0
    assert_refused(skyvf("train", "reverse-words", *quick(home / "base")), "has no chat template")

    def answer(request):
        if "messages" in request:
            return refused(400, "This model has none, so you must provide a chat template.")
        return 200, {"model": "served", "choices": [{"text": " upon", "finish_reason": "stop"}]}

    with chat_server(answer) as (url, seen):
        served = skyvf("eval", "ann/story", "--base-url", url, "--output-dir", "served")
        assert served.returncode == 0, served.stderr
        assert seen[-1][1]["prompt"].endswith("once upon Then")
        assert_refused(skyvf("eval", "reverse-words", "--base-url", url), "has no chat template")
    assert {episode["reward"] for episode in episodes(home / "served", "eval")} == {0.15}
