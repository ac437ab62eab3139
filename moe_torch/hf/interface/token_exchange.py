"""``DistributedConfig(ep_implementation="moe_torch")``. Importing it needs that interface."""

from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from transformers.distributed.expert_parallel import EPImplementation

from moe_core import Routing, combine, permute, sort_by_expert
from moe_torch.distributed.exchange.plan import stage_of
from moe_torch.distributed.exchange.token_exchange import TokenExchange
from moe_torch.distributed.mesh.collectives import resized
from moe_torch.hf.private_api import implementation_of


class TokenOnceExchange(EPImplementation):
    """Sends a token to a rank once. transformers shards the experts, and reduces gradients."""

    def __init__(self, experts: nn.Module, ep_mesh: DeviceMesh, tp_mesh: DeviceMesh) -> None:
        super().__init__(experts, ep_mesh, tp_mesh)
        self._experts = experts
        held = self._held = cast(int, self.num_local_experts)
        replicated = stage_of(tp_mesh, None, True) if tp_mesh.size() > 1 else None
        stages = [stage_of(ep_mesh, held, False)]
        self._exchange = TokenExchange(held * ep_mesh.size(), stages, replicated)

    def __call__(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        def run(x: Tensor, routing: Routing, slots: int | None, _: Any) -> Tensor:
            weights, indices = routing.weights.to(top_k_weights.dtype), routing.indices
            if implementation_of(self._experts) == "moe_torch":
                return self._run_experts(x, indices, weights)
            # transformers' experts spend a row on an empty slot, and most slots here are empty.
            order = sort_by_expert(indices, self._held)
            rows = permute(x, order, max_rows=slots)
            owners = indices.flatten()[order.order[: rows.shape[0]], None]
            rows = self._run_experts(rows, owners, weights.new_ones(owners.shape))
            return combine(rows, order, routing.weights)

        # transformers marks an empty slot by an index past the last expert.
        indices = top_k_index.masked_fill(top_k_index >= self._exchange.num_experts, -1)
        routing = Routing(top_k_weights, indices)
        return self._exchange(hidden_states, routing, run, lambda tokens: None, None)[0]

    def _run_experts(self, x: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
        indices = indices.masked_fill(indices < 0, self._held)
        if torch.compiler.is_compiling() or len(x):
            y: Tensor = self.experts_forward(x, indices, weights)
        else:  # transformers' experts leave no graph for no rows, and backward needs every rank.
            one = resized(x, 1), resized(indices, 1), resized(weights, 1)
            y = self.experts_forward(*one)[:0]
        return y.to(x.dtype)
