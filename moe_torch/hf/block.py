"""The ``SparseMLP`` that takes a native block's place."""

from typing import Any

import torch
from torch import Tensor, nn

from moe_core import Routing, checks
from moe_torch import internals
from moe_torch.hf.families import Family, stock_name
from moe_torch.hf.native import activation_of
from moe_torch.hf.padding import MaskCarrier
from moe_torch.layers.dispatch import LocalDispatcher
from moe_torch.layers.experts import MLPExperts
from moe_torch.layers.initialization import initialize, weight_std
from moe_torch.layers.policy import BIAS_NAME, RoutingPolicy, keeping_fp32
from moe_torch.layers.profiling import stage
from moe_torch.layers.shared import lean_mlp
from moe_torch.layers.sparse_mlp import SparseMLP


class ConvertedBlock(SparseMLP, internals.CastAwareModule):
    """Keeps the native children, under their names and in their order, except for the experts."""

    experts: MLPExperts

    def __init__(self, block: nn.Module, family: Family, experts: MLPExperts) -> None:
        nn.Module.__init__(self)
        for name, child in block.named_children():
            self.add_module(name, experts if name == "experts" else child)
        self.training = block.training
        self.jitter_noise: float = getattr(block, "jitter_noise", 0.0)
        self.return_gate_logits = family.returns_weights
        self._reports_weights = family.returns_weights
        self._dispatcher = LocalDispatcher()
        self._family, self._hidden_size = family, experts.hidden_size
        self._carrier = MaskCarrier()

    def reset_parameters(self) -> None:
        """Draw new weights, and clear the biases and counters."""
        self.experts.reset_parameters()
        own = {id(parameter) for parameter in self.experts.parameters()}
        others = [parameter for parameter in self.parameters() if id(parameter) not in own]
        stds = [(p, weight_std(p.shape[1], None) if p.dim() == 2 else 0.0) for p in others]
        initialize([*stds, (getattr(self._router, BIAS_NAME, None), 0.0)], stacked=False)
        self._policy.ledger.reset_parameters()

    def forward(self, hidden_states: Tensor, mask: Tensor | None = None) -> Any:
        """As the native block; ``mask[...]`` defaults to the model's ``attention_mask``."""
        x, delivered = hidden_states, self._carrier.take()
        checks.check_floating("hidden_states", x)
        if x.shape[-1] != (hidden := self._hidden_size):
            checks.check_shape("hidden_states", x, (*x.shape[:-1], hidden), "with hidden_size last")
        if mask is None and delivered is not None:
            mask = delivered.to(x.device)
        if self.training and self.jitter_noise > 0:  # Mixtral's also reaches the experts.
            x = x * torch.empty_like(x).uniform_(1 - self.jitter_noise, 1 + self.jitter_noise)
        return super().forward(x, mask)

    @property
    def _router(self) -> Any:
        return getattr(self, self._family.gate)

    @property
    def _policy(self) -> RoutingPolicy:
        policy: RoutingPolicy = self._router.policy
        return policy

    @property
    def _has_shared(self) -> bool:
        return self._family.shared is not None

    @property
    def _has_foreign_bias(self) -> bool:
        """Whether there is a selection bias that the native router knows nothing of."""
        return not self._family.has_bias and self._policy.rules.bias_rate is not None

    def _checked_input(self, x: Tensor, mask: Tensor | None) -> Tensor:
        return x  # Padding is computed as the native block computes it.

    @stage("route")
    def _route(self, x: Tensor, mask: Tensor | None) -> tuple[Tensor, Routing]:
        router, policy, tokens = self._router, self._policy, x.shape[:-1]
        logits, weights, indices = router(x.reshape(-1, x.shape[-1]))
        if not logits.is_floating_point():  # Granite's order in early versions.
            logits, indices = indices, logits
        report = weights if self._reports_weights else logits
        shape = (*tokens, indices.shape[-1])
        native = Routing(weights.view(shape), indices.view(shape))
        logits = logits.view(*tokens, logits.shape[-1])

        if policy.max_rows(1) is not None:  # A capacity needs slots best first, and no padding.
            return report, policy(logits, router, mask)
        proposal = None if self._has_foreign_bias else native
        if not (torch.is_grad_enabled() or policy.training or policy.recorder.is_active):
            mask = None  # Decoding has no use for it.
        # Padding counts nowhere, yet is computed as before: its last logits can enter the loss.
        return report, policy(logits, router, mask, proposal, route_padding=True)

    def _shared(self, x: Tensor) -> Tensor:
        family = self._family
        mlp: Any = getattr(self, family.shared or "")
        gate = internals.child(self, family.shared_gate or "")
        plain = not (internals.hooks_of(mlp) or "forward" in vars(mlp))
        if torch.is_grad_enabled() and plain and stock_name(mlp) == f"{family.prefix}MLP":
            activation = activation_of(mlp.act_fn)
            return lean_mlp(x, mlp.gate_proj, mlp.up_proj, mlp.down_proj, activation, gate)
        y: Tensor = mlp(x) if gate is None else gate(x).sigmoid() * mlp(x)
        return y

    def _intercept_cast(self, cast: internals.Cast) -> internals.Cast:
        moving = self._policy.rules.bias_rate is not None
        return keeping_fp32(cast, getattr(self._router, BIAS_NAME) if moving else None)
