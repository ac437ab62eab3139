"""``Packed``: a stack of quantised matrices, which stands in for a dense one in a product."""

from collections.abc import Iterable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from moe_torch.formats import fp8, int4, int8, mxfp4, nvfp4
from moe_torch.formats.elements import Matrix, blocks, divided
from moe_torch.formats.scratch import Scratch


class Format(Protocol):
    """A module with these members."""

    MULTIPLES: tuple[int, int]  # What ``pack`` needs to divide the outputs, and the inputs.

    def pack(self, weight: Tensor) -> Matrix:
        """Round a finite fp32 ``[N, K]`` to nearest."""

    def encode(self, scaled: Tensor) -> Tensor:
        """The values nearest to an fp32 ``[N, K]`` over its factors, which this may overwrite."""

    def shape(self, values: torch.Size) -> tuple[int, int]:
        """``(N, K)``, from the shape of a matrix's values."""

    def decode(self, values: Tensor, dtype: torch.dtype, scratch: Scratch) -> Tensor:
        """``[N, K]`` before scaling, dense in either order. It is exact in 16 bits."""

    def factors(self, matrix: Matrix) -> Tensor:
        """What multiplies each block, as ``[blocks down, blocks across]``."""


FORMATS: dict[str, Format] = {
    "int8": int8,
    "fp8": fp8,
    "int4": int4,
    "mxfp4": mxfp4,
    "nvfp4": nvfp4,
}


class Packed(NamedTuple):
    """The fields of a ``Matrix``, each stacked over the experts.

    ``values`` has four dimensions, so that no code can take it for a dense stack.
    """

    values: Tensor
    scale: Tensor
    global_scale: Tensor | None
    format: str
    transposed: bool = False

    @property
    def shape(self) -> tuple[int, int, int]:
        """Of the dense stack that this stands for."""
        rows, columns = FORMATS[self.format].shape(self.values.shape[1:])
        count = self.values.shape[0]
        return (count, columns, rows) if self.transposed else (count, rows, columns)

    @property
    def mT(self) -> "Packed":
        return Packed(self.values, self.scale, self.global_scale, self.format, not self.transposed)

    @property
    def block(self) -> tuple[int, int]:
        """The outputs and inputs that share a scale, as stored."""
        rows, columns = FORMATS[self.format].shape(self.values.shape[1:])
        down, across = self.scale.shape[:0:-1] if self.format == "int4" else self.scale.shape[1:]
        return rows // down, columns // across

    def matrix(self, expert: int) -> Matrix:
        global_scale = None if self.global_scale is None else self.global_scale[expert]
        return Matrix(self.values[expert], self.scale[expert], global_scale)

    def unpack(self, expert: int, dtype: torch.dtype, scratch: Scratch) -> Tensor:
        """One expert's matrix, in ``scratch``: values times scales in fp32, rounded once."""
        weight = unpack(self.matrix(expert), self.format, dtype, scratch)
        return weight.T if self.transposed else weight


def pack(weight: Tensor, format: str) -> Matrix:
    return FORMATS[format].pack(weight.float().contiguous())


def pack_onto(weight: Tensor, grid: Matrix, format: str) -> Matrix:
    """Round with the scales of ``grid``, so that a weight which lies on it does not move."""
    scaled = divided(weight.float().contiguous(), FORMATS[format].factors(grid))
    return grid._replace(values=FORMATS[format].encode(scaled.nan_to_num_(0.0)))


def unpack(matrix: Matrix, format: str, dtype: torch.dtype, scratch: Scratch) -> Tensor:
    factors = FORMATS[format].factors(matrix)
    work = dtype if factors.dtype == dtype and dtype.itemsize == 2 else torch.float32
    weight = FORMATS[format].decode(matrix.values, work, scratch)
    rows, columns = (size // n for size, n in zip(weight.shape, factors.shape, strict=True))
    blocks(weight, rows, columns).mul_(factors.to(work)[:, None, :, None])
    return cast(weight, dtype, scratch)


def cast(weight: Tensor, dtype: torch.dtype, scratch: Scratch) -> Tensor:
    """In the same layout."""
    if weight.dtype == dtype:
        return weight
    out = scratch.get("cast", dtype, weight.numel())
    return out.as_strided(weight.shape, weight.stride()).copy_(weight)


def stack(matrices: Iterable[Matrix], count: int, format: str) -> Packed:
    """Takes one matrix at a time, so that no second copy of the stack is ever held."""
    stacks: list[Tensor] = []
    for expert, matrix in enumerate(matrices):
        fields = [field for field in matrix if field is not None]
        stacks = stacks or [field.new_empty(count, *field.shape) for field in fields]
        for whole, field in zip(stacks, fields, strict=True):
            whole[expert] = field
    return Packed(stacks[0], stacks[1], stacks[2] if stacks[2:] else None, format)


def check_size(name: str, shape: tuple[int, ...], format: str) -> None:
    """Require matrices ``[..., N, K]`` that ``pack`` can take."""
    if not fits(shape, format):
        rows, columns = FORMATS[format].MULTIPLES
        others = ", ".join(repr(other) for other in FORMATS if fits(shape, other))
        raise ValueError(
            f"{name} has matrices of {shape[-2]} outputs by {shape[-1]} inputs, and {format!r} "
            f"needs multiples of {rows} by {columns}; formats that fit: {others}"
        )


def check_finite(name: str, weight: Tensor) -> None:
    """In fp32, in which scales are chosen. Needs no memory of the weight's size."""
    if (
        not weight.is_meta
        and not torch.stack([weight.amin(), weight.amax()]).float().isfinite().all()
    ):
        raise ValueError(f"{name} holds NaN or infinite values, which cannot be quantised")


def fits(shape: tuple[int, ...], format: str) -> bool:
    return not any(size % n for size, n in zip(shape[-2:], FORMATS[format].MULTIPLES, strict=True))
