"""Raising the same error on every rank, so that none is left waiting for the others."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist

from moe_torch.distributed.mesh.gloo import pause_at_exit_for

_KINDS = (FileNotFoundError, OSError, TypeError, ValueError, RuntimeError)


def gather(value: Any, group: dist.ProcessGroup | None) -> list[Any]:
    """Every rank's ``value``. No group means a lone process."""
    if group is None:
        return [value]
    pause_at_exit_for(group)
    values = [value] * group.size()
    dist.all_gather_object(values, value, group=group)
    return values


@contextmanager
def together(group: dist.ProcessGroup | None) -> Iterator[None]:
    """Run a block without collectives; if it fails on any rank, raise that error on all."""
    error = report = None
    try:
        yield
    except Exception as caught:
        error = caught
        report = next((k for k in _KINDS if isinstance(caught, k)), RuntimeError), str(caught)
    reports = gather(report, group)
    if error is not None and all(other == report for other in reports):
        raise error
    for rank, other in enumerate(reports):
        if other is not None:
            raise other[0](f"on rank {rank}: {other[1]}") from error


def check_same(facts: Mapping[str, str], group: dist.ProcessGroup | None) -> None:
    """Require the same facts on every rank."""
    first, *others = gather(dict(facts), group)
    for rank, other in enumerate(others, 1):
        for key in (*first, *other):
            if first.get(key) != other.get(key):
                raise ValueError(
                    f"the ranks differ in {key}: {first.get(key, 'absent')} on rank 0, "
                    f"{other.get(key, 'absent')} on rank {rank}; make the same call on every rank"
                )
        if list(first) != list(other):
            raise ValueError(f"ranks 0 and {rank} hold the same tensors in different orders")
