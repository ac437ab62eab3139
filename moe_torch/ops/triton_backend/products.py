"""Launches of the grouped products whose rows are split among the experts."""

from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from moe_torch.formats.packed import Packed
from moe_torch.kernels import projections
from moe_torch.ops.activations import Nonlinearity, clamp_has_slope_at_bound
from moe_torch.ops.projection import Projection
from moe_torch.ops.triton_backend import descriptors, fp8, launch, settings
from moe_torch.ops.triton_backend.launch import ByTile
from moe_torch.ops.triton_backend.rows import Groups, Quantized, Rows, expert_lanes
from moe_torch.ops.triton_backend.settings import Tile, ceil_div

_DTYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}


class Differentiated(NamedTuple):
    """What ``project_and_differentiate`` fills, where given."""

    dh: Tensor | None
    scaled_a: Tensor | None
    partials: Tensor | None  # Its leading columns.
    dh_fp8: Quantized | None = None


def grouped_product(
    rows: Tensor, weight: Tensor | Packed, counts: Tensor, bias: Tensor | None
) -> Tensor:
    out = rows.new_empty(rows.shape[0], weight.shape[1])
    source, groups = Rows(launch.unit_stride(rows)), Groups(counts.contiguous(), rows.shape[0])
    project(source, Projection(weight, bias), groups, out, zero_tail=True)
    return out


def project(
    rows: Rows,
    p: Projection,
    groups: Groups,
    out: Tensor,
    *,
    factor: float | None = None,
    zero_tail: bool = False,
) -> Tensor | None:
    """Write ``p`` of the rows to ``out``. Like the next two, return ``low_rank`` of them."""
    result = descriptors.of_rows(out, lambda t: (t.m, min(t.n, 64)))
    rest = (_dense(p.bias), result, out if zero_tail else None, out.stride(0), factor)
    return _launch(projections.product, rows, p, groups, rest, _suit_descriptors([out]))


