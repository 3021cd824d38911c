"""Try changes to a run's settings against the memory of a card."""

import json
import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace

from transformers import AutoConfig

from skyrl_verifiers.config import placement
from skyrl_verifiers.config.keys import Values
from skyrl_verifiers.config.resolve import resolve
from skyrl_verifiers.config.schema import RunConfig
from skyrl_verifiers.config.settings import Settings
from skyrl_verifiers.config.warm_start import SCRATCH
from skyrl_verifiers.errors import UserError, first_line
from skyrl_verifiers.memory.phases import Workload, kept_on_hosts, phases_of
from skyrl_verifiers.memory.records import ModelShape, Phase
from skyrl_verifiers.memory.remedies import OFFLOADING, Remedy, mildest, remedies_for
from skyrl_verifiers.memory.shapes import shape_of

# Rows are not expected to be shorter.
SHORT_ROW = 512


class NoEstimate(UserError):
    """A model's sizes cannot be read. That says nothing of whether it would train."""


class Planner:
    """`host` is the memory that offloading may use, if that is known."""

    def __init__(
        self, settings: Settings, shapes: dict[str, ModelShape], card: int, fused_loss: bool, host: float = math.inf
    ) -> None:
        self._host = host
        self._settings, self._configs = settings, dict[str, RunConfig]()
        self.cfg = self.config({})
        self.load = Workload(card, shapes, 1, fused_loss)
        self.window = shapes["policy"].window if "policy" in shapes else None
        self.remedies = remedies_for(self.cfg, self.load, settings.chosen)

    def config(self, changes: Values) -> RunConfig:
        if (key := json.dumps(changes, sort_keys=True)) not in self._configs:
            self._configs[key] = resolve(self._settings.updated(changes))
        return self._configs[key]

    def phases(self, changes: Values, row_tokens: int) -> list[Phase]:
        return phases_of(self.config(changes), replace(self.load, row_tokens=row_tokens))

    def excess(self, changes: Values, row_tokens: int) -> float:
        try:
            if self.offloaded(changes) > max(self._host, self.offloaded({})):
                return math.inf
            return sum(phase.excess for phase in self.phases(changes, row_tokens))
        except UserError:  # Other settings rule these out.
            return math.inf

    def offloaded(self, changes: Values) -> int:
        """The bytes that offloading keeps on the hosts."""
        cfg, shapes = self.config(changes), self.load.shapes
        return sum(kept_on_hosts(cfg, role, shapes[role]) for role in ("policy", "ref", "critic") if role in shapes)

    def propose(self, row_tokens: int, remedies: Sequence[Remedy]) -> Values:
        return mildest(remedies, lambda changes: self.excess(changes, row_tokens))

    def longest_that_fits(self, changes: Values | None, most: int) -> int:
        """With those changes, or given None with any. It is 0 if no row fits."""

        def too_long(tokens: int) -> bool:
            return self.excess(self.propose(tokens, self.remedies) if changes is None else changes, tokens) > 0

        return bisect_left(range(1, most + 1), True, key=too_long)

    def hopeless(self, changes: Values) -> list[Phase]:
        """The phases that are beyond the estimate's error however short the rows turn out."""
        return [phase for phase in self.phases(changes, 1) if phase.is_hopeless]

    def automatic(self, row_tokens: int) -> Values:
        """What `train` sets. Offloading is slow, so a run gets it only if even the shortest rows would not fit."""
        allowed = [remedy for remedy in self.remedies if remedy.automatic]
        quick = [remedy for remedy in allowed if remedy.name != OFFLOADING]
        overfull = any(sum(phase.counted.values()) > phase.room for phase in self.phases(self.propose(1, quick), 1))
        remedies = allowed if overfull else quick
        # A row is never cut, so if the longest cannot fit, the micro-batches are sized for the longest that can.
        least = self.excess(self.propose(1, remedies), 1)
        while self.excess(changes := self.propose(row_tokens, remedies), row_tokens) > least and row_tokens > SHORT_ROW:
            row_tokens //= 2
        return changes


def read_shapes(cfg: RunConfig) -> dict[str, ModelShape]:
    """Megatron lays a model out in its own way, so with it only the engines are estimated."""
    get, trainer = placement.reading(cfg), cfg.trainer
    wanted: dict[str, tuple[str, bool, Values]] = {}
    for name in placement.roles(get) if trainer.strategy != "megatron" else ():
        role = getattr(trainer, name)
        wanted[name] = role.model.path, getattr(role, "language_model_only", False), role.model_config_kwargs
    if placement.has_own_engines(get):
        wanted["engine"] = trainer.policy.model.path, cfg.generator.inference_engine.language_model_only, {}
    if placement.launches_teacher(get):
        wanted["teacher"] = trainer.teacher.model, trainer.teacher.inference_engine.language_model_only, {}
    distinct = {repr(model): model for model in wanted.values()}
    shapes = {key: _read(*model) for key, model in distinct.items()}
    return {name: shapes[repr(model)] for name, model in wanted.items()}


def _read(path: str, text_only: bool, changes: Values) -> ModelShape:
    if path == SCRATCH:
        raise NoEstimate("A model from scratch has no sizes until its run starts. Name another model.")
    try:
        config = AutoConfig.from_pretrained(path, trust_remote_code=False, **changes)
        if not getattr(config, "quantization_config", None):
            return shape_of(config, text_only)
    except Exception as error:  # The kind depends on where the name led, and on the architecture.
        reason = "It needs code of its own." if "trust_remote_code" in str(error) else first_line(error)
        raise NoEstimate(
            f"The sizes of '{path}' cannot be read. {reason}\nName a model on huggingface.co or a folder with its "
            "config.json, in an architecture that transformers has. A gated or private model also needs HF_TOKEN."
        ) from error
    raise NoEstimate(f"'{path}' is quantised, and its memory cannot be estimated. Name a copy in bfloat16.")
