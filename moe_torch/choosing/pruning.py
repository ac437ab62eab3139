"""``prune_experts``: removing experts, with all that names them."""

import copy
import inspect
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from moe_torch import internals
from moe_torch.choosing.counts import follow_config, follow_count
from moe_torch.choosing.layers import Choice, checked_choice, experts_of, find_layers
from moe_torch.formats.packed import Packed
from moe_torch.layers.common import baseline
from moe_torch.layers.common.init import is_dtensor
from moe_torch.layers.common.peft_wrappers import adapted_stack, router_weight, variants
from moe_torch.layers.common.protocols import as_one_model
from moe_torch.layers.experts.mlp import MLPExperts, find_experts
from moe_torch.layers.experts.weights import hold
from moe_torch.layers.router.policy import BIAS_NAME, GateOwner
from moe_torch.layers.router.renumbering import router_tensors
from moe_torch.layers.router.router import Router
from moe_torch.layers.router.rules import Rules
from moe_torch.layers.sparse_mlp import SparseMLP
from moe_torch.ops.offload import Prefetcher
from moe_torch.ops.projection import put_together, take_apart

Model = TypeVar("Model", bound=nn.Module)

_BEFORE_SHARDING = "prune before parallelize, ddp and fsdp, or from its folder with moe-torch prune"


class _Cut(NamedTuple):
    """A tensor, and the positions along one of its dimensions that stay."""

    tensor: Tensor
    dim: int
    kept: list[int]


class _Plan(NamedTuple):
    """A layer's checked pruning, which has changed nothing yet."""

    layer: Any
    experts: MLPExperts
    kept: list[int]
    outputs: list[int]  # The router's that stay: those, and then any zero experts.
    rules: Rules
    cuts: list[_Cut]

    @property
    def counts(self) -> dict[int, int]:
        """The new number of outputs and of experts, by the old one."""
        outputs = {self.layer._policy.rules.num_experts: len(self.outputs)}
        return outputs | {self.experts.num_experts: len(self.kept)}


def prune_experts(model: Model, chosen: Choice) -> Model:
    """Keep the chosen experts, in their order, and remove the others, in place.

    The model then computes what it would with the removed experts' logits at minus infinity. The
    router's rows, biases, adapters, counts and a transformers config all follow. Packed experts
    keep their bytes, and offloaded ones move to a new temporary file. Gradients are cleared; build
    the optimizer afterwards.

    An MTP layer is exported with all its experts, so an engine can no longer draft with it. PEFT's
    adapter on a router is refused. So is saving unequal layers where the config has one count, and
    saving an adapter of a model that was pruned after loading.

    Args:
        model: Holds ``SparseMLP`` layers, and is not yet wrapped or sharded.
        chosen: The numbers of the experts to keep, by their layer's name, as
            ``ExpertProfile.select`` gives. Other layers stay whole.

    Raises:
        ValueError: A layer would have fewer experts than a token needs, or uneven groups; or its
            router cannot follow. Nothing has changed.

    Example:
        >>> layer = prune_experts(SparseMLP(4, 16, 32, 2), {"": [0, 1, 3]})
        >>> layer.gate.weight.shape, layer.experts.down_proj.shape
        (torch.Size([3, 16]), torch.Size([3, 16, 32]))

    Reference: Lasby et al., REAP the Experts, 2025.
    """
    from moe_torch.hf.folders.source import source_of

    layers, whole = find_layers(model), as_one_model(model)
    if any(isinstance(module, DistributedDataParallel) for module in whole.modules()):
        raise ValueError(f"model is wrapped in DDP; {_BEFORE_SHARDING}")
    numbers = checked_choice("chosen", chosen, layers)
    plans = {
        n: _plan(n or "model", layers[n], kept)
        for n, kept in numbers.items()
        if len(kept) < experts_of(n, layers[n]).num_experts
    }
    _check_unshared(whole, plans)
    moved = {p.experts: _mapped_again(p) for p in plans.values() if p.experts.storage.is_offloaded}
    if (source := source_of(whole)) is not None:
        source.note_pruned({f"{name}.experts": p.experts.num_experts for name, p in plans.items()})
    for plan in plans.values():
        _carry_out(plan)
    prefetcher = Prefetcher()
    for experts in find_experts(whole).values() if moved else ():
        if (storage := experts.storage).is_offloaded:
            stacks = moved.get(experts) or [storage.weight(experts, n) for n in storage.names]
            hold(experts, stacks, storage.path, prefetcher=prefetcher)
    if plans:
        follow_config(whole)
    return model


