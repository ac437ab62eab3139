"""Seeing through the modules that PEFT puts around a router or experts, without importing it."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from moe_torch import internals

# PEFT's wrappers hold the module that they wrap under one of these names.
_WRAPPED = frozenset(("base_layer", "original_module"))
INNER_NAMES = _WRAPPED | {"token_adapter"}


def unwrapped(module: nn.Module) -> nn.Module:
    """The module that does the work now: under any adapters, the copy that is switched on."""
    if not internals.has_child(module, _WRAPPED):
        return module
    if (base := internals.child(module, "base_layer")) is not None:
        return unwrapped(base)
    wrapper: Any = module
    copies, active = _copies(module), list(wrapper.active_adapters)
    is_on = active and not wrapper.disable_adapters and all(name in copies for name in active)
    return unwrapped(copies[active[0]] if is_on else wrapper.original_module)


def variants(module: nn.Module) -> list[nn.Module]:
    """Every module that ``unwrapped`` can return, the original first."""
    if (base := internals.child(module, "base_layer")) is not None:
        return variants(base)
    if (original := internals.child(module, "original_module")) is None:
        return [module]
    return [inner for each in (original, *_copies(module).values()) for inner in variants(each)]


def is_wrapper(module: nn.Module) -> bool:
    return internals.has_child(module, INNER_NAMES)


def base_modules(
    module: nn.Module, path: str = "", is_wrapped: bool = False
) -> Iterator[tuple[str, nn.Module, bool]]:
    """The modules that the model had before PEFT, with their names and whether PEFT wraps them."""
    children = internals.children(module)
    inner = {name: child for name, child in children.items() if name in INNER_NAMES}
    if not inner:
        yield path, module, is_wrapped
    for name, child in (inner or children).items():
        yield from base_modules(child, f"{path}.{name}".lstrip("."), bool(inner))


def router_weight(gate: nn.Module) -> Tensor:
    """``weight[E, H]``, or else the gate's first matrix."""
    gate = unwrapped(gate)
    weight = getattr(gate, "weight", None)
    if isinstance(weight, Tensor):
        return weight
    linears = (module for module in gate.modules() if hasattr(module, "in_features"))
    return router_weight(next(linears))


def forms_dense_update(module: nn.Module) -> bool:
    """Whether a wrapper around experts adds ``BA`` to their weights, as PEFT's own code does."""
    base = internals.child(module, "base_layer")
    is_ours = getattr(module, "passes_factors", False)
    return base is not None and (not is_ours or forms_dense_update(base))


def adapted_stack(module: nn.Module) -> str | None:
    """The name of the stack of matrices that a wrapper adapts, if it is one that does."""
    name: str | None = vars(module).get("parameter_name")
    if name is None or internals.child(module, "base_layer") is None:
        return None
    return name if getattr(unwrapped(module), name).dim() >= 3 else None


def peft_swaps_factors(experts: nn.Module, is_transposed: bool) -> bool:
    """PEFT takes matrices for ``[out, in]`` unless a flag says otherwise, and Llama 4 has none.

    Its A then lies on the output's side.
    """
    return is_transposed != bool(vars(experts).get("is_transposed"))


def _copies(wrapper: nn.Module) -> dict[str, nn.Module]:
    copies = internals.child(wrapper, "modules_to_save")
    return {} if copies is None else internals.children(copies)
