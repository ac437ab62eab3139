"""A microbatch's counts and its balance and z losses, in three launches with their gradient."""

from typing import Any

import torch
from torch import Tensor

import moe_core
from moe_core import checks
from moe_torch import internals
from moe_torch.ops.selection import MOST_FUSED_EXPERTS, router_kernels, runs_triton


def suits(logits: Tensor, backend: str) -> bool:
    """Whether the kernels take these logits. A compiler fuses ``moe_core``'s own operations."""
    if torch.compiler.is_compiling() or not runs_triton(backend, logits.device, logits.dtype):
        return False
    fits = logits.dtype == torch.float32 and logits.shape[-1] <= MOST_FUSED_EXPERTS
    return fits and not (internals.in_forward_mode() or checks.in_transform(logits))


def measure_routing(
    logits: Tensor,
    mask: Tensor | None,
    chosen: Tensor,
    kept: Tensor | None,
    score: str,
    balance_coef: float | None,
    z_coef: float | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The weighted loss, a ``Tally``'s slots and losses, and what backward needs.

    ``kept`` is None if it equals ``chosen``, and a coefficient if its loss is off.
    """
    run: Any = _Measure.apply if internals.is_plain(logits, mask, chosen) else _operator
    return run(logits, mask, chosen, kept, score, balance_coef, z_coef)  # type: ignore[no-any-return]


def _measure(logits: Tensor, *rest: Any) -> Any:
    return router_kernels("triton", logits.device, logits.dtype).measure(logits, *rest)


def _run_backward(grad: Tensor, *rest: Any) -> Any:
    return router_kernels("triton", grad.device, grad.dtype).differentiate_losses(grad, *rest)


_operator = torch.library.custom_op(
    "moe_torch::measure_routing",
    _measure,
    mutates_args=(),
    schema="(Tensor logits, Tensor? mask, Tensor chosen, Tensor? kept, str score, "
    "float? balance_coef, float? z_coef) -> (Tensor, Tensor, Tensor, Tensor)",
)
_backward = torch.library.custom_op(
    "moe_torch::measure_routing_backward",
    _run_backward,
    mutates_args=(),
    schema="(Tensor grad, Tensor logits, Tensor? mask, Tensor slopes, str score, bool balance, "
    "bool z) -> Tensor",
)


@_operator.register_fake
def _(logits: Tensor, *_: Any) -> tuple[Tensor, ...]:
    empty, experts = logits.new_empty, logits.shape[-1]
    return empty(()), empty(4, experts, dtype=torch.int64), empty(3), empty(experts + 1)


_backward.register_fake(lambda grad, logits, *_: logits.new_empty(logits.shape))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    logits, mask, chosen, _, *ctx.options = inputs
    ctx.save_for_backward(logits, mask, chosen, output[3])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grad: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
    (logits, mask, chosen, slopes), (score, balance, z) = ctx.saved_tensors, ctx.options
    if grad is None:
        return (None,) * 7
    if not torch.is_grad_enabled():
        run = _run_backward if internals.is_plain(grad, logits) else _backward
        found = run(grad, logits, mask, slopes, score, balance is not None, z is not None)
        return found, *[None] * 6
    # The kernel's result has no derivative of its own.
    loss = moe_core.balance_loss(logits, chosen, score=score, mask=mask) * (balance or 0)
    loss = loss + moe_core.z_loss(logits, mask=mask) * (z or 0)
    return *torch.autograd.grad(loss, logits, grad, create_graph=True), *[None] * 6


class _Measure(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Any:
        output = _measure(*inputs)
        _save(ctx, inputs, output)
        return output

    backward = staticmethod(_differentiate)


_operator.register_autograd(_differentiate, setup_context=_save)
