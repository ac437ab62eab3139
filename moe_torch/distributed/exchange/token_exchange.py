"""Tokens' way to experts on other ranks and back: plan, dispatch and combine, a chunk at a time."""

from collections.abc import Callable, Generator
from typing import Any

import torch
from torch import Tensor

from moe_core import Routing, checks
from moe_torch import internals
from moe_torch.distributed.exchange import call_check
from moe_torch.distributed.exchange.call_check import COMPILED, DTYPES, Form
from moe_torch.distributed.exchange.plan import DispatchPlan, Stage, plan_by_load, plan_fixed
from moe_torch.distributed.exchange.shared_overlap import SharedOverlap
from moe_torch.distributed.exchange.spare_plan import Borrowing
from moe_torch.distributed.mesh.collectives import (
    Exchange,
    InFp8,
    Slices,
    Transfer,
    resized,
    start,
    wait,
)
from moe_torch.layers.common import handles
from moe_torch.layers.common.profiling import stage
from moe_torch.layers.common.protocols import LocalExperts, MaxRows, Shared
from moe_torch.ops.tensors import compute_dtype

_start_dispatch, _wait_dispatch = stage("dispatch")(start), stage("dispatch")(wait)
_start_combine, _wait_combine = stage("combine")(start), stage("combine")(wait)

Steps = Generator[None, None, Tensor]


