"""``MLPExperts``: the stacked weights of all experts, run through ``run_experts``."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from moe_core import Routing, checks
from moe_torch import internals
from moe_torch.formats.packed import Packed
from moe_torch.layers.common.init import (
    check_sizes,
    checked_factory,
    initialize,
    is_dtensor,
    weight_std,
)
from moe_torch.layers.common.protocols import Dim, Loans, Sharding
from moe_torch.layers.experts.factors import SIDES, Adapter, Factors, adapted
from moe_torch.layers.experts.recompute import Recompute
from moe_torch.layers.experts.weights import Frozen, mark
from moe_torch.ops import fp8
from moe_torch.ops.activations import Activation, check_activation
from moe_torch.ops.backend import BACKENDS
from moe_torch.ops.mlp import check_projections, run_experts
from moe_torch.ops.projection import Projection
from moe_torch.ops.spec import Spec


class MLPExperts(internals.CastAwareModule):
    """Two-layer experts: ``(x, routing) -> y``.

    The parameters are ``gate_up_proj[E, 2I, H]`` or ``up_proj[E, I, H]``, ``down_proj[E, H, I]``,
    and biases with the suffix ``_bias``.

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

    adapter: Adapter | None
    _frozen: Frozen | None = None
    _checks_loading = False  # Whether it has the hooks for packed state dicts.
    _epilogue: Callable[[Tensor, Tensor], Tensor] | None = None  # A converted family's own norm.
    _precision: str | None = None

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
        check_sizes(
            init_std,
            num_experts=num_experts,
            hidden_size=hidden_size,
            intermediate_size=intermediate_size,
        )
        check_activation(activation, gated, interleaved)
        checks.check_option("bias", bias, (True, False))
        checks.check_number("dropout", dropout, 0, 1)
        checks.check_option("backend", backend, BACKENDS)
        factory = checked_factory(device, dtype)
        self.num_experts, self.hidden_size = num_experts, hidden_size
        self.intermediate_size, self.init_std = intermediate_size, init_std
        self.activation, self.gated, self.dropout = activation, gated, dropout
        self.interleaved, self.transposed = interleaved, transposed
        self.fused, self.backend = fused, backend
        self._recompute = Recompute(recompute, recompute_threshold)
        self._sharding: Sharding | None = None
        self.adapter = None

        columns = intermediate_size * (2 if gated else 1)
        sizes = ((columns, hidden_size), (hidden_size, intermediate_size))
        for name, size in zip(self._names, sizes, strict=True):
            weight = torch.empty(num_experts, *(size[::-1] if transposed else size), **factory)
            self.register_parameter(name, nn.Parameter(weight))
            offsets = nn.Parameter(torch.empty(num_experts, size[0], **factory))
            self.register_parameter(f"{name}_bias", offsets if bias else None)
        self.reset_parameters()

    @property
    def local_expert_indices(self) -> list[int]:
        """The global numbers of the experts that this rank holds."""
        if self._sharding is None:
            return list(range(self.num_experts))
        return self._sharding.expert_indices

    @property
    def precision(self) -> str | None:
        """What ``set_expert_precision`` has set."""
        return self._precision

    def reset_parameters(self) -> None:
        """Draw new weights and clear the biases."""
        if self._frozen is not None:
            raise ValueError(self._frozen.refusal(self._names[0], "be drawn anew"))
        fans = zip(self._names, (self.hidden_size, self.intermediate_size), strict=True)
        weights = [(getattr(self, name), weight_std(fan, self.init_std)) for name, fan in fans]
        biases = [(getattr(self, f"{name}_bias"), 0.0) for name in self._names]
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
        pefts = (self._own_share(factors) for factors in _lora)  # From a wrapper around this.
        up, down = adapted(self._projections(), pefts)
        self._check(x, routing, up, down)
        held = up.data.shape[0] + (0 if _loans is None else _loans.count)
        spec = Spec(
            self.activation,
            self.gated,
            self.interleaved,
            self.dropout if self.training else 0.0,
            self._recompute.wanted(routing[1], held),
            self.fused,
            self.backend,
            self._epilogue,
            self._precision == "fp8",
        )

        def run(routing: Routing, up: Projection, down: Projection, rows: int | None) -> Tensor:
            return run_experts(x, routing, up, down, spec, rows)

        work = (routing, up, down, max_rows)
        y = run(*work) if _loans is None else _loans.run(run, *work)
        self._recompute.watch(y, routing[1], held)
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
        packings = self._frozen.packings.values() if self._frozen else ()
        formats = "/".join(dict.fromkeys(packing.format for packing in packings))
        return (
            f"num_experts={self.num_experts}, hidden_size={self.hidden_size}, "
            f"intermediate_size={self.intermediate_size}, activation={self.activation!r}, "
            f"gated={self.gated}{f', format={formats!r}' if formats else ''}"
            + (f", precision={self._precision!r}" if self._precision else "")
            + (", offloaded" if self._is_offloaded else "")
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._mark_parameters()

    @property
    def _names(self) -> tuple[str, str]:
        """Of the two projections' parameters."""
        return "gate_up_proj" if self.gated else "up_proj", "down_proj"

    @property
    def _dims(self) -> dict[str, tuple[Dim, ...]]:
        """What the dimensions count, for each parameter that these experts can have."""
        columns = Dim.GATE_THEN_UP if self.gated and not self.interleaved else Dim.WIDTH
        shapes = ((columns, Dim.HIDDEN), (Dim.HIDDEN, Dim.WIDTH))
        dims: dict[str, tuple[Dim, ...]] = {}
        for name, side, (outputs, inputs) in zip(self._names, SIDES, shapes, strict=True):
            for stored in self._stored_names(name):
                dims[stored] = (inputs, outputs) if self.transposed else (outputs, inputs)
            dims[f"{name}_bias"] = (outputs,)
            dims[f"adapter.{side}_a"] = Dim.RANK, inputs
            dims[f"adapter.{side}_b"] = outputs, Dim.RANK
        return {name: (Dim.EXPERTS, *rest) for name, rest in dims.items()}

    def _projections(self) -> tuple[Projection, Projection]:
        """This rank's parameters, adapters included: views, never copies."""
        projections = []
        for name in self._names:
            bias = getattr(self, f"{name}_bias")
            bias = None if bias is None else self._local(f"{name}_bias", bias)
            projections.append(Projection(self._weight(name), bias))
        factors = [
            Factors(
                side, self._local(f"adapter.{side}_a", a), self._local(f"adapter.{side}_b", b), s
            )
            for side, a, b, s in (() if self.adapter is None else self.adapter())
        ]
        return adapted(projections, factors)

    def _weight(self, name: str) -> Tensor | Packed:
        """This rank's part of one projection, as ``[E, out, in]``."""
        tensors = [self._local(key, getattr(self, key)) for key in self._stored_names(name)]
        if self._frozen is not None and name in self._frozen.packings:
            return self._frozen.packings[name].read(tensors)
        if self._frozen is not None and tensors[0].requires_grad:
            raise ValueError(self._frozen.refusal(name, "be trained"))
        return tensors[0].mT if self.transposed else tensors[0]

    def _local(self, name: str, parameter: Tensor) -> Tensor:
        return parameter if self._sharding is None else self._sharding.local(name, parameter)

    def _own_share(self, whole: Factors) -> Factors:
        if self._sharding is None:
            return whole
        side, a, b, scale = whole
        share = self._sharding.share
        return Factors(side, share(f"adapter.{side}_a", a), share(f"adapter.{side}_b", b), scale)

    def _check(self, x: Tensor, routing: Routing, up: Projection, down: Projection) -> None:
        # Settings and parameters can be assigned at any time.
        check_activation(self.activation, self.gated, self.interleaved)
        checks.check_option("backend", self.backend, BACKENDS)
        checks.check_number("dropout", self.dropout, 0, 1)
        check_projections(x, up, down, self.gated, self._names, offloaded=self._is_offloaded)
        checks.check_routing(routing)
        if self._precision is not None:
            self._check_fp8("this layer")

    def _check_fp8(self, name: str) -> None:
        if self._frozen is not None:
            raise ValueError(
                f"precision='fp8' rounds dense weights on their device, but {name} has packed or "
                "offloaded experts; use one or the other"
            )
        width = self.intermediate_size // (1 if self._sharding is None else self._sharding.parts)
        fp8.check_widths(self.hidden_size, width, name)
        fp8.check_device(self._dense_like.device, self.backend)

    # Packed and offloaded weights.

    @property
    def _is_packed(self) -> bool:
        return self._frozen is not None and bool(self._frozen.packings)

    @property
    def _is_offloaded(self) -> bool:
        return self._frozen is not None and self._frozen.prefetcher is not None

    @property
    def _needs_factors(self) -> bool:
        """Whether an adapter cannot form its update and add it to these weights."""
        return not (self._frozen is None and self._sharding is None and self._precision is None)

    @property
    def _dense_like(self) -> Tensor:
        """A tensor with the dtype and the device that ordinary weights would have."""
        like: Tensor = getattr(self, "down_proj" if self._frozen is None else "_empty")
        return like

    def _stored_names(self, name: str) -> tuple[str, ...]:
        """Of the parameters that hold one projection's weights."""
        packing = None if self._frozen is None else self._frozen.packings.get(name)
        return (name,) if packing is None else packing.names

    def _stored(self) -> dict[str, Tensor]:
        return {key: getattr(self, key) for name in self._names for key in self._stored_names(name)}

    def _mark_parameters(self) -> None:
        if self._frozen is None and self._sharding is None:
            return
        for name, side in zip(self._names, SIDES, strict=True):
            for key in () if self._frozen is None else self._stored_names(name):
                mark(getattr(self, key), self._frozen.refusal(key, "be trained"))  # type: ignore[union-attr]
            # The dense weight's shape, under DeepSpeed's name, by which PEFT sizes adapters.
            matrix = matrix_shape(self, side)[:: -1 if self.transposed else 1]
            vars(getattr(self, name))["ds_shape"] = (self.num_experts, *matrix)

    _after_cast = _mark_parameters

    def _intercept_cast(self, cast: internals.Cast) -> internals.Cast:
        mapped = set(self._stored().values()) if self._is_offloaded else set()
        return lambda tensor: tensor if tensor in mapped else cast(tensor)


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


def matrix_shape(experts: MLPExperts, side: str) -> tuple[int, int]:
    """``(outputs, inputs)`` of one expert's projection."""
    hidden, width = experts.hidden_size, experts.intermediate_size
    return (width * (2 if experts.gated else 1), hidden) if side == "in" else (hidden, width)


def check_whole(name: str, experts: MLPExperts, way_out: str) -> None:
    if experts._sharding is not None or is_dtensor(experts.down_proj):
        raise ValueError(f"{name or 'model'} is sharded; {way_out}")
