"""A Hugging Face model on one device, scored a prefix tree at a time."""

import copy
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from skyrl.train.config import CriticConfig, PolicyConfig, RefConfig
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
)

from skyrl_verifiers.backends.adapters import merged
from skyrl_verifiers.backends.local import attention, cpu_linear
from skyrl_verifiers.backends.local.prefix_tree import PrefixTree, pack
from skyrl_verifiers.backends.local.sight import Sight
from skyrl_verifiers.config.architecture import PLAIN_ATTENTION, has_vision
from skyrl_verifiers.errors import UserError
from skyrl_verifiers.rollout.chat.vision import Vision


@dataclass(frozen=True)
class Compute:
    """Where and how models run. Weights are always float32; `bf16` autocasts the matrix products."""

    device: torch.device
    bf16: bool
    pack_tokens: int

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, dtype=torch.bfloat16, enabled=self.bf16)


def choose_device(name: str, key: str = "local.device") -> torch.device:
    available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if name == "auto":
        return torch.device(next(kind for kind, present in available.items() if present))
    kind, _, index = name.partition(":")
    if not available.get(kind) or (index and not (index.isdigit() and int(index) < max(1, torch.cuda.device_count()))):
        choices = ", ".join(kind for kind, present in available.items() if present)
        raise UserError(f"{key}={name} is not available on this machine. Choose from: auto, {choices}.")
    return torch.device(name)


