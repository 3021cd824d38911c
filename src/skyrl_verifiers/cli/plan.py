"""`skyvf plan`."""

from argparse import Namespace
from typing import TYPE_CHECKING

from skyrl_verifiers.cli.settings import loading_skyrl, require_environments, silenced, split_words
from skyrl_verifiers.cli.terminal import Terminal
from skyrl_verifiers.config.settings import Settings, compose_settings
from skyrl_verifiers.errors import UserError, count, require_positive
from skyrl_verifiers.memory.cards import Hardware, parse_hardware, this_machine
from skyrl_verifiers.memory.records import ERROR, GIB, Phase

if TYPE_CHECKING:
    from skyrl_verifiers.commands.plan import MemoryPlan
    from skyrl_verifiers.config.schema import RunConfig

PARTS = ("weights", "gradients", "optimiser", "gathered weights", "activations", "logits", "engine's weights")
ALLOWANCES = ("least cache", "overhead")


def plan(args: Namespace, terminal: Terminal) -> None:
    env_id, overrides = split_words(args.words)
    require_positive("--", **{"row-tokens": args.row_tokens})
    hardware = this_machine() if args.gpus is None else parse_hardware(args.gpus)
    notes: list[str] = []
    settings = compose_settings(env_id, args.config_name, args.config, ["backend=gpu"], overrides, notes)
    require_environments(settings)
    with loading_skyrl(terminal):
        from skyrl_verifiers.commands.plan import make_plan, shortfall, way_out
    for note in dict.fromkeys(notes):
        terminal.note(note)
    with silenced(terminal):
        made = make_plan(settings, hardware, args.row_tokens, terminal)
        fits = not any(phase.excess for phase in made.phases)
        lines = [*_heading(made, hardware, args.row_tokens), "", *_table(made.phases), "", *_remarks(made)]
        ending = _ending(made) if fits else f"{shortfall(made.phases)} {way_out(made.planner, made.row_tokens)}"
    terminal.result("\n".join(lines))
    if not fits:
        raise UserError(f"Nothing fits. {ending}")
    terminal.result(ending, "bold")


def require_room(settings: Settings, cfg: "RunConfig", dry_run: bool, terminal: Terminal) -> None:
    """For `train`. A dry run only warns, as its config may be meant for another machine."""
    with silenced(terminal):
        from skyrl_verifiers.commands.plan import refusal

        reason = refusal(settings, cfg)
    if reason and not dry_run:
        raise UserError(reason)
    if reason:
        terminal.warn(reason)


def _heading(made: "MemoryPlan", hardware: Hardware, given_tokens: int | None) -> list[str]:
    source = "the most that the limits allow"
    if given_tokens:
        source = "as --row-tokens says"
    elif made.longest_prompt:
        source = f"from a longest prompt of {made.longest_prompt:,} and the limit on a reply"
    model = made.planner.cfg.trainer.policy.model.path
    return [
        f"{model} on {count(hardware.gpus, 'GPU')} of {hardware.card / GIB:.1f} GiB",
        f"Rows of up to {count(made.row_tokens, 'token')}, {source}",
    ]


def _table(phases: list[Phase]) -> list[str]:
    names = [phase.name.rpartition(" ") for phase in phases]
    sizes = {part: [(phase.counted | phase.assumed).get(part) for phase in phases] for part in PARTS + ALLOWANCES}
    sizes |= {"total": [phase.total for phase in phases], "room": [phase.room for phase in phases]}
    rows = {"": [name[0] for name in names], "GiB on each GPU": [name[2] for name in names]}
    rows |= {part: [f"{size / GIB:.1f}" if size else "" for size in row] for part, row in sizes.items() if any(row)}
    return [f"{label:<17}{''.join(f'{cell:>10}' for cell in cells)}".rstrip() for label, cells in rows.items()]


def _remarks(made: "MemoryPlan") -> list[str]:
    lines, names = [], {phase.name for phase in made.phases}
    if cache := made.cache():
        lines.append(
            f"An engine's cache gets {cache[0] / GIB:.1f} GiB on each GPU, enough for {count(cache[1], 'row')}."
        )
    if "policy update" not in names:
        lines.append("Megatron's memory is not estimated, so this says nothing of whether the trainer fits.")
    if "sampling" not in names:
        lines.append("The engines are not estimated: they run elsewhere, or their arguments change their memory.")
    return [*lines, f"These are estimates, which may be off by {ERROR:.0%}. None was measured on a GPU."]


def _ending(made: "MemoryPlan") -> str:
    from skyrl_verifiers.commands.plan import as_overrides, shortfall

    if not made.changes:
        return f"It fits. Train with:\n  {as_overrides(made.layout)}" if made.layout else "It fits."
    longest = made.planner.longest_that_fits({}, made.row_tokens)
    as_given = f"It may not fit as it stands. {shortfall(made.planner.phases({}, made.row_tokens))}"
    lines = [as_given + (f" Rows of up to {count(longest, 'token')} would fit." if longest else "")]
    lines += ["It fits, as the table shows, with:", f"  {as_overrides(made.layout | made.changes)}"]
    if host := made.planner.offloaded(made.changes):
        lines.append(f"Offloading is slow, and needs {host / GIB:.0f} GiB of the hosts' memory in all.")
    if made.without_offloading is not None:
        lines += ["It also fits without offloading, with:", f"  {as_overrides(made.layout | made.without_offloading)}"]
    return "\n".join(lines)
