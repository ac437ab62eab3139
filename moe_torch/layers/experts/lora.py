"""Low-rank adapters on the experts."""

import math
import warnings
from collections import Counter
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from moe_core import checks
from moe_torch import internals
from moe_torch.formats import packed
from moe_torch.formats.packed import Packed
from moe_torch.formats.scratch import Scratch
from moe_torch.layers.common.init import checked_factory, initialize
from moe_torch.layers.experts.factors import SIDES, Factors
from moe_torch.layers.experts.mlp import MLPExperts, find_experts
from moe_torch.layers.experts.quantize import EXPANDED, expand
from moe_torch.layers.experts.weights import hold, matrix_shape
from moe_torch.ops.projection import Projection
from moe_torch.ops.tensors import no_autocast

Model = TypeVar("Model", bound=nn.Module)

FROZEN = (
    "the experts' LoRA adapters are frozen, as get_peft_model leaves them; to train them, call "
    "moe_torch.add_lora again after it, with the same rank and alpha, which keeps their values"
)


class Size(NamedTuple):
    rank: int
    alpha: float


class LowRankAdapter(nn.Module):
    """Adds ``alpha / rank * B[e] @ A[e]`` to the projections, without forming that product.

    The parameters are ``in_a[E, r, H]``, ``in_b[E, 2I or I, r]``, ``out_a[E, r, I]`` and
    ``out_b[E, H, r]``, however the experts store their own. A side with no size has None.
    """

    def __init__(
        self, experts: MLPExperts, sizes: Mapping[str, Size], dtype: torch.dtype | None = None
    ) -> None:
        super().__init__()
        self.sizes = dict(sizes)
        self.switch: Callable[[], bool] | None = None  # Says whether it is on. None: always.
        self._warned = False
        weight = experts.storage.dense_like(experts)
        factory = checked_factory(weight.device, dtype or checks.wide_dtype(weight.dtype))
        for side in SIDES:
            outputs, inputs = matrix_shape(experts, side)
            rank = sizes[side].rank if side in sizes else 0
            for factor, shape in (("a", (rank, inputs)), ("b", (outputs, rank))):
                values = torch.empty(experts.num_experts, *shape, **factory)
                self.register_parameter(f"{side}_{factor}", nn.Parameter(values) if rank else None)
        self.train(experts.training)

    def reset_parameters(self) -> None:
        """Draw A with the variance that PEFT gives it, and clear B."""
        pairs = [self.pair(side) for side in self.sizes]
        drawn = [(a, 1 / math.sqrt(3 * a.shape[-1])) for a, _ in pairs]
        initialize(drawn + [(b, 0.0) for _, b in pairs], stacked=True)

    def pair(self, side: str) -> tuple[Tensor, Tensor]:
        return getattr(self, f"{side}_a"), getattr(self, f"{side}_b")

    @property
    def is_on(self) -> bool:
        return self.switch is None or self.switch()

    def forward(self) -> list[Factors]:
        """It is a call so that offloading hooks can bring the parameters."""
        if not self.is_on:
            return []
        if self.training and torch.is_grad_enabled() and not torch.compiler.is_compiling():
            self._warn_if_frozen()
        return [Factors(side, *self.pair(side), s.alpha / s.rank) for side, s in self.sizes.items()]

    def extra_repr(self) -> str:
        return ", ".join(f"{side}: rank={r}, alpha={a}" for side, (r, a) in self.sizes.items())

    def _warn_if_frozen(self) -> None:
        if not self._warned and not any(p.requires_grad for p in self.parameters()):
            self._warned = True
            warnings.warn(FROZEN, stacklevel=1)


def add_adapters(model: nn.Module, size: Size, dtype: torch.dtype | None) -> None:
    """``add_lora``, for a size that has been checked."""
    sizes, (rank, alpha) = dict.fromkeys(SIDES, size), size
    found = find_experts(model)
    for name, experts in found.items():
        if experts.adapter is None:
            if experts.storage.sharding is None:
                experts.storage.check_whole(experts, name, "call add_lora before FSDP")
        elif getattr(experts.adapter, "sizes", None) != sizes:
            raise ValueError(
                f"{name or 'model'} already has {experts.adapter}, but got rank={rank} and "
                f"alpha={alpha}; call merge_lora(model) first"
            )
    fresh = {e: LowRankAdapter(e, sizes, dtype) for e in found.values() if e.adapter is None}
    for experts, adapter in fresh.items():
        adapter.reset_parameters()
        if experts.storage.sharding is not None:
            experts.storage.sharding.distribute(adapter)
    for experts, adapter in fresh.items():
        experts.adapter = adapter
    train_only_adapters(model)