def has_bfloat16(device: torch.device) -> bool:
    """Cards before Ampere, such as the T4 and V100, only emulate it, although torch then calls it supported."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


@dataclass(frozen=True)
class TokenValues:
    """One value for each wanted token, flattened over the sequences."""

    values: torch.Tensor
    entropies: torch.Tensor | None = None

    def split(self, sizes: list[int]) -> list["TokenValues"]:
        entropies = [None] * len(sizes) if self.entropies is None else self.entropies.split(sizes)
        return list(map(TokenValues, self.values.split(sizes), entropies))


@dataclass(frozen=True)
class Targets:
    """The tokens to score in a tree. Token `i` is `ids[i]`, and follows the node `nodes[index[i]]`."""

    nodes: torch.Tensor
    index: torch.Tensor
    ids: torch.Tensor
    among: torch.Tensor | None = None
    """For each, the ids over which its probability is normalised, and then -1. None is the whole vocabulary."""


class Network(torch.nn.Module):
    """What a policy and a critic have in common."""

    def __init__(self, model: Any, compute: Compute, vision: Vision | None = None) -> None:
        super().__init__()
        self.model, self.compute, self.vision = model.to(compute.device), compute, vision
        self.sight = Sight(self._body(), vision) if vision else None
        attention.install()
        if compute.device.type == "cpu":
            cpu_linear.speed_up(model)
        config = model.config.get_text_config()
        layer_types = getattr(config, "layer_types", None) or ()
        window = (
            getattr(config, "sliding_window", None) if "sliding_attention" in layer_types or not layer_types else None
        )
        self.deepest_tree: int | None = window
        """The longest sequence that may share a tree. A tree's mask knows nothing of a sliding window."""
        if any(kind not in PLAIN_ATTENTION for kind in layer_types) or not self._trees_are_exact():
            self.deepest_tree = 0
        if self.sight and not self.sight.shares_prefixes:
            self.deepest_tree = 0

    def inputs_of(self, tree: PrefixTree) -> dict[str, Any]:
        inputs = tree.model_inputs(self.compute.device, torch.float32)
        if not (self.sight and (seen := self.sight.inputs([tree.tokens]))):
            return inputs
        if self.sight.has_own_positions:
            positions = torch.zeros(3, 1, len(tree), dtype=torch.long)
            for path in tree.paths:
                positions[:, 0, path] = self.sight.positions([tree.tokens[node] for node in path])
            inputs["position_ids"] = positions.to(self.compute.device)
        return inputs | seen

    def trees(self, sequences: Sequence[Sequence[int]]) -> list[PrefixTree]:
        return list(pack(sequences, self.compute.pack_tokens, self.deepest_tree))

    def score(
        self,
        sequences: list[list[int]],
        wanted: list[list[int]],
        temperature: float,
        entropy: bool,
        among: list[torch.Tensor] | None = None,
    ) -> TokenValues:
        """Score the tokens at the `wanted` positions of each sequence, each from the tokens before it."""
        values, entropies, done, device = [], [], 0, self.compute.device
        # A sequence's last token predicts nothing, so it is not computed.
        for tree in self.trees([sequence[:-1] for sequence in sequences]):
            rows = range(done, done := done + len(tree.paths))
            nodes = [path[position - 1] for row, path in zip(rows, tree.paths, strict=True) for position in wanted[row]]
            ids = [sequences[row][position] for row in rows for position in wanted[row]]
            distinct, index = torch.tensor(nodes, dtype=torch.long).unique(return_inverse=True)
            targets = Targets(distinct.to(device), index.to(device), torch.tensor(ids, dtype=torch.long, device=device))
            if among is not None:
                targets = replace(targets, among=torch.cat([among[row] for row in rows]).to(device))
            with self.compute.autocast():
                scores = self._score_tree(self.inputs_of(tree), targets, temperature, entropy)
            values.append(scores.values)
            entropies += [] if scores.entropies is None else [scores.entropies]
        return TokenValues(torch.cat(values), torch.cat(entropies) if entropies else None)

    def _score_tree(self, inputs: dict[str, Any], targets: Targets, temperature: float, entropy: bool) -> TokenValues:
        raise NotImplementedError

    def set_checkpointing(self, enabled: bool) -> None:
        if enabled and not self.model.is_gradient_checkpointing and self.model.supports_gradient_checkpointing:
            self.model.gradient_checkpointing_enable({"use_reentrant": False})
        elif not enabled and self.model.is_gradient_checkpointing:
            self.model.gradient_checkpointing_disable()

    def export(self, folder: Path) -> None:
        """Save a model that `transformers` loads by itself, with any adapter merged in."""
        model = merged(copy.deepcopy(self.model)) if isinstance(self.model, PeftModel) else self.model
        model.save_pretrained(folder)
        if self.vision:
            self.vision.save(folder)

    def save_trained(self, folder: Path) -> None:
        """Save the adapter alone, or the model if there is none."""
        options = {"save_embedding_layers": False} if isinstance(self.model, PeftModel) else {}
        self.model.save_pretrained(folder, **options)
        if self.vision:
            self.vision.save(folder)

    @torch.no_grad()
    def _trees_are_exact(self) -> bool:
        """Some architectures ignore a custom mask or positions. Find out, rather than train on wrong logprobs."""
        tree, branch = PrefixTree(), [1, 5, 6]
        tree.add([1, 2, 3, 4])
        tree.add(branch)
        device, body = self.compute.device, self._body().eval()
        alone = body(input_ids=torch.tensor([branch], device=device), use_cache=False)[0][0, -1]
        try:
            together = body(**tree.model_inputs(device, torch.float32), use_cache=False)[0][0, -1]
        except (RuntimeError, TypeError, ValueError, IndexError):
            return False
        return bool((together - alone).norm() <= 1e-3 * alone.norm())

    def _body(self) -> Any:
        model = self.model.get_base_model() if isinstance(self.model, PeftModel) else self.model
        return model.base_model


class LanguageModel(Network):
    def logits(self, inputs: dict[str, Any], nodes: torch.Tensor, **options: Any) -> torch.Tensor:
        logits = self.model(**inputs, logits_to_keep=nodes, **options).logits[0]
        # A few architectures ignore logits_to_keep.
        return (logits if len(logits) == len(nodes) else logits[nodes]).float()

    def _score_tree(self, inputs: dict[str, Any], targets: Targets, temperature: float, entropy: bool) -> TokenValues:
        logits = self.logits(inputs, targets.nodes, use_cache=False)
        logits = logits if temperature == 1 else logits / temperature
        if targets.among is not None:
            return _within_support(logits, targets, targets.among)
        logprobs = logits.log_softmax(-1)
        # Entropy is always logged, but needs a gradient only if it is part of the loss.
        with torch.set_grad_enabled(entropy and torch.is_grad_enabled()):
            entropies = -(logprobs.exp() * logprobs).sum(-1)[targets.index] if self.training else None
        return TokenValues(logprobs[targets.index, targets.ids], entropies)


