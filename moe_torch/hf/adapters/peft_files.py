"""``load_lora``, and making a ``PeftModel``'s own saving and loading cover our adapters.

There they go into a subfolder, so that PEFT's files stay as PEFT writes them.
"""

import inspect
import os
import warnings
from pathlib import Path
from typing import Any, TypeVar

from torch import nn

from moe_torch.hf.adapters.files import (
    EXPERTS_FOLDER,
    is_peft_model,
    read_lora,
    unwrapped,
    write_lora,
)
from moe_torch.hf.adapters.peft_switches import follow_peft, owners_of, warn_of_peft_on_experts
from moe_torch.hf.saving import check_stock_routing
from moe_torch.layers.experts.lora import find_adapters

Model = TypeVar("Model", bound=nn.Module)


def load_lora(model: Model, path: str | os.PathLike[str]) -> Model:
    """Read adapters from a folder that ``save_lora`` or PEFT wrote, in place.

    Experts without adapters get them, and the model is then frozen as by ``add_lora``. Adapters
    that exist are overwritten, so an optimizer stays valid.

    Args:
        model: Converted, and not yet sharded. If the folder also adapts other modules, a
            ``PeftModel`` with adapters on those.
        path: The folder.

    Raises:
        ValueError: The folder does not fit the model. Nothing has changed.
    """
    if read_lora(model, path):
        join_peft(model, "load_lora")
    return model


def join_peft(model: nn.Module, call: str) -> None:
    """After adapters were added: if PEFT has some too, let its switches and files cover ours."""
    model = unwrapped(model)
    warn_of_peft_on_experts(model, call)
    follow_peft(model)
    if is_peft_model(model):
        files = _Files(model)
        vars(model).update(save_pretrained=files.save_pretrained, load_adapter=files.load_adapter)


def load_skipped_adapter(model: Any, checkpoint: Path) -> None:
    """Where a checkpoint has adapters in subfolders, an older ``Trainer`` skips its main one."""
    import transformers

    is_old = tuple(map(int, transformers.__version__.split(".")[:2])) < (5, 27)
    name = "adapter_config.json"
    skipped = is_old and (checkpoint / name).exists() and any(checkpoint.glob(f"*/{name}"))
    if skipped and is_peft_model(model) and "default" in model.peft_config:
        active = model.active_adapters[0]
        type(model).load_adapter(model, checkpoint, "default", is_trainable=active == "default")
        model.set_adapter(active)


class _Files:
    """Its methods take the place of one model's."""

    def __init__(self, model: nn.Module) -> None:
        self.model: Any = model

    def save_pretrained(self, *args: Any, **kwargs: Any) -> None:
        model, save = self.model, type(self.model).save_pretrained
        given = inspect.signature(save).bind(model, *args, **kwargs).arguments
        owners = set(owners_of(model) or model.active_adapters)
        adapted = (
            find_adapters(model) if owners & set(given.get("selected_adapters") or owners) else {}
        )
        for name, (experts, _) in adapted.items():
            experts.storage.check_whole(
                experts, name, "call moe_torch.hf.save_lora(model, path) on every rank"
            )
        save(model, *args, **kwargs)
        if not (adapted and given.get("is_main_process", True)):
            return
        state = kwargs.get("state_dict") or {}
        folder = Path(given["save_directory"], EXPERTS_FOLDER)
        values = {p: state[name] for name, p in model.named_parameters() if name in state}
        write_lora(model.get_base_model(), folder, values)
        warnings.warn(
            f"the adapters of add_lora are in {folder}, which PeftModel.from_pretrained does not "
            "read; load them with moe_torch.hf.load_lora, or write both kinds as one adapter with "
            "moe_torch.hf.save_lora",
            stacklevel=2,
        )
        try:
            check_stock_routing(model, with_buffers=False, way_out="no adapter's file holds that")
        except ValueError as mismatch:
            warnings.warn(str(mismatch), stacklevel=2)

    def load_adapter(self, model_id: Any, adapter_name: str, *args: Any, **kwargs: Any) -> Any:
        model, folder = self.model, Path(model_id)
        adapted = bool(find_adapters(model))
        # Trainer takes every subfolder for an adapter of that name.
        if adapted and folder.name == adapter_name == EXPERTS_FOLDER not in model.peft_config:
            load_skipped_adapter(model, folder.parent)
            read_lora(model.get_base_model(), folder)
            return None
        result = type(model).load_adapter(model, model_id, adapter_name, *args, **kwargs)
        if adapted and adapter_name in owners_of(model) and (folder / EXPERTS_FOLDER).is_dir():
            read_lora(model.get_base_model(), folder / EXPERTS_FOLDER)
        return result
