"""The invariants of a function that runs the experts, ``fn(x, routing, w_in, w_out) -> y``."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import torch
from hypothesis import strategies as st
from torch import Tensor
from torch.nn.functional import silu

from moe_core import checks
from moe_core.routing import Routing
from moe_core.testing import strategies
from moe_core.testing.formula import Formula
from moe_core.testing.trial import (
    Trial,
    check_callable,
    checked_output,
    wide,
)

INVARIANTS = (
    "inputs_unchanged",
    "unrouted_is_zero",
    "repeatable",
    "independent_tokens",
    "values",
    "gradients",
)


def check_experts(
    fn: Callable[[Tensor, Routing, Tensor, Tensor], Tensor],
    *,
    activation: Callable[[Tensor], Tensor] = silu,
    gated: bool = True,
    num_experts: int | None = None,
    k: int | None = None,
    hidden_size: int | None = None,
    intermediate_size: int | None = None,
    dtypes: Sequence[torch.dtype] = strategies.DTYPES,
    device: torch.types.Device = "cpu",
    empty_slots: bool = True,
    skip: Collection[str] = (),
    tolerance: float | None = None,
    max_examples: int = 100,
) -> None:
    """Test ``fn(x[T, H], routing, w_in, w_out[E, H, I]) -> y[T, H]`` against fp64 arithmetic.

    The invariants are:

    - ``unrouted_is_zero``: A token with no expert gives zeros.
    - ``repeatable``: A second call gives the same bits.
    - ``independent_tokens``: A token gives the same result among other neighbours.
    - ``values``, ``gradients``: The output, and the gradients of all four inputs, equal fp64's.

    Args:
        fn: Sums ``weight * w_out[e] @ act(w_in[e] @ x)`` over each token's slots.
        activation: The elementwise function that ``fn`` applies.
        gated: ``w_in`` is ``[E, 2 * I, H]``, gate half first, and not ``[E, I, H]``.
        num_experts: Fixes E.
        k: Fixes k.
        hidden_size: Fixes H.
        intermediate_size: Fixes I.
        dtypes: Of ``x``, ``w_in`` and ``w_out``. The routing's weights are fp32.
        device: Of the inputs.
        empty_slots: Include slots of index -1.
        skip: Invariants that ``fn`` does not promise. Atomic sums are not ``repeatable``.
        tolerance: As in ``check_router``, for the dtype of ``x``. TF32 needs about 0.01.
        max_examples: Inputs to try.

    Example:
        >>> def dense(x, routing, w_in, w_out):
        ...     a = torch.einsum("tkih,th->tki", w_in[routing.indices], x).relu()
        ...     return torch.einsum("tkhi,tki,tk->th", w_out[routing.indices], a, routing.weights)
        >>> options = {"activation": torch.relu, "gated": False, "dtypes": [torch.float32]}
        >>> check_experts(dense, max_examples=20, **options)
    """
    __tracebackhide__ = True
    check_callable("fn", fn)
    check_callable("activation", activation)
    strategies.check_sizes(None, num_experts, k, dtypes)
    for name, size in (("hidden_size", hidden_size), ("intermediate_size", intermediate_size)):
        if size is not None:
            checks.check_int(name, size)
    routings = strategies.routings(None, num_experts, k, device=device, empty_slots=empty_slots)
    trial = Trial(INVARIANTS, skip, tolerance)

    @st.composite
    def cases(draw: st.DrawFn) -> dict[str, Any]:
        routing, experts = draw(routings)
        hidden = hidden_size or draw(st.integers(1, 20))
        width = intermediate_size or draw(st.integers(1, 20))
        dtype, rng = draw(st.sampled_from(dtypes)), draw(strategies.GENERATORS)

        def normal(*shape: int, fan_in: int) -> Tensor:
            return torch.from_numpy(rng.normal(0, fan_in**-0.5, shape)).to(dtype).to(device)

        return {
            "x": normal(len(routing.indices), hidden, fan_in=1),
            **routing._asdict(),
            "w_in": normal(experts, width * (2 if gated else 1), hidden, fan_in=hidden),
            "w_out": normal(experts, hidden, width, fan_in=width),
        }

    def run(indices: Tensor, x: Tensor, weights: Tensor, w_in: Tensor, w_out: Tensor) -> Tensor:
        y = trial.call(fn, x, Routing(weights, indices), w_in, w_out)
        return checked_output("y", y, x.shape)

    def test(indices: Tensor, **inputs: Tensor) -> None:
        x, weights, w_in, w_out = inputs.values()
        wanted = "gradients" in trial.active
        leaves = {name: t.clone().requires_grad_(wanted) for name, t in inputs.items()}
        y, filled = run(indices, **leaves), indices.cpu() >= 0
        formula = Formula(trial, partial(_every_expert, indices.cpu(), activation, gated), leaves)

        zero = filled.any(1, keepdim=True) | (wide(y) == 0)
        trial.expect("unrouted_is_zero", zero, "token {} has no expert", y=y)
        if "repeatable" in trial.active:
            first, then = wide(y), wide(run(indices, **leaves))
            fault = "token {} differs in a second call"
            trial.expect("repeatable", (first == then) | first.isnan(), fault, first=y, then=then)
        if "independent_tokens" in trial.active and len(x) > 1 and y.isfinite().all():
            others = run(indices[1:].flip(0), x[1:].flip(0), weights[1:].flip(0), w_in, w_out)
            got, fault = torch.cat([y[:1], others.flip(0)]), "the other tokens change token {}"
            formula.expect_output("independent_tokens", got, fault, instead=y)
        formula.expect_output("values", y, "token {} is wrong")
        formula.expect_gradients(y, filled)

    trial.search(cases(), test, max_examples)


def _every_expert(
    indices: Tensor, activation: Callable[[Tensor], Tensor], gated: bool, *inputs: Tensor
) -> Tensor:
    """Run every expert on every token, so that nothing is sorted, and weigh the results."""
    x, weights, w_in, w_out = inputs
    h = torch.einsum("eih,th->tei", w_in, x)
    width = w_out.shape[-1]
    a = activation(h[..., :width]) * h[..., width:] if gated else activation(h)
    shares = ((indices[..., None] == torch.arange(len(w_in))) * weights[..., None]).sum(1)
    return torch.einsum("ehi,tei->th", w_out, a * shares[..., None])
