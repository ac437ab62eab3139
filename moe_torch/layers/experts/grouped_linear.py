"""``GroupedLinear``: one linear layer for each expert."""

import torch
from torch import Tensor, nn

from moe_core import checks
from moe_torch.layers.common.init import check_sizes, checked_factory, initialize, weight_std
from moe_torch.ops.backend import BACKENDS
from moe_torch.ops.grouped import grouped_linear


class GroupedLinear(nn.Module):
    """``grouped_linear`` with its ``weight[E, out, in]`` and optional ``bias[E, out]``.

    Example:
        >>> GroupedLinear(2, 8, 3)(torch.randn(5, 8), torch.tensor([4, 1])).shape
        torch.Size([5, 3])
    """

    bias: nn.Parameter | None

    def __init__(
        self,
        num_experts: int,
        in_features: int,
        out_features: int,
        *,
        bias: bool = False,
        init_std: float | None = None,
        backend: str = "auto",
        device: torch.types.Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_sizes(
            init_std, num_experts=num_experts, in_features=in_features, out_features=out_features
        )
        checks.check_option("bias", bias, (True, False))
        checks.check_option("backend", backend, BACKENDS)
        factory = checked_factory(device, dtype)
        self.num_experts, self.init_std, self.backend = num_experts, init_std, backend
        self.in_features, self.out_features = in_features, out_features
        self.weight = nn.Parameter(torch.empty(num_experts, out_features, in_features, **factory))
        offsets = nn.Parameter(torch.empty(num_experts, out_features, **factory))
        self.register_parameter("bias", offsets if bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw new weights and clear the bias."""
        std = weight_std(self.in_features, self.init_std)
        initialize([(self.weight, std), (self.bias, 0.0)], stacked=True)

    def forward(self, rows: Tensor, counts: Tensor) -> Tensor:
        """Apply expert ``e`` to the next ``counts[e]`` of ``rows[rows, in_features]``."""
        return grouped_linear(rows, self.weight, counts, self.bias, backend=self.backend)

    def extra_repr(self) -> str:
        return (
            f"num_experts={self.num_experts}, in_features={self.in_features}, "
            f"out_features={self.out_features}, bias={self.bias is not None}"
        )
