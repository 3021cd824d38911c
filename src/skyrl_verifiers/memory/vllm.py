"""What a vLLM engine holds on each of its GPUs. None of this was measured, so only the weights count as known."""

from skyrl_verifiers.memory.records import GIB, ServedModel

# For CUDA graphs and NCCL.
ENGINE_OVERHEAD = GIB
# The sampler holds about three copies of a batch's logits, in float32.
SAMPLER_BYTES = 12


def weights(model: ServedModel) -> int:
    gpus = model.tensor_parallel * model.pipeline_parallel * model.expert_parallel
    return model.shape.parameters * model.weight_bytes // gpus


def workspace(model: ServedModel) -> int:
    shape = model.shape
    layer = model.batched_tokens * shape.layer_width * model.weight_bytes // (2 * model.tensor_parallel)
    return ENGINE_OVERHEAD + max(layer, model.sequences * shape.vocabulary * SAMPLER_BYTES)


def cache(model: ServedModel, tokens: int) -> int:
    """For one sequence. A layer with a sliding window keeps that, and the tokens that are being added."""
    shape = model.shape
    held = sum(tokens if span is None else min(tokens, span + model.batched_tokens) for span in shape.cache_spans)
    heads = max(1, shape.cache_heads // model.tensor_parallel)  # A head is copied, and never split.
    return held * heads * shape.cache_head_width * model.cache_bytes // model.pipeline_parallel
