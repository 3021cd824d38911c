"""`skyvf eval --base-url`, against scripted servers and a real one."""

# ruff: noqa: F811 - The fixtures are imported.

import json
import re
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import pytest
from conftest import MODEL
from support.chat_server import chat_server, refused, said
from support.colours import flaws, write_flawed  # noqa: F401
from support.packages import ROOT, assert_refused, contents, write_package
from support.runs import episodes

KEY = "sk-a-key-for-tests"


def free_port():
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        return holder.getsockname()[1]


def test_failures_are_counted_and_never_scored_and_the_key_is_not_saved(skyvf, home, flaws, monkeypatch):
    busy = [refused(429, "slow down")]

    def answer(request):
        if not (task := re.fullmatch(r"Task (\d+): .* (\w+)\.", request["messages"][-1]["content"])):
            return said("Hello")
        usage = {"prompt_tokens": 9, "completion_tokens": 5}
        return {
            "0": lambda: refused(500, f"no luck with {KEY}"),
            "1": lambda: said("", "content_filter"),
            "2": lambda: (200, {"choices": []}),
            "3": lambda: said("So wrong"),
            "4": lambda: busy.pop() if busy else said(f"So {task[2]}"),
            "5": lambda: said(f"So {task[2]} END and on", "length", usage),
        }.get(task[1], lambda: said(f"So {task[2]}", usage=usage))()

    monkeypatch.setenv("MY_KEY", KEY)
    monkeypatch.setenv("OPENAI_API_KEY", "not asked for")
    words = (f"data.val_data={write_flawed(home, flaws, numbers=range(8))}", "generator.sampling_params.stop=[END]")
    with chat_server(answer) as (url, seen):
        result = skyvf(
            "eval", "flaws", "--base-url", url, "--api-key-var", "MY_KEY", "--json", "--output-dir=out", *words
        )
    assert result.returncode == 0, result.stderr
    record = json.loads(result.stdout)
    assert (record["episodes"], record["failed"], record["reward"]["mean"], record["reward"]["tasks"]) == (8, 3, 0.8, 5)
    assert record["model"]["name"] == "served"
    rows = {row["task_id"][-1]: row for row in episodes(home / "out", "eval")}
    assert [rows[task]["reward"] for task in "01234567"] == [None, None, None, 0, 1, 1, 1, 1]
    assert "status 500" in rows["0"]["error"]
    assert json.loads(rows["4"]["retried"]) == []
    assert json.loads(rows["5"]["messages"])[-1]["content"] == "So blue END"
    assert (rows["5"]["stop_reason"], rows["5"]["num_tokens"]) == ("stop", 5)
    assert {key for key, _ in seen} == {f"Bearer {KEY}"}
    assert set(seen[-1][1]) == {"model", "messages", "temperature", "max_tokens"}
    assert KEY not in result.stdout + result.stderr + str(rows) + str(contents(home / "out"))


@pytest.mark.parametrize(
    ("answer", "models", "words", "phrase"),
    [
        (refused(404, "no such model"), ["served"], "--model sevred", "Did you mean 'served'"),
        (said("Hello"), ["served"], "--model other", "answers as 'served'"),
        (said("Hello"), ["one", "two"], "", "It lists: one, two"),
        (refused(401, "no key"), ["served"], "", "--api-key-var"),
        (refused(404, "no such route"), [], "--model served", "ends in /v1"),
        ((200, "<html>"), ["served"], "", "not a chat completion"),
        (said("Hello"), ["served"], "--api-key-var NOT_EXPORTED", "is not set"),
    ],
)
def test_a_wrong_server_or_model_is_refused_before_any_episode(skyvf, home, monkeypatch, answer, models, words, phrase):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with chat_server(lambda request: answer, models) as (url, seen):
        assert_refused(skyvf("eval", "reverse-words", "--base-url", url, *words.split()), phrase)
    assert [key for key, _ in seen] in ([], [None])
    assert not list(home.glob("[de]*"))


