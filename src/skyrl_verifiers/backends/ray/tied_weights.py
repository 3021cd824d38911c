"""Keep a model's output layer tied to its embeddings on SkyRL's FSDP workers.

SkyRL moves a model to the meta device before it shards it, which makes two weights of one that is shared. They would be
trained apart, while vLLM holds one. So the sampler and the trainer would drift into two different models.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from torch import nn
from torch.optim import Optimizer

Ties = dict[str, str]
"""For each further name of a weight, its first name."""


@contextmanager
def keeping_ties() -> Iterator[None]:
    """For models that are sharded in this block."""
    from skyrl.backends.skyrl_train.distributed import fsdp_strategy  # It needs flash-attn.

    strategy, apply_fsdp2 = fsdp_strategy.FSDPStrategy, fsdp_strategy.apply_fsdp2
    shard = strategy._fsdp_init_model

    def shard_tied(self: Any, model: Any, is_train: bool = True, is_wrapped: bool = False) -> nn.Module:
        ties = _ties_of(as_vllm_holds(model.model if is_wrapped else model))
        with patch.object(fsdp_strategy, "apply_fsdp2", lambda module, *more: apply_fsdp2(_tie(module, ties), *more)):
            return _tie(shard(self, model, is_train, is_wrapped), ties)  # Loading the weights parts them again.

    with patch.object(strategy, "_fsdp_init_model", shard_tied):
        yield


def as_vllm_holds(model: Any) -> Any:
    """An earlier release exported both weights, and transformers then leaves them apart whatever the config says."""
    if getattr(model.config, "tie_word_embeddings", False) and not _ties_of(model):
        model.tie_weights()
    return model


def read_untied_checkpoints(model: nn.Module, optimizer: Optimizer) -> None:
    """A checkpoint of an earlier release has both weights. The embeddings are the ones that vLLM sampled with."""
    ties, names = _ties_of(model), [name for name, _ in model.named_parameters(remove_duplicate=False)]

    def weights(_: nn.Module, state: dict[str, Any], *more: Any) -> None:
        state.update({name: state[first] for name, first in ties.items() if first in state})

    def moments(_: Optimizer, state: dict[str, Any]) -> dict[str, Any] | None:
        (group,) = state["param_groups"]
        if len(group["params"]) != len(names):
            return None
        kept = [number for number, name in zip(group["params"], names, strict=True) if name not in ties]
        own = {number: state["state"][number] for number in kept if number in state["state"]}
        return {"state": own, "param_groups": [group | {"params": kept}]}

    if ties:
        model.register_load_state_dict_pre_hook(weights)
        optimizer.register_load_state_dict_pre_hook(moments)


def _ties_of(model: Any) -> Ties:
    if not getattr(model.config, "tie_word_embeddings", False):  # SkyRL then shards the embeddings on their own.
        return {}
    embeddings = {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)}
    first = {id(weight): name for name, weight in model.named_parameters() if id(weight) in embeddings}
    named = model.named_parameters(remove_duplicate=False)
    return {name: first[id(weight)] for name, weight in named if first.get(id(weight), name) != name}


def _tie(model: nn.Module, ties: Ties) -> nn.Module:
    for name, first in ties.items():
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, model.get_parameter(first))
    return model
