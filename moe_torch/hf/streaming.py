"""``named_weights``: a model's weights as its publisher's files hold them, a layer at a time."""

import itertools
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from moe_core import checks
from moe_torch import internals
from moe_torch.formats.packed import Packed
from moe_torch.formats.rounded import Rounded
from moe_torch.formats.scratch import Scratch
from moe_torch.formats.updates import merged
from moe_torch.hf import private_api
from moe_torch.hf.adapters.saving import whole
from moe_torch.hf.blocks import settings
from moe_torch.hf.blocks.block import converted_blocks
from moe_torch.hf.folders.origin import Origin
from moe_torch.hf.folders.skeleton import Skeleton
from moe_torch.hf.folders.source import source_of
from moe_torch.hf.folders.writing import Writer, packed_of
from moe_torch.hf.peft.accelerate import peft_layers
from moe_torch.hf.wrappers import (
    base_of,
    is_peft_model,
    is_transformers_model,
    stock_name,
    unwrapped,
)
from moe_torch.layers.common import baseline, peft_wrappers
from moe_torch.layers.experts.factors import SIDES, Factors
from moe_torch.layers.experts.mlp import MLPExperts
from moe_torch.ops.projection import Projection

_LAYER = re.compile(r".*?\.\d+\.|")


def named_weights(model: nn.Module, *, unpack: bool = False) -> Iterator[tuple[str, Tensor]]:
    """Yield each weight as the publisher's files hold it, as an inference engine's update needs.

    Adapters, ours and PEFT's, are merged into copies, and shards are gathered. The model does not
    change, and no more than a layer is copied at a time. For a sharded model every rank must take
    every item, and gets all of them. Tensors that the model does not hold are left out. Experts
    that train for a format are rounded to it, and come in the model's dtype.

    Args:
        model: A converted transformers model, or a ``PeftModel`` around one.
        unpack: Expand packed experts to the model's dtype. Adapters on those need it.

    Raises:
        ValueError: A stock model with these weights would compute something else. It is raised by
            the call, before any item.

    Example::

        engine.load_weights(named_weights(model))
    """
    from moe_torch.distributed.mesh.sync import reshard, whole_group

    checks.check_option("unpack", unpack, (True, False))
    base = base_of(outer := unwrapped(model))
    if not (is_transformers_model(base) and converted_blocks(base)):
        raise ValueError(
            f"model ({type(base).__name__}) is no converted transformers model; see "
            "replace_moe_layer"
        )
    if is_peft_model(outer) and outer.active_peft_config.is_prompt_learning:
        raise ValueError("model has a learned prompt, which no weight can hold; use LoRA")
    whole_group(base)
    reshard(outer)
    skeleton = Skeleton(base, source_of(base))
    settings.check_stock_routing(skeleton.settings, "change that back")
    for pair in skeleton.own.all_tied_weights_keys.items():
        _check_tied(base, *pair)
    for name, block in converted_blocks(base).items():
        if (
            block._stacked.storage.is_packed
            and not unpack
            and (block._stacked.adapter is not None or _factors(block))
        ):
            raise ValueError(
                f"{stock_name(name)} has adapters on packed experts, whose format cannot hold "
                "their update; pass unpack=True, and give the engine dense experts"
            )
    writer, source = Writer(base, skeleton, True, unpack), source_of(base)
    snapshot = source.intact() if source and source.is_quantized and not unpack else None
    origin = None if snapshot is None else Origin(snapshot, skeleton.own, writer)
    return _stream(base, skeleton, writer, origin)


@torch.no_grad()
def _stream(
    model: Any, skeleton: Skeleton, writer: Writer, origin: Origin | None
) -> Iterator[tuple[str, Tensor]]:
    from moe_torch.distributed.mesh.sharding import folded_parameters

    folded, tied = folded_parameters(model), skeleton.own.all_tied_weights_keys
    others = _others(model, folded)
    kept = origin if origin is not None and origin.is_kept else None
    for _, layer in itertools.groupby(others, lambda item: _LAYER.match(item[0])[0]):  # type: ignore[index]
        state = {skeleton.name(key): value for key, value in layer if key not in tied}
        yield from private_api.as_stored(skeleton.whole, state).items()
    for path, block in converted_blocks(model).items():
        experts, every = block._stacked, range(block._stacked.num_experts)
        for side, leaf in zip(SIDES, experts.storage.names, strict=True):
            name = f"{stock_name(path)}.experts.{leaf}"
            parameters = [
                whole(getattr(experts, key), folded) for key in experts.storage.keys(leaf)
            ]
            if not writer.is_packed(name):
                factors = [f for f in _factors(block) if f.side == side]
                parameters = [_merged(experts, leaf, parameters, factors, folded)]
            elif kept is not None and kept.has_scales(name, parameters, every):
                yield from kept.experts(name, parameters, every)
                continue
            yield from writer.tensors(name, parameters, every)


