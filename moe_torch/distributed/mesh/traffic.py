"""Counting what this rank hands to the collectives that carry tokens."""

from collections import Counter
from typing import Any

import torch.distributed as dist
from torch.distributed.tensor import DTensor

from moe_torch import internals
from moe_torch.internals import TorchDispatchMode

_FUNCTIONAL = {
    "all_to_all_single": "alltoall_base",
    "all_gather_into_tensor": "allgather_base",
    "reduce_scatter_tensor": "reduce_scatter_base",
}


class Traffic(TorchDispatchMode):
    """Within this context, counts all-to-alls, all-gathers and reduce-scatters, in both passes.

    Attributes:
        sent: Bytes, by the global rank that they are meant for. A rank's own part is left out.
        exchanged: The part of those in all-to-alls.
        calls: How often each collective of any kind was called.
    """

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.sent: Counter[int] = Counter()
        self.exchanged: Counter[int] = Counter()
        self.calls: Counter[str] = Counter()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(issubclass(kind, DTensor) for kind in types):
            return NotImplemented
        name = func.__name__.partition(".")[0].strip("_")
        if func.namespace == "c10d":
            self.calls[name] += 1
            if name in _FUNCTIONAL.values():
                group = dist.ProcessGroup.unbox(args[2])
                self._count(name, args[1], args[4] if name == "alltoall_base" else (), group)
        elif func in internals.collectives():
            self.calls[name := _FUNCTIONAL[name]] += 1
            group = internals.group_named(args[-1]) if isinstance(args[-1], str) else args[-1]
            self._count(name, args[0], args[2] if name == "alltoall_base" else (), group)
        return func(*args, **kwargs or {})

    def _count(self, name: str, tensor: Any, splits: Any, group: dist.ProcessGroup) -> None:
        ranks = dist.get_process_group_ranks(group)
        even = [len(tensor) // (1 if name == "allgather_base" else len(ranks))] * len(ranks)
        for rank, count in zip(ranks, splits or even, strict=True):
            if rank != dist.get_rank():
                size = count * tensor.shape[1:].numel() * tensor.element_size()
                self.sent[rank] += size
                self.exchanged[rank] += size * (name == "alltoall_base")
