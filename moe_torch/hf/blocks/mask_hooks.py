"""Carrying a model's ``attention_mask`` to its blocks, which transformers calls without it.

A hook on the model adds the mask to the keywords of every decoder layer, and a hook there takes it
out again for the block that runs next. As an argument of the layer it is kept by a checkpoint
around the layer. transformers' own checkpoint can lie inside the layer's hooks, so it is given the
mask as well. Either way a recomputation sees its own batch's mask.

In training with ``position_ids``, the mask holds integers: 0 for padding, and else the number of
the token's document in its row.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from moe_torch import internals
from moe_torch.hf import private_api
from moe_torch.layers.common.peft_wrappers import unwrapped
from moe_torch.layers.router.token_matching import argument_names

_KEYWORD = "moe_torch_mask"

Call = tuple[tuple[Any, ...], dict[str, Any]]


class MaskCarrier:
    """The hooks of one stack of decoder layers, and the mask for the block that runs next.

    A compiled checkpoint cannot change state. So the mask is also put here before the layers run
    and removed after them, which leaves a compiled layer nothing to change.

    Attributes:
        stacks: The decoder's attributes that hold its layers.
    """

    def __init__(self, stacks: tuple[str, ...] = ()) -> None:
        self.stacks = stacks
        self.mask: Tensor | None = None
        self._of_decoder: Tensor | None = None
        self._of_owner: Tensor | None = None

    def note(
        self, names: tuple[str, ...], owner: nn.Module, args: Any, kwargs: dict[str, Any]
    ) -> None:
        """Keep the mask of a multimodal model, which may expand it before its decoder sees it."""
        self._of_owner = _new_tokens({**dict(zip(names, args, strict=False)), **kwargs})

    def forget(self, owner: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        self._of_owner = None

    def send(
        self, names: tuple[str, ...], decoder: nn.Module, args: Any, kwargs: dict[str, Any]
    ) -> Call:
        given = {**dict(zip(names, args, strict=False)), **kwargs}
        mask, outer, tokens = _new_tokens(given), self._of_owner, _tokens(given)
        is_expanded = mask is None and given.get("attention_mask") is not None
        if is_expanded and outer is not None and tokens is not None:
            mask = outer if outer.shape == tokens.shape[:2] else None
        if decoder.training and tokens is not None:
            mask = _numbered(mask, given.get("position_ids"), tokens)
        self._of_decoder = mask
        self.hold(mask)
        for stack in self.stacks if decoder.training else ():
            for layer in getattr(decoder, stack):
                function = private_api.checkpoint_function(layer)
                if function is not None and not isinstance(function, _Checkpoint):
                    private_api.set_checkpoint_function(layer, _Checkpoint(function, self))
        return args, kwargs if mask is None else {**kwargs, _KEYWORD: mask}

    def receive(self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        self.hold(kwargs.get(_KEYWORD, self._of_decoder))
        for child in layer.children():
            block: Any = unwrapped(child)  # PEFT's copy of a block has a copy of its carrier.
            if block is not child and getattr(block, "_carrier", self) is not self:
                block._carrier = self
        return args, {name: value for name, value in kwargs.items() if name != _KEYWORD}

    def take(self) -> Tensor | None:
        mask = self.mask
        if not torch.compiler.is_compiling():
            self.mask = self._of_decoder
        return mask

    def finish(self, decoder: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        self._of_decoder = None
        self.hold(None)

    def hold(self, mask: Tensor | None) -> None:
        if mask is not self.mask:
            self.mask = mask


class _Checkpoint:
    """A layer's checkpoint function, which also keeps the mask of the call."""

    def __init__(self, function: Callable[..., Any], carrier: MaskCarrier) -> None:
        self.function, self.carrier = function, carrier

    def __call__(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        carrier, mask = self.carrier, self.carrier.mask

        def with_mask(*args: Any, **kwargs: Any) -> Any:
            carrier.hold(mask)
            return forward(*args, **kwargs)

        return self.function(with_mask, *args, **kwargs)


def connect(decoder: nn.Module, stacks: tuple[str, ...], owners: list[nn.Module]) -> MaskCarrier:
    """Hook a decoder, the layers in its ``stacks``, and the multimodal models around it, once."""
    carrier = next(iter(_carriers(decoder)), None)
    if carrier is None:
        carrier = MaskCarrier(stacks)
        decoder.register_forward_pre_hook(
            partial(carrier.send, argument_names(type(decoder).forward)), with_kwargs=True
        )
        decoder.register_forward_hook(carrier.finish)
    for layer in (layer for stack in stacks for layer in getattr(decoder, stack)):
        if carrier not in _carriers(layer):
            layer.register_forward_pre_hook(carrier.receive, with_kwargs=True)
    for owner in owners:
        if carrier not in _carriers(owner):
            owner.register_forward_pre_hook(
                partial(carrier.note, argument_names(type(owner).forward)), with_kwargs=True
            )
            owner.register_forward_hook(carrier.forget)
    return carrier


def _carriers(module: nn.Module) -> list[MaskCarrier]:
    holders = (getattr(hook, "__self__", None) for hook in internals.hooks_of(module))
    return [holder for holder in holders if isinstance(holder, MaskCarrier)]


def _tokens(given: dict[str, Any]) -> Tensor | None:
    ids: Tensor | None = given.get("input_ids")
    return given.get("inputs_embeds") if ids is None else ids


def _numbered(mask: Tensor | None, positions: Any, tokens: Tensor) -> Tensor | None:
    """The mask with each packed document's number, if there are positions to tell them by."""
    if isinstance(positions, Tensor) and positions.dim() == 3 and len(positions) == 4:
        positions = positions[0]  # The text's, before those of time, height and width.
    rows, length = tokens.shape[:2]
    if not isinstance(positions, Tensor) or positions.shape not in ((rows, length), (1, length)):
        return mask
    places: Tensor = positions.to(tokens.device if mask is None else mask.device)
    places = places.expand(rows, length)
    if mask is None:  # As transformers finds them for attention.
        return 1 + (places.diff(prepend=places[:, :1] - 1) != 1).cumsum(1)
    return (1 + ((places == 0) & mask).cumsum(1)) * mask


def _new_tokens(given: dict[str, Any]) -> Tensor | None:
    """``[batch, sequence]``: which of a call's tokens are real, if a 2-D mask says."""
    mask, tokens = given.get("attention_mask"), _tokens(given)
    if not isinstance(mask, Tensor) or mask.dim() != 2 or tokens is None:
        return None
    length = tokens.shape[1]
    if mask.shape[1] > length:  # It also covers a cache, and a static one's unused end.
        cache = given.get("cache", given.get("past_key_values"))
        start = 0 if cache is None else cache.get_seq_length()
        columns = torch.arange(length, device=mask.device) + start
        mask = mask[:, columns.clamp(max=mask.shape[1] - 1)]
    real: Tensor = mask != 0
    return real
