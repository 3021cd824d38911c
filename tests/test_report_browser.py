"""The page in headless Chromium."""

import json
import shutil
from dataclasses import replace

import pytest
from playwright.sync_api import sync_playwright
from support.reports import chat, log, new_run, played

from skyrl_verifiers.types import Failure

BOARD = "\n".join(["#" * 90, "#P" + "_" * 87 + "#", "#" * 90])
CALL = {"id": "1", "type": "function", "function": {"name": "calc_add", "arguments": json.dumps({"a": 2, "b": 3})}}
WITH_A_TOOL = [
    {"role": "user", "content": f"Look:\n{BOARD}\nWhat now?"},
    {"role": "assistant", "content": "", "reasoning_content": "Adding.", "tool_calls": [CALL]},
    {"role": "tool", "content": "sum=5"},
    {"role": "assistant", "content": "Five."},
]
TRAINER = {"policy/policy_entropy": 1.0, "policy/policy_kl": 0.1, "timing/generate": 2.0, "timing/step": 3.0}
# With no slash, so that a folder can have it for a name.
MARKUP = "<img src=x onerror=alert(1)><a href=x><b>%{y}&amp;{{data}}"
BREAKOUT = "</script><!--<script>alert(2)</script>\x1b\u202e\ud800"


@pytest.fixture(scope="module")
def browser():
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if path is None:
        pytest.fail("The report's tests need Chromium on the PATH. On Debian: apt-get install chromium.", pytrace=False)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def show(browser, skyvf, tmp_path):
    """Open the report of some runs. It must log nothing, raise nothing, open no dialog and ask for no other file."""
    context, trouble, file = browser.new_context(offline=True), [], tmp_path / "page.html"

    def open_page(*runs):
        result = skyvf("report", *(run.path for run in runs), "--output", file)
        assert result.returncode == 0, result.stderr
        page = context.new_page()
        page.on("console", lambda message: trouble.append(message.text))
        page.on("pageerror", lambda error: trouble.append(error.stack))
        page.on("dialog", lambda dialog: trouble.append(dialog.message) or dialog.dismiss())
        page.on("request", lambda request: request.url == file.as_uri() or trouble.append(request.url))
        page.goto(file.as_uri())
        page.printed = result.stdout + result.stderr
        return page

    yield open_page
    context.close()
    assert trouble == []


def mix(path):
    """Sums gets better and Maze gets worse. Step 2 has a failure, a reply that was cut off, and a tool call."""
    run = new_run(path)
    for step in range(4):
        train = [played(n, step + n / 10, env, metrics={"style": n}) for env in ("sums", "maze") for n in range(3)]
        if step == 2:
            train += [played(7, "the scorer broke", "maze"), played(8, -1.0, "sums", stop="length")]
            train += [played(9, 9.0, "sums", messages=WITH_A_TOOL)]
        held_out = [
            played(n, sign * step, env, messages=chat(f"Riddle {n} of {env}", f"Reply {step}"), metrics={"success": 1})
            for env, sign in (("sums", 1), ("maze", -1))
            for n in range(8)
        ]
        log(run, step, train if step else (), held_out if step in (0, 3) else (), TRAINER if step else None)
    return run


def chart(page, title):
    return page.locator("figure").filter(has=page.get_by_text(title, exact=True))


def traces(page, title):
    return chart(page, title).locator(".plot").evaluate("node => Object.fromEntries(node.data.map(t => [t.name, t.y]))")


def test_the_charts_draw_and_follow_the_environment_the_theme_and_the_width(show, tmp_path):
    page = show(mix(tmp_path / "run"))
    assert page.inner_text("h1") == "Of 2 environments, 1 improved and 1 got worse."
    assert page.locator(".result .who").all_inner_texts() == ["maze\nGot worse", "sums\nImproved"]
    for title in (
        *("Reward", "Success", "style", "Entropy", "KL to the reference", "Sampled tokens per episode"),
        *("Cut off by a limit", "Failed episodes", "Seconds in each step"),
    ):
        assert chart(page, title).locator("path.js-line, path.point").first.bounding_box()["width"] > 0, title
    assert chart(page, "Seconds in all").locator(".bars path").first.bounding_box()["width"] > 100
    assert traces(page, "Reward")["held out"] == [0, 0]
    page.select_option("#curves [name=environment]", "maze")
    assert traces(page, "Reward") == {"training": [1.1, 2.1, 3.1], "held out": [0, -3]}
    assert traces(page, "Failed episodes")["training"] == [0, 1, 0]
    page.select_option("#curves [name=metric]", "rollout/num_episodes")
    assert traces(page, "rollout/num_episodes") == {"training": [6, 9, 6]}

    line = chart(page, "Reward").locator("path.js-line").first
    light = line.get_attribute("style")
    page.emulate_media(color_scheme="dark")
    page.set_viewport_size({"width": 360, "height": 700})
    page.wait_for_function("() => document.documentElement.scrollWidth <= 360")
    assert line.get_attribute("style") != light