def project_and_activate(
    x: Rows,
    up: Projection,
    groups: Groups,
    step: Nonlinearity,
    seed: Tensor | None,
    h: Tensor | None,
    a: Tensor | None,
) -> Tensor | None:
    """Fill those that are given of the first projection ``h`` and its activation ``a``."""
    parts = 1 + step.gated
    units, halves = up.data.shape[1] // parts, step.gated and not step.interleaved
    to_h = descriptors.of_rows(h, lambda t: (t.m, min(t.n // parts, 64) << step.interleaved))
    to_a = descriptors.of_rows(a, lambda t: (t.m, min(t.n // parts, 64)))
    rest = (_dense(up.bias), seed, to_h, h, to_a, units, step.alpha, step.limit, step.dropout)
    options = _activation(step) | {"DTYPE": _DTYPES[x.matrix.dtype]}
    described = _suit_descriptors([h, a], step, units)
    kernel = projections.project_and_activate
    return _launch(kernel, x, up, groups, rest, described, halves, **options)


def project_and_differentiate(
    dy: Rows,
    scales: Tensor,
    back: Projection,
    groups: Groups,
    step: Nonlinearity,
    seed: Tensor | None,
    h: Tensor,
    out: Differentiated,
) -> Tensor | None:
    """Take ``dy`` through ``back``, the second projection's transpose, and the activation."""

    def band(tile: Tile) -> int:
        """As many rows as the registers hold."""
        is_heavy = step.interleaved or seed is not None or dy.fp8 is not None
        return min(tile.m, (256 if is_heavy else 512) * tile.warps // tile.n)

    to_dh = descriptors.of_rows(out.dh, lambda t: (band(t), t.n << step.interleaved))
    to_a = descriptors.of_rows(out.scaled_a, lambda t: (band(t), t.n))
    partial_stride = 0 if out.partials is None else out.partials.stride(0)
    results = (to_dh, to_a, out.partials, *(out.dh_fp8 or (None, None)), partial_stride)
    rest = (scales, seed, h, *results, step.alpha, step.limit, step.dropout)
    described = _suit_descriptors([out.dh, out.scaled_a], step, back.data.shape[1])
    kernel, options = projections.project_and_differentiate, _activation(step)
    return _launch(kernel, dy, back, groups, rest, described, BAND=ByTile(band), **options)


def low_rank(rows: Rows, p: Projection, groups: Groups) -> Tensor | None:
    """An adapter's rank-wide intermediate, scaled; None without one."""
    if p.lora_a is None:
        return None
    low = rows.matrix.new_empty(rows.height, p.lora_a.shape[1])
    project(Rows(*rows[:2]), Projection(p.lora_a), groups, low, factor=float(p.lora_scale))
    return low


def count_partials(dy: Rows, back: Projection) -> int:
    """The partial sums of a row's ``ds``: one for each tile, whose width tuning leaves alone."""
    return ceil_div(back.data.shape[1], _tiles(dy, back.data, True)[0].n)


def _suit_descriptors(
    results: list[Tensor | None], step: Nonlinearity | None = None, units: int = 0
) -> bool:
    """A descriptor cannot cut a tile off where the gate's columns end and the others begin."""
    if step is not None and step.gated and not step.interleaved and units % 128:
        return False
    return all(descriptors.is_aligned(result) for result in results if result is not None)


def _tiles(rows: Rows, weight: Tensor | Packed, derivative: bool) -> tuple[Tile, ...]:
    num_experts, columns, depth = weight.shape
    arch = launch.machine(rows.matrix.device).arch
    itemsize = rows.matrix.element_size() if rows.fp8 is None else 1
    load = rows.height / num_experts
    tiles = settings.row_tiles(arch, itemsize, load, columns, depth, derivative)
    return settings.for_unpacking(tiles) if isinstance(weight, Packed) else tiles


def _launch(
    kernel: Any,
    rows: Rows,
    p: Projection,
    groups: Groups,
    rest: tuple[Any, ...],
    described: bool,
    halves: bool = False,
    **options: Any,
) -> Tensor | None:
    """Cover the rows by ``p``'s outputs. ``described`` says that the results allow descriptors."""
    low, weight, like = low_rank(rows, p, groups), p.data, rows.matrix
    num_experts, columns, depth = weight.shape
    tiles = _tiles(rows, weight, kernel is projections.project_and_differentiate)
    if low is not None:
        tiles = settings.for_adapter(launch.machine(like.device).arch, tiles)
    if options.get("INTERLEAVED"):
        tiles = settings.for_interleaving(tiles)
    source, source_scale = rows.fp8 or (like, None)
    weights: tuple[Any, ...]
    strides: tuple[int | None, ...] = (None, None, None)
    if isinstance(weight, Packed):
        weights = _packed_pointers(weight)
    elif rows.fp8 is not None:
        weights = (*fp8.quantize_weights(weight, groups.counts), None)
    else:
        weights, strides = (descriptors.of_weight(weight, halves), None, None), weight.stride()
        if len(tiles) > 1 and not (described and descriptors.suits_weight(weight, halves)):
            tiles = settings.without_descriptors(tiles)

    def programs(tile: Tile) -> int:
        most = groups.most_tiles(tile.m) * ceil_div(columns, tile.n)
        return min(most, launch.machine(like.device).processors) if tile.persistent else most

    options.update(PACKING=_packing(weight), RANK=0 if p.lora_b is None else p.lora_b.shape[2])
    options.update(EXPERTS=expert_lanes(num_experts), PRECISION=launch.precision(like))
    table = ByTile(lambda tile: groups.table(tile.m) if tile.persistent else None)
    launch.run_tiled(
        kernel,
        tiles,
        programs,
        *(source, source_scale, rows.tokens, *weights),
        *(low, _dense(p.lora_b), source.stride(0), *strides, columns, depth),
        *(groups.counts, table, groups.rows, num_experts, *rest),
        **options,
    )
    return low


def _activation(step: Nonlinearity) -> dict[str, Any]:
    is_open = step.name == "clamped_swiglu" and not clamp_has_slope_at_bound()
    name = "clamped_swiglu_open" if is_open else step.name
    return {"ACTIVATION": name, "GATED": step.gated, "INTERLEAVED": step.interleaved}


def _packed_pointers(weight: Packed) -> tuple[Tensor, ...]:
    # A kernel's tuple cannot hold None, so the scale also stands in for a missing global one.
    global_scale = weight.scale if weight.global_scale is None else weight.global_scale
    return tuple(tensor.contiguous() for tensor in (weight.values, weight.scale, global_scale))


def _packing(weight: Tensor | Packed) -> tuple[Any, ...] | None:
    if isinstance(weight, Tensor):
        return None
    outputs = weight.shape[2 if weight.transposed else 1]
    bands = 1 if weight.global_scale is None else weight.global_scale.shape[1]
    return weight.format, weight.transposed, *weight.block, outputs // bands


def _dense(small: Tensor | None) -> Tensor | None:
    return None if small is None else small.contiguous()
