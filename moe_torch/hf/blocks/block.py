"""The ``SparseMLP`` that takes a native block's place."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from moe_core import Routing, checks
from moe_torch import internals
from moe_torch.hf import private_api
from moe_torch.hf.blocks.copies import share_members
from moe_torch.hf.blocks.families import Family, check_honoured, stock_name
from moe_torch.hf.blocks.mask_hooks import MaskCarrier
from moe_torch.hf.interface.experts_layout import activation_of
from moe_torch.hf.peft.accelerate import accelerate_where_needed
from moe_torch.layers.common.init import initialize, is_dtensor, weight_std
from moe_torch.layers.common.peft_wrappers import unwrapped, variants
from moe_torch.layers.common.profiling import stage
from moe_torch.layers.common.protocols import LocalDispatcher
from moe_torch.layers.experts.mlp import MLPExperts
from moe_torch.layers.experts.shared import lean_mlp
from moe_torch.layers.router.policy import (
    BIAS_NAME,
    GateOwner,
    RoutingPolicy,
    keeping_fp32,
    policy_of,
)
from moe_torch.layers.router.renumbering import RouterTensors, router_tensors
from moe_torch.layers.router.router import Router
from moe_torch.layers.router.rules import Rules
from moe_torch.layers.sparse_mlp import SparseMLP

_PLAIN_MLP = {"gate_proj", "up_proj", "down_proj", "act_fn"}
# They describe the native router, so another value would not be its function.
_FIXED = ("score", "normalize", "scale", "groups", "group_score")
# Settings whose names no native router uses, so that one found there was assigned by the user.
_ASSIGNABLE = frozenset(
    {
        *("bias_rate", "balance_coef", "sequence_balance_coef", "z_coef"),
        *("noise", "noise_eps", "noise_std", "capacity_factor_train", "capacity_factor_eval"),
    }
)


class ConvertedBlock(SparseMLP, GateOwner, internals.CastAwareModule):
    """Keeps the native children, under their names and in their order, except for the experts.

    This class computes the usual block: the routed output plus any shared expert's.
    """

    _policy_in_use: RoutingPolicy

    def __init__(self, block: nn.Module, family: Family, experts: nn.Module) -> None:
        nn.Module.__init__(self)
        share_members(block, self)
        self.experts = experts
        self.training = block.training
        private_api.copy_initialized(block, self)
        self.jitter_noise: float = getattr(block, "jitter_noise", 0.0)
        self.return_gate_logits = family.returns_weights
        self._reports_weights = family.returns_weights
        self._dispatcher = LocalDispatcher()
        self._family, self._hidden_size = family, self._stacked.hidden_size
        self._carrier = MaskCarrier()
        shared = internals.child(block, family.shared or "")
        self._plain_mlp: Any = None if shared is None else _plain_class(variants(shared)[0])

    def reset_parameters(self) -> None:
        """Draw new weights, and clear the biases and counters."""
        stacked = list(self._stacked.parameters(recurse=False))
        others = {n: p for n, p in self.named_parameters() if all(p is not s for s in stacked)}
        for name, parameter in others.items():
            if parameter.dim() != 2 and not name.endswith("bias"):
                raise ValueError(
                    f"only the family knows how to reset {name}; call the model's init_weights()"
                )
        self._stacked.reset_parameters()
        stds = [(p, weight_std(p.shape[1], None) if p.dim() == 2 else 0.0) for p in others.values()]
        initialize([*stds, (self._selection_bias(), 0.0)], stacked=False)
        self._policy.ledger.reset_parameters()

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, Router) and value._pretrained is None and name == self._family.gate:
            raise TypeError(
                f"a {type(value).__name__} cannot be assigned to a converted block; call "
                f"moe_torch.hf.replace_moe_layer(model, router={type(value).__name__})"
            )
        super().__setattr__(name, value)
        if name == "experts":  # As PEFT wraps them, so that it can load and merge with no call.
            accelerate_where_needed(value)

    def train(self, mode: bool = True) -> Any:
        self._link_policy()
        return super().train(mode)

    def forward(  # type: ignore[override]
        self,
        hidden_states: Tensor,
        mask: Tensor | None = None,
        *,
        router_input: Tensor | None = None,
        sequence_ids: Tensor | None = None,
        **inputs: Any,
    ) -> Any:
        """As the native block; ``mask[...]`` and ``sequence_ids[...]`` default to the model's."""
        x, (mask, sequence_ids) = hidden_states, self._begin(hidden_states, mask, sequence_ids)
        if inputs:
            raise TypeError(
                f"{self._family.native.__name__} got the unknown input {next(iter(inputs))!r}; "
                "converted, it takes mask, router_input and sequence_ids"
            )
        self._check_width(x)
        if self.training and self.jitter_noise > 0:  # Mixtral's also reaches the experts.
            x = x * torch.empty_like(x).uniform_(1 - self.jitter_noise, 1 + self.jitter_noise)
        return super().forward(x, mask, router_input=router_input, sequence_ids=sequence_ids)

    @property
    def _router(self) -> Any:
        """The module to call, which can be PEFT's wrapper."""
        return getattr(self, self._family.gate)

    @property
    def _own_router(self) -> Router | None:
        """The user's, under any wrappers, if one has taken the native one's place."""
        return router if isinstance(router := unwrapped(self._router), Router) else None

    @property
    def _stacked(self) -> MLPExperts:
        """The experts, under any wrappers."""
        experts: MLPExperts = unwrapped(self.experts)  # type: ignore[assignment]
        return experts

    @property
    def _policy(self) -> RoutingPolicy:
        return self._policy_in_use

    @property
    def _has_shared(self) -> bool:
        return self._family.shared is not None

    @property
    def _has_foreign_bias(self) -> bool:
        """Whether there is a selection bias that the native router knows nothing of."""
        return self._policy.has_added_bias

    def _adopt(self, policy: RoutingPolicy) -> None:
        vars(self)["_policy_in_use"] = policy  # It is the router's child, not ours.
        self._link_policy()

    def _link_policy(self) -> None:
        for router in variants(self._router):
            if policy_of(router) is not self._policy:
                router.add_module("policy", self._policy.train(self.training))
        self._follow_assignments()

    def _top_k_holders(self) -> list[nn.Module]:
        """The modules whose native code reads a ``top_k`` of their own."""
        routers = variants(self._router)
        return [module for module in (*routers, self) if "top_k" in vars(module)]

    def _follow_assignments(self) -> None:
        """Take over settings that were assigned to the native router, which cannot tell us."""
        if isinstance(router := unwrapped(self._router), Router):
            return
        own, k = vars(router), self._policy.rules.top_k
        assigned = {name: own.pop(name) for name in _ASSIGNABLE.intersection(own)}
        if (
            held := own.get("top_k", vars(self).get("top_k", k))
        ) != k and self._family.follows_top_k:
            assigned["top_k"] = held
        if assigned:
            self._set_rules(self._checked_rules("a block", assigned))

    def _checked_rules(self, name: str, settings: Mapping[str, Any]) -> Rules:
        owner, rules = f"{name} ({self._family.native.__name__})", self._policy.rules
        for key in _FIXED:
            if key in settings and settings[key] != getattr(rules, key):
                raise ValueError(f"{owner} keeps its own router's {key}; leave that setting out")
        if settings.get("top_k", rules.top_k) != rules.top_k and not self._family.follows_top_k:
            raise ValueError(f"{owner} has a fixed top_k; set it in the config, and load again")
        return rules.changed(owner, check_honoured(name, self._family, settings))

    def _set_rules(self, rules: Rules) -> None:
        self._policy.rules = rules
        for module in self._top_k_holders() if self._family.follows_top_k else ():
            vars(module)["top_k"] = rules.top_k

    def _bias_places(self) -> list[tuple[nn.Module, str]]:
        """The module and the attribute of the selection bias, for each copy of the router."""
        *path, name = (self._family.bias or f"{self._family.gate}.{BIAS_NAME}").split(".")
        if not path:
            return [(self, name)]
        routers = dict.fromkeys([unwrapped(self._router), *variants(self._router)])
        return [(getattr(r, path[1]) if path[1:] else r, name) for r in routers]

    def _selection_bias(self) -> Tensor | None:
        *path, name = (self._family.bias or f"{self._family.gate}.{BIAS_NAME}").split(".")
        holder: nn.Module = self
        for part in path:
            holder = unwrapped(getattr(holder, part))
        return getattr(holder, name, None)

    def _router_tensors(self, name: str) -> RouterTensors:
        router, output_format = self._router, self._family.format
        count = self._policy.rules.num_experts
        if count != self._stacked.num_experts and not output_format.has_zero_experts:
            raise ValueError(
                f"the router of {name} also chooses outputs that are not experts, so they cannot "
                "be renumbered"
            )
        bias, (rows, indices) = self._selection_bias(), RouterTensors({}, {})
        native = (*router.named_parameters(), *router.named_buffers())
        if isinstance(router, Router):
            (rows, indices), native = router_tensors(name, router), ()
        for key, tensor in native:
            if tensor is bias or key in output_format.per_feature:
                continue
            *path, last = key.split(".")
            known = (
                last in ("weight", "bias") and len(path) < 2
            ) or key in output_format.per_expert
            if key in output_format.expert_numbers:
                indices[key] = tensor
            elif not known or len(tensor) != count or len(variants(router)) > 1:
                raise ValueError(f"the router of {name} has {key}, which cannot be renumbered")
            else:
                rows[key] = tensor
        if bias is not None:
            if bias.dim() > 1 and type(bias) not in (Tensor, nn.Parameter):
                raise ValueError(
                    f"the selection bias of {name} is sharded, and cannot be renumbered; convert "
                    "with bias_rate=0.0, which makes it a buffer"
                )
            rows[BIAS_NAME] = bias if bias.dim() == 1 else bias.detach().view(-1)
        return RouterTensors(rows, indices)

    def _begin(
        self, x: Tensor, mask: Tensor | None, sequence_ids: Tensor | None
    ) -> tuple[Tensor | None, Tensor | None]:
        """Start a forward: return its mask and its sequence ids, given or else delivered."""
        delivered = self._carrier.take()
        checks.check_floating("hidden_states", x)
        if is_dtensor(x):
            raise ValueError("a converted block takes no DTensor; pass hidden_states.to_local()")
        if not torch.compiler.is_compiling():
            self._follow_assignments()
        elif self._own_router is None and any(
            hasattr(unwrapped(self._router), name) for name in _ASSIGNABLE
        ):
            _follow_outside_the_graph(self)
        if delivered is None or mask is not None:
            return mask, sequence_ids
        delivered = delivered.to(x.device)
        if delivered.dtype == torch.bool:
            return delivered, sequence_ids
        by_sequence = self._dispatcher.splits_sequences and self._policy.rules.balances_sequences
        if sequence_ids is None and by_sequence:
            raise ValueError(
                "a rank's position_ids do not tell which document a piece of a sequence belongs "
                "to; with sequence_dim, give a converted model another balance_scope"
            )
        return delivered != 0, delivered if sequence_ids is None else sequence_ids

    def _check_width(self, x: Tensor) -> None:
        if x.shape[-1] != (hidden := self._hidden_size):
            checks.check_shape("hidden_states", x, (*x.shape[:-1], hidden), "with hidden_size last")

    def _checked_input(self, x: Tensor, mask: Tensor | None) -> Tensor:
        return x  # Padding is computed as the native block computes it.

    @stage("route")
    def _route(
        self, x: Tensor, mask: Tensor | None, inputs: dict[str, Any]
    ) -> tuple[Tensor, Routing]:
        router = self._router
        if isinstance(unwrapped(router), Router):
            logits, routing = self._route_by_own(x, mask, inputs["sequence_ids"])
            return (routing.weights if self._reports_weights else logits).flatten(0, -2), routing
        output = router(x.reshape(-1, x.shape[-1]))
        logits, native = self._family.format.read(router, output)
        report = native.weights if self._reports_weights else logits
        return report, self._apply_policy(
            logits, native, x.shape[:-1], mask, inputs["sequence_ids"]
        )

    def _route_by_own(
        self, x: Tensor, mask: Tensor | None, sequence_ids: Tensor | None
    ) -> tuple[Tensor, Routing]:
        bias = self._selection_bias()
        bias = bias if bias is None or bias.dim() == 1 else bias.view(-1)
        logits, routing = self._router(x, mask, sequence_ids=sequence_ids, _bias=bias)
        return logits, routing

    def _apply_policy(
        self,
        logits: Tensor,
        native: Routing,
        tokens: torch.Size,
        mask: Tensor | None,
        sequence_ids: Tensor | None,
    ) -> Routing:
        """The routing that follows from the native router's, in the shape of the ``tokens``."""
        router, policy, bias = self._router, self._policy, self._selection_bias()
        shape = (*tokens, native.indices.shape[-1])
        native = Routing(native.weights.reshape(shape), native.indices.reshape(shape))
        logits = logits.reshape(*tokens, logits.shape[-1])
        bias = bias if bias is None or bias.dim() == 1 else bias.view(-1)

        options: dict[str, Any] = {"bias": bias, "sequence_ids": sequence_ids}
        if policy.max_rows(1) is None:  # A capacity needs slots best first, and no padding.
            # Padding counts nowhere, yet is computed as before: its last logits can enter the loss.
            options.update(native=None if self._has_foreign_bias else native, route_padding=True)
            if not (torch.is_grad_enabled() or policy.training or policy.recorder.is_active):
                mask = None  # Decoding has no use for it.
        routing: Routing = policy(logits, router, mask, **options)
        return routing

    def _shared(self, x: Tensor) -> Tensor:
        family = self._family
        mlp: Any = getattr(self, family.shared or "")
        gate = internals.child(self, family.shared_gate or "")
        changed = bool(internals.hooks_of(mlp)) or "forward" in vars(mlp)
        plain = type(mlp) is self._plain_mlp and not changed
        if torch.is_grad_enabled() and plain:
            activation = activation_of(mlp.act_fn)
            return lean_mlp(x, mlp.gate_proj, mlp.up_proj, mlp.down_proj, activation, gate)
        y: Tensor = mlp(x) if gate is None else gate(x).sigmoid() * mlp(x)
        return y

    def _intercept_cast(self, cast: internals.Cast) -> internals.Cast:
        self._link_policy()
        moving = self._policy.rules.has_bias
        return keeping_fp32(cast, self._selection_bias() if moving else None)


_follow_outside_the_graph = torch.compiler.disable(
    ConvertedBlock._follow_assignments,
    reason="a setting was assigned to a converted router; call moe_torch.configure_routers instead",
)


def _plain_class(mlp: nn.Module) -> type[nn.Module] | None:
    """The class of a stock MLP whose code names nothing but its projections and activation.

    Numbers cannot show this, as a clamp is idle on most inputs.
    """
    is_plain = stock_name(mlp) and set(type(mlp).forward.__code__.co_names) == _PLAIN_MLP
    return type(mlp) if is_plain else None


def converted_blocks(model: nn.Module) -> dict[str, ConvertedBlock]:
    return {name: m for name, m in model.named_modules() if isinstance(m, ConvertedBlock)}
