"""``Inputs``: a base's folder and an adapter's, checked against each other."""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from moe_torch.hf.adapters import changes, samples, updates
from moe_torch.hf.adapters.updates import Change, Updates
from moe_torch.hf.blocks import settings
from moe_torch.hf.folders import files, keywords
from moe_torch.hf.folders.classes import named_class
from moe_torch.hf.opening import Opened
from moe_torch.hf.wrappers import stock_name
from moe_torch.layers.experts.factors import SIDES

Name = str | os.PathLike[str]

_OF_THE_BASE = ("revision", "subfolder", "variant")
_ANYWAY = f"{updates.ANOTHER_BASE}, or pass allow_other_base=True"


class Inputs:
    """Making one reads headers, configs and a few values.

    Attributes:
        opened: The base. Its skeleton has the routing and the vocabulary that the adapter needs.
        source: What an export would take from the base.
        folder: The adapter's, if there is one.
        names: The model's tensors that change.
        roundings: The format that each of the experts was trained for, by their name.
        trained_dtype: The one in which they were rounded, if the adapter says.
    """

    def __init__(self, base: Name, adapter: Name | None, options: Mapping[str, Any]) -> None:
        self._base, self._options = base, options
        self.folder = None if adapter is None else _find_adapter(adapter, options)
        self._record, self._updates = changes.read_metadata({}), list[Updates]()
        if self.folder is not None:
            self._config = updates.read_config(self.folder)
            self._record = changes.read_record(self.folder)
            options = self._with_recorded(self.folder, options)
        base_folder = keywords.find(base, options)
        if (base_folder / files.ADAPTER_CONFIG).is_file() and base_folder != self.folder:
            raise ValueError(
                f"base={os.fspath(base)!r} holds an adapter; name its model as the base, and that "
                "folder as the adapter"
            )
        self._open(base_folder, options)
        for key in self.opened.options.keys() - {"key_mapping", "ignore_mismatched_sizes"}:
            raise TypeError(f"merge_adapter builds no model, so it has no use for {key}")
        saved = self.opened.roundings if self.folder is None else self._record["roundings"]
        settings.check_roundings(self.opened.skeleton, saved)
        self.roundings = dict(zip(self.opened.reader.experts, saved, strict=False))
        dtype = getattr(torch, str(self._record["options"].get("dtype")), None)
        self.trained_dtype = dtype if isinstance(dtype, torch.dtype) else None
        self.names = {name for each in self._updates for name in each.names}
        if self.folder is None:  # An adapter's folder holds the base's own adapters too.
            stacks = (stack.name for stack in self.opened.reader.stacks)
            self.names = {name for name in stacks if not self.change(name).is_empty}

    def change(self, name: str) -> Change:
        if self.folder is None:
            path, _, leaf = name.rpartition(".")
            experts = self.opened.reader.experts.get(path)
            sides = {} if experts is None else dict(zip(experts.storage.names, SIDES, strict=True))
            found = updates.of_experts(self.opened.adapter_of(path), sides.get(leaf, ""))
            return Change(None, found)
        parts = [each.change(name) for each in self._updates]
        change = next((part for part in parts if part.values is not None), parts[0])
        return change._replace(updates=[update for part in parts for update in part.updates])

    def check_base(self) -> None:
        """Refuse a base that has the shapes of the adapter's, and other weights."""
        if self.folder is None:
            return
        stated, reader = self._config.get("base_model_name_or_path"), self.opened.reader
        theirs = self._record["samples"] or self._samples_of(stated)
        theirs = {name: each for name, each in theirs.items() if not self._is_replaced(name)}
        ours = samples.of_folder(reader, theirs)
        for name in samples.differing(ours, theirs)[:1]:
            raise ValueError(
                f"the adapter was made for {stated or 'another model'}, whose {name} differs from "
                f"that of base={os.fspath(self._base)!r}; {_ANYWAY}"
            )
        names = {_hub_model(each) for each in (stated, self._base)}
        if not ours and None not in names and len(names) > 1:
            raise ValueError(f"the adapter was made for {stated}, not {self._base}; {_ANYWAY}")

    def _is_replaced(self, name: str) -> bool:
        tied = self.opened.skeleton.all_tied_weights_keys.items()
        partners = {name, *(each for pair in tied if name in pair for each in pair)}
        return any(self.change(each).values is not None for each in partners)

    def _samples_of(self, stated: str | None) -> samples.Samples:
        """From the base that another library's adapter names, if that is on this machine."""
        options = keywords.for_download(self._options) | {"local_files_only": True}
        options |= {"revision": self._config.get("revision"), "trust_remote_code": False}
        options |= {"auto_class": type(self.opened.skeleton)}
        with suppress(ValueError, OSError):
            if (
                stated
                and (folder := keywords.find(stated, options)) != self.opened.reader.files.folder
            ):
                return samples.of_folder(Opened(folder, folder, options).reader)
        return {}

    def _with_recorded(self, folder: Path, options: Mapping[str, Any]) -> dict[str, Any]:
        """The keywords that the adapter's base was loaded with, under the caller's own."""
        recorded, skipped = changes.base_options(folder), ["quantize", "dtype"]
        if self._config.get("base_model_name_or_path") != os.fspath(self._base):
            skipped += _OF_THE_BASE
        found = keywords.repeat({k: v for k, v in recorded.items() if k not in skipped}, {})
        tensors, _ = files.read_tensors(folder / files.ADAPTER_WEIGHTS)
        self._shapes = {stock_name(key): tensor.shape for key, tensor in tensors.items()}
        if "score.weight" in self._shapes and not self._record["options"]:
            found["num_labels"] = self._shapes["score.weight"][0]
        return found | dict(options)

    def _open(self, folder: Path, options: Mapping[str, Any]) -> None:
        self.opened = opened = Opened(self._base, folder, options)
        model, self.source = opened.skeleton, opened.source(opened.skeleton)
        opened.restore_routing(model)
        if self.folder is None:
            return
        settings.restore(model, self._record["routers"])
        embedding = model.get_input_embeddings()
        name = next(f"{n}.weight" for n, module in model.named_modules() if module is embedding)
        rows = self._record["vocabulary"] or self._shapes.get(name, embedding.weight.shape)[0]
        if rows != len(embedding.weight):
            if name not in self._shapes and self._record["vocabulary"] is not None:
                raise ValueError(
                    f"the adapter was made for a vocabulary of {rows}, and the base has "
                    f"{len(embedding.weight)}; {updates.ANOTHER_BASE}"
                )
            model.resize_token_embeddings(rows, mean_resizing=False)
        nested = self.folder / files.EXPERTS_FOLDER
        folders = [self.folder, *[nested] * (nested / files.ADAPTER_CONFIG).is_file()]
        try:
            self._updates = [Updates(each, model, opened.reader.places) for each in folders]
        except ValueError:
            if self.source.whole_config is None or options.get("auto_class") is not None:
                raise
            # The adapter may be for the whole of a multimodal model, and not for its text part.
            self._open(folder, {**options, "auto_class": named_class(opened.config)})


def _find_adapter(adapter: Name, options: Mapping[str, Any]) -> Path:
    folder = files.find_folder(adapter, **keywords.for_download(options))
    if not (folder / files.ADAPTER_CONFIG).is_file():
        raise ValueError(
            f"adapter={os.fspath(adapter)!r} has no {files.ADAPTER_CONFIG}; name the folder that "
            "PEFT, save_lora or a Trainer wrote"
        )
    return folder


def _hub_model(name: Name | None) -> str | None:
    """A model's name on the Hub without its owner, as a mirror has it too."""
    if not isinstance(name, str) or name.count("/") != 1 or name.startswith(("/", ".")):
        return None
    return None if os.path.isdir(name) else name.rpartition("/")[2].lower()
