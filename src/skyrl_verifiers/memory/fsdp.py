"""The tensors that one of SkyRL's FSDP workers holds at its peak. benchmarks/memory.py measures the same."""

import math

from skyrl_verifiers.memory.records import FsdpModel, MicroBatch

FLOAT32 = 4


def updating(model: FsdpModel, batch: MicroBatch) -> dict[str, int]:
    """The fullest of four moments: the loss, a layer's backward pass, the last gradient, and the optimiser's step."""
    shape, size, tokens = model.shape, model.compute_bytes, _tokens(model, batch)
    layer, root = shape.layer_parameters, shape.root_parameters
    trains_all = not model.lora_rank
    inner = _layer_activations(model, batch)
    kept = shape.layers * (tokens * shape.hidden * size if model.checkpointing else inner)
    logits = tokens * shape.vocabulary * size * model.has_logits  # SkyRL holds them until the backward pass has ended.
    head, gathered = root * size, _gathered(model)
    # A layer's gradient is whole until it is reduced, in float32, and the buffer of the layer before is still held.
    reducing = (head + layer * (size + FLOAT32)) * trains_all
    last = root * (size + FLOAT32 + max(size, FLOAT32 // model.shards)) if trains_all else head
    moments = [
        {"gathered weights": gathered, "activations": kept, "logits": _loss(model, batch, training=True)},
        {"gathered weights": gathered + reducing, "activations": kept + inner * 5 // 4, "logits": logits},
        {"gathered weights": last, "logits": logits},
    ]
    state = {"weights": weights(model), "gradients": gradients(model), "optimiser": optimiser(model)}
    # On a GPU, AdamW takes the square roots of all its second moments at once.
    stepping = state | {"optimiser": optimiser(model) + gradients(model)}
    return max([*(state | moment for moment in moments), stepping], key=lambda parts: sum(parts.values()))


def scoring(model: FsdpModel, batch: MicroBatch) -> dict[str, int]:
    """A pass with no gradient."""
    moments = {"logits": _loss(model, batch, training=False)}, {"activations": _layer_activations(model, batch) // 2}
    peak = max(moments, key=lambda parts: sum(parts.values()))
    return {"weights": weights(model), "gathered weights": _gathered(model)} | peak


def weights(model: FsdpModel) -> int:
    adapter = model.shape.adapter_width * model.lora_rank
    return _shard(model, model.shape.parameters * model.weight_bytes + adapter * FLOAT32)


def optimiser(model: FsdpModel) -> int:
    return 2 * gradients(model)


def gradients(model: FsdpModel) -> int:
    return _shard(model, (model.shape.adapter_width * model.lora_rank or model.shape.parameters) * FLOAT32)


def _shard(model: FsdpModel, whole: int) -> int:
    return 0 if model.offloaded else whole // model.shards


def _gathered(model: FsdpModel) -> int:
    """The output layer, the layer at work and the one that is fetched next, or else every layer."""
    shape = model.shape
    whole = shape.root_parameters + 2 * shape.layer_parameters if model.reshards else shape.parameters
    return whole * model.compute_bytes


def _tokens(model: FsdpModel, batch: MicroBatch) -> int:
    return math.ceil(batch.tokens / model.slices)


def _layer_activations(model: FsdpModel, batch: MicroBatch) -> int:
    shape = model.shape
    pairs = 3 * shape.heads if shape.squares_attention else 0 if batch.packed else 1  # Scores, or else only a mask.
    return _tokens(model, batch) * (shape.layer_width + pairs * batch.row_tokens) * model.compute_bytes


def _loss(model: FsdpModel, batch: MicroBatch, training: bool) -> int:
    """The logits and their copies. Under autocast, a softmax is in float32."""
    if not model.has_logits:
        return 0
    tokens, size = _tokens(model, batch), model.compute_bytes
    logits = tokens * size
    # Without flash-attn's kernel, SkyRL takes the softmax of one row at a time.
    row = 0 if model.fused_loss else 2 * FLOAT32 * tokens // (1 if batch.packed else batch.rows)
    if not training:
        return model.shape.vocabulary * (logits + max(row, logits * model.shape.caps_logits))
    kept = logits * (1 + model.shape.caps_logits) + tokens * FLOAT32 * (not model.fused_loss)
    chunk = min(tokens, model.entropy_chunk * (1 if batch.packed else batch.rows))
    if model.entropy_loss:
        return model.shape.vocabulary * (kept + 2 * FLOAT32 * (tokens + chunk) + logits)
    # The entropy of a chunk takes three copies of it, and a fourth is left from the chunk before.
    entropy = chunk * FLOAT32 * (3 if chunk == tokens else 4)
    return model.shape.vocabulary * (kept + max(entropy, logits, row))
