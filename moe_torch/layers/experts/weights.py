"""``Storage``: how ``MLPExperts`` holds its weights, whether dense, packed, offloaded or sharded.

Packed values and scales are all uint8 parameters. No cast or mixed precision then touches them,
every collective takes them, and they are sharded and saved as any other parameter is.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from moe_torch.formats import packed
from moe_torch.formats.packed import Packed
from moe_torch.formats.rounded import ROUNDINGS
from moe_torch.layers.common.baseline import IS_MAPPED
from moe_torch.layers.common.init import is_dtensor
from moe_torch.layers.common.protocols import Dim, Sharding
from moe_torch.layers.experts.factors import SIDES, Factors, adapted
from moe_torch.ops import fp8
from moe_torch.ops.offload import Prefetcher
from moe_torch.ops.projection import Projection

# This stands for MLPExperts, which imports this module.
Experts = Any
PRECISIONS = (None, "fp8", *ROUNDINGS)


class Packing(NamedTuple):
    """The parameters of one packed projection, and how to read them."""

    format: str
    scale_dtype: torch.dtype
    names: tuple[str, ...]  # The values come first, then the scale and any global scale.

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


@dataclass(frozen=True, eq=False)
class Storage:
    """The form of some experts' weights. A change of form gives the experts a new ``Storage``.

    The tensors stay the module's parameters, so the methods that read them take the module. A
    reference back to it would keep its memory until the garbage collector ran.

    Attributes:
        names: The parameters of the first and the second projection.
        packings: How each packed projection is read, by its name. Dense ones are absent.
        prefetcher: Brings the weights to the device, if they are offloaded.
        sharding: This rank's part, if ``parallelize`` has sharded them.
        precision: What ``set_expert_precision`` has set.
        path: Where frozen experts lie in their model, for messages.
    """

    names: tuple[str, str]
    packings: Mapping[str, Packing] = field(default_factory=dict)
    prefetcher: Prefetcher | None = None
    sharding: Sharding | None = None
    precision: str | None = None
    path: str = ""

    @property
    def is_packed(self) -> bool:
        return bool(self.packings)

    @property
    def format(self) -> str | None:
        """Of the second projection, if it is packed."""
        return self.packings[self.names[1]].format if self.packings else None

    @property
    def is_offloaded(self) -> bool:
        return self.prefetcher is not None

    @property
    def is_frozen(self) -> bool:
        """Whether the weights cannot change, as packed and offloaded ones cannot."""
        return bool(self.packings) or self.prefetcher is not None

    @property
    def rounding(self) -> str | None:
        """The format that the experts train for, if ``precision`` names one."""
        return self.precision if self.precision in ROUNDINGS else None

    @property
    def needs_factors(self) -> bool:
        """Whether an adapter must hand over its factors, as it cannot add ``BA`` to the weights."""
        return self.is_frozen or self.sharding is not None or self.precision is not None

    def keys(self, name: str) -> tuple[str, ...]:
        """The parameters that hold one projection's weights."""
        return self.packings[name].names if name in self.packings else (name,)

    def tensors(self, experts: Experts) -> dict[str, Tensor]:
        """The parameters that hold both projections' weights, by name."""
        return {key: getattr(experts, key) for name in self.names for key in self.keys(name)}

    def dense_like(self, experts: Experts) -> Tensor:
        """A tensor with the dtype and the device that ordinary weights would have."""
        like: Tensor = getattr(experts, "_empty" if self.is_frozen else "down_proj")
        return like

    def dims(self, experts: Experts) -> dict[str, tuple[Dim, ...]]:
        """What the dimensions count, for each parameter that these experts can have."""
        columns = Dim.GATE_THEN_UP if experts.gated and not experts.interleaved else Dim.WIDTH
        shapes = ((columns, Dim.HIDDEN), (Dim.HIDDEN, Dim.WIDTH))
        dims: dict[str, tuple[Dim, ...]] = {}
        for name, side, (outputs, inputs) in zip(self.names, SIDES, shapes, strict=True):
            for key in self.keys(name):
                dims[key] = (inputs, outputs) if experts.transposed else (outputs, inputs)
            dims[f"{name}_bias"] = (outputs,)
            dims[f"adapter.{side}_weight"] = outputs, inputs
            dims[f"adapter.{side}_bias"] = (outputs,)
            dims[f"adapter.{side}_a"] = Dim.RANK, inputs
            dims[f"adapter.{side}_b"] = outputs, Dim.RANK
        return {name: (Dim.EXPERTS, *rest) for name, rest in dims.items()}

    def weight(self, experts: Experts, name: str) -> Tensor | Packed:
        """This rank's part of one projection, as ``[E, out, in]``."""
        if name in self.packings:
            packing = self.packings[name]
            return packing.read([self._local(key, getattr(experts, key)) for key in packing.names])
        weight: Tensor = getattr(experts, name)
        if self.sharding is not None:
            weight = self.sharding.local(name, weight, self.rounding is None)
        if self.prefetcher is not None and weight.requires_grad:
            raise ValueError(self.refusal("be trained", name))
        return weight.mT if experts.transposed else weight

    def projections(
        self, experts: Experts, wrapped: Sequence[Factors] = ()
    ) -> tuple[Projection, Projection]:
        """Views of this rank's parameters, with the experts' own adapter and the ``wrapped`` ones.

        Those are from PEFT's wrappers around the experts, and every rank holds them whole.
        """
        pair, sharding = [], self.sharding
        for name in self.names:
            bias = getattr(experts, f"{name}_bias")
            if bias is not None and sharding is not None:
                bias = sharding.local(f"{name}_bias", bias)
            pair.append(Projection(self.weight(experts, name), bias))
        if (adapter := experts.adapter) is None and not wrapped:
            return pair[0], pair[1]
        own = () if adapter is None else adapter()
        if sharding is not None:
            own = [f.cut(partial(sharding.local, casts=self.rounding is None)) for f in own]
            wrapped = [factors.cut(sharding.share) for factors in wrapped]
        return adapted(pair, (*own, *wrapped))

    def mark_parameters(self, experts: Experts) -> None:
        """Tell new parameter objects what they hold, as a cast, a copy or a load makes some."""
        if not self.is_frozen and self.sharding is None:
            return
        for name, side in zip(self.names, SIDES, strict=True):
            for key in self.keys(name) if self.is_frozen else ():
                _freeze(getattr(experts, key), self.refusal("be trained", key))
                vars(getattr(experts, key))[IS_MAPPED] = self.is_offloaded
            # PEFT sizes adapters by the dense weight's shape, which it reads by DeepSpeed's name.
            matrix = matrix_shape(experts, side)[:: -1 if experts.transposed else 1]
            vars(getattr(experts, name))["ds_shape"] = (experts.num_experts, *matrix)

    def refusal(self, action: str, key: str | None = None) -> str:
        """The message that a frozen parameter, by default the first, cannot do ``action``."""
        label = f"{self.path}.{key or self.names[0]}".lstrip(".")
        if self.prefetcher is not None:
            return f"{label} is offloaded, so it cannot {action}; load the model without offload"
        return (
            f"{label} is packed, so it cannot {action}; call moe_torch.dequantize_experts(model) "
            "first"
        )

    def check_in_memory(self, action: str) -> None:
        if self.is_offloaded:
            raise ValueError(self.refusal(action))

    def check_whole(self, experts: Experts, name: str, way_out: str) -> None:
        if self.sharding is not None or is_dtensor(experts.down_proj):
            raise ValueError(f"{name or 'model'} is sharded; {way_out}")

    def check_precision(self, experts: Experts, name: str) -> None:
        """Require weights that ``precision`` can round."""
        if self.precision == "fp8":
            self._check_fp8(experts, name)
        elif (format := self.precision) is not None:
            if self.is_packed:
                raise ValueError(
                    f"precision={format!r} rounds dense weights, but {name} has packed experts, "
                    "from which a small update would round away; load the 16-bit model without "
                    "quantize=, and with offload=True if it is too large"
                )
            if self.sharding is not None:
                check_unsplit(format, self.sharding.parts, name)
            for leaf, side in zip(self.names, SIDES, strict=True):
                packed.check_size(f"{name}'s {leaf}", matrix_shape(experts, side), format)

    def _check_fp8(self, experts: Experts, name: str) -> None:
        if self.is_frozen:
            raise ValueError(
                f"precision='fp8' rounds dense weights on their device, but {name} has packed or "
                "offloaded experts; use one or the other"
            )
        width = experts.intermediate_size // (1 if self.sharding is None else self.sharding.parts)
        fp8.check_widths(experts.hidden_size, width, name)
        fp8.check_device(self.dense_like(experts).device, experts.backend)

    def check_state_dict(self, state: Mapping[str, Any], prefix: str) -> None:
        """Refuse a state dict whose weights would be copied in as if they were in our format."""
        for name, packing in self.packings.items():
            scales = [key for key in state if key.startswith(prefix + name) and "_scale_" in key]
            own, values = prefix + packing.names[1], state.get(prefix + name)
            if (values is not None and values.dtype != torch.uint8) or scales not in ([], [own]):
                raise ValueError(
                    f"state_dict holds {prefix}{name} in another format: the model has {own}, and "
                    f"it has {scales[0] if scales else 'dense weights'}; load before "
                    "quantize_experts, or quantise to the format that was saved"
                )

    def _local(self, name: str, parameter: Tensor) -> Tensor:
        return parameter if self.sharding is None else self.sharding.local(name, parameter)


