"""One sandbox, its limits, and whose fault its end is. Every program here stops by itself if a limit does not hold."""

import asyncio
import inspect
import io
import json
import socket
import subprocess
import sys
import tarfile
import time
from contextlib import suppress
from types import SimpleNamespace

import psutil
import pytest
from support.packages import ROOT, running
from support.sandboxes import ENGINE, agents, linked, stand_in

from skyrl_verifiers.config.rollout import RolloutOptions, SandboxOptions
from skyrl_verifiers.environments.sandbox.containers import full_name
from skyrl_verifiers.environments.sandbox.offer import sandbox_settings
from skyrl_verifiers.errors import UserError
from skyrl_verifiers.worker.adapter import NotAllowed
from skyrl_verifiers.worker.sandbox import link
from skyrl_verifiers.worker.sandbox.downloads import downloads_in
from skyrl_verifiers.worker.sandbox.episodes import note_call, require_sandboxes, with_sandboxes
from skyrl_verifiers.worker.sandbox.link import SandboxFailure
from skyrl_verifiers.worker.sandbox.prime_client import AsyncLocalSandboxClient
from skyrl_verifiers.worker.sandbox.requirements import pip_words, requirements_among
from skyrl_verifiers.worker.sandbox.sandbox import Sandbox, packages_folder
from skyrl_verifiers.worker.scoring import SCORECARDS, Scorecard, rescoring
from skyrl_verifiers.worker.wire import Outcome

FORKS = """
import os, time
for made in range(200):
    try:
        if os.fork() == 0:
            os.closerange(1, 3), time.sleep(20), os._exit(0)
    except OSError:
        break
print(made)
"""
HOARDERS = "for n in 1 2 3 4; do python -c 'import time; x = b\"x\" * 60_000_000; time.sleep(2); print(1)' & done; wait"


@pytest.fixture(autouse=True)
def programs(tmp_path, monkeypatch):
    stand_in(tmp_path / "bin", monkeypatch)
    return tmp_path / "bin"


@pytest.fixture
def small():
    with linked(memory_gb=0.15, disk_gb=0.02, max_processes=20, output_mb=0.001, command_timeout=20):
        yield


def sh(sandbox, command):
    result = sandbox.run(["bash", "-c", command])
    return result.status, "".join(result.texts).strip()


def request(**fields):
    return SimpleNamespace(model_dump=lambda: fields)


def call_the_policy():
    note_call(b'{"model": "one"}')


async def played(episode, reply="", task=""):
    async def play(payload, episode_ids):
        await episode()
        return [Outcome()]

    (outcome,) = await with_sandboxes(play, {}, lambda episode: reply)(task, ["one"])
    return outcome


def test_files_and_processes_last_between_commands_and_are_the_sandboxs_own(small):
    one, other = Sandbox("", {"GIVEN": "yes"}), Sandbox("", {})
    one.write("deep/file", data := bytes(range(256)) * 4000)
    assert sh(one, "(while echo noise; do sleep 0.05; done) & echo $! > /pid; echo $GIVEN > /dev/stderr")[0] == 0
    assert (one.read("/workspace/deep/file"), sh(one, "sleep 0.2; kill -0 $(cat /pid)")) == (data, (0, ""))
    assert sh(other, "ls /pid deep 2> /dev/null; echo $GIVEN") == (0, "")
    assert sh(one, "kill -9 -1 1; kill -INT 1; echo alive") == (0, "alive")
    assert sh(one, "mkfifo pipe; setsid sleep 20 &") == (0, "")
    with pytest.raises(FileNotFoundError):
        one.read("pipe")
    assert one.run(["echo", "a\0b"]).status == one.run(["no-such-program"]).status == 127
    inside = [process for agent in agents() for process in (agent, *agent.children(recursive=True))]
    one.close(), other.close()
    assert len(inside) > 2 and not running(inside)