class TokenExchange:
    """Knows the ranks, and nothing of the layer.

    Attributes:
        replicated: The ranks that hold the same tokens, and each send a slice of them.
    """

    def __init__(
        self,
        num_experts: int,
        stages: list[Stage],
        replicated: Stage | None,
        chunks: int = 1,
        max_tokens: int | None = None,
        borrowing: Borrowing | None = None,
    ) -> None:
        self.num_experts, self.stages, self.replicated = num_experts, stages, replicated
        self.chunks, self.max_tokens = chunks if stages else 1, max_tokens
        self.borrowing = borrowing
        self.key = handles.register(self)[1]

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, key=handles.register(self)[1])

    def __call__(
        self,
        x: Tensor,
        routing: Routing,
        experts: LocalExperts,
        max_rows: MaxRows,
        shared: Shared | None,
    ) -> tuple[Tensor, Tensor | None]:
        arguments, result = (x, routing, experts, max_rows, shared), None
        if not torch.compiler.is_compiling():
            return self._run(*arguments)
        if self.borrowing is not None:
            result = self._run_borrowing(*arguments)
        elif not internals.needs_one_graph():  # Outside, chunks overlap and a rank can be empty.
            result = self._run_eagerly(*arguments)
        elif x.shape[0] == 0:  # The compiler would drop the collectives whose results are empty.
            raise ValueError(call_check.NO_TOKENS)
        return self._run(*arguments) if result is None else result

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _run_eagerly(self, *arguments: Any) -> tuple[Tensor, Tensor | None]:
        return self._run(*arguments)

    @torch.compiler.disable(reason="spare_experts plans on the host; compile without fullgraph")  # type: ignore[untyped-decorator]
    def _run_borrowing(self, *arguments: Any) -> tuple[Tensor, Tensor | None]:
        return self._run(*arguments)

    def _run(
        self,
        x: Tensor,
        routing: Routing,
        experts: LocalExperts,
        max_rows: MaxRows,
        shared: Shared | None,
    ) -> tuple[Tensor, Tensor | None]:
        tokens, overlap = x.shape[0], SharedOverlap(shared)
        parts, plans, slices = self.plan(x, routing, max_rows)
        if torch.compiler.is_compiling():
            outputs = [_trace_chunk(*part, plans[i], experts) for i, part in enumerate(parts)]
            overlap.start()
        else:
            chunks = [_run_chunk(*part, plans[i], experts) for i, part in enumerate(parts)]
            outputs = self._run_chunks(chunks, overlap.start)
        return self._joined(outputs, slices, tokens), overlap.finish()

    def _run_chunks(self, chunks: list[Steps], idle: Callable[[], None]) -> list[Tensor]:
        return _interleave(chunks, idle)

    @stage("dispatch")
    def plan(
        self, x: Tensor, routing: Routing, max_rows: MaxRows
    ) -> tuple[list[tuple[Tensor, Tensor]], list[DispatchPlan], Slices | None]:
        """Each chunk's tokens with their weights, its plan, and this rank's slice of the batch."""
        x = x.to(compute_dtype(x))
        weights = routing.weights.to(checks.wide_dtype(x.dtype))
        indices = checks.checked_indices(routing.indices, self.num_experts)
        form = self._describe(x, weights, indices)
        tokens, limit, slices = x.shape[0], self.max_tokens, None
        checked = [] if self.replicated is None else [(self.replicated, True)]
        checked += [] if limit is None else [(each, False) for each in self.stages]
        for each, same in checked:
            indices = call_check.check(form, tokens, each.group, each.ranks, limit, same, indices)
        if limit is not None:
            x, weights = resized(x, limit), resized(weights, limit)
            indices, tokens = resized(indices + 1, limit) - 1, limit
        if self.replicated is not None:
            slices = Slices(*self.replicated[:3], tokens)
            x, weights = wait(start(x, slices, False)), wait(start(weights, slices, False))
            indices = slices.begin(indices + 1, False) - 1
        stages, loans = self.stages, None
        if self.borrowing is not None:
            stages, indices, loans = self.borrowing.plan(stages, indices, x.dtype)
        sizes = [(x.shape[0] + i) // self.chunks for i in range(self.chunks)]
        plans = [DispatchPlan([], part, max_rows(tokens)) for part in _split(indices, sizes)]
        for each in stages:
            if limit is not None:
                plans = plan_fixed(each, plans)
                continue
            plans, needs = plan_by_load(each, plans, form)
            if needs and needs & ~_needs_of(x, weights):
                x, weights = _needing(x, needs & 1), _needing(weights, needs & 2)
                form = self._describe(x, weights, indices)
        plans = [DispatchPlan(*plan[:3], loans, self.sends_fp8()) for plan in plans]
        return list(zip(_split(x, sizes), _split(weights, sizes), strict=True)), plans, slices

    def completed(self, form: Form) -> Form:
        """With what only the layer knows."""
        return form

    def sends_fp8(self) -> bool:
        return False

    def _describe(self, x: Tensor, weights: Tensor, indices: Tensor) -> Tensor:
        needs, learning = _needs_of(x, weights), torch.is_grad_enabled()
        mode = COMPILED if torch.compiler.is_compiling() else int(self.max_tokens is not None)
        sizes = (DTYPES.index(x.dtype), x.shape[1], indices.shape[1])
        form = Form(needs, mode, *sizes, int(learning))
        return call_check.header_of(self, form, indices)

    @stage("combine")
    def _joined(self, outputs: list[Tensor], slices: Slices | None, tokens: int) -> Tensor:
        y = outputs[0] if len(outputs) == 1 else torch.cat(outputs)
        if slices is not None:
            y = wait(start(y, slices, True))
        # A copy, as FSDP loses its hook on a view.
        return y if self.max_tokens is None else resized(y, tokens).clone()


def dispatch(x: Tensor, weights: Tensor, exchange: Exchange, fp8: bool = False) -> list[Transfer]:
    """Start sending tokens and their routing weights towards their experts."""
    of_rows = InFp8(exchange, x.dtype) if fp8 else exchange
    return [_start_dispatch(x, of_rows, False), _start_dispatch(weights, exchange, False)]


def combine(rows: Tensor, exchange: Exchange, fp8: bool = False) -> Transfer:
    """Start sending rows back, to be summed for each token."""
    return _start_combine(rows, InFp8(exchange, rows.dtype) if fp8 else exchange, True)


def _run_chunk(x: Tensor, weights: Tensor, plan: DispatchPlan, experts: LocalExperts) -> Steps:
    """One chunk's way to the experts and back. Pauses whenever it has started a transfer."""
    for exchange in plan.exchanges:
        transfers = dispatch(x, weights, exchange, plan.fp8)
        yield
        x, weights = map(_wait_dispatch, transfers)
    x = experts(x, _local_routing(weights, plan.indices), plan.slots, plan.loans)
    for exchange in reversed(plan.exchanges):
        transfer = combine(x, exchange, plan.fp8)
        yield
        x = _wait_combine(transfer)
    return x


def _trace_chunk(x: Tensor, weights: Tensor, plan: DispatchPlan, experts: LocalExperts) -> Tensor:
    """The same without pauses, as the compiler loses a generator's result."""
    for exchange in plan.exchanges:
        x, weights = map(wait, dispatch(x, weights, exchange, plan.fp8))
    x = experts(x, _local_routing(weights, plan.indices), plan.slots, plan.loans)
    for exchange in reversed(plan.exchanges):
        x = wait(combine(x, exchange, plan.fp8))
    return x


def _needs_of(x: Tensor, weights: Tensor) -> int:
    """As ``Form.needs``."""
    return int(x.requires_grad) + 2 * int(weights.requires_grad) if torch.is_grad_enabled() else 0


def _needing(tensor: Tensor, wanted: int) -> Tensor:
    """Another rank wants its gradient, which this one must help to return."""
    return tensor.detach().requires_grad_() if wanted and not tensor.requires_grad else tensor


def _split(tensor: Tensor, sizes: list[int]) -> list[Tensor]:
    return [tensor] if len(sizes) == 1 else list(tensor.split(sizes))


@stage("dispatch")
def _local_routing(weights: Tensor, indices: Tensor) -> Routing:
    return Routing(weights.masked_fill(indices < 0, 0), indices)


def _interleave(chunks: list[Steps], idle: Callable[[], None]) -> list[Tensor]:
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
