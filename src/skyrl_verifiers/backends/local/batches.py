"""Score SkyRL's padded batches with a `Network`, which works on bare sequences."""

from collections.abc import Iterator

import torch
from skyrl.backends.skyrl_train.training_batch import TrainingInputBatch
from skyrl.backends.skyrl_train.utils.sample_support import (
    SAMPLE_SUPPORT_FIELD,
    PackedSampleSupport,
    SampleSupportColumn,
)

from skyrl_verifiers.backends.local.network import Network, TokenValues
from skyrl_verifiers.backends.local.prefix_tree import PrefixTree, allowance
from skyrl_verifiers.backends.local.sight import Sight
from skyrl_verifiers.config.vision import GRID


def unpadded(batch: TrainingInputBatch, sight: Sight | None = None) -> list[list[int]]:
    rows = [row[mask.bool()].tolist() for row, mask in zip(batch["sequences"], batch["attention_mask"], strict=True)]
    if sight is None or batch.get("pixel_values") is None:
        return rows
    return list(map(sight.tied, rows, batch["pixel_values"].tensors, batch[GRID].tensors))


def passes(network: Network, micro_batches: list[TrainingInputBatch]) -> Iterator[tuple[list[TrainingInputBatch], int]]:
    """Runs of micro-batches to compute in one pass, each with its number of tokens.

    A loss is still taken for each micro-batch. Computing them together only lets them share their prompts.
    """
    tree = PrefixTree()
    run: list[TrainingInputBatch] = []
    for micro_batch in micro_batches:
        sequences = unpadded(micro_batch, network.sight)
        if network.deepest_tree == 0:
            yield [micro_batch], sum(map(len, sequences))
            continue
        size, depth = len(tree), max(tree.depth, *map(len, sequences))
        for sequence in sequences:
            tree.add(sequence)
        if run and len(tree) > allowance(network.compute.pack_tokens, depth):
            yield run, size
            tree, run = PrefixTree(), []
            for sequence in sequences:
                tree.add(sequence)
        run.append(micro_batch)
    if run:
        yield run, len(tree)


def _among(support: PackedSampleSupport, sequence: list[int], wanted: list[int], width: int) -> torch.Tensor:
    """For each wanted token of one row, those that it was sampled among, and then -1."""
    sizes = support.row_lengths
    members = torch.full((len(sizes), width), -1)
    members[torch.arange(width) < sizes[:, None]] = support.columns[SampleSupportColumn.TOKEN_IDS].long()
    return members[torch.tensor(wanted, dtype=torch.long) - (len(sequence) - len(sizes))]


def score_responses(
    network: Network,
    run: list[TrainingInputBatch],
    temperature: float = 1.0,
    entropy: bool = False,
    skip_idle: bool = False,
) -> TokenValues:
    """Scores laid out as SkyRL lays out responses: right-aligned, with zeros where none is needed.

    With a loss mask, only the trained tokens are scored. With `skip_idle`, rows whose advantages are all zero get no
    gradient, which saves two thirds of their cost.
    """
    batch = TrainingInputBatch.cat(run)
    width = run[0].metadata["response_length"]
    attended = batch["attention_mask"].bool()
    predictable = (attended[:, 1:] & attended[:, :-1])[:, -width:]
    needed = predictable if batch.get("loss_mask") is None else predictable & (batch["loss_mask"] > 0)
    sequences = unpadded(batch, network.sight)
    wanted = [(row.nonzero()[:, 0] + len(ids) - width).tolist() for row, ids in zip(needed, sequences, strict=True)]
    support = batch.get(SAMPLE_SUPPORT_FIELD)
    widest = 0 if support is None else max(1, int(support.row_lengths.max()))

    def scores_of(chosen: torch.Tensor) -> TokenValues:
        rows = chosen.nonzero()[:, 0].tolist()
        among = None if support is None else [_among(support[row], sequences[row], wanted[row], widest) for row in rows]
        scores = network.score(
            [sequences[row] for row in rows], [wanted[row] for row in rows], temperature, entropy, among
        )
        places = (needed & chosen[:, None]).to(scores.values.device)

        def laid_out(values: torch.Tensor) -> torch.Tensor:
            return values.new_zeros(needed.shape).masked_scatter(places, values)

        return TokenValues(laid_out(scores.values), None if scores.entropies is None else laid_out(scores.entropies))

    active = (needed & (batch["advantages"] != 0)).any(-1) if skip_idle else needed.new_ones(len(needed))
    if not active.any():
        active[0] = True  # Adam steps on a gradient of zero, but not on none.
    if active.all():
        return scores_of(active)
    with torch.no_grad():
        idle = scores_of(~active)
    trained = scores_of(active)
    assert trained.entropies is not None and idle.entropies is not None
    return TokenValues(trained.values + idle.values, trained.entropies + idle.entropies)
