import os
import pty
import re
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
from support.packages import ROOT, run

from skyrl_verifiers.environments.environment import Environment
from skyrl_verifiers.environments.store import Store

SKYVF = Path(sys.executable).with_name("skyvf")
# What is typed before a Tab, and the last word after it.
TYPED = {
    "prep": "prepare",
    "train --dry": "--dry-run",
    "train wil": "will/wordle",
    "train sokoban algo=top": "algo=topr",
    "train sokoban --dry-run warm_s": "warm_start.",
    "train trainer.policy.optimizer_config.weight": "trainer.policy.optimizer_config.weight_decay=",
    "train --config my": "my config.yaml",
    "report ru": "runs/",
}


@pytest.fixture(autouse=True)
def surroundings(home, empty_store):
    (home / "runs").mkdir()
    (home / "my config.yaml").touch()
    Store().add(Environment("will/wordle@1.0", "hub", "wordle", "1.0", "wordle", "classic", "0.3.1", "", None, "2026"))


def imported(stderr):
    return {line.rpartition("|")[2].strip() for line in stderr.splitlines()}


def ask(line):
    """The answers to a Tab at the end of the line, and the modules that were imported for them."""
    request = {"_ARGCOMPLETE": "1", "_ARGCOMPLETE_STDOUT_FILENAME": "../answers", "_ARGCOMPLETE_SUPPRESS_SPACE": "1"}
    request |= {"COMP_LINE": f"skyvf {line}", "COMP_POINT": str(len(line) + 6), "PYTHONPROFILEIMPORTTIME": "1"}
    modules = imported(run(SKYVF, env=os.environ | request).stderr)
    return set(Path("../answers").read_text().split("\v")) - {""}, modules


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("train ", {"frozen-lake", "guess-number", "reverse-words", "sokoban", "wordle", "will/wordle"}),
        ("prepare r", {"reverse-words", "runs/"}),
        ("train sokoban r", {"recipe=", "rollout.", "run_dir="}),
        ("check sokoban local.", {"local.cache_tokens=", "local.device=", "local.pack_tokens="}),
        ("train --resume runs trainer.max_tr", {"trainer.max_training_steps="}),
        ("train --dry-run sok", {"sokoban"}),
        ("train sokoban --config-name wordle fil", {"filter=", "filter."}),
        ("train --config-name wor", {"wordle", "wordle_cpu"}),
        ("train backend=", {"backend=auto", "backend=gpu", "backend=local"}),
        ("train run_dir=", {"run_dir=runs/"}),
        ("gpu setup --runtime ", {"fsdp", "megatron", "pypi"}),
        ("check sokoban --tasks ", set()),
    ],
)
def test_a_tab_offers_what_fits_without_loading_the_trainer(line, expected):
    answers, modules = ask(line)
    assert answers == expected
    assert "argcomplete" in modules
    assert not modules & {"torch", "skyrl", "verifiers", "hydra", "pyarrow", "rich"}


def test_help_imports_only_the_standard_library():
    script = (
        "import sys; before = set(sys.modules)\n"
        "from skyrl_verifiers.cli.main import main\n"
        "try: main(['--help'])\n"
        "finally: print(*{name.partition('.')[0] for name in set(sys.modules) - before}, file=sys.stderr)"
    )
    result = run(sys.executable, "-c", script)
    assert "completion" in result.stdout
    assert set(result.stderr.split()) - sys.stdlib_module_names == {"skyrl_verifiers"}


def test_the_version_is_printed():
    assert run(SKYVF, "--version").stdout == f"skyrl-verifiers {version('skyrl-verifiers')}\n"


def documented_line(shell, home):
    """With only `skyvf` linked onto the path, as `uv tool install` leaves it."""
    if not shutil.which(shell):
        pytest.skip(f"{shell} is not installed")
    (home / "bin").mkdir()
    (home / "bin/skyvf").symlink_to(SKYVF)
    line = re.search(rf"(?m)^\| {shell} \|.*\| `(.*)` \|$", (ROOT / "docs/configuration.md").read_text())[1]
    return line.replace("\\|", "|"), os.environ | {"PATH": f"{home}/bin:{os.defpath}", "TERM": "vt100"}


@pytest.mark.parametrize(
    ("shell", "flags", "setup"),
    [("bash", "--norc", ":"), ("zsh", "-f", "bindkey -e; autoload compinit; compinit -u -D")],
)
def test_tab_completes_in_a_terminal(home, shell, flags, setup):
    line, variables = documented_line(shell, home)
    # After the Tab, Ctrl-A goes to the start of the line, which becomes a command that saves its last word.
    lines = [setup, line, 'last() { echo "${@: -1}" >> ../words; }', *(f"skyvf {text}\t\x01last " for text in TYPED)]
    keyboard, terminal = pty.openpty()
    with os.fdopen(keyboard, "wb", 0) as keys, os.fdopen(terminal, "rb", 0) as tty:
        keys.write("\n".join([*lines, "exit\n"]).encode())
        command = [shutil.which(shell), flags, "-i"]
        subprocess.run(command, stdin=tty, stdout=tty, stderr=tty, env=variables, start_new_session=True, timeout=120)
    assert Path("../words").read_text().splitlines() == list(TYPED.values())


def test_fish_completes(home):
    line, variables = documented_line("fish", home)
    script = "\n".join([line, *(f"complete -C 'skyvf {text}' | cut -f1; echo" for text in TYPED)])
    blocks = run(shutil.which("fish"), "--no-config", "-c", script, env=variables).stdout.strip().split("\n\n")
    for block, word in zip(blocks, TYPED.values(), strict=True):
        assert {answer[: len(word)] for answer in block.splitlines()} == {word}