def _check_tied(model: nn.Module, first: str, second: str) -> None:
    """An engine reads one of two tensors that the config ties, and takes it for both."""
    modules = [model.get_submodule(name.rpartition(".")[0]) for name in (first, second)]
    is_adapted = any(peft_layers(module) for module in modules)
    if is_adapted or model.get_parameter(first) is not model.get_parameter(second):
        raise ValueError(
            f"{first} differs from {second}, to which the config ties it; leave both without "
            "adapters, or set tie_word_embeddings=False in the model's config and the engine's"
        )


def _others(
    module: nn.Module, folded: Mapping[Tensor, int], path: str = ""
) -> Iterator[tuple[str, Tensor]]:
    """All tensors but the experts' weights, by the names of a model without wrappers."""
    inner = peft_wrappers.unwrapped(module)
    if isinstance(inner, MLPExperts):
        own = baseline.saved_tensors(inner)
        for name in sorted(own.keys() - inner.storage.tensors(inner).keys()):
            values = whole(own[name], folded)
            sides = dict(zip((f"{n}_bias" for n in inner.storage.names), SIDES, strict=True))
            if name in sides and (copies := _copies(inner, sides[name])) is not None:
                values = values.index_copy(0, copies[0], whole(copies[1].bias, folded))
            yield stock_name(path + name), values
        return
    if peft_wrappers.is_wrapper(module):
        from moe_torch.hf.peft.peft_internals import merged_copy

        gathered = {
            id(p): nn.Parameter(whole(p, folded).clone(), False) for p in module.parameters()
        }
        module = merged_copy(module, gathered)
    for name, tensor in baseline.saved_tensors(module).items():
        if tensor.is_meta:
            raise ValueError(
                f"{path}{name} is on the meta device; load the model without a device_map"
            )
        yield stock_name(path + name), whole(tensor, folded)
    for name, child in internals.children(module).items():
        yield from _others(child, folded, f"{path}{name}.")


def _copies(experts: MLPExperts, side: str) -> tuple[Tensor, Projection] | None:
    """The experts that ``train_experts`` has chosen, and their copies."""
    adapter: Any = experts.adapter
    copies = None if adapter is None else adapter.copies(side)
    return None if copies is None else (adapter.indices, copies)


def _factors(block: Any) -> list[Factors]:
    """The updates of a block's experts, from our adapter and from PEFT's wrappers."""
    experts: MLPExperts = block._stacked
    found = [] if experts.adapter is None else list(experts.adapter())
    for layer in peft_layers(block.experts).values():
        from moe_torch.hf.peft import peft_internals

        if (parameter := peft_internals.adapted_parameter(layer)) in experts.storage.names:
            side = SIDES[experts.storage.names.index(parameter)]
            found += peft_internals.active_factors(layer, side)
        elif parameter is not None:
            raise ValueError(f"PEFT adapts the experts' {parameter}; call merge_and_unload() first")
    return found


def _merged(
    experts: MLPExperts,
    leaf: str,
    parameters: list[Tensor],
    factors: list[Factors],
    folded: Mapping[Tensor, int],
) -> Tensor:
    """A dense stack with its updates and any rounding, laid out as the experts hold theirs."""
    rounding = experts.storage.rounding
    copies = _copies(experts, SIDES[experts.storage.names.index(leaf)])
    if not (factors or copies or experts.storage.is_packed or rounding):
        return parameters[0]
    like = experts.storage.dense_like(experts)
    if experts.storage.is_packed:
        stack: Tensor | Packed = packed_of(experts, leaf, parameters)
    else:
        stack = parameters[0].mT if experts.transposed else parameters[0]
    p, device = Projection(stack), parameters[0].device
    for _, a, b, scale in factors:
        p = p.with_lora(whole(a, folded).to(device), whole(b, folded).to(device), scale)
    if rounding is not None and isinstance(stack, Tensor):
        result = Rounded(stack, p.lora_a, p.lora_b, p.lora_scale, rounding).dense(like.dtype)
    else:
        result, scratch = torch.empty(stack.shape, dtype=like.dtype, device=device), Scratch(device)
        wide = checks.wide_dtype(like.dtype)
        for e, out in enumerate(result):
            weight = stack.unpack(e, wide, scratch) if isinstance(stack, Packed) else stack[e]
            if p.lora_a is None or p.lora_b is None:
                out.copy_(weight)
            else:
                merged(weight, p.lora_a[e], p.lora_b[e], p.lora_scale, out, scratch)
    if copies is not None:
        own = whole(copies[1].data, folded).to(device)
        own = own if rounding is None else Rounded(own, None, None, 1.0, rounding).dense(like.dtype)
        result[copies[0].to(device)] = own
    return result.mT if experts.transposed else result
