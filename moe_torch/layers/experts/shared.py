"""``SharedExpert``: a dense MLP that every token passes through."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from moe_core import checks
from moe_torch.layers.common.init import (
    blank_linear,
    check_sizes,
    checked_factory,
    initialize,
    weight_std,
)
from moe_torch.ops.activations import Activation, activate_parts, check_activation
from moe_torch.ops.tensors import checkpointed


class SharedExpert(nn.Module):
    """A dense MLP whose output is added to the routed one.

    Like the routed experts, it saves only its input and first projections for backward.

    Args:
        hidden_size: H.
        intermediate_size: The width.
        sigmoid_gate: Multiply the output by ``sigmoid(output_gate(x))``, as Qwen2-MoE does.
        activation: As in ``MLPExperts``, like ``gated``, ``bias``, ``dropout`` and ``init_std``.

    Example:
        >>> SharedExpert(16, 32, sigmoid_gate=True)(torch.randn(5, 16)).shape
        torch.Size([5, 16])
    """

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        *,
        sigmoid_gate: bool = False,
        activation: Activation = "silu",
        gated: bool = True,
        bias: bool = False,
        dropout: float = 0.0,
        init_std: float | None = None,
        device: torch.types.Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_sizes(init_std, hidden_size=hidden_size, intermediate_size=intermediate_size)
        check_activation(activation, gated)
        checks.check_number("dropout", dropout, 0, 1)
        factory = checked_factory(device, dtype)
        self.hidden_size, self.intermediate_size = hidden_size, intermediate_size
        self.activation, self.dropout, self.init_std = activation, dropout, init_std
        linear = partial(blank_linear, factory=factory)
        self.gate_proj = linear(hidden_size, intermediate_size, bias) if gated else None
        self.up_proj = linear(hidden_size, intermediate_size, bias)
        self.down_proj = linear(intermediate_size, hidden_size, bias)
        self.output_gate = linear(hidden_size, 1, False) if sigmoid_gate else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw new weights and clear the biases."""
        linears = [module for module in self.children() if isinstance(module, nn.Linear)]
        weights = [(m.weight, weight_std(m.in_features, self.init_std)) for m in linears]
        initialize(weights + [(m.bias, 0.0) for m in linears], stacked=False)

    def forward(self, x: Tensor) -> Tensor:
        """``[..., H]`` to ``[..., H]``."""
        checks.check_floating("x", x)
        checks.check_shape("x", x, (*x.shape[:-1], self.hidden_size), "with hidden_size last")
        dropout = self.dropout if self.training else 0.0
        projections = (self.gate_proj, self.up_proj, self.down_proj)
        return lean_mlp(x, *projections, self.activation, self.output_gate, dropout)


def lean_mlp(
    x: Tensor,
    gate_proj: nn.Module | None,
    up_proj: nn.Module,
    down_proj: nn.Module,
    activation: Activation,
    output_gate: nn.Module | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """A dense MLP that calls its linear modules, so that their adapters and hooks apply."""

    def finish(gate: Tensor | None, up: Tensor, opening: Tensor | None) -> Tensor:
        a = functional.dropout(activate_parts(gate, up, activation), dropout)
        if opening is None:
            y: Tensor = down_proj(a)
        elif getattr(down_proj, "bias", None) is None:  # Scaling a first spares saving y.
            y = down_proj(a * opening.sigmoid())
        else:
            y = down_proj(a) * opening.sigmoid()
        return y

    gate = None if gate_proj is None else gate_proj(x)
    inputs = (gate, up_proj(x), None if output_gate is None else output_gate(x))
    # The recomputation stops once it has the product's operands, so it repeats no product.
    return checkpointed(finish, *inputs)
