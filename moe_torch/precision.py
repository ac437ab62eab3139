"""``set_expert_precision``, which also moves PEFT's adapters to the path that rounds."""

from dataclasses import replace
from typing import TypeVar

from torch import nn

from moe_core import checks
from moe_torch.layers.experts.mlp import find_experts
from moe_torch.layers.experts.weights import PRECISIONS

Model = TypeVar("Model", bound=nn.Module)


def set_expert_precision(model: Model, precision: str | None) -> Model:
    """Train the routed experts through a rounding, and return the model.

    ``"int8"``, ``"int4"``, ``"mxfp4"`` and ``"nvfp4"`` train for that format. Each call rounds
    ``W + BA`` as merging and then ``quantize_experts`` would, so those two change no output.
    Gradients pass straight through to W, A and B, and no rounded weight is saved for backward.

    ``"fp8"`` runs the forward and input-gradient products in FP8. Rows are rounded to e4m3 in tiles
    of 1 by 128, and weights in blocks of 128 by 128, with sums in fp32. Adapters are not rounded. A
    parallelized layer sends its rows in FP8 too. The torch backend emulates the same numbers.

    Parameters, their gradients and the state dict keep their dtype.

    For a format, the sum is rounded to the stored weight's dtype first, also under autocast. FSDP's
    ``param_dtype`` is refused, as it would hand over narrower copies. Scratch is one expert on the
    torch backend, and otherwise one projection of one layer.

    In FP8, a scale is the least power of two that brings its tile within 448, so a rounded value is
    exact in bf16. Weight gradients, biases and adapters use the rounded rows in the model's dtype.
    A NaN or an infinity makes its tile NaN, so a loss scaler still sees it. In bf16 the exchange
    sends about 0.76 of its bytes. The composed path emulates FP8 on a GPU too, and second and
    forward-mode derivatives are refused.

    Args:
        model: Holds dense ``MLPExperts``, with sizes that the format can hold. For ``"fp8"`` they
            are not offloaded, and their widths on each rank are multiples of 128.
        precision: One of those, or None for the model's own dtype. The same on every rank.

    Raises:
        ValueError: The experts are not such, or their GPU has no FP8. Nothing has changed.

    Example:
        >>> import torch
        >>> from moe_torch import SparseMLP, quantize_experts
        >>> layer, x = set_expert_precision(SparseMLP(4, 64, 32), "int4").eval(), torch.randn(3, 64)
        >>> torch.allclose(layer(x), quantize_experts(layer, "int4")(x))
        True

    References: Jacob et al., Quantization and Training of Neural Networks, 2018; Bondarenko et al.,
    Low-Rank Quantization-Aware Training for LLMs, 2024; DeepSeek-AI, DeepSeek-V3 Technical Report,
    2024, section 3.3.
    """
    from moe_torch.hf.peft.accelerate import accelerate_where_needed, check_peft_passes_factors

    checks.check_option("precision", precision, PRECISIONS)
    found = find_experts(model)
    changed = {experts: replace(experts.storage, precision=precision) for experts in found.values()}
    if precision is not None:
        for name, experts in found.items():
            changed[experts].check_precision(experts, name or "model")
        check_peft_passes_factors(model)
    for experts, storage in changed.items():
        experts.storage = storage
    if precision is not None:
        accelerate_where_needed(model)
    return model
