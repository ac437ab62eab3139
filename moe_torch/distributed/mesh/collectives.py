"""The two ways to move rows within a process group, as plain data, and their differentiable use.

An exchange can ``dispatch`` each token's row to the ranks that need it, and ``combine`` the sum of
what they return. Each is the other's gradient. ``begin`` starts a functional collective, and
``end`` waits for it.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

from moe_torch import internals
from moe_torch.ops import fp8


class AllToAll(NamedTuple):
    """Sends ``send_counts[r]`` of the ``tokens`` to rank ``r``."""

    group: str
    send_counts: list[int]
    recv_counts: list[int]
    tokens: Tensor
    by_token: Tensor  # The sent rows in the order of their tokens,
    starts: Tensor  # and where each token's begin there.

    def begin(self, tensor: Tensor, back: bool) -> Tensor:
        if back:
            return internals.all_to_all(tensor, self.recv_counts, self.send_counts, self.group)
        rows = tensor.index_select(0, self.tokens)
        return internals.all_to_all(rows, self.send_counts, self.recv_counts, self.group)

    def end(self, rows: Tensor, back: bool) -> Tensor:
        rows = internals.wait_for(rows)
        if back:
            rows = _sum_by_token(rows, self.by_token, self.starts)
        return rows


class AllGather(NamedTuple):
    """Sends every token to every rank, padded with zeros to the ``longest`` batch."""

    group: str
    ranks: int
    tokens: int
    longest: int

    def begin(self, tensor: Tensor, back: bool) -> Tensor:
        if back:
            return internals.reduce_scatter(tensor, self.ranks, self.group)
        return internals.all_gather(resized(tensor, self.longest), self.ranks, self.group)

    def end(self, rows: Tensor, back: bool) -> Tensor:
        rows = internals.wait_for(rows)
        return resized(rows, self.tokens) if back else rows


class Slices(NamedTuple):
    """Ranks with the same tokens each take a slice, of which the last can end in zeros.

    Going back gathers. Every rank has the same gradient of the whole, so nothing is summed.
    """

    group: str
    ranks: int
    rank: int
    tokens: int

    def begin(self, tensor: Tensor, back: bool) -> Tensor:
        if back:
            return internals.all_gather(tensor, self.ranks, self.group)
        step = (self.tokens + self.ranks - 1) // self.ranks
        return resized(tensor, step * self.ranks)[self.rank * step : (self.rank + 1) * step].clone()

    def end(self, rows: Tensor, back: bool) -> Tensor:
        return resized(internals.wait_for(rows), self.tokens) if back else rows


class InFp8(NamedTuple):
    """Sends rows towards the experts in FP8, to which these would round them anyway.

    Those are the tokens in forward, and the output's gradient in backward. Sums come back wide.
    """

    inner: "Exchange"
    dtype: torch.dtype

    def begin(self, tensor: Tensor, back: bool) -> Tensor:
        return self.inner.begin(tensor if back else fp8.to_bytes(tensor), back)

    def end(self, rows: Tensor, back: bool) -> Tensor:
        rows = self.inner.end(rows, back)
        return rows if back else fp8.from_bytes(rows, self.dtype)


Exchange = AllToAll | AllGather | Slices | InFp8


def all_to_all_of(
    group: str, wanted: Tensor, send_counts: list[int], recv_counts: list[int]
) -> AllToAll:
    """The exchange that sends a token to each rank that ``wanted[tokens, ranks]`` names."""
    return AllToAll(group, send_counts, recv_counts, *_sent_rows(wanted, sum(send_counts)))


def resized(rows: Tensor, count: int) -> Tensor:
    """The first ``count`` rows, or all of them and then zeros."""
    if not torch.compiler.is_compiling():
        missing = count - len(rows)
        return functional.pad(rows, (0, 0, 0, missing)) if missing > 0 else rows[:count]
    result: Tensor = _resized(rows, count)
    return result


class Transfer(NamedTuple):
    """A move under way. Autograd sees only the placeholder, and so cannot read early."""

    placeholder: Tensor
    state: "_State | None"


def start(tensor: Tensor, exchange: Exchange, back: bool) -> Transfer:
    """Begin a move. Backward begins the opposite one at ``wait``, and waits for it here.

    Autograd runs nodes in the reverse of their order of creation. So whatever runs between the
    two calls hides the communication in both passes, in the same order on every rank. In a
    compiled graph that order is the compiler's to choose.
    """
    if torch.compiler.is_compiling():
        return Transfer(_Move.apply(tensor, exchange, back), None)  # type: ignore[no-untyped-call]
    state = _State(exchange, back)
    return Transfer(_Start.apply(tensor, state), state)  # type: ignore[no-untyped-call]


def wait(transfer: Transfer) -> Tensor:
    """The result of ``start``."""
    if transfer.state is None:
        return transfer.placeholder
    result: Tensor = _Wait.apply(*transfer)  # type: ignore[no-untyped-call]
    return result


class _State:
    def __init__(self, exchange: Exchange, back: bool) -> None:
        self.exchange, self.back = exchange, back
        self.pending: list[Tensor] = []

    def __del__(self) -> None:
        # A recomputation stops once it has what it needs, and torch keeps what nobody waits for.
        for tensor in self.pending:
            internals.abandon(tensor)


class _Start(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, state: _State) -> Tensor:
        ctx.state = state
        state.pending.append(state.exchange.begin(tensor.detach(), state.back))
        return tensor.new_empty(0)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, None]:
        return ctx.state.exchange.end(ctx.state.pending.pop(), not ctx.state.back), None


class _Wait(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, placeholder: Tensor, state: _State) -> Tensor:
        ctx.state = state
        return state.exchange.end(state.pending.pop(), state.back).detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        ctx.state.pending.append(ctx.state.exchange.begin(grad, not ctx.state.back))
        return grad.new_empty(0), None


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, exchange: Exchange, back: bool) -> Tensor:
        ctx.exchange, ctx.back = exchange, back
        plain = exchange.inner if isinstance(exchange, InFp8) else exchange
        if isinstance(plain, (AllGather, Slices)):
            for size in plain[1:]:  # Dynamo loses a size that only backward uses.
                internals.assume(size >= 0)
        return exchange.end(exchange.begin(tensor, back), back)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.exchange.end(ctx.exchange.begin(grad, not ctx.back), not ctx.back), None, None


# Operators, so that the compiler need not reason about sizes that only the exchange reveals.


@torch.library.custom_op("moe_torch::sent_rows", mutates_args=())
def _sent_rows(wanted: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    # The size is known, so the host does not wait.
    tokens = torch.nonzero_static(wanted.T, size=count)[:, 1].clone(
        memory_format=torch.contiguous_format
    )
    copies = wanted.sum(1)
    return tokens, tokens.argsort(stable=True), copies.cumsum(0) - copies


@torch.library.custom_op("moe_torch::sum_by_token", mutates_args=())
def _sum_by_token(rows: Tensor, by_token: Tensor, starts: Tensor) -> Tensor:
    if not rows.numel():
        return rows.new_zeros(len(starts), rows.shape[1])
    # One kernel that gathers, and sums in fp32 in a fixed order.
    return functional.embedding_bag(by_token, rows, starts, mode="sum")


@torch.library.custom_op("moe_torch::resized", mutates_args=())
def _resized(rows: Tensor, count: int) -> Tensor:
    result = rows.new_zeros(count, rows.shape[1])
    result[: len(rows)] = rows[:count]
    return result


@_sent_rows.register_fake
def _(wanted: Tensor, count: int) -> tuple[Tensor, ...]:
    return tuple(wanted.new_empty(n, dtype=torch.int64) for n in (count, count, wanted.shape[0]))


def _note_rows(ctx: Any, inputs: tuple[Tensor, int], output: Tensor) -> None:
    ctx.rows = inputs[0].shape[0]


_sum_by_token.register_fake(lambda rows, _, starts: rows.new_empty(starts.shape[0], rows.shape[1]))
_resized.register_fake(lambda rows, count: rows.new_empty(count, rows.shape[1]))
_resized.register_autograd(
    lambda ctx, grad: (_resized(grad, ctx.rows), None), setup_context=_note_rows
)
