"""What has changed in a model beside its adapters, which an adapter's file holds too.

The tensors are stored under the names that PEFT's model gives them, so PEFT loads them. The file's
metadata has the routers' settings, the format to train for, and what the base is and how it was
loaded.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from moe_torch.hf.adapters import layout, samples
from moe_torch.hf.blocks import own_router, settings
from moe_torch.hf.blocks.block import converted_blocks
from moe_torch.hf.folders import files
from moe_torch.hf.folders.source import source_of
from moe_torch.hf.peft.accelerate import merged_layers
from moe_torch.hf.wrappers import is_transformers_model, stock_name
from moe_torch.layers.common import baseline
from moe_torch.layers.common.init import is_dtensor
from moe_torch.layers.common.peft_wrappers import base_modules, variants
from moe_torch.layers.experts.adapter import ExpertAdapter
from moe_torch.layers.experts.mlp import MLPExperts
from moe_torch.layers.router.policy import BIAS_NAME

_KEY, _BASE, _SAMPLES = "moe_torch", "_moe_torch_base", "_moe_torch_samples"


class _Base(NamedTuple):
    """A block as loading the base gives it."""

    formula: dict[str, Any]
    routing: dict[str, Any]


def mark(model: nn.Module, *, is_stored: bool, sampled: samples.Samples | None = None) -> None:
    """Take the model's tensors as they are now for the base that adapters are saved against.

    If it ``is_stored`` just so, the base also has its routers' settings, and else the stock ones.
    Values that were ``sampled`` from its folder stand for the model's, which may be packed.
    """
    baseline.mark(model)
    vars(model)[_SAMPLES] = samples.of_model(model) if sampled is None else sampled
    for block in converted_blocks(model).values():
        first = block._family.scoring["top_k"]
        routing = settings.differences(block, first) if is_stored else {}
        vars(block)[_BASE] = _Base(settings.formula(block), {"top_k": first} | routing)
        for key in own_router.added_tensors(block):  # The base may not have them.
            baseline.forget(variants(block._router)[0], key)
        if block._has_foreign_bias and not is_stored:
            for holder, name in block._bias_places():
                baseline.forget(holder, name)


def changed_tensors(model: nn.Module) -> dict[str, Tensor]:
    """The base's tensors that train or have changed on this rank, by their names in ``model``."""
    if baseline.is_pruned(model):
        raise ValueError(
            "the model has been pruned, so its adapter would not fit the base that it names; merge "
            "the adapter, and save the whole model. To train adapters over a pruned model, save "
            "that first, and load it again"
        )
    found, merged = {}, tuple(f"{name}." for name in merged_layers(model))
    for key, module, tensor in baseline.changed(model):
        is_frozen = isinstance(module, MLPExperts) and module.storage.is_frozen
        if is_frozen and not key.endswith("_bias"):
            # A model from no folder is packed first, and then gets its base from a state dict.
            if not (vars(model).get("name_or_path") or baseline.is_new(tensor)):
                continue
            raise ValueError(
                f"{stock_name(key)} is packed or offloaded and differs from the base model's, "
                "which an adapter cannot hold; merge the adapter, and save the whole model with "
                "moe_torch.hf.save_pretrained"
            )
        if key.startswith(merged):
            raise ValueError(
                f"{stock_name(key)} holds the adapter's update, which loading would add again; "
                "call unmerge_adapter() first"
            )
        if not isinstance(module, ExpertAdapter):
            found[key] = tensor
    return found


def metadata(model: Any, allow_stock_mismatch: bool) -> dict[str, str]:
    """The file's metadata. It raises if a loader would route differently."""
    source, blocks = source_of(model), converted_blocks(model)
    routers = {}
    for name, block in blocks.items():
        base = vars(block).get(_BASE) or _Base({}, {"top_k": block._family.scoring["top_k"]})
        settings.check_same_formula(name, block, base.formula)
        routers[name] = settings.beside(block, base.routing)
    if not allow_stock_mismatch:
        settings.check_stock_routing(routers)
    vocabulary = None
    options = {} if source is None else dict(source.options)
    formats = [block._stacked.storage.format for block in blocks.values()]
    if blocks and is_transformers_model(model):
        vocabulary = len(variants(model.get_input_embeddings())[0].weight)  # type: ignore[arg-type]
        options["dtype"] = str(model.dtype).removeprefix("torch.")
        options["quantize"] = formats[0] if len(set(formats)) == 1 else None
    content = {
        "routers": list(routers.values()) if any(routers.values()) else [],
        "options": options,
        "vocabulary": vocabulary,
        "formats": formats,
        "roundings": settings.roundings(model),
        "samples": vars(model).get(_SAMPLES, {}),
    }
    return {_KEY: json.dumps(content, default=str)} if blocks else {}


