"""Launches of the grouped products whose rows are split among the experts."""

from typing import Any, NamedTuple

from torch import Tensor
from triton.tools.ragged_tma import create_ragged_descriptor

from moe_torch.formats.packed import Packed
from moe_torch.formats.rounded import Rounded
from moe_torch.kernels import projections
from moe_torch.ops.activations import Nonlinearity
from moe_torch.ops.projection import Projection
from moe_torch.ops.triton_backend import descriptors, fp8, launch, packed
from moe_torch.ops.triton_backend.product_plans import (
    NO_EPILOGUE,
    Epilogue,
    plan_product,
    row_tiles,
)
from moe_torch.ops.triton_backend.rows import Groups, Quantized, Rows
from moe_torch.ops.triton_backend.settings import Tile, ceil_div
from moe_torch.ops.triton_backend.tuning import Launch

# These are places among the arguments of each kernel.
_WEIGHT, _STRIDES, _TABLE, _FIRST_EXPERT = 3, 9, 15, 18


class Differentiated(NamedTuple):
    """What ``project_and_differentiate`` fills, where given."""

    dh: Tensor | None
    scaled_a: Tensor | None
    partials: Tensor | None  # Only its leading columns are filled.
    dh_fp8: Quantized | None = None


def grouped_product(
    rows: Tensor, weight: Tensor | Packed, counts: Tensor, bias: Tensor | None
) -> Tensor:
    out = rows.new_empty(rows.shape[0], weight.shape[1])
    source, groups = (
        Rows(launch.unit_stride(rows)),
        Groups(counts.contiguous(), rows.shape[0], rows),
    )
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
    bias = None if p.bias is None else p.bias.contiguous()
    rest = (bias, out, out if zero_tail else None, out.stride(0), factor)
    return _launch(projections.product, rows, p, groups, NO_EPILOGUE, rest)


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
    bias = None if up.bias is None else up.bias.contiguous()
    units = up.data.shape[1] // (1 + step.gated)
    rest = (bias, seed, h, h, a, units, step.alpha, step.limit, step.dropout)
    epilogue = (step.name, step.gated, step.interleaved, seed is not None)
    return _launch(projections.project_and_activate, x, up, groups, epilogue, rest)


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
    partial_stride = 0 if out.partials is None else out.partials.stride(0)
    results = (*out[:3], *(out.dh_fp8 or (None, None)), partial_stride)
    rest = (scales, seed, h, *results, step.alpha, step.limit, step.dropout)
    epilogue = (step.name, step.gated, step.interleaved, seed is not None)
    return _launch(projections.project_and_differentiate, dy, back, groups, epilogue, rest)


def low_rank(rows: Rows, p: Projection, groups: Groups) -> Tensor | None:
    """An adapter's rank-wide intermediate, scaled; None without one."""
    if p.lora_a is None:
        return None
    low = rows.matrix.new_empty(groups.rows, p.lora_a.shape[1])
    source = rows if rows.fp8 is None else Rows(rows.matrix, rows.tokens)
    project(source, Projection(p.lora_a), groups, low, factor=float(p.lora_scale))
    return low


def count_partials(dy: Rows, back: Projection, groups: Groups) -> int:
    """The partial sums of a row's ``ds``: one for each tile, whose width tuning leaves alone."""
    # Backward's matrix is transposed, so its outputs are the inputs that are stored.
    shape = back.data.shape
    can_pair = shape[1] % 2 == 0 if isinstance(back.data, Packed) else None
    tiles = row_tiles(groups.conditions, shape, can_pair, dy.fp8 is not None, True)
    return ceil_div(shape[1], tiles[0].n)


def _launch(
    kernel: Any, rows: Rows, p: Projection, groups: Groups, epilogue: Epilogue, rest: Any
) -> Tensor | None:
    """Cover the rows by ``p``'s outputs. ``rest`` are the arguments that only this kernel has."""
    weight, shape, in_fp8 = p.data, p.data.shape, rows.fp8 is not None
    low, lora_b, rank = None, None, 0
    if isinstance(weight, Rounded):  # torch's operations round it, for this one launch.
        weight = weight.dense(rows.matrix.dtype)
    elif p.lora_b is not None:
        low, lora_b, rank = low_rank(rows, p, groups), p.lora_b.contiguous(), p.lora_b.shape[2]
    weights: tuple[Any, ...]
    strides: tuple[int | None, ...] = (None, None, None)
    packing = None
    if isinstance(weight, Packed):
        weights, packing = weight[:3], packed.packing_of(weight, shape)
    elif in_fp8:
        weights = (*fp8.quantize_weights(weight, groups.counts), None)
    else:
        if weight.dtype != rows.matrix.dtype:  # An offloaded layer is cast on its device.
            weight = weight.to(rows.matrix.dtype)
        weights, strides = (weight, None, None), weight.stride()
    source, source_scale = rows.fp8 or (rows.matrix, None)
    before = (source, source_scale, rows.tokens, *weights, low, lora_b, source.stride(0), *strides)
    sizes = (shape[1], shape[2], groups.counts, None, groups.rows, groups.num_experts, None)
    args: list[Any] = [*before, *sizes, *rest]

    key = (shape, strides, packing, rank, rows.tokens is not None, in_fp8, epilogue)
    plan = plan_product(kernel, groups.conditions, *key, True)
    if plan.results and not (
        descriptors.suits_weight(weights[0], plan.halves)
        and all(args[i] is None or descriptors.is_aligned(args[i]) for i in plan.results)
    ):
        plan = plan_product(kernel, groups.conditions, *key, False)

    def bind(tile: Tile) -> tuple[int, list[Any]] | list[Launch]:
        programs = groups.most_tiles(tile.m) * plan.across[tile]
        if not (packing or tile.persistent or tile.described):
            return programs, args
        own = list(args)
        if packing and isinstance(weight, Packed):
            own[_WEIGHT : _WEIGHT + 3] = packed.pointers(weight, tile, source.dtype)
            if tile.unpacked:
                options = {**plan.constants, **plan.options[tile]}
                return _through_scratch(Launch(kernel, programs, own, options), packing, groups)
        if tile.persistent:
            programs = min(programs, groups.conditions.machine.processors)
            own[_TABLE] = groups.table(tile.m)
        if tile.described:
            own[_WEIGHT] = descriptors.of_weight(weights[0], plan.halves, tile)
            for i, block in zip(plan.results, plan.blocks[tile], strict=True):
                # A ragged descriptor cuts a store off at the end of an expert's rows.
                own[i] = None if args[i] is None else create_ragged_descriptor(args[i], block)
        return programs, own

    launch.run_tiled(plan, bind)
    return low


def _through_scratch(whole: Launch, packing: tuple[Any, ...], groups: Groups) -> list[Launch]:
    """For each group of experts, a launch that unpacks it, and then the dense kernel's."""
    args, launches = list(whole.args), []
    tensors = tuple(args[_WEIGHT : _WEIGHT + 3])
    scratch = args[0].new_empty(whole.options["GROUP"], *packing[2:4])
    args[_WEIGHT : _WEIGHT + 3] = scratch, None, None
    args[_STRIDES : _STRIDES + 3] = (scratch.mT if packing[1] else scratch).stride()
    for first, unpack in packed.unpacked_groups(tensors, packing, groups.counts, scratch):
        args[_FIRST_EXPERT] = first
        launches += [unpack, whole._replace(args=tuple(args))]
    return launches
