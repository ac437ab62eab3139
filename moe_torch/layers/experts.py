"""``MLPExperts``: the stacked weights of all experts, run through ``run_experts``."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn

from moe_core import Routing, checks
from moe_torch.layers.dispatch import Dim, Sharding
from moe_torch.layers.initialization import check_sizes, checked_factory, initialize, weight_std
from moe_torch.layers.recompute import Recompute
from moe_torch.ops.activations import Activation, check_activation
from moe_torch.ops.backend import BACKENDS
from moe_torch.ops.mlp import check_projections, run_experts
from moe_torch.ops.projection import Projection
from moe_torch.ops.spec import Spec

# The experts' two projections, as adapters name them.
SIDES = ("in", "out")


class Factors(NamedTuple):
    """The update ``scale * b[e] @ a[e]`` to one side's projection."""

    side: str
    a: Tensor  # [E, rank, in]
    b: Tensor  # [E, out, rank]
    scale: float


class Adapter(Protocol):
    """A module that supplies factors, which it holds as ``<side>_a`` and ``<side>_b``."""

    def __call__(self) -> Sequence[Factors]: ...


def adapted(
    projections: Sequence[Projection], factors: Iterable[Factors]
) -> tuple[Projection, Projection]:
    """The two projections with these updates added."""
    sides = dict(zip(SIDES, projections, strict=True))
    for side, a, b, scale in factors:
        sides[side] = sides[side].with_lora(a, b, scale)
    return sides["in"], sides["out"]


class MLPExperts(nn.Module):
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

    def reset_parameters(self) -> None:
        """Draw new weights and clear the biases."""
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
    ) -> Tensor:
        """Run ``x[..., H]`` through the experts that ``routing`` names, in local numbers."""
        up, down = adapted(self._projections(), _lora)  # PEFT's, from a wrapper around this.
        self._check(x, routing, up, down)
        held = up.data.shape[0]
        spec = Spec(
            self.activation,
            self.gated,
            self.interleaved,
            self.dropout if self.training else 0.0,
            self._recompute.wanted(routing[1], held),
            self.fused,
            self.backend,
            self._epilogue,
        )
        y = run_experts(x, routing, up, down, spec, max_rows)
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
        return (
            f"num_experts={self.num_experts}, hidden_size={self.hidden_size}, "
            f"intermediate_size={self.intermediate_size}, activation={self.activation!r}, "
            f"gated={self.gated}"
        )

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
            dims[name] = (inputs, outputs) if self.transposed else (outputs, inputs)
            dims[f"{name}_bias"] = (outputs,)
            dims[f"adapter.{side}_a"] = Dim.RANK, inputs
            dims[f"adapter.{side}_b"] = outputs, Dim.RANK
        return {name: (Dim.EXPERTS, *rest) for name, rest in dims.items()}

    def _projections(self) -> tuple[Projection, Projection]:
        """This rank's parameters, adapters included: views, never copies."""
        projections = []
        for name in self._names:
            data, bias = self._local(name, getattr(self, name)), getattr(self, f"{name}_bias")
            bias = None if bias is None else self._local(f"{name}_bias", bias)
            projections.append(Projection(data.mT if self.transposed else data, bias))
        factors = [
            Factors(
                side, self._local(f"adapter.{side}_a", a), self._local(f"adapter.{side}_b", b), s
            )
            for side, a, b, s in (() if self.adapter is None else self.adapter())
        ]
        return adapted(projections, factors)

    def _local(self, name: str, parameter: Tensor) -> Tensor:
        return parameter if self._sharding is None else self._sharding.local(name, parameter)

    def _check(self, x: Tensor, routing: Routing, up: Projection, down: Projection) -> None:
        # Settings and parameters can be assigned at any time.
        check_activation(self.activation, self.gated, self.interleaved)
        checks.check_option("backend", self.backend, BACKENDS)
        checks.check_number("dropout", self.dropout, 0, 1)
        check_projections(x, up, down, self.gated, self._names)
        checks.check_routing(routing)
