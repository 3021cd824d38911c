"""Merge a LoRA adapter into its model."""

from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer

ADAPTER_CONFIG = "adapter_config.json"
# In an exported adapter's folder: the model that it applies to, if a run made that.
BASE_FOLDER = "base"


def merged(adapted: Any) -> Any:
    """The plain model that computes what the PEFT model `adapted` does. That one is used up."""
    model = adapted.get_base_model()
    layers: tuple[Any, Any] = model.get_input_embeddings(), model.get_output_embeddings()
    if None not in layers and any(isinstance(layer, BaseTunerLayer) for layer in layers):
        # While they share a weight, merging into one would change the other.
        head = getattr(layers[1], "base_layer", layers[1])
        head.weight = torch.nn.Parameter(head.weight.detach().clone())
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    return adapted.merge_and_unload()