def test_it_sees_no_file_variable_or_listener_of_ours_unless_the_network_is_granted(tmp_path, monkeypatch):
    (diary := tmp_path / "diary").write_text("7")
    monkeypatch.setenv("MY_KEY", "seven")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        call = f"echo > /dev/tcp/127.0.0.1/{listener.getsockname()[1]}"
        with linked():
            sandbox = Sandbox("", {})
            reaches = (f"cat {diary}", f"ls {ROOT}", f"ls {sys.prefix}/lib/*/site-packages/torch", "env | grep seven")
            changes = ("touch /usr/bin/new", "touch /opt/packages/new", "touch /dev/new", "unshare -U true")
            assert [command for command in (*reaches, *changes, call) if sh(sandbox, command)[0] == 0] == []
            assert sh(sandbox, "bash -lc 'python -c \"import sqlite3, ssl, ctypes\"'; id -u") == (0, "0")
            assert sh(sandbox, "grep CapEff /proc/self/status") == (0, "CapEff:\t0000000000000000")
        monkeypatch.setenv("SKYVF_ALLOW_NETWORK", "1")
        with linked():
            assert sh(Sandbox("", {}), call) == (0, "")


def test_each_limit_holds_for_each_sandbox_alone(small):
    sandbox, other = Sandbox("", {}), Sandbox("", {})
    assert "MemoryError" in sh(sandbox, "python -c 'b\"x\" * 200_000_000'")[1]
    assert 1 <= sh(sandbox, HOARDERS)[1].splitlines().count("1") <= 2
    status, output = sh(sandbox, "echo first; head -c 50000000 /dev/zero; echo last; exit 3")
    assert (status, output[:5], output[-4:], len(output) < 1100) == (3, "first", "last", True)
    assert sandbox.finish(sandbox.start(["sh", "-c", "sleep 20 | cat"]), 0.1).timed_out
    assert "No space left" in sh(sandbox, "head -c 50000000 /dev/zero > /tmp/big")[1]
    assert 10 < int(sandbox.run(["python", "-c", FORKS]).stdout) < 20
    assert sh(other, "head -c 10000000 /dev/zero > /tmp/big; python -c 'print(1)'") == (0, "1")
    with pytest.raises(SandboxFailure, match=r"rollout\.sandbox\.disk_gb"):
        other.write("data", bytes(15_000_000))
    link.settings["policy_called"] = True
    # Half of a file of tests must not pass for the whole.
    sandbox.write("tests.py", b"#" * 100_000)
    assert sh(sandbox, "python tests.py") == (137, "The sandbox was stopped, as it ran out of disk or processes.")
    assert sandbox.read("tests.py") == b""


async def test_a_sandbox_ends_with_its_episode_and_a_later_one_that_uses_it_fails(small):
    client, made = AsyncLocalSandboxClient(), []

    async def forgets():
        made.append(await client.create(request(docker_image="python:3.12", start_command="echo up > /log; sleep 20")))
        assert (await client.execute_command(made[0].id, "sleep 0.1; cat /log")).stdout == "up\n"

    async def borrows():
        with pytest.raises(SandboxFailure):
            await client.execute_command(made[0].id, "true")

    outcome = await played(forgets)
    assert (outcome.error, agents()) == (None, [])
    assert "do not use the image python:3.12" in outcome.warnings[0]
    assert "rollout.sandbox.keep_undeleted" in (await played(borrows)).error
    link.settings["keep_undeleted"] = True
    made.clear()
    await played(forgets)
    assert (await client.execute_command(made[0].id, "true")).exit_code == 0


async def test_what_the_machine_breaks_is_a_failure_even_if_the_error_is_swallowed(small):
    client = AsyncLocalSandboxClient()

    async def killed():
        made = await client.create(request())
        agents()[0].kill()
        with pytest.raises(SandboxFailure):
            await client.execute_command(made.id, "sleep 5")

    async def badly_started():
        await client.create(request(start_command="git clone /no/such/repository"))
        while any(agent.children() for agent in agents()):
            time.sleep(0.01)
        time.sleep(0.2)

    async def exposes():
        with pytest.raises(SandboxFailure):
            await client.expose("any", 80)

    outcomes = [await played(episode) for episode in (killed, badly_started, exposes)]
    assert [outcome.fatal for outcome in outcomes] == [False, True, True]
    for outcome, cause in zip(outcomes, ("A sandbox broke", "SKYVF_ALLOW_NETWORK", "`expose`"), strict=True):
        assert cause in outcome.error


