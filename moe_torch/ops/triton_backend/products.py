"""Launches of the grouped products whose rows are split among the experts."""

from typing import Any, NamedTuple

from torch import Tensor

from moe_torch.formats.packed import Packed
from moe_torch.kernels import projections
from moe_torch.ops.activations import Nonlinearity, clamp_has_slope_at_bound
from moe_torch.ops.projection import Projection
from moe_torch.ops.triton_backend import launch, settings
from moe_torch.ops.triton_backend.settings import Tile, ceil_div, power_of_two


class Rows(NamedTuple):
    """Rows in expert order: ``matrix[tokens]``, or ``matrix`` itself."""

    matrix: Tensor
    tokens: Tensor | None = None

    @property
    def height(self) -> int:
        return (self.matrix if self.tokens is None else self.tokens).shape[0]


class Differentiated(NamedTuple):
    """What ``project_and_differentiate`` fills, where given."""

    dh: Tensor | None
    scaled_a: Tensor | None
    partials: Tensor | None  # Its leading columns.


def grouped_product(
    rows: Tensor, weight: Tensor | Packed, counts: Tensor, bias: Tensor | None
) -> Tensor:
    out = rows.new_empty(rows.shape[0], weight.shape[1])
    source = Rows(launch.unit_stride(rows))
    project(source, Projection(weight, bias), counts.contiguous(), out, zero_tail=True)
    return out


def project(
    rows: Rows,
    p: Projection,
    counts: Tensor,
    out: Tensor,
    *,
    factor: float | None = None,
    zero_tail: bool = False,
) -> Tensor | None:
    """Write ``p`` of the rows to ``out``. Like the next two, return ``low_rank`` of them."""
    low = low_rank(rows, p, counts)
    pointers = (*rows, *_pointers(p.data), _dense(p.bias), low, _dense(p.lora_b), counts, out)
    rest = (rows.matrix.stride(0), *_strides(p.data), out.stride(0), factor)
    _launch(projections.product, pointers, out.shape[0], p, 1, rest, ZERO_TAIL=zero_tail)
    return low


def project_and_activate(
    x: Rows,
    up: Projection,
    counts: Tensor,
    step: Nonlinearity,
    seed: Tensor | None,
    h: Tensor | None,
    a: Tensor | None,
) -> Tensor | None:
    """Fill those that are given of the first projection ``h`` and its activation ``a``."""
    low = low_rank(x, up, counts)
    pointers = (
        *x,
        *_pointers(up.data),
        _dense(up.bias),
        low,
        _dense(up.lora_b),
        counts,
        seed,
        h,
        a,
    )
    rest = (x.matrix.stride(0), *_strides(up.data), step.alpha, step.limit, step.dropout)
    kernel, parts = projections.project_and_activate, 2 if step.gated else 1
    _launch(kernel, pointers, x.height, up, parts, rest, **_activation(step))
    return low


def project_and_differentiate(
    dy: Rows,
    scales: Tensor,
    back: Projection,
    counts: Tensor,
    step: Nonlinearity,
    seed: Tensor | None,
    h: Tensor,
    out: Differentiated,
) -> Tensor | None:
    """Take ``dy`` through ``back``, the second projection's transpose, and the activation."""
    low = low_rank(dy, back, counts)
    pointers = (*dy, scales, *_pointers(back.data), low, _dense(back.lora_b), counts, seed, h, *out)
    partial_stride = 0 if out.partials is None else out.partials.stride(0)
    strides = (dy.matrix.stride(0), *_strides(back.data), partial_stride)
    rest = (*strides, step.alpha, step.limit, step.dropout)
    kernel = projections.project_and_differentiate
    _launch(kernel, pointers, dy.height, back, 1, rest, **_activation(step))
    return low


def low_rank(rows: Rows, p: Projection, counts: Tensor) -> Tensor | None:
    """An adapter's rank-wide intermediate, scaled; None without one."""
    if p.lora_a is None:
        return None
    low = rows.matrix.new_empty(rows.height, p.lora_a.shape[1])
    project(rows, Projection(p.lora_a), counts, low, factor=float(p.lora_scale))
    return low


def count_partials(dy: Rows, back: Projection) -> int:
    """The partial sums of a row's ``ds``: one for each tile, whose width tuning leaves alone."""
    return ceil_div(back.data.shape[1], _tiles(dy.matrix, dy.height, back.data, True)[0].n)


def _tiles(like: Tensor, rows: int, weight: Tensor | Packed, derivative: bool) -> tuple[Tile, ...]:
    num_experts, columns, depth = weight.shape
    arch, itemsize = launch.machine(like.device).arch, like.element_size()
    tiles = settings.row_tiles(arch, itemsize, rows / num_experts, columns, depth, derivative)
    return settings.for_unpacking(tiles) if isinstance(weight, Packed) else tiles


def _launch(
    kernel: Any,
    pointers: tuple[Any, ...],
    rows: int,
    p: Projection,
    parts: int,
    rest: tuple[float | None, ...],
    **options: Any,
) -> None:
    """Cover ``rows`` by ``p``'s outputs, of which ``parts`` columns make one unit."""
    like, weight = pointers[0], p.data
    num_experts, columns, depth = weight.shape
    tiles = _tiles(like, rows, weight, kernel is projections.project_and_differentiate)

    def programs(m: int, n: int) -> int:
        # The counts stay on the device, so allow a ragged tile for each group and for the tail.
        return (rows + min(num_experts + 1, rows) * (m - 1)) // m * ceil_div(columns, n)

    sizes = (rows, num_experts, columns // parts, depth)
    options.update(PACKING=_packing(weight), RANK=0 if p.lora_b is None else p.lora_b.shape[2])
    options.update(EXPERTS=expert_lanes(num_experts), PRECISION=launch.precision(like))
    launch.run_tiled(kernel, tiles, programs, *pointers, *sizes, *rest, **options)


def expert_lanes(num_experts: int) -> int:
    """The length of a kernel's vector of counts. Up to 128 experts, one variant serves all."""
    return max(power_of_two(num_experts), 128)


def _activation(step: Nonlinearity) -> dict[str, Any]:
    is_open = step.name == "clamped_swiglu" and not clamp_has_slope_at_bound()
    name = "clamped_swiglu_open" if is_open else step.name
    return {"ACTIVATION": name, "GATED": step.gated, "INTERLEAVED": step.interleaved}


def _pointers(weight: Tensor | Packed) -> tuple[Tensor | None, ...]:
    if isinstance(weight, Tensor):
        return weight, None, None
    # A kernel's tuple cannot hold None, so the scale also stands in for a missing global one.
    global_scale = weight.scale if weight.global_scale is None else weight.global_scale
    return tuple(tensor.contiguous() for tensor in (weight.values, weight.scale, global_scale))


def _strides(weight: Tensor | Packed) -> tuple[int | None, ...]:
    return weight.stride() if isinstance(weight, Tensor) else (None, None, None)


def _packing(weight: Tensor | Packed) -> tuple[Any, ...] | None:
    if isinstance(weight, Tensor):
        return None
    outputs = weight.shape[2 if weight.transposed else 1]
    bands = 1 if weight.global_scale is None else weight.global_scale.shape[1]
    return weight.format, weight.transposed, *weight.block, outputs // bands


def _dense(small: Tensor | None) -> Tensor | None:
    return None if small is None else small.contiguous()
