"""The page in headless Chromium."""

import json
import os
import re
import shutil
from dataclasses import replace

import pytest
from playwright.sync_api import sync_playwright
from support.reports import chat, log, new_run, played, swept, warm_started
from support.vision import file_of, picture

from skyrl_verifiers.images import from_bytes
from skyrl_verifiers.runs.folder import RunFolder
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
        page.on(
            "request", lambda request: request.url.partition("#")[0] == file.as_uri() or trouble.append(request.url)
        )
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


def point_at(page, title, step):
    """Move the pointer to where the axis has that step, and return the label that appears."""
    plot = chart(page, title).locator(".plot")
    plot.scroll_into_view_if_needed()
    area, offset = (
        plot.locator(".nsewdrag").bounding_box(),
        plot.evaluate(f"node => node._fullLayout.xaxis.l2p({step})"),
    )
    page.mouse.move(area["x"] + offset, area["y"] + area["height"] / 2)
    return chart(page, title).locator(".tip")


def contrast(ink, ground):
    """WCAG's ratio of two opaque colours, written as `rgb(r, g, b)`."""

    def luminance(colour):
        parts = [int(part) / 255 for part in re.fullmatch(r"rgb\((\d+), (\d+), (\d+)\)", colour).groups()]
        linear = [x / 12.92 if x <= 0.04045 else ((x + 0.055) / 1.055) ** 2.4 for x in parts]
        return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2] + 0.05

    return max(luminance(ink), luminance(ground)) / min(luminance(ink), luminance(ground))


def style(part, name):
    return part.evaluate("(node, name) => getComputedStyle(node)[name]", name)


def test_an_episode_shows_its_images_where_they_stood_and_names_one_that_is_gone(show, tmp_path):
    run, (kept, gone) = new_run(tmp_path / "run"), (from_bytes(file_of(picture(n, (800, 400)))) for n in range(2))
    asked = {"role": "user", "content": f"Before{kept.label}after{gone.label}", "images": [kept, gone]}
    for step in range(2):
        log(run, step, held_out=[played(0, step, messages=[asked, {"role": "assistant", "content": "Red."}])])
    (run.path / "images" / gone.name).unlink()
    shown = show(run).locator(".opening .block.user .text").first
    assert shown.evaluate("node => [...node.children].map(one => one.tagName)") == ["PRE", "IMG", "PRE", "P"]
    assert shown.locator("img").evaluate("async node => (await node.decode(), node.naturalWidth)") == 384
    assert gone.digest in shown.inner_text()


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
    for selector in (
        ".arm .who",
        ".sentence",
        ".result:not(.arm) .who",
        "#curves .legend",
        "#pairs .call h4",
        "#pairs .call pre",
        "#pairs .chips",
        ".runs",
    ):
        assert MARKUP in page.locator(selector).first.inner_text(), selector
    page.select_option("#episodes [name=stop]", "error")
    for kind in ("error", "traceback", "retried"):
        assert MARKUP in page.inner_text(f"#episodes .{kind} pre")

    assert f"…{MARKUP[-23:]}" in chart(page, "Seconds in all").locator(".ytick").all_text_contents()
    assert f"{MARKUP}, held out 0" in point_at(page, "Reward", 0).locator("p").all_text_contents()
    assert page.locator("main img, main a, main script").count() == 0
    assert MARKUP in page.printed


def test_a_run_with_nothing_in_it_yet_says_so(show, tmp_path):
    page = show(new_run(tmp_path / "run", status="running"))
    text = page.inner_text("main")
    for words in ("holds no evaluation", "never recorded an end", "No step has been logged", "holds no episodes"):
        assert words in text


