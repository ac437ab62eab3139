"""Carrying a model's ``attention_mask`` to its blocks, which transformers calls without it.

A hook on the model adds the mask to the keywords that reach every attention module, and a hook
there takes it out again for the block that runs next. As an argument of the decoder layer it is
kept by gradient checkpointing, so a recomputation sees its own batch's mask.
"""

from typing import Any

import torch
from torch import Tensor, nn

from moe_torch import internals

_KEYWORD = "moe_torch_mask"
_POSITIONAL = ("input_ids", "attention_mask", "position_ids", "cache", "inputs_embeds")

Call = tuple[tuple[Any, ...], dict[str, Any]]


class MaskCarrier:
    """The hooks of one stack of decoder layers, and the mask for the block that runs next.

    A compiled checkpoint cannot change state. So the mask is also put here before the layers run
    and removed after them, which leaves a compiled layer nothing to change.
    """

    def __init__(self) -> None:
        self.mask: Tensor | None = None

    def send(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        mask = _new_tokens({**dict(zip(_POSITIONAL, args, strict=False)), **kwargs})
        self._hold(mask)
        return args, kwargs if mask is None else {**kwargs, _KEYWORD: mask}

    def receive(self, attention: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        self._hold(kwargs.get(_KEYWORD))
        return args, {name: value for name, value in kwargs.items() if name != _KEYWORD}

    def take(self) -> Tensor | None:
        mask = self.mask
        if not torch.compiler.is_compiling():
            self.mask = None
        return mask

    def finish(self, model: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        self._hold(None)

    def _hold(self, mask: Tensor | None) -> None:
        if mask is not self.mask:
            self.mask = mask


def connect(decoder: nn.Module) -> MaskCarrier:
    """Hook a stack of decoder ``layers``, once."""
    for hook in internals.hooks_of(decoder):
        if isinstance(existing := getattr(hook, "__self__", None), MaskCarrier):
            return existing
    carrier = MaskCarrier()
    decoder.register_forward_pre_hook(carrier.send, with_kwargs=True)
    decoder.register_forward_hook(carrier.finish)
    for layer in decoder.get_submodule("layers").children():
        attention = layer.get_submodule("self_attn")
        attention.register_forward_pre_hook(carrier.receive, with_kwargs=True)
    return carrier


def _new_tokens(given: dict[str, Any]) -> Tensor | None:
    """``[batch, sequence]``: which of a call's tokens are real, if a 2-D mask says."""
    mask, tokens = given.get("attention_mask"), given.get("input_ids")
    tokens = given.get("inputs_embeds") if tokens is None else tokens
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
