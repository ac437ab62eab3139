"""What a layer needs from the ranks around it, and the one-device form of that."""

from collections.abc import Callable
from enum import Enum, auto
from typing import NamedTuple, Protocol

import torch.distributed as dist
from torch import Tensor, nn

from moe_core import Routing

# This rank's experts: tokens [T, H], their routing [T, k] in local expert numbers, and a bound on
# its filled slots or None, to summed rows [T, H].
LocalExperts = Callable[[Tensor, Routing, int | None], Tensor]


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


class Dispatcher(Protocol):
    """Moves tokens to their experts and the results back."""

    def __call__(
        self,
        x: Tensor,
        routing: Routing,
        experts: LocalExperts,
        max_rows: int | None,
        shared: Shared | None,
    ) -> tuple[Tensor, Tensor | None]:
        """Return the routed output of ``x[T, H]``, and the shared one, run while tokens travel."""

    def sum_counts(self, counts: Tensor) -> Tensor:
        """Sum over the ranks that see different batches. A collective; leaves ``counts`` alone."""


class Sharding(Protocol):
    """Which part of the experts' stacked parameters this rank holds."""

    @property
    def expert_indices(self) -> list[int]:
        """The global numbers of this rank's experts."""

    def local(self, name: str, parameter: Tensor) -> Tensor:
        """This rank's part as a plain tensor, laid out like an unsharded parameter."""

    def distribute(self, adapter: nn.Module) -> None:
        """Shard the stacked parameters of a new adapter in place, or raise a ``ValueError``."""


class LocalDispatcher:
    """Every expert is on this device. Other ranks, if there are any, are data-parallel replicas."""

    def __call__(
        self,
        x: Tensor,
        routing: Routing,
        experts: LocalExperts,
        max_rows: int | None,
        shared: Shared | None,
    ) -> tuple[Tensor, Tensor | None]:
        return experts(x, routing, max_rows), None if shared is None else shared.run(shared.x)

    def sum_counts(self, counts: Tensor) -> Tensor:
        total = counts.clone()
        if dist.is_available() and dist.is_initialized():
            dist.all_reduce(total)
        return total
