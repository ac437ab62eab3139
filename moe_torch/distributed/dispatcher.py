"""The ``Dispatcher`` of a parallelized layer: chunks of tokens through a pipeline of stages."""

import functools
from collections.abc import Callable, Generator

import torch
import torch.distributed as dist
from torch import Tensor

from moe_core import Routing, checks
from moe_torch.distributed import replicated
from moe_torch.distributed.dispatch_plan import DispatchPlan, plan_dispatch, plan_stages
from moe_torch.distributed.exchanges import start, wait
from moe_torch.distributed.sharding import ExpertSharding
from moe_torch.layers.dispatch import LocalExperts, Shared
from moe_torch.layers.experts import MLPExperts
from moe_torch.layers.profiling import stage
from moe_torch.ops.tensors import compute_dtype

# An attribute of the experts, if FSDP shards them: ``scope(function, *tensors)`` runs a function
# as one forward of theirs, so that all chunks share one all-gather and one reduce-scatter.
SCOPE = "_as_one_forward"

_start_dispatch, _wait_dispatch = stage("dispatch")(start), stage("dispatch")(wait)
_start_combine, _wait_combine = stage("combine")(start), stage("combine")(wait)
_join, _gather = stage("combine")(torch.cat), stage("combine")(replicated.gather)


class ParallelDispatcher:
    def __init__(
        self, experts: MLPExperts, sharding: ExpertSharding, kind: str, chunks: int
    ) -> None:
        self.experts, self.sharding, self.layout = experts, sharding, sharding.layout
        self.stages = plan_stages(self.layout, experts.num_experts, kind)
        self.chunks = chunks if self.stages else 1

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(
        self,
        x: Tensor,
        routing: Routing,
        experts: LocalExperts,
        max_rows: int | None,
        shared: Shared | None,
    ) -> tuple[Tensor, Tensor | None]:
        overlap = _SharedOverlap(shared)
        x, weights, plans, sizes = self._prepare(x, routing, max_rows)
        scope = getattr(self.experts, SCOPE, None)

        def run(x: Tensor, weights: Tensor) -> Tensor:
            compute = experts if scope is None else self._unhooked
            parts = _split(x, weights, sizes)
            chunks = [
                _run_chunk(*part, plan, compute) for part, plan in zip(parts, plans, strict=True)
            ]
            with self.sharding.casting_once():
                outputs = _interleave(chunks, overlap.start)
            return outputs[0] if len(outputs) == 1 else _join(outputs)

        y = run(x, weights) if scope is None else scope(run, x, weights)
        if (dim := self.layout.replicated_dim) is not None:
            tokens = len(routing.indices)
            y = _gather(y, tokens, self.layout.mesh[dim])
        return y, overlap.finish()

    def sum_counts(self, counts: Tensor) -> Tensor:
        if self.layout.batches is None:
            return counts.clone()
        total = counts.to(self.layout.mesh.device_type, copy=True)
        dist.all_reduce(total, group=self.layout.batches.get_group())
        return total.to(counts.device)

    @stage("dispatch")
    def _prepare(
        self, x: Tensor, routing: Routing, max_rows: int | None
    ) -> tuple[Tensor, Tensor, list[DispatchPlan], list[int]]:
        x = x.to(compute_dtype(x))
        weights = routing.weights.to(checks.wide_dtype(x.dtype))
        indices = checks.checked_indices(routing.indices, self.experts.num_experts)
        if (dim := self.layout.replicated_dim) is not None:
            x, weights, indices = (
                replicated.take_slice(t, self.layout.mesh[dim]) for t in (x, weights, indices)
            )
        sizes = [(len(x) + i) // self.chunks for i in range(self.chunks)]
        plans, needs = plan_dispatch(self.stages, x, Routing(weights, indices), sizes, max_rows)
        if needs.x and not x.requires_grad:
            x = x.detach().requires_grad_()
        if needs.weights and not weights.requires_grad:
            weights = weights.detach().requires_grad_()
        return x, weights, plans, sizes

    @stage("experts")
    def _unhooked(self, x: Tensor, routing: Routing, max_rows: int | None) -> Tensor:
        return self.experts.forward(x, routing, max_rows=max_rows)


@stage("dispatch")
def _split(x: Tensor, weights: Tensor, sizes: list[int]) -> list[tuple[Tensor, Tensor]]:
    if len(sizes) == 1:
        return [(x, weights)]
    return list(zip(x.split(sizes), weights.split(sizes), strict=True))


@stage("dispatch")
def _keep_local(weights: Tensor, indices: Tensor) -> Tensor:
    return weights.masked_fill(indices < 0, 0)


def _run_chunk(
    x: Tensor, weights: Tensor, plan: DispatchPlan, experts: LocalExperts
) -> Generator[None, None, Tensor]:
    """One chunk's way to the experts and back. Pauses whenever it has started a transfer."""
    for exchange in plan.exchanges:
        transfers = [_start_dispatch(t, exchange.dispatch, exchange.combine) for t in (x, weights)]
        yield
        x, weights = (_wait_dispatch(transfer) for transfer in transfers)
    weights = _keep_local(weights, plan.indices)
    x = experts(x, Routing(weights, plan.indices), plan.slots)
    for exchange in reversed(plan.exchanges):
        transfer = _start_combine(x, exchange.combine, exchange.dispatch)
        yield
        x = _wait_combine(transfer)
    return x


def _interleave(
    chunks: list[Generator[None, None, Tensor]], idle: Callable[[], None]
) -> list[Tensor]:
    """Advance the chunks, each a step behind the one before; run ``idle`` before the first wait.

    Later chunks go first in each round, so their transfers are under way during a product.
    """
    outputs: list[Tensor] = []
    started = 0
    while len(outputs) < len(chunks):
        started += 1
        for chunk in reversed(chunks[len(outputs) : started]):
            try:
                next(chunk)
            except StopIteration as end:
                outputs.append(end.value)
        if started == 1:
            idle()
    return outputs


class _SharedOverlap:
    """Runs the shared expert while tokens travel; on a GPU, on a stream of its own."""

    def __init__(self, shared: Shared | None) -> None:
        self._shared = shared
        self._y: Tensor | None = None

    def start(self) -> None:
        if self._shared is None:
            return
        run, x = self._shared
        if not x.is_cuda:
            self._y = run(x)
            return
        side = _side_stream(x.device)
        side.wait_stream(torch.cuda.current_stream(x.device))
        x.record_stream(side)
        with torch.cuda.stream(side):
            # The view's backward is the stream's last node. The main stream waits for that, and
            # so for the weights' gradients too, before FSDP reads them.
            self._y = run(x.view_as(x))

    def finish(self) -> Tensor | None:
        if self._y is not None and self._y.is_cuda:
            main = torch.cuda.current_stream(self._y.device)
            main.wait_stream(_side_stream(self._y.device))
            self._y.record_stream(main)
        return self._y


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all layers, as the allocator keeps a pool of memory for each stream."""
    return torch.cuda.Stream(device)
