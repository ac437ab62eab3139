"""A router's running counts, and the scale of its auxiliary losses."""

import warnings
import weakref
import zlib
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from moe_core.balance import shares
from moe_core.quantiles import BINS
from moe_torch import internals
from moe_torch.layers.common import handles
from moe_torch.layers.common.first_run import as_in_first_run, backward_notes
from moe_torch.layers.common.protocols import Dispatcher, LocalDispatcher
from moe_torch.layers.ledger.global_load import StepCounts
from moe_torch.layers.ledger.loss_scale import running_scale
from moe_torch.layers.ledger.statistics import size_of

_PATIENCE = 1000  # No step has so many microbatches.


class Window(IntEnum):
    """Rows of ``Ledger.counts``. Each reader clears its own, so that none resets another's."""

    STATS = 0
    BIAS = 1
    BALANCER = 2
    KEPT = 3  # The statistics' counts after dropping.


@dataclass
class Tally:
    """What one forward adds to a ``Ledger``."""

    slots: Tensor
    losses: Tensor  # Three are for ``Ledger.losses``, and the others for the names in turn.
    tokens: Tensor | int  # The real ones. A number spares the device a launch.
    histogram: Tensor | None = None
    names: str = ""  # They are separated by spaces, as an operator takes no list of strings.
    # A reentrant checkpoint and a compiled graph make a forward's tally anew in each backward pass.
    is_remade: bool = False
    counted: bool = False


@dataclass
class Progress:
    """What the host knows of the counted forwards."""

    forwards: int = 0  # These two are of the statistics' window.
    tokens: Tensor | int = 0
    waiting: int = 0  # The forwards since ``update_bias``.
    moves_bias: bool = False


