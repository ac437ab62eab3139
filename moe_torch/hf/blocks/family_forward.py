"""Converted blocks that are more than routed plus shared experts.

Each is also an instance of its native class, by which transformers finds modules.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from moe_core import Routing
from moe_torch import internals
from moe_torch.hf import private_api
from moe_torch.hf.blocks.block import ConvertedBlock
from moe_torch.hf.blocks.copies import settings_of
from moe_torch.hf.blocks.families import Family
from moe_torch.layers.common.profiling import stage
from moe_torch.layers.ledger.autograd import count_with


class _NativeSubclass(ConvertedBlock):
    _behaviour: type["_NativeSubclass"]

    def __init__(self, block: nn.Module, family: Family, experts: nn.Module) -> None:
        super().__init__(block, family, experts)
        vars(self).update(settings_of(block))
        for hook in internals.hooks_of(block):  # Conversion has refused all but transformers' own.
            self.register_forward_hook(hook)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        state = self.__getstate__()  # type: ignore[no-untyped-call]
        return _blank, (self._behaviour, self._family.native), state

    def _routed(
        self,
        x: Tensor,
        routing: Routing,
        mask: Tensor | None,
        is_bounded: bool,
        input_weights: Tensor | None = None,
    ) -> Tensor:
        if self._meter is not None:
            y: Tensor | None = self._meter.measure(self._run_slots, x, routing, mask, input_weights)
            if y is not None:
                return y
        if not is_bounded:
            return self._run_slots(x, routing)
        return self._dispatcher(x, routing, self._run_experts, self._max_rows, None)[0]


class NativeForwardBlock(_NativeSubclass):
    """Runs the family's own ``forward``, with our policy after its router, and our experts."""

    def forward(  # type: ignore[override]
        self,
        hidden_states: Tensor,
        *args: Any,
        mask: Tensor | None = None,
        sequence_ids: Tensor | None = None,
        **kwargs: Any,
    ) -> Any:
        """As the native block; ``mask[...]`` and ``sequence_ids[...]`` default to the model's."""
        call = _Call(
            self, hidden_states.shape[:-1], *self._begin(hidden_states, mask, sequence_ids)
        )
        output = self._family.native.forward(call, hidden_states, *args, **kwargs)
        if not self.return_gate_logits:
            return output
        return output[0] if isinstance(output, tuple) else output, call.logits


class InputScalingBlock(_NativeSubclass):
    """Llama 4's, whose own code sends every token to every expert."""

    def forward(  # type: ignore[override]
        self,
        hidden_states: Tensor,
        mask: Tensor | None = None,
        *,
        sequence_ids: Tensor | None = None,
    ) -> Any:
        """As the native block; ``mask[...]`` and ``sequence_ids[...]`` default to the model's."""
        mask, sequence_ids = self._begin(hidden_states, mask, sequence_ids)
        self._check_width(hidden_states)
        logits, (weights, indices) = self._route(
            hidden_states, mask, {"sequence_ids": sequence_ids}
        )
        x, slots = hidden_states.reshape(-1, self._hidden_size), weights.shape[-1]
        # Each slot has an input of its own, so it travels as a token.
        rows = (x[:, None] * weights.reshape(len(x), slots, 1).to(x.dtype)).flatten(0, 1)
        indices = indices.reshape(-1, 1)
        real = None if mask is None else mask[..., None].expand_as(weights)
        routing = Routing((indices >= 0).to(x.dtype), indices)
        routed = self._routed(rows, routing, real, False, weights)
        y = self._run_shared(x) + routed.view(len(x), slots, x.shape[1]).sum(1)
        count_with(y, weights)
        return y.view(hidden_states.shape) if self.return_gate_logits else y, logits


class _Call:
    """The ``self`` of one native ``forward``: the block, but for its router and its experts."""

    forward = None  # A decoder layer checkpoints only if this is its own, and the block has.
    logits: Tensor

    def __init__(
        self,
        block: NativeForwardBlock,
        tokens: torch.Size,
        mask: Tensor | None,
        sequence_ids: Tensor | None,
    ) -> None:
        self._block, self._tokens = block, (tokens, mask, sequence_ids)
        self._routing: Routing | None = None

    def __getattr__(self, name: str) -> Any:
        return self._run_router if name == self._block._family.gate else getattr(self._block, name)

    def experts(self, x: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
        block, routing = self._block, self._routing
        if routing is None:  # The router gave logits alone, and the block has chosen.
            native = Routing(weights, indices)
            routing = block._apply_policy(self.logits, native, *self._tokens)
            weights, indices = routing
        elif block._own_router is not None and block._family.outputs == ("logits",):
            weights, indices = routing
        rows = x.reshape(-1, x.shape[-1])
        shape = (len(rows), indices.shape[-1])
        if block._family.format.has_zero_experts:  # LongCat's code sends those to real experts.
            is_zero = routing.indices.reshape(indices.shape) >= block._stacked.num_experts
            indices = indices.masked_fill(is_zero, -1)
        # A capacity bounds the slots of each logit, and a block may merge several into an expert.
        is_bounded = self.logits.shape[-1] == block._stacked.num_experts
        flat = Routing(weights.reshape(shape), indices.reshape(shape))
        y = block._routed(rows, flat, self._tokens[1], is_bounded)
        count_with(y, routing.weights)
        return y.view(x.shape).to(x.dtype)

    @stage("route")
    def _run_router(self, *args: Any, **kwargs: Any) -> Any:
        block = self._block
        router, output_format = block._router, block._family.format
        if block._own_router is not None:
            return self._run_own_router(args[0])
        output = router(*args, **kwargs)
        if isinstance(output, Tensor):
            self.logits = output
            return output
        self.logits, native = output_format.read(router, output)
        self._routing = block._apply_policy(self.logits, native, *self._tokens)
        return output_format.write(router, output, self._routing)

    def _run_own_router(self, x: Tensor) -> Any:
        """Its result is in the form that the native router gives."""
        tokens, mask, sequence_ids = self._tokens
        logits, routing = self._block._route_by_own(x.reshape(*tokens, -1), mask, sequence_ids)
        self.logits, self._routing = logits.flatten(0, -2), routing
        parts = {"logits": logits, **routing._asdict()}
        output = tuple(parts[name].flatten(0, -2) for name in self._block._family.outputs)
        return output if output[1:] else output[0].view(*x.shape[:-1], -1)


def is_decoder_layer(kind: type[nn.Module]) -> bool:
    """Whether the router and the experts sit directly in a layer, as in Gemma 4."""
    return hasattr(kind, "gradient_checkpointing")


def keep_placement(native: nn.Module, block: ConvertedBlock) -> None:
    """A ``device_map`` moves the inputs of a whole decoder layer, and not those of its parts."""
    if is_decoder_layer(type(native)) and (hook := private_api.placement_hook(native)) is not None:
        from accelerate.hooks import add_hook_to_module

        add_hook_to_module(block, hook)


@functools.cache
def subclass(behaviour: type, native: type) -> type[ConvertedBlock]:
    # Device maps and FSDP's wrapping policies know a decoder layer by its class's name.
    name = native.__name__ if is_decoder_layer(native) else f"Converted{native.__name__}"
    return type(name, (behaviour, native), {"_behaviour": behaviour, "__module__": __name__})


def _blank(behaviour: type, native: type) -> ConvertedBlock:
    return object.__new__(subclass(behaviour, native))
