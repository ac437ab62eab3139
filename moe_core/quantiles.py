"""Quantile balancing: solving for the selection bias that would have evened out a batch.

A token's cutoff is its (k + 1)-th best biased score. Its *gap* to an expert is that cutoff less the
expert's biased score, so the token takes the experts with a negative gap. Adding the k / E quantile
of an expert's gaps to its bias gives it an even share of these tokens.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from moe_core import checks
from moe_core.barrier import barrier
from moe_core.routing import check_bias, check_route_options, forbid_padding
from moe_core.scores import selection_scores

# The bins widen by 3% each on both sides of 0, from 3e-8 to a last edge near 4. Their edges depend
# on no bias, so histograms of any batch add up, and the error shrinks with the step.
BINS, _SMALLEST, _PER_E_FOLD = 1024, 1e-6, 32


def quantile_histogram(
    logits: Tensor, k: int, bias: Tensor, *, score: str = "softmax", mask: Tensor | None = None
) -> Tensor:
    """Count each expert's gaps in ``[experts, 1024]`` bins, for ``quantile_update``.

    Sum the results over microbatches and ranks. They are integers, so the sum does not depend on
    how the batch was divided.

    A token's gap is its (k + 1)-th best biased score less the expert's. The bins are 3% wide on
    both sides of 0. So their error shrinks with the step, scores need no bound, and a step is at
    most about 4.

    Args:
        logits: ``[..., experts]``.
        k: As in ``route``, like ``bias``, ``score`` and ``mask``.

    Example:
        >>> quantile_histogram(torch.randn(5, 2), 1, torch.zeros(2)).sum(1)
        tensor([5, 5])
    """
    logits = checks.checked_logits(logits).detach()
    num_experts = logits.shape[-1]
    check_route_options(num_experts, k, score, None, 1.0)
    checks.check_tensor("bias", bias)
    check_bias(bias, logits)
    logits = forbid_padding(logits, mask)
    keys = selection_scores(logits, score) + bias.detach().to(logits.dtype)
    keys = keys.masked_fill(logits == -math.inf, -math.inf)
    cutoffs = functional.pad(keys, (0, 1), value=-math.inf).topk(k + 1).values[..., k:]
    # No bias wins a token for a forbidden expert.
    gaps = (cutoffs - keys).nan_to_num(math.inf).contiguous()
    inner = _edges(torch.arange(1, BINS, dtype=gaps.dtype, device=gaps.device))
    bins = torch.bucketize(gaps, inner, right=True)
    places = bins + BINS * torch.arange(num_experts, device=bins.device)
    ones = torch.ones_like(places) if mask is None else (mask != 0)[..., None].long()
    counts = places.new_zeros(num_experts * BINS)
    counts = counts.scatter_add(0, places.flatten(), ones.expand_as(places).flatten())
    return barrier(counts).view(num_experts, BINS)


def quantile_update(bias: Tensor, histogram: Tensor, k: int, rate: float = 1.0) -> Tensor:
    """Add the ``k / experts`` quantile of each expert's gaps to its bias, less their mean.

    Args:
        bias: ``[experts]``, as it was given to ``quantile_histogram``.
        histogram: The sum of that function's results. If it is all zeros, the bias stays.
        k: Experts per token.
        rate: The share of the way to go, from 0 to 1.

    Example:
        >>> from moe_core import expert_counts, route
        >>> logits = torch.linspace(0.1, 3, 100)[:, None] * torch.tensor([1.0, 0.0])
        >>> bias = torch.zeros(2)
        >>> for _ in range(8):
        ...     bias = quantile_update(bias, quantile_histogram(logits, 1, bias), 1)
        >>> expert_counts(route(logits, 1, bias=bias).indices, 2)
        tensor([50, 50])

    Reference: Kimi K3, 2026; the same rule is in torchtitan and Megatron-Core.
    """
    checks.check_floating("bias", bias)
    checks.check_shape("bias", bias, (max(len(bias), 1),), "one entry for each expert")
    checks.check_integer("histogram", histogram)
    checks.check_shape("histogram", histogram, (len(bias), BINS), "as from quantile_histogram")
    checks.check_device("histogram", histogram, "bias", bias)
    checks.check_int("k", k)
    if k > len(bias):
        raise ValueError(f"k={k} is more than the {len(bias)} experts of bias")
    check_share("rate", rate)
    dtype = checks.wide_dtype(bias.dtype)
    # In units of 1 / experts tokens, so that the bin is found without rounding.
    counts = histogram.long() * len(bias)
    target, upto = histogram.long().sum(1, keepdim=True) * k, counts.cumsum(1)
    found = (upto <= target).sum(1, keepdim=True).clamp(max=BINS - 1)
    inside, below = counts.gather(1, found), (upto - counts).gather(1, found)
    share = (target - below).to(dtype) / inside.clamp(min=1).to(dtype)
    step = torch.lerp(_edges(found.to(dtype)), _edges(found.to(dtype) + 1), share)[:, 0]
    return bias.to(dtype) + rate * (step - step.mean()).masked_fill(target[:, 0] == 0, 0)


def check_share(name: str, value: float) -> None:
    checks.check_number(name, value, 0)
    if value > 1:
        raise ValueError(f"{name}={value} is a share of the way to the quantile; use at most 1")


def _edges(bins: Tensor) -> Tensor:
    """Where these bins start."""
    return _SMALLEST * ((bins - BINS // 2) / _PER_E_FOLD).sinh()
