"""Shell completion. It runs at every Tab, so it imports neither SkyRL nor torch."""

import sys
from argparse import Action, ArgumentParser, Namespace
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import argcomplete
from argcomplete.completers import DirectoriesCompleter, FilesCompleter
from argcomplete.finders import action_is_greedy

from skyrl_verifiers.config.groups import AUTO, RECIPE, group_options
from skyrl_verifiers.config.key_list import listed_keys
from skyrl_verifiers.config.table import BUILT_IN_REWARDS
from skyrl_verifiers.environments.store import Store
from skyrl_verifiers.errors import UserError
from skyrl_verifiers.names import TABLE, bundled_folders

FOLDER_KEYS = ("_dir", "path")
FOLDER_METAVARS = ("DIR", "RUN_DIR", "NAME_OR_DIR")
ENDINGS = ["whl", "csv", "tsv", "jsonl", "parquet"]


def print_code(args: Namespace, terminal: object) -> None:
    sys.stdout.write(argcomplete.shellcode(["skyvf"], use_defaults=False, shell=args.shell))


def answer(parser: ArgumentParser) -> None:
    completer: Any = _candidates  # Any callable will do, though the annotation asks for a subclass.
    _Finder()(parser, always_complete_options=False, default_completer=completer)


class _Finder(argcomplete.CompletionFinder):
    def collect_completions(
        self, active_parsers: list[ArgumentParser], parsed_args: Namespace, cword_prefix: str
    ) -> list[str]:
        """Overrides may follow a flag, where argparse expects none."""
        found = super().collect_completions(active_parsers, parsed_args, cword_prefix)
        if found or "words" not in parsed_args or self._after_flag(active_parsers[-1]):
            return found
        return [word for word in _words(cword_prefix, parsed_args) if word.startswith(cword_prefix)]

    def _after_flag(self, parser: Any) -> bool:
        """Whether the word is a flag's value."""
        return any(action.option_strings and action_is_greedy(action) for action in parser.active_actions)


def _candidates(prefix: str, action: Action, parsed_args: Namespace, **_: object) -> Iterable[str]:
    if action.dest == "words":
        return _words(prefix, parsed_args)
    if action.dest == "env_id":
        return _environments(prefix)
    if action.dest == "config_name":
        return group_options()[RECIPE]
    if action.dest == "reward":
        return [*BUILT_IN_REWARDS, *FilesCompleter(["py"])(prefix)]
    if action.dest == "runtime":
        from skyrl_verifiers.backends.ray.runtime import PROJECTS

        return list(PROJECTS)
    if action.metavar in FOLDER_METAVARS:
        return DirectoriesCompleter()(prefix)
    return FilesCompleter()(prefix) if action.metavar == "FILE" else ()


def _words(prefix: str, parsed_args: Namespace) -> list[str]:
    key, equals, value = prefix.partition("=")
    if equals:
        return [f"{key}={option}" for option in _values(key, value)]
    words = getattr(parsed_args, "words", None) or ()
    if getattr(parsed_args, "resume", None) or any("=" not in word for word in words):
        return _keys(prefix)
    return _environments(prefix) + (_keys(prefix) if prefix or words else [])


def _environments(prefix: str) -> list[str]:
    names = list(bundled_folders())
    with suppress(UserError):  # The command itself will say that the store is damaged.
        for environment in Store().environments():
            names += [environment.id.partition("@")[0] if environment.kind == "hub" else environment.name]
    # With nothing typed, every folder here would drown the names.
    return [*(name for name in names if name != TABLE), *(FilesCompleter(ENDINGS)(prefix) if prefix else ())]


def _keys(prefix: str) -> list[str]:
    """A section at a time, since there are hundreds."""
    keys = [f"{key}=" for key in (*group_options(), *listed_keys())]
    matching = [key for key in keys if key.startswith(prefix)]
    parts = {key[: key.find(".", len(prefix)) + 1] or key for key in matching}
    # A shell puts a space after a lone answer, unless it ends in '='. Given the section's keys, it stops at the dot.
    lone = next(iter(parts)) if len(parts) == 1 else ""
    if lone.endswith(".") and lone != prefix:
        return _keys(lone)
    return sorted(parts)


def _values(key: str, prefix: str) -> Iterable[str]:
    if options := group_options().get(key.removesuffix(".name")):
        return [AUTO, *options] if key == "backend" else options
    if key == "env.id":
        return _environments(prefix)
    return DirectoriesCompleter()(prefix) if key.endswith(FOLDER_KEYS) else ()
