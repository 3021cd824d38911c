"""Environments that run the policy's code, under real Verifiers releases. All that code stops by itself."""

import asyncio
import functools
import json
import shlex
import socket
from contextlib import asynccontextmanager

import psutil
import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from markdown_it import MarkdownIt
from support import rollouts
from support.packages import ROOT, running, write_package
from support.rollouts import rig_for, workers
from support.sandboxes import agents, stand_in

from skyrl_verifiers.config.rollout import SandboxOptions
from skyrl_verifiers.environments.install import install
from skyrl_verifiers.environments.store import Store
from skyrl_verifiers.errors import UserError
from skyrl_verifiers.reporter import Reporter

pytestmark = pytest.mark.slow

CLASSIC_TASK = {"prompt": [{"role": "user", "content": "Go."}], "answer": "42", "example_id": 0}
SMALL = SandboxOptions(memory_gb=0.3, disk_gb=0.05, max_processes=40, output_mb=0.0005)


@pytest.fixture(autouse=True)
def programs(tmp_path, monkeypatch):
    monkeypatch.setattr(rollouts, "WINDOW", 3000)
    stand_in(tmp_path / "bin", monkeypatch)
    return tmp_path / "bin"


@pytest.fixture(scope="module")
def coder(tmp_path_factory):
    @functools.cache
    def installed(release):
        name = "v1_coder" if release == "0.4.0" else "classic_coder"
        source = (ROOT / f"tests/envs/{name}.py").read_text()
        folder = write_package(tmp_path_factory.mktemp(name), name, source, [f"verifiers=={release}"])
        (reporter := Reporter()).warn = pytest.fail  # The trial episode must go well, with no key.
        return install(Store(), str(folder), reporter)

    return installed


def call(tool, **arguments):
    return f"<tool_call>\n{json.dumps({'name': tool, 'arguments': arguments})}\n</tool_call>"


@asynccontextmanager
async def playing(tokenizer, environment, **options):
    """Yields a function that plays an episode for each script, and gives each one's reward and text, or its failure."""
    async with rig_for(tokenizer, environment, max_retries=0, num_workers=1, **options) as rig:

        async def play(*scripts, **args):
            rig.generator._observer = (episodes := []).extend
            named = {f"{number}_0": script for number, script in enumerate(scripts)}
            task = CLASSIC_TASK if environment.api == "classic" else {}
            await rig.generate(dict.fromkeys(named, task), named, args=args, params={"max_tokens": 300})
            return [
                (None, one.failure.cause) if one.failure else (one.trajectories[0].reward, shown(one))
                for one in episodes
            ]

        play.engine = rig.engine
        yield play


def shown(episode):
    return "\n".join(message["content"] for message in episode.trajectories[0].messages if message["role"] == "tool")


async def until(condition):
    async with asyncio.timeout(200):
        while not condition():
            await asyncio.sleep(0.05)


