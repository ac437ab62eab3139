"""Moving rows from token order to expert order, and back."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from moe_core import checks
from moe_core.barrier import barrier
from moe_core.rows import gather_rows, sum_rows


class Permutation(NamedTuple):
    """A stable sort of the ``T * k`` slots by expert, empty slots last.

    Attributes:
        order: ``[T * k]``, the slot that each row holds. Its token is ``order // k``.
        inverse: ``[T * k]``, the row of each slot.
        counts: ``[experts]``, the rows of each expert.
    """

    order: Tensor
    inverse: Tensor
    counts: Tensor


def expert_counts(indices: Tensor, num_experts: int) -> Tensor:
    """Count each expert's slots: ``[..., k]`` to ``[experts]``.

    Example:
        >>> expert_counts(torch.tensor([[2, 0], [2, -1]]), 3)
        tensor([1, 0, 2])
    """
    return count_rows(checks.checked_indices(indices, num_experts).flatten(), num_experts)


def sort_by_expert(indices: Tensor, num_experts: int) -> Permutation:
    """Sort the slots of ``indices[..., k]`` by expert.

    Example:
        >>> sort_by_expert(torch.tensor([[2, 0], [-1, 0]]), 3).order
        tensor([1, 3, 0, 2])
    """
    experts = checks.checked_indices(indices, num_experts).flatten()
    # Narrow keys mean fewer passes of a radix sort.
    keys = experts.to(torch.int16 if num_experts < 2**15 else torch.int64)
    order = keys.masked_fill(experts < 0, num_experts).argsort(stable=True)
    rows = torch.arange(order.shape[0], device=order.device)
    inverse = barrier(torch.empty_like(order).scatter(0, order, rows))
    return Permutation(order, inverse, count_rows(experts, num_experts))


def permute(
    x: Tensor, permutation: Permutation, *, capacity: int | None = None, max_rows: int | None = None
) -> Tensor:
    """Copy each token to its slots' rows, in expert order. Rows that hold no slot are zero.

    Args:
        x: ``[..., hidden]``.
        permutation: From ``sort_by_expert``.
        capacity: Return the padded layout ``[experts, capacity, hidden]``.
        max_rows: A bound on the filled slots; return at most that many of the ``T * k`` rows.

    Example:
        >>> permutation = sort_by_expert(torch.tensor([[1], [0], [1]]), 2)
        >>> permute(torch.tensor([[1.0], [2.0], [3.0]]), permutation, capacity=2).squeeze(-1)
        tensor([[2., 0.],
                [1., 3.]])
    """
    checks.check_floating("x", x)
    _check_permutation(permutation, "x", x)
    tokens, num_slots = math.prod(x.shape[:-1]), permutation.order.shape[0]
    no_tokens = checks.is_known(tokens == 0)
    if checks.is_known(num_slots != 0 if no_tokens else num_slots % max(tokens, 1) != 0):
        raise ValueError(f"x has {tokens} tokens, which do not divide the {num_slots} sorted slots")
    if capacity is not None and max_rows is not None:
        raise ValueError(f"got capacity={capacity} and max_rows={max_rows}; pass only one")
    if max_rows is not None:
        checks.check_int("max_rows", max_rows, 0)
        check_rows_fit(permutation.counts, max_rows)
    slots = _slot_of_row(permutation, capacity, max_rows)
    source = torch.where(slots < num_slots, slots // max(num_slots // max(tokens, 1), 1), tokens)
    rows = gather_rows(x.reshape(tokens, x.shape[-1]), source.flatten())
    return rows.reshape(*slots.shape, x.shape[-1])


def combine(
    rows: Tensor, permutation: Permutation, weights: Tensor, *, capacity: int | None = None
) -> Tensor:
    """Sum each token's rows, weighted: in fp32, in a fixed order, and back in ``rows.dtype``.

    Args:
        rows: In a layout that ``permute`` returns. Rows that hold no slot may hold anything.
        permutation: From ``sort_by_expert``.
        weights: ``[..., k]``; the result is ``[..., hidden]``.
        capacity: Given when ``rows`` is ``[experts, capacity, hidden]``.

    Example:
        >>> permutation = sort_by_expert(torch.tensor([[1, 0]]), 2)
        >>> combine(torch.tensor([[4.0], [8.0]]), permutation, torch.tensor([[0.75, 0.25]]))
        tensor([[7.]])
    """
    checks.check_floating("rows", rows, 2)
    checks.check_floating("weights", weights)
    checks.check_device("weights", weights, "rows", rows)
    _check_permutation(permutation, "rows", rows)
    if weights.numel() != permutation.order.shape[0]:
        raise ValueError(
            f"weights has shape {tuple(weights.shape)}; "
            f"expected one weight for each of the {permutation.order.shape[0]} sorted slots"
        )
    if rows.dim() != (2 if capacity is None else 3):
        raise ValueError(
            f"rows has shape {tuple(rows.shape)} and capacity={capacity}; expected [rows, hidden] "
            "without capacity, or [experts, capacity, hidden] with it"
        )
    if capacity is None:
        check_rows_fit(permutation.counts, rows.shape[0], "rows")
    slots = _slot_of_row(permutation, capacity, rows.shape[0] if capacity is None else None)
    hidden = rows.shape[-1]
    checks.check_shape("rows", rows, (*slots.shape, hidden), "as permute returns it")

    slots = slots.flatten()
    factors = barrier(pad(weights.flatten().to(checks.wide_dtype(rows.dtype)), (0, 1)))[slots]
    target, tokens = slots // max(weights.shape[-1], 1), math.prod(weights.shape[:-1])
    total = sum_rows(rows.reshape(slots.shape[0], hidden), target, tokens, factors[:, None])
    return total.reshape(*weights.shape[:-1], hidden)


def count_rows(experts: Tensor, num_experts: int) -> Tensor:
    """Count checked indices along the last dimension: ``[..., slots]`` to ``[..., experts]``."""
    bins = experts.new_zeros(*experts.shape[:-1], num_experts + 1)
    # Empty slots go to the last bin, so that the result starts where its storage does.
    columns = torch.where(experts < 0, num_experts, experts)
    return barrier(bins.scatter_add(-1, columns, torch.ones_like(experts)))[..., :-1]


def check_rows_fit(counts: Tensor, max_rows: int, name: str = "max_rows") -> None:
    """Refuse a bound that would lose filled slots, where that can be seen for free."""
    if checks.is_readable(counts) and (filled := int(counts.sum())) > max_rows:
        raise ValueError(f"{filled} slots are filled, but {name} leaves only {max_rows} rows")


def _check_permutation(permutation: Permutation, name: str, other: Tensor) -> None:
    if not isinstance(permutation, Permutation):
        raise TypeError(
            f"permutation must come from sort_by_expert, got {type(permutation).__name__}"
        )
    checks.check_device("permutation", permutation.order, name, other)


def _slot_of_row(permutation: Permutation, capacity: int | None, max_rows: int | None) -> Tensor:
    """The slot that each row of a layout holds, or ``T * k`` where it holds none."""
    order, _, counts = permutation
    num_slots = order.shape[0]
    if capacity is None:
        order = order if max_rows is None else order[:max_rows]
        unused = torch.arange(order.shape[0], device=order.device) >= counts.sum()
        return order.masked_fill(unused, num_slots)
    checks.check_int("capacity", capacity, 0)
    if checks.is_readable(counts) and (busiest := int(counts.max())) > capacity:
        raise ValueError(
            f"capacity={capacity} is less than an expert's {busiest} slots; "
            "call apply_capacity before sort_by_expert"
        )
    place = torch.arange(capacity, device=order.device)
    rows = (counts.cumsum(0) - counts)[:, None] + place
    rows = rows.masked_fill(place >= counts[:, None], num_slots)
    return torch.cat([order, order.new_full((1,), num_slots)])[rows]
