"""``Opened``: a model's folder, checked against the model that it is to be loaded into."""

import copy
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from moe_core import checks
from moe_torch.formats.packed import FORMATS
from moe_torch.hf.adapters import changes, layout, samples
from moe_torch.hf.blocks import own_router, settings
from moe_torch.hf.blocks.block import converted_blocks
from moe_torch.hf.blocks.swap import convert_blocks
from moe_torch.hf.convert import replace_moe_layer
from moe_torch.hf.folders import keywords
from moe_torch.hf.folders.classes import build_skeleton, named_class
from moe_torch.hf.folders.files import CONFIG, SECTION, SECTION_VERSION, Files
from moe_torch.hf.folders.reading import Reader
from moe_torch.hf.folders.schemes import take_description
from moe_torch.hf.folders.source import Snapshot, Source
from moe_torch.layers.common import baseline
from moe_torch.layers.experts.adapter import train_only_adapters
from moe_torch.layers.experts.lora import LowRankAdapter, Size
from moe_torch.layers.experts.mlp import find_experts

_DISK = (
    "device_map leaves some weights on the disk or out of reach; pass offload=True, which keeps "
    "the experts in their files, and put the rest on devices"
)


class Opened:
    """Making one reads the headers and the config, and no weights.

    Attributes:
        skeleton: The converted model, on the meta device.
        reader: Reads the experts.
        config: The folder's, with the keywords that change it.
        options: The keywords that are left for transformers' loading.
        dtype: Of the model.
        quantize: The format that the user wants the experts in, if any.
        description: What the folder says of its quantisation.
        scheme: The part of that which counts, if it has any.
        roundings: The format that each layer was training for, if any was.
    """

    def __init__(
        self, path: str | os.PathLike[str], folder: Path, options: Mapping[str, Any]
    ) -> None:
        kwargs = dict(options)
        auto_class, self.quantize = kwargs.pop("auto_class", None), kwargs.pop("quantize", None)
        checks.check_option("quantize", self.quantize, (None, *FORMATS))
        keywords.check(kwargs)
        self._path, self._kwargs, self._is_chosen = os.fspath(path), kwargs, auto_class is not None
        files = Files(folder, kwargs.get("variant"))
        self.config, self.options = keywords.read_config(path, kwargs)
        self._record = keywords.record(folder, kwargs, self.config)
        self._section = _section(self.config, files)
        self.description = take_description(self.config, folder)
        self.scheme, self.roundings = self.description.settings, self._section["roundings"]
        self.dtype = keywords.dtype_of(kwargs, self.config, files)
        code = keywords.for_code(kwargs, self.config)
        self.skeleton = build_skeleton(copy.deepcopy(self.config), auto_class, self.dtype, code)
        convert_blocks(self.skeleton, {})
        self.reader = Reader(
            files, self.skeleton, self.scheme, self.quantize, kwargs.get("key_mapping")
        )
        self._alphas = self._checked_alphas()
        self._report: dict[str, Any] = {}

    def load_dense(self) -> Any:
        """The converted model. transformers stacks and places the tensors that we checked."""
        state = self._other_weights() | self.reader.expert_weights()
        load = type(self.skeleton).from_pretrained
        model = self._loaded(load, None, config=self.skeleton.config, state_dict=state)
        return replace_moe_layer(model)

    def load_without_experts(
        self, offload: bool, **options: Any
    ) -> tuple[Any, dict[str, torch.device]]:
        """The converted model with its experts on the meta device, and where each belongs."""
        from moe_torch.hf.folders.placeholders import load_without_experts

        if self._kwargs.get("quantization_config") is not None:
            raise ValueError(
                "quantization_config does not work with packed, offloaded or sharded experts; "
                "leave it out"
            )
        reader, devices = self.reader, {}
        sizes = {
            f"{path}.{name}": 1.0 if offload else size
            for path, experts in reader.experts.items()
            for name, size in zip(
                experts.storage.names, reader.sizes(path, self.dtype), strict=True
            )
        }
        model = self._loaded(
            load_without_experts, self.skeleton, self._other_weights(), sizes, **options
        )
        for path, experts in reader.experts.items():
            native = model.get_submodule(path)
            devices[path] = native.get_parameter("down_proj").device
            if devices[path].type == "meta" and "hf_device_map" in vars(model):
                raise ValueError(_DISK)
            for name in experts.storage.names:
                setattr(native, name, getattr(experts, name))
        return replace_moe_layer(model), devices

    def restore_routing(
        self, model: nn.Module, router: own_router.MakeRouter | None = None
    ) -> None:
        """Give the routers the settings and the biases that stock transformers does not know."""
        routers = [dict(each) for each in self._section["routers"]]
        names = list(converted_blocks(model))
        parts = (".experts.adapter.", f".{own_router.STORED_AS}.")
        biases = {k: v for k, v in self.reader.added.items() if not any(p in k for p in parts)}
        if router is not None:
            replace_moe_layer(model, router=router)
        # The first format of such an export has biases, and no section that says so.
        if biases and not routers:
            routers = [
                {"bias_rate": 0.0} if any(k.startswith(f"{n}.") for k in biases) else {}
                for n in names
            ]
        settings.restore(model, routers)
        for name, block in converted_blocks(model).items():
            if block._has_foreign_bias and not any(key.startswith(f"{name}.") for key in biases):
                raise ValueError(f"{self.reader.files.folder} lacks the balancing bias of {name}")
        with torch.no_grad():
            for name, key in biases.items():
                model.get_buffer(name).copy_(self.reader.files.read([key])[key])
        for (name, block), found in zip(converted_blocks(model).items(), routers, strict=False):
            if "router" in found:
                self._read_router(
                    f"{name}.{own_router.STORED_AS}.", own_router.added_tensors(block)
                )

    @torch.no_grad()
    def _read_router(self, prefix: str, own: Mapping[str, Tensor]) -> None:
        files, added = self.reader.files, self.reader.added.items()
        keys = {name.removeprefix(prefix): key for name, key in added if name.startswith(prefix)}
        for name in sorted(own.keys() | keys.keys()):
            ours = tuple(own[name].shape) if name in own else "absent"
            theirs = files.entries[keys[name]].shape if name in keys else "absent"
            if ours != theirs:
                raise ValueError(
                    f"the router's {name} is {ours}, and {theirs} in {files.folder}; pass the "
                    "router that it was saved with"
                )
            own[name].copy_(files.read([keys[name]])[keys[name]])

    def finish(self, model: Any) -> None:
        """Note where the model came from."""
        from transformers import GenerationConfig

        reader, kwargs, folder = self.reader, self._kwargs, self.reader.files.folder
        model.name_or_path = model.config.name_or_path = self._path
        has_own = (folder / "generation_config.json").is_file() and model.can_generate()
        if has_own and kwargs.get("generation_config") is None:
            model.generation_config = GenerationConfig.from_pretrained(folder)
        self.source(model).attach(model)
        if self.scheme is not None:
            model.register_load_state_dict_pre_hook(_refuse_quantized_values)
        changes.mark(model, is_stored=True, sampled=samples.of_folder(reader))
        for path, experts in find_experts(model).items() if self.quantize else ():
            if reader.stack(f"{path}.down_proj").scheme is None:
                baseline.note_packed(experts)
        for key in self._drawn():
            baseline.forget(model, key)

    def source(self, model: Any) -> Source:
        reader, kwargs = self.reader, self._kwargs
        is_part = type(model.config) is not type(self.config)
        return Source(
            [Snapshot.of(reader.files, kwargs.get("variant"), kwargs.get("key_mapping"))],
            next(iter(reader.carried), None),
            self.scheme is not None,
            bool(reader.quantized_modules()),
            len(model.get_input_embeddings().weight),
            self.config if is_part and reader.carried and named_class(self.config) else None,
            self._record | ({"auto_class": type(model).__name__} if self._is_chosen else {}),
        )

    def restore_roundings(self, model: nn.Module) -> None:
        """Unless packing the experts as they were read has done just that rounding."""
        is_done = self.quantize is not None and not any(self._alphas)
        saved = [None if is_done and each == self.quantize else each for each in self.roundings]
        settings.check_roundings(model, saved)
        settings.restore_roundings(model, saved)

    def result(self, model: nn.Module) -> Any:
        return (model, self._report) if self._kwargs.get("output_loading_info") else model

    def _other_weights(self) -> dict[str, Tensor]:
        return self.reader.other_weights(
            self.dtype, bool(self._kwargs.get("ignore_mismatched_sizes"))
        )

    def _loaded(self, load: Any, *args: Any, **options: Any) -> Any:
        options = self.options | options | {"dtype": self.dtype, "output_loading_info": True}
        try:
            model, self._report = load(*args, **options)
        except ValueError as error:
            if "offload_folder" not in str(error):  # That keyword of transformers' is ours here.
                raise
            raise ValueError(_DISK) from error
        body = f"{model.base_model_prefix}."
        for key in sorted(self._report["missing_keys"]):
            if not self._is_chosen or key.startswith(body) or model.base_model is model:
                raise ValueError(
                    f"{self.reader.files.folder} lacks {key}, which {type(model).__name__} needs; "
                    "fetch it again, or for a new head, name its class in auto_class"
                )
        model.name_or_path = ""  # Conversion would take a model with a name for a finished base.
        return model

    def _drawn(self) -> list[str]:
        mismatched = (entry[0] for entry in self._report["mismatched_keys"])
        return [*self._report["missing_keys"], *mismatched]

    def _checked_alphas(self) -> list[dict[str, float]]:
        alphas: list[dict[str, float]] = self._section["lora_alpha"]
        for key in (key for key in self.reader.added if ".experts.adapter." in key and not alphas):
            if (alpha := vars(self.config).get("lora_alpha")) is None:
                raise ValueError(
                    f"{self.reader.files.folder} holds {key}, but not its scale; pass the alpha "
                    f'that add_lora was given, by adding "lora_alpha" to its {CONFIG}'
                )
            return [dict.fromkeys(("in", "out"), alpha)] * len(self.reader.experts)
        return alphas

    def adapter_of(self, path: str) -> layout.Adapter:
        """The one that some experts had when the model was saved whole."""
        reader, found = self.reader, {}
        alphas = dict(zip(reader.experts, self._alphas, strict=False)).get(path, {})
        for side, alpha in alphas.items():
            names = [f"{path}.adapter.{side}_{factor}" for factor in "ab"]
            for name in (name for name in names if name not in reader.added):
                raise ValueError(f"{reader.files.folder} lacks {name}; fetch it again")
            a, b = (reader.files.read([reader.added[n]])[reader.added[n]] for n in names)
            found[side] = Size(a.shape[1], alpha), a, b
        return found

    @torch.no_grad()
    def add_adapters(self, model: nn.Module) -> None:
        """Those that the model had when it was saved whole."""
        for path, experts in find_experts(model).items():
            if factors := self.adapter_of(path):
                sizes = {side: size for side, (size, _, _) in factors.items()}
                adapter = LowRankAdapter(experts, sizes, next(iter(factors.values()))[1].dtype)
                pairs = {side: zip("ab", each[1:], strict=True) for side, each in factors.items()}
                adapter.load_state_dict({f"{s}_{f}": t for s in pairs for f, t in pairs[s]})
                if experts.storage.sharding is not None:
                    experts.storage.sharding.distribute(adapter)
                experts.adapter = adapter
        if any(self._alphas):
            train_only_adapters(model)


def _section(config: Any, files: Files) -> dict[str, Any]:
    section: dict[str, Any] = {"version": 1, "routers": [], "lora_alpha": [], "roundings": []}
    section |= vars(config).pop(SECTION, {})
    if section["version"] > SECTION_VERSION:
        raise ValueError(
            f"{files.folder / CONFIG} has format version {section['version']}, and this release "
            f"reads up to {SECTION_VERSION}; upgrade moe-torch"
        )
    return section


def _refuse_quantized_values(
    model: nn.Module, state: Mapping[str, Any], prefix: str, *_: Any
) -> None:
    """An export's file has such values under the weight's own name, and their scales apart."""
    for name, parameter in model.named_parameters(prefix.rstrip(".")):
        if name in state and state[name].element_size() == 1 < parameter.element_size():
            raise ValueError(
                f"state_dict holds {name} quantised, and the model holds it expanded; load its "
                "folder with moe_torch.hf.from_pretrained, or to resume a Trainer, call "
                "moe_torch.hf.attach(trainer)"
            )
