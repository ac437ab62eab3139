"""What a layer needs from the ranks around it, and the one-device form of that."""

from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import Tensor, nn

from moe_core import Routing
from moe_torch.ops.projection import Projection
from moe_torch.ops.spec import Spec

# This rank's experts: tokens [T, H], their routing [T, k] in local expert numbers, a bound on its
# filled slots or None, and any loans, to summed rows [T, H].
LocalExperts = Callable[[Tensor, Routing, int | None, "Loans | None"], Tensor]
# For a number of tokens, the bound that a capacity puts on their filled slots, if there is one.
MaxRows = Callable[[int], int | None]
# An attribute of a model that was given to ``parallelize``, and may have no sparse layer.
LAYOUT = "_moe_torch_layout"


class Shared(NamedTuple):
    """The shared expert and its input, which is wider than the rows of latent experts."""

    run: Callable[[Tensor], Tensor]
    x: Tensor


class Dim(Enum):
    """What a dimension of a stacked parameter counts. Sharding goes by these, not by names."""

    EXPERTS = auto()
    HIDDEN = auto()
    WIDTH = auto()  # An expert's units; under an interleaved gate, their pairs of columns.
    GATE_THEN_UP = auto()  # The width twice over, in halves.
    RANK = auto()  # Of an adapter.


class Loans(Protocol):
    """The experts that ranks borrow in one forward. Their local numbers follow a rank's own."""

    @property
    def count(self) -> int:
        """How many this rank borrows."""

    def run(
        self,
        x: Tensor,
        routing: Routing,
        up: Projection,
        down: Projection,
        spec: Spec,
        rows: int | None,
    ) -> Tensor:
        """Lend from this rank's projections, and sum ``run_experts`` over them and the borrowed."""


class Dispatcher(Protocol):
    """Moves tokens to their experts and the results back."""

    splits_sequences: bool

    def __call__(
        self,
        x: Tensor,
        routing: Routing,
        experts: LocalExperts,
        max_rows: MaxRows,
        shared: Shared | None,
    ) -> tuple[Tensor, Tensor | None]:
        """Return the routed output of ``x[T, H]``, and the shared one, run while tokens travel."""

    def batch_groups(self) -> Sequence[dist.ProcessGroup]:
        """The groups that together span the ranks which see different batches."""

    def sum_counts(self, counts: Tensor) -> Tensor:
        """Sum over those ranks. A collective; leaves ``counts`` alone."""
        total = counts.clone()
        for group in self.batch_groups():
            total = total.to(device_for(group, total.device))
            dist.all_reduce(total, group=group)
        return total.to(counts.device)

    def sequence_group(self) -> dist.ProcessGroup:
        """With ``splits_sequences``, the ranks that hold pieces of the same sequences."""

    def run_on_pieces(self, forward: Any, x: Any, mask: Any, inputs: dict[str, Any]) -> Any:
        """Call a layer's ``forward`` on this rank's part of the ``DTensor`` ``x``."""


class Sharding(Protocol):
    """Which part of the experts' stacked parameters this rank holds."""

    parts: int  # Into which each expert's width is split.

    @property
    def expert_indices(self) -> list[int]:
        """The global numbers of this rank's experts."""

    def local(self, name: str, parameter: Tensor, casts: bool = True) -> Tensor:
        """This rank's part as a plain tensor, laid out like an unsharded parameter.

        If it ``casts``, the part has the dtype of the products.
        """

    def share(self, name: str, whole: Tensor) -> Tensor:
        """The same for a factor that every rank holds whole, as the adapter's ``name``."""

    def distribute(self, adapter: nn.Module) -> None:
        """Shard the stacked parameters of a new adapter in place, or raise a ``ValueError``."""


class LocalDispatcher(Dispatcher):
    """Every expert is on this device. Other ranks, if there are any, are data-parallel replicas.

    Attributes:
        groups: The process groups that span those, if ``ddp`` or ``fsdp`` was given some.
        pipeline_ranks: The ranks of the pipeline schedule that has run the layer, if one has.
    """

    splits_sequences = False

    def __init__(self, groups: Sequence[dist.ProcessGroup] | None = None) -> None:
        self.groups, self.pipeline_ranks = groups, 1

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()  # A copy of the model is outside the original's wrapper.

    def __call__(
        self,
        x: Tensor,
        routing: Routing,
        experts: LocalExperts,
        max_rows: MaxRows,
        shared: Shared | None,
    ) -> tuple[Tensor, Tensor | None]:
        routed = experts(x, routing, max_rows(x.shape[0]), None)
        return routed, None if shared is None else shared.run(shared.x)

    def batch_groups(self) -> Sequence[dist.ProcessGroup]:
        if self.groups is not None:
            return self.groups
        if not (dist.is_available() and dist.is_initialized()):
            return []
        if 1 < self.pipeline_ranks < dist.get_world_size():
            raise ValueError(
                "a router in a pipeline stage does not know which ranks hold the same layer; call "
                "parallelize(..., pipeline_dim=...), or give ddp or fsdp the stage's ranks"
            )
        return [dist.group.WORLD] if self.pipeline_ranks == 1 else []  # type: ignore[list-item]

    def sequence_group(self) -> dist.ProcessGroup:
        raise ValueError("the layer's sequences are not split over ranks")

    def run_on_pieces(self, forward: Any, x: Any, mask: Any, inputs: dict[str, Any]) -> Any:
        raise ValueError(
            "x is a DTensor; call parallelize with the sequence_dim that shards it, or pass "
            "x.to_local()"
        )


def device_for(group: dist.ProcessGroup, device: torch.device) -> torch.device:
    """``device``, if the group's backends take its tensors, and else one that they do."""
    kinds = [entry.partition(":")[0] for entry in dist.get_backend_config(group).split(",")]
    return device if device.type in kinds else torch.device(kinds[0])


def as_one_model(model: Any) -> nn.Module:
    """A model, or a list of a rank's pipeline stages as one."""
    parts = model if isinstance(model, (list, tuple)) else [model]
    for part in parts or [model]:
        if not isinstance(part, nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, got {type(part).__name__}")
    return nn.ModuleList(parts) if parts is model else parts[0]


def is_pipeline_stage(model: nn.Module) -> bool:
    """Such a one may have no sparse layer, and still takes the calls that the others do."""
    layouts = (vars(module).get(LAYOUT) for module in model.modules())
    return any(layout is not None and layout.pipeline is not None for layout in layouts)
