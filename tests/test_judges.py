"""An environment's calls to other models reach the run's judge, and one that is unanswered is never a reward."""

import asyncio
import json
import random
import re
import shlex
import sys
import textwrap
import time
from contextlib import asynccontextmanager
from email.utils import formatdate
from types import SimpleNamespace

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as LoopbackServer
from conftest import MODEL
from support.chat_server import chat_server, refused, said
from support.colours import END, save_babbler
from support.packages import ROOT, assert_refused, run, write_package
from support.rollouts import rig_for
from support.runs import episodes, metrics, quick

from skyrl_verifiers import JudgeOptions
from skyrl_verifiers.environments.install import install
from skyrl_verifiers.environments.process import inspecting
from skyrl_verifiers.environments.store import Store
from skyrl_verifiers.errors import UserError
from skyrl_verifiers.reporter import Reporter
from skyrl_verifiers.rollout import judge as judges
from skyrl_verifiers.rollout.gateway import Gateway
from skyrl_verifiers.rollout.server_client import _seconds
from skyrl_verifiers.worker.judge_calls import CallRouter, keeping_ledger
from skyrl_verifiers.worker.replies import completion, error_body
from skyrl_verifiers.worker.traffic import Incoming, Outgoing

CHAT = "/chat/completions"
QUESTION = {"model": "theirs", "messages": [{"role": "user", "content": "Is it good?"}]}
VERDICT = completion("served", 1, {"role": "assistant", "content": "yes"}, "stop", (7, 2))
USAGE = {"prompt_tokens": 7, "completion_tokens": 2}


@asynccontextmanager
async def judge_behind(answer, **options):
    """The judge, and each request that its server got."""
    seen = []

    async def handle(request):
        seen.append(SimpleNamespace(path=request.path, headers=request.headers, body=await request.json()))
        return await answer(len(seen))

    app = web.Application()
    app.router.add_post("/{path:.*}", handle)
    async with LoopbackServer(app) as server:
        settings = JudgeOptions(str(server.make_url("/v1")), **{"model": "mine", **options})
        async with judges.judge_for(settings, Reporter()) as judge:
            yield judge, seen


def in_turn(*statuses, **headers):
    async def answer(number):
        if number > len(statuses):
            return web.json_response(VERDICT)
        return web.json_response(error_body("No.", "no"), status=statuses[number - 1], headers=headers)

    return answer


@pytest.fixture
def pauses(monkeypatch):
    """The proxy's pauses, which take no time."""
    taken = []

    async def sleep(seconds):
        taken.append(seconds)

    monkeypatch.setattr(judges, "asyncio", SimpleNamespace(sleep=sleep, Semaphore=asyncio.Semaphore))
    monkeypatch.setattr(judges, "time", SimpleNamespace(monotonic=lambda: sum(taken)))
    return taken


async def test_a_server_that_is_busy_or_down_is_asked_again_after_longer_pauses(pauses):
    async with judge_behind(in_turn(429, 500, 503, 200)) as (judge, seen):
        answer = await judge(CHAT, QUESTION)
    assert json.loads(answer.body) == VERDICT
    assert [request.body for request in seen] == [QUESTION | {"model": "mine"}] * 5
    assert len(pauses) == 4
    assert pauses == sorted(pauses)


@pytest.mark.parametrize(("status", "calls"), [(500, 3), (401, 1), (400, 1)])
async def test_a_lasting_error_is_passed_on(pauses, status, calls):
    async with judge_behind(in_turn(*[status] * 9), max_retries=2) as (judge, seen):
        assert (await judge(CHAT, QUESTION)).status == status
    assert len(seen) == calls


async def test_retry_after_is_honoured_up_to_the_time_limit(pauses):
    async with judge_behind(in_turn(429, **{"Retry-After": "90"})) as (judge, _):
        assert (await judge(CHAT, QUESTION)).status == 200
    async with judge_behind(in_turn(429, **{"Retry-After": "90"}), timeout=60) as (judge, _):
        assert (await judge(CHAT, QUESTION)).status == 429
    assert pauses == [90]
    assert _seconds(formatdate(time.time() + 1000, usegmt=True)) == pytest.approx(1000, abs=60)
    assert [_seconds(text) for text in ("1.5", "", "soon", "-1", "nan")] == [1.5, None, None, None, None]


