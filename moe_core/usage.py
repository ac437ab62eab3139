"""How much a batch uses each expert, and choosing experts by that."""

from typing import NamedTuple

import torch
from torch import Tensor

from moe_core import checks
from moe_core.permutation import count_rows
from moe_core.routing import Routing


class ExpertUsage(NamedTuple):
    """Three measures of each expert's use, each ``[experts]``.

    Attributes:
        counts: Its slots.
        weight: The sum of their routing weights.
        saliency: The mean over them of ``|weight| * norm``, where the norm is that of the expert's
            output. An idle expert has 0.
    """

    counts: Tensor
    weight: Tensor
    saliency: Tensor


def expert_usage(
    routing: Routing, norms: Tensor, num_experts: int, *, mask: Tensor | None = None
) -> ExpertUsage:
    """Sum up each expert's slots. Empty slots and padding count nowhere, whatever they hold.

    Args:
        routing: ``[..., k]`` weights and indices.
        norms: ``[..., k]``, the norm of each slot's output before it is weighted.
        num_experts: E.
        mask: ``[...]``, True for a real token.

    Example:
        >>> routing = Routing(torch.tensor([[0.5], [1.0]]), torch.tensor([[1], [1]]))
        >>> expert_usage(routing, torch.tensor([[2.0], [3.0]]), 2).saliency
        tensor([0., 2.])

    Reference: Lasby et al., REAP the Experts, 2025, for the saliency.
    """
    checks.check_routing(routing)
    weights, indices = (
        routing[0],
        checks.checked_indices(routing[1], num_experts, "routing.indices"),
    )
    checks.check_floating("norms", norms)
    checks.check_shape("norms", norms, indices.shape, "the shape of routing.indices")
    checks.check_device("norms", norms, "routing.indices", indices)
    if mask is not None:
        indices = indices.masked_fill(~checks.checked_mask(mask, "routing", weights)[..., None], -1)
    experts, weights = indices.flatten(), weights.flatten().to(checks.wide_dtype(weights.dtype))
    values = torch.stack([weights, weights.abs() * norms.flatten().to(weights.dtype)], 1)
    # The first row takes the empty slots.
    sums = values.new_zeros(num_experts + 1, 2).index_add(0, experts + 1, values)[1:]
    counts = count_rows(experts, num_experts)
    return ExpertUsage(counts, sums[:, 0], sums[:, 1] / counts.clamp(min=1))


def select_experts(
    scores: Tensor, *, keep: int | None = None, share: float | None = None, groups: int = 1
) -> Tensor:
    """The numbers of the experts with the highest scores, ascending. A tie goes to the lower one.

    Args:
        scores: ``[experts]``, none negative.
        keep: Select this many.
        share: Or select the fewest whose scores add up to this share of the total, in ``(0, 1]``.
        groups: With ``keep``, select equally many from each of so many runs of experts.

    Example:
        >>> scores = torch.tensor([1.0, 5.0, 0.0, 4.0])
        >>> select_experts(scores, keep=3), select_experts(scores, share=0.6)
        (tensor([0, 1, 3]), tensor([1, 3]))

    Reference: Wang et al., Let the Expert Stick to His Last (ESFT), 2024, for the share.
    """
    checks.check_counts("scores", scores)
    checks.check_int("groups", groups)
    count = len(scores)
    if (keep is None) == (share is None):
        raise ValueError(
            f"keep or share must be given, and not both; got keep={keep} and share={share}"
        )
    if share is not None:
        checks.check_number("share", share, 0, above=True)
        if share > 1:
            raise ValueError(f"share={share} must lie in (0, 1]")
        if groups > 1:
            raise ValueError(f"groups={groups} needs keep, as a share would leave them uneven")
        ranked, order = scores.sort(descending=True, stable=True)
        sums = ranked.cpu().double().cumsum(0)
        needed = int((sums < share * sums[-1]).sum()) + bool(sums[-1] > 0)
        return order[:needed].sort().values
    checks.check_int("keep", keep)
    if keep is None or keep > count:
        raise ValueError(f"keep={keep} is more than the {count} experts")
    if count % groups or keep % groups:
        raise ValueError(
            f"keep={keep} and the {count} experts must both be multiples of groups={groups}"
        )
    order = scores.reshape(groups, -1).argsort(dim=1, descending=True, stable=True)
    starts = torch.arange(0, count, count // groups, device=scores.device)
    return (order[:, : keep // groups] + starts[:, None]).flatten().sort().values
