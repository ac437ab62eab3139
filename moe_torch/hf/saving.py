"""Saving models and tensors, and refusing what stock transformers would then run differently."""

import inspect
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from moe_torch.hf import private_api
from moe_torch.hf.blocks.block import ConvertedBlock, converted_blocks
from moe_torch.hf.folders.writing import Writer
from moe_torch.layers.common.init import is_dtensor

_VERSION_KEY, _VERSION = "moe_torch_format", 1
_NOT_FOR_OUR_FILES = ("push_to_hub", "variant", "distributed_checkpoint")
_SAVE_ANYWAY = "pass allow_stock_mismatch=True to save it all the same"


def save_pretrained(
    model: nn.Module,
    path: str | os.PathLike[str],
    *,
    allow_stock_mismatch: bool = False,
    **kwargs: Any,
) -> None:
    """Write a folder in the publisher's format, which stock transformers loads.

    Packed experts stay packed: as GPT-OSS's MXFP4, as block-scaled FP8, or as compressed-tensors.
    A converted model's own ``save_pretrained`` does the same.

    For a sharded model every rank must call it. No rank holds more of the others' experts than one
    projection of one layer, and a failure leaves an earlier export in ``path`` as it was.

    Args:
        model: A transformers model.
        path: The folder, which is made if need be. All ranks must see it.
        allow_stock_mismatch: Save although stock transformers would compute something else, or
            could not read the experts. ``from_pretrained`` reads them.
        **kwargs: For transformers' ``save_pretrained``.

    Raises:
        ValueError: Stock transformers would not load the same model. Nothing has been written.
    """
    if not hasattr(type(model), "base_model_prefix"):
        raise TypeError(
            f"model must be a transformers model, got {type(model).__name__}; a PeftModel saves "
            "its adapter by itself, and merge_and_unload() gives a model to save here"
        )
    if not allow_stock_mismatch:
        for name, block in converted_blocks(model).items():
            if block._stacked.adapter is not None:
                raise ValueError(
                    f"{name} has LoRA adapters, which stock transformers would ignore; call "
                    "moe_torch.merge_lora(model) first, or moe_torch.hf.save_lora(model, path)"
                )
        check_stock_routing(model, with_buffers=True)
    write_model(model, path, allow_stock_mismatch, **kwargs)


def write_model(
    model: Any, path: str | os.PathLike[str], allow_stock_mismatch: bool, **kwargs: Any
) -> None:
    """``save_pretrained``, whatever the routing and the adapters are."""
    is_peft = not hasattr(type(model), "base_model_prefix")
    own = {
        name: b._stacked
        for name, b in converted_blocks(model).items()
        if b._stacked.storage.is_packed
    }
    is_gathered = kwargs.get("state_dict") is not None and not own
    is_sharded = not is_gathered and any(
        is_dtensor(b._stacked.down_proj) for b in converted_blocks(model).values()
    )
    if is_peft or private_api.saves_only_adapters(model) or not (own or is_sharded):
        type(model).save_pretrained(model, path, **kwargs)
        return
    own = (
        {name: block._stacked for name, block in converted_blocks(model).items()}
        if is_sharded
        else own
    )
    for name, experts in own.items():
        if model.get_submodule(name).experts is not experts:
            raise ValueError(f"{name} has PEFT's adapters; merge or unload them, or let PEFT save")
    if refused := [key for key in _NOT_FOR_OUR_FILES if kwargs.get(key)]:
        raise ValueError(f"{refused[0]} does not work with packed or sharded experts; leave it out")
    group = _checked_group(model) if is_sharded else None
    if is_sharded:
        kwargs.pop("is_main_process", None)
    writer = Writer(model, is_sharded, kwargs.get("save_original_format", True))
    if not allow_stock_mismatch and (obstacle := writer.stock_obstacle()) is not None:
        raise ValueError(
            f"stock transformers would not load {next(iter(own))}.experts: {obstacle}. Call "
            "moe_torch.dequantize_experts(model) first, or pass allow_stock_mismatch=True and "
            "load the folder with moe_torch.hf.from_pretrained"
        )
    from moe_torch.hf.folders.export import export

    export(model, writer, Path(path), group, **kwargs)


def _checked_group(model: nn.Module) -> Any:
    from moe_torch.distributed.mesh.sync import group_of

    if (group := group_of(model)) is not None and group.size() != dist.get_world_size():
        raise ValueError(
            "the model is on only some of the ranks, as a pipeline stage is; load its checkpoint "
            "into a whole model, and save that"
        )
    return group


class GuardedSave:
    """Takes the place of ``save_pretrained`` on one converted model."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        stock: Any = type(self.model)
        names = list(inspect.signature(stock.save_pretrained).parameters)[1:]
        options = dict(zip(names, args, strict=False), **kwargs)
        if "save_directory" not in options:
            raise TypeError("save_pretrained needs save_directory")
        save_pretrained(self.model, options.pop("save_directory"), **options)


def check_stock_routing(
    model: nn.Module, *, with_buffers: bool, way_out: str = _SAVE_ANYWAY
) -> None:
    """Raise if stock transformers would route differently, given the saved buffers or not."""
    for name, block in converted_blocks(model).items():
        rules = block._policy.rules
        lost = rules.bias_rate is not None and (block._has_foreign_bias or not with_buffers)
        causes = {
            "a balancing bias": lost,
            f"top_k={rules.top_k}, unlike config.num_experts_per_tok": not _has_top_k(model, block),
            "capacity_factor_eval": rules.capacity_factor_eval is not None,
            "policy='expert_choice'": rules.policy == "expert_choice",
        }
        for cause in (cause for cause, present in causes.items() if present):
            raise ValueError(
                f"{name} has {cause}, so stock transformers would load what is saved and then "
                f"route differently; {way_out}"
            )


def _has_top_k(model: Any, block: ConvertedBlock) -> bool:
    """Whether the top-k is the one that the block was built with, or is in the config now."""
    first, now = block._family.scoring["top_k"], block._policy.rules.top_k
    config = model.config.get_text_config() if hasattr(model, "config") else None
    return now in (first, getattr(config, "num_experts_per_tok", None))


def write_tensors(file: Path, tensors: Mapping[str, Tensor]) -> None:
    """Replace ``file`` only once the new one is whole."""
    from safetensors.torch import save_file

    file.parent.mkdir(parents=True, exist_ok=True)
    partial = file.with_name(f"{file.name}.partial")
    dense = {key: tensor.detach().cpu().contiguous() for key, tensor in tensors.items()}
    save_file(dense, partial, {"format": "pt", _VERSION_KEY: str(_VERSION)})
    partial.replace(file)


def read_tensors(file: Path) -> dict[str, Tensor]:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(file, "pt") as stored:
            version = int((stored.metadata() or {}).get(_VERSION_KEY, _VERSION))
            tensors = {key: stored.get_tensor(key) for key in stored.keys()}  # noqa: SIM118
    except (OSError, SafetensorError) as error:
        raise ValueError(f"{file} is not a whole safetensors file: {error}") from error
    if version > _VERSION:
        raise ValueError(
            f"{file} has format version {version}, and this release reads up to {_VERSION}; "
            "upgrade moe-torch"
        )
    return tensors
