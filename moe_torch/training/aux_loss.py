"""Training the routers' auxiliary losses."""

from typing import Any

import torch
from torch import Tensor, nn

from moe_core import checks
from moe_torch.layers.common.protocols import as_one_model
from moe_torch.layers.ledger.ledger import Ledger
from moe_torch.layers.ledger.loss_scale import LossScale, lies_in
from moe_torch.training.gates import find_gates


@torch.compiler.disable  # type: ignore[untyped-decorator]
def with_aux_loss(loss: Tensor, model: nn.Module) -> Tensor:
    """Return ``loss``, unchanged in value, with a backward that also trains the routers' losses.

    Whatever multiplies the result, such as accumulation or a gradient scaler, multiplies those
    losses too. So pass a microbatch's mean loss, and scale the result; a loss that is summed over
    tokens must become a mean first. It covers the forwards that ``loss`` depends on, so a sum of
    results equals their separate backward passes. The losses' values appear in ``routing_stats``.
    With a compiled model, call it outside the compiled function.

    A training forward that no call covers gets a warning. Compiled autograd is refused.

    Example:
        >>> from moe_torch import SparseMLP
        >>> layer = SparseMLP(4, 16, 32)
        >>> loss = layer(torch.randn(5, 16)).square().mean()
        >>> with_aux_loss(loss, layer).backward()
    """
    checks.check_floating("loss", loss, 0)
    if loss.numel() != 1:
        raise ValueError(f"loss has shape {tuple(loss.shape)}; reduce it to a single number first")
    model = as_one_model(model)
    # Only a model whose first ledger does not know its place is searched whole, and so checked.
    first = next((module for module in model.modules() if isinstance(module, Ledger)), None)
    if first is None or not lies_in(first, model):
        _find_ledgers(model)
    result: Tensor = _WithAuxLoss.apply(loss, model)  # type: ignore[no-untyped-call]
    return result


def set_aux_loss_scale(model: nn.Module, scale: float | None) -> None:
    """Train the auxiliary losses at a fixed scale, on a pipeline stage that never sees the loss.

    Args:
        model: The stage, or a list of this rank's.
        scale: What multiplies a microbatch's mean loss before its backward. That is 1 under torch's
            schedules, which divide the gradients afterwards, unless ``scale_grads=False``. ``None``
            undoes this call. ``with_aux_loss`` overrides it for its own backward pass.
    """
    if scale is not None:
        checks.check_number("scale", scale)
    for _, policy in find_gates(model).values():
        policy.ledger.fixed_scale = scale


def _find_ledgers(model: nn.Module) -> set[nn.Module]:
    """Check a model's gates, and tell each of its ledgers where it lies."""
    find_gates(model)
    named = {module: name for name, module in model.named_modules() if isinstance(module, Ledger)}
    for ledger, name in named.items():
        ledger.path = tuple(name.split("."))
    return set(named)


class _WithAuxLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: Tensor, model: nn.Module) -> Tensor:
        ctx.model = model
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        LossScale(ctx, grad.detach().reshape(()), ctx.model, _find_ledgers)
        return grad, None
