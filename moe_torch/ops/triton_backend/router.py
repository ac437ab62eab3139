"""The launches that a router makes."""

from moe_torch.ops.triton_backend.balance import differentiate as differentiate_losses
from moe_torch.ops.triton_backend.balance import measure
from moe_torch.ops.triton_backend.router_product import over_tokens, product
from moe_torch.ops.triton_backend.topk import differentiate as differentiate_top_k
from moe_torch.ops.triton_backend.topk import top_k

__all__ = [
    "differentiate_losses",
    "differentiate_top_k",
    "measure",
    "over_tokens",
    "product",
    "top_k",
]
