"""``barrier``: keeps Inductor from reading a scatter's result before it is written.

Up to torch 2.13, fusing two loops on a CPU can drop a reader's dependence on a write in place, and
a router's gradient is then silently wrong. A custom operator is never fused, so it keeps its place.

Reference: pytorch/pytorch, pull request 185873.
"""

import torch
from torch import Tensor

IS_NEEDED = torch.__version__ < "2.14"


def barrier(tensor: Tensor) -> Tensor:
    """The same values. Wraps a scatter's result, and a gather's input, whose gradient is one."""
    if not (IS_NEEDED and torch.compiler.is_compiling() and tensor.is_cpu):
        return tensor
    from moe_core.transforms import apply_opaquely, is_exporting

    if is_exporting():  # Other runtimes lack the operator.
        return tensor
    copy: Tensor = apply_opaquely("barrier", tensor)
    return copy