def test_the_filters_find_episodes_and_pairs(show, tmp_path):
    page = show(mix(tmp_path / "run"))
    browser, rewards = page.locator("#episodes"), page.locator("#episodes .row > b")

    def choose(**values):
        for name, value in values.items():
            control = browser.locator(f"[name={name}]")
            control.fill(value) if name in ("least", "most", "search") else control.select_option(value)
        return rewards.all_inner_texts()

    assert rewards.count() == 50
    browser.get_by_text("Show more").click()
    assert rewards.count() == 53
    assert choose(step="2", environment="maze") == ["2", "2.1", "2.2", "failed"]
    assert choose(least="0", most="2.1") == ["2", "2.1"]
    assert choose(least="", most="", stop="error") == ["failed"]
    assert "the scorer broke" in browser.locator(".block.error").inner_text()
    assert choose(environment="sums") == []
    assert choose(stop="length") == ["\N{MINUS SIGN}1"]
    assert choose(stop="", step="", phase="eval", order="highest") == ["3"] * 8 + ["0"] * 8
    assert choose(phase="", search="SUM=5") == ["9"]
    assert browser.locator(".block.call").inner_text().split("\n")[:2] == ["Tool callcalc_add", '{"a": 2, "b": 3}']
    assert "sum=5" in browser.locator(".block.tool").inner_text()
    board = browser.locator(".board")
    assert board.inner_text().strip() == BOARD
    widths = board.evaluate(
        "node => { const pen = document.createElement('canvas').getContext('2d');"
        "pen.font = `13px ${getComputedStyle(node).fontFamily}`;"
        "return ['i', 'W'].map(letter => pen.measureText(letter).width) }"
    )
    assert widths[0] == widths[1]

    pairs = page.locator("#pairs")
    pairs.locator("[name=change]").select_option("-1")
    first = pairs.locator(".opening").inner_text()
    assert "of maze" in first
    before, after = pairs.locator(".side").all()
    assert ("Reply 0" in before.inner_text(), "Reply 3" in after.inner_text()) == (True, True)
    assert before.bounding_box()["y"] == after.bounding_box()["y"]
    pairs.get_by_text("Next").click()
    assert (pairs.locator(".position").inner_text(), pairs.locator(".opening").inner_text() == first) == (
        "2 of 8",
        False,
    )
    pairs.locator("[name=environment]").select_option("sums")
    assert "No task here matches" in pairs.inner_text()


def test_runs_are_overlaid_and_markup_stays_text_everywhere(show, tmp_path):
    runs = []
    for index, name in enumerate((MARKUP, "plain")):
        run = new_run(tmp_path / name, config={"lr": index, MARKUP: f"{MARKUP}{index}", "shared": BREAKOUT[:-1]})
        call = {"function": {"name": MARKUP, "arguments": MARKUP}}
        messages = [*chat(MARKUP + BREAKOUT, MARKUP), {"role": "assistant", "content": "", "tool_calls": [call]}]
        for step in range(2):
            agents = {MARKUP: step * (index + 1), "other": 0}
            episodes = [played(n, agents, MARKUP, 0, messages, MARKUP, {MARKUP: 1}) for n in range(8)]
            failed = replace(played(9, MARKUP, MARKUP), retried=[Failure(MARKUP, None, [])])
            log(run, step, [failed, *episodes] * step, episodes, TRAINER)
        runs.append(run)
    page = show(*runs)

    assert traces(page, "Reward")["plain, held out"] == [0, 1]
    assert len(traces(page, "Reward")) == 4
    assert page.locator(".differs td").all_inner_texts() == [MARKUP, f"{MARKUP}0", f"{MARKUP}1", "lr", "0", "1"]
    shown = MARKUP + "</script><!--<script>alert(2)</script>\\u001b\\u202e"
    assert shown in page.inner_text("#pairs .opening")
    assert chart(page, MARKUP).count() == 1
    for selector in (".who", "#curves .legend", "#pairs .call h4", "#pairs .call pre", "#pairs .chips", ".runs"):
        assert MARKUP in page.locator(selector).first.inner_text(), selector
    page.select_option("#episodes [name=stop]", "error")
    for kind in ("error", "traceback", "retried"):
        assert MARKUP in page.inner_text(f"#episodes .{kind} pre")

    assert f"…{MARKUP[-23:]}" in chart(page, "Seconds in all").locator(".ytick").all_text_contents()
    chart(page, "Reward").locator(".nsewdrag").hover(position={"x": 12, "y": 60}, force=True)
    page.wait_for_selector(".hoverlayer .legendtext")
    assert f"{MARKUP}, held out : 0" in page.locator(".hoverlayer .legendtext").all_text_contents()
    assert page.locator("main img, main a, main script").count() == 0
    assert MARKUP in page.printed


def test_a_run_with_nothing_in_it_yet_says_so(show, tmp_path):
    page = show(new_run(tmp_path / "run", status="running"))
    text = page.inner_text("main")
    for words in ("holds no evaluation", "never recorded an end", "No step has been logged", "holds no episodes"):
        assert words in text
