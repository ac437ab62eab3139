"""A sparse layer that keeps everything explicitly, in ordinary autograd. Shares no library math."""

from dataclasses import dataclass

import torch

from moe_torch.testing.reference import Expected
from tests import reference

E, K, H, WIDTH = 4, 2, 4, 3
BALANCE, Z, RATE = 0.5, 0.1, 0.25


@dataclass
class Call:
    """One pass of tokens through the layer."""

    indices: torch.Tensor
    counts: torch.Tensor
    probs: torch.Tensor
    z: torch.Tensor
    reaches_router: bool
    coefficients: dict
    counted: bool = False
    step: int | None = None  # The last optimizer step whose load took it in.


class Plain:
    is_independent = True

    def __init__(self, layer, is_global):
        state = layer.state_dict()
        self.coefficients = {"balance_coef": BALANCE, "z_coef": Z}
        self.bias = state["gate.e_score_correction_bias"].clone()
        self.parameters = {n: t.clone().requires_grad_() for n, t in state.items() if t.dim() > 1}
        self.is_global, self.step = is_global, 0
        self.load, self.bias_counts, self.step_counts = torch.zeros(3, E, dtype=torch.int64)

    def forward(self, batch, leaves, times, replayed):
        y, calls = leaves[0], []
        mask = torch.ones(y.shape[:-1], dtype=torch.bool) if batch.mask is None else batch.mask
        for _ in range(times):
            y, call = self.call(y, mask, replayed and replayed[""])
            y, calls = y.tanh(), [*calls, call]
            if torch.is_grad_enabled() and not call.reaches_router:
                self.count(call)  # No backward can tell it to.
        indices = torch.cat([call.indices for call in calls], 1)
        return Expected(y, {"": indices}, leaves, (batch.loss(y), calls))

    def backward(self, terms, only, inputs):
        total = 0
        for forward, factor, aux_factor in terms:
            loss, calls = forward.memo
            total = total + factor * loss
            for call in reversed(calls):
                self.count(call)
                # The experts lie behind a router only where the layer has run before it.
                if call.reaches_router and not (only == "experts" and call is calls[0]):
                    total = total + aux_factor * self.aux_loss(call)
        total.backward(retain_graph=True, inputs=inputs)

    def weights_or_gradients_changed(self, router):
        if router:
            self.end_step()

    def configure(self, **settings):
        self.coefficients = self.coefficients | settings

    def restart(self):
        self.load.zero_()  # Statistics start afresh; the bias's counts carry over.
        self.end_step()

    def counts(self):
        return {"": self.load}

    def state(self):
        return {"gate.e_score_correction_bias": self.bias}

    def call(self, x, mask, indices):
        weights = self.parameters
        x = x.where(mask[..., None] | x.isfinite(), 0)
        logits = x @ weights["gate.weight"].T
        scores = logits.sigmoid()
        if indices is None:
            indices = (scores + self.bias).argsort(dim=-1, descending=True, stable=True)[..., :K]
        indices = indices.masked_fill(~mask[..., None], -1)
        chosen = scores.gather(-1, indices.clamp(min=0)) * (indices >= 0)
        total = chosen.sum(-1, keepdim=True)
        routing = chosen / total.where(total > 0, 1), indices
        stacks = weights["experts.gate_up_proj"], weights["experts.down_proj"]
        y = reference.expert_mlp(x, routing, *stacks)
        call = Call(
            indices,
            indices[indices >= 0].bincount(minlength=E),
            (scores / scores.sum(-1, keepdim=True))[mask].mean(0),
            logits[mask].logsumexp(-1).square().mean(),
            logits.requires_grad,
            self.coefficients,
        )
        return y, call

    def count(self, call):
        if not call.counted:
            call.counted = True
            self.load += call.counts
            self.bias_counts += call.counts

    def aux_loss(self, call):
        """Asked when a backward pass reaches the call's router."""
        load = call.counts
        if self.is_global:
            if call.step != self.step:
                call.step = self.step
                self.step_counts += call.counts
            load = self.step_counts
        shares = load.double() / load.sum().clamp(min=1)
        balance, z = call.coefficients.values()
        return balance * E * (shares * call.probs).sum() + z * call.z

    def end_step(self):
        self.step += 1
        self.step_counts.zero_()

    def update_bias(self):
        self.bias += RATE * (self.bias_counts.sum() - E * self.bias_counts).sign()
        self.bias_counts.zero_()
