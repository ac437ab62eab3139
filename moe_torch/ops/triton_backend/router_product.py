"""Launches of the router's products."""

import torch
from torch import Tensor

from moe_torch.kernels import router_product as kernels
from moe_torch.ops.tensors import power_of_two
from moe_torch.ops.triton_backend import launch
from moe_torch.ops.triton_backend.settings import ceil_div

_FEW_TOKENS, _LEAST_PIECE = 64, 256


def product(rows: Tensor, right: Tensor, mask: Tensor | None, dtype: torch.dtype) -> Tensor:
    """``rows[T, K] @ right[K, N]``."""
    out = rows.new_empty(rows.shape[0], right.shape[1], dtype=dtype)
    # With few tokens, narrow tiles spread the weight over the processors.
    m, n, k = (16, 16, 128) if rows.shape[0] <= _FEW_TOKENS else (64, _columns(right), 32)
    programs = ceil_div(rows.shape[0], m) * ceil_div(right.shape[1], n)
    _launch(programs, rows, right, mask, out, 0, False, (m, n, k))
    return out


def over_tokens(rows: Tensor, right: Tensor, mask: Tensor | None, dtype: torch.dtype) -> Tensor:
    """``right[T, N].T @ rows[T, K]``. The tokens are cut in pieces, so that all processors work."""
    (tokens, height), width, n = rows.shape, right.shape[1], _columns(right)
    tiles = ceil_div(height, 64) * ceil_div(width, n)
    wanted = ceil_div(2 * launch.machine(rows.device).processors, tiles)
    piece = max(ceil_div(tokens, wanted), _LEAST_PIECE)
    parts = ceil_div(tokens, piece)
    partials = rows.new_empty(parts, width, height, dtype=torch.float32)
    _launch(parts * tiles, rows, right, mask, partials, piece, True, (64, n, 32))
    out = rows.new_empty(width, height, dtype=dtype)
    arguments = (partials, out, out.numel(), parts)
    launch.run(kernels.add_parts, ceil_div(out.numel(), 512), *arguments, BLOCK=512)
    return out


def _columns(right: Tensor) -> int:
    return min(max(power_of_two(right.shape[1]), 16), 128)


def _launch(
    programs: int,
    rows: Tensor,
    right: Tensor,
    mask: Tensor | None,
    out: Tensor,
    piece: int,
    sums_tokens: bool,
    tile: tuple[int, int, int],
) -> None:
    launch.run(
        kernels.router_product,
        programs,
        *(rows, right, None if mask is None else launch.as_bytes(mask), out, rows.shape[0], piece),
        *(rows.shape[1], right.shape[1], *rows.stride(), *right.stride()),
        OVER_TOKENS=sums_tokens,
        **launch.all_registers(launch.machine(rows.device)),
        **dict(zip(("BLOCK_M", "BLOCK_N", "BLOCK_K"), tile, strict=True)),
    )