class Ledger(internals.CastAwareModule):
    """State that is neither a parameter nor a buffer: DDP would overwrite those with rank 0's.

    Attributes:
        counts: ``[windows, E]``, this rank's slots.
        losses: The sums of the balance and the z losses, and how many forwards they cover.
        named_losses: For each other loss, its sum and how many forwards that covers.
        statistics: This rank's sums of what ``choose`` has added, as ``statistics.py`` holds them.
        histogram: This rank's for the quantile rule, if any forward has added one.
        fixed_scale: Multiplies the auxiliary losses where no ``with_aux_loss`` does.
        numbering: A digest of how the experts have been renumbered; 0 if they have not.
        number: Unique among ledgers. ``key`` holds it as a tensor.
        path: The children that last led to it from a model, which spares a search of that model.
    """

    def __init__(self, num_experts: int, gate: nn.Module, device: torch.types.Device) -> None:
        super().__init__()
        internals.try_modules()
        internals.try_operators()
        self.counts = torch.zeros(len(Window), num_experts, dtype=torch.int64, device="cpu")
        self.losses = torch.zeros(3, dtype=torch.float64, device="cpu")
        self.named_losses: dict[str, Tensor] = {}
        self.statistics: dict[str, Tensor] = {}
        self.progress = Progress()
        self.histogram: Tensor | None = None
        self.fixed_scale: float | None = None
        self.numbering = 0
        self.dispatcher: Dispatcher = LocalDispatcher()
        self._step = StepCounts(num_experts, gate)
        self._warned = False
        # These count the forwards that a checkpoint of unknown kind is yet to recompute, and tell
        # whether update_bias has run while there were any.
        self._unseen, self._unseen_are_stale = 0, False
        self.number, self.key = handles.register(self)
        self.path: tuple[str, ...] = ()
        self._move(torch.empty(0, device=device).device)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self.number, self.key = handles.register(self)

    def reset_parameters(self) -> None:
        """Clear all counts."""
        self.counts.zero_()
        self.losses.zero_()
        self.named_losses, self.statistics, self.histogram = {}, {}, None
        self.progress = Progress(moves_bias=self.progress.moves_bias)
        self.end_step()

    def end_step(self) -> None:
        """Start the global loss's load afresh."""
        self._step.clear()

    def watch(self, gate: nn.Module) -> None:
        """Tell optimizer steps apart by this module, which PEFT may have put around the first."""
        if self._step.gate() is not gate:
            self._step.gate = weakref.ref(gate)

    def renumber(self, old_of_new: Tensor) -> None:
        """Follow a permutation of the experts, or the removal of some."""
        order = old_of_new.to(self.counts.device)
        if len(order) == self.counts.shape[1]:
            self.counts.copy_(self.counts[:, order])
        else:
            self.counts = self.counts[:, order]
        if self.histogram is not None:
            self.histogram = self.histogram[order.to(self.histogram.device)]
        self._step.renumber(order)
        self.numbering = zlib.crc32(f"{self.numbering} {old_of_new.tolist()}".encode())

    def current_histogram(self) -> Tensor:
        if self.histogram is None:
            return self.counts.new_zeros(self.counts.shape[1], BINS)
        return self.histogram.to(self.counts.device)

    def take_bias_window(self, rule: str) -> Tensor:
        """For ``update_bias``: the slots, or the histogram, since it last asked."""
        load = self.current_histogram() if rule == "quantile" else self.counts[Window.BIAS].clone()
        self.histogram = None
        self.counts[Window.BIAS].zero_()
        return load

    def note_update(self) -> None:
        """``update_bias`` has taken what it needs."""
        self.statistics, self.progress.waiting = {}, 0
        self._unseen_are_stale = self._unseen > 0

    def check_no_statistics(self, name: str) -> None:
        """Nothing tells which of them have an entry for each expert."""
        if self.statistics:
            raise ValueError(
                f"the router of {name} holds statistics for its experts as they are numbered now; "
                "call update_bias first"
            )

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def bias_of_first_run(self, bias: Tensor) -> Tensor:
        """A copy of a router's buffer: in a recomputation, as it was in the forward."""
        now = bias.clone()  # In both runs, as selective checkpointing matches their operations.

        def first_run() -> Tensor:
            if not internals.in_backward():
                self._unseen += internals.in_unknown_checkpoint()
            elif self._unseen_are_stale:
                self._unseen, self._unseen_are_stale = 0, False
                raise RuntimeError(
                    "update_bias has run since a forward that is now being recomputed, by a kind "
                    "of checkpoint that does not show which; call it after backward"
                )
            else:
                self._unseen = max(self._unseen - 1, 0)
            return now

        first: Tensor = as_in_first_run((self.number, "bias"), first_run)
        return first

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def count_in_forward(self, tally: Tally | None) -> None:
        """Count a forward that no backward will reach. None stands for one without gradients.

        That may be a reentrant checkpoint's first run, whose recomputation then counts.
        """
        state = as_in_first_run((self.number, "counted"), lambda: [internals.in_backward()])
        if tally is not None and not state[0]:
            state[0] = True
            self._add(tally)

    def count_in_backward(self, tally: Tally) -> None:
        """Count a forward, unless an earlier pass has."""
        if not tally.counted:
            tally.counted = True
            notes = backward_notes((self.number, "backward")) if tally.is_remade else {}
            if not notes:
                notes["counted"] = True
                self._add(tally)

    def loss_scale(self, like: Tensor, node: Node | None) -> Tensor:
        """In backward, what the auxiliary losses of the running forward are multiplied by."""
        if (scale := running_scale(self, node)) is not None:
            return scale.to(like, copy=True)
        if self.fixed_scale is None and not self._warned and self._is_microbatch():
            self._warned = True
            warnings.warn(
                "a router's auxiliary losses are not being trained: call "
                "moe_torch.with_aux_loss(loss, model).backward(), or in a pipeline "
                "set_aux_loss_scale, or switch them off with "
                "router_loss=False (on a Router: balance_coef=0, z_coef=0)",
                stacklevel=1,
            )
        return like.new_full((), self.fixed_scale or 0.0)

    def global_slope(self, tally: Tally, probs: Tensor, router_weight: Tensor) -> Tensor:
        """In backward, the gradient of ``probs`` in the balance loss of this step's counts."""
        if not self._is_microbatch():
            return torch.zeros_like(probs)
        self._move(probs.device)
        counts, sum_ranks = tally.slots[Window.STATS], self.dispatcher.sum_counts
        is_first = self._step.add(counts, router_weight, sum_ranks)
        slope = probs.shape[0] * shares(self._step.counts, probs.dtype)
        if is_first:
            self.losses[0] += (slope * probs).sum()
        return slope

    def report_in_backward(self, name: str, value: Tensor) -> None:
        """Add the value of a loss that its forward could not know, and so gave as 0."""
        if (notes := backward_notes((self.number, name))) or not self._is_microbatch():
            return
        notes["reported"] = True
        if name == "balance":
            self.losses[0] += value
        else:
            entry = torch.stack([value, torch.zeros_like(value)]).to(self.losses)
            self.named_losses[name] = _sum(self.named_losses.get(name), entry)

    def _is_microbatch(self) -> bool:
        """False only in the pass on which a pipeline schedule finds its shapes."""
        if (pipeline := internals.running_pipeline()) is None:
            return True
        if isinstance(self.dispatcher, LocalDispatcher):
            self.dispatcher.pipeline_ranks = pipeline.ranks
        return not pipeline.infers_shapes

    def _add(self, tally: Tally) -> None:
        if not self._is_microbatch():
            return
        self._move(tally.slots.device)  # No hook shows load_state_dict(assign=True).
        self.counts.add_(tally.slots)
        self.losses.add_(tally.losses[:3] if tally.names else tally.losses)
        position, progress = 3, self.progress
        for name in tally.names.split():
            size = size_of(name)
            value = tally.losses[position : (position := position + (size or 1))].to(self.losses)
            sums = self.statistics if size else self.named_losses
            entry = value if size else torch.cat([value, torch.ones_like(value)])
            sums[name] = _sum(sums.get(name), entry)
        progress.forwards, progress.waiting = progress.forwards + 1, progress.waiting + 1
        progress.tokens = progress.tokens + tally.tokens
        if progress.waiting == _PATIENCE and (progress.moves_bias or self.statistics):
            warnings.warn(
                f"a router has trained on {_PATIENCE} batches, and its bias or state has not "
                "moved; call moe_torch.update_bias(model) after each optimizer step",
                stacklevel=1,
            )
        if tally.histogram is not None:
            self.histogram = _sum(self.histogram, tally.histogram)

    def _intercept_cast(self, cast: internals.Cast) -> internals.Cast:
        # The counts follow the module's device, but neither its dtype nor to_empty's garbage.
        self._move(cast(self.counts.new_empty(0)).device)
        return cast

    def _move(self, device: torch.device) -> None:
        if device.type != "meta" and device != self.counts.device:
            self.counts = self.counts.to(device)
            self.losses = (self.losses.float() if device.type == "mps" else self.losses).to(device)
            self._step.move(device)
            if isinstance(tokens := self.progress.tokens, Tensor):
                self.progress.tokens = tokens.to(device)


def _sum(total: Tensor | None, addend: Tensor) -> Tensor:
    """The sum is a new tensor, as a compiled graph may reuse the memory of its own."""
    return addend.clone() if total is None else total.to(addend.device) + addend
