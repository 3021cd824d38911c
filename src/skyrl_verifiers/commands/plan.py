"""Whether a GPU run will fit: the plan that `skyvf plan` shows, and what `skyvf train` does with the same figures."""

import heapq
import json
import math
import os
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from skyrl_verifiers import machine
from skyrl_verifiers.backends.ray import runtime
from skyrl_verifiers.commands.inputs.data import Silent, load_data
from skyrl_verifiers.commands.inputs.data_files import with_data_paths
from skyrl_verifiers.commands.inputs.images import with_images_settled
from skyrl_verifiers.commands.inputs.models import format_of, with_absolute_paths
from skyrl_verifiers.commands.inputs.run import fetch_tokenizer, run_inputs
from skyrl_verifiers.config import placement
from skyrl_verifiers.config.architecture import FLASH_ATTN, fitted_to_models
from skyrl_verifiers.config.keys import Values
from skyrl_verifiers.config.renamed import ENGINE
from skyrl_verifiers.config.resolve import resolve
from skyrl_verifiers.config.schema import RunConfig
from skyrl_verifiers.config.settings import Settings
from skyrl_verifiers.data.overlap import is_single_turn
from skyrl_verifiers.data.tasks import TaskDataset
from skyrl_verifiers.errors import UserError, count
from skyrl_verifiers.images import with_sizes
from skyrl_verifiers.memory import vllm
from skyrl_verifiers.memory.cards import Hardware
from skyrl_verifiers.memory.phases import SAMPLING, longest_row, served_as
from skyrl_verifiers.memory.planner import NoEstimate, Planner, read_shapes
from skyrl_verifiers.memory.records import GIB, Phase
from skyrl_verifiers.memory.remedies import OFFLOADING
from skyrl_verifiers.reporter import Reporter
from skyrl_verifiers.rollout.chat.format import ChatFormat
from skyrl_verifiers.runs.inputs import RunInputs
from skyrl_verifiers.worker.tasks import BETWEEN_MESSAGES

NODES, GPUS = "trainer.placement.policy_num_nodes", "trainer.placement.policy_num_gpus_per_node"
# Only so many prompts are tokenised: those with the most bytes.
LONGEST_PROMPTS = 256


