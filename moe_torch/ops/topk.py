"""``moe_core.route`` on the chosen backend: Triton chooses and weighs in one launch."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from moe_core import Routing, checks, route
from moe_core.routing import check_bias, check_route_options, forbid_padding
from moe_core.scores import log_scores, softmax_or_zero
from moe_torch import internals
from moe_torch.ops import torch_backend
from moe_torch.ops.selection import MOST_FUSED_EXPERTS, runs_triton, select_backend, wants_triton
from moe_torch.ops.tensors import no_autocast


def route_logits(logits: Tensor, k: int, *, backend: str, **options: Any) -> Routing:
    """Route as ``moe_core.route(logits, k, **options)`` does.

    Every backend makes the same choices. Their weights agree up to fp32 rounding.
    """
    if not wants_triton(backend, logits.device):
        return route(logits, k, **options)
    logits = checks.checked_logits(logits)
    replayed = options.pop("indices", None)
    fits = logits.dtype == torch.float32 and logits.shape[-1] <= MOST_FUSED_EXPERTS
    if replayed is not None or not fits or internals.in_forward_mode():
        return route(logits, k, indices=replayed, **options)
    return _route_fused(logits, k, backend, **options)


def _route_fused(
    logits: Tensor,
    k: int,
    backend: str,
    *,
    score: str = "softmax",
    normalize: bool | None = None,
    scale: float = 1.0,
    bias: Tensor | None = None,
    groups: tuple[int, int] | None = None,
    group_score: str = "top2_sum",
    mask: Tensor | None = None,
) -> Routing:
    check_route_options(logits.shape[-1], k, score, normalize, scale, groups, group_score)
    check_bias(bias, logits)
    bias = None if bias is None else bias.detach()
    if mask is not None:
        mask = checks.checked_mask(mask, "logits", logits)
    normalize = k > 1 if normalize is None else bool(normalize)
    num_groups, top_groups = groups or (0, 0)
    weights, indices = _top_k(
        logits, bias, mask, k, score, normalize, num_groups, top_groups, group_score, backend
    )
    return Routing(weights if scale == 1 else weights * scale, indices)


@torch.library.custom_op("moe_torch::top_k", mutates_args=())
def _top_k(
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
    options: dict[str, Any] = {"score": score, "normalize": normalize, "group_score": group_score}
    options.update(bias=bias, groups=groups, mask=mask)
    with no_autocast(logits):
        if select_backend(backend, logits) is torch_backend:  # "auto", on a GPU without Triton.
            weights, indices = route(logits, k, **options)
            dense = torch.contiguous_format
            return weights.clone(memory_format=dense), indices.clone(memory_format=dense)
        from moe_torch.ops.triton_backend.topk import top_k

        weights, indices = top_k(logits, k, **options)
        return weights, indices


@_top_k.register_fake
def _(logits: Tensor, bias: Any, mask: Any, k: int, *_: Any) -> tuple[Tensor, Tensor]:
    shape = (*logits.shape[:-1], k)
    return logits.new_empty(shape), logits.new_empty(shape, dtype=torch.int64)


@torch.library.custom_op("moe_torch::top_k_backward", mutates_args=())
def _top_k_backward(
    grad: Tensor,
    weights: Tensor,
    indices: Tensor,
    logits: Tensor | None,
    mask: Tensor | None,
    num_experts: int,
    score: str,
    normalize: bool,
) -> Tensor:
    from moe_torch.ops.triton_backend.topk import differentiate

    return differentiate(
        grad, Routing(weights, indices), logits, mask, num_experts, score, normalize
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
    is_plain = not (torch.is_grad_enabled() or torch.compiler.is_compiling())
    if (
        is_plain
        and not checks.in_transform(grad)
        and runs_triton(ctx.backend, grad.device, grad.dtype)
    ):
        options = (ctx.shape[-1], ctx.score, ctx.normalize)
        return _top_k_backward(grad, weights, indices, logits, mask, *options), *[None] * 9
    # Torch operations, which the compiler fuses and which have derivatives of their own.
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


_top_k.register_autograd(_differentiate, setup_context=_save)
