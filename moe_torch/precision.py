"""``set_expert_precision``, which also moves PEFT's adapters to the path that rounds."""

from dataclasses import replace
from typing import TypeVar

from torch import nn

from moe_core import checks
from moe_torch.layers.experts.mlp import find_experts

Model = TypeVar("Model", bound=nn.Module)


def set_expert_precision(model: Model, precision: str | None) -> Model:
    """Run the routed experts' forward and input-gradient products in FP8, and return the model.

    Rows are rounded to e4m3 in tiles of 1 by 128, and weights in blocks of 128 by 128, at each
    call. Sums are in fp32. Parameters, their gradients and the state dict keep their dtype. A
    parallelized layer sends its rows in FP8 too. The torch backend emulates the same numbers.

    Args:
        model: Holds ``MLPExperts`` whose two widths are multiples of 128 on each rank.
        precision: ``"fp8"``, or None for the model's own dtype. The same on every rank.

    Raises:
        ValueError: A width does not fit, experts are packed or offloaded, or their GPU has no
            FP8. Nothing has changed.

    Example:
        >>> from moe_torch import SparseMLP
        >>> set_expert_precision(SparseMLP(4, 128, 128), "fp8").experts.precision
        'fp8'

    Reference: DeepSeek-AI, DeepSeek-V3 Technical Report, 2024, section 3.3.
    """
    from moe_torch.hf.peft.accelerate import accelerate_where_needed, check_peft_passes_factors

    checks.check_option("precision", precision, ("fp8", None))
    found = find_experts(model)
    if precision is not None:
        for name, experts in found.items():
            experts.storage.check_fp8(experts, name or "model")
        check_peft_passes_factors(model)
    for experts in found.values():
        experts.storage = replace(experts.storage, precision=precision)
    if precision is not None:
        accelerate_where_needed(model)
    return model
