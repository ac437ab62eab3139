"""List what a default layer would launch on a GPU, in a training step and to decode a token.

It runs on the CPU with the kernels recorded, not run, and with no value read by the host:

    python -m benchmarks.launches
"""

from unittest import mock

import torch
from torch.profiler import profile, record_function

from benchmarks.kernel_report import recording
from moe_core import checks
from moe_torch import SparseMLP, with_aux_loss
from moe_torch.ops import triton_backend
from moe_torch.ops.triton_backend import launch

# These allocate, or describe the same memory anew. Any copy that they make shows inside them.
NO_LAUNCH = {"empty", "empty_strided", "as_strided", "view", "_unsafe_view", "detach", "alias"}
NO_LAUNCH |= {
    "to",
    "contiguous",
    "promote_types",
    "_reshape_alias",
    "new_empty",
    "empty_like",
    "reshape",
}
NO_LAUNCH |= {"mT", "numpy_T", "permute", "transpose", "expand", "split_with_sizes"}


def count_launches(layer, tokens, candidate=0):
    """The names of our kernels, and of torch's operations that would be kernels."""
    x = torch.zeros(tokens, layer.gate.hidden_size, dtype=layer.experts.down_proj.dtype)
    x, dy, loss = x.requires_grad_(layer.training), x.detach().clone(), torch.ones(())

    layer.zero_grad()

    def record(kernel, programs, *args, **options):
        if programs:
            with record_function(f"ours::{kernel.__name__}"):
                pass

    with (
        recording("sm_90", candidate),
        mock.patch.object(launch, "run", record),
        mock.patch.object(triton_backend, "obstacle", return_value=None),
        mock.patch.object(checks, "is_readable", return_value=False),
        torch.set_grad_enabled(layer.training),
        profile() as profiler,
    ):
        y = layer(x)
        if layer.training:
            with_aux_loss(_Loss.apply(y, dy, loss), layer).backward(loss)
    tops = (event for event in profiler.events() if event.cpu_parent is None)
    return [name for event in tops for name in _launches(event)]


class _Loss(torch.autograd.Function):
    """The rest of a model, which launches nothing here."""

    @staticmethod
    def forward(ctx, y, dy, loss):
        ctx.dy = dy
        return loss.detach()

    @staticmethod
    def backward(ctx, grad):
        return ctx.dy, None, None


def _launches(event):
    owner, _, name = event.name.rpartition("::")
    inner = [found for child in event.cpu_children for found in _launches(child)]
    is_launch = owner == "ours" or (owner == "aten" and name not in NO_LAUNCH)
    return [name] if is_launch and len(inner) < 2 else inner


if __name__ == "__main__":
    layer = SparseMLP(128, 128, 128, router_top_k=8, backend="triton", dtype=torch.bfloat16)
    for title, names in (
        ("Training", count_launches(layer, 8192)),
        ("Training with persistent tiles", count_launches(layer, 8192, 3)),
        ("Decoding", count_launches(layer.eval(), 1)),
    ):
        print(f"{title}: {len(names)}\n  {', '.join(names)}")
