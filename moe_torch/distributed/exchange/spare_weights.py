"""Sending borrowed experts' weights out, and adding their gradients to the owner's.

Both transfers run while a rank works on its own experts. Every rank builds the same two autograd
nodes, whether or not it lends or borrows, so that all take part in backward in the same order.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from moe_core import Routing
from moe_torch import internals
from moe_torch.ops.mlp import run_experts
from moe_torch.ops.projection import Projection, flatten, unflatten
from moe_torch.ops.spec import Spec

Pair = tuple[Projection, Projection]


class LoanedExperts:
    """The ``Loans`` of one forward. The first chunk moves the weights for all."""

    def __init__(
        self, group: str, rank: int, held: int, borrowed: list[list[int]], slots: int
    ) -> None:
        self._held, self._slots = held, slots
        mine = [expert for expert in borrowed[rank] if expert >= 0]
        self.count, self._arrivals = len(mine), [sorted(mine).index(expert) for expert in mine]
        lent = [sorted(e % held for e in experts if e // held == rank) for experts in borrowed]
        self._transfer = _Transfer(
            group,
            [expert for experts in lent for expert in experts],
            [len(experts) for experts in lent],
            [sum(expert // held == owner for expert in mine) for owner in range(len(borrowed))],
        )
        self._own: Pair | None = None
        self._borrowed: Pair | None = None

    def run(
        self,
        x: Tensor,
        routing: Routing,
        up: Projection,
        down: Projection,
        spec: Spec,
        rows: int | None,
    ) -> Tensor:
        (weights, indices), held, (tensors, forms) = routing, self._held, flatten(up, down)
        if self._own is None:
            link, *own = _Lend.apply(self._transfer, *tensors)  # type: ignore[no-untyped-call]
            self._own = unflatten(own, forms)
        local = Routing(weights, indices.masked_fill(indices >= held, -1))
        y = run_experts(x, local, *self._own, spec, rows)
        if self._borrowed is None:
            y, *borrowed = _Borrow.apply(self._transfer, y, link)  # type: ignore[no-untyped-call]
            self._borrowed = unflatten(borrowed, forms)
        if not self.count:
            return y
        numbers = torch.tensor([-1, *self._arrivals], device=indices.device)
        spares = Routing(weights, numbers[(indices - held + 1).clamp(min=0)])
        return y + run_experts(
            x, spares, *self._borrowed, spec, min(self._slots, rows or self._slots)
        )


class _Transfer:
    """One all-to-all for each stacked tensor, as bytes, since no backend takes every dtype."""

    def __init__(
        self, group: str, lent: list[int], send_counts: list[int], recv_counts: list[int]
    ) -> None:
        self.group, self.lent, self.counts = group, lent, (send_counts, recv_counts)
        self.trained: list[bool] = []
        self._pending: list[tuple[Tensor, torch.dtype, torch.Size] | None] = []

    def __del__(self) -> None:
        for entry in filter(None, self._pending):  # A recomputation can stop early.
            internals.abandon(entry[0])

    def start(self, stacks: Sequence[Tensor | None], back: bool) -> None:
        send, recv = self.counts[:: -1 if back else 1]
        for stack in stacks:
            if stack is None:
                self._pending.append(None)
                continue
            data = stack.contiguous().flatten().view(torch.uint8)
            data = data.view(len(stack), stack.shape[1:].numel() * stack.element_size())
            result = internals.all_to_all(data, send, recv, self.group)
            self._pending.append((result, stack.dtype, stack.shape[1:]))

    def finish(self) -> list[Tensor | None]:
        pending, self._pending = self._pending, []
        return [
            e and internals.wait_for(e[0]).flatten().view(e[1]).view(len(e[0]), *e[2])
            for e in pending
        ]


class _Lend(torch.autograd.Function):
    """Returns a link to ``_Borrow``, and the stacks as they are."""

    @staticmethod
    def forward(ctx: Any, transfer: _Transfer, *stacks: Tensor | None) -> tuple[Any, ...]:
        ctx.transfer, transfer.trained = transfer, list(ctx.needs_input_grad[1:])
        transfer.start([None if s is None else s[transfer.lent] for s in stacks], False)
        same = [None if stack is None else stack.detach() for stack in stacks]
        _mark_frozen(ctx, same, transfer.trained)
        return torch.empty(0, device=next(s.device for s in same if s is not None)), *same

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, _: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        for grad, returned in zip(grads, ctx.transfer.finish(), strict=True):
            if grad is not None and returned is not None:
                # In place, as it is fresh from a product; and in turn, so that a run repeats.
                for expert, part in zip(ctx.transfer.lent, returned, strict=True):
                    grad[expert] += part
        return None, *grads


class _Borrow(torch.autograd.Function):
    """Returns ``y`` as it is, which keeps this node in every rank's graph, and the stacks."""

    @staticmethod
    def forward(ctx: Any, transfer: _Transfer, y: Tensor, link: Tensor) -> tuple[Any, ...]:
        stacks, ctx.transfer = transfer.finish(), transfer
        ctx.forms = [
            (s.shape, s.dtype) if s is not None and trained else None
            for s, trained in zip(stacks, transfer.trained, strict=True)
        ]
        ctx.save_for_backward(link)
        _mark_frozen(ctx, stacks, transfer.trained)
        return y.detach(), *stacks

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        # A checkpoint repeats its collectives at this read, if the borrowed experts made none.
        (link,) = ctx.saved_tensors
        if not internals.wanted_gradients(ctx)[2]:
            return None, dy, None
        stacks = [
            form and (dy.new_zeros(form[0], dtype=form[1]) if grad is None else grad)
            for grad, form in zip(grads, ctx.forms, strict=True)
        ]
        ctx.transfer.start(stacks, True)
        return None, dy, torch.empty_like(link)


def _mark_frozen(ctx: Any, stacks: Sequence[Tensor | None], trained: Sequence[bool]) -> None:
    pairs = zip(stacks, trained, strict=True)
    ctx.mark_non_differentiable(*(s for s, learns in pairs if s is not None and not learns))
    ctx.set_materialize_grads(False)
