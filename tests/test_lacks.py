"""An error that no Verifiers release would cure gets one sentence with its cause and its fix."""

import subprocess
import urllib.error

import pytest

from skyrl_verifiers.environments.lacks import lack_in
from skyrl_verifiers.errors import describe


def raised_by(*command):
    with pytest.raises(OSError) as raised:
        subprocess.run(command)
    return raised.value


@pytest.mark.parametrize(
    ("error", "words"),
    [
        (raised_by("no-such-prover"), "program no-such-prover"),
        (RuntimeError(subprocess.getoutput("no-such-prover")), "program no-such-prover"),
        (ConnectionError("Couldn't reach 'some/rows' on the Hub (ProxyError)"), "dataset some/rows"),
        (OSError("Dataset 'some/rows' doesn't exist on the Hub or cannot be accessed."), "dataset some/rows"),
        (OSError("Dataset 'some/rows' is a gated dataset on the Hub."), "gated"),
        (KeyError("OPENAI_API_KEY"), "export OPENAI_API_KEY, or choose another judge"),
        (ValueError("Set SEARCH_TOKEN first."), "export SEARCH_TOKEN"),
        (urllib.error.URLError("no route"), "network"),
        (subprocess.CalledProcessError(128, ["git", "clone", "https://host.invalid/rows"]), "network"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_missing_is_named(error, words):
    assert words in lack_in(describe(error))


@pytest.mark.parametrize(
    "error",
    [
        AttributeError("module 'verifiers' has no attribute 'ToolRubric'"),
        TypeError("__init__() got an unexpected keyword argument 'api_key'"),
        ModuleNotFoundError("No module named 'verifiers.envs.textarena_env'"),
        ValueError("not found"),
        FileNotFoundError(2, "No such file or directory", "data/rows.json"),
    ],
    ids=repr,
)
def test_what_another_release_may_cure_is_not(error):
    assert lack_in(describe(error)) is None
