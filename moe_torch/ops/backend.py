"""What a backend provides."""

from typing import NamedTuple, Protocol

from torch import Tensor

from moe_torch.formats.packed import Packed
from moe_torch.ops.activations import Nonlinearity
from moe_torch.ops.projection import Projection, ProjectionGradients

BACKENDS = ("auto", "torch", "triton")


class Operands(NamedTuple):
    """What both passes of the fused operation read. Only offloaded weights differ in dtype."""

    x: Tensor  # [T, H]
    weights: Tensor  # [T, k], fp32 or fp64
    up: Projection  # H to 2I or I
    down: Projection  # I to H
    step: Nonlinearity
    seed: Tensor | None = None  # 0-d int64, given with dropout
    fp8: bool = False  # Round x, the activation, the weights, dy and dh, as FP8 training does.


class Saved(NamedTuple):
    """What forward leaves for backward, beside its operands. All are fresh and contiguous."""

    h: Tensor  # [rows, 2I or I] in a layout of the backend's own; [0, 2I or I] if not kept
    order: Tensor  # [rows] int64: the first rows of sort_by_expert's order
    counts: Tensor  # [E] int64


class RowGradients(NamedTuple):
    """What the weights' gradients need from the first half of a split backward. Contiguous."""

    dh: Tensor  # [rows, 2I or I]
    scaled_a: Tensor  # [rows, I]: the activation, times its slot's weight


class Gradients(NamedTuple):
    """Uninitialised destinations, which backward fills completely; None where not needed."""

    x: Tensor | None  # contiguous
    weights: Tensor | None  # contiguous
    up: ProjectionGradients
    down: ProjectionGradients
    rows: RowGradients | None = None  # Only with x.


class Backend(Protocol):
    """A module with these functions. They run without autograd, on checked shapes.

    Inputs have any strides, can be empty, and are never written. Results are fresh, contiguous and
    fully written, and autocast does not change them.
    """

    def mlp_forward(
        self, operands: Operands, indices: Tensor, rows: int, keep_h: bool
    ) -> tuple[Tensor, Saved]:
        """Return ``y[T, H]``, for int64 ``indices[T, k]``.

        An index outside ``0..E - 1`` is an empty slot, whatever its weight. ``rows`` bounds the
        filled slots; more are an error.
        """

    def mlp_backward(self, dy: Tensor, operands: Operands, saved: Saved, out: Gradients) -> None:
        """Fill ``out``. Recompute ``h`` if it was not kept."""

    def mlp_weight_gradients(
        self, dy: Tensor, operands: Operands, saved: Saved, rows: RowGradients, out: Gradients
    ) -> None:
        """Fill ``out.up`` and ``out.down``, from the ``rows`` that ``mlp_backward`` filled."""

    def dropout_factors(self, operands: Operands, saved: Saved) -> Tensor:
        """``[rows, I]``: what forward multiplied each filled row's activation by."""

    def grouped_product(
        self, rows: Tensor, weight: Tensor | Packed, counts: Tensor, bias: Tensor | None
    ) -> Tensor:
        """``rows[R, K] @ weight[e, N, K].T + bias[e, N]`` by group; zero past the last group."""

    def grouped_outer(self, left: Tensor, right: Tensor, counts: Tensor) -> Tensor:
        """``left[R, N].T @ right[R, K]`` by group, as ``[E, N, K]``; zero for an idle expert."""
