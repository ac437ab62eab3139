"""``merge_lora``: adding the adapters' update to the experts' weights."""

import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from moe_torch.formats import packed
from moe_torch.formats.elements import Matrix
from moe_torch.formats.packed import Packed
from moe_torch.formats.scratch import Scratch
from moe_torch.formats.updates import merged
from moe_torch.layers.experts.adapter import ExpertAdapter
from moe_torch.layers.experts.factors import SIDES
from moe_torch.layers.experts.lora import find_adapters
from moe_torch.layers.experts.mlp import MLPExperts
from moe_torch.layers.experts.quantize import EXPANDED, expand
from moe_torch.layers.experts.weights import hold
from moe_torch.ops.projection import Projection

Model = TypeVar("Model", bound=nn.Module)

# Requantising is refused when its error is more than this share of the update's squared norm.
_MOST_LOST = 0.5

Replaced = Mapping[int, Tensor]  # The matrices that take some experts' place, by their numbers.


@torch.no_grad()
def merge_lora(model: Model, *, requantize: bool = False) -> Model:
    """Add the experts' adapters to their weights, in place, and remove them.

    The weights stay frozen.

    Args:
        model: Has adapters from ``add_lora`` or ``load_lora``, or the copies that
            ``train_experts`` makes.
        requantize: Packed experts become dense, with a warning, as only then is the function the
            same. True rounds each merged expert again, with its old scales unless new ones fit it
            better.

    Raises:
        ValueError: A weight is sharded, offloaded, parametrized or tied, or ``requantize`` would
            round most of the update away. Nothing has changed.

    Example:
        >>> from moe_torch import SparseMLP, add_lora
        >>> layer = merge_lora(add_lora(SparseMLP(4, 16, 32), rank=2, alpha=4))
        >>> list(layer.experts.state_dict())
        ['gate_up_proj', 'down_proj']
    """
    adapted = find_adapters(model)
    if not adapted:
        raise ValueError(
            f"model ({type(model).__name__}) has no expert adapters from add_lora or "
            "train_experts; to merge PEFT's, call its merge_and_unload()"
        )
    holders = Counter(_place(p) for m in model.modules() for p in m.parameters(recurse=False))
    for name, (experts, adapter) in adapted.items():
        experts.storage.check_whole(
            experts, name, "load its checkpoint on one process, and merge there"
        )
        experts.storage.check_in_memory("take an adapter's update")
        if (obstacle := _merge_obstacle(experts, adapter, holders)) is not None:
            raise ValueError(f"cannot merge into {name or 'model'}: {obstacle}")
        if requantize and experts.storage.is_packed:
            _check_finite(name, adapter)
    small = {n: e for n, (e, _) in adapted.items() if e.storage.is_packed}
    if requantize:
        rescales = _choose_scales(small)
    elif small:
        warnings.warn(EXPANDED, stacklevel=3)
    for name, (experts, adapter) in adapted.items():
        if requantize and experts.storage.is_packed:
            triples = zip(_sides(experts), rescales[name], strict=True)
            hold(experts, [_packed_again(*side, rescale) for side, rescale in triples], name)
        else:
            expand(experts)
            for p, replaced in _sides(experts):
                add_update(p)
                for expert, weight in replaced.items():
                    p.data[expert] = weight  # type: ignore[index]
        for side, leaf in zip(SIDES, experts.storage.names, strict=True):
            if (copies := adapter.copies(side)) is not None and copies.bias is not None:
                getattr(experts, f"{leaf}_bias")[adapter.indices] = copies.bias
        del experts.adapter
        experts.adapter = None
    return model


def add_update(p: Projection) -> None:
    """Add a dense projection's adapter to its weights, in place."""
    if isinstance(p.data, Tensor) and p.lora_a is not None and p.lora_b is not None:
        scratch = Scratch(p.data.device)
        for weight, a, b in zip(p.data, p.lora_a, p.lora_b, strict=True):
            merged(weight, a, b, p.lora_scale, weight, scratch)


def _sides(experts: MLPExperts) -> Iterator[tuple[Projection, Replaced]]:
    adapter: Any = experts.adapter
    for side, p in zip(SIDES, experts.storage.projections(experts), strict=True):
        copies = adapter.copies(side)
        yield p, {} if copies is None else dict(zip(adapter.numbers, copies.data, strict=True))


