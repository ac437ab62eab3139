"""``SparseMLP``: route, dispatch, experts, combine."""

import math
import warnings
from typing import Any, Self

import torch
from torch import Tensor, nn

from moe_core import Routing, checks
from moe_torch import internals
from moe_torch.layers.common.init import blank_linear, checked_factory, initialize, is_dtensor
from moe_torch.layers.common.peft_wrappers import forms_dense_update, unwrapped
from moe_torch.layers.common.profiling import stage
from moe_torch.layers.common.protocols import Dispatcher, Loans, LocalDispatcher, Shared
from moe_torch.layers.experts.meter import Meter
from moe_torch.layers.experts.mlp import MLPExperts
from moe_torch.layers.experts.shared import SharedExpert
from moe_torch.layers.ledger.autograd import count_with
from moe_torch.layers.misplaced_keywords import naming_keywords
from moe_torch.layers.router.policy import RoutingPolicy, policy_of
from moe_torch.layers.router.router import Router
from moe_torch.ops.activations import Activation
from moe_torch.ops.mlp import is_well_formed
from moe_torch.ops.padding import finite_padding
from moe_torch.ops.tensors import checkpointed

# Router's arguments, under SparseMLP's names.
_ROUTER_NAMES = {"normalize": "router_norm", "noise": "router_noisy_policy"} | {
    name: f"router_{name}"
    for name in ("top_k", "capacity_factor_train", "capacity_factor_eval", "min_capacity")
}