@pytest.mark.parametrize(
    ("body", "status"),
    [
        (b"<html>Log in</html>", 502),
        (b'{"choices": []}', 502),
        (b'data: {"choices": []}\n\ndata: {"error": "Overloaded"}\n\n', 502),
        (b'{"choices": [{"finish_reason": "length", "message": {"content": null}}]}', 422),
        (b'data: {"choices": [{"delta": {"content": "yes"}}]}\n\ndata: [DONE]\n\n', 200),
    ],
)
async def test_an_answer_with_no_reply_in_it_is_an_error(body, status):
    async def answer(number):
        return web.Response(body=body)

    async with judge_behind(answer, max_retries=0) as (judge, _):
        assert (await judge(CHAT, QUESTION)).status == status


async def test_a_reply_limit_that_the_judge_has_no_room_for_is_dropped():
    def answer(request):
        return refused(400, "The maximum context length is 8192.") if "max_tokens" in request else said("yes")

    with chat_server(answer) as (url, seen):
        async with judges.judge_for(JudgeOptions(url), Reporter()) as judge:
            assert (await judge(CHAT, QUESTION | {"max_tokens": 32_000})).status == 200
    assert len(seen) == 2


def test_only_the_same_episodes_asking_again_makes_up_for_a_failed_call():
    def ask(model="theirs"):
        body = json.dumps(QUESTION | {"model": model}).encode()
        return CallRouter(None, "", False)(Outgoing("POST", f"http://host.invalid{CHAT}", {}, body)).ended

    down, up = Incoming(503), Incoming(200, json.dumps(VERDICT).encode())
    with keeping_ledger() as group:
        with keeping_ledger() as episode:
            first, second = ask(), ask()
            assert "did not wait" in episode.problem
            first(down), second(up), ask("another")(up)
            assert "503" in episode.problem
            ask()(up)
            assert episode.problem is None
            ask()(down)
        with keeping_ledger():
            ask()(up)
    assert "503" in group.problem
    assert [call["answered"] for call in group.calls] == [False, True, True, True, False, True]


async def test_only_so_many_calls_are_sent_at_once():
    in_flight, most = set(), []

    async def answer(number):
        in_flight.add(number)
        await asyncio.sleep(0.02)
        most.append(len(in_flight))
        in_flight.remove(number)
        return web.json_response(VERDICT)

    async with judge_behind(answer, max_concurrent=3) as (judge, _):
        await asyncio.gather(*(judge(CHAT, QUESTION) for _ in range(12)))
    assert (len(most), max(most)) == (12, 3)


async def test_a_server_that_cannot_be_reached_is_found_at_the_start():
    with chat_server(said) as (url, _):
        pass
    with pytest.raises(UserError, match=r"correct judge\.base_url"):
        async with judges.judge_for(JudgeOptions(url), Reporter()):
            pass


@pytest.mark.parametrize(("listed", "asked"), [(["sole"], "sole"), (["one", "two"], "theirs")])
async def test_without_a_model_the_servers_only_one_is_asked(listed, asked):
    with chat_server(lambda request: said("yes"), listed) as (url, seen):
        async with judges.judge_for(JudgeOptions(url), Reporter()) as judge:
            await judge(CHAT, QUESTION)
    assert seen == [(None, QUESTION | {"model": asked})]


