"""``Meter``: a layer's running sums for ``profile_experts``, which need each slot's output."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from moe_core import Routing, checks, expert_usage
from moe_torch import internals

# It gives the summed output of some tokens, for their routing.
Run = Callable[[Tensor, Routing], Tensor]

# A piece has about as many slots as the batch has tokens, so it takes what their outputs do.
_FEWEST_ROWS, _MOST_CPU_ROWS = 256, 2048


class Meter:
    """The experts sum their outputs, so it runs each slot as a token with one expert of weight 1.

    Attributes:
        totals: ``[3, E]``: the slots, their weights, and their weights times their outputs' norms.
    """

    def __init__(self, experts: nn.Module, num_experts: int, is_local: bool) -> None:
        self.totals = torch.zeros(3, num_experts, dtype=torch.float64, device="cpu")
        self._experts, self._is_local = experts, is_local

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # A copy of the model is not being profiled.

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def measure(
        self,
        run: Run,
        x: Tensor,
        routing: Routing,
        mask: Tensor | None,
        input_weights: Tensor | None = None,
    ) -> Tensor | None:
        """Add ``x[T, H]`` to the sums, and return its output if that is all that a forward needs.

        ``input_weights`` are routing weights that ``x`` has been multiplied by.
        """
        if internals.in_backward() or internals.recomputation() is not None:
            return None
        is_enough = not (torch.is_grad_enabled() or self._experts.training)
        # A selective checkpoint would hand these results to the recomputation.
        with torch.no_grad(), internals.without_modes(), _evaluating(self._experts):
            weights, indices = routing[0].to(checks.wide_dtype(x.dtype)), routing[1]
            norms, y = self._run_slots(run, x, weights, indices, is_enough)
            if input_weights is not None:
                weights = input_weights.reshape(weights.shape).to(weights.dtype)
                norms = torch.where(weights == 0, 0, norms / weights.abs())
            real = None if mask is None else mask.reshape(len(x)) != 0
            usage = expert_usage(Routing(weights, indices), norms, self.totals.shape[1], mask=real)
            counts, weight, saliency = (each.cpu().double() for each in usage)
            self.totals = self.totals + torch.stack([counts, weight, saliency * counts])
        return y

    def _run_slots(
        self, run: Run, x: Tensor, weights: Tensor, indices: Tensor, with_sum: bool
    ) -> tuple[Tensor, Tensor | None]:
        norms, dtype = weights.new_zeros(weights.shape), None
        total = weights.new_zeros(x.shape) if with_sum else None
        for slots in self._pieces(indices):
            tokens, experts = slots // indices.shape[1], indices.reshape(-1, 1)[slots]
            out = run(x[tokens], Routing((experts >= 0).to(weights.dtype), experts))
            dtype, out = out.dtype, out.to(weights.dtype)
            norms.view(-1)[slots] = torch.linalg.vector_norm(out, dim=1)
            if total is None:
                continue
            out = out.mul_(weights.reshape(-1, 1)[slots].masked_fill(experts < 0, 0))
            if total.is_cpu:
                total.index_add_(0, tokens, out)
            else:  # On a GPU index_add_ uses atomics, whose order varies.
                total.index_put_((tokens,), out, accumulate=True)
        return norms, None if total is None or dtype is None else total.to(dtype)

    def _pieces(self, indices: Tensor) -> tuple[Tensor, ...]:
        if not self._is_local:  # Every rank must make as many exchanges, of no more than T tokens.
            return torch.arange(indices.numel(), device=indices.device).view_as(indices).unbind(1)
        # In the experts' order, each one's weights are still read about once.
        order = indices.flatten().argsort(stable=True)[int((indices < 0).sum()) :]
        rows = max(len(indices), _FEWEST_ROWS)
        rows = min(rows, _MOST_CPU_ROWS) if indices.is_cpu else rows
        return order.tensor_split(-(-len(order) // rows)) if len(order) else ()


@contextmanager
def _evaluating(module: nn.Module) -> Iterator[None]:
    """Dropout would change the norms, and the random numbers of the forward that follows."""
    training = [each for each in module.modules() if each.training]
    for each in training:
        each.training = False
    try:
        yield
    finally:
        for each in training:
            each.training = True