def read_metadata(stored: Mapping[str, str]) -> dict[str, Any]:
    """What ``metadata`` wrote. Other writers' files have none of it."""
    content: dict[str, Any] = json.loads(stored.get(_KEY, "{}"))
    lists: dict[str, Any] = {"routers": [], "formats": [], "roundings": []}
    return lists | {"options": {}, "vocabulary": None, "samples": {}} | content


def read_record(folder: Path) -> dict[str, Any]:
    """``read_metadata``, of an adapter's folder."""
    return read_metadata(files.read_tensors(folder / files.ADAPTER_WEIGHTS, ())[1])


def base_options(folder: Path) -> dict[str, Any]:
    """The keywords with which an adapter's base was loaded, as far as its folder tells."""
    config = layout.read_config(folder)
    stated = {"revision": config.get("revision")}
    if config.get("task_type") == "SEQ_CLS":
        stated["auto_class"] = "AutoModelForSequenceClassification"
    return stated | read_record(folder)["options"]  # type: ignore[no-any-return]


def take_tensors(
    model: nn.Module,
    tensors: dict[str, Tensor],
    routers: list[dict[str, Any]],
    copied: tuple[str, ...],
) -> dict[str, Tensor]:
    """Remove the base's own tensors from a file's, and return them once they are known to fit.

    The names of the ``copied`` modules stand for PEFT's copies of them.
    """
    own, found = _base_tensors(model), {}
    blocks = converted_blocks(model)
    settings.check_routers(blocks, routers)
    added = tuple(
        f"{stock_name(name)}." for name, r in zip(blocks, routers, strict=False) if "bias_rate" in r
    )
    for key in list(tensors):
        name = stock_name(key)
        if name.startswith(copied) and not any(
            f".{part}." in key for part in ("original_module", "base_layer")
        ):
            continue
        if name in own:
            _check_fit(name, *own[name], tensors[key])
        if name in own or (name.startswith(added) and name.endswith(BIAS_NAME)):
            found[name] = tensors.pop(key)
    return found


@torch.no_grad()
def apply(model: nn.Module, tensors: Mapping[str, Tensor], routers: list[dict[str, Any]]) -> None:
    settings.restore(model, routers)
    own = _base_tensors(model)
    for name, values in tensors.items():
        tensor = own[name][1]
        if values.dtype.itemsize > tensor.dtype.itemsize and not isinstance(tensor, nn.Parameter):
            tensor.data = tensor.data.to(values.dtype)  # A bias that was balanced is in fp32.
        tensor.copy_(values)


def _base_tensors(model: nn.Module) -> dict[str, tuple[nn.Module, Tensor]]:
    return {
        stock_name(f"{path}.{name}".lstrip(".")): (module, tensor)
        for path, module, _ in base_modules(model)
        for name, tensor in baseline.saved_tensors(module).items()
    }


def _check_fit(name: str, module: nn.Module, tensor: Tensor, values: Tensor) -> None:
    is_frozen = isinstance(module, MLPExperts) and module.storage.is_frozen and "bias" not in name
    if is_frozen or is_dtensor(tensor) or tensor.is_meta:
        raise ValueError(
            f"the adapter holds a trained {name}, which is packed, offloaded or sharded in this "
            "model; load it into a dense and whole one"
        )
    if values.shape != tensor.shape:
        raise ValueError(
            f"the adapter's {name} is {tuple(values.shape)}, and the model's "
            f"{tuple(tensor.shape)}; load it into the model it was trained on, with the same "
            "vocabulary"
        )