@torch.no_grad()
def merge_lora(model: Model, *, requantize: bool = False) -> Model:
    """Add the experts' adapters to their weights, in place, and remove them.

    The weights stay frozen, and PEFT's adapters are left to its ``merge_and_unload``.

    Args:
        model: Has adapters from ``add_lora`` or ``load_lora``.
        requantize: Packed experts become dense, with a warning, as only then is the function the
            same. True packs each merged expert again, which rounds away a small update.

    Raises:
        ValueError: A weight is sharded, offloaded, parametrized or tied. Nothing has changed.

    Example:
        >>> from moe_torch import SparseMLP, add_lora
        >>> layer = merge_lora(add_lora(SparseMLP(4, 16, 32), rank=2, alpha=4))
        >>> list(layer.experts.state_dict())
        ['gate_up_proj', 'down_proj']
    """
    adapted = find_adapters(model)
    if not adapted:
        raise ValueError(f"model ({type(model).__name__}) has no expert adapters; see add_lora")
    holders = Counter(_place(p) for m in model.modules() for p in m.parameters(recurse=False))
    for name, (experts, adapter) in adapted.items():
        experts.storage.check_whole(
            experts, name, "load its checkpoint on one process, and merge there"
        )
        experts.storage.check_in_memory("take an adapter's update")
        if (obstacle := _merge_obstacle(experts, adapter, holders)) is not None:
            raise ValueError(f"cannot merge into {name or 'model'}: {obstacle}")
        if requantize and experts.storage.is_packed:
            _check_packs_again(name, experts, adapter)
    if not requantize and any(experts.storage.is_packed for experts, _ in adapted.values()):
        warnings.warn(
            f"{EXPANDED}; merge_lora(model, requantize=True) keeps them packed", stacklevel=3
        )
    for name, (experts, _) in adapted.items():
        if requantize and experts.storage.is_packed:
            hold(experts, [_packed_again(p) for p in experts.storage.projections(experts)], name)
        else:
            expand(experts)
            for p in experts.storage.projections(experts):
                for expert, weight in enumerate(p.data if isinstance(p.data, Tensor) else ()):
                    weight.copy_(_merged(weight, p, expert))
        remove_adapter(experts)
    return model


def _merged(weight: Tensor, p: Projection, expert: int) -> Tensor:
    """One expert at a time, so that half precision is rounded once, in little memory."""
    if p.lora_a is None or p.lora_b is None:
        return weight
    wide = checks.wide_dtype(weight.dtype)
    a, b = (factor[expert].to(weight.device, wide) for factor in (p.lora_a, p.lora_b))
    with no_autocast(weight):
        return torch.addmm(weight.to(wide), b, a, alpha=p.lora_scale)


def _packed_again(p: Projection) -> Tensor | Packed:
    if not isinstance(stack := p.data, Packed) or p.lora_a is None:
        return stack
    count, scratch = stack.shape[0], Scratch(stack.values.device)
    merged = (_merged(stack.unpack(e, torch.float32, scratch), p, e) for e in range(count))
    return packed.stack((packed.pack(w, stack.format) for w in merged), count, stack.format)


def _check_packs_again(path: str, experts: MLPExperts, adapter: LowRankAdapter) -> None:
    for name in experts.storage.names:
        if isinstance(stack := experts.storage.weight(experts, name), Packed):
            packed.check_size(f"{path}.{name}".lstrip("."), stack.shape, stack.format)
    for name, factor in adapter.named_parameters(f"{path}.adapter".lstrip(".")):
        packed.check_finite(name, factor)


def remove_adapter(experts: MLPExperts) -> None:
    del experts.adapter
    experts.adapter = None


def _merge_obstacle(
    experts: MLPExperts, adapter: LowRankAdapter, holders: Counter[int]
) -> str | None:
    """Why writing to the weights would not change what the experts, and only they, compute."""
    if not adapter.is_on:
        return "its adapter is switched off; enable the PEFT adapter that it belongs to first"
    if experts.storage.is_packed:  # New weights take their place.
        is_meta = any(parameter.is_meta for parameter in experts.parameters())
        return "it is offloaded or on the meta device; load it whole first" if is_meta else None
    stored = dict(experts.named_parameters(recurse=False))
    for name in (
        name
        for name, side in zip(experts.storage.names, SIDES, strict=True)
        if side in adapter.sizes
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


def find_adapters(model: nn.Module) -> dict[str, tuple[MLPExperts, LowRankAdapter]]:
    """The experts that have an adapter, with it, by their name."""
    found = find_experts(model).items()
    return {name: (e, e.adapter) for name, e in found if isinstance(e.adapter, LowRankAdapter)}


def train_only_adapters(model: nn.Module) -> None:
    """Unfreeze our adapters, leave PEFT's as they are, and freeze the rest."""
    ours: set[Tensor] = set()
    theirs: set[Tensor] = set()
    for module in model.modules():
        if isinstance(module, LowRankAdapter):
            ours.update(module.parameters())
        # PEFT's layers, and its copies of modules to save, name their trainable parts here.
        names = getattr(type(module), "adapter_layer_names", ())
        if names and isinstance(names, tuple):
            named = module.named_parameters()
            theirs.update(p for key, p in named if key.startswith(names))
        if (encoder := internals.child(module, "prompt_encoder")) is not None:
            theirs.update(encoder.parameters())
    for parameter in model.parameters():
        if parameter not in theirs:
            parameter.requires_grad_(parameter in ours)