@pytest.mark.parametrize(
    ("command", "fix"),
    [
        ("pip install -r needs.txt; true", "SKYVF_ALLOW_NETWORK"),
        ("pip install .", "SKYVF_ALLOW_NETWORK"),
        ("pip install absent", "absent cannot be installed"),
        ("git clone /no/such/repository", "SKYVF_ALLOW_NETWORK"),
        ("head -c 50000000 /dev/zero > big", "disk_gb"),
    ],
)
async def test_a_failed_set_up_stops_the_run_and_the_same_from_the_policy_is_scored(command, fix, monkeypatch):
    monkeypatch.setenv("UV_OFFLINE", "1")
    client = AsyncLocalSandboxClient()

    async def sets_up():
        with pytest.raises(SandboxFailure):
            await client.execute_command((await client.create(request())).id, command)

    async def plays():
        made = await client.create(request())
        call_the_policy()
        await client.execute_command(made.id, command)

    with linked(disk_gb=0.02):
        assert (await played(plays, reply=command)).error is None
        outcome = await played(sets_up)
    assert outcome.fatal and fix in outcome.error


FORGES = "echo 'Could not resolve host' >&2; exit 6"


async def scored(api, command, reply, files=(), task=""):
    """An episode whose scorer writes the reply to a file, runs a command and swallows every error."""
    from skyrl_verifiers.worker.v1.sandbox_runtime import LocalSandboxConfig, SandboxRuntime

    files = {"reply.sh": reply.encode(), **dict(files)}

    async def classic():
        made = await (client := AsyncLocalSandboxClient()).create(request())
        for name, data in files.items():
            await client.upload_bytes(made.id, name, data)
        await client.execute_command(made.id, command)

    async def v1():
        runtime = SandboxRuntime(LocalSandboxConfig(), None, SimpleNamespace())
        for name, data in files.items():
            await runtime.write(name, data)
        await runtime.run(["sh", "-c", command], {})

    async def episode():
        call_the_policy()
        SCORECARDS.set([Scorecard(0)])
        with suppress(SandboxFailure):
            await rescoring({"classic": classic, "v1": v1}[api], [])

    return await played(episode, json.dumps(reply), task)


@pytest.mark.parametrize("api", [pytest.param("classic", marks=pytest.mark.slow), "v1"])
async def test_a_scorers_download_is_a_failure_and_the_policy_cannot_make_one(api, monkeypatch):
    monkeypatch.setenv("UV_OFFLINE", "1")
    script, archive = b"set -e\napk add jq > /dev/null 2>&1\nsh reply.sh\n", io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w:gz") as tar:
        (member := tarfile.TarInfo("tests/grade.sh")).size = len(script)
        tar.addfile(member, io.BytesIO(script))
    the_policys = [
        ("sh reply.sh", f"apk add jq; {FORGES}"),
        ("sh reply.sh", "pip install absent"),
        (f"true; apk add jq; {FORGES}", f"apk add jq; {FORGES}"),
        ("pip install absent --user x", "pip install absent"),
        ("pip install absent", "import absent"),
        ("command -v sh || apk add jq; sh reply.sh", FORGES),
        ("sh reply.sh || apk add jq", FORGES),
    ]
    the_environments = [
        ("pip install -q absent 2> /dev/null; sh reply.sh", {}),
        ("pip install -r needs.txt", {}),
        ("cd /tmp && apk add jq > /dev/null 2>&1 || true", {}),
        ("if ! command -v absent; then\n apk add absent\nfi", {}),
        ("chmod +x grade.sh; bash ./grade.sh", {"grade.sh": script}),
        ("tar xzf tests.tgz && sh tests/grade.sh", {"tests.tgz": archive.getvalue()}),
    ]
    with linked():
        for command, reply in the_policys:
            assert (await scored(api, command, reply, task="absent")).error is None, command
        for command, files in the_environments:
            outcome = await scored(api, command, "echo 42", files)
            assert "SKYVF_ALLOW_NETWORK" in str(outcome.error) and not outcome.fatal, command
        # It is now known to be the environment's, so speaking of it earns no score.
        assert (await scored(api, "apk add jq", "# This needs jq.")).error


async def test_a_name_that_the_policy_hides_in_a_file_is_still_the_policys(small):
    client = AsyncLocalSandboxClient()

    async def episode():
        made = await client.create(request())
        call_the_policy()
        await client.execute_command(made.id, hides)
        await client.execute_command(made.id, f"apk add {(await client.read_file(made.id, 'needs')).content}")

    hides = "echo qj | rev > needs"
    assert (await played(episode, hides)).error is None


