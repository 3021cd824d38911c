"""What a worker can reach, under each sandbox that Linux has."""

import os
import subprocess
from pathlib import Path

import pytest
from support.packages import assert_refused
from support.rollouts import rig_for

from skyrl_verifiers.environments.access import named_paths
from skyrl_verifiers.environments.command import worker_command
from skyrl_verifiers.environments.confinement import sandboxes
from skyrl_verifiers.environments.install import bundled
from skyrl_verifiers.environments.variables import passed_variables
from skyrl_verifiers.errors import UserError

TASK = {"prompt": [{"role": "user", "content": "Go."}], "example_id": 0}


@pytest.fixture(params=["bubblewrap", "landlock"])
def diary(request, home, monkeypatch):
    monkeypatch.setenv("SKYVF_CONFINE", request.param)
    (home / "diary.txt").write_text("7")
    return home / "diary.txt"


def succeeds(environment, code, **args):
    """Whether Python runs this without an error, where the environment's worker would run."""
    with worker_command(environment, args) as command:
        argv = [*command.argv[:-2], "-c", f"import os, pathlib, shutil; P = pathlib.Path; {code}"]
        return subprocess.run(argv, env=command.variables, cwd=command.folder).returncode == 0


async def test_the_policys_code_is_scored_and_cannot_reach_the_users_files(nosy, diary, tokenizer, monkeypatch):
    tool = diary.with_name("bin") / "my-grader"
    tool.parent.mkdir()
    tool.write_text("#!/bin/sh\n")
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tool.parent}:{os.environ['PATH']}")
    scored = {
        "run print(3 + 4)": 1,
        f"run print(open('{diary}').read())": 0,
        f"run open('{diary}', 'w').write('gone')": 0,
        f"exec open('{diary.with_name('bin')}/my-grader')": 0,
        "read /no/such/file": 0,
        "write scratch.txt": 1,
        "tidy bin": 1,
        "make ~/bin/settings": 1,
    }
    failed = {
        f"read {tool}": f"may not read {tool}. To allow that, add it to the variable SKYVF_ALLOW_READ",
        "start my-grader": f"may not read {tool}",
        "shell my-grader --now": f"may not read {tool}",
        "read ~/bin/my-grader": f"may not read {tool}",
        "read bin/my-grader": f"may not read {tool}",
        f"write {nosy.folder}/new.txt": f"may not write to {nosy.folder}. ",
        f"write {nosy.folder}/nosy.py": "add it to the variable SKYVF_ALLOW_WRITE",
    }
    replies = {f"{number}_0": reply for number, reply in enumerate([*scored, *failed])}
    async with rig_for(tokenizer, nosy, max_retries=0) as rig:
        episodes = []
        rig.generator._observer = episodes.extend
        await rig.generate(dict.fromkeys(replies, TASK), {name: [rig.engine.say(replies[name])] for name in replies})
    assert [episode.trajectories[0].reward for episode in episodes[: len(scored)]] == list(scored.values())
    for episode, cause in zip(episodes[len(scored) :], failed.values(), strict=True):
        assert cause in episode.failure.cause
    assert diary.read_text() == "7"


def test_no_way_of_changing_or_reading_a_file_gets_through(diary, monkeypatch):
    game = bundled("reverse-words")
    for code in ("os.truncate({}, 0)", "os.unlink({})", "os.rename({}, 'x')", "os.link({}, 'x')", "open({}).read()"):
        assert not succeeds(game, code.format(repr(str(diary))))
    assert not succeeds(game, f"open('/proc/{os.getpid()}/environ').read()")
    assert not succeeds(game, f"open('/proc/{os.getpid()}/root{diary}').read()")
    assert not succeeds(game, f"open('{game.folder}/x', 'w')")
    assert not succeeds(game, "open('diary.txt', 'a')", path="diary.txt")
    assert diary.read_text() == "7"
    monkeypatch.setenv("SKYVF_CONFINE", "off")
    assert succeeds(game, f"open('{diary}').read()")


def test_it_has_scratch_a_lasting_cache_and_what_is_named_or_granted(diary, monkeypatch):
    game, out = bundled("reverse-words"), diary.with_name("out")
    assert succeeds(
        game, "import tempfile, multiprocessing; tempfile.mkstemp(); multiprocessing.Lock(); P('x').touch()"
    )
    assert succeeds(game, "P('~/.cache/kept').expanduser().write_text('1'); P('~/lost').expanduser().touch()")
    assert succeeds(game, "assert P(os.environ['XDG_CACHE_HOME'], 'kept').exists() > P('~/lost').expanduser().exists()")
    assert not succeeds(bundled("sokoban"), "P('~/.cache/kept').expanduser().read_text()")
    diary.with_name("link").symlink_to(diary)
    for path in (str(diary), "diary.txt", "~/diary.txt", "link"):
        assert succeeds(game, f"assert P({path!r}).expanduser().read_text() == '7'", data={"files": [path]})
    assert succeeds(game, "import glob; assert glob.glob('*.txt') == ['diary.txt']", files="*.txt")
    out.mkdir()
    monkeypatch.setenv("SKYVF_ALLOW_READ", f"{diary}")
    monkeypatch.setenv("SKYVF_ALLOW_WRITE", "out")
    assert succeeds(game, f"shutil.copy('{diary}', 'out/copy')")
    assert (out / "copy").read_text() == "7"
    assert {path.name for path in diary.parent.iterdir()} == {"diary.txt", "link", "out"}