def test_the_address_the_links_and_the_keyboard_lead_to_an_episode(show, tmp_path):
    page = show(mix(tmp_path / "run"))
    episode, rows = page.locator(".episode"), page.locator("#episodes .row")
    for key in ("Tab", "Tab", "Tab", "Enter", "ArrowDown"):
        page.keyboard.press(key)
    assert rows.nth(1).evaluate("node => node === document.activeElement && node.ariaCurrent") == "true"
    page.keyboard.press("Tab")
    assert episode.evaluate("node => node === document.activeElement")

    page.select_option("#episodes [name=environment]", "maze")
    page.locator("#episodes [name=search]").press_sequentially("Reply 3 ")
    assert rows.count() == 8
    first = episode.inner_text()
    rows.nth(5).click()
    opened = episode.inner_text()
    assert "Riddle 5 of maze" in opened
    address = page.url
    episode.get_by_text("This task before and after training").click()
    assert "Riddle 5 of maze" in page.inner_text("#pairs .opening")
    assert page.locator("#pairs .side pre").all_inner_texts() == ["Reply 0\n", "Reply 3\n"]
    assert abs(page.locator("#pairs").bounding_box()["y"]) < 50

    page.go_back()
    assert (page.url, episode.inner_text()) == (address, opened)
    page.go_back()
    assert episode.inner_text() == first
    page.go_back()  # The whole search is one step.
    assert (page.input_value("#episodes [name=search]"), rows.count()) == ("", 26)

    page.goto("about:blank")
    page.goto(address)
    assert (episode.inner_text(), rows.count()) == (opened, 8)
    assert page.input_value("#episodes [name=environment]") == "maze"
    assert 0 <= episode.bounding_box()["y"] < page.viewport_size["height"]
    episode.get_by_text("All 2 episodes of this task").click()
    assert "Riddle 5 of maze" in episode.inner_text()
    page.evaluate("location.hash = '#episodes?episodes.open=eval-99-0&episodes.run=7'")
    episode.get_by_text("does not hold").wait_for()


def test_a_sweep_shows_its_best_arm_and_each_spread_also_on_a_phone(show, tmp_path):
    for algo, level in (("ppo", 0.2), ("topr", 0.8)):
        for seed in range(3):
            swept(tmp_path / f"sweep/{algo}-{seed}", algo, seed, [level + seed / 100 + n / 100 for n in range(11)])
    swept(tmp_path / "sweep/ppo-9", "ppo", 9, [5.0] * 11, status="failed")
    page = show(RunFolder(tmp_path / "sweep"))
    assert page.inner_text("h1") == "algo=topr is the better of 2 arms."
    assert page.locator(".arm .who").all_inner_texts() == ["algo=topr\nbest", "algo=ppo\nbehind"]
    assert page.locator(".seeds .point").count() == 6
    assert page.inner_text(".remarks") == "ppo-9 is left out, as it failed."
    drawn = traces(page, "Reward")
    assert drawn["algo=ppo, held out"] == pytest.approx([0, 0.26])
    assert drawn["ppo-9, held out"] == [0, 5]
    assert drawn["spread"] == pytest.approx([0, 0.85, 0.87, 0])

    page.set_viewport_size({"width": 375, "height": 700})
    page.wait_for_function("() => document.documentElement.scrollWidth <= 375 && !!document.querySelector('.stacked')")
    assert (
        page.locator(".differs td").evaluate_all("all => Math.max(...all.map(x => x.getBoundingClientRect().right))")
        < 375
    )
    assert page.locator(".scrolls").first.evaluate("node => node.scrollWidth <= node.clientWidth")


@pytest.mark.slow
def test_warm_starts_of_two_lengths_differ_and_any_key_can_be_searched(show, tmp_path):
    page = show(*(warm_started(tmp_path / name, steps, [0.5] * 8) for name, steps in (("short", 10), ("long", 40))))
    assert page.locator(".differs td").all_inner_texts() == ["warm_start.steps", "10", "40"]
    assert "rose from 0.10 after the warm start to 0.50" in page.locator(".words").first.inner_text()
    for words, key in (
        (" Policy.Model ", "trainer.policy.model.path"),
        ("40", "warm_start.steps"),
        ("epochs ", "warm_start.epochs"),
    ):
        page.fill("#settings [name=search]", words)
        assert page.locator("#settings td:first-child:visible").all_inner_texts() == [key]


