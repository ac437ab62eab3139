"""The load that the global balance loss sees: all ranks' slots in this optimizer step."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from moe_torch.layers.common.first_run import after_whole_backward, backward_notes
from moe_torch.layers.common.init import local_part


class StepCounts:
    """A step ends when the router's weight changes, or its gradient is cleared.

    Both are found out on the device, so the host never waits.

    Attributes:
        counts: ``[E]``, the slots so far.
        gate: The router as its layer calls it, with any adapters. Weak, as that holds this.
    """

    def __init__(self, num_experts: int, gate: nn.Module) -> None:
        self.counts = torch.zeros(num_experts, dtype=torch.int64, device="cpu")
        self.gate = weakref.ref(gate)
        self._number = torch.zeros((), dtype=torch.int64, device="cpu")  # Of the step.
        self._weight: Tensor | None = None  # The router's, in this step.
        # The parameter that had a gradient when the last pass ended, and whether that was nonzero.
        self._watched: Tensor | None = None
        self._nonzero = torch.zeros((), dtype=torch.bool, device="cpu")
        self._pass: weakref.ref[Callable[[], None]] | None = None  # Alive while one is running.

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_pass": None, "gate": self.gate()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(
            state, gate=weakref.ref(nn.Module() if state["gate"] is None else state["gate"])
        )

    def clear(self) -> None:
        self._weight = None
        self.counts.zero_()

    def move(self, device: torch.device) -> None:
        state = (self.counts, self._number, self._nonzero)
        self.counts, self._number, self._nonzero = (tensor.to(device) for tensor in state)

    def renumber(self, old_of_new: Tensor) -> None:
        if len(old_of_new) < len(self.counts):
            self.counts, self._weight = self.counts[old_of_new], None
            return
        self.counts.copy_(self.counts[old_of_new])
        if self._weight is not None and len(self._weight) == len(old_of_new):
            self._weight.copy_(self._weight[old_of_new.to(self._weight.device)])

    def add(self, counts: Tensor, weight: Tensor, sum_ranks: Callable[[Tensor], Tensor]) -> bool:
        """In backward, add a forward's counts, once in a step; return whether this is its first."""
        # The ranks hold different parts of the gradient, and must agree.
        summed = sum_ranks(torch.cat([counts, self._was_cleared().view(1).to(counts)]))
        ended = (summed[-1] > 0) | self._has_changed(weight)
        self._number.add_(ended)
        notes = backward_notes((self, "step"))
        is_first = "number" not in notes
        is_new = notes.get("number", -1) != self._number
        notes["number"] = self._number.clone()
        self.counts.mul_(~ended).add_(summed[:-1] * is_new)
        return is_first

    def _has_changed(self, weight: Tensor) -> Tensor | bool:
        known = self._weight
        if known is None or _form(known) != _form(weight):
            self._weight = weight.clone()
            return True
        changed = (known != weight).any()
        known.copy_(weight)
        return changed

    def _was_cleared(self) -> Tensor:
        """Whether the gradient that the last pass left is gone. Asked once in each pass."""
        cleared = torch.zeros_like(self._nonzero)
        if self._pass is not None and self._pass() is not None:
            return cleared
        if self._watched is not None:
            grad = self._watched.grad
            cleared = ~cleared if grad is None else self._nonzero & ~self._any(grad)

        def finish() -> None:
            # Only now does FSDP show the parameter that the optimizer clears.
            parameter, self._pass = self._parameter(), None
            grad = None if parameter is None else parameter.grad
            self._watched = None if grad is None else parameter
            if grad is not None:
                self._nonzero.copy_(self._any(grad))

        # These stand if the pass fails.
        self._watched, self._pass = self._parameter(), weakref.ref(finish)
        self._nonzero.fill_(True)
        after_whole_backward(finish)
        return cleared

    def _parameter(self) -> Tensor | None:
        parameters = () if (gate := self.gate()) is None else gate.parameters()
        return next((p for p in parameters if p.requires_grad), None)

    def _any(self, grad: Tensor) -> Tensor:
        return local_part(grad)[0].any().to(self._nonzero.device)


def _form(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, tensor.device
