"""Bringing a loss's gradient to the routers' auxiliary losses in that loss's own graph.

A ledger asks two things of a scale: whether the ledger is in its model, and whether its loss
depends on the running forward. Neither answer takes a walk over a whole model or graph.
"""

import bisect
import operator
import weakref
from collections.abc import Callable, Collection
from typing import Any

from torch import Tensor, nn
from torch.autograd.graph import Node

from moe_torch import internals

# These are the scales of the backward passes that are running. Only the engine keeps one alive, so
# a pass that fails leaves none behind. The engine has no storage that all of a pass's nodes share.
_running: dict[int, "weakref.ref[LossScale]"] = {}
_NUMBER = operator.itemgetter(0)


class LossScale:
    """The gradient of one result of ``with_aux_loss``, for one backward pass.

    Args:
        node: That result's node, whose backward is running.
        value: Its gradient.
        model: The model that it was given.
        find_ledgers: Searches the model, and gives each ledger that it returns its ``path``.
    """

    def __init__(
        self,
        node: Node,
        value: Tensor,
        model: nn.Module,
        find_ledgers: Callable[[nn.Module], Collection[nn.Module]],
    ) -> None:
        self.value, self.backward_pass = value, internals.backward_pass()
        self._model, self._find_ledgers = model, find_ledgers
        self._ledgers: Collection[nn.Module] | None = None
        self._seen, self._frontier = {node}, [(internals.creation_number(node), node)]
        # These are the scales of results that were computed from this one.
        self.outer = [
            s for s in _scales() if s.backward_pass == self.backward_pass and s.reaches(node)
        ]
        key = id(self)
        _running[key] = weakref.ref(self, lambda _: _running.pop(key, None))
        internals.after_backward(self._expire)

    def covers(self, ledger: Any) -> bool:
        """Whether a ledger belongs to the model."""
        if self._ledgers is None:
            if lies_in(ledger, self._model):
                return True
            self._ledgers = self._find_ledgers(self._model)
        return ledger in self._ledgers

    def reaches(self, target: Node) -> bool:
        """Whether the loss depends on a node. The search goes on from where the last one ended.

        It takes the oldest node that is younger than the target, and so follows the residual stream
        past whole sub-layers. Age is only a guide: a search that fails has tried every node.
        """
        seen, frontier, number = self._seen, self._frontier, internals.creation_number(target)
        while frontier and target not in seen:
            place = min(bisect.bisect_left(frontier, number, key=_NUMBER), len(frontier) - 1)
            for entry in internals.earlier_nodes(frontier.pop(place)[1]):
                if entry[1] not in seen:
                    seen.add(entry[1])
                    bisect.insort(frontier, entry, key=_NUMBER)
        return target in seen

    def _expire(self) -> None:
        _running.pop(id(self), None)


def lies_in(ledger: Any, model: nn.Module) -> bool:
    """Whether a ledger's ``path`` still leads to it from ``model``."""
    return internals.descendant(model, ledger.path) is ledger


def running_scale(ledger: nn.Module, node: Node | None) -> Tensor | None:
    """From inside a router's backward, the sum of the scales that reach it, if any do.

    ``node`` is the ledger's own. A compiled graph hides that, and a reentrant checkpoint runs it in
    a pass of its own; the node of that graph or checkpoint then stands for it.
    """
    scales, this_pass = _scales(), internals.backward_pass()
    own = [scale for scale in scales if scale.backward_pass == this_pass]
    if node is None and own:
        node = internals.running_nodes()[0].owner
    if node is not None and (total := _total(own, ledger, node)) is not None:
        return total
    others = [scale for scale in scales if scale.backward_pass != this_pass]
    for run in internals.running_nodes()[1:] if others else ():
        if (total := _total(others, ledger, run.owner)) is not None:
            return total
    return None


def _total(candidates: list[LossScale], ledger: nn.Module, node: Node) -> Tensor | None:
    scales = [scale for scale in candidates if scale.covers(ledger) and scale.reaches(node)]
    if len(scales) < 2:
        return scales[0].value if scales else None
    # Where one call of with_aux_loss is inside another, the inner gradient includes the outer.
    values = [s.value for s in scales if not any(s in inner.outer for inner in scales)]
    return sum((value.to(values[0].device) for value in values[1:]), values[0])


def _scales() -> list[LossScale]:
    # Another thread's pass can change the dictionary while a loop reads it.
    return [scale for reference in tuple(_running.values()) if (scale := reference()) is not None]