def _plan(name: str, layer: SparseMLP, kept: list[int]) -> _Plan:
    experts, policy = experts_of(name, layer), layer._policy
    if policy is None or not (isinstance(layer, GateOwner) or isinstance(layer.gate, Router)):
        raise ValueError(
            f"{name} has a custom gate ({type(layer.gate).__name__}), which cannot be pruned; make "
            "it a subclass of Router"
        )
    is_sharded = any(map(is_dtensor, layer.parameters())) or internals.is_fsdp_managed(experts)
    if is_sharded or experts.storage.sharding is not None:
        raise ValueError(f"{name} is sharded; {_BEFORE_SHARDING}")
    if experts.down_proj.is_meta and "forward" in vars(experts):
        raise ValueError(f"{name} is offloaded by a device map; load it with offload=True instead")
    if layer._meter is not None or policy.recorder.is_active:
        raise ValueError(f"{name} is being profiled, recorded or replayed; end that block first")
    policy.ledger.check_no_statistics(name)
    outputs = kept + list(range(experts.num_experts, policy.rules.num_experts))
    rules = _checked_rules(name, policy.rules, len(kept), outputs)
    cuts = [*_router_cuts(name, layer, outputs), *_experts_cuts(name, layer, experts, kept)]
    plan = _Plan(layer, experts, kept, outputs, rules, cuts)
    if isinstance(layer, GateOwner):
        _try_router(name, plan)
    return plan


@torch.no_grad()
def _try_router(name: str, plan: _Plan) -> None:
    """A family's own code can need more of the count than its rules show, so a copy runs first."""
    copies: dict[int, Any] = {}
    router = copy.deepcopy(plan.layer._router, copies)
    for tensor, dim, kept in (cut for cut in plan.cuts if id(cut.tensor) in copies):
        _cut(copies[id(tensor)], dim, kept)
    follow_count(router, plan.counts)
    weight = router_weight(router)
    x = weight.new_ones(2, weight.shape[-1])
    if len(inspect.signature(router.forward).parameters) == 1:
        try:
            router.eval().forward(x)
        except RuntimeError as error:
            raise ValueError(
                f"the router of {name} cannot choose among {len(plan.kept)} experts ({error}); "
                "keep another number"
            ) from error


