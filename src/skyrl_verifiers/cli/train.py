"""`skyvf train`."""

import logging
import os
import re
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from loguru import logger
from rich.text import Text

from skyrl_verifiers.cli.terminal import Terminal, plain
from skyrl_verifiers.errors import UserError
from skyrl_verifiers.files import absolute
from skyrl_verifiers.gpu import machine, runtime
from skyrl_verifiers.runs.folder import RunFolder
from skyrl_verifiers.runs.summary import Summary

OVERRIDE = re.compile(r"\s*\+{0,2}[\w.-]*\s*=")
EXCERPT = 100
BACKENDS = {"local": "SkyRL's trainer on one device, without Ray", "gpu": "SkyRL's workers and vLLM, on Ray"}
PROCESS_DEFAULTS = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "RAY_ENABLE_AUTO_CONNECT": "0",  # A stray call must fail, not start Ray.
    "TQDM_DISABLE": "1",  # SkyRL's own bars, which would draw over ours when they are collected.
    "THP_MEM_ALLOC_ENABLE": "1",  # Huge pages for torch's tensors, which saves most of a CPU run's page faults.
}


def split_words(words: list[str]) -> tuple[str | None, list[str]]:
    """The ENV_ID, and the overrides. A path or URL may hold a '=' too, but only after a slash."""
    names = [word for word in words if not OVERRIDE.match(word)]
    if len(names) > 1:
        raise UserError(f"'{names[1]}' is not an override. Write key=value, and quote it if it holds spaces.")
    return (names[0] if names else None), [word for word in words if OVERRIDE.match(word)]


def train(args: Namespace, terminal: Terminal, defaults: Sequence[str] = ()) -> Summary | None:
    """`defaults` are overrides that a config file and the command line both outrank. A dry run has no summary."""
    env_id, overrides = split_words(args.words)
    if args.resume and env_id:
        raise UserError(f"A resumed run keeps its environment. Leave '{env_id}' out.")
    for name, value in PROCESS_DEFAULTS.items():
        os.environ.setdefault(name, value)
    notes: list[str] = []
    with _silence(terminal), terminal.progress("Loading SkyRL"):
        from skyrl_verifiers.config.resolve import as_yaml, resolve, unused_keys, warnings_about
        from skyrl_verifiers.config.settings import compose_settings
        from skyrl_verifiers.training import launch, plan

        if args.resume:
            run = RunFolder(absolute(args.resume))
            settings = plan.resumed_settings(run, run.read_start(), overrides, notes)
        else:
            settings = compose_settings(env_id, args.config_name, args.config, list(defaults), overrides, notes)
        cfg = resolve(settings)
    if not args.dry_run:
        _show_only(cfg.system.CUDA_VISIBLE_DEVICES, args.again)
    if cfg.backend == "gpu" and not args.dry_run:
        _enter_gpu_runtime(cfg.trainer.strategy, args.again, terminal)
    terminal.note(f"Backend: {cfg.backend} ({BACKENDS[cfg.backend]}).")
    for note in dict.fromkeys(notes):
        terminal.note(note)
    if unused := unused_keys(settings):
        terminal.note(f"These keys mean nothing on the {cfg.backend} backend: {', '.join(unused)}.")
    if cfg.backend == "local" and machine.cluster_address():
        terminal.note("RAY_ADDRESS is not used. To train on that cluster, set backend=gpu.")
    for warning in warnings_about(cfg, settings.chosen):
        terminal.warn(warning)
    if args.dry_run:
        sys.stdout.write(as_yaml(cfg))
        return None
    assert cfg.run_dir is not None
    go = launch.resume_run if args.resume else launch.start_run
    summary = go(settings, RunFolder(absolute(cfg.run_dir)), terminal)
    _print_summary(summary, terminal)
    return summary


def _show_only(devices: str | None, again: list[str]) -> None:
    """CUDA may have read the variable while SkyRL was imported, so where there are GPUs the command starts afresh."""
    if devices is None or devices == os.environ.get("CUDA_VISIBLE_DEVICES"):
        return
    had_gpus = machine.nvidia_gpus()
    os.environ["CUDA_VISIBLE_DEVICES"] = devices
    if had_gpus or machine.nvidia_gpus():
        os.execv(sys.executable, [sys.executable, "-P", "-m", *again])


def _enter_gpu_runtime(strategy: str, again: list[str], terminal: Terminal) -> None:
    """Returns only in a process that can train on GPUs."""
    gpus = machine.nvidia_gpus()
    if not gpus and not machine.cluster_address():
        raise UserError(
            "backend=gpu needs an NVIDIA GPU on Linux, and nvidia-smi and CUDA_VISIBLE_DEVICES show none. Join a "
            "cluster with RAY_ADDRESS, or rehearse here with backend=local."
        )
    runtime.enter(strategy, again, terminal)
    for warning in machine.warnings_about(gpus):
        terminal.warn(warning)


@contextmanager
def _silence(terminal: Terminal) -> Iterator[None]:
    """SkyRL logs to both streams as it is imported, and imports more of itself to resolve a config."""
    logger.remove()
    logging.disable(logging.INFO)
    try:
        with Path(os.devnull).open("w") as nowhere, terminal.diverting_output(nowhere):
            yield
    finally:
        logging.disable(logging.NOTSET)


def _print_summary(summary: Summary, terminal: Terminal) -> None:
    terminal.result("")
    for example in summary.examples:
        terminal.result(plain(_excerpt(example.prompt), "bold"))
        for label, attempt in (("before", example.before), ("after", example.after)):
            terminal.result(
                Text.assemble(
                    (f"  {label:<6} {attempt.reward:6.2f}  ", "dim"), plain(_excerpt(" | ".join(attempt.replies)))
                )
            )
    if summary.examples:
        terminal.result("")
    if summary.failed:
        terminal.result(f"{summary.failed} of {summary.episodes} training episodes failed and were left out.")
    terminal.result(f"Model: {summary.model}")
    before, after = summary.before, summary.after
    if after is None:
        terminal.result("There is no held-out reward, as this run had no validation tasks or did not evaluate.")
        return
    start = f"{before.reward:.3f} before, " if before else ""
    failed = f", of which {after.failed} failed" if after.failed else ""
    line = f"Held-out reward: {start}{after.reward:.3f} after {after.step} steps ({after.episodes} episodes{failed})"
    terminal.result(plain(line, "bold"))


def _excerpt(text: str) -> str:
    line = " ".join(text.split())
    return line if len(line) <= EXCERPT else f"{line[: EXCERPT - 3]}..."
