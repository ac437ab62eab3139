"""When experts drop their first projection in forward and compute it again in backward."""

from typing import Any

import torch
from torch import Tensor

from moe_core import checks, expert_counts
from moe_torch import internals
from moe_torch.layers.common.first_run import as_in_first_run


class Recompute:
    """Never (``None``), always (``"full"``), or while the load is uneven (``"adaptive"``)."""

    def __init__(self, mode: str | None, threshold: float) -> None:
        checks.check_option("recompute", mode, (None, "full", "adaptive"))
        checks.check_number("recompute_threshold", threshold, 1)
        self.mode, self.threshold = mode, threshold
        self._was_uneven = True
        # The last step's counts on their way to the host, and the event that marks their arrival.
        self._pending: tuple[Tensor, torch.cuda.Event | None] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.mode, self.threshold)

    def wanted(self, indices: Tensor | None = None, num_experts: int = 0) -> bool:
        """Judge by ``indices`` if the host can read them, and else by the previous step."""
        if self.mode is None or not torch.is_grad_enabled():
            return False
        if self.mode == "full" or torch.compiler.is_compiling():
            return True
        if indices is not None and checks.is_readable(indices):
            return self._uneven(expert_counts(indices, num_experts))
        # A checkpoint must save the same tensors in both of its runs.
        return bool(as_in_first_run(self, self._previous_step_was_uneven))

    def watch(self, y: Tensor, indices: Tensor, num_experts: int) -> None:
        """Send this forward's counts to the host, without waiting, when its backward runs."""
        if self.mode == "adaptive" and y.requires_grad and not torch.compiler.is_compiling():
            counts = expert_counts(indices, num_experts)
            y.register_hook(lambda _: self._send(counts))

    def _previous_step_was_uneven(self) -> bool:
        if self._pending is not None and not internals.in_backward():
            counts, arrival = self._pending
            if arrival is None or (not _capturing() and arrival.query()):
                self._was_uneven, self._pending = self._uneven(counts), None
        return self._was_uneven

    def _uneven(self, counts: Tensor) -> bool:
        return int(counts.max()) * len(counts) > self.threshold * int(counts.sum())

    def _send(self, counts: Tensor) -> None:
        if counts.is_cpu:
            self._pending = counts, None
        elif counts.is_cuda and not _capturing():
            copy = counts.to("cpu", non_blocking=True)
            self._pending = copy, torch.cuda.current_stream(counts.device).record_event()


def _capturing() -> bool:
    return torch.cuda.is_current_stream_capturing()