def _checked_rules(name: str, rules: Rules, count: int, outputs: list[int]) -> Rules:
    if count < rules.top_k:
        raise ValueError(
            f"chosen keeps {count} experts of {name}, whose tokens each need top_k={rules.top_k}; "
            "keep more, or first lower top_k with configure_routers"
        )
    if rules.groups is not None:
        size = rules.num_experts // rules.groups[0]
        sizes = [sum(e // size == group for e in outputs) for group in range(rules.groups[0])]
        if len(set(sizes)) > 1:
            raise ValueError(
                f"chosen keeps {sizes} experts in the groups of {name}, which must stay even; "
                "choose with ExpertProfile.select(keep=...)"
            )
    try:
        return replace(rules, num_experts=len(outputs))
    except ValueError as error:
        raise ValueError(f"chosen keeps too few experts of {name}: {error}") from None


def _router_cuts(name: str, layer: Any, outputs: list[int]) -> Iterator[_Cut]:
    from moe_torch.hf.peft.accelerate import peft_layers

    is_owned = isinstance(layer, GateOwner)
    if peft_layers(layer._router if is_owned else layer.gate):
        raise ValueError(f"PEFT adapts the router of {name}; call its merge_and_unload() first")
    rows, indices = layer._router_tensors(name) if is_owned else router_tensors(name, layer.gate)
    for key in indices:
        raise ValueError(
            f"the router of {name} names experts in {key}, so it cannot do without some; leave "
            "that layer out of chosen"
        )
    if is_owned and rows.pop(BIAS_NAME, None) is not None:
        yield _Cut(layer._selection_bias(), -1, outputs)  # A family can hold it as [1, E].
    yield from (_Cut(tensor, 0, outputs) for tensor in rows.values())


def _experts_cuts(
    name: str, layer: SparseMLP, experts: MLPExperts, kept: list[int]
) -> Iterator[_Cut]:
    count, storage = experts.num_experts, experts.storage
    if len(variants(layer.experts)) > 1:
        raise ValueError(f"PEFT keeps a copy of {name}.experts; call its merge_and_unload() first")
    own = baseline.saved_tensors(experts)
    for key in (key for key in storage.tensors(experts) if key not in own):
        raise ValueError(f"{name}.experts.{key} is parametrized or pruned; undo that first")
    mapped = storage.tensors(experts) if storage.is_offloaded else {}
    yield from (_Cut(tensor, 0, kept) for key, tensor in own.items() if key not in mapped)
    for child in (child for child in experts.children() if child is not experts.adapter):
        # This is a family's norm, which has a weight for each expert or one for all.
        tensors = (t for t in child.parameters() if t.shape not in ((), (experts.hidden_size,)))
        yield from (_Cut(tensor, 0, kept) for tensor in tensors if len(tensor) == count)
    if (adapter := experts.adapter) is not None:
        rows = [row for row, e in enumerate(adapter.numbers or range(count)) if e in kept]
        yield from (_Cut(t, 0, rows) for t in baseline.saved_tensors(adapter).values())
    for wrapper in _wrappers(layer):
        from moe_torch.hf.peft.peft_internals import expert_factors

        if adapted_stack(wrapper) is None:
            raise ValueError(f"PEFT adapts a bias of {name}; call its merge_and_unload() first")
        for linear, dim in expert_factors(wrapper):
            places = torch.arange(
                (weight := linear.get_parameter("weight")).shape[dim], device="cpu"
            )
            places = places.view(-1, count)[:, kept] if dim else places.view(count, -1)[kept]
            yield _Cut(weight, dim, places.flatten().tolist())


def _wrappers(layer: SparseMLP) -> Iterator[nn.Module]:
    module = layer.experts
    while (inner := internals.child(module, "base_layer")) is not None:
        yield module
        module = inner


def _check_unshared(model: nn.Module, plans: Mapping[str, _Plan]) -> None:
    layers = {module for module in model.modules() if isinstance(module, SparseMLP)}
    holders: Counter[Tensor] = Counter(tensor for layer in layers for tensor in layer.parameters())
    for name, plan in plans.items():
        if any(
            holders[tensor] > 1
            for tensor in (*plan.experts.parameters(), *(c.tensor for c in plan.cuts))
        ):
            raise ValueError(
                f"{name} shares its router or its experts with another layer; give each its own "
                "copy first"
            )


def _mapped_again(plan: _Plan) -> list[Tensor | Packed]:
    from moe_torch.hf.folders.stacked_copy import mapped_again

    experts, stacks = plan.experts, []
    for name in experts.storage.names:
        *tensors, format = take_apart(experts.storage.weight(experts, name))
        if tensors[1] is None and experts.transposed:  # It keeps the layout that it is stored in.
            stacks.append(getattr(experts, name)[plan.kept].mT)
            continue
        rows: Any = (None if tensor is None else tensor[plan.kept] for tensor in tensors)
        stacks.append(put_together(*rows, format))  # type: ignore[call-arg]
    return mapped_again(stacks)


def _carry_out(plan: _Plan) -> None:
    layer, experts, kept, outputs, rules, cuts = plan
    counts = plan.counts
    for cut in cuts:
        _cut(*cut)
    if (adapter := experts.adapter) is not None and adapter.numbers == []:
        del experts.adapter
        experts.adapter = None
    elif adapter is not None and (numbers := adapter.numbers) is not None:
        adapter.indices = torch.tensor([kept.index(e) for e in numbers]).to(adapter.indices)
    layer._policy.rules = rules
    with torch.inference_mode(False):
        layer._policy.ledger.renumber(torch.tensor(outputs, device="cpu"))
    follow_count(layer, counts)
    experts.storage.mark_parameters(experts)
    baseline.note_pruned(experts)


def _cut(tensor: Tensor, dim: int, kept: list[int]) -> None:
    """The tensor stays the same object, so an older optimizer fails and does not train nothing."""
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        index = torch.tensor(kept, dtype=torch.int64, device=tensor.device)
        values, tensor.grad = tensor.index_select(dim, index), None
        if tensor.requires_grad:  # Only another dtype frees it from an old graph and its shape.
            other = torch.float64 if tensor.dtype == torch.float32 else torch.float32
            tensor.data = values.new_empty(0, dtype=other)
        tensor.data = values