CALLS = """
    import asyncio, json, os, sys, urllib.request
    from contextlib import suppress
    import aiohttp, httpx, requests
    from skyrl_verifiers.worker.judge_calls import keeping_ledger, watch_calls

    gateway, secret, provider = sys.argv[1:]
    os.environ.pop("OPENAI_API_KEY", None)
    question = {"model": "theirs", "messages": [{"role": "user", "content": "Is it good?"}]}
    keys = {"Authorization": "Bearer their-key", "X-Api-Key": "their-key"}

    async def by_aiohttp(url):
        async with aiohttp.ClientSession(headers=keys) as session:
            return json.loads(await (await session.post(url, json=question)).content.read())

    class OnAiohttp(httpx.AsyncBaseTransport):  # As LiteLLM's is.
        async def handle_async_request(self, request):
            async with aiohttp.request("POST", str(request.url), data=request.content, headers=request.headers) as got:
                return httpx.Response(got.status, content=await got.content.read())

    async def by_httpx(url):
        async with httpx.AsyncClient(auth=("their", "key"), transport=OnAiohttp()) as client:
            return (await client.post(url, json=question)).json()

    CLIENTS = [
        lambda url: httpx.post(url, json=question, headers=keys).json(),
        lambda url: requests.post(url, json=question, headers=keys).json(),
        lambda url: json.load(urllib.request.urlopen(urllib.request.Request(url, json.dumps(question).encode(), keys))),
        lambda url: asyncio.run(by_aiohttp(url)),
        lambda url: asyncio.run(by_httpx(url)),
    ]

    watch_calls(gateway, secret, to_judge=False)
    assert "OPENAI_API_KEY" not in os.environ
    for call in CLIENTS:
        with keeping_ledger() as ledger:
            with suppress(Exception):
                call(f"{provider}/down/chat/completions")
            assert "theirs at 127.0.0.1" in ledger.problem and "503" in ledger.problem, ledger.problem
            call(f"{provider}/up/chat/completions")
            assert ledger.problem is None and [one["answered"] for one in ledger.calls] == [False, True]

    watch_calls(gateway, secret, to_judge=True)
    with keeping_ledger() as ledger:
        for call in CLIENTS:
            assert call(f"{provider}/down/chat/completions?key=their-key")["choices"][0]["message"]["content"] == "yes"
        assert CLIENTS[0](f"{gateway}/chat/completions")["model"] == "served"  # By the policy's own client.
        for name in ("a" * 24, "a" * 24 + ".1"):  # The policy's calls are never the judge's.
            own = httpx.post(f"{gateway}/chat/completions", json={"model": name}, headers={"X-Api-Key": secret})
            assert "not an episode in play" in own.text
        assert httpx.post(f"{provider}/up/messages", json={"text": "No model is called."}).status_code == 200
    assert [one["prompt_tokens"] for one in ledger.calls] == [7, 7, 0, 7, 7, 7]

    with keeping_ledger() as ledger, suppress(ConnectionError):
        httpx.post(f"{provider}/up/embeddings", json=question, headers={"Authorization": os.environ["OPENAI_API_KEY"]})
    assert "Export OPENAI_API_KEY" in ledger.problem
"""


async def test_a_call_in_any_library_is_watched_or_redirected_and_takes_no_key_along(monkeypatch):
    reached = []

    async def provide(request):
        reached.append(request.path)
        return web.json_response(VERDICT, status=503 if "down" in request.path else 200)

    app = web.Application()
    app.router.add_post("/{path:.*}", provide)
    monkeypatch.setenv("MY_KEY", "my-own-key")
    gateway = Gateway()
    async with (
        LoopbackServer(app) as provider,
        judge_behind(in_turn(), api_key_var="MY_KEY") as (judge, seen),
        gateway.serving(judge),
    ):
        words = gateway.base_url, gateway.secret, f"http://127.0.0.1:{provider.port}"
        await asyncio.to_thread(run, sys.executable, "-c", textwrap.dedent(CALLS), *words)
        async with aiohttp.ClientSession() as http:
            assert (await http.post(f"{gateway.base_url}/judge{CHAT}", json=QUESTION)).status == 401
    assert reached == [f"/down{CHAT}", f"/up{CHAT}"] * 5 + ["/up/messages"]
    assert [request.body for request in seen] == [QUESTION | {"model": "mine"}] * 6
    assert {request.headers["Authorization"] for request in seen} == {"Bearer my-own-key"}
    assert "their" not in str([dict(request.headers) for request in seen])


CHILDREN = """
    import os, subprocess, sys
    from skyrl_verifiers.worker.child_calls import redirect_children
    from skyrl_verifiers.worker.judge_calls import keeping_ledger, watch_calls

    gateway, secret, provider = sys.argv[1:]
    os.environ |= {"OPENAI_BASE_URL": provider, "OPENAI_API_KEY": "their-key"}
    watch_calls(gateway, secret, to_judge=True)
    redirect_children(gateway)
    child = '''if True:
        import openai
        from contextlib import suppress
        client = openai.OpenAI()
        for text in ("down", "up"):
            with suppress(openai.APIError):
                messages = [{"role": "user", "content": text}]
                print(client.chat.completions.create(model="theirs", messages=messages).model)
        for key in ("their-key", "another-providers"):
            with suppress(openai.APIError):
                client.with_options(api_key=key).post("/embeddings", body={"model": "theirs"}, cast_to=object)
    '''
    with keeping_ledger() as ledger:
        assert subprocess.check_output([sys.executable, "-c", child], env=dict(os.environ)) == b"served\\n"
    assert [one["answered"] for one in ledger.calls] == [False, True, True, False] and "503" in ledger.problem
    # It is now unknown which of two providers the key is for.
    os.environ["OPENAI_API_BASE"] = provider + "/other"
    with keeping_ledger() as ledger:
        subprocess.check_output([sys.executable, "-c", child])
    assert [one["answered"] for one in ledger.calls] == [True, True, False, False]
    assert "does not serve /embeddings" in ledger.problem
    assert os.environ["OPENAI_BASE_URL"] == provider and secret.encode() not in subprocess.check_output(["env"])
    assert b"OPENAI_BASE_URL=own" in subprocess.check_output(["env"], env={"OPENAI_BASE_URL": "own"})
"""


