"""``quantize_experts``, which also moves PEFT's adapters to the path that reads packed weights."""

from typing import TypeVar

from torch import nn

from moe_torch.layers.experts.quantize import pack_experts

Model = TypeVar("Model", bound=nn.Module)


def quantize_experts(model: Model, format: str) -> Model:
    """Round the experts' weights to a small format, in place, and return the model.

    They are then frozen, while routers, biases and adapters can still train. Activations keep
    their dtype. No more than one expert is ever held unpacked. Build the optimizer afterwards.
    Experts that ``set_expert_precision`` has set to this format keep their outputs.

    The bytes are those of compressed-tensors, or for FP8 those of transformers. In a state dict the
    values are ``experts.<projection>``, the scales ``experts.<projection>_<format>_scale_<dtype>``,
    and NVFP4's second ones ``experts.<projection>_global_scale``. All are uint8, so casts leave
    them alone. To load one, pack the model first, which costs nothing on the meta device.

    Args:
        model: Holds ``MLPExperts``, on any device, ``"meta"`` included, and is not yet sharded.
        format: ``"int8"``, ``"fp8"``, ``"int4"``, ``"mxfp4"`` or ``"nvfp4"``.

    Raises:
        ValueError: A weight is not finite, or has a size that the format cannot hold. Nothing has
            changed.

    Example:
        >>> from moe_torch import SparseMLP
        >>> layer = quantize_experts(SparseMLP(4, 64, 32), "int4")
        >>> sum(p.nbytes for p in layer.experts.parameters()) / (4 * 3 * 64 * 32)
        0.5625
    """
    from moe_torch.hf.peft.accelerate import accelerate_where_needed, check_peft_passes_factors

    check_peft_passes_factors(model)
    pack_experts(model, format)
    accelerate_where_needed(model)
    return model
