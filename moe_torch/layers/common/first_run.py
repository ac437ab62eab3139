"""Telling code that runs again what it did the first time.

A checkpoint repeats a forward, and ``retain_graph`` a backward. What must not change between the
runs is kept on the checkpoint or the autograd node that repeats them, so it belongs to that one
forward, on any thread, and is freed with its graph. Within a run, calls are matched by their order.
"""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch

from moe_torch import internals

Value = TypeVar("Value")


@torch.compiler.disable  # type: ignore[untyped-decorator]
def as_in_first_run(key: Hashable, make: Callable[[], Value]) -> Value:
    """Return ``make()``; in a checkpoint's recomputation, what that gave in its forward."""
    if not internals.may_be_checkpointed():
        return make()
    run = internals.recomputation()
    earlier = () if run is None else internals.notes_of(run.owner).get(key, ())
    position = 0 if run is None else _next_position(run, key)
    value: Value = earlier[position] if position < len(earlier) else make()
    for owner in internals.open_checkpoints():
        if run is None or owner is not run.owner:
            internals.notes_of(owner).setdefault(key, []).append(value)
    return value


def backward_notes(key: Hashable) -> dict[str, Any]:
    """Storage that this point of backward finds again in each pass over the same graph."""
    running = internals.running_nodes()
    if not running:
        return {}
    # A reentrant checkpoint builds its inner nodes anew for each pass.
    outermost = running[-1]
    notes: dict[int, dict[str, Any]] = internals.notes_of(outermost.owner).setdefault(key, {})
    return notes.setdefault(_next_position(outermost, key), {})


def after_whole_backward(callback: Callable[[], None]) -> None:
    """From inside a Function's backward, run ``callback`` when the user's own pass ends."""
    running = internals.running_nodes()
    if len(running) < 2:
        internals.after_backward(callback)
        return

    def queue(*_: Any) -> None:
        handle.remove()
        internals.after_backward(callback)

    # This pass is a reentrant checkpoint's. The node after that checkpoint runs in the user's.
    following = next(node for node, _ in running[-1].owner.next_functions if node is not None)
    handle = following.register_prehook(queue)


def _next_position(run: internals.Run, key: Hashable) -> int:
    positions = run.notes
    position: int = positions.get(key, 0)
    positions[key] = position + 1
    return position
