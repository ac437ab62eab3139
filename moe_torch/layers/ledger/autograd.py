"""Joining a forward to its router's ``Ledger``, in eager mode and in a compiled graph.

A compiled graph runs no Python but that of custom operators. So each step here has one, which
calls the same method of the ledger, and has a result that the graph cannot do without.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node

from moe_core import checks
from moe_torch import internals
from moe_torch.layers.common import handles
from moe_torch.layers.common.first_run import as_in_first_run
from moe_torch.layers.ledger.ledger import Ledger, Tally

# A CUDA graph would replay what the Python did when it was captured.
_TAGS = (torch.Tag.cudagraph_unsafe,)


class Losses(NamedTuple):
    """A forward's auxiliary losses, with their coefficients applied."""

    local: Tensor | None = None
    # The global balance loss's P, whose f is known only in backward: as it is trained, as it is
    # reported, and a copy of the weight that gave it.
    weighted_probs: Tensor | None = None
    probs: Tensor | None = None
    router_weight: Tensor | None = None


class Measures(NamedTuple):
    """The fields of a ``Tally``. A forward without gradients has no ``slots``."""

    slots: Tensor | None = None
    losses: Tensor | None = None
    tokens: Tensor | int | None = None  # A compiled graph has a tensor.
    histogram: Tensor | None = None
    names: str = ""


def bias_of_first_run(bias: Tensor, ledger: Ledger, logits: Tensor) -> Tensor:
    """A copy of a router's buffer: in a recomputation, as it was before any ``update_bias``."""
    copy: Tensor
    if torch.compiler.is_compiling():
        copy = _bias_op(bias, ledger.key, logits.detach())
    else:
        copy = ledger.bias_of_first_run(bias)
    return copy


def settings_of_first_run(
    settings: Tensor, ledger: Ledger, logits: Tensor
) -> tuple[Tensor, Tensor]:
    """In a compiled graph, a copy of ``Rules.as_tensors``: in a recomputation, the forward's.

    The second result is a zero for the routing weights, which keeps this call out of backward.
    """
    result: tuple[Tensor, Tensor] = _settings_op(settings, ledger.key, logits.detach())
    return result


def account(weights: Tensor, ledger: Ledger, measures: Measures, losses: Losses) -> Tensor:
    """Return ``weights``, with a backward that counts ``measures`` and trains ``losses``."""
    if not (weights.requires_grad or (losses.local is not None and losses.local.requires_grad)):
        return account_in_forward(weights, ledger, measures)
    compiling = torch.compiler.is_compiling()
    function: Any = _CompiledAccount if compiling else _Account
    result: Tensor = function.apply(
        weights, *losses, ledger.key if compiling else ledger, *measures
    )
    return result


def account_in_forward(weights: Tensor, ledger: Ledger, measures: Measures) -> Tensor:
    """Return ``weights``, through which no backward will come, and count now what is given."""
    if checks.in_transform(weights):
        return weights
    if torch.compiler.is_compiling():
        copy: Tensor = _count_op(weights, ledger.key, *measures)
        return copy
    ledger.count_in_forward(None if measures.slots is None else Tally(*measures))  # type: ignore[arg-type]
    return weights


def count_with(y: Tensor, weights: Tensor) -> None:
    """Count also in a pass that reaches ``y`` but not the router, as for the experts alone."""
    # A compiled graph always runs its whole backward.
    if torch.compiler.is_compiling() or y.grad_fn is None:
        return
    node: Any = weights.grad_fn
    if isinstance(tally := getattr(node, "tally", None), Tally):
        ledger = node.ledger
        y.grad_fn.register_prehook(lambda _: _count(ledger, tally))


_count = torch.compiler.disable(Ledger.count_in_backward)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _differentiate(
    ledger: Ledger,
    tally: Tally,
    has_loss: bool,
    probs: Tensor | None,
    weight: Tensor | None,
    node: Node | None = None,
) -> tuple[Tensor, Tensor]:
    """The losses' scale, and the gradient of the global one's weighted P.

    ``node`` is the ledger's own, which a compiled graph does not have.
    """
    ledger.count_in_backward(tally)
    scale = ledger.loss_scale(tally.losses, node) if has_loss else tally.losses.new_zeros(())
    if probs is None or weight is None:
        return scale, scale.new_empty(0)
    return scale, scale * ledger.global_slope(tally, probs, weight)