def check_unsplit(format: str, parts: int, name: str) -> None:
    if parts > 1:
        raise ValueError(
            f"precision={format!r} rounds each of {name}'s experts whole, so tensor_dim cannot "
            "split them; name that dimension in expert_dims instead"
        )


def matrix_shape(experts: Experts, side: str) -> tuple[int, int]:
    """``(outputs, inputs)`` of one expert's projection."""
    hidden, width = experts.hidden_size, experts.intermediate_size
    return (width * (2 if experts.gated else 1), hidden) if side == "in" else (hidden, width)


def hold(
    experts: Experts,
    weights: Sequence[Tensor | Packed],
    path: str,
    device: torch.device | None = None,
    prefetcher: Prefetcher | None = None,
) -> None:
    """Replace both projections' weights with these, each ``[E, out, in]``, and freeze them.

    ``device`` is where they compute, if that changes. A ``prefetcher`` makes them offloaded.
    """
    old: Storage = experts.storage
    like = old.dense_like(experts)  # It may be a DTensor, so it makes no tensor itself.
    empty = torch.empty(0, dtype=like.dtype, device=device or like.device)
    packings = {}
    for name, weight in zip(old.names, weights, strict=True):
        for key in old.keys(name)[1:]:
            delattr(experts, key)
        if isinstance(weight, Packed):
            if weight.global_scale is not None and Dim.GATE_THEN_UP in old.dims(experts)[name]:
                # Gate and up each get their own, as in files, so that state dicts have one shape.
                weight = weight._replace(
                    global_scale=weight.global_scale.expand(-1, 2).contiguous()
                )
            packings[name] = Packing.of(name, weight)
            data = (tensor.view(torch.uint8) for tensor in weight[:3] if tensor is not None)
            tensors = dict(zip(packings[name].names, data, strict=True))
        else:
            tensors = {name: weight.mT if experts.transposed else weight}
        for key, tensor in tensors.items():
            experts.register_parameter(key, nn.Parameter(tensor, requires_grad=False))
    experts.storage = new = replace(old, packings=packings, prefetcher=prefetcher, path=path)
    if not new.is_frozen:
        if old.is_frozen:
            del experts._empty
        return
    experts.register_buffer("_empty", empty, persistent=False)
    new.mark_parameters(experts)
    if prefetcher is not None:
        prefetcher.add_layer(list(new.tensors(experts).values()))


class FrozenParameter(nn.Parameter):
    """A parameter that says why it has no gradient."""

    refusal = "a packed or offloaded weight cannot be trained"

    def requires_grad_(self, requires_grad: bool = True) -> Any:
        if requires_grad:
            raise ValueError(f"{self.refusal}, or train adapters over it (moe_torch.add_lora)")
        return self


def _freeze(parameter: Tensor, refusal: str) -> None:
    """Make a parameter a ``FrozenParameter``, in place. A sharded one keeps its class."""
    if type(parameter) in (nn.Parameter, FrozenParameter):
        parameter.requires_grad, parameter.__class__ = False, FrozenParameter
        vars(parameter)["refusal"] = refusal
