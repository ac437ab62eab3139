"""Measuring the load, and the losses and the bias rule that even it out."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from moe_core import checks
from moe_core.barrier import barrier
from moe_core.permutation import count_rows
from moe_core.routing import forbid_padding
from moe_core.scores import SCORES, closed_rows, normalized_scores


class LoadStats(NamedTuple):
    """How evenly slots are spread, as 0-d tensors. With no slots, all but ``idle_experts`` are 0.

    Attributes:
        max_over_mean: The busiest expert's load over the mean load; 1 is even.
        entropy: Of the load's shares, in nats; ``log(experts)`` is even.
        idle_experts: How many experts got no slot.
        dropped_share: The share of slots that a capacity emptied.
    """

    max_over_mean: Tensor
    entropy: Tensor
    idle_experts: Tensor
    dropped_share: Tensor


def balance_loss(
    logits: Tensor,
    indices: Tensor,
    *,
    score: str = "softmax",
    mask: Tensor | None = None,
    counts: Tensor | None = None,
    per_sequence: bool = False,
    sequence_ids: Tensor | None = None,
) -> Tensor:
    """Penalise uneven load: ``E * sum(f * P)``, which is 1 when the load is even.

    ``f`` is each expert's share of the filled slots. ``P`` is the mean over real tokens of the
    scores, normalised per token. A batch with no real token gives 0.

    transformers' loss pools the layers and is k at an even load, so its coefficient c is about ``k
    * c`` here, shared among the layers.

    Args:
        logits: ``[..., experts]``, not probabilities.
        indices: ``[..., k]``, the choices before any dropping.
        score: As in ``route``.
        mask: ``[...]``, True for a real token.
        counts: ``[experts]``: take ``f`` from these, the counts of a larger batch.
        per_sequence: With ``logits[..., sequence, experts]``, average the loss of each sequence
            that has a real token.
        sequence_ids: ``[..., sequence]``, with ``per_sequence``: each set of equal numbers in a row
            is a sequence, such as a packed document.

    Example:
        >>> balance_loss(torch.tensor([[0.75, 0.25]]).log(), torch.tensor([[0]]))
        tensor(1.5000)

    Reference: Fedus et al., Switch Transformers, 2021; DeepSeek-V3, 2024, per sequence;
    Qiu et al., Demons in the Detail, 2025, for global counts.
    """
    logits = checks.checked_logits(logits)
    num_experts = logits.shape[-1]
    checks.check_option("score", score, SCORES)
    checks.check_option("per_sequence", per_sequence, (True, False))
    indices = checks.checked_indices(indices, num_experts)
    checks.check_shape(
        "indices", indices, (*logits.shape[:-1], indices.shape[-1]), "one row for each token"
    )
    checks.check_device("indices", indices, "logits", logits)
    if per_sequence and logits.dim() < 2:
        raise ValueError(
            f"per_sequence needs logits[..., sequence, experts], got shape {tuple(logits.shape)}"
        )
    if mask is not None:
        mask = checks.checked_mask(mask, "logits", logits)
        indices = indices.masked_fill(~mask[..., None], -1)

    if sequence_ids is not None:
        if not per_sequence:
            raise ValueError("sequence_ids separates sequences, so it needs per_sequence=True")
        checks.check_sequence_ids(sequence_ids, "logits", logits)
    if counts is None and sequence_ids is not None:
        slopes = sequence_slopes(indices, num_experts, mask, sequence_ids, logits.dtype)
        return (slopes * normalized_scores(forbid_padding(logits, mask), score)).sum()
    if counts is None:
        counts = count_rows(indices.flatten(-2 if per_sequence else 0), num_experts)
    elif per_sequence:
        raise ValueError("counts describes a larger batch; it cannot go with per_sequence=True")
    else:
        _check_loads("counts", counts, "logits", logits)
    probs = mean_scores(logits, score, mask, per_sequence=per_sequence)
    losses = num_experts * (shares(counts, probs.dtype) * probs).sum(-1)
    if not per_sequence:
        return losses
    return losses.sum() / (max(losses.numel(), 1) if mask is None else _at_least_one(mask.any(-1)))


def z_loss(logits: Tensor, *, mask: Tensor | None = None) -> Tensor:
    """Penalise large router logits: the mean over real tokens of ``logsumexp(logits) ** 2``.

    A token with every expert forbidden adds 0, and a batch with no real token gives 0.

    Args:
        logits: ``[..., experts]``.
        mask: ``[...]``, True for a real token.

    Example:
        >>> z_loss(torch.zeros(3, 2))
        tensor(0.4805)

    Reference: Zoph et al., ST-MoE, 2022.
    """
    logits = forbid_padding(checks.checked_logits(logits), mask)
    closed = closed_rows(logits)
    if checks.is_surely_false(closed):
        sizes = logits.logsumexp(-1)
    else:
        sizes = logits.masked_fill(closed, 0).logsumexp(-1, keepdim=True).masked_fill(closed, 0)
    return sizes.square().sum() / (max(sizes.numel(), 1) if mask is None else _at_least_one(mask))


def bias_update(bias: Tensor, counts: Tensor, rate: float) -> Tensor:
    """Step the selection bias towards an even load: ``bias + rate * sign(mean - counts)``.

    Example:
        >>> bias_update(torch.zeros(2), torch.tensor([3, 1]), 0.001)
        tensor([-0.0010,  0.0010])

    Reference: Wang et al., Auxiliary-Loss-Free Load Balancing, 2024.
    """
    checks.check_floating("bias", bias)
    _check_loads("counts", counts, "bias", bias)
    checks.check_number("rate", rate, 0)
    # No division, and the excess over the least, keep the sign exact where a mean would round.
    excess = _widened(counts) - counts.min()
    direction = (excess.sum() - excess * counts.shape[0]).sign()
    dtype = checks.wide_dtype(bias.dtype)
    return bias.to(dtype) + rate * direction.to(dtype)


def load_stats(counts: Tensor, *, kept: Tensor | None = None) -> LoadStats:
    """Summarise a load.

    Args:
        counts: ``[experts]``, before any dropping.
        kept: ``[experts]``, the counts after dropping.

    Example:
        >>> stats = load_stats(torch.tensor([3, 1, 0, 0]), kept=torch.tensor([2, 1, 0, 0]))
        >>> stats.max_over_mean, stats.idle_experts, stats.dropped_share
        (tensor(3.), tensor(2), tensor(0.2500))
    """
    checks.check_counts("counts", counts)
    if kept is not None:
        _check_loads("kept", kept, "counts", counts)
        if checks.is_readable(more := kept > counts) and more.any():
            raise ValueError(
                f"kept exceeds counts for expert {int(more.nonzero()[0])}; "
                "counts is the load before dropping, and kept the load after"
            )
    dtype = checks.wide_dtype(counts.dtype)
    load = shares(counts, dtype)
    total = _widened(counts).sum()
    dropped = total - (total if kept is None else _widened(kept).sum())
    return LoadStats(
        max_over_mean=load.max() * counts.shape[0],
        entropy=torch.special.entr(load).sum(),
        idle_experts=(counts == 0).sum(),
        dropped_share=dropped.to(dtype) / total.masked_fill(total == 0, 1).to(dtype),
    )


def mean_scores(
    logits: Tensor, score: str, mask: Tensor | None, *, per_sequence: bool = False
) -> Tensor:
    """The balance loss's ``P``: ``[experts]``, or ``[..., experts]`` per sequence."""
    probs = normalized_scores(forbid_padding(logits, mask), score)
    if not per_sequence:
        probs = probs.reshape(math.prod(probs.shape[:-1]), probs.shape[-1])
    if mask is None:
        return probs.sum(-2) / max(probs.shape[-2], 1)
    return probs.sum(-2) / mask.reshape(probs.shape[:-1]).sum(-1, keepdim=True).clamp(min=1)


