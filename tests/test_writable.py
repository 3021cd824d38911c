"""An environment that writes beside its code runs from a copy, and the originals never change."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from support.packages import ECHO, contents, write_package

from skyrl_verifiers.environments.command import LAUNCHER, worker_command
from skyrl_verifiers.environments.environment import Environment
from skyrl_verifiers.environments.store import Store
from skyrl_verifiers.environments.writable import was_refused_beside_code, writable_copy

KEEPS_A_COUNT = """
from pathlib import Path

notes = Path(__file__).with_name(".notes")
notes.mkdir(exist_ok=True)
with (notes / "count").open("a") as file:
    file.write("1")
"""


def built(folder, kind):
    """A build with the module `notebook`, laid out as uv does it."""
    build, source = folder / "build", folder / "source"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", build / "venv"], check=True)
    (packages,) = build.glob("venv/lib/*/site-packages")
    for made in (source, about := packages / "notebook-1.dist-info"):
        made.mkdir()
    module = (source if kind == "folder" else packages) / "notebook.py"
    module.write_text(KEEPS_A_COUNT)
    (packages / "notebook.pth").write_text(str(source))
    (about / "METADATA").write_text("Name: notebook\nVersion: 1\n")
    (about / "RECORD").write_text("../../../bin/python,,\n" + ("" if kind == "folder" else "notebook.py,,\n"))
    (build / "requirements.lock").write_text(f"-e {source.as_uri()}" if kind == "folder" else "")
    environment = Environment(str(source), kind, "notebook", "1", "notebook", "classic", "", "", build, "")
    return replace(environment, writes_beside_code=True), module


def run_confined(environment, code):
    start = f"import runpy; runpy.run_path({str(LAUNCHER.with_name('writable.py'))!r})['prefer_copies']()"
    with worker_command(environment, {}) as command:
        argv = [*command.argv[:-1], "-c", f"{start}; {code}"]
        return subprocess.run(argv, env=command.variables, cwd=command.folder, capture_output=True, text=True)


@pytest.mark.parametrize(("kind", "confinement"), [("folder", "bubblewrap"), ("wheel", "landlock")])
def test_what_it_writes_lasts_and_the_original_stays_read_only(home, monkeypatch, kind, confinement):
    monkeypatch.setenv("SKYVF_CONFINE", confinement)
    environment, module = built(home, kind)
    show = "import notebook; print((notebook.notes / 'count').read_text())"
    assert [run_confined(environment, show).stdout for _ in range(2)] == ["1\n", "11\n"]
    assert run_confined(environment, f"open({str(module)!r}, 'a')").returncode == 1
    assert not module.with_name(".notes").exists()


def test_an_edit_gives_a_new_copy_and_the_old_one_goes_once_it_is_unused(home):
    environment, module = built(home, "folder")
    (home / "diary.txt").write_text("7")
    module.with_name("link.txt").symlink_to(home / "diary.txt")
    with writable_copy(environment) as (first, _):
        module.write_text("edited = True")
        with writable_copy(environment) as (second, places):
            copied = Path(places[str(module.parent)])
            assert (first.exists(), (copied / "notebook.py").read_text()) == (True, "edited = True")
            assert (copied / "link.txt").is_symlink()
    with writable_copy(environment):
        assert list(second.parent.iterdir()) == [second]


def test_the_copy_has_a_folder_that_is_kept_empty_for_data(home):
    environment, module = built(home, "folder")
    for name in ("data", ".git"):
        module.with_name(name).mkdir()
        (module.with_name(name) / ".gitkeep").touch()
    with writable_copy(environment) as (_, places):
        assert sorted(path.name for path in Path(places[str(module.parent)]).rglob("*")) == ["data", "notebook.py"]


def test_only_a_write_beside_the_code_calls_for_a_copy(home):
    environment, module = built(home, "folder")
    causes = {
        f"The environment is confined, and may not write to {module.parent}. To allow that, add it": True,
        f"CalledProcessError: Command '['git', 'clone', 'u', '{module.parent}/rules']'. ({module}, line 2)": True,
        f"CalledProcessError: Command '['git', 'clone', 'u', '/tmp/rules']'. ({module}, line 2)": False,
        f"The environment is confined, and may not write to {module.parent}-data. To allow that, add it": False,
        "InternalError: Read-only file system (os error 30) (/lib/store/rust.py, line 2)": True,
        f"OSError: [Errno 30] Read-only file system: '/opt/rows' ({module}, line 2)": False,
        f"FileNotFoundError: No such file: '{module.parent}/rows.csv' ({module}, line 2)": False,
    }
    assert {cause: was_refused_beside_code(environment, cause) for cause in causes} == causes


@pytest.mark.slow
def test_install_finds_that_out_and_leaves_the_folder_as_it_was(skyvf, home):
    folder = write_package(home / "echo", source=KEEPS_A_COUNT + ECHO.format(fields="pass", words="range(3)"))
    before = contents(folder)
    result = skyvf("install", folder)
    assert (result.returncode, "from a copy of its files" in result.stderr) == (0, True)
    assert Store().get(Store().resolve(str(folder))).writes_beside_code
    assert contents(folder) == before
