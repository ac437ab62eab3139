"""What ``nn.Module`` and its wrappers keep under private names."""

from collections.abc import Callable, Iterable
from typing import Any, Self

import torch
from torch import Tensor, nn

from moe_torch.internals.trial import trial

Cast = Callable[[Tensor], Tensor]

# What torch.compile and checkpoint_wrapper add in the middle of a name.
_COMPILED, _CHECKPOINTED = "_orig_mod", "_checkpoint_wrapped_module"


def plain_name(name: str) -> str:
    """A module's or a parameter's name as it was before any wrapper."""
    try_wrappers()
    return ".".join(part for part in name.split(".") if part not in (_COMPILED, _CHECKPOINTED))


def uncompiled(module: nn.Module) -> nn.Module:
    """The module that ``torch.compile`` was given, or any other module itself."""
    try_wrappers()
    inner = child(module, _COMPILED)
    return module if inner is None else inner


def unwrapped_by_torch(module: nn.Module) -> nn.Module:
    """The module inside ``torch.compile``'s and ``checkpoint_wrapper``'s wrappers."""
    try_wrappers()
    inner = child(module, _COMPILED) or child(module, _CHECKPOINTED)
    return module if inner is None else unwrapped_by_torch(inner)


def child(module: nn.Module, name: str) -> nn.Module | None:
    """A module's own child. ``getattr`` would also find one that a wrapper passes through."""
    return module._modules.get(name)


def descendant(module: nn.Module, path: Iterable[str]) -> nn.Module | None:
    """The module that these names of children lead to, if they lead to any."""
    found: nn.Module | None = module
    for name in path:
        found = None if found is None else found._modules.get(name)
    return found


def has_child(module: nn.Module, names: frozenset[str]) -> bool:
    """Whether a module has a child of its own under any of these names."""
    for name in names:  # noqa: SIM110
        if name in module._modules:
            return True
    return False


def children(module: nn.Module) -> dict[str, nn.Module]:
    """Unlike ``named_children``, with a shared child under each of its names."""
    return {name: value for name, value in module._modules.items() if value is not None}


def is_persistent(module: nn.Module, buffer: str) -> bool:
    """Whether a buffer is saved. ``state_dict`` would tell, but runs hooks that can gather."""
    return buffer not in module._non_persistent_buffers_set


def hooks_of(module: nn.Module) -> list[Callable[..., Any]]:
    """Every hook that runs around a module's call or its backward. Nothing public lists them."""
    forward = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
    return [*forward, *module._backward_pre_hooks.values(), *module._backward_hooks.values()]


class CastAwareModule(nn.Module):
    """A module that sees ``to``, ``half`` and ``to_empty``, for which torch has no hook."""

    def _intercept_cast(self, cast: Cast) -> Cast:
        """Return what to apply to this module's tensors in place of ``cast``."""
        return cast

    def _after_cast(self) -> None:
        """This runs after each cast, which can have replaced the parameters with new objects."""

    def _apply(self, fn: Cast, recurse: bool = True) -> Self:
        super()._apply(self._intercept_cast(fn), recurse)  # type: ignore[no-untyped-call]
        self._after_cast()
        return self


@trial("torch", "its layers")
def try_modules() -> bool:
    class Watched(CastAwareModule):
        def _intercept_cast(self, cast: Cast) -> Cast:
            return Tensor.double

    inner = Watched()
    inner.register_buffer("unsaved", torch.ones((), device="cpu"), persistent=False)
    inner.register_forward_pre_hook(print)
    inner.register_forward_hook(print)
    inner.register_full_backward_pre_hook(print)
    inner.register_full_backward_hook(print)
    outer = nn.Sequential(inner, inner).half()
    return (
        children(outer) == {"0": inner, "1": inner}
        and inner.get_buffer("unsaved").dtype == torch.float64
        and not is_persistent(inner, "unsaved")
        and hooks_of(inner) == [print] * 4
    )


@trial("torch", "seeing through torch.compile and checkpoint_wrapper")
def try_wrappers() -> bool:
    inner = nn.Identity()
    wrappers: dict[str, Any] = {_COMPILED: torch.compile(inner, backend="eager")}
    if torch.distributed.is_available():
        from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

        wrappers[_CHECKPOINTED] = checkpoint_wrapper(inner)
    # TORCHDYNAMO_DISABLE=1 makes torch.compile return the module itself.
    return all(w is inner or children(w) == {name: inner} for name, w in wrappers.items())
