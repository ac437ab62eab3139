"""How the statistics that a ``choose`` adds travel with a forward's losses, and are averaged.

An operator takes no dict, so each has a label such as ``"cutoff:2x8"`` and a flat entry: its
values, and then the number of forwards that they are the sum of.
"""

import math
from collections.abc import Mapping

import torch
from torch import Tensor


def entries_of(
    statistics: Mapping[str, Tensor], is_real: Tensor, like: Tensor
) -> dict[str, Tensor]:
    """One forward's. If it has no real token, it counts for nothing."""
    entries = {}
    for name, value in statistics.items():
        label = name + ":" + "x".join([str(int(size)) for size in value.shape])
        entry = torch.cat([value.to(like).flatten(), like.new_ones(1)])
        entries[label] = torch.where(is_real, entry, 0)
    return entries


def size_of(label: str) -> int:
    """Of its entry, or 0 for the name of a loss."""
    return math.prod(_shape(label)) + 1 if ":" in label else 0


def means_of(owner: str, entries: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """By their names, but for those that no real token has added to. It waits for the device."""
    means = {}
    for label, entry in entries.items():
        if not entry[-1]:
            continue
        if (name := label.partition(":")[0]) in means:
            raise ValueError(
                f"{owner} has added the statistic {name!r} in several shapes, which have no mean; "
                "reduce it over the tokens in choose"
            )
        means[name] = (entry[:-1] / entry[-1]).view(_shape(label))
    return means


def _shape(label: str) -> list[int]:
    return [int(size) for size in label.partition(":")[2].split("x") if size]