class SparseMLP(nn.Module):
    """A Mixture-of-Experts layer, in place of a transformer's MLP.

    Its state dict has the keys and layouts of transformers 5. For options that are not listed
    here, build a ``Router`` and ``MLPExperts`` and pass them to ``from_parts``.

    The keys are ``gate.weight[E, H]``, ``gate.bias``, ``gate.e_score_correction_bias`` in fp32,
    those of ``MLPExperts`` under ``experts``, those of ``nn.Linear`` under ``shared_experts``, and
    ``fc1_latent_proj`` and ``fc2_latent_proj``. Counters are not stored.

    Weights start as normal with variance ``0.1 / fan_in``, or ``1 / fan_in`` in the latent
    projections. They come from torch's seed and the expert's number, so any number of ranks, and
    ``reset_parameters`` after ``to_empty``, give the same values.

    Balancing and statistics treat ``zero_experts`` as experts. ``torch.profiler`` shows the ranges
    ``moe.route``, ``moe.dispatch``, ``moe.experts``, ``moe.shared`` and ``moe.combine``, each also
    with ``.backward``, and ``FlopCounterMode`` sees the experts' products.

    Args:
        num_experts: E.
        hidden_size: H.
        intermediate_size: Each expert's width.
        router_top_k: Experts per token.
        router_norm: Make a token's weights sum to 1. ``None`` means ``router_top_k > 1``.
        router_loss: Attach the balance and z losses, for ``with_aux_loss`` to train.
        router_noisy_policy: ``"jitter"`` or ``"gaussian"``, in training only.
        router_capacity_factor_train: Drop what exceeds this multiple of an even load. ``None``
            is dropless.
        router_capacity_factor_eval: The same in evaluation.
        router_min_capacity: The least capacity of an expert.
        mlp_activation: As in ``expert_mlp``.
        mlp_gated: Compute ``act(gate) * up``.
        mlp_bias: Give the experts' projections a bias.
        mlp_dropout: After the activation, in training only.
        shared_intermediate_size: Add a ``SharedExpert`` of this width.
        shared_sigmoid_gate: Give it a sigmoid gate.
        latent_size: Run the experts at this size, between two projections that all share, as
            Nemotron does. Tokens travel at it too. The router and the shared expert keep H.
        zero_experts: Let the router also choose among this many experts that return their input,
            as LongCat does. They have the last numbers, and cost no product and no traffic.
        recompute: ``"full"`` saves only the input and the routing for backward. ``"adaptive"``
            does so while the busiest expert exceeds ``recompute_threshold`` times the mean load.
        return_gate_logits: Return ``(y, logits[T, E])``.
        backend: ``"torch"``, ``"triton"``, or ``"auto"`` for Triton on a GPU that it supports.

    Example:
        >>> layer = SparseMLP(num_experts=8, hidden_size=64, intermediate_size=128)
        >>> layer(torch.randn(2, 10, 64)).shape
        torch.Size([2, 10, 64])
    """

    gate: nn.Module
    experts: nn.Module
    shared_experts: nn.Module | None
    _zero_experts, _is_latent = 0, False
    _meter: Meter | None = None  # The layer has one while it is being profiled.

    @naming_keywords(_ROUTER_NAMES)
    def __init__(
        self,
        num_experts: int,
        hidden_size: int,
        intermediate_size: int,
        router_top_k: int = 2,
        *,
        router_norm: bool | None = None,
        router_loss: bool = True,
        router_noisy_policy: str | None = None,
        router_capacity_factor_train: float | None = None,
        router_capacity_factor_eval: float | None = None,
        router_min_capacity: int = 4,
        mlp_activation: Activation = "silu",
        mlp_gated: bool = True,
        mlp_bias: bool = False,
        mlp_dropout: float = 0.0,
        shared_intermediate_size: int | None = None,
        shared_sigmoid_gate: bool = False,
        latent_size: int | None = None,
        zero_experts: int = 0,
        recompute: str | None = None,
        recompute_threshold: float = 2.0,
        return_gate_logits: bool = False,
        backend: str = "auto",
        device: torch.types.Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        checks.check_option("router_loss", router_loss, (True, False))
        if shared_intermediate_size is not None:
            checks.check_int("shared_intermediate_size", shared_intermediate_size)
        elif shared_sigmoid_gate:
            raise ValueError("shared_sigmoid_gate=True needs a shared_intermediate_size")
        checks.check_int("num_experts", num_experts)
        checks.check_int("zero_experts", zero_experts, 0)
        if latent_size is not None:
            checks.check_int("latent_size", latent_size)
        factory = checked_factory(device, dtype)
        with checks.named_as(**_ROUTER_NAMES):
            gate = Router(
                hidden_size,
                num_experts + zero_experts,
                router_top_k,
                normalize=router_norm,
                noise=router_noisy_policy,
                capacity_factor_train=router_capacity_factor_train,
                capacity_factor_eval=router_capacity_factor_eval,
                min_capacity=router_min_capacity,
                balance_coef=None if router_loss else 0.0,
                z_coef=None if router_loss else 0.0,
                backend=backend,
                **factory,
            )
        mlp: dict[str, Any] = {"activation": mlp_activation, "gated": mlp_gated}
        mlp.update(bias=mlp_bias, dropout=mlp_dropout)
        with checks.named_as(**{name: f"mlp_{name}" for name in mlp}):
            experts = MLPExperts(
                num_experts,
                latent_size or hidden_size,
                intermediate_size,
                recompute=recompute,
                recompute_threshold=recompute_threshold,
                backend=backend,
                **mlp,
                **factory,
            )
        shared = None
        if (width := shared_intermediate_size) is not None:
            mlp.update(factory, sigmoid_gate=shared_sigmoid_gate)
            shared = SharedExpert(hidden_size, width, **mlp)
        latent = None
        if latent_size is not None:
            sizes = (hidden_size, latent_size)
            latent = (
                blank_linear(*sizes, False, factory),
                blank_linear(*sizes[::-1], False, factory),
            )
        self._assemble(gate, experts, shared, latent, zero_experts, return_gate_logits)
        self._reset_latent()

    @classmethod
    def from_parts(
        cls,
        gate: nn.Module,
        experts: nn.Module,
        shared: nn.Module | None = None,
        *,
        latent: tuple[nn.Module, nn.Module] | None = None,
        zero_experts: int = 0,
        return_gate_logits: bool = False,
    ) -> Self:
        """Build a layer around existing modules, which it uses as they are.

        A gate that is no ``Router`` gets no capacity, counts, losses or replay, and the functions
        that would leave it out warn.

        Args:
            gate: ``(x[..., H], mask, **inputs) -> (logits, Routing)``, like ``Router``.
            experts: ``(x[T, H], routing) -> y``, like ``MLPExperts``.
            shared: ``x[T, H] -> y``, like ``SharedExpert``. Recomputed when the experts are.
            latent: The projections into and out of the experts' ``hidden_size``.
            zero_experts: How many more experts the gate has, which return their input.
            return_gate_logits: Return ``(y, logits[T, E])``.

        Example:
            >>> gate = Router(16, 8, 2, score="sigmoid", bias_rate=0.001)
            >>> layer = SparseMLP.from_parts(gate, MLPExperts(8, 16, 32), SharedExpert(16, 32))
            >>> layer(torch.randn(5, 16)).shape
            torch.Size([5, 16])
        """
        checks.check_int("zero_experts", zero_experts, 0)
        _check_parts(gate, experts, shared, latent, zero_experts)
        layer = cls.__new__(cls)
        nn.Module.__init__(layer)
        layer._assemble(gate, experts, shared, latent, zero_experts, return_gate_logits)
        return layer

    def reset_parameters(self) -> None:
        """Reset every part that can be reset."""
        linears = self._latent_linears()
        for part in self.children():
            if part not in linears and callable(reset := getattr(part, "reset_parameters", None)):
                reset()
        self._reset_latent()

    def forward(
        self,
        x: Tensor,
        mask: Tensor | None = None,
        *,
        router_input: Tensor | None = None,
        **inputs: Any,
    ) -> Any:
        """Return ``y`` in the shape of ``x[..., H]``.

        Args:
            x: The tokens. One whose slots are all empty gets only the shared expert's output.
                After ``parallelize`` with a ``sequence_dim``, it can be a ``DTensor``.
            mask: ``[...]``, True for a real token. Padding has empty slots.
            router_input: In the shape of ``x``, what the router reads in its place.
            **inputs: For the router: ``sequence_ids``, and any that its ``choose`` takes.
        """
        if type(x) is not Tensor and is_dtensor(x):
            inputs["router_input"] = router_input
            return self._dispatcher.run_on_pieces(self.forward, x, mask, inputs)
        if mask is not None or not isinstance(x, Tensor):
            x = self._checked_input(x, mask)
        if router_input is not None:
            checks.check_shape("router_input", router_input, x.shape, "the shape of x")
            router_input = self._checked_input(router_input, mask)
        logits, routing = self._route(x if router_input is None else router_input, mask, inputs)
        tokens, flat = _flatten(x, routing)

        shared = Shared(self._run_shared, tokens) if self._has_shared else None
        rows, identity = self.fc1_latent_proj(tokens) if self._is_latent else tokens, None
        if self._zero_experts:
            flat, identity = _split_identity(flat, unwrapped(self.experts).num_experts)
        y = None if self._meter is None else self._meter.measure(self._run_slots, rows, flat, mask)
        if y is None:
            y, y_shared = self._dispatcher(rows, flat, self._run_experts, self._max_rows, shared)
        else:
            y_shared = None if shared is None else shared.run(shared.x)
        if self._is_latent:
            y = self.fc2_latent_proj(y)
        if identity is not None:
            y = torch.addcmul(y, tokens.to(y.dtype), identity.to(y.dtype))
        y = self._combine(y, y_shared, x.shape)

        if y.requires_grad:
            count_with(y, routing[0])
        if self.return_gate_logits:
            return y, logits.reshape(tokens.shape[0], logits.shape[-1])
        return y

    def __setattr__(self, name: str, value: Any) -> None:
        # with_aux_loss looks at a model's gates only until their ledgers know their paths.
        if name == "gate" and (old := internals.child(self, name)) is not None:
            policy = policy_of(unwrapped(old))
            if policy is not None and policy.ledger.path and isinstance(value, nn.Module):
                warn_of_gate("a layer", value)
        super().__setattr__(name, value)

    def _assemble(
        self,
        gate: nn.Module,
        experts: nn.Module,
        shared: nn.Module | None,
        latent: tuple[nn.Module, nn.Module] | None,
        zero_experts: int,
        with_logits: bool,
    ) -> None:
        self.gate, self.experts, self.shared_experts = gate, experts, shared
        if latent is not None:
            self.fc1_latent_proj, self.fc2_latent_proj = latent
        self._is_latent, self._zero_experts = latent is not None, zero_experts
        self.return_gate_logits = with_logits
        self._dispatcher: Dispatcher = LocalDispatcher()

    def _latent_linears(self) -> list[nn.Linear]:
        parts = (self.fc1_latent_proj, self.fc2_latent_proj) if self._is_latent else ()
        return [part for part in parts if isinstance(part, nn.Linear)]

    def _reset_latent(self) -> None:
        # Their gain is 1, or the experts' input and output would start far too small.
        linears = self._latent_linears()
        weights = [(linear.weight, linear.in_features**-0.5) for linear in linears]
        initialize(weights + [(linear.bias, 0.0) for linear in linears], stacked=False)

    # A converted block, whose children keep their native names, overrides these five.

    @property
    def _policy(self) -> RoutingPolicy | None:
        return policy_of(unwrapped(self.gate))

    @property
    def _has_shared(self) -> bool:
        return self.shared_experts is not None

    def _checked_input(self, x: Tensor, mask: Tensor | None) -> Tensor:
        checks.check_tensor("x", x)
        # A Router sees to its own padding, without the copy that this would make it save.
        others_read_it = self._has_shared or self._is_latent or self._zero_experts
        return (
            x if isinstance(self.gate, Router) and not others_read_it else finite_padding(x, mask)
        )

    @stage("route")
    def _route(
        self, x: Tensor, mask: Tensor | None, inputs: dict[str, Any]
    ) -> tuple[Tensor, Routing]:
        logits, routing = self.gate(x, mask, **inputs)
        return logits, routing

    def _shared(self, x: Tensor) -> Tensor:
        y: Tensor = self.shared_experts(x)  # type: ignore[misc]
        return y

    def _max_rows(self, tokens: int) -> int | None:
        return None if (policy := self._policy) is None else policy.max_rows(tokens)

    def _run_slots(self, x: Tensor, routing: Routing) -> Tensor:
        """The routed output of rows that are not the router's tokens, with no capacity."""
        return self._dispatcher(x, routing, self._run_experts, lambda tokens: None, None)[0]

    @stage("experts")
    def _run_experts(
        self, x: Tensor, routing: Routing, max_rows: int | None, loans: Loans | None
    ) -> Tensor:
        inner = unwrapped(experts := self.experts)
        options: dict[str, Any] = {} if loans is None else {"_loans": loans}
        if isinstance(inner, MLPExperts):
            options["max_rows"] = max_rows
            if inner is not experts and inner.storage.needs_factors and forms_dense_update(experts):
                raise ValueError(
                    "PEFT would add its update to experts that are packed, offloaded, sharded or "
                    "rounded; call moe_torch.hf.accelerate_lora(model) after get_peft_model"
                )
        y: Tensor = experts(x, routing, **options)
        return y

    @stage("shared")
    def _run_shared(self, x: Tensor) -> Tensor:
        experts = unwrapped(self.experts)
        recompute = isinstance(experts, MLPExperts) and experts._recompute.wanted()
        return checkpointed(self._shared, x) if recompute else self._shared(x)

    @stage("combine")
    def _combine(self, routed: Tensor, shared: Tensor | None, shape: torch.Size) -> Tensor:
        if shared is not None:
            routed = routed + shared
        elif routed.requires_grad and not isinstance(unwrapped(self.experts), MLPExperts):
            routed = routed.clone()  # Other experts may have saved their output for backward.
        return internals.reshape_without_view(routed, shape)


def warn_of_gate(layer: str, gate: nn.Module) -> None:
    """Say what is lost, unless this is a gate that ``with_aux_loss`` and its kin act on."""
    if policy_of(gate := internals.unwrapped_by_torch(unwrapped(gate))) is not None:
        return
    wraps = any(policy_of(module) is not None for module in gate.modules())
    effect = "see only the Router inside it" if wraps else "leave it out"
    warnings.warn(
        f"the gate of {layer} is a {type(gate).__name__}, so losses, statistics, replay, settings "
        f"and the bias update {effect}; make it a subclass of Router that overrides choose",
        stacklevel=1,
    )


@stage("dispatch")
def _flatten(x: Tensor, routing: Routing) -> tuple[Tensor, Routing]:
    if not is_well_formed(routing, x):
        checks.check_routing(routing)
    elif x.dim() == 2:
        return x, routing
    tokens = math.prod(x.shape[:-1])
    (weights, indices), flat = routing, (tokens, routing[1].shape[-1])
    return x.reshape(tokens, x.shape[-1]), Routing(weights.reshape(flat), indices.reshape(flat))


@stage("dispatch")
def _split_identity(routing: Routing, num_experts: Any) -> tuple[Routing, Tensor]:
    """The routing without the zero-computation experts, and each token's weight on those."""
    weights, indices = routing
    is_zero = indices >= num_experts
    real = Routing(weights.masked_fill(is_zero, 0), indices.masked_fill(is_zero, -1))
    return real, weights.masked_fill(~is_zero, 0).sum(-1, keepdim=True)


def _check_parts(gate: Any, experts: Any, shared: Any, latent: Any, zero_experts: int) -> None:
    parts = {"gate": gate, "experts": experts} | ({} if shared is None else {"shared": shared})
    if latent is not None:
        if not isinstance(latent, (tuple, list)) or len(latent) != 2:
            raise TypeError(f"latent must be a pair of modules (down, up), got {latent!r}")
        parts |= {"latent[0]": latent[0], "latent[1]": latent[1]}
    for name, part in parts.items():
        if not isinstance(part, nn.Module):
            raise TypeError(f"{name} must be a torch.nn.Module, got {type(part).__name__}")
    if zero_experts and not hasattr(experts, "num_experts"):
        raise ValueError("zero_experts needs experts with a num_experts attribute")

    def sizes(size: str, *names: str) -> dict[str, int]:
        return {n: getattr(parts[n], size) for n in names if hasattr(parts.get(n), size)}

    counts = sizes("num_experts", "gate", "experts", "shared")
    if zero_experts:
        counts["experts and zero_experts"] = counts.pop("experts") + zero_experts
    outer, inner = sizes("hidden_size", "gate", "shared"), sizes("hidden_size", "experts")
    outer |= sizes("in_features", "latent[0]") | sizes("out_features", "latent[1]")
    inner |= sizes("out_features", "latent[0]") | sizes("in_features", "latent[1]")
    if latent is None:
        outer, inner = sizes("hidden_size", *parts), {}
    for size, found in (
        ("num_experts", counts),
        ("hidden_size", outer),
        ("the latent size", inner),
    ):
        if len(set(found.values())) > 1:
            raise ValueError(f"the parts must agree on {size}, got {found}")
