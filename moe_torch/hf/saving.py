"""``save_pretrained``: one way to a folder for dense, packed, offloaded and sharded models."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch.distributed as dist
from torch import nn

from moe_torch.hf.adapters import changes
from moe_torch.hf.adapters.guard import save_arguments, watch_peft
from moe_torch.hf.adapters.saving import save_peft
from moe_torch.hf.blocks.block import converted_blocks
from moe_torch.hf.folders.files import CONFIG
from moe_torch.hf.folders.source import source_of
from moe_torch.hf.peft.accelerate import peft_layers
from moe_torch.hf.wrappers import has_peft_adapter, is_transformers_model
from moe_torch.layers.common.init import is_dtensor

if TYPE_CHECKING:
    from moe_torch.hf.folders.export import Export

_SHARD_BYTES = 10**9  # A shard is held in memory while it is written.
_NOT_FOR_OUR_FILES = {
    "push_to_hub": "save, and then call model.push_to_hub or upload the folder",
    "variant": "leave it out, and save to a folder of its own",
    "distributed_checkpoint": "leave it out, or call moe_torch.distributed.save_checkpoint",
}


def save_pretrained(
    model: nn.Module,
    path: str | os.PathLike[str],
    *,
    allow_stock_mismatch: bool = False,
    **kwargs: Any,
) -> None:
    """Write a folder in the publisher's format, which stock transformers loads.

    Packed experts stay packed, in the scheme that they were loaded from if they still fit it. What
    the model does not use of its source, such as a vision tower, is copied, and so is the
    tokenizer. A converted model's own ``save_pretrained`` does the same.

    A failure or a kill leaves an earlier export in ``path`` as it was. For a sharded model every
    rank must call it, and none holds more of the others' experts than one projection of one layer.

    Other packed experts are written as GPT-OSS's MXFP4, as block-scaled FP8, or as
    compressed-tensors. If the source is gone, an earlier export can stand in for it. Options that
    act only in training are not saved.

    ``allow_stock_mismatch`` is needed for adapters of ``add_lora``, a router of your own, a bias
    that the family lacks, ``capacity_factor_eval``, expert choice, a ``top_k`` for each layer, a
    format to train for, and some packed experts. Those settings go into the config's ``moe_torch``
    section. Unmerged layers of PEFT, a changed formula, and a tensor that the config would not
    build are refused.

    The files are written to a hidden folder inside ``path``, so a save needs room for both models.
    After a kill, stock transformers finds the old model, the new one or none, and our next load or
    save repairs the folder. A symbolic link is replaced, and its file is not written.

    Args:
        model: A transformers model.
        path: The folder, which is made if need be. All ranks must see it.
        allow_stock_mismatch: Save although stock transformers would compute something else, or
            could not read the experts. ``from_pretrained`` gives the same model.
        **kwargs: ``max_shard_size``, ``state_dict``, ``is_main_process`` and
            ``save_original_format``, as in transformers.

    Raises:
        ValueError: Loading would not give the same model. Nothing has been written.
    """
    if not is_transformers_model(model):
        raise TypeError(
            f"model must be a transformers model, got {type(model).__name__}; a PeftModel saves "
            "its adapter by itself, and merge_and_unload() gives a model to save here"
        )
    if has_peft_adapter(model):
        save_peft(model, path, allow_stock_mismatch, kwargs)
    elif is_sharded(model, kwargs.get("state_dict")) or _is_first(kwargs):
        write_model(model, Path(path), allow_stock_mismatch, kwargs)


def write_model(
    model: Any,
    path: Path,
    allow_stock_mismatch: bool,
    options: dict[str, Any],
    resumes: bool = False,
) -> None:
    """A checkpoint, from which a trainer ``resumes``, may hold more than the class builds."""
    from transformers.utils.hub import convert_file_size_to_int

    for key in (key for key in _NOT_FOR_OUR_FILES if options.get(key)):
        raise ValueError(f"{key} does not work with a converted model; {_NOT_FOR_OUR_FILES[key]}")
    most_bytes = convert_file_size_to_int(options.get("max_shard_size", _SHARD_BYTES))
    if not converted_blocks(model) and any(map(is_dtensor, model.parameters())):
        type(model).save_pretrained(model, path, **options)  # transformers has sharded it.
        return
    export = checked_export(model, allow_stock_mismatch, options, resumes)
    before = _base_config(model)
    try:
        export.write(path, most_bytes)
    finally:  # Ctrl-C can come when the new files are already in place.
        if _base_config(model) not in (None, before):
            if (source := source_of(model)) is not None:
                source.options = {}
            changes.mark(model, is_stored=True)  # This export is now the base of its adapters.


def _base_config(model: nn.Module) -> tuple[int, int] | None:
    """What tells a new config file in the folder that the model names as its base."""
    file = Path(vars(model).get("name_or_path") or os.devnull, CONFIG)
    return ((status := file.stat()).st_ino, status.st_mtime_ns) if file.is_file() else None


def checked_export(
    model: Any, allow_stock_mismatch: bool, options: dict[str, Any], resumes: bool = False
) -> "Export":
    """A save that has written nothing yet. It is a collective if the model is sharded."""
    from moe_torch.distributed.mesh.sync import whole_group
    from moe_torch.hf.folders.export import Export

    for name in peft_layers(model):
        raise ValueError(
            f"{name} is a layer of PEFT's, which no loader of a whole model builds; call "
            "merge_and_unload() on its PeftModel first, or save the adapter with that model's "
            "save_pretrained"
        )
    state = options.get("state_dict")
    group = whole_group(model) if is_sharded(model, state) else None
    export = Export(model, group, state, options.get("save_original_format", True), resumes)
    if not allow_stock_mismatch:
        export.check_stock_loads()
    return export


def is_sharded(model: nn.Module, state: Any) -> bool:
    return any(map(is_dtensor, state.values() if state else model.parameters()))


def _is_first(options: dict[str, Any]) -> bool:
    """Whether this process writes a model that every rank holds whole, by transformers' rule."""
    is_first = not (dist.is_available() and dist.is_initialized()) or dist.get_rank() == 0
    return is_first and bool(options.get("is_main_process", True))


class GuardedSave:
    """Takes the place of ``save_pretrained`` on one converted model."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        watch_peft()  # Another process, which has converted nothing, can unpickle the model.

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        path, options = save_arguments(self.model, args, kwargs)
        save_pretrained(self.model, path, **options)
