"""Changing the form of the experts' weights: dense, packed or offloaded."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from moe_torch.formats.packed import Packed
from moe_torch.layers.common.protocols import Dim
from moe_torch.layers.experts.mlp import MLPExperts
from moe_torch.layers.experts.weights import Frozen, Packing, check_incoming
from moe_torch.ops.offload import Prefetcher


def hold(
    experts: MLPExperts,
    weights: Sequence[Tensor | Packed],
    path: str,
    device: torch.device | None = None,
    prefetcher: Prefetcher | None = None,
) -> None:
    """Replace both projections' weights with these, each ``[E, out, in]``, and freeze them.

    ``device`` is where they compute, if that changes. A ``prefetcher`` makes them offloaded.
    """
    like = experts._dense_like  # Which may be a DTensor.
    empty = torch.empty(0, dtype=like.dtype, device=device or like.device)
    packings, was_frozen = {}, experts._frozen is not None
    for name, weight in zip(experts._names, weights, strict=True):
        for key in experts._stored_names(name)[1:]:
            delattr(experts, key)
        if isinstance(weight, Packed):
            if weight.global_scale is not None and Dim.GATE_THEN_UP in experts._dims[name]:
                # One each for gate and up, as in files, so that state dicts have one shape.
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
    experts._frozen = Frozen(path, packings, prefetcher) if packings or prefetcher else None
    if experts._frozen is None:
        if was_frozen:
            del experts._empty
        return
    if not experts._checks_loading:
        experts._checks_loading = True
        experts.register_load_state_dict_pre_hook(_before_loading)  # type: ignore[no-untyped-call]
        experts.register_load_state_dict_post_hook(_after_loading)  # type: ignore[no-untyped-call]
    experts.register_buffer("_empty", empty, persistent=False)
    experts._mark_parameters()
    if prefetcher is not None:
        prefetcher.add_layer(list(experts._stored().values()))


def _before_loading(experts: MLPExperts, state: dict[str, Any], prefix: str, *_: Any) -> None:
    if experts._frozen is not None:
        check_incoming(experts._frozen, state, prefix)


def _after_loading(experts: MLPExperts, keys: Any) -> None:
    experts._mark_parameters()
