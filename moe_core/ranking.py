"""One order for every device: NaN first, then the largest, and ties to the lowest position."""

import math

import torch
from torch import Tensor

from moe_core import checks

# Up to this many keys, one sort costs less than the several operations that avoid it.
_FEW_KEYS = 2048


def top_indices(keys: Tensor, k: int) -> Tensor:
    """The positions of the ``k`` first-ranked keys along the last dimension."""
    if not checks.is_readable(keys):
        return _top_without_branches(keys, k)
    if keys.numel() <= _FEW_KEYS or k + 1 >= keys.shape[-1]:
        return _sorted_positions(keys)[..., :k]
    # topk is several times faster than a sort on a CPU, but breaks ties arbitrarily. One key more
    # than needed shows every tie that matters.
    values, indices = keys.topk(k + 1)
    apart = values[..., :-1] > values[..., 1:]
    if not apart.all():
        # Only a tie for the last place needs the whole row; the others need only the winners.
        last = ~apart[..., -1]
        inner = ~(apart.all(-1) | last)
        winners, places = indices[inner].sort()
        indices[inner] = winners.gather(-1, _sorted_positions(values[inner].gather(-1, places)))
        indices[last] = _sorted_positions(keys[last])[..., : k + 1]
    return indices[..., :k]


def ranked_positions(keys: Tensor) -> Tensor:
    """Every position along the last dimension, in the order of rank."""
    if not checks.in_transform(keys):  # vmap cannot view a float's bits in torch 2.11.
        return (-integer_keys(keys)).argsort(stable=True)  # A CPU sorts integers in linear time.
    return _sorted_on_any_device(keys)


def integer_keys(keys: Tensor) -> Tensor:
    """Integers that order as fp32 or fp64 ``keys`` do, with NaN largest and -0 equal to 0."""
    integer = torch.int64 if keys.dtype == torch.float64 else torch.int32
    magnitude = keys.abs().view(integer).masked_fill(keys.isnan(), torch.iinfo(integer).max)
    return torch.where(keys < 0, -magnitude, magnitude)


def _top_without_branches(keys: Tensor, k: int) -> Tensor:
    if keys.is_cpu and keys.dtype == torch.float32 and not checks.in_transform(keys):
        # With its position in the low bits, no key ties with another.
        positions = torch.arange(keys.shape[-1], device=keys.device)
        return (integer_keys(keys).long() * 2**32 - positions).topk(k).indices
    return _sorted_on_any_device(keys)[..., :k]


def _sorted_on_any_device(keys: Tensor) -> Tensor:
    # A GPU's radix sort orders NaNs by sign and payload, so they are given one rank first.
    return _sorted_positions(keys.masked_fill(keys.isnan(), math.nan))


def _sorted_positions(keys: Tensor) -> Tensor:
    return keys.argsort(dim=-1, descending=True, stable=True)
