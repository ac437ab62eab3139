"""The backend of Triton kernels: fp32, bf16 and fp16 on a GPU, with no wait for the host."""

from moe_torch.ops.triton_backend.mlp import (
    dropout_factors,
    mlp_backward,
    mlp_forward,
    mlp_weight_gradients,
)
from moe_torch.ops.triton_backend.products import grouped_product
from moe_torch.ops.triton_backend.support import obstacle
from moe_torch.ops.triton_backend.weight_gradients import grouped_outer

__all__ = [
    "dropout_factors",
    "grouped_outer",
    "grouped_product",
    "mlp_backward",
    "mlp_forward",
    "mlp_weight_gradients",
    "obstacle",
]
