"""``from_pretrained``: a converted causal LM, whose experts are never held expanded."""

import copy
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from moe_core import checks
from moe_torch.formats.packed import FORMATS
from moe_torch.hf.convert import replace_moe_layer
from moe_torch.hf.folders.files import Files, find_folder
from moe_torch.hf.folders.reading import Reader
from moe_torch.hf.folders.stacked_copy import mapped_layers
from moe_torch.layers.experts.mlp import find_experts
from moe_torch.layers.experts.weights import hold
from moe_torch.ops.offload import Prefetcher

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "revision", "token")
# They choose other files, or another way to load them.
_REFUSED = ("quantization_config", "variant", "gguf_file", "distributed_config", "tp_plan")


def from_pretrained(
    path: str | os.PathLike[str],
    *,
    quantize: str | None = None,
    offload: bool = False,
    offload_folder: str | os.PathLike[str] | None = None,
    mesh: "DeviceMesh | None" = None,
    parallel_options: Mapping[str, Any] | None = None,
    **kwargs: Any,
) -> Any:
    """Load a causal language model, converted as by ``replace_moe_layer``.

    The experts of an MXFP4, FP8 or compressed-tensors checkpoint stay packed. Its other quantised
    layers are expanded, and activations are not quantised.

    Args:
        path: A folder, or a model's name on the Hub.
        quantize: Pack 16-bit experts as they are read, in a format of ``quantize_experts``.
        offload: Leave the experts, frozen, in a mapped file. On a GPU one layer at a time is copied
            over, while the layer before it computes.
        offload_folder: Keeps the stacked copy that ``offload`` maps, for later loads to reuse.
            Without it the checkpoint itself is mapped if it is stacked, or else a temporary file.
        mesh: Parallelize the model over it, on its device. Every rank must call this, and reads
            and holds only its own experts. An error is raised on all.
        parallel_options: Keywords for ``parallelize``, such as ``spare_experts``.
        **kwargs: For ``AutoModelForCausalLM.from_pretrained``, such as ``dtype`` and
            ``device_map``.

    Raises:
        ValueError: A file is cut, a tensor is missing, misshapen or not finite, or its scheme is
            not one of ours. The message names it.

    Example::

        model = from_pretrained("ibm-granite/granite-3.1-1b-a400m-instruct", quantize="int4")
    """
    if mesh is not None:
        return _load_sharded(
            path, quantize, offload or offload_folder, mesh, parallel_options, kwargs
        )
    if parallel_options is not None:
        raise ValueError("parallel_options says how to lay the model out on a mesh; pass both")
    checks.check_option("offload", offload, (True, False))
    if offload_folder is not None and not offload:
        raise ValueError("offload_folder is where offload=True keeps the experts; pass both")
    config, rest = _config(path, kwargs)
    stored = _take_quantization_config(config)
    if stored is None and quantize is None and not offload:
        return _load_whole(path, kwargs)
    result, model, reader, dtype, devices = _load_without_experts(
        path, config, stored, quantize, offload, kwargs, rest
    )
    found = find_experts(model)
    if offload:
        settings, prefetcher = (quantize, stored, kwargs.get("key_mapping")), Prefetcher()
        mapped = mapped_layers(reader, _progress(found), dtype, offload_folder, settings)
    for name in found if offload else _progress(found):
        experts, device = found[name], devices[name]
        if offload:
            hold(experts, mapped[name], name, device, prefetcher)
            continue
        hold(experts, reader.layer(name, dtype, device), name, device)
        if not experts.storage.is_packed:  # A layer that the publisher left alone.
            experts.requires_grad_()
    return result


def _load_sharded(
    path: str | os.PathLike[str],
    quantize: str | None,
    offload: Any,
    mesh: Any,
    options: Mapping[str, Any] | None,
    kwargs: dict[str, Any],
) -> Any:
    from moe_torch.distributed import parallelize
    from moe_torch.distributed.mesh.agreement import check_same, together
    from moe_torch.distributed.mesh.layout import check_mesh, merge
    from moe_torch.distributed.mesh.sharding import sharded_experts

    check_mesh(mesh)
    group = merge(mesh, mesh.mesh_dim_names).get_group()
    device = torch.empty(0, device=mesh.device_type).device
    with together(group):
        options = _checked_options(options, offload, kwargs)
        config, rest = _config(path, kwargs)
        stored, rest = _take_quantization_config(config), rest | {"device_map": {"": device}}
        result, model, reader, dtype, _ = _load_without_experts(
            path, config, stored, quantize, False, kwargs, rest
        )
        packed = [name for name in reader.experts if reader.is_packed(name)]
        if packed and (dim := options.get("tensor_dim")) is not None:
            raise ValueError(
                f"{packed[0]} is packed, so tensor_dim={dim!r} cannot split it; name that "
                "dimension in expert_dims instead"
            )
    check_same({"quantize": str(quantize), "the packed experts": str(packed)}, group)
    found = sharded_experts(parallelize(model, mesh, **options))
    with together(group):
        for name in _progress(found) if group.rank() == 0 else found:
            experts, sharding = found[name]
            hold(experts, reader.layer(name, dtype, device, sharding.own), name, device)
            sharding.adopt(experts)
            if not experts.storage.is_packed:
                experts.requires_grad_()
    return result


