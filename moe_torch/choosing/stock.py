"""Loading and profiling any model of transformers, also one that does not convert."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from moe_core import Routing
from moe_torch.choosing.profile import ExpertProfile
from moe_torch.choosing.profiling import profile_experts, usage_of
from moe_torch.hf import from_pretrained
from moe_torch.hf.blocks.swap import convert_blocks
from moe_torch.hf.folders import files, keywords
from moe_torch.hf.interface.experts_layout import projections_of, uses_interface
from moe_torch.hf.interface.register import register
from moe_torch.layers.experts.meter import Meter


def load_for_profiling(
    name: str, dtype: str, device: str, quantize: str | None, offload: bool
) -> tuple[Any, Any, AbstractContextManager[ExpertProfile]]:
    """A causal language model, its tokenizer, and a block that profiles it."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    safely: dict[str, Any] = {"trust_remote_code": False}
    folder = keywords.find(name, safely)
    is_adapter = (folder / files.ADAPTER_CONFIG).is_file()
    is_ours = is_adapter or (_converts(folder) and files.holds_model(folder))
    has_own = not is_adapter or any(folder.glob("tokenizer*"))
    base = (
        name
        if has_own
        else files.read_json(folder / files.ADAPTER_CONFIG).get("base_model_name_or_path")
    )
    tokenizer = AutoTokenizer.from_pretrained(base or name, **safely)
    options = safely | ({} if dtype == "auto" else {"dtype": getattr(torch, dtype)})
    if is_ours or quantize or offload:
        options |= {"offload": offload} | ({"quantize": quantize} if quantize else {})
        model = from_pretrained(name, **options).to(device)
        return model.eval(), tokenizer, profile_experts(model)
    register()
    model = AutoModelForCausalLM.from_pretrained(
        name, experts_implementation="moe_torch", **options
    )
    return model.to(device).eval(), tokenizer, _profile_by_hooks(model)


def _converts(folder: Any) -> bool:
    """A model that neither converts nor uses the experts interface is refused."""
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, trust_remote_code=False)
    try:
        convert_blocks(model, {})
    except ValueError:
        _experts(model)
        return False
    return True


@contextmanager
def _profile_by_hooks(model: nn.Module) -> Iterator[ExpertProfile]:
    meters, profile = {}, ExpertProfile({})
    with ExitStack() as hooks:
        for name, module in _experts(model).items():
            meter = Meter(module, len(projections_of(module)[0].data), is_local=True)
            meters[name.removesuffix(".experts")] = meter
            hook = module.register_forward_pre_hook(partial(_measure, meter), with_kwargs=True)
            hooks.enter_context(hook)
        yield profile
    profile._layers = {name: usage_of(name, meter.totals) for name, meter in meters.items()}


def _experts(model: nn.Module) -> dict[str, nn.Module]:
    found = {name: module for name, module in model.named_modules() if uses_interface(module)}
    if not found:
        raise ValueError(
            f"{type(model).__name__} has no layer that uses transformers' experts interface"
        )
    return found


def _measure(
    meter: Meter, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> None:
    x, *rest = (value for value in (*args, *kwargs.values()) if isinstance(value, Tensor))
    indices, weights = sorted(rest[:2], key=Tensor.is_floating_point)
    indices = indices.masked_fill(indices >= meter.totals.shape[1], -1)

    def run(rows: Tensor, routing: Routing) -> Tensor:
        y: Tensor = module.forward(rows, routing.indices, routing.weights.to(weights.dtype))
        return y

    meter.measure(run, x, Routing(weights, indices), None)
