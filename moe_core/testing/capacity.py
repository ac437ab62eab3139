"""The invariants of a capacity rule, ``fn(routing, num_experts, capacity) -> routing``."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from hypothesis import strategies as st
from torch import Tensor

from moe_core import checks, reference
from moe_core.routing import Routing
from moe_core.testing import strategies
from moe_core.testing.trial import (
    Trial,
    check_callable,
    checked_routing,
    cotangent_like,
    gradients,
    wide,
)

INVARIANTS = (
    "inputs_unchanged",
    "slots_in_place",
    "capacity_respected",
    "no_needless_drop",
    "priority",
    "dropped_weigh_nothing",
    "weights_kept",
    "gradients",
)


def check_capacity_rule(
    fn: Callable[[Routing, int, int], tuple[Tensor, Tensor]],
    *,
    num_experts: int | None = None,
    k: int | None = None,
    device: torch.types.Device = "cpu",
    priority: str | None = None,
    empty_slots: bool = True,
    skip: Collection[str] = (),
    tolerance: float | None = None,
    max_examples: int = 200,
) -> None:
    """Test ``fn(routing, num_experts, capacity) -> (weights, indices)``, like ``apply_capacity``.

    The invariants are:

    - ``slots_in_place``: A slot keeps its expert, or becomes -1.
    - ``capacity_respected``, ``no_needless_drop``: No expert exceeds its room, or drops with room
      left.
    - ``priority``: The right slots stay.
    - ``dropped_weigh_nothing``: An empty slot has weight 0.
    - ``weights_kept``, ``gradients``: The other weights and their gradients pass unchanged. A rule
      that renormalises skips both.

    Args:
        fn: The rule. A dropped slot has index -1 and weight 0.
        num_experts: Fixes E.
        k: Fixes k.
        device: Of the routing.
        priority: Who must stay: ``"position"`` or ``"weight"``, as in ``apply_capacity``, but
            equal weights may go either way. Default: anyone.
        empty_slots: Include slots that are empty already.
        skip: Invariants that ``fn`` does not promise.
        tolerance: As in ``check_router``.
        max_examples: Inputs to try.

    Example:
        >>> from moe_core import apply_capacity
        >>> check_capacity_rule(apply_capacity, priority="position", max_examples=20)
    """
    __tracebackhide__ = True
    check_callable("fn", fn)
    checks.check_option("priority", priority, (None, "position", "weight"))
    routings = strategies.routings(None, num_experts, k, device=device, empty_slots=empty_slots)
    trial = Trial(INVARIANTS, skip, tolerance)

    @st.composite
    def cases(draw: st.DrawFn) -> dict[str, Any]:
        routing, experts = draw(routings)
        capacity = draw(st.integers(0, len(routing.indices) + 1))
        return {**routing._asdict(), "num_experts": experts, "capacity": capacity}

    def test(weights: Tensor, indices: Tensor, num_experts: int, capacity: int) -> None:
        leaf = weights.clone().requires_grad_("gradients" in trial.active)
        result = trial.call(fn, Routing(leaf, indices), num_experts, capacity)
        new_weights, after = checked_routing(result, indices.shape)
        weights, indices, kept = wide(weights), indices.cpu(), after >= 0

        in_place = (after == indices) | (after == -1)
        fault = "token {} has a slot that changed its expert"
        trial.expect("slots_in_place", in_place, fault, before=indices, after=after)
        asked, left = (
            torch.from_numpy(reference.expert_counts(i.numpy(), num_experts))
            for i in (indices, after)
        )
        trial.expect("capacity_respected", left <= capacity, "expert {} overflows", slots=left)
        full = left >= asked.clamp(max=capacity)
        trial.expect("no_needless_drop", full, "expert {} has room", asked=asked, kept=left)
        if priority is not None:
            _check_priority(trial, priority, Routing(weights, indices), kept)

        fault = "token {} has an empty slot with a weight"
        weightless = kept | (wide(new_weights) == 0)
        trial.expect("dropped_weigh_nothing", weightless, fault, weights=new_weights, indices=after)
        dtype, fault = new_weights.dtype, "token {}'s remaining weights changed"
        trial.expect_close("weights_kept", wide(new_weights) * kept, weights * kept, dtype, fault)
        if "gradients" in trial.active:
            cotangent = cotangent_like(weights) * (indices >= 0)
            (got,) = gradients(new_weights, cotangent, leaf)
            fault = "token {}'s weights get a wrong gradient"
            trial.expect_close("gradients", got, cotangent * kept, dtype, fault)

    trial.search(cases(), test, max_examples)


def _check_priority(trial: Trial, priority: str, routing: Routing, kept: Tensor) -> None:
    """No slot may be dropped while its expert keeps one with a weaker claim."""
    claims, indices = routing
    if priority == "position":
        claims = -torch.arange(claims.numel()).double().reshape(claims.T.shape).T
    fine = torch.ones_like(kept)
    for expert in indices[kept].unique():
        own = indices == expert
        fine &= ~(own & ~kept & (claims > claims[own & kept].min()))
    fault = f"token {{}} is dropped for one that ranks lower by {priority}"
    trial.expect("priority", fine, fault, indices=indices, kept=kept.long())
