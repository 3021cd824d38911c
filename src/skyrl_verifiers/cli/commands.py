"""`skyvf init`, `install`, `envs` and `prepare`."""

import json
import shlex
from argparse import Namespace

from skyrl_verifiers.cli.tables import flags_of
from skyrl_verifiers.cli.terminal import Terminal
from skyrl_verifiers.commands import init as templates
from skyrl_verifiers.config.export import ExportRequest, parse_env_args
from skyrl_verifiers.config.table import table_environment
from skyrl_verifiers.data.export import export
from skyrl_verifiers.data.table_files import check_table
from skyrl_verifiers.environments import install as installer
from skyrl_verifiers.environments.store import Store
from skyrl_verifiers.files import absolute
from skyrl_verifiers.names import bundled_folders, default_data_dir
from skyrl_verifiers.worker.keys import check_no_keys

LISTED = ("name", "version", "api", "verifiers", "kind", "id")


def init(args: Namespace, terminal: Terminal) -> None:
    for file in templates.init(args.name, args.template):
        terminal.result(f"Wrote {file}")
    folder = shlex.quote(args.name if args.name.startswith(("/", ".")) else f"./{args.name}")
    terminal.result(f"Next, run: skyvf check {folder}{templates.OVERRIDES.get(args.template, '')}")


def install(args: Namespace, terminal: Terminal) -> None:
    env_args = parse_env_args(args.env_args or "")
    check_no_keys(env_args)
    environment = installer.install(Store(), args.env_id, terminal, args.verifiers, env_args)
    terminal.result(f"Installed {environment.name} {environment.version} with verifiers {environment.verifiers}.")


def envs(args: Namespace, terminal: Terminal) -> None:
    stored = [environment for environment in Store().environments() if environment.kind != "bundled"]
    environments = [*map(installer.bundled, bundled_folders()), *stored]
    rows = [{key: getattr(environment, key) for key in LISTED} for environment in environments]
    if args.json:
        print(json.dumps(rows, indent=2))
        return
    widths = {key: max(len(key), *(len(row[key]) for row in rows)) for key in LISTED}
    for index, row in enumerate([{key: key.upper() for key in LISTED}, *rows]):
        line = "  ".join(row[key].ljust(widths[key]) for key in LISTED).rstrip()
        terminal.result(line, "" if index else "bold")


def prepare(args: Namespace, terminal: Terminal) -> None:
    env_id, table = table_environment(args.env_id, flags_of(args))
    env_args = table | parse_env_args(args.env_args or "")
    if "path" in table and not args.env_args:
        check_table(table)
    request = ExportRequest(env_args, args.num_train, args.num_eval, args.train_split, args.eval_split, args.seed)
    environment = installer.ensure_installed(Store(), env_id or args.env_id, terminal, env_args)
    folder = absolute(args.output_dir or default_data_dir(environment.id, environment.name, env_args))
    manifest = export(environment, request, folder, terminal)
    for name, entry in sorted(manifest.files.items()):
        terminal.result(f"{entry['rows']:>7} tasks in {folder / name}")
