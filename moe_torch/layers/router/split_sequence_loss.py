"""The balance loss of whole sequences whose pieces lie on several ranks.

The loss is linear in each token's scores, with a slope that follows from all pieces' choices. Those
are joined in backward, so a forward, and its recomputation, sends nothing for it.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from moe_core.balance import sequence_slopes
from moe_torch.layers.common import handles
from moe_torch.layers.ledger.ledger import Ledger


def whole_sequence_loss(
    probs: Tensor,
    indices: Tensor,
    mask: Tensor | None,
    sequence_ids: Tensor | None,
    ledger: Ledger,
    name: str,
) -> Tensor:
    """A 0 with the gradient of this rank's part of the loss. Backward reports it under ``name``."""
    first = indices[..., :1]
    ids = torch.zeros_like(first) if sequence_ids is None else sequence_ids[..., None].long()
    real = torch.ones_like(first) if mask is None else mask[..., None].long()
    tokens = torch.cat([ids, real, indices + 1], -1)  # So that a row of zeros is padding.
    loss: Tensor = _WholeSequences.apply(probs, tokens, ledger.key, name)  # type: ignore[no-untyped-call]
    return loss


class _WholeSequences(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, probs: Tensor, tokens: Tensor, key: Tensor, name: str) -> Tensor:
        ctx.name = name
        ctx.save_for_backward(probs, tokens, key)
        return probs.new_zeros(())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _gradient(grad, *ctx.saved_tensors, ctx.name), None, None, None


@torch.library.custom_op(
    "moe_torch::whole_sequence_gradient", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,)
)
def _gradient(grad: Tensor, probs: Tensor, tokens: Tensor, key: Tensor, name: str) -> Tensor:
    ledger: Ledger = handles.find(key)
    group = ledger.dispatcher.sequence_group()
    rows, (length, width) = tokens.shape[:-2].numel(), tokens.shape[-2:]
    shapes = _gathered(tokens.new_tensor([rows, length]), group).tolist()
    if len(batches := {shape[0] for shape in shapes}) > 1:
        raise ValueError(
            f"the ranks along sequence_dim must hold pieces of the same sequences, but have "
            f"{sorted(batches)} of them; give a rank without tokens pieces of length 0"
        )
    padded = tokens.new_zeros(rows, max(shape[1] for shape in shapes), width)
    padded[:, :length] = tokens.reshape(rows, length, width)
    whole = torch.cat(list(_gathered(padded, group)), 1)
    ids, real, indices = whole[..., 0], whole[..., 1] > 0, whole[..., 2:] - 1
    start = group.rank() * padded.shape[1]
    own = slice(start, start + length)
    slopes = sequence_slopes(indices, probs.shape[-1], real, ids, probs.dtype, own).view(
        probs.shape
    )
    ledger.report_in_backward(name, _gathered((slopes * probs).sum()[None], group).sum())
    # The ranks' gradients are averaged, and their parts of the loss must add up.
    return grad * group.size() * slopes


def _gathered(tensor: Tensor, group: dist.ProcessGroup) -> Tensor:
    found = tensor.expand(group.size(), *tensor.shape).clone()
    if tensor.numel():
        dist.all_gather(list(found), tensor, group=group)
    return found


_gradient.register_fake(lambda grad, probs, *_: probs.new_empty(probs.shape))