def test_a_dead_server_and_an_address_with_a_key_are_refused(skyvf, home):
    with socket.socket() as holder:  # Bound and not listening.
        holder.bind(("127.0.0.1", 0))
        place = f"127.0.0.1:{holder.getsockname()[1]}/v1"
        assert_refused(skyvf("eval", "reverse-words", "--base-url", f"http://{place}"), "Start the server")
        assert_refused(skyvf("eval", "reverse-words", "--base-url", place), "http://localhost:8000/v1")
        for url in (f"http://me:{KEY}@{place}", f"http://{place}?key={KEY}"):
            result = skyvf("eval", "reverse-words", "--base-url", url)
            assert_refused(result, "--api-key-var")
            assert KEY not in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("api", ["v1", "classic"])
def test_tool_calls_go_both_ways(skyvf, home, scenarios, tmp_path, api):
    def answer(request):
        if "max_tokens" in request:
            return refused(400, "Use 'max_completion_tokens' instead.")
        last = request["messages"][-1]
        if last["role"] == "tool" or "tools" not in request or len(request["messages"]) > 2:
            return said(f"It is {last['content']}")
        function = {"name": request["tools"][0]["function"]["name"], "arguments": '{"a": 2, "b": 3}'}
        return said(None, "tool_calls", tool_calls=[{"id": "theirs", "type": "function", "function": function}])

    game = (ROOT / "tests/envs/classic_game.py").read_text()
    # With no training tasks, which an evaluation does not need.
    classic = write_package(tmp_path / "game", "served-game", game, ["verifiers==0.3.1"]), "env.args.train=0"
    with chat_server(answer) as (url, seen):
        words = ["scenarios"] if api == "v1" else classic
        result = skyvf("eval", *words, "env.args.tools=true", "--base-url", url, "--output-dir", "out")
    assert result.returncode == 0, result.stderr
    for row in episodes(home / "out", "eval"):
        assert "It is sum=5" in row["messages"]
        assert row["reward"] is not None
    *_, call, output = next(request for _, request in seen if request["messages"][-1]["role"] == "tool")["messages"]
    assert call["tool_calls"][0]["id"] == output["tool_call_id"]


@pytest.mark.slow
def test_a_full_context_is_scored_and_a_server_that_breaks_is_not(skyvf, home, flaws):
    def answer(request):
        return refused(400, "exceeds the available context size") if len(request["messages"]) > 4 else said("No")

    words = ("flaws", f"data.val_data={write_flawed(home, flaws, 'endless', range(2))}", "--json")
    with chat_server(answer) as (url, _):
        record = json.loads(skyvf("eval", *words, "--base-url", url).stdout)
    assert (record["failed"], record["truncated"], record["turns"]["max"]) == (0, 1, 2)
    answers = [said("Hello")]
    with chat_server(lambda request: answers.pop() if answers else refused(500, "down")) as (url, _):
        result = skyvf("eval", *words, "--base-url", url)
    assert result.returncode == 1
    assert "2 of 2 episodes failed" in result.stderr
    assert json.loads(result.stdout)["reward"] is None


@pytest.mark.slow
def test_a_real_server_gives_the_replies_of_the_local_engine(skyvf, home):
    port = free_port()
    command = [
        Path(sys.executable).with_name("transformers"),
        "serve",
        MODEL,
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
    ]
    words = ("eval", "reverse-words", "--tasks", 6, "--model")
    with subprocess.Popen([*command, "--device", "cpu", "--dtype", "float32"]) as server:
        try:
            while server.poll() is None:
                with suppress(OSError), build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{port}/health"):
                    break
                time.sleep(0.5)
            url = f"http://127.0.0.1:{port}/v1"
            assert_refused(skyvf(*words, "another", "--base-url", url), "pinned to")
            served = skyvf(*words, MODEL, "--base-url", url, "--output-dir", "served")
        finally:
            server.kill()
    assert served.returncode == 0, served.stderr
    assert skyvf(*words, MODEL, "--output-dir", "local").returncode == 0
    columns = ("task_id", "messages", "reward", "stop_reason", "num_tokens")
    one, other = (
        [[row[name] for name in columns] for row in episodes(home / out, "eval")] for out in ("served", "local")
    )
    assert len(one) == 6
    assert one == other