def _choose_scales(found: Mapping[str, MLPExperts]) -> dict[str, list[bool]]:
    """For each projection, whether new scales fit it better. Raises if the update would be lost."""
    rescales: dict[str, list[bool]] = {name: [] for name in found}
    update = lost = 0.0
    for name, experts in found.items():
        for p, replaced in _sides(experts):
            errors = {False: 0.0}
            if isinstance(stack := p.data, Packed) and (replaced or p.lora_a is not None):
                scratch = Scratch(stack.values.device)
                errors |= {True: 0.0} if packed.fits(stack.shape, stack.format) else {}
                for expert, (before, after) in enumerate(_weights(stack, p, replaced)):
                    update += float((after - before).square().sum())
                    for rescale in errors:
                        matrix = _rounded(before, after, stack, expert, rescale)
                        result = packed.unpack(matrix, stack.format, torch.float32, scratch)
                        errors[rescale] += float((result - after).square().sum())
            rescales[name].append(min(errors, key=errors.__getitem__))
            lost += min(errors.values())
    if update and lost > _MOST_LOST * update:
        raise ValueError(
            "requantize=True would lose the fine-tune, as most of the update rounds away; keep the "
            "adapter apart with moe_torch.hf.save_lora, or merge into dense experts with "
            "merge_lora(model). To ship them packed, train with set_expert_precision"
        )
    return rescales


def _weights(stack: Packed, p: Projection, replaced: Replaced) -> Iterator[tuple[Tensor, Tensor]]:
    """Each expert's matrix in fp32, without its update and with it."""
    scratch = Scratch(stack.values.device)
    for expert in range(stack.shape[0]):
        weight = stack.unpack(expert, torch.float32, scratch)
        if p.lora_a is None or p.lora_b is None:
            yield weight, replaced.get(expert, weight).float()
            continue
        a, b = p.lora_a[expert], p.lora_b[expert]
        yield weight, merged(weight, a, b, p.lora_scale, torch.empty_like(weight), scratch)


def _rounded(before: Tensor, after: Tensor, stack: Packed, expert: int, rescale: bool) -> Matrix:
    old = stack.matrix(expert)
    new = (
        packed.pack(after, stack.format) if rescale else packed.pack_onto(after, old, stack.format)
    )
    # An expert that has not changed keeps its bytes, unless new scales have another layout.
    return old if _form(new) == _form(old) and torch.equal(before, after) else new


def _packed_again(p: Projection, replaced: Replaced, rescale: bool) -> Tensor | Packed:
    stack: Any = p.data
    if not isinstance(stack, Packed) or (p.lora_a is None and not replaced):
        return stack  # type: ignore[no-any-return]
    weights = enumerate(_weights(stack, p, replaced))
    matrices = (_rounded(before, after, stack, e, rescale) for e, (before, after) in weights)
    return packed.stack(matrices, stack.shape[0], stack.format)


def _form(matrix: Matrix) -> list[Any]:
    return [None if tensor is None else (tensor.shape, tensor.dtype) for tensor in matrix]


def _check_finite(path: str, adapter: ExpertAdapter) -> None:
    for name, factor in adapter.named_parameters(f"{path}.adapter".lstrip(".")):
        packed.check_finite(name, factor)


def _merge_obstacle(
    experts: MLPExperts, adapter: ExpertAdapter, holders: Counter[int]
) -> str | None:
    """Why writing to the weights would not change what the experts, and only they, compute."""
    if experts.storage.is_packed:  # New weights take their place.
        is_meta = any(parameter.is_meta for parameter in experts.parameters())
        return "it is offloaded or on the meta device; load it whole first" if is_meta else None
    stored = dict(experts.named_parameters(recurse=False))
    for name in (
        name
        for name, side in zip(experts.storage.names, SIDES, strict=True)
        if side in getattr(adapter, "sizes", SIDES)
    ):
        weight = stored.get(name)
        if type(weight) is not nn.Parameter or weight.element_size() < 2:
            return f"{name} is parametrized, pruned or quantized; undo that first"
        if any(t.is_meta for t in (weight, *adapter.parameters())):
            return f"{name} or its adapter is offloaded or on the meta device; load it whole first"
        if holders[_place(weight)] > 1 or (len(weight) > 1 and weight.stride(0) == 0):
            return f"{name} is tied to another weight; give each its own copy first"
        if weight.is_inference() and not torch.is_inference_mode_enabled():
            return f"{name} was made in inference mode; merge under torch.inference_mode()"
    return None


def _place(parameter: Tensor) -> int:
    """The same for tied parameters."""
    plain = type(parameter) is nn.Parameter and parameter.layout == torch.strided
    return parameter.data_ptr() if plain else id(parameter)
