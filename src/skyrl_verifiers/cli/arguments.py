"""The command line's grammar."""

import argparse

from skyrl_verifiers.errors import UserError
from skyrl_verifiers.secrets import redact

ENV_HELP = "owner/name[@version] on the Hub, a bundled or installed name, a folder, a wheel or a git+ URL"
TASKS_HELP = f"{ENV_HELP}; or a table: a CSV, TSV, JSONL or Parquet file, or hf:OWNER/NAME[:SUBSET]"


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
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    init = _command(commands, "init", "commands:init", "write a small environment to start from")
    init.add_argument("name", metavar="NAME", help="the new folder, which gives the environment its name")
    text = "a question with one reply, a tool to call, or a model that rates replies (default: single-turn)"
    init.add_argument("--template", choices=("single-turn", "tools", "judge"), default="single-turn", help=text)

    install = _command(commands, "install", "commands:install", "install an environment into its own virtualenv")
    install.add_argument("env_id", metavar="ENV_ID", help=ENV_HELP)
    add_install_flags(install)

    envs = _command(commands, "envs", "commands:envs", "list the bundled and installed environments")
    envs.add_argument("--json", action="store_true", help="print a JSON list")

    prepare = _command(commands, "prepare", "commands:prepare", "export an environment's tasks to Parquet")
    prepare.add_argument("env_id", metavar="ENV_ID", help=TASKS_HELP)
    add_prepare_flags(prepare)

    train = _command(commands, "train", "sweep:train", "train a model, installing and preparing first if need be")
    add_train_arguments(train)
    _add_multirun(train)

    check = _command(commands, "check", "check:check", "play a few tasks, and say whether training on them could work")
    check.usage = "%(prog)s ENV_ID [--config-name NAME | --config FILE] [--tasks N] [--json] [key=value ...]"
    _add_settings(check)
    check.add_argument("--tasks", metavar="N", type=int, default=8, help="training tasks to play (default: 8)")
    check.add_argument("--json", action="store_true", help="print the result as JSON, and nothing else")

    plan = _command(commands, "plan", "plan:plan", "estimate a run's memory on GPUs, and propose settings that fit")
    plan.usage = "%(prog)s [ENV_ID] [--gpus GPUS] [--row-tokens N] [options] [key=value ...]"
    _add_settings(plan)
    plan.add_argument("--gpus", metavar="GPUS", help="such as 8xH100, 2x8xH100 or 4x48GB (default: this machine's)")
    plan.add_argument("--row-tokens", metavar="N", type=int, help="the longest episode, if you know it")

    evaluate = _command(commands, "eval", "evaluate:evaluate", "score a model on the validation tasks")
    evaluate.usage = "%(prog)s ENV_ID [--model NAME_OR_DIR] [--base-url URL] [options] [key=value ...]"
    _add_settings(evaluate)
    evaluate.add_argument("--model", metavar="NAME_OR_DIR", help="a model's name or folder, a run folder or an adapter")
    _add_checkpoint(evaluate)
    evaluate.add_argument("--base-url", metavar="URL", help="an OpenAI-compatible server, such as http://host:8000/v1")
    evaluate.add_argument("--api-key-var", metavar="NAME", help="the variable that holds that server's key")
    evaluate.add_argument("--tasks", metavar="N", type=int, help="validation tasks to play (default: all)")
    evaluate.add_argument("--samples", metavar="K", type=int, help="episodes of each task")
    evaluate.add_argument("--output-dir", metavar="DIR", help="where to save the episodes and the result")
    evaluate.add_argument("--json", action="store_true", help="print the result as JSON, and nothing else")

    report = _command(
        commands, "report", "report:report", "write a page about one run, or say which of several is best"
    )
    report.add_argument("run_dirs", nargs="+", metavar="RUN_DIR", help="a run folder, or a folder of runs")
    report.add_argument("--output", metavar="FILE", help="where to write the page")

    export = _command(commands, "export", "use:export", "write a run's model to a folder that other programs load")
    export.add_argument("run_dir", metavar="RUN_DIR", help="a run folder")
    export.add_argument("--output", metavar="DIR", required=True, help="a new or empty folder")
    _add_checkpoint(export)
    export.add_argument("--adapter", action="store_true", help="write the LoRA adapter, and not merged weights")

    chat = _command(commands, "chat", "use:chat", "talk to a run's model, or to an export")
    chat.add_argument("run_dir", metavar="RUN_DIR", help="a run folder or an export")
    chat.add_argument("message", nargs="?", metavar="MESSAGE", help="one message (default: standard input)")
    _add_checkpoint(chat)
    chat.add_argument("--system", metavar="TEXT", help="the system prompt (default: the one that the tasks shared)")
    chat.add_argument("--temperature", metavar="T", type=float, help="0 is greedy (default: as in the evaluations)")
    chat.add_argument("--max-tokens", metavar="N", type=int, default=1024, help="the longest reply (default: 1024)")

    gpu = _command(commands, "gpu", None, "set up the GPU runtime, or test it")
    actions = gpu.add_subparsers(required=True, metavar="ACTION")
    setup = _command(actions, "setup", "gpu:setup", "install SkyRL's CUDA stack into a virtualenv of its own")
    setup.add_argument("--runtime", metavar="NAME", help="fsdp, pypi or megatron (default: SKYVF_RUNTIME, or fsdp)")
    text = "train briefly, and report whether the model learned and how far the sampler's and trainer's logprobs differ"
    add_train_arguments(_command(actions, "test", "gpu:test", text))

    slurm = _command(commands, "slurm", "slurm:slurm", "print a batch script that trains under Slurm")
    slurm.usage = "%(prog)s ENV_ID [--config-name NAME | --config FILE] [-m] [key=value ...] > FILE"
    _add_settings(slurm)
    _add_multirun(slurm)

    text = "print the code that makes a shell complete skyvf's arguments"
    completion = _command(commands, "completion", "completion:print_code", text)
    completion.add_argument("shell", choices=("bash", "zsh", "fish"))
    completion.epilog = 'Add eval "$(skyvf completion bash)" to ~/.bashrc. For fish: skyvf completion fish | source'
    return parser


