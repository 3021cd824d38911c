"""The command line's grammar."""

import argparse

ENV_HELP = "owner/name[@version] on the Hub, a bundled or installed name, a folder, a wheel or a git+ URL"


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version  # Slower to import than all else that `--help` needs.

        print(f"skyrl-verifiers {version('skyrl-verifiers')}")
        parser.exit()


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="skyvf", description="Train a language model on a Verifiers environment with SkyRL."
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, text: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=text, description=text, allow_abbrev=False)

    install = command("install", "install an environment into its own virtualenv")
    install.add_argument("env_id", metavar="ENV_ID", help=ENV_HELP)
    add_install_flags(install)
    envs = command("envs", "list the bundled and installed environments")
    envs.add_argument("--json", action="store_true", help="print a JSON list")
    prepare = command("prepare", "export an environment's tasks to Parquet")
    prepare.add_argument("env_id", metavar="ENV_ID", help=ENV_HELP)
    add_prepare_flags(prepare)
    add_train_arguments(command("train", "train a model, installing and preparing first if need be"))
    _add_check_arguments(command("check", "play a few tasks, and say whether training on them could work"))
    _add_eval_arguments(command("eval", "score a model on the validation tasks"))
    _add_report_arguments(command("report", "write a page about one run, or about several side by side"))
    _add_gpu_actions(command("gpu", "set up the GPU runtime, or test it"))
    completion = command("completion", "print the code that makes a shell complete skyvf's arguments")
    completion.add_argument("shell", choices=("bash", "zsh", "fish"))
    completion.epilog = 'Add eval "$(skyvf completion bash)" to ~/.bashrc. For fish: skyvf completion fish | source'
    return parser


def _add_check_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s ENV_ID [--config-name NAME | --config FILE] [--tasks N] [--json] [key=value ...]"
    _add_settings(parser)
    parser.add_argument("--tasks", metavar="N", type=int, default=8, help="training tasks to play (default: 8)")
    parser.add_argument("--json", action="store_true", help="print the result as JSON, and nothing else")


def _add_eval_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s ENV_ID [--model NAME_OR_DIR] [--base-url URL] [options] [key=value ...]"
    _add_settings(parser)
    parser.add_argument("--model", metavar="NAME_OR_DIR", help="a model's name or folder, a run folder or an adapter")
    parser.add_argument("--base-url", metavar="URL", help="an OpenAI-compatible server, such as http://host:8000/v1")
    parser.add_argument("--api-key-var", metavar="NAME", help="the variable that holds that server's key")
    parser.add_argument("--tasks", metavar="N", type=int, help="validation tasks to play (default: all)")
    parser.add_argument("--samples", metavar="K", type=int, help="episodes of each task")
    parser.add_argument("--output-dir", metavar="DIR", help="where to save the episodes and the result")
    parser.add_argument("--json", action="store_true", help="print the result as JSON, and nothing else")


def _add_report_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_dirs", nargs="+", metavar="RUN_DIR", help="a run folder, finished or not")
    parser.add_argument("--output", metavar="FILE", help="where to write the page")


def _add_gpu_actions(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True, metavar="ACTION")
    text = "install SkyRL's CUDA stack into a virtualenv of its own"
    setup = actions.add_parser("setup", help=text, description=text, allow_abbrev=False)
    setup.add_argument("--runtime", metavar="NAME", help="fsdp, pypi or megatron (default: SKYVF_RUNTIME, or fsdp)")
    text = "train briefly, and report whether the model learned and how far the sampler's and trainer's logprobs differ"
    add_train_arguments(actions.add_parser("test", help=text, description=text, allow_abbrev=False))


def add_install_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--verifiers", metavar="VERSION", help="the Verifiers release to install beside it")
    parser.add_argument(
        "--env-args", "--env_args", metavar="JSON", help="arguments for the episode that checks the install"
    )


def add_prepare_flags(parser: argparse.ArgumentParser) -> None:
    def flag(name: str, metavar: str, text: str, default: int | None = None) -> None:
        # With underscores too, as SkyRL's scripts spell them.
        names = dict.fromkeys([f"--{name}", f"--{name.replace('-', '_')}"])
        parser.add_argument(*names, metavar=metavar, help=text, default=default, type=str if default is None else int)

    flag("output-dir", "DIR", "where to write (default: ~/data/<name>, or DATA_DIR in the scripts)")
    flag("num-train", "N", "training tasks (default: -1, all of them, or 4096 of an endless taskset)", -1)
    flag("num-eval", "N", "validation tasks; 0 for none (default: -1, the whole split or a share held out)", -1)
    flag("env-args", "JSON", "the environment's arguments")
    flag("train-split", "NAME", "the split to train on")
    flag("eval-split", "NAME", "the split to validate on")
    flag("seed", "N", "chooses the held-out tasks (default: 0)", 0)


def add_train_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "%(prog)s [ENV_ID] [--config-name NAME | --config FILE | --resume RUN_DIR] [--dry-run] [key=value ...]"
    )
    source = _add_settings(parser)
    source.add_argument("--resume", metavar="RUN_DIR", help="continue a run from its last checkpoint")
    parser.add_argument("--dry-run", action="store_true", help="print the resolved config, and do nothing else")


def _add_settings(parser: argparse.ArgumentParser) -> argparse._MutuallyExclusiveGroup:
    parser.add_argument(
        "words", nargs="*", metavar="ENV_ID key=value", help=f"{ENV_HELP}; then overrides of config keys"
    )
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--config-name", metavar="NAME", help="a bundled recipe")
    source.add_argument("--config", metavar="FILE", help="a YAML file of config keys")
    return source


def parse(parser: argparse.ArgumentParser, argv: list[str] | None) -> argparse.Namespace:
    """Overrides may stand before, between and after the flags, which argparse alone does not allow."""
    args, rest = parser.parse_known_args(argv)
    if rest and (not hasattr(args, "words") or any(word.startswith("-") for word in rest)):
        hint = ". Overrides are written key=value, without dashes" if hasattr(args, "words") else ""
        parser.error(f"unrecognized arguments: {' '.join(rest)}{hint}")
    if rest:
        args.words += rest
    return args