@pytest.mark.slow
def test_the_filters_find_all_that_the_tiles_count_and_the_rows_of_a_game_differ(show, tmp_path):
    run, rules = new_run(tmp_path / "run"), "Push each box onto a goal. " * 150
    for step in range(31):
        games = []
        for n in range(150 if step in (0, 30) else 4):
            board = f"{rules}\n######\n#{n:04b}#\n######"
            moves = [*chat(board, "Up"), *chat("Reward: 0", "Left" if n % 2 else "Right"), *chat("Reward: 0", "Down")]
            games.append(played(n, -1.0 if step and n < 11 else 17 / 30, messages=moves))
        log(run, step, games[:4] if step else (), games if step in (0, 30) else ())
    page = show(run)
    assert "11 lower" in page.inner_text(".tiles")
    page.select_option("#pairs [name=change]", "-1")
    assert page.inner_text("#pairs .position") == "1 of 11"
    assert "would match" not in page.inner_text("#pairs .note")
    page.select_option("#episodes [name=phase]", "eval")
    page.fill("#episodes [name=most]", "0")
    rows = page.locator("#episodes .row")
    assert len(set(rows.locator(".excerpt.was").all_inner_texts())) == rows.count() == 11
    assert rows.first.locator(".excerpt").all_inner_texts() == ["#0000# ######", "Up \u203a Right \u203a Down"]
    assert "may match" not in page.inner_text("#episodes .note")
    for end in ("least", "most"):
        page.fill(f"#episodes [name={end}]", "0.567")
    assert set(rows.locator("> b").all_inner_texts()) == {"0.567"}


@pytest.mark.slow
def test_a_run_of_several_agents_that_is_at_step_1000_can_be_read_in_the_dark(show, tmp_path):
    run, text = new_run(tmp_path / "run", status="running"), chat("Your move. " * 1000)
    duels = [played(n, {"x": n, "o": -n}, messages=text) for n in range(8)]
    log(run, 0, held_out=duels)
    log(run, 1, duels, metrics=TRAINER)
    for step in range(2, 1000):
        os.link(run.rollouts / "step-000001-train.parquet", run.rollouts / f"step-{step:06d}-train.parquet")
    run.write_metrics(run.read_metrics() + [{"step": n, "reward/avg_raw_reward": n} for n in range(2, 1000)])
    log(run, 1000, duels, duels, {"reward/avg_raw_reward": 1000})
    with run.held():
        page = show(run)
    assert (page.inner_text(".badge"), "still going" in page.inner_text(".warnings")) == ("Running", True)
    assert page.locator(".result .who").all_inner_texts() == ["game, o\nNo change", "game, x\nNo change"]
    assert "agent x" in page.inner_text(".episode .facts")
    assert re.search(r"Left out, and may match: .*9\d\d whole steps", page.inner_text("#episodes .note"))

    page.emulate_media(color_scheme="dark")
    for step in (5, 500, 995):  # The first and the last are within the marker of an evaluation.
        tip = point_at(page, "Reward", step)
        named, value = re.match(r"Step (\d+)training (\d+)", tip.text_content()).groups()
        assert abs(int(named) - step) <= 1  # A pixel is about one step wide.
        assert abs(int(value) - int(named)) <= 1
    assert "held out 0 at step 1,000" in tip.text_content()
    assert contrast(style(tip, "color"), style(tip, "backgroundColor")) > 7
    assert (
        contrast(style(page.locator(".rule"), "backgroundColor"), style(chart(page, "Reward"), "backgroundColor")) > 3
    )
    bars = chart(page, "Seconds in all")
    bars.locator(".bars path").first.hover(force=True)
    label = bars.locator(".hovertext")
    assert label.text_content() == "Sampling: 2.0 s"
    assert contrast(style(label.locator("text"), "fill"), style(label.locator("path"), "fill")) > 7