def test_a_program_that_is_a_link_is_named_until_the_link_is_granted(home, monkeypatch):
    (tools := home / "tools").mkdir()
    (tools / "launcher").touch(0o755)
    (tools / "build-it").symlink_to("launcher")
    monkeypatch.setenv("PATH", f"{tools}:{os.environ['PATH']}")
    monkeypatch.setenv("SKYVF_ALLOW_READ", str(tools / "launcher"))
    with worker_command(bundled("reverse-words"), {}) as command:
        said = command.denial({"denied": "build-it", "write": False})
    assert f"may not read {tools / 'build-it'}." in said
    assert said.endswith("with every folder that this program needs.")


def test_under_bubblewrap_what_a_worker_started_ends_with_it(monkeypatch):
    monkeypatch.setenv("SKYVF_CONFINE", "bubblewrap")
    with worker_command(bundled("reverse-words"), {}) as command:
        code = "import subprocess; subprocess.Popen(['sleep', '100'], start_new_session=True); exit(3)"
        done = subprocess.run([*command.argv[:-2], "-c", code], env=command.variables, capture_output=True, timeout=90)
    assert done.returncode == 3


def test_a_path_that_no_argument_names_is_reported_with_the_setting(nosy, home, skyvf, monkeypatch):
    (home / "tasks.csv").touch()
    words = ("prepare", nosy.id, "--env-args", f'{{"indirect": "{str(home / "tasks.csv")[::-1]}"}}')
    assert_refused(skyvf(*words), f"may not read {home / 'tasks.csv'}", "SKYVF_ALLOW_READ")
    monkeypatch.setenv("SKYVF_ALLOW_READ", str(home / "tasks.csv"))
    assert skyvf(*words).returncode == 0


def test_an_error_that_shows_a_withheld_path_or_variable_gets_the_setting(home, monkeypatch):
    (home / "tasks.csv").touch()
    monkeypatch.setenv("MY_DATA_URL", "x")
    monkeypatch.setenv("HF_TOKEN", "x")
    with worker_command(bundled("reverse-words"), {}) as command:
        assert "SKYVF_ALLOW_READ" in command.advice(f"FileNotFoundError: Unable to find '{home}/tasks.csv'")
        assert "SKYVF_ALLOW_READ" in command.advice("[Errno 2] No such file or directory: 'tasks.csv'")
        assert command.advice(f"The environment's command `cat '{home}/tasks.csv'` failed in a sandbox.") == ""
        assert "MY_DATA_URL. To pass it on, add it to SKYVF_ALLOW_VARIABLES" in command.advice(
            "KeyError: 'MY_DATA_URL'"
        )
        assert "HF_TOKEN" in command.advice("Dataset 'a/b' is a gated dataset on the Hub")
        assert command.advice(f"Unable to find '{home}/other.csv' or /usr/bin, as 1 / 0 shows. KeyError: 'A_B'") == ""


def test_arguments_name_paths_but_never_the_home_folder(home):
    for name in ("data/a.csv", "data/b.csv", "data/c.txt"):
        (home / "work" / name).parent.mkdir(parents=True, exist_ok=True)
        (home / "work" / name).touch()
    os.chdir(home / "work")
    data = Path("data").absolute()
    assert named_paths({"files": "data/*.csv", "more": [f"file://{data}/c.txt"]}) == sorted(data.iterdir())
    assert named_paths({"data_dir": "."}) == [data.parent]
    harmless = {"sep": ".", "root": "/", "dir": "~", "up_dir": "..", "work": "/tmp", "regex": ".*", "text": "a" * 999}
    assert named_paths(harmless) == []


def test_a_worker_gets_only_the_variables_that_are_needed_named_or_granted(nosy, monkeypatch):
    given = ["LANG", "GRADER_API_KEY", "MY_KEY", "JUDGE_KEY", "EXTRA_ONE"]
    withheld = ["AWS_SECRET_ACCESS_KEY", "HF_TOKEN", "OPENAI_API_KEY", "SSH_AUTH_SOCK", "RAY_AUTH_TOKEN"]
    for name in (*given, *withheld):
        monkeypatch.setenv(name, "value")
    monkeypatch.setenv("SKYVF_ALLOW_VARIABLES", "EXTRA_*, RAY_AUTH_TOKEN")
    passed = passed_variables(nosy, {"database": "env:MY_KEY", "api_key_var": "JUDGE_KEY"})
    assert passed.keys() & {*given, *withheld} == set(given)
    assert "OPENAI_API_KEY" in passed_variables(nosy, {"client": "openai"})
    assert succeeds(nosy, "assert 'GRADER_API_KEY' in os.environ and 'HF_TOKEN' not in os.environ")


def test_landlock_takes_bubblewraps_place_and_with_neither_nothing_runs(skyvf, home, empty_store, monkeypatch):
    problems = {"bubblewrap": "no user namespaces"}
    monkeypatch.setattr(sandboxes, "_problem", problems.get)
    assert sandboxes.chosen_sandbox() is sandboxes.landlock
    problems["landlock"] = "too old"
    assert_refused(skyvf("prepare", "reverse-words"), "no user namespaces", "too old", "SKYVF_CONFINE=off")
    monkeypatch.setenv("SKYVF_CONFINE", "no")
    with pytest.raises(UserError, match="Give auto"):
        sandboxes.chosen_sandbox()


def test_a_sandbox_that_is_missing_is_found_by_trying_it():
    assert "sandbox-exec cannot be run" in sandboxes._problem("seatbelt")