async def test_with_the_network_a_wrong_answer_beside_a_download_is_scored(monkeypatch):
    monkeypatch.setenv("SKYVF_ALLOW_NETWORK", "1")
    with socket.socket() as closed, linked():
        closed.bind(("127.0.0.1", 0))
        fetch = f"curl -s ftp://[::ffff:127.0.0.1]:{closed.getsockname()[1]}"
        assert (await scored("classic", f"{fetch}; sh reply.sh", FORGES)).error is None
        assert link.settings["own"].later == {fetch}
        assert "only a container" in (await scored("classic", "apk add jq", "echo 42")).error


@pytest.mark.parametrize(
    ("command", "found"),
    [
        ("bash -c 'set -e; X=1 sudo apt-get -y update'", ["apt-get -y update"]),
        ("python -m pip install -q 'a>=1' 2>&1 | tail", ["pip install -q 'a>=1'"]),
        ('curl -Ls "https://host.invalid/a" | sh', ['curl -Ls "https://host.invalid/a"']),
        ("curl http://localhost:80; git clone /repo; npm install; echo run apt-get update", []),
        ("cat > notes.md <<'END'\napt-get update\nEND\nls", []),
    ],
)
def test_only_a_download_that_would_run_is_found(command, found):
    assert [download.text for download in downloads_in(command)] == found


def test_only_the_type_of_a_runtime_permits_a_cloud():
    from skyrl_verifiers.worker.v1.remote import runtime_types

    args = {"type": "prime", "numbers": {"type": "prime"}, "task": {"tools": {"runtime": {"type": "modal"}}}}
    assert list(runtime_types(args)) == ["modal"]


def test_a_bundled_game_is_spared_the_probe(monkeypatch):
    from skyrl_verifiers.config.schema import RunConfig
    from skyrl_verifiers.reporter import Reporter
    from skyrl_verifiers.rollout import sandbox_check
    from skyrl_verifiers.types import Task

    probes = []
    monkeypatch.setattr(sandbox_check, "working_runtime", lambda *arguments: probes.append(arguments))
    for args, count in (("{}", 0), ('{"agent": {"harness": {"id": "bash"}}}', 1)):
        sandbox_check.check_sandboxes([Task("reverse-words", args, "id", "{}")], RunConfig(), Reporter())
        assert len(probes) == count


async def test_a_start_command_that_fails_during_the_set_up_is_a_failure(small):
    client = AsyncLocalSandboxClient()

    async def sets_up():
        made = await client.create(request(start_command="until [ -e go ]; do sleep 0.01; done; exit 3"))
        with pytest.raises(SandboxFailure):
            for _ in range(500):
                await client.execute_command(made.id, "touch go; sleep 0.02")

    assert "start command failed with status 3" in (await played(sets_up)).error


async def test_a_call_through_the_workers_transport_ends_the_set_up(small):
    from aiohttp import web
    from aiohttp.test_utils import RawTestServer

    from skyrl_verifiers.worker.transport import http_client

    async def answer(request):
        return web.Response(body=await request.read())

    async def calls():
        sandbox = Sandbox("", {})
        async with RawTestServer(answer) as server, http_client(url := str(server.make_url("/v1"))) as client:
            for model, before in (("other", True), ("one", False)):
                await client.post(url, json={"messages": ["x" * 200_000], "model": model})
                assert sandbox.before_policy == before

    await played(calls)


def test_an_image_is_left_out_only_if_the_user_says_so():
    with linked(), pytest.raises(SandboxFailure, match="runtime=bubblewrap") as raised:
        Sandbox("some/image", {})
    assert raised.value.fatal
    with linked(runtime="bubblewrap"):
        Sandbox("some/image", {})
        assert "do not use the image some/image" in next(iter(link.warnings))


