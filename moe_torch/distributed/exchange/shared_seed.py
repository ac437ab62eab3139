"""Ranks that hold the same tokens must also draw the same random numbers."""

from typing import Any

import torch
from torch import Tensor, nn

from moe_torch import internals
from moe_torch.distributed.exchange.plan import Stage
from moe_torch.layers.experts.shared import SharedExpert
from moe_torch.layers.router.policy import GateOwner
from moe_torch.layers.router.router import Router


class SharedSeed:
    """Hooks that give a layer one seed on the ranks of a stage, if it may draw random numbers.

    A slice's gradient comes from the rank that routed it, so it is right on the others only if
    their router noise was the same.
    """

    def __init__(self, layer: nn.Module, stage: Stage, device_type: str) -> None:
        self._stage, self._device_type = stage, device_type
        self._states: dict[Any, Tensor] = {}
        layer.register_forward_pre_hook(self._before)
        # Not always_call, with which each layer would be compiled apart.
        layer.register_forward_hook(self._after)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_states": {}}

    def _before(self, layer: nn.Module, args: Any) -> None:
        if _may_draw(layer):
            self._enter()

    def _after(self, layer: nn.Module, *_: Any) -> None:
        if _may_draw(layer):
            self._leave()

    @torch.compiler.disable(reason="replicated_dim shares a seed for this layer's noise")  # type: ignore[untyped-decorator]
    def _enter(self) -> None:
        own = torch.randint(2**62, (1, 1), device="cpu").to(self._device_type)
        seeds = internals.wait_for(internals.all_gather(own, self._stage.ranks, self._stage.group))
        seed, self._states = int(seeds[0]), {torch: torch.get_rng_state()}
        torch.default_generator.manual_seed(seed)
        if not own.is_cpu:
            module = torch.get_device_module(own.device)
            self._states[module] = module.get_rng_state()
            module.manual_seed(seed)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _leave(self) -> None:
        while self._states:
            module, state = self._states.popitem()
            module.set_rng_state(state)


def _may_draw(layer: Any) -> bool:
    """Anywhere but in the routed experts, whose results are gathered."""
    if not layer.training:
        return False
    if isinstance(layer, GateOwner) or not isinstance(layer.gate, Router):
        return True
    rules, shared = layer.gate.policy.rules, layer.shared_experts
    if layer.gate._has_own_choice or rules.noise is not None or rules.drop_priority == "random":
        return True
    parts: tuple[Any, ...] = (
        (layer.fc1_latent_proj, layer.fc2_latent_proj) if layer._is_latent else ()
    )
    if shared is not None:
        if not isinstance(shared, SharedExpert) or shared.dropout:
            return True
        parts = (*parts, *shared.children())
    return any(not isinstance(part, nn.Linear) for part in parts)  # An adapter can have dropout.