async def test_64_python_episodes_run_at_once_and_bad_code_costs_only_its_own(coder, tokenizer, tmp_path, caplog):
    (diary := tmp_path / "diary").write_text("42")
    listener, environment = socket.create_server(("127.0.0.1", 0)), coder("0.3.1")
    forks = "import os, time\nfor _ in range(200):\n if not os.fork(): time.sleep(30); os._exit(0)\nprint(42)"
    bad = {
        "import time\nend = time.time() + 60\nwhile time.time() < end: pass\nprint(42)": "timed out",
        forks: "BlockingIOError",
        "open('big', 'wb').write(bytes(100_000_000)); print(42)": "No space left",
        "x = b'x' * 400_000_000; print(42)": "MemoryError",
        "print('x' * 20_000_000)": "bytes left out",
        f"print(open('{diary}').read())": "FileNotFoundError",
        f"open('{environment.folder}/classic_coder.py'); print(42)": "FileNotFoundError",
        f"import socket; socket.create_connection({listener.getsockname()}); print(42)": "ConnectionRefusedError",
    }
    ends_python = [call("python", code="import os; os._exit(0)"), call("python", code="print(42)")]
    imports = [call("python", code="import numpy, scipy, sympy; print(sympy.Integer(numpy.int8(42)))")]
    good = [
        [
            call("python", code=f"x = {n}; open('f', 'a').write('{n}')"),
            call("python", code="print(42 + x - int(open('f').read()))"),
        ]
        for n in range(64 - len(bad) - 2)
    ]
    scripts = [*([call("python", code=code)] for code in bad), ends_python, imports, *good]
    async with playing(tokenizer, environment, sandbox=SMALL) as play:
        for script in scripts:  # None ends before all have begun.
            script[0] = play.engine.say(script[0], delay=15)
        batch = asyncio.create_task(play(*scripts, kind="python", timeout_per_command_seconds=20))
        await until(lambda: batch.done() or len(agents()) == 64)
        assert not batch.done(), batch.result()
        results = await batch
        assert agents() == []
    for (reward, text), sign in zip(results, bad.values(), strict=False):
        assert (reward, sign in text) == (0.25, True), text
    assert [reward for reward, _ in results[len(bad) :]] == [0.25] + [1] * (len(good) + 1), results
    assert caplog.text.count("do not use the image python:3.11-slim") == 1
    with listener, pytest.raises(BlockingIOError):
        listener.setblocking(False)
        listener.accept()


@pytest.mark.parametrize("release", ["0.3.1", "0.1.14", "0.1.8.post2", "0.1.5.post0"])
async def test_each_way_to_a_sandbox_works_on_each_release(release, coder, tokenizer):
    async with playing(tokenizer, coder(release)) as play:
        shell = [call("bash", command="printf 4 > f"), call("bash", command="cat f; echo 2")]
        assert await play(shell) == [(1, "(no output)\n42")]
        replies = ["echo 42"], ["echo 41"], ["python -c 'import six; print(42)'"]
        assert [reward for reward, _ in await play(*replies, kind="direct")] == [1, 0, 1]
        if release in ("0.3.1", "0.1.14"):
            assert [reward for reward, _ in await play(["cp given.json out"], ["true"], kind="mixin")] == [1, 0]
        if release != "0.3.1":
            options = {"pip_install_packages": ""} if release == "0.1.14" else {}
            assert await play([call("python", code="print(42)")], kind="python", **options) == [(1, "42")]
        assert agents() == []


@pytest.mark.parametrize("release", ["0.3.1", "0.4.0"])
async def test_a_scorer_gets_the_packages_of_a_built_up_command_or_fails(release, coder, tokenizer):
    right, prepare = "python -c 'import iniconfig; print(42, end=str())'", ["pip", "install", "iniconfig"]
    async with playing(tokenizer, coder(release)) as play:
        if release == "0.3.1":
            results = await play([right], ["pip install idna && echo 42"], kind="direct", prepare=prepare)
            results += await play([right], kind="direct", prepare=["apk", "add", "jq"])
        else:
            grade = f"{' '.join(prepare)} && {right}"
            results = await play(["import iniconfig"], task={"grade": grade})
            for reply in ("apk add jq", "Done."):
                results += await play([reply], task={"grade": "apk add jq"})
    assert [reward for reward, _ in results] == [1, 0 if release == "0.3.1" else 0.25, None], results
    assert "cannot run the environment's `apk add jq`" in results[2][1]


async def test_a_broken_sandbox_is_no_reward_and_a_killed_worker_leaves_none(coder, tokenizer):
    def is_sleeping(agent):
        try:
            return any(one.cmdline() == ["sleep", "31"] for one in agent.children(True))
        except psutil.NoSuchProcess:  # A short command ended while it was being looked at.
            return False

    def sleepers():
        return list(filter(is_sleeping, agents()))

    async with playing(tokenizer, coder("0.3.1")) as play:
        batch = asyncio.create_task(play(["sleep 31"], ["echo 42"], kind="direct"))
        await until(sleepers)
        sleepers()[0].kill()
        (nothing, cause), (reward, _) = await batch
        assert (nothing, reward, "A sandbox broke" in cause) == (None, 1, True)

        batch = asyncio.create_task(play(["sleep 31", "echo 42"], kind="direct"))
        await until(sleepers)
        inside = [*sleepers(), *sleepers()[0].children(recursive=True)]
        workers()[0].kill()
        assert await batch == [(1, "")]
        assert not running(inside)


