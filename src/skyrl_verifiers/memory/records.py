"""What the arithmetic takes and gives. Memory is in bytes on one GPU."""

from dataclasses import dataclass, field

GIB = 2**30
# The error that the documentation states for counted memory, and that benchmarks/memory.py holds it to.
ERROR = 0.2


@dataclass(frozen=True)
class ModelShape:
    """The sizes that decide a model's memory. Of layers that differ, the largest counts."""

    parameters: int
    layer_parameters: int
    root_parameters: int
    """Those that FSDP holds whole throughout a pass: the output layer, with the embedding if the two are tied."""
    routed: bool
    """It is a mixture of experts."""
    adapter_width: int
    """The parameters of a LoRA adapter of rank 1 on every linear layer."""
    layers: int
    hidden: int
    vocabulary: int
    heads: int
    layer_width: int
    """The 16-bit numbers that one layer keeps for each token, for its backward pass."""
    squares_attention: bool
    """It has only plain attention, which keeps a score for each pair of tokens."""
    caps_logits: bool
    window: int | None
    cache_heads: int
    cache_head_width: int
    """The numbers that one of those heads caches for a token, in one layer."""
    cache_spans: tuple[int | None, ...]
    """For each layer with a cache, how many tokens it looks back. None is all."""


@dataclass(frozen=True)
class MicroBatch:
    rows: int
    row_tokens: int
    packed: bool = True

    @property
    def tokens(self) -> int:
        return self.rows * self.row_tokens


@dataclass(frozen=True)
class FsdpModel:
    """A model as one of SkyRL's FSDP workers holds it."""

    shape: ModelShape
    shards: int = 1
    slices: int = 1
    """The GPUs that share a sequence."""
    weight_bytes: int = 4
    compute_bytes: int = 2
    lora_rank: int = 0
    offloaded: bool = False
    reshards: bool = True
    checkpointing: bool = True
    has_logits: bool = True
    fused_loss: bool = True
    """flash-attn's cross-entropy is installed."""
    entropy_loss: bool = False
    entropy_chunk: int = 1024


@dataclass(frozen=True)
class ServedModel:
    """A model as a vLLM engine holds it."""

    shape: ModelShape
    window: int
    tensor_parallel: int = 1
    pipeline_parallel: int = 1
    expert_parallel: int = 1
    """Further GPUs, beyond those two kinds, that share the weights."""
    weight_bytes: int = 2
    cache_bytes: int = 2
    batched_tokens: int = 8192
    sequences: int = 1024


@dataclass(frozen=True)
class Phase:
    """A stretch of a step, at its peak, on one of the GPUs that it uses."""

    name: str
    room: int
    counted: dict[str, int]
    """Tensors whose sizes follow from the config."""
    assumed: dict[str, int] = field(default_factory=dict)
    """Allowances for what we could not measure. They never refuse a run."""

    @property
    def total(self) -> int:
        return sum(self.counted.values()) + sum(self.assumed.values())

    @property
    def excess(self) -> int:
        return max(0, self.total - self.room)

    @property
    def is_hopeless(self) -> bool:
        return sum(self.counted.values()) * (1 - ERROR) > self.room
