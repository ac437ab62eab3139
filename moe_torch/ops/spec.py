"""``Spec``: how experts run, whatever their weights are."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from moe_torch.ops.activations import Activation, WholeActivation


class Spec(NamedTuple):
    """Checked options, which ``expert_mlp`` documents."""

    activation: Activation | WholeActivation = "silu"
    gated: bool = True
    interleaved: bool = False
    dropout: float = 0.0
    recompute: bool = False
    fused: bool = True
    backend: str = "auto"
    # Maps the output rows in expert order, and the experts' counts, to rows. Composed path only.
    epilogue: Callable[[Tensor, Tensor], Tensor] | None = None
    fp8: bool = False  # As ``set_expert_precision`` documents. The weights are then dense.
    offloaded: bool = False  # The weights lie in a mapped file, and are copied to the device.
