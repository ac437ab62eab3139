"""Token-choice routing, and the ``Routing`` value that connects the steps of a layer."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from moe_core import checks
from moe_core.barrier import barrier
from moe_core.ranking import top_indices
from moe_core.scores import SCORES, log_scores, normalized_scores, scores, selection_scores

GROUP_SCORES = ("top2_sum", "max")


class Routing(NamedTuple):
    """Where each token goes. An empty slot has index -1 and weight 0.

    Attributes:
        weights: ``[..., k]``, the factor on each chosen expert's output.
        indices: ``[..., k]``, the chosen experts, best first.
    """

    weights: Tensor
    indices: Tensor


def route(
    logits: Tensor,
    k: int,
    *,
    score: str = "softmax",
    normalize: bool | None = None,
    scale: float = 1.0,
    bias: Tensor | None = None,
    groups: tuple[int, int] | None = None,
    group_score: str = "top2_sum",
    mask: Tensor | None = None,
    indices: Tensor | None = None,
) -> Routing:
    """Send each token to its ``k`` best experts.

    Ties go to the lowest index on every device. An expert whose logit is -inf is never chosen,
    which can leave a slot empty. NaN ranks first, so that it shows in the weights.

    A score that underflows changes no normalised weight nor, without ``bias`` or ``groups``, a
    choice. Top-k followed by softmax is ``normalize=True``.

    Args:
        logits: ``[..., experts]``.
        k: Experts per token.
        score: ``"softmax"``, ``"sigmoid"`` or ``"sqrt_softplus"``.
        normalize: Make a token's weights sum to 1, before ``scale``. ``None`` means ``k > 1``,
            as a lone weight of 1 would cut the router's gradient.
        scale: Multiplies the weights.
        bias: ``[experts]``, added to the scores for selection only.
        groups: ``(num_groups, top_groups)``: choose only inside the best groups of consecutive
            experts.
        group_score: Ranks a group by the ``"top2_sum"`` or the ``"max"`` of the biased scores of
            its allowed experts.
        mask: ``[...]``, True for a real token. Padding gets empty slots.
        indices: ``[..., k]``: replay these choices, with weights and gradients from ``logits``.

    Example:
        >>> route(torch.tensor([[1.0, 3.0, 2.0, 0.0]]), 2)
        Routing(weights=tensor([[0.7311, 0.2689]]), indices=tensor([[1, 2]]))

    Reference: Shazeer et al., 2017; DeepSeek-V3, 2024, for ``bias`` and ``groups``.
    """
    logits = checks.checked_logits(logits)
    num_experts = logits.shape[-1]
    check_route_options(num_experts, k, score, normalize, scale, groups, group_score)
    check_bias(bias, logits)
    logits = forbid_padding(logits, mask)

    if indices is None:
        indices = _choose(logits.detach(), k, score, bias, groups, group_score)
    else:
        checks.check_shape("indices", indices, (*logits.shape[:-1], k), "k for each token")
        checks.check_device("indices", indices, "logits", logits)
        indices = checks.checked_indices(indices, num_experts)
    return weigh(logits, indices, score, k > 1 if normalize is None else normalize, scale)


def routing_map(routing: Routing, num_experts: int) -> tuple[Tensor, Tensor]:
    """Spread a routing into Megatron-Core's dense pair ``(probs[..., E], chosen[..., E])``.

    Example:
        >>> routing_map(Routing(torch.tensor([0.75, 0.25]), torch.tensor([2, 0])), 3)
        (tensor([0.2500, 0.0000, 0.7500]), tensor([ True, False,  True]))
    """
    checks.check_routing(routing)
    weights, indices = routing
    indices = checks.checked_indices(indices, num_experts, "routing.indices")
    # An empty slot adds nothing to column 0. A sum of flags is their "or".
    filled, columns = indices >= 0, indices.clamp(min=0)
    weights = weights.to(checks.wide_dtype(weights.dtype)).masked_fill(~filled, 0)
    shape = (*indices.shape[:-1], num_experts)
    probs = barrier(weights.new_zeros(shape).scatter_add_(-1, columns, weights))
    return probs, barrier(filled.new_zeros(shape).scatter_add_(-1, columns, filled))


def from_routing_map(probs: Tensor, chosen: Tensor, k: int | None = None) -> Routing:
    """Gather a dense pair into a ``Routing``, heaviest slot first and empty slots last.

    Args:
        probs: ``[..., experts]`` weights.
        chosen: ``[..., experts]``, bool.
        k: Slots per token, at least as many as any token chose. Default: one for each expert.

    Example:
        >>> from_routing_map(torch.tensor([0.25, 0.0, 0.75]), torch.tensor([True, False, True]), 2)
        Routing(weights=tensor([0.7500, 0.2500]), indices=tensor([2, 0]))
    """
    checks.check_floating("probs", probs)
    checks.check_shape("chosen", chosen, probs.shape, "the shape of probs")
    checks.check_device("chosen", chosen, "probs", probs)
    if chosen.dtype != torch.bool:
        raise TypeError(f"chosen has dtype {chosen.dtype}; expected torch.bool")
    k = probs.shape[-1] if k is None else k
    _check_k(k, probs.shape[-1], "probs")
    if checks.is_readable(chosen) and chosen.numel() and (most := int(chosen.sum(-1).max())) > k:
        raise ValueError(f"k={k} is too few: a token in chosen has {most} experts")
    probs = probs.to(checks.wide_dtype(probs.dtype))
    keys = probs.detach().clamp(min=torch.finfo(probs.dtype).min)
    indices = top_indices(keys.masked_fill(~chosen, -math.inf), k)
    empty = ~chosen.gather(-1, indices)
    weights = barrier(probs).gather(-1, indices)
    return Routing(weights.masked_fill(empty, 0), indices.masked_fill(empty, -1))


def check_route_options(
    num_experts: int,
    k: int,
    score: str,
    normalize: bool | None,
    scale: float,
    groups: tuple[int, int] | None = None,
    group_score: str = "top2_sum",
) -> None:
    """Check the options of ``route`` that a layer knows at construction."""
    _check_k(k, num_experts, "logits")
    checks.check_option("score", score, SCORES)
    checks.check_option("normalize", normalize, (None, True, False))
    checks.check_number("scale", scale)
    checks.check_option("group_score", group_score, GROUP_SCORES)
    if groups is None:
        return
    if not isinstance(groups, (tuple, list)) or len(groups) != 2:
        raise TypeError(f"groups must be a pair (num_groups, top_groups), got {groups!r}")
    num_groups, top_groups = groups
    checks.check_int("groups[0]", num_groups)
    checks.check_int("groups[1]", top_groups)
    if num_experts % num_groups:
        raise ValueError(f"groups={groups}: {num_groups} does not divide {num_experts} experts")
    if top_groups > num_groups:
        raise ValueError(f"groups={groups}: cannot keep {top_groups} of {num_groups} groups")
    if k > (reachable := top_groups * (num_experts // num_groups)):
        raise ValueError(f"k={k} is more than the {reachable} experts that groups={groups} keeps")


def check_bias(bias: Tensor | None, logits: Tensor) -> None:
    """Check the selection bias of ``route``."""
    if bias is not None:
        checks.check_shape("bias", bias, logits.shape[-1:], "one entry for each expert")
        checks.check_floating("bias", bias)
        checks.check_device("bias", bias, "logits", logits)


def forbid_padding(logits: Tensor, mask: Tensor | None) -> Tensor:
    """Set a padding token's logits to -inf, so that it takes no slot and spreads no NaN."""
    if mask is None:
        return logits
    return logits.masked_fill(~checks.checked_mask(mask, "logits", logits)[..., None], -math.inf)


