"""The gradient identities under ``torch.compile``, with or without ``torch.func`` inside it.

Importing this file loads the compiler, so that happens only while compiling.
"""

from typing import Any

import torch
from torch import Tensor

from moe_core.identities import WITH_TANGENT, AttachLoss, ScaleGradient


def apply_compiled(name: str, *inputs: float | Tensor) -> Tensor:
    result: Tensor
    if in_transform():
        result = apply_opaquely(name, *inputs)
    else:
        # Only a traced Function may keep a scale that changes later, and it may not define jvp.
        traced: Any = AttachLoss if name == "attach_loss" else ScaleGradient
        result = traced.apply(*inputs)
    return result


# Under a transform, the compiler's front end can take a tensor to need no gradient, and then drops
# a Function's backward without a word. It does not look inside this.
@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def apply_opaquely(name: str, *inputs: float | Tensor) -> Tensor:
    result: Tensor = WITH_TANGENT[name].apply(*inputs)
    return result


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def is_exporting() -> bool:
    """Untraced, as torch 2.11 takes its own function to be true in any traced code."""
    return torch.compiler.is_exporting()


class _WithoutSetupContext(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any) -> None:
        return None


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def in_transform() -> bool:
    """Every ``torch.func`` transform refuses a Function that has no ``setup_context``."""
    try:
        _WithoutSetupContext.apply()  # type: ignore[no-untyped-call]
    except RuntimeError:
        return True
    return False