@pytest.mark.slow
async def test_a_child_process_reaches_the_judge_and_is_watched():
    reached = []

    async def provide(request):
        reached.append((request.path, request.headers["Authorization"]))
        return web.json_response({})

    app, gateway = web.Application(), Gateway()
    app.router.add_post("/{path:.*}", provide)
    async with (
        LoopbackServer(app) as provider,
        judge_behind(in_turn(503), max_retries=0) as (judge, seen),
        gateway.serving(judge),
    ):
        words = gateway.base_url, gateway.secret, str(provider.make_url("/v1"))
        await asyncio.to_thread(run, sys.executable, "-c", textwrap.dedent(CHILDREN), *words)
    assert reached == [("/v1/embeddings", "Bearer their-key")]
    assert [(request.body["model"], request.headers.get("Authorization")) for request in seen] == [("mine", None)] * 4


async def test_a_lazy_judge_is_loaded_once_at_its_first_call(monkeypatch):
    loaded = []

    def load(options):
        loaded.append(options.model)
        return SimpleNamespace(answer=lambda route, request: asyncio.sleep(0, route))

    monkeypatch.setattr(judges, "pkgutil", SimpleNamespace(resolve_name=lambda name: load))
    async with judges.judge_for(JudgeOptions(model="mine"), Reporter(), lazy=True) as judge:
        assert loaded == []
        assert [await judge(CHAT, QUESTION) for _ in range(2)] == [CHAT] * 2
    assert loaded == ["mine"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["judge.api_key_var=MY_KEY"], "judge.base_url"),
        (["judge.base_url=http://localhost/v1", "judge.api_key_var=not-a-name"], "not a variable's name"),
        (["judge.max_concurrent=0"], "positive"),
        (["backend=gpu", "judge.model=any"], "judge.device"),
    ],
)
def test_wrong_settings_are_refused(skyvf, overrides, message):
    assert_refused(skyvf("train", "reverse-words", "--dry-run", *overrides), message)


@pytest.mark.slow
@pytest.mark.parametrize("redirected", [True, False])
async def test_a_call_that_the_environment_hides_is_a_failure_and_never_a_zero(
    tokenizer, judged, monkeypatch, redirected
):
    def answer(request):
        text = request["messages"][0]["content"]
        asked = sum(one["messages"][0]["content"] == text for _, one in seen)
        if "down" in text or ("blip" in text and asked == 1):
            return refused(503, "Busy.")
        return said("0.75" if text.startswith("grade") else "Tell me more.", usage=USAGE)

    environment, task = judged
    scripts = {
        "a_0": ["hello", "fine"],
        "a_1": ["hello", "blip"],
        "a_2": ["hello", "down"],
        "a_3": ["hello", "cached blip"],
        "b_0": ["down", "fine"] * 2,
    }
    played = []
    with chat_server(answer) as (url, seen):
        async with rig_for(tokenizer, environment, max_retries=1) as rig:
            rig.generator.observe(played.extend)
            if redirected:
                rig.generator._judge = JudgeOptions(url, max_retries=0)
            else:
                monkeypatch.setenv("OPENAI_API_KEY", "their-key")
                monkeypatch.setenv("OPENROUTER_API_KEY", "their-key")
            output = await rig.generate(dict.fromkeys(scripts, task), scripts, args={} if redirected else {"url": url})
    rewards = [[one.reward for one in episode.trajectories] for episode in played]
    assert rewards == [[0.75], [0.75], [], [], []]
    assert [episode.failure.kind for episode in played[2:]] == ["scorer", "scorer", "environment"]
    assert all("their-model" in episode.failure.cause and "Busy" in episode.failure.cause for episode in played[2:])
    assert "Tell me more." in rig.text(output)
    trained = [token for token, bit in zip(output["response_ids"][0], output["loss_masks"][0], strict=True) if bit]
    assert tokenizer.decode(trained, skip_special_tokens=True) == "hellofine"
    assert {key for key, _ in seen} == {None if redirected else "Bearer their-key"}
    counted = output["rollout_metrics"]
    assert counted["judge/calls"] == len(seen)
    assert counted["judge/prompt_tokens"] == 7 * (len(seen) - counted["judge/unanswered"])