def weigh(logits: Tensor, indices: Tensor, score: str, normalize: bool, scale: float) -> Routing:
    """Give weights to slots already chosen, and empty those of forbidden experts."""
    columns = indices.clamp(min=0)
    picked = barrier(logits).gather(-1, columns)
    empty = (indices < 0) | picked.isneginf()
    # Decoding pays for each operation, and rarely has an empty slot.
    if checks.is_surely_false(empty):
        if normalize:
            weights = log_scores(picked, score).softmax(-1)
        elif score == "softmax":
            weights = logits.softmax(-1).gather(-1, columns)
        else:
            weights = scores(picked, score)
        return Routing(weights if scale == 1 else weights * scale, columns)
    if normalize:
        weights = normalized_scores(picked.masked_fill(empty, -math.inf), score)
    elif score == "softmax":
        weights = barrier(scores(logits, score)).gather(-1, columns)
    else:
        weights = scores(picked.masked_fill(empty, 0), score)
    return Routing((weights * scale).masked_fill(empty, 0), indices.masked_fill(empty, -1))


def _check_k(k: int, num_experts: int, name: str) -> None:
    checks.check_int("k", k)
    if k > num_experts:
        raise ValueError(f"k={k} is more than the {num_experts} experts in {name}.shape[-1]")


def _choose(
    logits: Tensor,
    k: int,
    score: str,
    bias: Tensor | None,
    groups: tuple[int, int] | None,
    group_score: str,
) -> Tensor:
    if bias is None and groups is None:
        # Every score rises with its logit, and logits neither underflow nor saturate.
        return top_indices(logits, k)
    keys = selection_scores(logits, score)
    if bias is not None:
        keys = keys + bias.detach().to(keys.dtype)
    keys = keys.masked_fill(logits == -math.inf, -math.inf)
    if groups is not None:
        keys = _close_groups(keys, *groups, group_score)
    indices = top_indices(keys, k)
    return indices.masked_fill(keys.gather(-1, indices) == -math.inf, -1)


def _close_groups(keys: Tensor, num_groups: int, top_groups: int, group_score: str) -> Tensor:
    grouped: Tensor = keys.unflatten(-1, (num_groups, keys.shape[-1] // num_groups))
    if group_score == "max" or grouped.shape[-1] == 1:
        merit = grouped.amax(-1)
    else:
        first, second = grouped.topk(2).values.unbind(-1)
        merit = first + second.masked_fill(second == -math.inf, 0)
    closed = torch.ones_like(merit, dtype=torch.bool)
    closed = barrier(closed.scatter(-1, top_indices(merit, top_groups), False))
    return grouped.masked_fill(closed[..., None], -math.inf).flatten(-2)
