"""The ``Dispatcher`` of a parallelized layer."""

from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import Tensor

from moe_torch.distributed.ddp import check_wrapper
from moe_torch.distributed.exchange.call_check import LAYER_BITS, Form
from moe_torch.distributed.exchange.dtensor_inputs import run_on_pieces
from moe_torch.distributed.exchange.plan import plan_stages, stage_of
from moe_torch.distributed.exchange.spare_plan import Borrowing
from moe_torch.distributed.exchange.token_exchange import Steps, TokenExchange
from moe_torch.distributed.mesh.sharding import ExpertSharding
from moe_torch.layers.common.protocols import Dispatcher
from moe_torch.layers.experts.mlp import MLPExperts
from moe_torch.layers.experts.weights import PRECISIONS
from moe_torch.layers.router.policy import RoutingPolicy
from moe_torch.layers.sparse_mlp import SparseMLP


class ParallelDispatcher(TokenExchange, Dispatcher):
    def __init__(
        self,
        layer: SparseMLP,
        sharding: ExpertSharding,
        number: int,
        kind: str,
        chunks: int,
        max_tokens: int | None,
        borrowing: Borrowing | None,
    ) -> None:
        layout, count = sharding.layout, sharding.num_experts
        dim = layout.replicated_dim
        replicated = None if dim is None else stage_of(layout.mesh[dim], None, True)
        stages = plan_stages(layout, count, kind)
        super().__init__(count, stages, replicated, chunks, max_tokens, borrowing)
        self.sharding, self.layout = sharding, layout
        self.splits_sequences = layout.sequence_dim is not None
        self._parts, self._number = list(layer.children()), number % 2**LAYER_BITS
        self._policies = [m for m in layer.modules() if isinstance(m, RoutingPolicy)]
        self._experts = [m for m in layer.modules() if isinstance(m, MLPExperts)]

    def _run_chunks(self, chunks: list[Steps], idle: Callable[[], None]) -> list[Tensor]:
        with self.sharding.casting_once():
            return super()._run_chunks(chunks, idle)

    def completed(self, form: Form) -> Form:
        check_wrapper(self._parts, self.sharding)
        rules = [policy.rules for policy in self._policies if policy.training and form.grad_mode]
        is_global = any(each.balance == "global" for each in rules)
        joins = self.splits_sequences and any(each.balances_sequences for each in rules)
        precision = PRECISIONS.index(self._experts[0].precision)
        return form._replace(precision=precision, layer=self._number, sums=is_global + 2 * joins)

    def sends_fp8(self) -> bool:
        return self._experts[0].precision == "fp8"

    def batch_groups(self) -> list[dist.ProcessGroup]:
        return [] if self.layout.batches is None else [self.layout.batches.get_group()]

    def sequence_group(self) -> dist.ProcessGroup:
        return self.layout.mesh.get_group(self.layout.sequence_dim)

    def run_on_pieces(self, forward: Any, x: Any, mask: Any, inputs: dict[str, Any]) -> Any:
        dims = self.layout.sequence_dim, self.layout.replicated_dim
        return run_on_pieces(forward, x, mask, inputs, dims)
