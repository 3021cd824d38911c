"""`skyvf slurm`."""

import sys
from argparse import Namespace

from skyrl_verifiers.cli.settings import loading_skyrl, require_environments, split_words
from skyrl_verifiers.cli.terminal import Terminal
from skyrl_verifiers.config.functions import own_functions
from skyrl_verifiers.config.settings import compose_settings
from skyrl_verifiers.errors import UserError
from skyrl_verifiers.files import absolute

# A login node has no GPU, so `auto` would choose the local backend.
DEFAULTS = ["backend=gpu"]


def slurm(args: Namespace, terminal: Terminal) -> None:
    env_id, overrides = split_words(args.words)
    notes: list[str] = []
    with loading_skyrl(terminal):
        from skyrl_verifiers.commands.slurm import batch_script
        from skyrl_verifiers.commands.sweep.checks import SweepRequest, checked_runs, override
        from skyrl_verifiers.config.narrowing import require_exact
        from skyrl_verifiers.config.resolve import require_comparison, resolve, warnings_about

        if args.multirun:
            folder, swept = checked_runs(
                SweepRequest(env_id, args.config_name, args.config, overrides), DEFAULTS, notes
            )
            runs = [(run.settings, run.cfg) for run in swept]
        else:
            settings = compose_settings(env_id, args.config_name, args.config, DEFAULTS, overrides, notes)
            own_functions(settings.values)
            require_comparison(cfg := resolve(settings))
            require_exact(cfg, settings.written)
            folder, runs = absolute(str(cfg.run_dir)), [(settings, cfg)]
    for settings, cfg in runs:
        if not (cfg.env.id or cfg.env.mix or "data.train_data" in settings.values):
            raise UserError("No environment was given. Name one, as in `skyvf slurm sokoban`.")
        require_environments(settings)
    flags = {"config": args.config, "config-name": args.config_name}
    words = [*filter(None, [env_id]), f"backend={runs[0][1].backend}", *overrides, override("run_dir", str(folder))]
    words += [f"--{flag}={value}" for flag, value in flags.items() if value] + ["--multirun"] * args.multirun
    script = batch_script(folder, words, [cfg for _, cfg in runs])
    for note in dict.fromkeys(notes):
        terminal.note(note)
    for warning in dict.fromkeys(text for settings, cfg in runs for text in warnings_about(cfg, settings.chosen)):
        terminal.warn(warning)
    sys.stdout.write(script)
    terminal.note(f"The job will train in {folder}. Save this script, and submit it with sbatch.")