def _checked_options(options: Any, offload: Any, kwargs: dict[str, Any]) -> Mapping[str, Any]:
    if not isinstance(options, Mapping | None):
        raise TypeError(f"parallel_options must be a dict, got {type(options).__name__}")
    if offload or kwargs.get("device_map") is not None:
        name = "offload" if offload else "device_map"
        raise ValueError(f"mesh places the model, so it does not work with {name}; leave one out")
    if options and options.get("pipeline_dim") is not None:
        raise ValueError("this loads every layer on every rank; leave pipeline_dim out")
    return options or {}


def _load_without_experts(
    path: str | os.PathLike[str],
    config: Any,
    stored: dict[str, Any] | None,
    quantize: str | None,
    offload: bool,
    kwargs: dict[str, Any],
    rest: dict[str, Any],
) -> tuple[Any, Any, Reader, torch.dtype, dict[str, torch.device]]:
    """transformers' result, its converted model, the experts' reader, their dtype and devices."""
    from transformers import AutoModelForCausalLM

    checks.check_option("quantize", quantize, (None, *FORMATS))
    for name in (name for name in _REFUSED if kwargs.get(name) is not None):
        raise ValueError(
            f"{name} does not work with packed, offloaded or sharded experts; leave it out"
        )
    files, dtype = _files(path, kwargs), _dtype(kwargs, config)
    with torch.device("meta"):
        skeleton = AutoModelForCausalLM.from_config(config, dtype=dtype)
    reader = Reader(files, replace_moe_layer(skeleton), stored, quantize, kwargs.get("key_mapping"))
    result = _load_others(reader, skeleton, dtype, offload, rest)
    model = result[0] if isinstance(result, tuple) else result
    model.name_or_path = model.config.name_or_path = os.fspath(path)
    _load_generation_config(model, files.folder, kwargs)
    return result, model, reader, dtype, _convert(model, reader)


def _files(path: str | os.PathLike[str], kwargs: dict[str, Any]) -> Files:
    hub = {name: kwargs[name] for name in (*_HUB_OPTIONS, "subfolder") if name in kwargs}
    return Files(find_folder(path, **hub))


def _config(path: str | os.PathLike[str], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The config with the keywords that change it, and the keywords that are left for loading."""
    from transformers import AutoConfig, PreTrainedConfig

    rest = {k: v for k, v in kwargs.items() if k not in ("dtype", "torch_dtype", *_REFUSED)}
    if isinstance(given := rest.pop("config", None), PreTrainedConfig):
        config = copy.deepcopy(given)
    else:
        config, rest = AutoConfig.from_pretrained(given or path, return_unused_kwargs=True, **rest)
    return config, {
        k: v for k, v in rest.items() if k not in (*_HUB_OPTIONS, "subfolder", "name_or_path")
    }


def _take_quantization_config(config: Any) -> dict[str, Any] | None:
    found = [vars(c).pop("quantization_config", None) for c in (config, config.get_text_config())]
    stored = found[0] or found[1]
    return stored.to_dict() if hasattr(stored, "to_dict") else stored or None


def _dtype(kwargs: dict[str, Any], config: Any) -> torch.dtype:
    given = kwargs.get("dtype") or kwargs.get("torch_dtype") or "auto"
    given = (config.dtype or torch.bfloat16) if given == "auto" else given
    dtype = getattr(torch, given, None) if isinstance(given, str) else given
    if not (isinstance(dtype, torch.dtype) and dtype.is_floating_point and dtype.itemsize > 1):
        raise TypeError(
            f"dtype must be 'auto' or a floating-point type of 16 bits or more, got {given!r}"
        )
    return dtype


def _load_whole(path: str | os.PathLike[str], kwargs: dict[str, Any]) -> Any:
    from safetensors import SafetensorError
    from transformers import AutoModelForCausalLM

    try:
        result: Any = AutoModelForCausalLM.from_pretrained(path, **kwargs)
    except SafetensorError:
        _files(path, kwargs)  # Its error names the file.
        raise
    replace_moe_layer(result[0] if isinstance(result, tuple) else result)
    return result


def _load_others(
    reader: Reader, skeleton: Any, dtype: torch.dtype, offload: bool, options: dict[str, Any]
) -> Any:
    from moe_torch.hf.folders.placeholders import load_without_experts

    sizes = {
        f"{path}.{name}": 1.0 if offload else size
        for path, experts in reader.experts.items()
        for name, size in zip(experts.storage.names, reader.sizes(path, dtype), strict=True)
    }
    state = reader.other_weights(dtype)
    return load_without_experts(skeleton, state, sizes, dtype=dtype, **options)


def _load_generation_config(model: Any, folder: Path, kwargs: dict[str, Any]) -> None:
    from transformers import GenerationConfig

    if kwargs.get("generation_config") is None and (folder / "generation_config.json").is_file():
        model.generation_config = GenerationConfig.from_pretrained(folder)


def _convert(model: nn.Module, reader: Reader) -> dict[str, torch.device]:
    """Convert with the experts' weights on the meta device. Returns where each belongs."""
    devices = {}
    for path, experts in reader.experts.items():
        native = model.get_submodule(path)
        devices[path] = native.get_parameter("down_proj").device
        for name in experts.storage.names:
            setattr(native, name, getattr(experts, name))
    replace_moe_layer(model)
    return devices


def _progress(layers: Iterable[str]) -> Iterable[str]:
    """transformers' bar, which its ``disable_progress_bar`` switches off."""
    from transformers.utils import logging

    return logging.tqdm(layers, desc="Loading experts", unit="layer")  # type: ignore[no-any-return]
