"""Layers small enough to work out by hand."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from moe_torch import MLPExperts, Router, SparseMLP


def toy(logits=(0.75, 0.25), outputs=(1.0, 1.0), k=1, **router):
    """For ``x = [1]``: the logits are ``log(logits)``, and expert ``e`` returns ``outputs[e]``."""
    gate = Router(1, len(logits), k, **{"balance_coef": 1.0, "z_coef": 0.0} | router)
    experts = MLPExperts(len(logits), 1, 1, activation="relu", gated=False)
    with torch.no_grad():
        gate.weight.copy_(torch.tensor(logits).log()[:, None])
        experts.up_proj.fill_(1)
        experts.down_proj.copy_(torch.tensor(outputs)[:, None, None])
    return SparseMLP.from_parts(gate, experts)


def tokens(*values):
    """Under ``toy``'s default logits, a positive token takes expert 0 and a negative one 1."""
    return torch.tensor(values, dtype=torch.float32)[:, None].requires_grad_()


def router_gradient(layer):
    return layer.gate.weight.grad.flatten().tolist()


def compiled(function, **options):
    torch.compiler.reset()
    return torch.compile(function, **{"backend": "aot_eager", "fullgraph": True} | options)


def checkpointed(function, reentrant):
    return lambda *args: checkpoint(function, *args, use_reentrant=reentrant)


# Every way to call a layer under which its losses and counts must stay the same.
MODES = {
    "eager": lambda layer: layer,
    "checkpoint": lambda layer: checkpointed(layer, False),
    "reentrant": lambda layer: checkpointed(layer, True),
    "nested": lambda layer: checkpointed(checkpointed(layer, True), True),
    "compiled": compiled,
    "compiled-dynamic": lambda layer: compiled(layer, dynamic=True),
    "checkpoint-in-compiled": lambda layer: compiled(checkpointed(layer, False)),
    "reentrant-in-compiled": lambda layer: compiled(checkpointed(layer, True)),
    "compiled-in-checkpoint": lambda layer: checkpointed(compiled(layer), False),
    "compiled-in-reentrant": lambda layer: checkpointed(compiled(layer), True),
}


# Compiling takes seconds, so most tests run one compiled mode by default.
_LONG = ("compiled", "compiled-dynamic", "reentrant-in-compiled", "compiled-in-checkpoint")
_LONG += ("compiled-in-reentrant",)
MAIN_MODES = [pytest.param(m, marks=pytest.mark.long) if m in _LONG else m for m in MODES]


def gradients(module: nn.Module):
    found = {name: p.grad for name, p in module.named_parameters() if p.grad is not None}
    module.zero_grad()
    return found


def paired(first, second):
    """All pairs. A diagonal of them runs by default, and the rest are long."""
    pairs = []
    for i, a in enumerate(first):
        for j, b in enumerate(second):
            is_long = isinstance(b, type(pytest.param(0)))
            marks = pytest.mark.long if is_long or (i - j) % min(len(first), len(second)) else ()
            pairs.append(pytest.param(a, b.values[0] if is_long else b, marks=marks))
    return pairs


def only(cases, *default):
    """These run by default, and the rest are long."""
    return [c if c in default else pytest.param(c, marks=pytest.mark.long) for c in cases]
