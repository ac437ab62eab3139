"""``MoEBlock``: a sparse layer with its norm, residual and output bias."""

from typing import Any

import torch
from torch import Tensor, nn

from moe_core import checks
from moe_torch.layers.common.init import initialize, is_dtensor
from moe_torch.layers.sparse_mlp import SparseMLP
from moe_torch.ops.padding import finite_padding


class MoEBlock(nn.Module):
    """FastMoE's transformer sub-layer: ``norm(x + layer(x)) + bias``.

    Args:
        layer: The sparse layer, which also gives the size, device and dtype.
        pre_norm: Compute ``x + layer(norm(x)) + bias``.
        return_bias: Return ``(output, bias)`` without adding them, as Megatron expects.
        eps: Of the ``LayerNorm``.

    Example:
        >>> output, bias = MoEBlock(SparseMLP(4, 16, 32), return_bias=True)(torch.randn(5, 16))
        >>> output.shape, bias.shape
        (torch.Size([5, 16]), torch.Size([16]))
    """

    def __init__(
        self,
        layer: SparseMLP,
        *,
        pre_norm: bool = False,
        return_bias: bool = False,
        eps: float = 1e-5,
    ) -> None:
        super().__init__()
        if not isinstance(layer, SparseMLP):
            raise TypeError(f"layer must be a SparseMLP, got {type(layer).__name__}")
        if layer.return_gate_logits:
            raise ValueError("layer has return_gate_logits=True; a block returns no logits")
        checks.check_number("eps", eps, 0, above=True)
        sizes = [p.hidden_size for p in layer.children() if hasattr(p, "hidden_size")]
        if layer._is_latent:
            parts = [part for part in layer.children() if part is not layer.experts]
            names = ("hidden_size", "in_features")
            sizes = [getattr(p, name) for p in parts for name in names if hasattr(p, name)]
        if not sizes:
            raise ValueError("no part of layer has a hidden_size attribute; give its experts one")
        like = next(layer.experts.parameters(), torch.empty(0))
        factory: dict[str, Any] = {"device": like.device, "dtype": like.dtype}
        self.layer, self.pre_norm, self.return_bias = layer, pre_norm, return_bias
        self.norm = nn.LayerNorm(sizes[0], eps, **factory)  # type: ignore[arg-type]
        self.bias = nn.Parameter(torch.zeros(self.norm.normalized_shape, **factory))

    def reset_parameters(self) -> None:
        """Reset the layer, the norm and the bias."""
        self.layer.reset_parameters()
        self.norm.reset_parameters()
        initialize([(self.bias, 0.0)], stacked=False)

    def forward(self, x: Tensor, mask: Tensor | None = None, **inputs: Any) -> Any:
        """Return ``[..., H]``, or that and the bias. The layer gets ``inputs`` as they are."""
        if is_dtensor(x):
            return self.layer._dispatcher.run_on_pieces(self.forward, x, mask, inputs)
        checks.check_floating("x", x)
        checks.check_shape("x", x, (*x.shape[:-1], *self.bias.shape), "with hidden_size last")
        x = finite_padding(x, mask)
        if self.pre_norm:
            output = x + self.layer(self.norm(x), mask, **inputs)
        else:
            output = self.norm(x + self.layer(x, mask, **inputs))
        return (output, self.bias) if self.return_bias else output + self.bias
