"""Launches of the fused top-k and of its gradient."""

import functools

import torch
from torch import Tensor

from moe_core.scores import selection_scores
from moe_torch.kernels import topk
from moe_torch.ops.tensors import power_of_two
from moe_torch.ops.triton_backend import launch
from moe_torch.ops.triton_backend.settings import ceil_div


def top_k(
    logits: Tensor,
    k: int,
    score: str,
    normalize: bool,
    bias: Tensor | None,
    groups: tuple[int, int] | None,
    group_score: str,
    mask: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """``moe_core.route`` of checked fp32 ``logits[..., E]``, at a scale of 1."""
    # Torch computes the keys, as Triton's exponential rounds in another way.
    plain = bias is None and groups is None
    keys = None if plain else selection_scores(logits, score).contiguous()
    num_groups, top_groups = groups or (1, 1)
    group_size, num_tokens = logits.shape[-1] // num_groups, logits.shape[:-1].numel()
    weights = logits.new_empty(*logits.shape[:-1], k)
    indices = torch.empty_like(weights, dtype=torch.int64)
    constants = _plan_top_k(num_groups, group_size, k)
    launch.run(
        topk.top_k,
        -(-num_tokens // constants["TOKENS"]),
        logits.contiguous(),
        keys,
        None if bias is None else bias.float().contiguous(),
        None if mask is None else launch.as_bytes(mask),
        *(weights, indices, num_tokens, num_groups, group_size, k, top_groups),
        SCORE=score,
        NORMALIZE=normalize,
        GROUP_SCORE=group_score,
        **constants,
    )
    return weights, indices


@functools.cache
def _plan_top_k(num_groups: int, group_size: int, k: int) -> dict[str, int]:
    groups, members = power_of_two(num_groups), power_of_two(group_size)
    tokens = min(max(1024 // (groups * members), 1), 128)
    return {"TOKENS": tokens, "SLOTS": power_of_two(k), "GROUPS": groups, "MEMBERS": members}


def differentiate(
    grad: Tensor,
    routing: tuple[Tensor, Tensor],
    logits: Tensor | None,
    mask: Tensor | None,
    num_experts: int,
    score: str,
    normalize: bool,
) -> Tensor:
    """The gradient of the logits, from that of the weights which ``top_k`` gave."""
    *shape, k = grad.shape
    out, lanes = grad.new_empty(*shape, num_experts), power_of_two(num_experts)
    num_tokens, tokens = grad.shape[:-1].numel(), min(max(1024 // lanes, 1), 128)
    launch.run(
        topk.differentiate_top_k,
        ceil_div(num_tokens, tokens),
        *(grad.contiguous(), *(part.contiguous() for part in routing)),
        None if logits is None else logits.contiguous(),
        None if mask is None else launch.as_bytes(mask),
        *(out, num_tokens, num_experts, k),
        SCORE=score,
        NORMALIZE=normalize,
        TOKENS=tokens,
        EXPERTS=lanes,
        **launch.all_registers(launch.machine(grad.device)),
    )
    return out