@pytest.fixture(scope="module")
def judged(tmp_path_factory):
    """It installs and exports with no key."""
    source = (ROOT / "tests/envs/classic_judged.py").read_text()
    folder = write_package(tmp_path_factory.mktemp("judged"), "judged", source, ["verifiers==0.3.1"])
    with inspecting(environment := install(Store(), str(folder), Reporter())) as worker:
        return environment, json.loads(next(worker.tasks({}, ["train"])[1])["payload"])


@pytest.mark.slow
async def test_the_judge_plays_a_v1_agent_that_names_a_model_and_is_not_trained(tokenizer, scenarios):
    with chat_server(lambda request: (200, VERDICT)) as (url, seen):
        async with rig_for(tokenizer, scenarios) as rig:
            rig.generator._judge = JudgeOptions(url, "served")
            output = await rig.generate({"a_0": {"partner": "trained"}}, args={"partner": {"model": "big-model"}})
    assert [request["model"] for _, request in seen] == ["served"]
    assert (len(rig.engine.calls), output["agents"]) == (1, ["player"])
    rig.assert_exact(output)
    assert output["rollout_metrics"]["judge/reply_tokens"] == 2


@pytest.mark.slow
async def test_a_judge_that_is_loaded_here_answers_as_the_model_does(tokenizer):
    from transformers import AutoModelForCausalLM

    messages = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    greedy = AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32").generate(**prompt, max_new_tokens=12)
    request = {"model": "theirs", "messages": messages, "max_completion_tokens": 12, "reasoning_effort": "low"}
    async with judges.judge_for(JudgeOptions(model=MODEL), Reporter()) as judge:
        answer = json.loads((await judge(CHAT, request)).body)
        no_json = await judge(CHAT, request | {"max_tokens": 1, "response_format": {"type": "json_object"}})
        too_long = await judge(CHAT, request | {"messages": [{"role": "user", "content": "word " * 10_000}]})
    expected = tokenizer.decode(greedy[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)
    assert answer["choices"][0]["message"]["content"] == expected
    assert (no_json.status, too_long.status) == (422, 400)
    with pytest.raises(UserError, match=r"Set judge\.model"):
        async with judges.judge_for(JudgeOptions(model="./no-such-folder"), Reporter()):
            pass


def rating(reply):
    return 2 * reply.count("please")


@pytest.mark.slow
def test_the_guides_environment_learns_from_a_judge_that_fails_one_call_in_five(skyvf, home, tokenizer):
    tiny_model = save_babbler(home / "model", tokenizer, {" please": 0.3, " no": 0.4, END: 0.3})
    example, commands = re.findall(r"```\w+\n(.*?)```", (ROOT / "docs/judges.md").read_text(), re.DOTALL)
    write_package(home / "manners", "manners", example)
    chance, errors = random.Random(0), []

    def answer(request):
        if chance.random() < 0.2:
            errors.append(chance.choice([429, 500]))
            return refused(errors[-1], "Not now.")
        return said(str(rating(request["messages"][0]["content"].partition("Reply: ")[2])), usage=USAGE)

    sizes = ["trainer.policy.optimizer_config.lr=3e-2", "generator.n_samples_per_prompt=4"]
    with chat_server(answer) as (url, seen):
        check, train = (shlex.split(re.sub(r"http\S+", url, line))[1:] for line in commands.splitlines())
        checked = skyvf(*check, "--tasks", "2", *quick(tiny_model), *sizes)
        trained = skyvf(*train, "run_dir=run", *quick(tiny_model), *sizes, "trainer.max_training_steps=6")
    assert re.search(r"calls \S+ at api.pinference.ai", checked.stderr), checked.stderr
    assert "tokens in" in checked.stdout
    assert trained.returncode == 0, trained.stderr
    assert len(errors) > 0.1 * len(seen)
    rows, steps = episodes(home / "run"), [row for row in metrics(home / "run") if row["step"]]
    assert len(rows) == 6 * 16
    for row in rows:
        assert row["reward"] == pytest.approx(rating(json.loads(row["messages"])[-1]["content"].strip()) / 9)
    assert {(step["judge/calls"], step["judge/unanswered"], step["rollout/num_retries"]) for step in steps} == {
        (16, 0, 0)
    }
    assert steps[-1]["reward/avg_raw_reward"] > steps[0]["reward/avg_raw_reward"] + 0.2
