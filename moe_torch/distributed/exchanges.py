"""The two ways to move rows within a process group, and their asynchronous, differentiable use.

An exchange can ``dispatch`` each token's row to the ranks that need it, and ``combine`` the sum of
what they return. Each is the other's gradient.
"""

from collections.abc import Callable
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

# Waits for a collective that is under way, and returns its result.
Pending = Callable[[], Tensor]
Move = Callable[[Tensor], Pending]


class Exchange(Protocol):
    def dispatch(self, tokens: Tensor) -> Pending: ...

    def combine(self, rows: Tensor) -> Pending: ...


class AllToAll:
    """Sends a token to each rank that ``wanted[tokens, ranks]`` names."""

    def __init__(
        self,
        group: dist.ProcessGroup,
        wanted: Tensor,
        send_counts: list[int],
        recv_counts: list[int],
    ) -> None:
        self._group, self._send_counts, self._recv_counts = group, send_counts, recv_counts
        # The size is known, so the host does not wait.
        self._tokens = torch.nonzero_static(wanted.T, size=sum(send_counts))[:, 1].clone()
        copies = wanted.sum(1)
        self._by_token, self._starts = self._tokens.argsort(stable=True), copies.cumsum(0) - copies

    def dispatch(self, tokens: Tensor) -> Pending:
        rows = tokens.index_select(0, self._tokens)
        return self._exchange(rows, self._send_counts, self._recv_counts)

    def combine(self, rows: Tensor) -> Pending:
        pending = self._exchange(rows.contiguous(), self._recv_counts, self._send_counts)
        return lambda: self._sum(pending())

    def _exchange(self, rows: Tensor, send_counts: list[int], recv_counts: list[int]) -> Pending:
        out = rows.new_empty(sum(recv_counts), rows.shape[1])
        work = dist.all_to_all_single(
            out, rows, recv_counts, send_counts, self._group, async_op=True
        )
        return _after(work, out)

    def _sum(self, rows: Tensor) -> Tensor:
        if not rows.numel():
            return rows.new_zeros(len(self._starts), rows.shape[1])
        # One kernel that gathers, and sums in fp32 in a fixed order.
        return functional.embedding_bag(self._by_token, rows, self._starts, mode="sum")


class AllGather:
    """Sends every token to every rank, padded with zeros to the ``longest`` batch."""

    def __init__(self, group: dist.ProcessGroup, tokens: int, longest: int) -> None:
        self._group, self._tokens, self._longest = group, tokens, longest

    def dispatch(self, tokens: Tensor) -> Pending:
        if missing := self._longest - self._tokens:
            tokens = functional.pad(tokens, (0, 0, 0, missing))
        out = tokens.new_empty(self._group.size() * self._longest, tokens.shape[1])
        # torch 2.13 renamed both collectives, and warns about the old names.
        gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
        return _after(gather(out, tokens.contiguous(), group=self._group, async_op=True), out)

    def combine(self, rows: Tensor) -> Pending:
        out = rows.new_empty(self._longest, rows.shape[1])
        reduce = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
        work = reduce(out, rows.contiguous(), group=self._group, async_op=True)
        return _after(work, out[: self._tokens].detach())


def _after(work: Any, result: Tensor) -> Pending:
    def finish() -> Tensor:
        work.wait()
        return result

    return finish


class _Transfer:
    """Holds the data apart: autograd sees only a placeholder and so cannot read early."""

    def __init__(self, forward_move: Move, backward_move: Move) -> None:
        self.forward_move, self.backward_move = forward_move, backward_move
        self.pending: list[Pending] = []


def start(tensor: Tensor, forward_move: Move, backward_move: Move) -> tuple[Tensor, _Transfer]:
    """Begin a move. Backward begins ``backward_move`` at ``wait``, and waits for it here.

    Autograd runs nodes in the reverse of their order of creation. So whatever runs between the
    two calls hides the communication in both passes, in the same order on every rank.
    """
    transfer = _Transfer(forward_move, backward_move)
    return _Start.apply(tensor, transfer), transfer  # type: ignore[no-untyped-call]


def wait(started: tuple[Tensor, _Transfer]) -> Tensor:
    """The result of ``start``."""
    result: Tensor = _Wait.apply(*started)  # type: ignore[no-untyped-call]
    return result


class _Start(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, transfer: _Transfer) -> Tensor:
        ctx.transfer = transfer
        transfer.pending.append(transfer.forward_move(tensor.detach()))
        return tensor.new_empty(0)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, None]:
        return ctx.transfer.pending.pop()(), None


class _Wait(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, placeholder: Tensor, transfer: _Transfer) -> Tensor:
        ctx.transfer = transfer
        return transfer.pending.pop()()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        ctx.transfer.pending.append(ctx.transfer.backward_move(grad))
        return grad.new_empty(0), None
