"""Launches of the kernels for a microbatch's counts and losses."""

from typing import Any

import torch
from torch import Tensor

from moe_torch.kernels import balance as kernels
from moe_torch.ops.tensors import power_of_two
from moe_torch.ops.triton_backend import launch
from moe_torch.ops.triton_backend.settings import ceil_div

_MOST_CHUNKS = 512  # One program adds them.


def measure(
    logits: Tensor,
    mask: Tensor | None,
    chosen: Tensor,
    kept: Tensor | None,
    score: str,
    balance_coef: float | None,
    z_coef: float | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The loss, the ledger's slots and values, and the slopes that ``differentiate`` takes."""
    num_tokens, num_experts, sizes = _sizes(logits)
    lanes, step = sizes["EXPERTS"], sizes["TOKENS"]
    chunk = max(ceil_div(num_tokens, _MOST_CHUNKS * step), 1) * step
    chunks = ceil_div(num_tokens, chunk)
    counts = logits.new_empty(chunks, 2, lanes, dtype=torch.int32)
    sums = logits.new_empty(chunks, lanes + 2)
    flags = None if mask is None else launch.as_bytes(mask)
    registers = launch.all_registers(launch.machine(logits.device))
    launch.run(
        kernels.measure_chunks,
        chunks,
        *(logits.contiguous(), flags, chosen.contiguous()),
        *(None if kept is None else kept.contiguous(), counts, sums),
        *(num_tokens, num_experts, chosen.shape[-1], chunk),
        SCORE=score,
        **registers,
        **sizes,
    )
    slots, values = counts.new_empty(4, num_experts, dtype=torch.int64), logits.new_empty(3)
    loss, slopes = logits.new_empty(()), logits.new_empty(num_experts + 1)
    launch.run(
        kernels.add_chunks,
        1,
        *(counts, sums, slots, values, loss, slopes, chunks, num_experts),
        *(balance_coef or 0.0, z_coef or 0.0),
        BALANCE=balance_coef is not None,
        Z=z_coef is not None,
        CHUNKS=2 * step,
        **registers,
        EXPERTS=lanes,
    )
    return loss, slots, values, slopes


def differentiate(
    grad: Tensor,
    logits: Tensor,
    mask: Tensor | None,
    slopes: Tensor,
    score: str,
    balance: bool,
    z: bool,
) -> Tensor:
    (num_tokens, num_experts, sizes), out = _sizes(logits), logits.new_empty(logits.shape)
    flags = None if mask is None else launch.as_bytes(mask)
    launch.run(
        kernels.differentiate_losses,
        ceil_div(num_tokens, sizes["TOKENS"]),
        *(logits.contiguous(), flags, slopes, grad, out, num_tokens, num_experts),
        SCORE=score,
        BALANCE=balance,
        Z=z,
        **sizes,
    )
    return out


def _sizes(logits: Tensor) -> tuple[int, int, dict[str, Any]]:
    lanes = max(power_of_two(logits.shape[-1]), 16)
    sizes = {"TOKENS": max(1024 // lanes, 1), "EXPERTS": lanes}
    return logits.shape[:-1].numel(), logits.shape[-1], sizes