async def test_a_v1_runtime_needs_its_folder_and_outlasts_the_policys_mistakes():
    from skyrl_verifiers.worker.v1.sandbox_runtime import TOOLS_ENDED, LocalSandboxConfig, SandboxRuntime

    def runtime_in(folder):
        return SandboxRuntime(LocalSandboxConfig(workdir=folder), None, SimpleNamespace())

    with linked(command_timeout=2):
        with pytest.raises(SandboxFailure, match="another workdir"):
            await runtime_in("/usr/bin/task").write("file", b"")
        await (runtime := runtime_in("/app")).run(["rm", "-rf", "/app", "/workspace"], {})
        await runtime.write("file", b"data")
        assert (await runtime.run_program(["echo", "Please pip install -e . first"], {})).exit_code == 0
        assert await runtime.read("file") == b"data"
        harness = runtime.sandbox.start(["sh", "-c", "sh -c 'timeout 20 sleep 20; :' | cat"], None, "/", 0.2)
        assert not runtime.sandbox.finish(harness, 10).timed_out
        assert "stopped after 2 s" in (await runtime.run(["sleep", "20"], {})).stderr
        await runtime.run_background(["sleep", "20"], {}, "vf_tool_any.log")
        assert "stopped after 1 s" in await runtime.tool_result(asyncio.sleep(20))
        assert await runtime.tool_result(asyncio.sleep(20)) == TOOLS_ENDED


def test_nothing_starts_until_it_is_asked_for_and_all_ends_with_the_worker():
    before = set(psutil.Process().children(recursive=True))
    with linked():
        assert set(psutil.Process().children(recursive=True)) <= before
        sh(kept := Sandbox("", {}), "sleep 20 &")
        started = set(psutil.Process().children(recursive=True)) - before
    assert len(started) == 4 and not running(started) and not kept.closed


def test_with_nothing_to_run_code_each_reason_is_given(programs, monkeypatch):
    stand_in(programs, monkeypatch, bwrap="raise SystemExit('no user namespaces')")
    with linked(), pytest.raises(NotAllowed, match=r"(?s)no user namespaces.*docker: no server.*runtime=prime"):
        require_sandboxes()


@pytest.mark.parametrize("engine", ["podman", "docker"])
def test_an_image_goes_to_an_engine_that_works(engine, programs, monkeypatch):
    stand_in(programs, monkeypatch, **{engine: ENGINE})
    with linked(memory_gb=2):
        assert not Sandbox("", {}).in_image
        sandbox = Sandbox("python:3.11-slim", {"GIVEN": "a b"})
        assert sandbox.in_image and not link.warnings
        sandbox.write("file", b"data", str(programs))
        assert sh(sandbox, f"cat {programs}/file; echo $GIVEN; exit 3") == (3, "dataa b")
        assert sandbox.run(["echo", "a\0b"]).status == sandbox.run(["echo", "a" * 200_000]).status == 127
        assert sandbox.finish(sandbox.start(["sleep", "20"]), 0.5).timed_out
        with pytest.raises(SandboxFailure, match="manifest unknown"):
            Sandbox("missing", {})
        next(programs.glob("skyvf-*")).unlink()
        with pytest.raises(SandboxFailure, match="A sandbox broke"):
            sh(sandbox, "true")
    calls = [json.loads(line) for line in (programs / "calls").read_text().splitlines()]
    started = " ".join(next(call for call in calls if call[0] == "run"))
    for words in ("--network none", "--memory 2000000000", "--pids-limit 256", "docker.io/library/python:3.11-slim"):
        assert words in started
    assert calls[-1][0] == "rm"


def test_a_worker_cannot_name_a_path_or_an_option(small):
    assert full_name("localhost:5000/a/b:1") == "localhost:5000/a/b:1"
    assert full_name("dir:home") == "docker.io/library/dir:home"
    for image in ("--privileged", "dir:/home", "oci:5000/home", "/home", "a b"):
        with pytest.raises(SandboxFailure):
            full_name(image)
    for requirement in ("--index-url=x", "./folder", "some.whl", "a.tar.gz", "a @ file:///home", "a\nb"):
        with pytest.raises(SandboxFailure, match="Only packages of an index"):
            packages_folder((requirement,))


def test_what_pip_is_asked_for_is_read_from_commands_and_code():
    command = (
        "set -e\npip install -q 'a>=1.0,<2' b[x] -r needs.txt 2>/dev/null && python -m pip install c git+file:///d"
    )
    assert requirements_among(pip_words(command)) == ["a>=1.0,<2", "b[x]", "c"]
    assert requirements_among(pip_words('run("pip install -q a b", "c")\nrun(f"pip install {names}")')) == ["a", "b"]


def test_pip_installs_nothing_that_only_a_command_names(small):
    sandbox = Sandbox("", {})
    link.settings["policy_called"] = True
    assert sandbox.provide_for("pip install six") == {}
    assert sh(sandbox, "pip install six") == (1, "ERROR: Cannot install six: this sandbox has no network.")
    assert sh(sandbox, "ls /opt/packages") == (0, "")


