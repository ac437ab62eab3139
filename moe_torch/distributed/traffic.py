"""Counting what this rank hands to the collectives that carry tokens."""

from collections import Counter
from typing import Any

import torch.distributed as dist
from torch.distributed.tensor import DTensor

from moe_torch.internals import TorchDispatchMode


class Traffic(TorchDispatchMode):
    """Within this context, counts all-to-alls, all-gathers and reduce-scatters, in both passes.

    Attributes:
        sent: Bytes, by the global rank that they are meant for. A rank's own part is left out.
        calls: How often each collective of any kind was called.
    """

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.sent: Counter[int] = Counter()
        self.calls: Counter[str] = Counter()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(issubclass(kind, DTensor) for kind in types):
            return NotImplemented
        if func.namespace == "c10d":
            self._count(func.__name__.partition(".")[0].strip("_"), args)
        return func(*args, **kwargs or {})

    def _count(self, name: str, args: Any) -> None:
        self.calls[name] += 1
        if name not in ("alltoall_base", "allgather_base", "reduce_scatter_base"):
            return
        tensor = args[1]
        ranks = dist.get_process_group_ranks(dist.ProcessGroup.unbox(args[2]))
        rows = [len(tensor) // (1 if name == "allgather_base" else len(ranks))] * len(ranks)
        if name == "alltoall_base" and args[4]:
            rows = args[4]
        for rank, count in zip(ranks, rows, strict=True):
            if rank != dist.get_rank():
                self.sent[rank] += count * tensor.shape[1:].numel() * tensor.element_size()
