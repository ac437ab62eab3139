"""How ``MLPExperts`` holds weights that are packed or offloaded.

Values and scales are all uint8 parameters. No cast or mixed precision then touches them, every
collective takes them, and they are sharded and saved as any other parameter is.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from moe_torch.formats.packed import Packed
from moe_torch.ops.offload import Prefetcher


class Packing(NamedTuple):
    """The parameters of one packed projection, and how to read them."""

    format: str
    scale_dtype: torch.dtype
    names: tuple[str, ...]  # Of the values, the scale and any global scale.

    @classmethod
    def of(cls, name: str, stack: Packed) -> "Packing":
        # Bytes do not show their format, so the key does: no other state dict can then load.
        scale = f"{name}_{stack.format}_scale_{str(stack.scale.dtype).removeprefix('torch.')}"
        rest = () if stack.global_scale is None else (f"{name}_global_scale",)
        return cls(stack.format, stack.scale.dtype, (name, scale, *rest))

    def read(self, tensors: list[Tensor]) -> Packed:
        for name, tensor in zip(self.names, tensors, strict=True):
            if tensor.dtype != torch.uint8:
                raise TypeError(
                    f"{name} holds {self.format} bytes, but now has dtype {tensor.dtype}; to "
                    "replace packed weights, call moe_torch.dequantize_experts(model) first"
                )
        global_scale = tensors[2].view(torch.float32) if tensors[2:] else None
        return Packed(tensors[0], tensors[1].view(self.scale_dtype), global_scale, self.format)


@dataclass(frozen=True)
class Frozen:
    """Why the weights of some experts cannot change.

    Attributes:
        path: Of the experts in their model, for messages.
        packings: By the projection's name. Empty if the weights are dense.
        prefetcher: Set if they are offloaded.
    """

    path: str
    packings: dict[str, Packing]
    prefetcher: Prefetcher | None = None

    def refusal(self, name: str, action: str) -> str:
        label = f"{self.path}.{name}".lstrip(".")
        if self.prefetcher is not None:
            return f"{label} is offloaded, so it cannot {action}; load the model without offload"
        return (
            f"{label} is packed, so it cannot {action}; call moe_torch.dequantize_experts(model) "
            "first"
        )


class FrozenParameter(nn.Parameter):
    """Says why it has no gradient."""

    refusal = "a packed or offloaded weight cannot be trained"

    def requires_grad_(self, requires_grad: bool = True) -> Any:
        if requires_grad:
            raise ValueError(f"{self.refusal}, or train adapters over it (moe_torch.add_lora)")
        return self


def mark(parameter: Tensor, refusal: str) -> None:
    """Make it a ``FrozenParameter``, in place. A sharded one stays what it is."""
    if type(parameter) in (nn.Parameter, FrozenParameter):
        parameter.requires_grad, parameter.__class__ = False, FrozenParameter
        vars(parameter)["refusal"] = refusal


def check_incoming(frozen: Frozen, state: dict[str, Any], prefix: str) -> None:
    """Refuse a state dict whose weights would be copied in as if they were in our format."""
    for name, packing in frozen.packings.items():
        scales = [key for key in state if key.startswith(prefix + name) and "_scale_" in key]
        own, values = prefix + packing.names[1], state.get(prefix + name)
        if (values is not None and values.dtype != torch.uint8) or scales not in ([], [own]):
            raise ValueError(
                f"state_dict holds {prefix}{name} in another format: the model has {own}, and it "
                f"has {scales[0] if scales else 'dense weights'}; load before quantize_experts, or "
                "quantise to the format that was saved"
            )
