"""Turn a table and its flags into the ENV_ID and the overrides that every command already takes."""

import os
import re
from argparse import Namespace
from dataclasses import fields

from skyrl_verifiers.config.table import TableFlags, as_overrides, table_environment
from skyrl_verifiers.data.table_files import check_table
from skyrl_verifiers.files import absolute
from skyrl_verifiers.names import is_table

# As in `settings.split_words`, which imports too much for this.
KEY = re.compile(r"\s*\+{0,2}([\w.-]*)\s*=")


def flags_of(args: Namespace) -> TableFlags:
    return TableFlags(**{item.name: getattr(args, item.name) for item in fields(TableFlags)})


def table_words(args: Namespace) -> list[str]:
    """The user's own overrides come last, and so outrank the flags."""
    names, keys = [word for word in args.words if not KEY.match(word)], list(filter(None, map(KEY.match, args.words)))
    if len(names) > 1:  # The command will say so.
        return list(args.words)
    given = names[0] if names else None
    model = getattr(args, "model", None)
    of_run = given is not None and not is_table(given) and _is_run(given)
    env_id, table = table_environment(None if of_run else given, flags_of(args))
    has_more = (
        args.config or (model and _is_run(model)) or any(key[1].startswith(("env.args", "data.")) for key in keys)
    )
    if "path" in table and not has_more:
        check_table(table)
    return [*filter(None, [env_id or given]), *as_overrides(table), *(key.string for key in keys)]


def _is_run(name: str) -> bool:
    """A run's folder, or a model inside one. Either brings the run's arguments."""
    return any(os.path.isfile(folder / "run.json") for folder in (absolute(name), *absolute(name).parents))  # noqa: PTH113
