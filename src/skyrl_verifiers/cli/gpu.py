"""`skyvf gpu setup` and `skyvf gpu test`."""

from argparse import Namespace
from pathlib import Path

from skyrl_verifiers import machine
from skyrl_verifiers.backends.ray import machine_checks, runtime
from skyrl_verifiers.cli.terminal import Terminal, plain
from skyrl_verifiers.errors import RunError

# The quick start, whose result on a CPU is known.
TEST_DEFAULTS = (
    "backend=gpu",
    "env.id=reverse-words",
    "trainer.policy.model.path=HuggingFaceTB/SmolLM2-135M-Instruct",
    "trainer.project_name=gpu-test",
)


def setup(args: Namespace, terminal: Terminal) -> None:
    name = runtime.choose(given=args.runtime)
    machine_checks.check(machine.all_nvidia_gpus())
    python = runtime.set_up(name, terminal)
    terminal.result(f"The GPU runtime '{name}' is ready. On a cluster, start Ray with {python.with_name('ray')}.")


def test(args: Namespace, terminal: Terminal) -> None:
    from skyrl_verifiers.cli.train import train
    from skyrl_verifiers.runs.folder import RunFolder
    from skyrl_verifiers.runs.verdict import LARGEST_MEAN_GAP, STANDARD_ERRORS, judge

    summary = train(args, terminal, TEST_DEFAULTS)
    if summary is None:
        return
    assert summary.model is not None
    run = RunFolder(Path(summary.model).parent)
    verdict = judge(run, summary)
    terminal.result(
        plain(
            f"Learned: {'yes' if verdict.learned else 'no'}. The held-out reward moved by {verdict.gain:+.3f}, with a "
            f"standard error of {verdict.standard_error:.3f}; it must rise by {STANDARD_ERRORS} of them.\n"
            f"Logprobs agree: {'yes' if verdict.agrees else 'no'}. The sampler's and the trainer's differ by "
            f"{verdict.mean_gap:.2g} a token in the worst step, where {LARGEST_MEAN_GAP} is allowed, and by "
            f"{verdict.largest_gap:.2g} at most.",
            "bold",
        )
    )
    if not verdict.agrees:
        raise RunError(f"The engines are not sampling from the trained weights. See the logs in {run.logs}.")
    if not verdict.learned:
        raise RunError(f"The model did not learn. Compare {run.path} with the same run on backend=local.")
