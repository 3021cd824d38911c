"""An error that no Verifiers release would cure gets one sentence with its cause and its fix."""

import subprocess
import urllib.error
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress

import pytest

from skyrl_verifiers.environments import virtualenv
from skyrl_verifiers.environments.lacks import lack_in, unfetched_file
from skyrl_verifiers.environments.virtualenv import sync
from skyrl_verifiers.errors import UserError, describe
from skyrl_verifiers.worker.classic.programs import MISSING_PROGRAMS, watch_programs
from skyrl_verifiers.worker.loading import is_own_refusal
from skyrl_verifiers.worker.main import _explain


def raised_by(*command):
    with pytest.raises(OSError) as raised:
        subprocess.run(command)
    return raised.value


@pytest.mark.parametrize(
    ("error", "words"),
    [
        (raised_by("no-such-prover"), "program no-such-prover"),
        (RuntimeError("Read-only file system (os error 30)"), "SKYVF_ALLOW_WRITE"),
        (ConnectionError("It calls host/embeddings with no key. Export OPENAI_API_KEY."), "export OPENAI_API_KEY."),
        (RuntimeError(subprocess.getoutput("no-such-prover")), "program no-such-prover"),
        (ConnectionError("Couldn't reach 'some/rows' on the Hub (ProxyError)"), "dataset some/rows"),
        (OSError("Dataset 'some/rows' doesn't exist on the Hub or cannot be accessed."), "dataset some/rows"),
        (OSError("Dataset 'some/rows' is a gated dataset on the Hub."), "gated"),
        (KeyError("OPENAI_API_KEY"), "export OPENAI_API_KEY, or choose another judge"),
        (ValueError("Set SEARCH_TOKEN first."), "export SEARCH_TOKEN"),
        (RuntimeError("Cannot connect to the Docker daemon."), "needs Docker"),
        (urllib.error.URLError("no route"), "network"),
        (subprocess.CalledProcessError(128, ["git", "clone", "https://me:pw@host.invalid/x"]), "reach host.invalid:"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_missing_is_named(error, words):
    assert words in lack_in(_explain(error, []) if error.__traceback__ else describe(error))


@pytest.mark.parametrize(
    "error",
    [
        AttributeError("module 'verifiers' has no attribute 'ToolRubric'"),
        TypeError("__init__() got an unexpected keyword argument 'api_key'"),
        ModuleNotFoundError("No module named 'verifiers.envs.textarena_env'"),
        ValueError("not found"),
        FileNotFoundError(2, "No such file or directory", "data"),
        NameError("name 'EOS_TOKEN' is not defined"),
        ValueError("Couldn't find the answer tag"),
    ],
    ids=repr,
)
def test_what_another_release_may_cure_is_not(error):
    assert lack_in(describe(error)) is None


def refuse(text, after=None):
    error = ValueError(text)
    error.__context__ = after
    raise error


@pytest.mark.parametrize(
    ("load", "is_refusal"),
    [
        (lambda: refuse("Clone the rules first."), True),
        (lambda: refuse("It needs an older Verifiers."), False),
        (lambda: refuse("It could not load.", after=TypeError()), False),
        (lambda: int("many"), False),
        (lambda: subprocess.check_call(["false"]), False),
    ],
)
def test_an_environments_own_refusal_is_told_from_other_errors(load, is_refusal):
    with pytest.raises((ValueError, subprocess.SubprocessError)) as raised:
        load()
    assert is_own_refusal(raised.value, ["test_lacks"]) is is_refusal


def test_a_missing_program_is_noticed_only_if_the_code_names_it_and_has_no_other(monkeypatch):
    monkeypatch.setattr(subprocess.Popen, "__init__", subprocess.Popen.__init__)
    watch_programs.__wrapped__()

    def noticed(*programs):
        MISSING_PROGRAMS.set(missing := [])
        for program in programs:
            with suppress(OSError):
                subprocess.run([program])
        return [lack_in(describe(error)) for error in missing]

    def scorer():
        others = noticed("no-such-prover", "true"), noticed("the policy's".upper()), noticed("./built")
        return noticed("no-such-prover"), others

    with ThreadPoolExecutor() as pool:  # Its stack lacks pytest-xdist's frames, which are generated code.
        named, others = pool.submit(scorer).result()
    assert named == ["It needs the program no-such-prover: install that, and put it on your PATH."]
    assert others == ([], [], [])


@pytest.mark.parametrize("failures", [1, 2])
def test_an_index_that_forgets_a_locked_version_is_asked_again_and_never_blamed_on_a_release(
    monkeypatch, tmp_path, failures
):
    calls = []

    def uv(*arguments):
        calls.append(arguments)
        if len(calls) <= failures:
            raise virtualenv.UvError("No solution found: there is no version of anyio==4.17.0")

    monkeypatch.setattr(virtualenv, "_uv", uv)
    with pytest.raises(UserError, match="Try again") if failures == 2 else nullcontext() as raised:
        sync(tmp_path)
    assert ["--refresh" in call for call in calls] == [False, True]
    assert not (raised and raised.type is virtualenv.UvError)


def test_a_file_that_git_lfs_never_fetched_is_named_if_it_may_be_the_cause(tmp_path):
    (tmp_path / "empty.json").touch()
    (tmp_path / "rows.jsonl").write_text("version https://git-lfs.github.com/spec/v1\nsize 9\n")
    assert "rows.jsonl is only a pointer" in unfetched_file("JSONDecodeError: Expecting value", tmp_path.iterdir())
    assert unfetched_file("AttributeError: no attribute 'x'", tmp_path.iterdir()) is None
    assert unfetched_file("JSONDecodeError: Expecting value", [tmp_path / "empty.json"]) is None