def _within_support(logits: torch.Tensor, targets: Targets, among: torch.Tensor) -> TokenValues:
    members, absent = logits[targets.index[:, None], among.clamp(min=0)], among < 0
    total = members.masked_fill(absent, -torch.inf).logsumexp(-1)
    logprobs = (members - total[:, None]).masked_fill(absent, 0)  # So that an absent one adds nothing to the entropy.
    return TokenValues(logits[targets.index, targets.ids] - total, -(logprobs.exp() * logprobs).sum(-1))


class Critic(Network):
    def __init__(self, model: Any, compute: Compute, vision: Vision | None = None) -> None:
        super().__init__(model, compute, vision)
        width = model.config.get_text_config().hidden_size
        self.value_head = torch.nn.Linear(width, 1, bias=False, device=compute.device)
        torch.nn.init.normal_(self.value_head.weight, std=1 / (width + 1))  # As SkyRL's critic starts.

    def _score_tree(self, inputs: dict[str, Any], targets: Targets, temperature: float, entropy: bool) -> TokenValues:
        hidden = self.model(**inputs, use_cache=False).last_hidden_state[0, targets.nodes]
        return TokenValues(self.value_head(hidden).float()[targets.index, 0])

    def export(self, folder: Path) -> None:
        super().export(folder)
        torch.save(self.value_head.state_dict(), folder / "value_head.pt")


def load_language_model(
    role: PolicyConfig | RefConfig, compute: Compute, path: str | None = None, vision: Vision | None = None
) -> LanguageModel:
    """`role` is SkyRL's config of the policy or of the reference."""
    kind = AutoModelForImageTextToText if vision else AutoModelForCausalLM
    return LanguageModel(_load(kind, role, path or role.model.path), compute, vision)


def load_critic(role: CriticConfig, compute: Compute, vision: Vision | None = None) -> Critic:
    return Critic(_load(AutoModel, role, role.model.path), compute, vision)


def _load(auto_class: Any, role: PolicyConfig | RefConfig | CriticConfig, path: str) -> Any:
    try:
        config = AutoConfig.from_pretrained(path, trust_remote_code=False, **role.model_config_kwargs)
        if (
            auto_class is AutoModelForCausalLM
            and has_vision(config)
            and type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING
        ):
            auto_class = AutoModelForImageTextToText  # It has no class without its tower.
        model, loaded = auto_class.from_pretrained(
            path, config=config, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
        )
    except (OSError, ValueError) as error:
        reason = str(error).splitlines()[0]
        raise UserError(f"Cannot load the weights of {path}: {reason} Choose a causal language model.") from error
    if missing := sorted(loaded["missing_keys"]):  # transformers would make them up at random.
        raise UserError(
            f"{path} lacks {len(missing)} of its model's weights, such as {missing[0]}. Choose a whole causal "
            "language model."
        )
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):  # With dropout, trained logprobs would not be the sampled ones.
            module.p = 0.0
    lora = role.model.lora
    if lora.rank <= 0:
        return model
    adapter = LoraConfig(
        r=lora.rank,
        lora_alpha=lora.alpha,
        lora_dropout=lora.dropout,
        target_modules=lora.target_modules,
        exclude_modules=lora.exclude_modules,
        init_lora_weights=True if lora.init_method == "kaiming" else lora.init_method,
    )
    try:
        return get_peft_model(model, adapter)
    except ValueError as error:
        raise UserError(f"LoRA cannot be applied to {path}: {error} Check model.lora.target_modules.") from error