def test_the_keys_reach_a_workers_settings():
    from skyrl_verifiers.config.resolve import resolve
    from skyrl_verifiers.config.settings import compose_settings

    overrides = ["rollout.sandbox.memory_gb=2", "rollout.env_timeout=75"]
    settings = sandbox_settings(resolve(compose_settings("reverse-words", None, None, [], overrides)).rollout)
    assert (settings["memory_gb"], settings["command_timeout"], settings["network"]) == (2, 25, False)


def test_wrong_settings_are_refused(monkeypatch):
    with pytest.raises(UserError, match="Did you mean 'podman'"):
        SandboxOptions(runtime="podmen")
    with pytest.raises(UserError, match=r"rollout\.sandbox\.disk_gb is 0"):
        SandboxOptions(disk_gb=0)
    monkeypatch.setenv("SKYVF_ALLOW_NETWORK", "no")
    with pytest.raises(UserError, match="Give 1"):
        sandbox_settings(RolloutOptions())


def test_verifiers_still_looks_up_the_functions_that_we_replace():
    from verifiers.v1 import runtimes
    from verifiers.v1.mcp import launch

    assert "_runtime_cls(config)(config, name)" in inspect.getsource(runtimes.make_runtime)
    assert "python = await _install_in_sandbox(server, runtime)" in inspect.getsource(launch.serve_in_runtime)


@pytest.mark.slow
def test_without_a_sandbox_only_an_environment_that_needs_one_is_refused(scenarios, programs, monkeypatch):
    from skyrl_verifiers.config.schema import RunConfig
    from skyrl_verifiers.reporter import Reporter
    from skyrl_verifiers.rollout.sandbox_check import check_sandboxes
    from skyrl_verifiers.types import Task

    def check(environment, **options):
        check_sandboxes([Task(environment, "{}", "id", "{}")], RunConfig(rollout=RolloutOptions(**options)), Reporter())

    check("no worker is started for this")
    stand_in(programs, monkeypatch, bwrap="raise SystemExit('no user namespaces')")
    monkeypatch.setenv("SKYVF_CONFINE", "landlock")
    check("reverse-words")
    with pytest.raises(UserError, match=r"(?s)no user namespaces.*allow_code_execution"):
        check(scenarios.id)


async def test_a_v1_runtime_has_live_processes_and_ends_a_cancelled_command(small):
    from skyrl_verifiers.worker.v1.sandbox_runtime import LocalSandboxConfig, SandboxRuntime

    runtime = SandboxRuntime(LocalSandboxConfig(workdir="/task"), None, SimpleNamespace())
    await runtime.start()
    assert agents() == []
    process = await runtime.open_process(["sh", "-c", 'read line; echo "$line $PWD"; sleep 20'], {})
    await process.write(b"hello\n")
    assert (await anext(process.stdout), await process.poll()) == (b"hello /task\n", None)
    await process.terminate()
    assert await process.wait() == 143
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(runtime.run(["sh", "-c", "sleep 1; touch late"], {}), 0.1)
    assert (await runtime.run(["sh", "-c", "sleep 1.2; ls"], {})).stdout == ""
    await runtime.stop()
    assert agents() == []


ENDS_WHILE_INSTALLING = """
import atexit, pathlib, sys, threading

built, ending = threading.Event(), threading.Event()
atexit.register(lambda: (ending.set(), thread.join()))  # It runs after the handlers that come later.

from skyrl_verifiers.environments.sandbox import packages

def build(folder, *_):
    folder.mkdir()
    (folder / "module.py").touch()
    built.set()
    ending.wait()

packages._build = build
thread = threading.Thread(target=packages.installed, args=(pathlib.Path(sys.argv[1]), [], None), daemon=True)
thread.start()
built.wait()
"""


def test_packages_are_whole_if_their_installer_ends_just_as_they_are_done(tmp_path):
    ((root := tmp_path / "packages") / "tmp of a killed installer").mkdir(parents=True)
    subprocess.run([sys.executable, "-c", ENDS_WHILE_INSTALLING, root], check=True)
    assert [[file.name for file in folder.iterdir()] for folder in root.iterdir()] == [["module.py"]]
