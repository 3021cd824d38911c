"""The manual agrees with the code, and its links and its example work."""

import ast
import re
import runpy
import shlex
import textwrap
from urllib.parse import unquote

import pytest
from markdown_it import MarkdownIt
from support.packages import ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def anchors(page):
    """As GitHub makes them from headings."""
    found, parsed = set(), tokens(page)
    for heading in (parsed[index + 1] for index, token in enumerate(parsed) if token.type == "heading_open"):
        name = re.sub(r"[^\w -]", "", "".join(child.content for child in heading.children).lower()).replace(" ", "-")
        found.add(next(free for free in (name, *(f"{name}-{n}" for n in range(1, 99))) if free not in found))
    return found


def broken_links(page):
    for child in (child for token in tokens(page) for child in token.children or ()):
        link = child.attrs.get("href") or child.attrs.get("src")
        if link and not re.match(r"\w+:", link):
            path, _, anchor = unquote(link).partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                yield link


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    assert list(broken_links(page)) == []


def test_a_broken_link_would_be_found(tmp_path):
    (tmp_path / "a.md").write_text("# A `b`, c\n[1](#a-b-c) [2](a.md#d) ![3](e.png) [4](https://host.invalid)\n")
    assert list(broken_links(tmp_path / "a.md")) == ["a.md#d", "e.png"]


def test_every_key_is_described_and_the_generated_files_are_current():
    script = runpy.run_path(str(ROOT / "docs/update_keys.py"))
    described = script["descriptions"]()
    assert [key for key, text in described.items() if not text] == [], "Write a docstring under each of these."
    for path, text in script["generated"]().items():
        assert path.read_text() == text, "Run: uv run python docs/update_keys.py"
    page = script["PAGE"].read_text()
    assert "rollout.max_turns" in described
    assert [key for key in described if f"\n| `{key}` |" not in page] == [], "Give their section a table on the page."


def test_troubleshooting_quotes_real_messages():
    nodes = (node for path in (ROOT / "src").rglob("*.py") for node in ast.walk(ast.parse(path.read_text())))
    texts = "\n".join(node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str))
    symptoms = re.findall(r"(?m)^\| ([^|]*)", (ROOT / "docs/troubleshooting.md").read_text())
    quotes = re.findall(r'"([^"]+)"', "\n".join(symptoms))
    assert quotes
    assert [quote for quote in quotes if quote not in texts] == []


@pytest.mark.slow
def test_the_example_environment_trains_as_the_page_builds_it_up(skyvf, home, empty_store):
    from support.runs import episodes, metrics

    page = ROOT / "docs/writing-environments.md"
    project, example, commands, hints, _, methods = (token.content for token in tokens(page) if token.type == "fence")
    install, train = (shlex.split(line)[1:] for line in commands.splitlines())
    (home / "sums").mkdir()
    (home / "sums/pyproject.toml").write_text(project)

    def trained(name, source, *overrides):
        (home / "sums/sums.py").write_text(source)
        result = skyvf(*train, f"run_dir={name}", "trainer.ckpt_interval=-1", *overrides)
        assert result.returncode == 0, result.stderr
        assert not any(row.get("rollout/num_failed") for row in metrics(home / name))
        return metrics(home / name)[-1]

    (home / "sums/sums.py").write_text(example)
    assert skyvf(*install).returncode == 0
    last = trained("plain", example)
    assert 0 < last["environment/success/mean"] == pytest.approx(last["reward/avg_raw_reward"])
    assert last["policy/grad_norm"] > 0

    tiny = ["trainer.policy.model.path=scratch", "warm_start.steps=100", "warm_start.lr=3e-3"]
    extended = example.replace("\n\n__all__", "\n" + textwrap.indent(methods, "    ") + "\n\n__all__")
    last = trained("hints", extended + hints, *tiny)
    assert last["rollout/avg_turns"] > 1
    assert {round(episode["reward"], 6) for episode in episodes(home / "hints")} <= {1, 0.9, 0.8, -0.3}

    accel = [
        "curriculum=accel",
        "curriculum.replay_prob=1",
        "curriculum.buffer_size=32",
        "trainer.max_training_steps=4",
    ]
    trained("extras", extended, *accel, *tiny)
    assert any(row.get("curriculum/num_mutants") for row in metrics(home / "extras"))
