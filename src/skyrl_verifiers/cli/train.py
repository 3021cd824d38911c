"""`skyvf train`."""

import sys
from argparse import Namespace
from collections.abc import Sequence

from rich.text import Text

from skyrl_verifiers import machine
from skyrl_verifiers.backends.ray import machine_checks, runtime
from skyrl_verifiers.cli.figures import excerpt
from skyrl_verifiers.cli.settings import loading_skyrl, show_only, split_words
from skyrl_verifiers.cli.terminal import Terminal, plain
from skyrl_verifiers.errors import UserError, count
from skyrl_verifiers.files import absolute
from skyrl_verifiers.report.answer import named_sentences, run_answers
from skyrl_verifiers.runs.folder import RunFolder
from skyrl_verifiers.runs.summary import Summary

ABOUT = {"local": " (SkyRL's trainer on one device, without Ray)", "gpu": " (SkyRL's workers and vLLM, on Ray)"}


def train(args: Namespace, terminal: Terminal, defaults: Sequence[str] = ()) -> Summary | None:
    """`defaults` are overrides that a config file and the command line both outrank. A dry run has no summary."""
    env_id, overrides = split_words(args.words)
    if args.resume and env_id:
        raise UserError(f"A resumed run keeps its environment. Leave '{env_id}' out.")
    with loading_skyrl(terminal) as notes:
        from skyrl_verifiers.commands import train as launch
        from skyrl_verifiers.commands.inputs.resume import resumed_settings
        from skyrl_verifiers.config.resolve import as_yaml, require_comparison, resolve, unused_keys, warnings_about
        from skyrl_verifiers.config.settings import compose_settings

        if args.resume:
            run = RunFolder(absolute(args.resume))
            settings = resumed_settings(run, run.read_start(), overrides, notes)
        else:
            settings = compose_settings(env_id, args.config_name, args.config, list(defaults), overrides, notes)
        cfg = resolve(settings)
    if not args.resume:
        require_comparison(cfg)
    if not args.dry_run:
        show_only(cfg.system.CUDA_VISIBLE_DEVICES, args.again)
    if cfg.backend == "gpu" and not args.dry_run:
        bfloat16 = cfg.trainer.bf16 or cfg.generator.inference_engine.model_dtype == "bfloat16"
        _enter_gpu_runtime(cfg.trainer.strategy, bfloat16, args.again, terminal)
    terminal.note(f"Backend: {cfg.backend}{ABOUT.get(cfg.backend, '')}.")
    for note in dict.fromkeys(notes):
        terminal.note(note)
    if unused := unused_keys(settings):
        terminal.note(f"These keys mean nothing on the {cfg.backend} backend: {', '.join(unused)}.")
    if cfg.backend == "local" and machine.cluster_address():
        terminal.note("RAY_ADDRESS is not used. To train on that cluster, set backend=gpu.")
    for warning in warnings_about(cfg, settings.chosen):
        terminal.warn(warning)
    if args.dry_run:
        sys.stdout.write(settings.heading() + as_yaml(cfg))
        return None
    assert cfg.run_dir is not None
    go = launch.resume_run if args.resume else launch.start_run
    run = RunFolder(absolute(cfg.run_dir))
    summary = go(settings, run, terminal)
    _print_summary(run, summary, terminal)
    return summary


def _enter_gpu_runtime(strategy: str, bfloat16: bool, again: list[str], terminal: Terminal) -> None:
    """Returns only in a process that can train on GPUs."""
    gpus = machine.nvidia_gpus()
    if not gpus and not machine.cluster_address():
        raise UserError(
            "backend=gpu needs an NVIDIA GPU on Linux, and nvidia-smi and CUDA_VISIBLE_DEVICES show none. Join a "
            "cluster with RAY_ADDRESS, or rehearse here with backend=local."
        )
    machine_checks.check(gpus, bfloat16)
    runtime.enter(strategy, again, terminal)


def _print_summary(run: RunFolder, summary: Summary, terminal: Terminal) -> None:
    terminal.result("")
    for example in summary.examples:
        terminal.result(excerpt(example.prompt), "bold")
        for label, attempt in (("before", example.before), ("after", example.after)):
            replies = plain(excerpt(" | ".join(attempt.replies)))
            terminal.result(Text.assemble((f"  {label:<6} {attempt.reward:6.2f}  ", "dim"), replies))
    if summary.examples:
        terminal.result("")
    if summary.failed:
        terminal.result(f"{summary.failed} of {summary.episodes} training episodes failed and were left out.")
    terminal.result(f"Model: {summary.model}")
    if run.report.is_file():
        terminal.result(f"Report: {run.report}")
    before, after = summary.before, summary.after
    if before and not summary.steps:
        failed = f", of which {before.failed} failed" if before.failed else ""
        episodes = f"{count(before.episodes, 'episode')}{failed}"
        terminal.result(f"Held-out reward: {before.reward:.3f} after the warm start ({episodes})", "bold")
        return
    if after is None:
        terminal.result("There is no held-out reward, as this run had no validation tasks or did not evaluate.")
        return
    for sentence in named_sentences(run_answers(run, summary)):
        terminal.result(sentence)
    start = f"{before.reward:.3f} before, " if before else ""
    failed = f", of which {after.failed} failed" if after.failed else ""
    end = f"{after.reward:.3f} after {count(after.step, 'step')} ({count(after.episodes, 'episode')}{failed})"
    terminal.result(f"Held-out reward: {start}{end}", "bold")
