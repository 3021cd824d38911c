"""`skyvf check`."""

from argparse import Namespace
from dataclasses import asdict
from typing import TYPE_CHECKING

from rich.text import Text

from skyrl_verifiers.cli.figures import print_failures, print_json, print_lengths, print_rewards, row
from skyrl_verifiers.cli.settings import loading_skyrl, require_environments, show_only, silenced, split_words
from skyrl_verifiers.cli.terminal import Terminal, plain
from skyrl_verifiers.config.functions import own_functions
from skyrl_verifiers.config.settings import compose_settings
from skyrl_verifiers.errors import CheckFailed, count, require_positive

if TYPE_CHECKING:
    from skyrl_verifiers.commands.check.audit import Standing
    from skyrl_verifiers.commands.check.check import CheckResult, Example, Section

# Around trained tokens, for a terminal without colour.
OPEN, CLOSE = "[[", "]]"
LONGEST_SPAN, MOST_SPANS, MOST_ROWS, TRACEBACK_LINES = 1200, 12, 3, 6
STYLES = {"error": "bold red", "warning": "bold yellow"}


def check(args: Namespace, terminal: Terminal) -> None:
    env_id, overrides = split_words(args.words)
    require_positive("--", tasks=args.tasks)
    notes: list[str] = []
    settings = compose_settings(env_id, args.config_name, args.config, [], overrides, notes)
    own_functions(settings.values)
    require_environments(settings)
    with loading_skyrl(terminal):
        from skyrl_verifiers.commands.check.check import FORMAT_VERSION, run_check
        from skyrl_verifiers.commands.results import CheckReport
        from skyrl_verifiers.config.resolve import resolve
        from skyrl_verifiers.trainer.own_code import load_own

        cfg = resolve(settings)
    show_only(cfg.system.CUDA_VISIBLE_DEVICES, args.again)
    if cfg.backend == "gpu":
        notes.append("The config is for GPUs. This plays it on the local engine, and does not try vLLM, Ray or memory.")
    for note in dict.fromkeys(notes):
        terminal.note(note)
    with silenced(terminal):
        load_own(cfg)
        outcome = run_check(settings, args.tasks, terminal)
    scores, signal = (outcome.overall.scores, outcome.overall.groups_with_signal) if outcome.overall else (None, None)
    report = CheckReport(not outcome.errors, outcome.findings, scores, signal, outcome.record())
    terminal.outcome["result"] = asdict(report)
    if args.json:
        print_json(FORMAT_VERSION, outcome.record())
    else:
        _print(outcome, terminal)
    if outcome.errors:
        codes = ", ".join(dict.fromkeys(finding.code for finding in outcome.errors))
        raise CheckFailed(f"Training would fail, or would not teach the task ({codes}).")


def _print(outcome: "CheckResult", terminal: Terminal) -> None:
    if outcome.example:
        _print_example(outcome.example, terminal)
    for name, section in outcome.environments.items():
        _print_section(name, section, outcome, terminal)
    if splits := outcome.splits:
        terminal.result("\nTasks", "bold")
        row(terminal, "training", str(splits.train))
        row(terminal, "validation", str(splits.validation))
        row(terminal, "overlap removed", str(splits.overlap_removed))
        row(terminal, "same prompt in both", str(splits.same_prompt))
    terminal.result("")
    for finding in outcome.findings:
        where = f", {finding.environment}" if finding.environment and len(outcome.environments) > 1 else ""
        label = plain(f"{finding.severity} ({finding.code}{where}): ", STYLES[finding.severity])
        terminal.result(Text.assemble(label, plain(finding.message)))
    verdict = "fail." if outcome.errors else "pass. Nothing that was seen rules training out."
    terminal.result(f"Verdict: {verdict}", "bold")


def _print_example(example: "Example", terminal: Terminal) -> None:
    terminal.result(
        f"\nAn episode of {example.environment}, with reward {example.reward:.3f} and stop reason "
        f"'{example.stop_reason}'. Tokens between {OPEN} and {CLOSE} are trained.",
        "bold",
    )
    for number, spans in enumerate(example.rows[:MOST_ROWS], 1):
        text = Text(f"Row {number} of {len(example.rows)}:\n" if len(example.rows) > 1 else "")
        for span in spans[:MOST_SPANS]:
            half = LONGEST_SPAN // 2
            shown = span.text if len(span.text) <= LONGEST_SPAN else f"{span.text[:half]} [...] {span.text[-half:]}"
            text.append(plain(f"{OPEN}{shown}{CLOSE}", "bold green") if span.trained else plain(shown, "dim"))
        if len(spans) > MOST_SPANS:
            text.append(f"\n[{sum(span.trained for span in spans[MOST_SPANS:])} more turns, which --json gives]")
        terminal.result(text)


def _print_section(name: str, section: "Section", outcome: "CheckResult", terminal: Terminal) -> None:
    scores, budget = section.scores, section.budget
    groups, size = count(section.groups, "group"), scores.episodes // section.groups
    terminal.result(f"\nSignal of {name}: {groups} of {size} from {outcome.model}, with 95% intervals", "bold")
    share = section.groups_with_signal
    row(terminal, "groups with signal", "no two episodes to compare" if share is None else f"{share:.0%}")
    print_rewards(scores, terminal)
    if budget.replies_cut is not None:
        terminal.result("\nBudget", "bold")
        row(terminal, "replies cut off", f"{budget.replies_cut:.0%}")
        print_lengths(scores, terminal)
        for number, (key, limit) in enumerate(budget.limits_that_fit.items()):
            row(terminal, "" if number else "limits that would fit", f"{key}={limit}" if limit else f"{key}: not known")
    terminal.result("\nHealth", "bold")
    if section.rows_an_episode is not None:
        row(terminal, "rows per episode", f"{section.rows_an_episode:.3g}")
    print_failures(scores, terminal)
    if scores.failures and (traceback := scores.failures[0].traceback):
        terminal.result("\n".join(f"    {line}" for line in _first_cause(traceback)), "dim")
    if len(section.audit) > 1:
        terminal.result(f"\n{'Reward audit':<23} {'reward':>8} {'success':>8} {'wins':>6}", "bold")
        for standing in section.audit:
            _print_standing(standing, terminal)


def _first_cause(traceback: str) -> list[str]:
    """Verifiers wraps an environment's exception in its own."""
    return traceback.partition("\n\nThe above exception")[0].splitlines()[-TRACEBACK_LINES:]


def _print_standing(standing: "Standing", terminal: Terminal) -> None:
    cells = [(standing.reward, ".3f", 8), (standing.success, ".0%", 8), (standing.wins, ".0%", 6)]
    text = " ".join(("" if value is None else format(value, shape)).rjust(width) for value, shape, width in cells)
    label = {"trivial": "{} reply", "baseline": "baseline {}"}.get(standing.kind, "{}").format(standing.player)
    row(terminal, label.replace("_", " "), text + (f"  {standing.failed} failed" if standing.failed else ""))
