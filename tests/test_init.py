"""`skyvf init`."""

import re
import shlex
import tomllib
import zipfile

import pytest
from support.chat_server import chat_server, said
from support.colours import save_babbler
from support.packages import ROOT, assert_refused, contents, run
from uv import find_uv_bin


def fences(page):
    return re.findall(r"```\w+\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def test_the_guides_show_what_init_writes(skyvf, home):
    assert skyvf("init", "sums").returncode == skyvf("init", "manners", "--template", "judge").returncode == 0
    project, source, *_ = fences("writing-environments.md")
    assert (home / "sums/pyproject.toml").read_text() == project
    assert (home / "sums/sums.py").read_text() == source
    assert (home / "manners/manners.py").read_text() == fences("judges.md")[0]


def test_the_package_is_named_after_its_folder(skyvf, home):
    (home / "envs/My_Task").mkdir(parents=True)
    assert "skyvf check ./envs/My_Task" in skyvf("init", "envs/My_Task", "--template", "tools").stdout
    assert {file.name for file in home.glob("envs/My_Task/*")} == {"pyproject.toml", "README.md", "my_task.py"}
    assert tomllib.loads((home / "envs/My_Task/pyproject.toml").read_text())["project"]["name"] == "my-task"


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("mine", "exists already"),
        ("mine/notes", "exists already"),
        ("mine/notes/below", "Cannot create"),
        ("2 fast", "Begin with a letter"),
        ("math", "Try math-task"),
        ("verifiers", "already uses"),
    ],
)
def test_nothing_is_written_over_a_file_or_under_a_bad_name(skyvf, home, name, message):
    (home / "mine").mkdir()
    (home / "mine/notes").write_text("Mine.")
    before = contents(home)
    assert_refused(skyvf("init", name), message)
    assert contents(home) == before


@pytest.mark.slow
@pytest.mark.parametrize("template", ["tools", "judge"])
def test_a_new_environment_builds_installs_and_passes_its_check(skyvf, home, tokenizer, template):
    """tests/test_docs.py trains on the third."""
    name = f"new-{template}"
    advice = skyvf("init", name, "--template", template).stdout.rpartition("skyvf ")[2]
    run(find_uv_bin(), "build", "--wheel", name, "--out-dir", "dist")
    assert f"new_{template}.py" in zipfile.ZipFile(next(home.glob("dist/*.whl"))).namelist()
    model = save_babbler(home / "model", tokenizer, {"6": 0.2, "8": 0.2, " ": 0.3, "<|im_end|>": 0.3})
    sizes = [f"trainer.policy.model.path={model}", "generator.sampling_params.max_generate_length=32"]

    def rate(request):
        _, complaint, reply = request["messages"][0]["content"].split("\n\n", 2)
        return said("9" if reply.startswith(f"Reply: {'68'[len(complaint) % 2]}") else "0")

    with chat_server(rate) as (url, _):
        small = ["env.args.below=5", "trainer.train_batch_size=2"] if template == "tools" else []
        checked = skyvf(*shlex.split(re.sub(r"http\S+", url, advice)), *sizes, *small, "--tasks", "2")
    assert checked.returncode == 0, checked.stdout + checked.stderr
