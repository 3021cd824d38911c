"""`skyvf gpu setup` and `skyvf gpu test`."""

from argparse import Namespace
from pathlib import Path

from skyrl_verifiers import machine
from skyrl_verifiers.backends.ray import machine_checks, runtime
from skyrl_verifiers.cli.terminal import Terminal
from skyrl_verifiers.errors import RunError, UserError

# The quick start, whose result on a CPU is known.
TEST_DEFAULTS = (
    "backend=gpu",
    "env.id=reverse-words",
    "trainer.policy.model.path=HuggingFaceTB/SmolLM2-135M-Instruct",
    "trainer.project_name=gpu-test",
)
# Meant to lie well above bfloat16's rounding, and well below the gap to weights that are many steps old.
LARGEST_MEAN_GAP = 0.1


def setup(args: Namespace, terminal: Terminal) -> None:
    name = runtime.choose(given=args.runtime)
    machine_checks.check(machine.all_nvidia_gpus())
    python = runtime.set_up(name, terminal)
    terminal.result(f"The GPU runtime '{name}' is ready. On a cluster, start Ray with {python.with_name('ray')}.")


def test(args: Namespace, terminal: Terminal) -> None:
    from skyrl_verifiers.cli.train import train
    from skyrl_verifiers.report.answer import run_answers
    from skyrl_verifiers.runs.folder import RunFolder
    from skyrl_verifiers.runs.summary import logprob_gaps
    from skyrl_verifiers.runs.verdict import Verdict

    summary = train(args, terminal, TEST_DEFAULTS)
    if summary is None:
        return
    assert summary.model is not None
    run = RunFolder(Path(summary.model).parent)
    verdicts = [answer["verdict"] for answer in run_answers(run, summary)]
    if not verdicts:
        raise UserError("The test needs held-out tasks, evaluated before and after. Leave the evaluation keys alone.")
    mean_gap, largest_gap = logprob_gaps(run)
    learned, agrees = Verdict.BETTER in verdicts and Verdict.WORSE not in verdicts, mean_gap <= LARGEST_MEAN_GAP
    terminal.result(
        f"Learned: {'yes' if learned else 'no'}.\n"
        f"Logprobs agree: {'yes' if agrees else 'no'}. The sampler's and the trainer's differ by {mean_gap:.2g} a "
        f"token in the worst step, where {LARGEST_MEAN_GAP} is allowed, and by {largest_gap:.2g} at most.",
        "bold",
    )
    if not agrees:
        raise RunError(f"The engines are not sampling from the trained weights. See the logs in {run.logs}.")
    if set(verdicts) == {Verdict.UNKNOWN}:
        raise RunError(f"Too many held-out episodes failed to tell whether the model learned. See {run.report}.")
    if not learned:
        raise RunError(f"The model did not learn. Compare {run.path} with the same run on backend=local.")
