"""The invariants of a pair of functions that move rows to expert order and back."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from hypothesis import strategies as st
from torch import Tensor

from moe_core import checks
from moe_core.testing import strategies
from moe_core.testing.formula import Formula
from moe_core.testing.trial import (
    Trial,
    Violation,
    check_callable,
    checked_output,
    checked_pair,
    running,
    wide,
)

INVARIANTS = ("inputs_unchanged", "tokens_conserved", "expert_order", "weighted_sum", "gradients")


def check_permutation(
    permute: Callable[[Tensor, Tensor, int], tuple[Tensor, Any]],
    combine: Callable[[Tensor, Any, Tensor], Tensor],
    *,
    num_experts: int | None = None,
    k: int | None = None,
    hidden_size: int | None = None,
    dtypes: Sequence[torch.dtype] = strategies.DTYPES,
    device: torch.types.Device = "cpu",
    empty_slots: bool = True,
    skip: Collection[str] = (),
    tolerance: float | None = None,
    max_examples: int = 200,
) -> None:
    """Test that a pair loses no token, duplicates none, and gives each its own experts' rows.

    The invariants are:

    - ``tokens_conserved``: There is one exact copy of a token for each of its slots.
    - ``expert_order``: Expert 0's rows come first, and so on. The order within an expert is free.
    - ``weighted_sum``, ``gradients``: Each token gets its own experts' rows times its weights.
      These two mean little unless the rows are in expert order.

    Args:
        permute: ``(x[T, H], indices[T, k], num_experts) -> (rows[..., H], state)``. Rows of zeros
            are padding, and may lie anywhere.
        combine: ``(rows, state, weights[T, k]) -> y[T, H]``.
        num_experts: Fixes E.
        k: Fixes k.
        hidden_size: Fixes H.
        dtypes: Of ``x``. The weights are fp32.
        device: Of the inputs.
        empty_slots: Include slots of index -1.
        skip: Invariants that the pair does not promise.
        tolerance: As in ``check_router``, for the dtype of ``x``.
        max_examples: Inputs to try.

    Example:
        >>> import moe_core
        >>> def permute(x, indices, num_experts):
        ...     permutation = moe_core.sort_by_expert(indices, num_experts)
        ...     return moe_core.permute(x, permutation), permutation
        >>> check_permutation(permute, moe_core.combine, max_examples=20)
    """
    __tracebackhide__ = True
    check_callable("permute", permute)
    check_callable("combine", combine)
    strategies.check_sizes(None, num_experts, k, dtypes)
    if hidden_size is not None:
        checks.check_int("hidden_size", hidden_size)
    routings = strategies.routings(None, num_experts, k, device=device, empty_slots=empty_slots)
    trial = Trial(INVARIANTS, skip, tolerance)

    @st.composite
    def cases(draw: st.DrawFn) -> dict[str, Any]:
        routing, experts = draw(routings)
        shape = len(routing.indices), hidden_size or draw(st.integers(1, 9))
        x = torch.from_numpy(draw(strategies.GENERATORS).integers(-2, 3, shape) / 2)
        x[:, -1] = torch.arange(1, len(x) + 1) / 8  # Tells the tokens apart, in any dtype.
        x = x.to(draw(st.sampled_from(dtypes))).to(device)
        return {"x": x, **routing._asdict(), "num_experts": experts}

    def test(x: Tensor, weights: Tensor, indices: Tensor, num_experts: int) -> None:
        leaves = [t.clone().requires_grad_("gradients" in trial.active) for t in (x, weights)]
        result = trial.call(permute, leaves[0], indices, num_experts)
        rows, state = checked_pair(result, "rows, state")
        checked_output("rows", rows, (*getattr(rows, "shape", ())[:-1], x.shape[1]))
        indices = indices.cpu()
        owners = _owners(trial, wide(x), indices, wide(rows).reshape(-1, x.shape[1]))

        # Stand-ins for the experts, each with a gain of its own. Their bias reaches padding too.
        gains = _gain(owners).reshape(*rows.shape[:-1], 1).to(rows)
        with running("runs"):
            outputs = rows * gains + 1
        y = trial.call(lambda r, w: combine(r, state, w), outputs, leaves[1])
        checked_output("y", y, x.shape)

        def weighted_sum(x: Tensor, weights: Tensor) -> Tensor:
            slots = x[:, None] * _gain(indices)[..., None] + 1
            return (slots * (weights * (indices >= 0))[..., None]).sum(1)

        formula = Formula(trial, weighted_sum, {"x": leaves[0], "weights": leaves[1]})
        formula.expect_output("weighted_sum", y, "token {} is wrong")
        formula.expect_gradients(y, indices >= 0)

    trial.search(cases(), test, max_examples)


def _owners(trial: Trial, x: Tensor, indices: Tensor, rows: Tensor) -> Tensor:
    """Test the rows, and return the expert of each, or -1 for padding."""
    token_of = {tuple(row): token for token, row in enumerate(x.tolist())}
    real = (rows != 0).any(1)
    held = [token_of.get(tuple(row), -1) for row in rows[real].tolist()]
    if -1 in held and "tokens_conserved" in trial.active:
        raise Violation("tokens_conserved", "a row is neither a token nor zero")
    times = Counter(held)
    copies, slots = torch.tensor([times[token] for token in range(len(x))]), (indices >= 0).sum(1)
    fault = "token {} is lost or duplicated"
    trial.expect("tokens_conserved", copies == slots, fault, rows=copies, slots=slots)

    wanted = sorted((e, t) for t, row in enumerate(indices.tolist()) for e in row if e >= 0)
    experts = ([e for e, _ in wanted] + [-1] * len(held))[: len(held)]
    if "expert_order" in trial.active and sorted(zip(experts, held, strict=True)) != wanted:
        raise Violation("expert_order", f"the rows hold tokens {held} for experts {experts}")
    owners = torch.full((len(rows),), -1)
    owners[real] = torch.tensor(experts, dtype=torch.int64)
    return owners


def _gain(experts: Tensor) -> Tensor:
    return (experts % 7 + 1).double() / 4
