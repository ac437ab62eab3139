"""Finding the gates of a model, for all that acts on every one of them."""

from torch import Tensor, nn

from moe_torch.layers.common.peft_wrappers import unwrapped
from moe_torch.layers.common.protocols import as_one_model, is_pipeline_stage
from moe_torch.layers.router.policy import BIAS_NAME, GateOwner, RoutingPolicy, policy_of
from moe_torch.layers.router.router import Router
from moe_torch.layers.router.rules import Rules
from moe_torch.layers.sparse_mlp import SparseMLP, warn_of_gate

# A gate comes with the module that holds it, if any does, and with its policy.
Found = tuple[nn.Module | None, nn.Module, RoutingPolicy]


def has_routers(model: nn.Module) -> bool:
    """This stops at the first router, as each microbatch of a trainer asks."""
    return any(policy_of(module) is not None for module in model.modules())


def has_own_routers(model: nn.Module) -> bool:
    """Whether a ``Router`` has taken the place of a pretrained one."""
    return any(isinstance(m, Router) and m._pretrained is not None for m in model.modules())


def find_rules(model: nn.Module) -> list[Rules]:
    """Those of each router. A model without one has none."""
    return [policy.rules for m in model.modules() if (policy := policy_of(m)) is not None]


def find_gates(model: nn.Module) -> dict[str, tuple[nn.Module, RoutingPolicy]]:
    """Every gate in ``model`` with its policy, by the name of the layer that holds it.

    ``model`` can be a list of pipeline stages. Of the copies that PEFT makes of a gate, this is the
    one that is switched on.
    """
    return {name: (gate, policy) for name, (_, gate, policy) in find_with_parents(model).items()}


def find_biases(model: nn.Module) -> dict[str, Tensor]:
    """The selection bias of each layer that has a ``bias_rate``, by the names of ``find_gates``."""
    found = {}
    for name, (layer, gate, policy) in find_with_parents(model).items():
        bias = layer._selection_bias() if isinstance(layer, GateOwner) else None
        if policy.rules.has_bias:
            found[name] = getattr(gate, BIAS_NAME) if bias is None else bias
    return found


def find_stateful(model: nn.Module) -> dict[str, Router]:
    """The routers whose class has an ``update``, by the same names."""
    gates = find_gates(model).items()
    return {name: gate for name, (gate, _) in gates if isinstance(gate, Router) and gate._has_state}


def needs_update(model: nn.Module) -> bool:
    """Whether ``update_bias`` has anything to move."""
    return has_routers(model) and bool(find_biases(model) or find_stateful(model))


def find_with_parents(model: nn.Module) -> dict[str, Found]:
    model = as_one_model(model)
    found: dict[str, Found] = {}
    seen, custom = set(), {}
    pending: list[tuple[str, nn.Module, nn.Module | None]] = [("", model, None)]
    while pending:
        name, module, parent = pending.pop()
        if (module := unwrapped(module)) in seen:
            continue
        seen.add(module)
        if isinstance(module, GateOwner):
            module._link_policy()
        if (policy := policy_of(module)) is not None:
            found[name] = (parent, module, policy)
        elif isinstance(module, SparseMLP) and module._policy is None:
            custom[name or "model"] = module.gate
        children = reversed(list(module.named_children()))
        pending += [(f"{name}.{key}" if name else key, child, module) for key, child in children]
    if not found and not is_pipeline_stage(model):
        raise ValueError(
            f"model ({type(model).__name__}) has no moe_torch router; build it with SparseMLP or "
            "Router, or convert it with moe_torch.hf.replace_moe_layer"
        )
    for name, gate in custom.items():
        warn_of_gate(name, gate)
    owners = [name.rpartition(".")[0] for name in found]
    # Routers that share a parent keep their own names.
    return {
        owner if owners.count(owner) == 1 else name: entry
        for owner, (name, entry) in zip(owners, found.items(), strict=True)
    }