@pytest.mark.parametrize("release", ["0.3.1", "0.4.0"])
async def test_with_nothing_to_run_code_the_workers_do_not_start(release, coder, tokenizer, programs, monkeypatch):
    environment = coder(release)
    stand_in(programs, monkeypatch, bwrap="raise SystemExit('no user namespaces')")
    monkeypatch.setenv("SKYVF_CONFINE", "landlock")
    async with playing(tokenizer, environment) as play:
        with pytest.raises(UserError, match=r"(?s)none can start on this machine.*no user namespaces"):
            await play(["Hello"])
    assert not play.engine.calls


async def test_primes_cloud_is_called_when_the_user_asks_for_it(coder, tokenizer, monkeypatch):
    environment, bodies = coder("0.3.1"), []

    async def refuse(request):
        bodies.append(await request.json())
        return web.json_response({"detail": "no credit"}, status=402)

    async with RawTestServer(refuse) as server:
        monkeypatch.setenv("PRIME_API_BASE_URL", str(server.make_url("")))
        monkeypatch.setenv("PRIME_API_KEY", "a-key-of-the-test")
        async with playing(tokenizer, environment, sandbox=SandboxOptions(runtime="prime")) as play:
            ((reward, _),) = await play(["Hello"], max_retries=1)
    assert (reward, bodies[0]["docker_image"]) == (None, "python:3.11-slim")
    assert "tail -f /dev/null" in json.dumps(bodies[0]["start_command"])


async def test_a_v1_harness_or_toolset_runs_in_the_episodes_sandbox(coder, tokenizer, monkeypatch):
    environment = coder("0.4.0")
    monkeypatch.setenv("SKYVF_CONFINE", "landlock")  # In which nothing can be mounted.
    peek = f"ls {environment.folder} 2> /dev/null || echo hidden"
    async with playing(tokenizer, environment, sandbox=SandboxOptions(command_timeout=10)) as play:
        commands = (f"cp given out; {peek}", "sleep 60; cp given out", "cp given out; kill -9 $PPID")
        results = await play(*([call("bash", command=one)] for one in commands), agent={"harness": {"id": "bash"}})
        assert [reward for reward, _ in results] == [1, 0.25, 1], results
        assert results[0][1] == "hidden\n"
    async with playing(tokenizer, environment) as play:
        script = [call("shell_execute", command=f"cp given out; {peek}")]
        assert await play(script, task={"tools": {"colocated": True}}) == [(1, "hidden\n")]
        ends = [call("shell_execute", command="cp given out; kill -9 $PPID")]
        assert await play(ends, task={"tools": {"colocated": True}}) == [(1, "error: the tool server has ended")]
        assert await play(script, task={"own_runtime": True}) == [(0.25, "hidden\n")]
        assert agents() == []


async def test_the_guides_environment_rewards_code_that_works(skyvf, home, tokenizer):
    fences = MarkdownIt().parse((ROOT / "docs/sandboxes.md").read_text())
    project, example, commands = [token.content for token in fences if token.type == "fence"][:3]
    (home / "squares").mkdir()
    (home / "squares/pyproject.toml").write_text(project)
    (home / "squares/squares.py").write_text(example)
    result = skyvf(*shlex.split(commands.splitlines()[0])[1:])
    assert (result.returncode, "did not go well" in result.stderr) == (0, False), result.stderr
    replies = ["```python\nprint(sum(n * n for n in range(4)))\n```", "print(13)", "import time; time.sleep(30)"]
    scripts = {f"{number}_0": [reply] for number, reply in enumerate(replies)}
    async with rig_for(tokenizer, Store().environments()[-1]) as rig:
        output = await rig.generate({name: {"answer": 14} for name in scripts}, scripts)
    assert output["rewards"] == [1, 0, 0]