@dataclass(frozen=True)
class MemoryPlan:
    planner: Planner
    row_tokens: int
    longest_prompt: int | None
    """If it was measured, and bounds the rows."""
    layout: Values
    """What puts the run on the GPUs that were named."""
    changes: Values
    without_offloading: Values | None
    """Another way to fit, if `changes` offload."""

    @property
    def phases(self) -> list[Phase]:
        return self.planner.phases(self.changes, self.row_tokens)

    def cache(self) -> tuple[int, int] | None:
        """The bytes that an engine has left for its cache on each GPU, and the longest rows that they hold."""
        sampling = next((phase for phase in self.phases if phase.name == SAMPLING and not phase.excess), None)
        if sampling is None:
            return None
        model = served_as(self.planner.config(self.changes), ENGINE, self.planner.load.shapes["engine"])
        size, row = sampling.room - sampling.total + vllm.cache(model, model.window), vllm.cache(model, self.row_tokens)
        return (size, size // row) if row else None


def make_plan(settings: Settings, hardware: Hardware, row_tokens: int | None, reporter: Reporter) -> MemoryPlan:
    if settings.values.get("backend") != "gpu":
        raise UserError("A plan is for the gpu backend, and this config chooses another. Set backend=gpu.")
    settings = with_absolute_paths(settings)
    if not _has_flash_attn() and FLASH_ATTN not in settings.chosen:
        settings = settings.updated({FLASH_ATTN: False})
    settings = settings.updated(layout := _layout(settings, hardware))
    cfg, prompt = resolve(settings), None
    shapes = read_shapes(cfg)  # It has the clearest words for a model that is not there.
    settings = fitted_to_models(settings, cfg)
    tasks: list[TaskDataset] = []
    if not row_tokens and (cfg.env.id or cfg.env.mix or settings.values.get("data.train_data")):
        chat = format_of(fetch_tokenizer(cfg, reporter), cfg)
        with tempfile.TemporaryDirectory(prefix="skyvf-plan-") as folder:
            cfg = resolve(with_data_paths(settings, Path(folder), reporter))
            tasks.append(load_data(cfg, chat, Silent()).train)
            prompt = _longest_prompt(tasks[0], cfg, chat, reporter)
    settings = with_images_settled(settings, resolve(settings), *tasks)
    planner = Planner(settings, shapes, hardware.card, _has_flash_attn())
    row_tokens = row_tokens or longest_row(cfg, planner.window, prompt)
    changes = planner.propose(row_tokens, planner.remedies)
    other = planner.propose(row_tokens, [remedy for remedy in planner.remedies if remedy.name != OFFLOADING])
    differs = other != changes and not planner.excess(other, row_tokens)
    return MemoryPlan(planner, row_tokens, prompt, layout, changes, other if differs else None)


def refusal(settings: Settings, cfg: RunConfig) -> str | None:
    """Why the run cannot fit, however short its rows. This needs only the models' configs, so nothing is installed."""
    with suppress(NoEstimate):
        if card := _card(cfg):
            settings = with_absolute_paths(settings)
            planner = Planner(settings, read_shapes(resolve(settings)), card, _has_flash_attn(), _host())
            if hopeless := planner.hopeless(planner.automatic(1)):
                return (
                    f"The run cannot fit on GPUs of {card / GIB:.1f} GiB. {shortfall(hopeless)} "
                    f"{way_out(planner, longest_row(cfg, planner.window))}\n"
                    "`skyvf plan` shows the figures. To try anyway, set gpu.check_memory=false."
                )
    return None


def fitted_to_memory(inputs: RunInputs, reporter: Reporter) -> RunInputs:
    """The run, with the settings that save memory wherever it needs them and the user has left them unset."""
    cfg = inputs.cfg
    if not (card := _card(cfg)):
        if cfg.backend == "gpu" and cfg.gpu.check_memory and machine.cluster_address():
            reporter.note("The run is not fitted to the memory of the cluster's GPUs. For that, set gpu.memory_gib.")
        return inputs
    try:
        planner = Planner(inputs.settings, read_shapes(cfg), card, _has_flash_attn(), _host())
    except NoEstimate:
        reporter.note("This model's memory cannot be estimated, so it is not checked.")
        return inputs
    if not planner.excess({}, longest_row(cfg, planner.window)):
        return inputs
    prompt = _longest_prompt(inputs.data.train, cfg, format_of(inputs.tokenizer, cfg), reporter)
    row_tokens = longest_row(cfg, planner.window, prompt)
    changes = planner.automatic(row_tokens)
    if changes:
        reporter.note(f"To fit on GPUs of {card / GIB:.1f} GiB, the run sets {as_overrides(changes)}")
    if host := planner.offloaded(changes) - planner.offloaded({}):
        reporter.note(f"Offloading is slow, and takes {host / GIB:.0f} GiB of the hosts' memory.")
    if planner.excess(changes, row_tokens):
        reporter.warn(
            f"With rows of {count(row_tokens, 'token')}, memory may run out. "
            f"{shortfall(planner.phases(changes, row_tokens))} {way_out(planner, row_tokens)}"
        )
    if not changes:
        return inputs
    return run_inputs(inputs.run_id, inputs.settings.updated(changes, chosen=False), inputs.tokenizer, Silent())


def as_overrides(changes: Values) -> str:
    flat: Values = {}
    for key, value in changes.items():
        flat |= {f"{key}.{name}": inner for name, inner in value.items()} if isinstance(value, dict) else {key: value}
    return " ".join(f"{key}={json.dumps(value)}" for key, value in flat.items())


def shortfall(phases: list[Phase]) -> str:
    worst = max(phases, key=lambda phase: phase.excess)
    return f"{worst.name.capitalize()} needs {worst.total / GIB:.1f} GiB on a GPU, and has {worst.room / GIB:.1f}."


def way_out(planner: Planner, row_tokens: int) -> str:
    changes = planner.propose(row_tokens, planner.remedies)
    if not planner.excess(changes, row_tokens):
        return f"It would fit with {as_overrides(changes)}"
    if longest := planner.longest_that_fits(None, row_tokens):
        words = as_overrides(planner.propose(longest, planner.remedies))
        return f"Rows of up to {count(longest, 'token')} would fit{f' with {words}' if words else '.'}"
    return f"Choose a smaller model, or give it more GPUs with {GPUS}."


def _card(cfg: RunConfig) -> int | None:
    """None if memory is not to be checked. A cluster's cards may not be this machine's, as a Slurm job's are."""
    if cfg.backend != "gpu" or not cfg.gpu.check_memory:
        return None
    if cfg.gpu.memory_gib:
        return round(cfg.gpu.memory_gib * GIB)
    elsewhere = machine.cluster_address() and "SLURM_JOB_ID" not in os.environ
    return None if elsewhere else max(machine.gpu_memory(), default=None)


def _host() -> float:
    return math.inf if machine.cluster_address() else psutil.virtual_memory().total


def _has_flash_attn() -> bool:
    """In the runtime that a run would train in."""
    return runtime.choose() != "pypi" if runtime.missing_modules("fsdp") else not machine.has_flash_attn_stand_in()


def _layout(settings: Settings, hardware: Hardware) -> Values:
    """The policy gets as many GPUs as leave room for whatever needs its own."""
    given = {key: settings.values[key] for key in (NODES, GPUS) if key in settings.chosen}
    sizes = [(nodes, hardware.gpus_per_node) for nodes in range(hardware.nodes, 1, -1)]
    sizes += [(1, gpus) for gpus in range(hardware.gpus_per_node, 0, -1)]
    errors, needs = [], []
    for nodes, gpus in sizes:
        layout = {key: size for key, size in ((NODES, nodes), (GPUS, gpus)) if key not in given and size > 1}
        try:
            claims = placement.claims(placement.reading(resolve(settings.updated(layout))))
        except UserError as error:
            errors.append(error)
            continue
        needs.append(sum(claim.gpus for claim in claims))
        if needs[-1] <= hardware.gpus:
            return layout
    if not needs:
        raise errors[0]
    raise UserError(
        f"The config needs {count(min(needs), 'GPU')}, and the plan is for {hardware.gpus}. Raise --gpus, or change "
        "the keys under trainer.placement."
    )


def _longest_prompt(tasks: TaskDataset, cfg: RunConfig, chat: ChatFormat, reporter: Reporter) -> int | None:
    """None if an episode may have several turns, since then only the limits bound it."""
    if not all(is_single_turn(cfg.data.train_data, reporter, export) for export, _ in tasks.by_export()):
        return None
    prompts = zip(tasks.prompts(), tasks.are_plain(), strict=True)
    # The length of its text says little of a prompt with an image.
    most = len(tasks) if tasks.has_images() else LONGEST_PROMPTS
    longest = heapq.nlargest(most, prompts, lambda one: sum(len(part["content"].encode()) for part in one[0]))
    return max(
        len(chat.plain.render(BETWEEN_MESSAGES.join(part["content"] for part in prompt)))
        if plain
        else len(chat.render(list(map(with_sizes, prompt)), None))
        for prompt, plain in longest
    )
