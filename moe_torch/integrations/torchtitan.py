"""torchtitan's routed experts on our operation, under its own router, sharding and checkpoints.

Start a run with ``--override moe_torch.integrations.torchtitan.experts``.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch_remat as remat
from torch import Tensor
from torchtitan.config.override import derive, override
from torchtitan.distributed.spmd_types import maybe_set_sparse_mesh
from torchtitan.models.common import activation
from torchtitan.models.common.linear import GroupedLinear
from torchtitan.models.common.moe import RoutedExperts
from torchtitan.models.common.moe.token_dispatcher import (
    AllToAllTokenDispatcher,
    LocalTokenDispatcher,
)

from moe_core import Routing
from moe_torch import ClampedSwiGLU, expert_mlp

__all__ = ["experts"]

_PLAIN_LINEARS = (GroupedLinear.__qualname__, "GptOssGroupedLinear")


class FusedRoutedExperts(RoutedExperts):  # type: ignore[misc]
    """It has the same children, so its keys and its sharding are those of ``RoutedExperts``."""

    @dataclass(kw_only=True, slots=True)
    class Config(RoutedExperts.Config):  # type: ignore[misc]
        pass

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        function, linears = self.activation_fn, (self.w13, self.w2)
        known = (activation.SwiGLU, activation.ClampedSwiGLU)
        unknown = [part for part in linears if type(part).__qualname__ not in _PLAIN_LINEARS]
        for part in unknown + [function] * (type(function) not in known):
            raise ValueError(
                f"moe_torch's experts cannot compute what {type(part).__qualname__} does; leave "
                "out that converter or override, or this one"
            )
        is_clamped = type(function) is activation.ClampedSwiGLU
        self._activation = ClampedSwiGLU(function.alpha, function.limit) if is_clamped else "silu"

    def forward(
        self,
        x_TD: Tensor,
        topk_scores_TK: Tensor,
        topk_expert_ids_TK: Tensor,
        num_local_tokens_per_expert_E: Tensor,
        *,
        padding_mask_T: Tensor | None = None,
    ) -> Tensor:
        """Its sharding goes by these names. Padding is computed, as ``RoutedExperts`` does."""
        dispatcher, postprocess = self.token_dispatcher, self.output_postprocess
        is_plain = type(dispatcher) in (LocalTokenDispatcher, AllToAllTokenDispatcher)
        if is_plain and getattr(dispatcher, "ep_mesh", None) is None and postprocess is None:
            return self._run(x_TD, topk_scores_TK, topk_expert_ids_TK)
        routing = (topk_scores_TK, topk_expert_ids_TK, num_local_tokens_per_expert_E)
        rows, counts, metadata = dispatcher.dispatch(x_TD, *routing)
        # Rows come in the experts' order, and any past the last expert's are padding.
        places = torch.arange(rows.shape[0], device=rows.device)[:, None]
        owners = torch.bucketize(places, counts.cumsum(0), right=True)
        owners = owners.masked_fill(owners == counts.shape[0], -1)
        with maybe_set_sparse_mesh():
            y = self._run(rows, (owners >= 0).float(), owners)
            if postprocess is not None:
                remat.recompute_needs_tensor(y)
                y = postprocess(y)
        combined: Tensor = dispatcher.combine(y, metadata, x_TD)
        return combined

    def _run(self, x: Tensor, weights: Tensor, indices: Tensor) -> Tensor:
        name = "experts"  # A policy that saves this region repeats no product.
        region = remat.region(
            self._compute, self.remat_region_name(name), recompute=self.remat_should_recompute(name)
        )
        y: Tensor = region(x, weights, indices, self.w13.weight, self.w2.weight, *self._biases())
        return y

    def _biases(self) -> list[Tensor | None]:
        return [getattr(linear, "bias", None) for linear in (self.w13, self.w2)]

    def _compute(self, x: Tensor, weights: Tensor, indices: Tensor, *parameters: Any) -> Tensor:
        """In bf16 whatever the parameters are in, as its own products are."""
        w_in, w_out = (weight.bfloat16() for weight in parameters[:2])
        b_in, b_out = (bias if bias is None else bias.bfloat16() for bias in parameters[2:])
        y = expert_mlp(
            x.bfloat16(),
            Routing(weights, indices),
            w_in.flatten(1, 2),
            w_out,
            activation=self._activation,
            b_in=None if b_in is None else b_in.flatten(1),
            b_out=b_out,
        )
        return y.type_as(x)


@override(target=RoutedExperts.Config, exact=True, description="moe-torch's fused experts")  # type: ignore[untyped-decorator]
def experts(config: RoutedExperts.Config) -> FusedRoutedExperts.Config:
    """The override. It refuses experts that are quantised or adapted, or of another activation.

    Without expert parallelism our operation also gathers and sums the tokens. With it, it runs
    between torchtitan's dispatch and combine. It is the remat region ``routed_experts.experts``.
    """
    replaced: FusedRoutedExperts.Config = derive(config, FusedRoutedExperts.Config)
    return replaced
