"""``moe_core.route`` on the chosen backend: Triton chooses and weighs in one launch."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from moe_core import Routing, checks, route
from moe_core.routing import check_bias, forbid_padding
from moe_core.scores import log_scores, softmax_or_zero
from moe_torch import internals
from moe_torch.ops.selection import (
    MOST_FUSED_EXPERTS,
    router_kernels,
    runs_triton,
    select_backend,
    wants_triton,
)
from moe_torch.ops.tensors import no_autocast


def route_logits(
    logits: Tensor,
    k: int,
    *,
    backend: str,
    score: str = "softmax",
    normalize: bool | None = None,
    scale: float = 1.0,
    bias: Tensor | None = None,
    groups: tuple[int, int] | None = None,
    group_score: str = "top2_sum",
    mask: Tensor | None = None,
) -> Routing:
    """Route as ``moe_core.route`` does, with options that are known to suit ``logits[..., E]``.

    Every backend makes the same choices. Their weights agree up to fp32 rounding.
    """
    fits = logits.dtype != torch.float64 and logits.shape[-1] <= MOST_FUSED_EXPERTS
    if not (fits and wants_triton(backend, logits.device)) or internals.in_forward_mode():
        options: dict[str, Any] = {"bias": bias, "groups": groups, "group_score": group_score}
        return route(logits, k, score=score, normalize=normalize, scale=scale, mask=mask, **options)
    if logits.dtype != torch.float32:
        logits = checks.checked_logits(logits)
    if bias is not None:
        check_bias(bias, logits)
        bias = bias.detach()
    normalize = k > 1 if normalize is None else bool(normalize)
    inputs = (logits, bias, mask, k, score, normalize, *(groups or (0, 0)), group_score, backend)
    if not internals.is_plain(logits, bias, mask):
        weights, indices = _top_k(*inputs)
    elif logits.requires_grad and torch.is_grad_enabled():
        weights, indices = _TopK.apply(*inputs)  # type: ignore[no-untyped-call]
    else:
        weights, indices = _choose(*inputs)
    return Routing(weights if scale == 1 else weights * scale, indices)


def _choose(
    logits: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    k: int,
    score: str,
    normalize: bool,
    num_groups: int,
    top_groups: int,
    group_score: str,
    backend: str,
) -> tuple[Tensor, Tensor]:
    groups = (num_groups, top_groups) if num_groups else None
    if (kernels := router_kernels(backend, logits.device, logits.dtype)) is not None:
        return kernels.top_k(logits, k, score, normalize, bias, groups, group_score, mask)  # type: ignore[no-any-return]
    # A GPU has no Triton. That is an error unless the backend is "auto".
    select_backend(backend, logits.device, logits.dtype)
    options: dict[str, Any] = {"bias": bias, "groups": groups, "group_score": group_score}
    with no_autocast(logits):
        weights, indices = route(logits, k, score=score, normalize=normalize, mask=mask, **options)
    dense = torch.contiguous_format
    return weights.clone(memory_format=dense), indices.clone(memory_format=dense)


_top_k = torch.library.custom_op("moe_torch::top_k", _choose, mutates_args=())


@_top_k.register_fake
def _(logits: Tensor, bias: Any, mask: Any, k: int, *_: Any) -> tuple[Tensor, Tensor]:
    shape = (*logits.shape[:-1], k)
    return logits.new_empty(shape), logits.new_empty(shape, dtype=torch.int64)


def _run_backward(
    grad: Tensor,
    weights: Tensor,
    indices: Tensor,
    logits: Tensor | None,
    mask: Tensor | None,
    num_experts: int,
    score: str,
    normalize: bool,
) -> Tensor:
    kernels = router_kernels("triton", grad.device, grad.dtype)
    options = (num_experts, score, normalize)
    found: Tensor = kernels.differentiate_top_k(grad, (weights, indices), logits, mask, *options)
    return found


_top_k_backward = torch.library.custom_op(
    "moe_torch::top_k_backward", _run_backward, mutates_args=()
)
_top_k_backward.register_fake(lambda grad, *rest: grad.new_empty(*grad.shape[:-1], rest[4]))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    logits, _, mask, _, ctx.score, ctx.normalize = inputs[:6]
    ctx.shape, ctx.backend = logits.shape, inputs[-1]
    ctx.set_materialize_grads(False)  # Zeros for the indices would be a launch.
    needs_logits = ctx.score != "softmax" or not ctx.normalize
    ctx.save_for_backward(logits if needs_logits else None, mask, *output)


def _differentiate(ctx: Any, grad: Tensor | None, _: Any) -> tuple[Tensor | None, ...]:
    if grad is None:
        return (None,) * 10
    logits, mask, weights, indices = ctx.saved_tensors
    is_plain = internals.is_plain(grad, logits, weights)
    is_traced = not is_plain and (torch.compiler.is_compiling() or checks.in_transform(grad))
    if not (is_traced or torch.is_grad_enabled()) and runs_triton(
        ctx.backend, grad.device, grad.dtype
    ):
        run = _run_backward if is_plain else _top_k_backward
        options = (ctx.shape[-1], ctx.score, ctx.normalize)
        return run(grad, weights, indices, logits, mask, *options), *[None] * 9
    # The compiler fuses these torch operations, and they have derivatives of their own.
    empty, columns = indices < 0, indices.clamp(min=0)
    # A weight is the exponential of a log score, less that of the scores' sum where it has one.
    d_logs = grad.masked_fill(empty, 0) * weights
    if ctx.normalize:
        d_logs = torch.addcmul(d_logs, weights, d_logs.sum(-1, keepdim=True), value=-1)
    if ctx.score != "softmax":
        d_logs = d_logs * _log_slope(logits.gather(-1, columns).masked_fill(empty, 0), ctx.score)
    d_logits = grad.new_zeros(ctx.shape).scatter_add(-1, columns, d_logs.masked_fill(empty, 0))
    if ctx.score == "softmax" and not ctx.normalize:
        shares = softmax_or_zero(forbid_padding(logits, mask))
        d_logits = torch.addcmul(d_logits, shares, d_logs.sum(-1, keepdim=True), value=-1)
    return d_logits, *[None] * 9


def _log_slope(logits: Tensor, score: str) -> Tensor:
    """The derivative of ``log_scores``."""
    if score == "sigmoid":
        return torch.sigmoid(-logits)
    return (logsigmoid(logits) - 2 * log_scores(logits, score)).exp() / 2


class _TopK(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor]:
        output = _choose(*inputs)
        _save(ctx, inputs, output)
        return output

    backward = staticmethod(_differentiate)


_top_k.register_autograd(_differentiate, setup_context=_save)
