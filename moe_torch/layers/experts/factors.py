"""How an adapter hands its low-rank factors to the experts."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from torch import Tensor

from moe_torch.ops.projection import Projection

# The experts' two projections, as adapters name them.
SIDES = ("in", "out")


class Factors(NamedTuple):
    """The update ``scale * b[e] @ a[e]`` to one side's projection."""

    side: str
    a: Tensor  # [E, rank, in]
    b: Tensor  # [E, out, rank]
    scale: float

    def cut(self, part_of: Callable[[str, Tensor], Tensor]) -> "Factors":
        """One rank's part of these, given a function of each factor's name and value."""
        side, a, b, scale = self
        return Factors(
            side, part_of(f"adapter.{side}_a", a), part_of(f"adapter.{side}_b", b), scale
        )


def adapted(
    projections: Sequence[Projection], factors: Iterable[Factors]
) -> tuple[Projection, Projection]:
    """The two projections with these updates added."""
    sides = dict(zip(SIDES, projections, strict=True))
    for side, a, b, scale in factors:
        sides[side] = sides[side].with_lora(a, b, scale)
    return sides["in"], sides["out"]
