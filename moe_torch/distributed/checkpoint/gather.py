"""Bringing rows of sharded tensors to one rank's host, without any other rank holding them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from moe_torch.distributed.checkpoint.storage import pieces_of
from moe_torch.distributed.mesh.agreement import gather, together
from moe_torch.layers.common.protocols import device_for


class Request(NamedTuple):
    name: str
    rank: int  # In the group, of the one that gets it.
    rows: range | None = None  # Default: the whole tensor.


class Collector:
    """Making one is a collective. With no group, the tensors are whole."""

    def __init__(
        self,
        tensors: Mapping[str, Tensor],
        folded: Mapping[Tensor, int],
        group: dist.ProcessGroup | None,
    ) -> None:
        self._group, self._rank = group, 0 if group is None else group.rank()
        self._dtypes = {name: tensor.dtype for name, tensor in tensors.items()}
        self._pieces = {name: pieces_of(t, folded.get(t)) for name, t in tensors.items()}
        own = {
            name: {at: part.shape for at, part in pieces.parts.items()}
            for name, pieces in self._pieces.items()
        }
        self._boxes = gather(own, group)

    def holder(self, name: str, row: int) -> int:
        """The first rank that has some of this row."""
        return next(
            rank
            for rank, boxes in enumerate(self._boxes)
            if any(at[0] <= row < at[0] + shape[0] for at, shape in boxes[name].items())
        )

    def collect(self, requests: Sequence[Request]) -> dict[str, Tensor]:
        """What is meant for this rank: a view where it holds all of it. Every rank must call it."""
        moving = [request for request in requests if self._local(request) is None]
        mine = [request for request in requests if request.rank == self._rank]
        with together(self._group):
            found = {r.name: self._empty(r) if r in moving else self._view(r) for r in mine}
        for request in moving:
            self._move(request, found.get(request.name) if request.rank == self._rank else None)
        return found

    def _rows(self, request: Request) -> range:
        return request.rows or range(self._pieces[request.name].shape[0])

    def _local(self, request: Request) -> torch.Size | None:
        """The offsets of the receiver's own part that covers the request, if one does."""
        whole = self._pieces[request.name].shape
        for at, shape in self._boxes[request.rank][request.name].items():
            rows = None if shape == whole else self._rows(request)
            if rows is None or (
                shape[1:] == whole[1:] and at[0] <= rows.start and rows.stop <= at[0] + shape[0]
            ):
                return at  # type: ignore[no-any-return]
        return None

    def _view(self, request: Request) -> Tensor:
        at = self._local(request) or torch.Size()
        part, rows = self._pieces[request.name].parts[at], request.rows
        return part if rows is None else part[rows.start - at[0] : rows.stop - at[0]]

    def _empty(self, request: Request) -> Tensor:
        shape = len(self._rows(request)), *self._pieces[request.name].shape[1:]
        return torch.empty(shape, dtype=self._dtypes[request.name], device="cpu")

    def _move(self, request: Request, out: Tensor | None) -> None:
        rows = self._rows(request)
        sources: dict[torch.Size, tuple[int, torch.Size]] = {}
        for rank in (*reversed(range(len(self._boxes))), request.rank):  # The last one counts.
            sources |= {at: (rank, shape) for at, shape in self._boxes[rank][request.name].items()}
        for at, (source, shape) in sorted(sources.items()):
            start, stop = max(at[0], rows.start), min(at[0] + shape[0], rows.stop)
            if start >= stop or self._rank not in (source, request.rank):
                continue
            part = None
            if source == self._rank:
                part = self._pieces[request.name].parts[at][start - at[0] : stop - at[0]]
            columns = (slice(a, a + size) for a, size in zip(at[1:], shape[1:], strict=True))
            box = slice(start - rows.start, stop - rows.start), *columns
            self._transfer(part, None if out is None else out[box], source, request.rank)

    def _transfer(self, part: Tensor | None, out: Tensor | None, source: int, target: int) -> None:
        group = self._group
        if part is not None and out is not None:
            out.copy_(part)
        elif part is not None and group is not None:
            data = part.to(device_for(group, part.device)).contiguous()
            dist.send(data.view(-1).view(torch.uint8), group=group, group_dst=target)
        elif out is not None and group is not None:
            device = device_for(group, out.device)
            is_direct = out.is_contiguous() and device == out.device
            data = out if is_direct else out.new_empty(out.shape, device=device)
            dist.recv(data.view(-1).view(torch.uint8), group=group, group_src=source)
            if not is_direct:
                out.copy_(data)
