"""``MLPExperts``: the stacked weights of all experts, run through ``run_experts``."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from moe_core import Routing, checks
from moe_torch import internals
from moe_torch.layers.common.init import (
    check_sizes,
    checked_factory,
    initialize,
    is_dtensor,
    weight_std,
)
from moe_torch.layers.common.protocols import Loans
from moe_torch.layers.experts.adapter import ExpertAdapter
from moe_torch.layers.experts.factors import SIDES, Factors
from moe_torch.layers.experts.recompute import Recompute
from moe_torch.layers.experts.weights import Storage
from moe_torch.ops.activations import Activation
from moe_torch.ops.mlp import check_projections, check_settings, run_experts
from moe_torch.ops.projection import Projection
from moe_torch.ops.spec import Spec

# These are the arguments of check_settings, in its order.
_SETTINGS = ("activation", "gated", "interleaved", "dropout", "backend")
CHOSEN_ON_RANKS = (
    "chosen experts train without parallelize: choose them first, and then call ddp or fsdp"
)


class MLPExperts(internals.CastAwareModule):
    """Two-layer experts: ``(x, routing) -> y``.

    The parameters are ``gate_up_proj[E, 2I, H]`` or ``up_proj[E, I, H]``, ``down_proj[E, H, I]``,
    and biases with the suffix ``_bias``.

    ``recompute="adaptive"`` never waits for a GPU. There it goes by the previous step's load, and
    recomputes when it has none. Under ``torch.compile`` it always recomputes. No mode repeats
    communication.

    Args:
        num_experts: E.
        hidden_size: H.
        intermediate_size: I.
        activation: As in ``expert_mlp``, like ``gated``, ``interleaved``, ``fused`` and
            ``backend``.
        bias: Give both projections a bias.
        dropout: After the activation, in training only.
        transposed: Store each matrix as ``[in, out]``, as GPT-OSS does.
        recompute: ``"full"`` saves only the input and the routing for backward. ``"adaptive"``
            does so while the busiest expert exceeds ``recompute_threshold`` times the mean load.
        init_std: Of the weights. Default: ``sqrt(0.1 / fan_in)``.

    Example:
        >>> from moe_core import route
        >>> MLPExperts(4, 16, 32)(torch.randn(5, 16), route(torch.randn(5, 4), 2)).shape
        torch.Size([5, 16])
    """

    adapter: ExpertAdapter | None
    storage: Storage
    """@private"""
    _epilogue: Callable[[Tensor, Tensor], Tensor] | None = None  # A converted family's own norm.

    def __init__(
        self,
        num_experts: int,
        hidden_size: int,
        intermediate_size: int,
        *,
        activation: Activation = "silu",
        gated: bool = True,
        bias: bool = False,
        dropout: float = 0.0,
        interleaved: bool = False,
        transposed: bool = False,
        recompute: str | None = None,
        recompute_threshold: float = 2.0,
        fused: bool = True,
        init_std: float | None = None,
        backend: str = "auto",
        device: torch.types.Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        internals.try_modules()
        internals.try_operators()
        check_sizes(
            init_std,
            num_experts=num_experts,
            hidden_size=hidden_size,
            intermediate_size=intermediate_size,
        )
        check_settings(activation, gated, interleaved, dropout, backend)
        checks.check_option("bias", bias, (True, False))
        factory = checked_factory(device, dtype)
        self.num_experts, self.hidden_size = num_experts, hidden_size
        self.intermediate_size, self.init_std = intermediate_size, init_std
        self.activation, self.gated, self.dropout = activation, gated, dropout
        self.interleaved, self.transposed = interleaved, transposed
        self.fused, self.backend = fused, backend
        self._recompute = Recompute(recompute, recompute_threshold)
        self.adapter = None
        self.storage = Storage(("gate_up_proj" if gated else "up_proj", "down_proj"))
        self.register_load_state_dict_pre_hook(_before_loading)  # type: ignore[no-untyped-call]
        self.register_load_state_dict_post_hook(_after_loading)  # type: ignore[no-untyped-call]

        columns = intermediate_size * (2 if gated else 1)
        sizes = ((columns, hidden_size), (hidden_size, intermediate_size))
        for name, size in zip(self.storage.names, sizes, strict=True):
            weight = torch.empty(num_experts, *(size[::-1] if transposed else size), **factory)
            self.register_parameter(name, nn.Parameter(weight))
            offsets = nn.Parameter(torch.empty(num_experts, size[0], **factory))
            self.register_parameter(f"{name}_bias", offsets if bias else None)
        self.reset_parameters()

    @property
    def local_expert_indices(self) -> list[int]:
        """The global numbers of the experts that this rank holds."""
        if self.storage.sharding is None:
            return list(range(self.num_experts))
        return self.storage.sharding.expert_indices

    @property
    def precision(self) -> str | None:
        """What ``set_expert_precision`` has set."""
        return self.storage.precision

    def reset_parameters(self) -> None:
        """Draw new weights and clear the biases."""
        if self.storage.is_frozen:
            raise ValueError(self.storage.refusal("be drawn anew"))
        fans = zip(self.storage.names, (self.hidden_size, self.intermediate_size), strict=True)
        weights = [(getattr(self, name), weight_std(fan, self.init_std)) for name, fan in fans]
        biases = [(getattr(self, f"{name}_bias"), 0.0) for name in self.storage.names]
        initialize(weights + biases, stacked=True)

    def forward(
        self,
        x: Tensor,
        routing: Routing,
        *,
        max_rows: int | None = None,
        _lora: Sequence[Factors] = (),
        _loans: Loans | None = None,
    ) -> Tensor:
        """Run ``x[..., H]`` through the experts that ``routing`` names, in local numbers."""
        storage, recompute, adapter = self.storage, self._recompute, self.adapter
        up, down = storage.projections(self, _lora)
        offloaded = storage.prefetcher is not None
        check_projections(x, up, down, self.gated, storage.names, offloaded)
        if storage.precision is not None:
            storage.check_precision(self, "this layer")
            if (format := storage.rounding) is not None:
                self._check_factors(up, down)
                up, down = up.rounded(format), down.rounded(format)
        if recompute.mode is not None or _loans is not None:
            checks.check_routing(routing)  # These two read it before run_experts checks it.
            held = up.data.shape[0] + (0 if _loans is None else _loans.count)
        spec = Spec(
            self.activation,
            self.gated,
            self.interleaved,
            self.dropout if self.training else 0.0,
            recompute.mode is not None and recompute.wanted(routing[1], held),
            self.fused,
            self.backend,
            self._epilogue,
            storage.precision == "fp8",
            offloaded,
        )
        if adapter is not None and adapter.indices is not None:
            y = self._run_chosen(x, routing, (up, down), spec, max_rows, adapter)
        elif _loans is None:
            y = run_experts(x, routing, up, down, spec, max_rows)
        else:
            y = _loans.run(x, routing, up, down, spec, max_rows)
        if recompute.mode is not None:
            recompute.watch(y, routing[1], held)
        return y

    def forward_padded(
        self, x: Tensor, counts: Tensor | None = None, experts: slice = slice(None)
    ) -> Tensor:
        """Run each expert on its own rows of the padded layout, with no routing weights.

        Args:
            x: ``[groups, E, capacity, H]``; the result has this shape.
            counts: ``[groups, E]``. Rows past a count are skipped, and give zeros.
            experts: The slice of this rank's experts that the ``E`` dimension holds.
        """
        checks.check_floating("x", x, 4)
        if not isinstance(experts, slice):
            raise TypeError(f"experts must be a slice, got {experts!r}")
        ids = torch.arange(*experts.indices(len(self.local_expert_indices)), device=x.device)
        shape = (x.shape[0], len(ids), x.shape[2])
        checks.check_shape("x", x, (*shape, self.hidden_size), "[groups, experts, capacity, H]")
        indices = ids[:, None].expand(shape)
        if counts is not None:
            checks.check_integer("counts", counts)
            checks.check_shape("counts", counts, shape[:2], "[groups, experts]")
            checks.check_device("counts", counts, "x", x)
            wild = (counts < 0) | (counts > shape[2])
            if checks.is_readable(counts) and wild.any():
                raise ValueError(f"counts holds {int(counts[wild][0])}; expected 0..{shape[2]}")
            padding = torch.arange(shape[2], device=x.device) >= counts[..., None]
            indices = indices.masked_fill(padding, -1)
        y: Tensor = self(x, Routing(x.new_ones(*shape, 1), indices[..., None]))
        return y

    def extra_repr(self) -> str:
        storage = self.storage
        formats = "/".join(dict.fromkeys(packing.format for packing in storage.packings.values()))
        return (
            f"num_experts={self.num_experts}, hidden_size={self.hidden_size}, "
            f"intermediate_size={self.intermediate_size}, activation={self.activation!r}, "
            f"gated={self.gated}{f', format={formats!r}' if formats else ''}"
            + (f", precision={storage.precision!r}" if storage.precision else "")
            + (", offloaded" if storage.is_offloaded else "")
        )

    def __setattr__(self, name: str, value: Any) -> None:
        # The constructor checks its settings together, and then sets the storage.
        if name in _SETTINGS and "storage" in vars(self):
            check_settings(*(value if key == name else getattr(self, key) for key in _SETTINGS))
        # FSDP puts the gathered weight in the shard's place, in its policy's dtype.
        is_gathered = name == "down_proj" and self.storage.rounding and is_dtensor(self.down_proj)
        if is_gathered and value.dtype != self.down_proj.dtype:
            raise ValueError(mixed_precision_refusal(self.storage.rounding))
        super().__setattr__(name, value)

    def _run_chosen(
        self,
        x: Tensor,
        routing: Routing,
        pair: Sequence[Projection],
        spec: Spec,
        max_rows: int | None,
        adapter: ExpertAdapter,
    ) -> Tensor:
        """The other experts get a pass of their own, whose backward has no weight to train."""
        is_chosen, rows = adapter.split(routing)
        weights, indices, format = routing[0], routing[1].long(), self.storage.rounding
        up, down = (p.without_lora() for p in pair)
        others = Routing(weights, indices.masked_fill(is_chosen, -1))
        y = run_experts(x, others, up, down, spec, max_rows)
        if copies := [p for side in SIDES if (p := adapter.copies(side)) is not None]:
            check_projections(
                x, copies[0], copies[1], self.gated, ("adapter.in_weight", "adapter.out_weight")
            )
            pair, indices = copies if format is None else [p.rounded(format) for p in copies], rows
            epilogue = spec.epilogue and partial(self._epilogue_of_copies, adapter.indices)
            spec = spec._replace(epilogue=epilogue, offloaded=False)
        # Where the filled slots cannot be counted, each pass would save rows for all of them.
        if torch.compiler.is_compiling() or not x.is_cpu:
            spec = spec._replace(recompute=True)
        chosen = Routing(weights, indices.masked_fill(~is_chosen, -1))
        return y + run_experts(x, chosen, pair[0], pair[1], spec, max_rows)

    def _epilogue_of_copies(self, indices: Any, rows: Tensor, counts: Tensor) -> Tensor:
        epilogue: Any = self._epilogue
        y: Tensor = epilogue(
            rows, counts.new_zeros(self.num_experts).index_copy(0, indices, counts)
        )
        return y

    def _check_factors(self, *projections: Projection) -> None:
        factors = (p.lora_a for p in projections if p.lora_a is not None)
        if any(a.element_size() < 4 for a in factors) and internals.is_fsdp_managed(self):
            raise ValueError(mixed_precision_refusal(self.storage.rounding))

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self.storage.mark_parameters(self)

    def _after_cast(self) -> None:
        self.storage.mark_parameters(self)

    def _intercept_cast(self, cast: internals.Cast) -> internals.Cast:
        mapped = set(self.storage.tensors(self).values()) if self.storage.is_offloaded else set()
        return lambda tensor: tensor if tensor in mapped else cast(tensor)


def mixed_precision_refusal(format: str | None) -> str:
    return (
        f"precision={format!r} must round the weights that will be saved, and FSDP's param_dtype "
        "hands it narrower copies; leave param_dtype out, keep adapters in float32, and use "
        "torch.autocast"
    )


def check_can_choose(name: str, experts: MLPExperts) -> None:
    """Require experts of which some can get an adapter, or a copy."""
    experts.storage.check_whole(experts, name, CHOSEN_ON_RANKS)
    if any(parameter.is_meta for parameter in experts.parameters()):
        raise ValueError(
            f"{name or 'model'} is on the meta device or offloaded by a device map; load it first, "
            "with offload=True if it is too large"
        )


def _before_loading(experts: MLPExperts, state: dict[str, Any], prefix: str, *_: Any) -> None:
    experts.storage.check_state_dict(state, prefix)


def _after_loading(experts: MLPExperts, keys: Any) -> None:
    experts.storage.mark_parameters(experts)


def find_experts(model: nn.Module) -> dict[str, MLPExperts]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    found = {name: m for name, m in model.named_modules() if isinstance(m, MLPExperts)}
    if not found:
        raise ValueError(
            f"model ({type(model).__name__}) has no moe_torch experts; build it with SparseMLP, "
            "or convert it with moe_torch.hf.replace_moe_layer"
        )
    return found
