"""Choose the next token of each sequence, by vLLM's rules."""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from itertools import batched, repeat

import torch

from skyrl_verifiers.config.sampling import SamplingParams

# About what fits in a processor's cache.
LOGITS_AT_ONCE = 1 << 17


@dataclass
class Stream:
    """One reply while it is being sampled."""

    prompt: list[int]
    params: SamplingParams
    stop_ids: frozenset[int]
    room: int
    rng: torch.Generator
    """Its own, so that a reply does not depend on which others share its batch. Tokens are drawn on its device."""
    barred: list[int] = field(default_factory=list)
    support: list[torch.Tensor] | None = None
    """If it is asked for: the `top_k` candidates for each token, with -1 for those that were then ruled out."""
    session: str = ""
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    finish_reason: Future[str] = field(default_factory=Future)
    """The sampling thread sets it. It is cancelled with its request, and the stream then leaves its batch."""


def choose(logits: torch.Tensor, streams: list[Stream], processed_logprobs: bool) -> list[tuple[int, float]]:
    """A token and its logprob for each row. The logprob is the raw model's, unless `processed_logprobs` is set."""
    tokens, logprobs, finite = draw(logits.to(streams[0].rng.device), streams, processed_logprobs)
    if not finite:
        raise FloatingPointError("the model's logits are not finite")
    return list(zip(tokens.tolist(), logprobs.tolist(), strict=True))


def draw(logits: torch.Tensor, streams: list[Stream], processed_logprobs: bool) -> tuple[torch.Tensor, ...]:
    """Tokens, their logprobs, and whether all is finite. It reads no value back, which would make a GPU wait."""
    size = max(1, LOGITS_AT_ONCE // logits.shape[1])
    parts = map(_draw_together, logits.split(size), batched(streams, size), repeat(processed_logprobs))
    tokens, logprobs, largest = map(torch.cat, zip(*parts, strict=True))
    return tokens, logprobs, largest.isfinite().all()


def _draw_together(
    logits: torch.Tensor, streams: Sequence[Stream], processed_logprobs: bool
) -> tuple[torch.Tensor, ...]:
    raw, temperatures = logits.log_softmax(-1), {stream.params.temperature for stream in streams}
    if len(temperatures) > 1 or any(map(_is_narrowed, streams)):
        logprobs = torch.stack(list(map(_narrowed, logits, streams))).log_softmax(-1)
    else:
        logprobs = raw if temperatures <= {0, 1} else (logits / min(temperatures)).log_softmax(-1)
    noise, greedy = torch.empty_like(raw), []
    for place, (row, stream) in enumerate(zip(noise, streams, strict=True)):
        if stream.params.temperature:
            row.uniform_(generator=stream.rng)
        else:
            greedy.append(place)
    # Gumbel noise, with which rounding errors in the logits hardly ever change the choice.
    noise.log_().neg_().log_()
    if greedy:
        noise[greedy] = 0
    tokens = (logprobs - noise).argmax(-1, keepdim=True)
    plain = raw.gather(1, tokens)[:, 0]
    reported = logprobs.gather(1, tokens)[:, 0] if processed_logprobs else plain
    if greedy:
        reported[greedy] = plain[greedy]
    return tokens[:, 0], reported, raw.amax(-1)


def _is_narrowed(stream: Stream) -> bool:
    """Whether `_shaped` would do more than divide by the temperature."""
    params = stream.params
    barring = stream.barred or len(stream.tokens) < params.min_tokens
    return bool(barring or params.repetition_penalty != 1 or params.min_p > 0 or params.top_k > 0 or params.top_p < 1)


def _narrowed(logits: torch.Tensor, stream: Stream) -> torch.Tensor:
    shaped = _shaped(logits, stream)
    if stream.support is None:
        return shaped
    kept, candidates = shaped.topk(min(stream.params.top_k, len(shaped)))  # A tie may have left more.
    stream.support.append(candidates.masked_fill(kept.isneginf(), -1))
    return torch.full_like(shaped, -torch.inf).scatter(0, candidates, kept)


def _shaped(logits: torch.Tensor, stream: Stream) -> torch.Tensor:
    params = stream.params
    if barred := stream.barred + (sorted(stream.stop_ids) if len(stream.tokens) < params.min_tokens else []):
        logits = logits.index_fill(0, logits.new_tensor(barred, dtype=torch.long), -torch.inf)
    if params.repetition_penalty != 1:
        seen = logits.new_tensor(sorted({*map(int, stream.prompt), *stream.tokens}), dtype=torch.long)
        scale = torch.where(logits[seen] > 0, 1 / params.repetition_penalty, params.repetition_penalty)
        logits = logits.index_put((seen,), logits[seen] * scale)
    if params.temperature == 0:
        return logits
    if params.temperature != 1:
        logits = logits / params.temperature
    if params.min_p > 0:
        probabilities = logits.softmax(-1)
        logits = logits.masked_fill(probabilities < params.min_p * probabilities.max(), -torch.inf)
    if 0 < params.top_k < len(logits):
        logits = logits.masked_fill(logits < logits.topk(params.top_k).values[-1], -torch.inf)
    if params.top_p < 1:
        probabilities, order = logits.softmax(-1).sort(descending=True)
        before = probabilities.cumsum(0) - probabilities
        beyond = before >= params.top_p
        logits = logits.masked_fill(beyond.scatter(0, order, beyond), -torch.inf)
    return logits
