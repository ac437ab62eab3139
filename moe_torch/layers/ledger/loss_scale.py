"""Bringing a loss's gradient to the routers' auxiliary losses in that loss's own graph."""

import weakref
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node

from moe_torch import internals


class LossScale:
    """The gradient of one result of ``with_aux_loss``, for one backward pass.

    It is noted on every Function that the loss depends on. One of those is the router's own, or
    the compiled graph or reentrant checkpoint that hides it.
    """

    def __init__(self, node: Node, value: Tensor, ledgers: frozenset[int]) -> None:
        self.value, self.ledgers = value, ledgers
        self.outer = _scales_on(node)  # Of results that were computed from this one.
        reference = weakref.ref(self)
        for function in _functions_before(node):
            live = [weakref.ref(scale) for scale in _scales_on(function)]
            internals.notes_of(function)[LossScale] = [*live, reference]
        # The engine holds the only strong reference, so a pass that fails leaves no scale behind.
        internals.after_backward(self._expire)

    def _expire(self) -> None:
        self.ledgers = frozenset()


def running_scale(ledger: int) -> Tensor | None:
    """From inside a router's backward, the sum of the scales that reach it, if any do."""
    for run in internals.running_nodes():
        scales = [scale for scale in _scales_on(run.owner) if ledger in scale.ledgers]
        # Where one call of with_aux_loss is inside another, the inner gradient includes the outer.
        values = [s.value for s in scales if not any(s in inner.outer for inner in scales)]
        if values:
            return sum((value.to(values[0].device) for value in values[1:]), values[0])
    return None


def _scales_on(node: Any) -> list[LossScale]:
    references = internals.notes_of(node).get(LossScale, ())
    return [scale for reference in references if (scale := reference()) is not None]


def _functions_before(start: Node) -> Iterator[Node]:
    seen, pending = {start}, [start]
    while pending:
        for node, _ in pending.pop().next_functions:
            if node is not None and node not in seen:
                seen.add(node)
                pending.append(node)
                if isinstance(node, BackwardCFunction):
                    yield node
