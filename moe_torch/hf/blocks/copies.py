"""Copies of native modules that share their tensors, so that the originals stay as they are."""

from collections.abc import Callable
from typing import Any

from torch import nn

from moe_torch import internals
from moe_torch.hf import private_api


def settings_of(module: nn.Module) -> dict[str, Any]:
    """A module's plain attributes: no tensor or child of its own, no hook, no replaced forward."""
    skipped = {*vars(nn.Module()), *private_api.PLACEMENT_ATTRIBUTES} - {"training"}
    return {name: value for name, value in vars(module).items() if name not in skipped}


def empty_copy(module: nn.Module) -> Any:
    """A module of the same class, with only the plain attributes."""
    copy = object.__new__(type(module))
    nn.Module.__init__(copy)
    vars(copy).update(settings_of(module))
    return copy


def share_members(source: nn.Module, target: nn.Module) -> None:
    """Give ``target`` the parameters, buffers and children of ``source``, in their order."""
    for name, parameter in source.named_parameters(recurse=False):
        target.register_parameter(name, parameter)
    for name, buffer in source.named_buffers(recurse=False):
        target.register_buffer(name, buffer, internals.is_persistent(source, name))
    for name, child in internals.children(source).items():
        target.add_module(name, child)


def rewrapped(module: nn.Module, convert: Callable[[nn.Module], nn.Module]) -> nn.Module:
    """``convert(module)``, inside copies of any wrappers that PEFT has put around it."""
    children = internals.children(module)
    inner = children.keys() & {"base_layer", "original_module", "modules_to_save"}
    if isinstance(module, nn.ModuleDict):
        inner = set(children)
    elif not inner:
        return convert(module)
    wrapper: nn.Module = empty_copy(module)
    share_members(module, wrapper)
    for name in inner:
        wrapper.add_module(name, rewrapped(children[name], convert))
    return wrapper