def _command(group: argparse._SubParsersAction, name: str, function: str | None, text: str) -> argparse.ArgumentParser:
    """`function` runs the command, and is given as `module:name` within this package."""
    parser = group.add_parser(name, help=text, description=text, allow_abbrev=False)
    parser.set_defaults(function=function)
    return parser


def _add_multirun(parser: argparse.ArgumentParser) -> None:
    text = "train every combination of the values that overrides list, as in algo=ppo,topr trainer.seed=1,2,3"
    parser.add_argument("-m", "--multirun", action="store_true", help=text)


def _add_checkpoint(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--checkpoint", choices=("last", "best"), help="which of a run's weights (default: last)")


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
    _add_table_flags(parser)


def _add_table_flags(parser: argparse.ArgumentParser) -> None:
    flag = parser.add_argument_group("for a table").add_argument
    flag("--reward", metavar="FILE", help="FILE.py or FILE.py:FUNCTION, or one of exact, number and choice")
    flag("--prompt-column", metavar="NAME", help="the column that the model is shown (default: prompt)")
    flag("--answer-column", metavar="NAME", help="the column with the right answer (default: answer)")
    flag("--system-prompt", metavar="TEXT", help="instructions that go before every prompt")
    flag("--validation", metavar="FILE", help="another table, or a dataset's split (default: hold some rows out)")


def add_train_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "%(prog)s [ENV_ID] [--config-name NAME | --config FILE | --resume RUN_DIR] [--dry-run] [key=value ...]"
    )
    source = _add_settings(parser)
    source.add_argument("--resume", metavar="RUN_DIR", help="continue a run or a sweep; a run's bucket does too")
    parser.add_argument("--dry-run", action="store_true", help="print the resolved config, and do nothing else")


def _add_settings(parser: argparse.ArgumentParser) -> argparse._MutuallyExclusiveGroup:
    parser.add_argument(
        "words", nargs="*", metavar="ENV_ID key=value", help=f"{TASKS_HELP}; then overrides of config keys"
    )
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--config-name", metavar="NAME", help="a bundled recipe")
    source.add_argument("--config", metavar="FILE", help="a YAML file of config keys")
    _add_table_flags(parser)
    return source


def parse(parser: argparse.ArgumentParser, argv: list[str] | None) -> argparse.Namespace:
    """Overrides may stand before, between and after the flags, which argparse alone does not allow.

    A table and its flags become words too, so that no command needs to know of them.
    """
    args, rest = parser.parse_known_args(argv)
    if getattr(args, "message", "") is None and rest and not rest[0].startswith("--"):  # So may a chat's message.
        args.message = rest.pop(0)
    if rest and (not hasattr(args, "words") or any(word.startswith("-") for word in rest)):
        hint = ". Overrides are written key=value, without dashes" if hasattr(args, "words") else ""
        parser.error(f"unrecognized arguments: {' '.join(rest)}{hint}")
    if rest:
        args.words += rest
    if hasattr(args, "words"):
        from skyrl_verifiers.cli.tables import table_words

        try:
            args.words = table_words(args)
        except UserError as error:
            parser.exit(2, f"error: {redact(str(error))}\n")
    return args
