"""What the scripts in `integrations/verifiers` run. They export ENV_ID, DATA_DIR, NUM_GPUS and LOGGER."""

import argparse
import json
import os
import sys

from skyrl_verifiers.cli import arguments, commands
from skyrl_verifiers.cli.main import run_command
from skyrl_verifiers.cli.tables import KEY
from skyrl_verifiers.cli.terminal import Terminal
from skyrl_verifiers.environments.store import Store
from skyrl_verifiers.errors import UserError
from skyrl_verifiers.names import is_table

# The reference, the critic and the engines follow the policy.
GPU_KEY = "trainer.placement.policy_num_gpus_per_node"


def install(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="install_environment.sh", allow_abbrev=False)
    parser.add_argument("env_id", nargs="?", metavar="ENV_ID", help=arguments.ENV_HELP)
    arguments.add_install_flags(parser)
    args = parser.parse_args(argv)

    def command(terminal: Terminal) -> None:
        args.env_id = args.env_id or _default_environment(terminal)
        commands.install(args, terminal)

    return run_command(command)


def prepare(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="prepare_dataset.sh", allow_abbrev=False)
    parser.add_argument("name", nargs="?", metavar="ENV_ID", help=arguments.ENV_HELP)
    parser.add_argument("--env_id", "--env-id", help="the same as ENV_ID")
    arguments.add_prepare_flags(parser)
    args = parser.parse_args(argv)
    if args.name and args.env_id and args.name != args.env_id:
        parser.error(f"ENV_ID is {args.name} but --env_id is {args.env_id}. Give only one.")

    def command(terminal: Terminal) -> None:
        args.env_id = args.env_id or args.name or _default_environment(terminal)
        args.output_dir = args.output_dir or os.environ.get("DATA_DIR")
        commands.prepare(args, terminal)

    return run_command(command)


def run(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="run_verifiers.sh", allow_abbrev=False)
    arguments.add_train_arguments(parser)
    # The flags of a table need it now.
    table = [env_id] if is_table(env_id := os.environ.get("ENV_ID", "")) and _names_none(parser, argv) else []
    args = arguments.parse(parser, [*argv, *table])
    args.again = ["skyrl_verifiers.cli.scripts", "run", *argv]

    def command(terminal: Terminal) -> None:
        from skyrl_verifiers.cli.train import split_words, train

        env_id, overrides = split_words(args.words)
        named = env_id or args.resume or any(word.startswith(("env.id=", "env.mix=")) for word in overrides)
        defaults = _run_defaults()
        if not named and os.environ.get("ENV_ID"):
            args.words = [os.environ["ENV_ID"], *overrides]
        elif not (named or args.config_name or (args.config and not Store().environments())):
            unless = ", unless the config names its own" if args.config else ""
            defaults["env.id"] = _default_environment(terminal, unless)
        # As JSON, so that a path is not read as a number or a list.
        train(args, terminal, [f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in defaults.items()])

    return run_command(command)


def _names_none(parser: argparse.ArgumentParser, argv: list[str]) -> bool:
    args, rest = parser.parse_known_args(argv)
    words = [*args.words, *rest]
    return not args.resume and all(KEY.match(word) and not word.startswith(("env.id=", "env.mix=")) for word in words)


def _run_defaults() -> dict[str, str]:
    defaults = {}
    if folder := os.environ.get("DATA_DIR"):
        defaults["env.data_dir"] = folder
    if loggers := os.environ.get("LOGGER"):
        defaults["trainer.logger"] = loggers.strip("[]")
    count = os.environ.get("NUM_GPUS") or "1"
    if not (count.isdecimal() and int(count) > 0):
        raise UserError(f"NUM_GPUS is '{count}'. Set it to a positive whole number.")
    return defaults | ({GPU_KEY: count} if count != "1" else {})


def _default_environment(terminal: Terminal, unless: str = "") -> str:
    if env_id := os.environ.get("ENV_ID"):
        return env_id
    installed = Store().environments()
    if not installed:
        raise UserError(
            "No ENV_ID was given, and no environment is installed. Run `install_environment.sh ENV_ID` first."
        )
    terminal.note(
        f"No ENV_ID was given. Using the environment installed last{unless}: {installed[-1].name} ({installed[-1].id})."
    )
    return installed[-1].id


if __name__ == "__main__":
    sys.exit({"install": install, "prepare": prepare, "run": run}[sys.argv[1]](sys.argv[2:]))