def shares(counts: Tensor, dtype: torch.dtype) -> Tensor:
    """The balance loss's ``f``: counts over their sum, and zeros where that is 0."""
    counts = counts.detach().to(dtype)
    total = counts.sum(-1, keepdim=True)
    return counts / total.masked_fill(total == 0, 1)


def sequence_slopes(
    indices: Tensor,
    num_experts: int,
    mask: Tensor | None,
    sequence_ids: Tensor,
    dtype: torch.dtype,
    wanted: slice = slice(None),
) -> Tensor:
    """``[..., wanted tokens, experts]``: the per-sequence loss's factor on each normalised score.

    As a sum over tokens, that loss scatters only integers, and no shape depends on a value.
    """
    ids, shape = sequence_ids.contiguous(), (*indices.shape[:-1], num_experts)
    # A sequence's number is where it would start in the sorted row.
    numbers = torch.searchsorted(ids.sort().values, ids)
    real = torch.ones_like(numbers) if mask is None else mask.long()
    lengths = barrier(torch.zeros_like(numbers).scatter_add(-1, numbers, real))
    places = (numbers[..., None] * num_experts + indices.clamp(min=0)).flatten(-2)
    counts = numbers.new_zeros(shape).flatten(-2)
    counts = barrier(counts.scatter_add(-1, places, (indices >= 0).long().flatten(-2)))
    loads = shares(counts.view(shape), dtype) / lengths.clamp(min=1)[..., None]
    rows = numbers[..., wanted, None]
    slopes = loads.gather(-2, rows.expand(*rows.shape[:-1], num_experts))
    return num_experts * slopes / _at_least_one(lengths)


def _widened(counts: Tensor) -> Tensor:
    return counts.to(checks.wide_dtype(counts.dtype) if counts.is_floating_point() else torch.int64)


def _at_least_one(flags: Tensor) -> Tensor:
    return flags.bool().sum().clamp(min=1)


def _check_loads(name: str, counts: Tensor, other_name: str, other: Tensor) -> None:
    checks.check_shape(name, counts, other.shape[-1:], f"one count for each expert of {other_name}")
    checks.check_device(name, counts, other_name, other)
    checks.check_counts(name, counts)
