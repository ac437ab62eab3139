"""The backend of plain torch operations: any device and dtype, tuned for a CPU."""

from moe_torch.ops.torch_backend.grouped import grouped_outer, grouped_product
from moe_torch.ops.torch_backend.mlp import (
    dropout_factors,
    mlp_backward,
    mlp_forward,
    mlp_weight_gradients,
)

__all__ = [
    "dropout_factors",
    "grouped_outer",
    "grouped_product",
    "mlp_backward",
    "mlp_forward",
    "mlp_weight_gradients",
]
