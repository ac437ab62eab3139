"""Counting the choices of any model that uses transformers' experts interface."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from moe_core import expert_counts
from moe_torch.hf.interface.experts_layout import projections_of, uses_interface
from moe_torch.hf.interface.register import register


def load_model(name: str, dtype: str, device: str) -> tuple[Any, Any]:
    """A causal language model on our backend, and its tokenizer; a dense one is refused early."""
    try:
        from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
    except ImportError as error:
        raise ImportError("this needs transformers: install moe-torch[hf]") from error

    config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    with torch.device("meta"):
        _experts(AutoModelForCausalLM.from_config(config, trust_remote_code=False))
    tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    register()
    model: Any = AutoModelForCausalLM.from_pretrained(
        name, dtype=dtype, experts_implementation="moe_torch", trust_remote_code=False
    )
    return model.to(device).eval(), tokenizer


@contextmanager
def count_choices(model: nn.Module) -> Iterator[dict[str, Tensor]]:
    """Yield ``{layer name: counts[E]}``, to which the forwards in the ``with`` block add."""
    counts = {}
    with ExitStack() as hooks:
        for name, module in _experts(model).items():
            total = torch.zeros(
                len(projections_of(module)[0].data), dtype=torch.int64, device="cpu"
            )
            counts[name.removesuffix(".experts")] = total
            hook = module.register_forward_pre_hook(partial(_add, total), with_kwargs=True)
            hooks.enter_context(hook)
        yield counts


def _experts(model: nn.Module) -> dict[str, nn.Module]:
    found = {name: module for name, module in model.named_modules() if uses_interface(module)}
    if not found:
        raise ValueError(
            f"{type(model).__name__} has no layer that uses transformers' experts interface"
        )
    return found


def _add(total: Tensor, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    tensors = (value for value in (*args, *kwargs.values()) if isinstance(value, Tensor))
    indices = next(tensor for tensor in tensors if not tensor.is_floating_point()).cpu()
    total += expert_counts(indices.masked_fill(indices >= len(total), -1), len(total))