def _gradients(ctx: Any, grad: Tensor, scale: Tensor, slope: Tensor) -> tuple[Tensor | None, ...]:
    return grad, scale if ctx.has_local else None, slope if ctx.has_global else None, *[None] * 8


class _Account(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weights: Tensor, local: Tensor | None, *rest: Any) -> Tensor:
        _, ctx.probs, ctx.weight, ctx.ledger, *measures = rest
        # These are not saved tensors, as the output's hook reads them and must not recompute.
        ctx.tally = Tally(*measures, is_remade=internals.in_backward())  # type: ignore[misc]
        ctx.has_local, ctx.has_global = local is not None, ctx.probs is not None
        return weights.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        has_loss = ctx.has_local or ctx.has_global
        found = _differentiate(ctx.ledger, ctx.tally, has_loss, ctx.probs, ctx.weight, ctx)
        return _gradients(ctx, grad, *found)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> Tensor:
        return tangents[0].clone()


class _CompiledAccount(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weights: Tensor, local: Tensor | None, *rest: Any) -> Tensor:
        _, probs, weight, key, slots, values, tokens, histogram, ctx.names = rest
        ctx.has_local, ctx.has_global = local is not None, probs is not None
        ctx.save_for_backward(key, slots, values, probs, weight, tokens, histogram)
        return weights.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        has_loss = ctx.has_local or ctx.has_global
        return _gradients(ctx, *_backward_op(grad, has_loss, *ctx.saved_tensors, ctx.names))


@torch.library.custom_op("moe_torch::bias_of_first_run", mutates_args=(), tags=_TAGS)
def _bias_op(bias: Tensor, key: Tensor, logits: Tensor) -> Tensor:
    # It takes the logits so that the compiler cannot merge two calls of a layer.
    ledger: Ledger | None = handles.find(key)
    return (bias if ledger is None else ledger.bias_of_first_run(bias)).clone()


@torch.library.custom_op("moe_torch::settings_of_first_run", mutates_args=(), tags=_TAGS)
def _settings_op(settings: Tensor, key: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
    now = settings.tolist()
    first = as_in_first_run((int(key), "settings"), lambda: now)
    if first[-1] != now[-1]:
        raise RuntimeError(
            "a compiled router is being recomputed with other settings than its forward had; "
            "change all but its coefficients after backward"
        )
    return settings.new_tensor(first), logits.new_zeros(())


@torch.library.custom_op("moe_torch::count", mutates_args=(), tags=_TAGS)
def _count_op(
    weights: Tensor,
    key: Tensor,
    slots: Tensor | None,
    values: Tensor | None,
    tokens: Tensor | None,
    histogram: Tensor | None,
    names: str,
) -> Tensor:
    if (ledger := handles.find(key)) is not None:
        account_in_forward(weights, ledger, Measures(slots, values, tokens, histogram, names))
    return weights.clone()


@torch.library.custom_op("moe_torch::account_backward", mutates_args=(), tags=_TAGS)
def _backward_op(
    grad: Tensor,
    has_loss: bool,
    key: Tensor,
    slots: Tensor,
    values: Tensor,
    probs: Tensor | None,
    weight: Tensor | None,
    tokens: Tensor,
    histogram: Tensor | None,
    names: str,
) -> tuple[Tensor, Tensor, Tensor]:
    if (ledger := handles.find(key)) is None:
        return grad.clone(), *_no_losses(values, probs)
    tally = Tally(slots, values, tokens, histogram, names, is_remade=True)
    scale, slope = _differentiate(ledger, tally, has_loss, probs, weight)
    return grad.clone(), scale, slope


def _no_losses(values: Tensor, probs: Tensor | None) -> tuple[Tensor, Tensor]:
    return values.new_zeros(()), values.new_zeros(0 if probs is None else probs.shape)


_bias_op.register_fake(lambda bias, *_: torch.empty_like(bias))
_settings_op.register_fake(lambda settings, _, logits: (settings.clone(), logits.new_empty(())))
_count_op.register_fake(lambda weights, *_: torch.empty_like(weights))
_backward_op.register_fake(lambda grad, *rest: (torch.empty_like(grad), *_no_losses(*rest[3:5])))
