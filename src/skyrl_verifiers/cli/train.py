"""`skyvf train`."""

import os
import sys
from argparse import Namespace
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING

import yaml
from rich.text import Text

from skyrl_verifiers import machine
from skyrl_verifiers.backends.ray import machine_checks, runtime
from skyrl_verifiers.buckets import PACKAGES, BucketPath, bucket_url, is_url
from skyrl_verifiers.cli.figures import excerpt
from skyrl_verifiers.cli.plan import require_room
from skyrl_verifiers.cli.settings import loading_skyrl, require_environments, show_only, split_words
from skyrl_verifiers.cli.terminal import Terminal, plain
from skyrl_verifiers.config.functions import SEARCH_PATH, FunctionName, own_functions
from skyrl_verifiers.config.settings import compose_settings, parse_overrides, stacked_settings
from skyrl_verifiers.errors import UserError, count
from skyrl_verifiers.files import absolute
from skyrl_verifiers.runs.folder import RunFolder
from skyrl_verifiers.runs.mirror import Mirror

if TYPE_CHECKING:
    from skyrl_verifiers.runs.summary import Summary

ABOUT = {"local": " (SkyRL's trainer on one device, without Ray)", "gpu": " (SkyRL's workers and vLLM, on Ray)"}


def train(args: Namespace, terminal: Terminal, defaults: Sequence[str] = ()) -> "Summary | None":
    """`defaults` are overrides that a config file and the command line both outrank. A dry run has no summary."""
    env_id, overrides = split_words(args.words)
    if args.resume and env_id:
        raise UserError(f"A resumed run keeps its environment. Leave '{env_id}' out.")
    notes: list[str] = []
    if args.resume:
        with stacked_settings(None, None, None, [], overrides):
            pass  # Only the names can be judged yet, as the run's own settings lie under these.
        if is_url(args.resume):
            run, overrides = _from_bucket(args.resume, overrides)
        else:
            run = RunFolder(absolute(args.resume))
        if not (args.dry_run and run.config.exists()):
            _catch_up(run, terminal)
        start = run.read_start()
    else:
        settings = compose_settings(env_id, args.config_name, args.config, list(defaults), overrides, notes)
        if not args.dry_run:
            own_functions(settings.values)
            require_environments(settings)
    with loading_skyrl(terminal):
        from skyrl_verifiers.commands import train as launch
        from skyrl_verifiers.commands.inputs.resume import resumed_settings
        from skyrl_verifiers.config.narrowing import require_exact
        from skyrl_verifiers.config.resolve import as_yaml, require_comparison, resolve, unused_keys, warnings_about
        from skyrl_verifiers.report.answer import named_sentences, run_answers

        if args.resume:
            settings = resumed_settings(run, start, overrides, notes)
        cfg = resolve(settings)
    if not args.resume:
        require_comparison(cfg)
        require_exact(cfg, settings.written)
    if not args.dry_run:
        show_only(cfg.system.CUDA_VISIBLE_DEVICES, args.again)
    if cfg.backend == "gpu" and not args.resume:
        require_room(settings, cfg, args.dry_run, terminal)
        if args.dry_run:
            terminal.note("To see whether the run fits in the GPUs' memory, use `skyvf plan`.")
    if cfg.backend == "gpu" and not args.dry_run:
        bfloat16 = cfg.trainer.bf16 or cfg.generator.inference_engine.model_dtype == "bfloat16"
        _pass_folders_on(own_functions(settings.values).values())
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
        sys.stdout.write(settings.heading() + (text := as_yaml(cfg)))
        terminal.outcome["result"] = {"config": yaml.safe_load(text)}
        return None
    assert cfg.run_dir is not None
    go = launch.resume_run if args.resume else launch.start_run
    run = RunFolder(absolute(cfg.run_dir))
    terminal.outcome["run_dir"] = str(run.path)
    summary = go(settings, run, terminal)
    answers = run_answers(run, summary)
    terminal.outcome["result"] = asdict(summary) | {
        "run_dir": str(run.path),
        "report": str(run.report) if run.report.is_file() else None,
        "verdicts": [answer["verdict"] for answer in answers],
        "metrics": run.read_metrics(),
    }
    _print_summary(run, summary, named_sentences(answers), terminal)
    return summary


def _from_bucket(url: str, overrides: list[str]) -> tuple[RunFolder, list[str]]:
    """The run's folder, and the overrides without `run_dir`, which here says where to put that."""
    run = Mirror(BucketPath(bucket_url("--resume", url))).folder_for(parse_overrides(overrides).values.get("run_dir"))
    return run, [word for word in overrides if "run_dir" not in parse_overrides([word]).values]


def _catch_up(run: RunFolder, terminal: Terminal) -> None:
    """Before its settings are read. If only the GPU runtime can reach the bucket, this is done again in there."""
    url = run.read_start()["settings"].get("trainer.ckpt_path") or ""
    if is_url(url) and machine.has_module(PACKAGES[url.partition("://")[0]]):
        with run.held(), terminal.progress("Fetching the run folder"):
            Mirror(BucketPath(url.rstrip("/"))).download(run)


def _pass_folders_on(functions: Iterable[FunctionName]) -> None:
    """The GPU runtime's Python reads the same words, but does not have the modules that are installed in this one."""
    if folders := [str(name.folder) for name in functions if not name.is_file]:
        os.environ[SEARCH_PATH] = os.pathsep.join(folders)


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


def _print_summary(run: RunFolder, summary: "Summary", sentences: Iterable[str], terminal: Terminal) -> None:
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
    if summary.best:
        terminal.result(summary.best.note)
    before, after = summary.before, summary.after
    if before and not summary.steps:
        failed = f", of which {before.failed} failed" if before.failed else ""
        episodes = f"{count(before.episodes, 'episode')}{failed}"
        terminal.result(f"Held-out reward: {before.reward:.3f} after the warm start ({episodes})", "bold")
        return
    if after is None:
        terminal.result("There is no held-out reward, as this run had no validation tasks or did not evaluate.")
        return
    for sentence in sentences:
        terminal.result(sentence)
    start = f"{before.reward:.3f} before, " if before else ""
    failed = f", of which {after.failed} failed" if after.failed else ""
    end = f"{after.reward:.3f} after {count(after.step, 'step')} ({count(after.episodes, 'episode')}{failed})"
    terminal.result(f"Held-out reward: {start}{end}", "bold")
