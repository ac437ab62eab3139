"""Packing the experts' weights, and expanding them again."""

from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor, nn

from moe_core import checks
from moe_torch.formats import packed
from moe_torch.formats.packed import FORMATS, Packed
from moe_torch.formats.scratch import Scratch
from moe_torch.layers.common import baseline
from moe_torch.layers.common.init import checked_factory
from moe_torch.layers.common.peft_wrappers import adapted_stack, unwrapped
from moe_torch.layers.experts.mlp import MLPExperts, find_experts
from moe_torch.layers.experts.weights import hold

Model = TypeVar("Model", bound=nn.Module)

EXPANDED = "merging has expanded the packed experts to dense weights, which take more memory"


@torch.no_grad()
def pack_experts(model: nn.Module, format: str) -> None:
    """``quantize_experts``, but for PEFT's wrappers."""
    checks.check_option("format", format, tuple(FORMATS))
    every = find_experts(model)
    wrapped = {unwrapped(module) for module in model.modules() if adapted_stack(module)}
    found = {
        path: experts
        for path, experts in every.items()
        if _needs_packing(path, experts, format, experts.adapter is not None or experts in wrapped)
    }
    for path, experts in found.items():
        resume = baseline.suspend_for_packing(experts)
        experts.storage = replace(experts.storage, precision=None)
        hold(experts, [pack_stack(dense, format) for dense in _dense_stacks(experts)], path)
        resume()


@torch.no_grad()
def dequantize_experts(model: Model, dtype: torch.dtype | None = None) -> Model:
    """Expand packed experts to dense weights, in place, and return the model.

    The model computes what it did, to rounding. The new weights are frozen, and can be unfrozen.

    Args:
        model: Has packed experts, and is neither sharded nor offloaded.
        dtype: Default: the one that dense experts would now have in this model.

    Example:
        >>> from moe_torch import SparseMLP, quantize_experts
        >>> layer = dequantize_experts(quantize_experts(SparseMLP(4, 64, 32), "int4"))
        >>> layer.experts.down_proj.shape, layer.experts.down_proj.dtype
        (torch.Size([4, 64, 32]), torch.float32)
    """
    checked_factory(None, dtype)
    if dtype is not None and dtype.itemsize < 2:
        raise ValueError(f"dtype={dtype} has under 16 bits; for those, see quantize_experts")
    found = {name: e for name, e in find_experts(model).items() if e.storage.is_packed}
    if not found:
        raise ValueError(
            f"model ({type(model).__name__}) has no packed experts; see quantize_experts"
        )
    for name, experts in found.items():
        experts.storage.check_whole(
            experts, name, "load its checkpoint on one process, and expand it there"
        )
        experts.storage.check_in_memory("be expanded")
    for experts in found.values():
        resume = baseline.suspend_for_packing(experts)
        expand(experts, dtype)
        resume()
    return model


def pack_stack(dense: Tensor, format: str) -> Packed:
    """``dense[E, out, in]``, which has been checked."""
    if dense.is_meta:
        matrix = packed.pack(dense[0], format)
        return packed.stack([matrix], len(dense), format)
    return packed.stack((packed.pack(weight, format) for weight in dense), len(dense), format)


@torch.no_grad()
def expand(experts: MLPExperts, dtype: torch.dtype | None = None) -> None:
    """Replace one module's packed weights with dense ones."""
    like, stacks = experts.storage.dense_like(experts), []
    scratch = Scratch(like.device)
    for name in experts.storage.names:
        source = experts.storage.weight(experts, name)
        if not isinstance(source, Packed):
            return
        dense = like.new_empty((source.mT if experts.transposed else source).shape, dtype=dtype)
        stacks.append(dense := dense.mT if experts.transposed else dense)
        for expert in () if dense.is_meta else range(len(dense)):
            dense[expert] = source.unpack(expert, dense.dtype, scratch)
    hold(experts, stacks, "")


def _needs_packing(path: str, experts: MLPExperts, format: str, is_adapted: bool) -> bool:
    """Raises if these experts cannot be packed."""
    experts.storage.check_whole(experts, path, "call quantize_experts before parallelize or FSDP")
    if experts.precision is not None and experts.storage.rounding != format:
        raise ValueError(
            f"{path or 'model'} has precision={experts.precision!r}, and packing to {format!r} "
            "would change its outputs; call set_expert_precision(model, None) first"
        )
    if experts.precision is not None and is_adapted:
        raise ValueError(
            f"{path or 'model'} rounds its weights together with their adapters; call merge_lora "
            "or PEFT's merge_and_unload first"
        )
    if (storage := experts.storage).is_frozen:
        if {packing.format for packing in storage.packings.values()} == {format}:
            return False
        raise ValueError(storage.refusal(f"be quantised to {format!r}"))
    stored = dict(experts.named_parameters(recurse=False))
    for name, dense in zip(experts.storage.names, _dense_stacks(experts), strict=True):
        label = f"{path}.{name}".lstrip(".")
        if type(stored.get(name)) is not nn.Parameter or dense.element_size() < 2:
            raise ValueError(f"{label} is parametrized, pruned or quantised; undo that first")
        if dense.is_meta and "forward" in vars(experts):
            raise ValueError(f"{label} is offloaded by a device map; load it whole first")
        packed.check_size(label, dense.shape, format)
        packed.check_finite(label, dense)
    return True


def _dense_stacks(experts: MLPExperts) -> list[Tensor]:
    stacks = (experts.storage.weight(experts, name) for name in experts.storage.names)
    return [stack for stack in stacks if isinstance(stack, Tensor)]
