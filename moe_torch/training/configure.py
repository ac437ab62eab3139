"""Changing the routers' settings during training."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

from moe_torch.layers.router.policy import GateOwner
from moe_torch.layers.router.router import Router
from moe_torch.training.gates import find_with_parents


def configure_routers(model: nn.Module, **settings: Any) -> None:
    """Change settings of every router in ``model``, from the next forward on.

    If one router refuses, none changes. A compiled model does not recompile for a new coefficient,
    ``bias_rate`` or size of noise, unless a loss is switched on or off. A forward whose backward is
    still to come keeps the settings that it had. Give every rank the same.

    A selection bias must be there from the start. For a checkpoint around a compiled function, only
    coefficients can change between forward and backward.

    Args:
        model: Has at least one router.
        **settings: ``Router``'s arguments from ``top_k`` to ``balance_scope``, but for ``bias``;
            or attributes that a subclass has set on itself. ``bias_rate=0.0`` holds a bias still.

    Example:
        >>> from moe_torch import SparseMLP
        >>> layer = SparseMLP(8, 16, 32)
        >>> configure_routers(layer, top_k=4, balance_coef=0.001)
        >>> layer.gate.top_k
        4
    """
    changes: list[Callable[[], None]] = []
    for name, (parent, gate, _) in find_with_parents(model).items():
        if isinstance(gate, Router):
            changes.append(gate._planned(settings))
        elif isinstance(parent, GateOwner):
            changes.append(partial(parent._set_rules, parent._checked_rules(name, settings)))
        else:
            raise ValueError(
                f"model ({type(model).__name__}) is a converted block's own router; pass the block"
            )
    for change in changes:
        change()
