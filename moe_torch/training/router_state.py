"""Handing the routers that have state the means of their statistics."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from moe_core import checks
from moe_torch.layers.common.protocols import LocalDispatcher
from moe_torch.layers.ledger.ledger import Ledger
from moe_torch.layers.ledger.statistics import means_of, size_of
from moe_torch.layers.router.custom_choice import is_same
from moe_torch.layers.router.router import Router


def summed_statistics(
    ledgers: Mapping[str, Ledger], group: dist.ProcessGroup | None
) -> dict[str, dict[str, Tensor]]:
    """Over the ranks, for each ledger that has counted a forward on any. It is a collective."""
    by_ranks: dict[tuple[dist.ProcessGroup, ...], dict[str, Ledger]] = {}
    for name, ledger in ledgers.items():
        groups = tuple(ledger.dispatcher.batch_groups()) if group is None else (group,)
        by_ranks.setdefault(groups, {})[name] = ledger
    return {n: sums for groups, own in by_ranks.items() for n, sums in _summed(own, groups).items()}


def _summed(
    ledgers: Mapping[str, Ledger], groups: Sequence[dist.ProcessGroup]
) -> dict[str, dict[str, Tensor]]:
    # A rank may have skipped a layer or a statistic, so they first agree on what there is.
    labels = {
        (n, label)
        for n, each in ledgers.items()
        if each.progress.waiting
        for label in ("", *each.statistics)
    }
    for group in groups:
        gathered: list[Any] = [None] * group.size()
        dist.all_gather_object(gathered, labels, group)
        labels = set().union(*gathered)
    found: dict[str, dict[str, Tensor]] = {name: {} for name, _ in sorted(labels)}
    if keys := sorted(key for key in labels if key[1]):
        like = next(iter(ledgers.values())).losses
        own = [
            ledgers[n].statistics.get(label, like.new_zeros(size_of(label))).to(like)
            for n, label in keys
        ]
        total = LocalDispatcher(groups).sum_counts(torch.cat(own))
        for (name, label), entry in zip(keys, total.split([len(t) for t in own]), strict=True):
            found[name][label] = entry
    return found


def update_routers(routers: Mapping[str, Router], group: dist.ProcessGroup | None) -> None:
    sums = summed_statistics({name: r.policy.ledger for name, r in routers.items()}, group)
    means = {name: means_of(type(routers[name]).__name__, each) for name, each in sums.items()}
    for name, own in means.items():
        if own or not sums[name]:  # Else the step had nothing but padding.
            weight = routers[name].weight
            dtype = checks.wide_dtype(weight.dtype)
            _update(routers[name], {k: v.to(weight.device, dtype) for k, v in own.items()})


def _update(router: Router, statistics: dict[str, Tensor]) -> None:
    """Only the router's own buffers are both saved, and kept for a recomputation."""
    plain = {k: v for k, v in vars(router).items() if isinstance(v, int | float | str | Tensor)}
    tensors = {name: t for name, t in router.named_buffers() if "." in name}
    tensors |= {name: value for name, value in plain.items() if isinstance(value, Tensor)}
    before = {name: tensor.clone() for name, tensor in tensors.items()}
    held = list(router.buffers(recurse=False))
    router.update(statistics)
    # A compiled graph that has saved them then refuses its backward, also after a write to .data.
    torch.autograd.graph.increment_version(held)
    after = dict(router.named_buffers()) | vars(router)
    changed = [name for name, old in before.items() if not is_same(old, after[name])]
    changed += [
        k for k, v in plain.items() if k not in before and after[k] is not v and after[k] != v
    ]
    for name in changed:
        raise TypeError(
            f"{type(router).__name__}.update changes {name}, which a checkpoint or a recomputation "
            "would not follow; make it a buffer of the router itself, with register_buffer"
        )
