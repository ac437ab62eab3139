"""``from_pretrained``: a converted model, whose packed experts are never held expanded."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from moe_core import checks
from moe_torch.hf import private_api
from moe_torch.hf.adapters import changes, chosen, layout
from moe_torch.hf.adapters.loading import load_lora
from moe_torch.hf.blocks.own_router import MakeRouter
from moe_torch.hf.blocks.settings import restore
from moe_torch.hf.folders import files, keywords
from moe_torch.hf.folders.stacked_copy import mapped_layers
from moe_torch.hf.opening import Opened
from moe_torch.hf.peft.accelerate import accelerate_experts
from moe_torch.layers.experts.mlp import find_experts
from moe_torch.layers.experts.quantize import dequantize_experts, pack_experts
from moe_torch.layers.experts.weights import hold
from moe_torch.ops.offload import Prefetcher

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


def from_pretrained(
    path: str | os.PathLike[str],
    *,
    auto_class: type | None = None,
    quantize: str | None = None,
    router: MakeRouter | None = None,
    offload: bool = False,
    offload_folder: str | os.PathLike[str] | None = None,
    mesh: "DeviceMesh | None" = None,
    parallel_options: Mapping[str, Any] | None = None,
    **kwargs: Any,
) -> Any:
    """Load a model from safetensors files, converted as by ``replace_moe_layer``.

    The experts of a quantised checkpoint stay packed. Its other quantised layers are expanded, and
    activations are not quantised. An adapter's folder gives its base with the adapter: a
    ``PeftModel``, unless it adapts only the experts.

    Of a multimodal folder it loads the text part, where transformers has a class for that. An index
    may name no file outside its folder. For ``.bin`` or GGUF files, load with transformers and call
    ``replace_moe_layer``. A ``device_map`` cannot use the disk.

    Quantised checkpoints keep their own rows, groups or blocks, and their scales for activations
    and the cache are not used. A changed checkpoint, format or dtype gets a new subfolder of
    ``offload_folder``, and old ones are yours to delete. ``mesh`` refuses ``offload``,
    ``device_map``, ``pipeline_dim``, and folders that differ between ranks.

    Args:
        path: A folder, or a model's name on the Hub.
        auto_class: Such as ``AutoModelForImageTextToText``. Default: the causal language model if
            there is one and the folder has its head, or else the class that the folder names. With
            it, a head that the folder lacks is drawn at random.
        quantize: Pack 16-bit experts as they are read, in a format of ``quantize_experts``.
        router: As in ``replace_moe_layer``. A folder that was saved with one needs it again, and
            gives it its tensors, its settings and the numbers among its attributes.
        offload: Leave the experts, frozen, in a mapped file. On a GPU one layer at a time is copied
            over, while the layer before it computes.
        offload_folder: Keeps the stacked copy that ``offload`` maps, for later loads to reuse.
            Without it the checkpoint itself is mapped if it is stacked, or else a temporary file.
        mesh: Parallelize the model over it, on its device. Every rank must call this, and reads
            and holds only its own experts. An error is raised on all.
        parallel_options: Keywords for ``parallelize``, such as ``spare_experts``.
        **kwargs: For transformers' ``from_pretrained``, such as ``dtype`` and
            ``device_map``.

    Raises:
        ValueError: A file is cut, a tensor is missing, misshapen or not finite, or its scheme is
            not one of ours. The message names it.

    Example::

        model = from_pretrained("ibm-granite/granite-3.1-1b-a400m-instruct", quantize="int4")
    """
    private_api.check_loads_whole()
    options = {"auto_class": auto_class, "quantize": quantize} | kwargs
    if mesh is not None:
        return _load_sharded(
            path, mesh, parallel_options, bool(offload or offload_folder), router, options
        )
    if parallel_options is not None:
        raise ValueError("parallel_options says how to lay the model out on a mesh; pass both")
    checks.check_option("offload", offload, (True, False))
    if offload_folder is not None and not offload:
        raise ValueError("offload_folder is where offload=True keeps the experts; pass both")
    opened, adapter = _open(path, options)
    reader, dtype = opened.reader, opened.dtype
    if not (offload or opened.quantize or opened.scheme) and reader.is_stock():
        model = opened.load_dense()
    else:
        model, devices = opened.load_without_experts(offload)
        found = find_experts(model)
        if offload:
            settings = (opened.quantize, opened.scheme, kwargs.get("key_mapping"))
            mapped = mapped_layers(reader, _progress(found), dtype, offload_folder, settings)
            prefetcher = Prefetcher()
        for name in found if offload else _progress(found):
            experts, device = found[name], devices[name]
            if offload:
                hold(experts, mapped[name], name, device, prefetcher)
                continue
            hold(experts, reader.layer(name, dtype, device), name, device)
            if not experts.storage.is_packed:  # The publisher has left this layer alone.
                experts.requires_grad_()
    opened.restore_routing(model, router)
    return _finish(model, opened, adapter)


def _load_sharded(
    path: str | os.PathLike[str],
    mesh: Any,
    parallel: Any,
    offload: bool,
    router: MakeRouter | None,
    options: dict[str, Any],
) -> Any:
    from moe_torch.distributed import parallelize
    from moe_torch.distributed.mesh.agreement import check_same, together
    from moe_torch.distributed.mesh.layout import check_mesh, merge
    from moe_torch.distributed.mesh.sharding import sharded_experts

    check_mesh(mesh)
    group = merge(mesh, mesh.mesh_dim_names).get_group()
    device = torch.empty(0, device=mesh.device_type).device
    with together(group):
        parallel = _checked_options(parallel, offload, options)
        opened, adapter = _open(path, options)
        reader = opened.reader
        packed = [name for name in reader.experts if reader.is_packed(name)]
        if packed and (dim := parallel.get("tensor_dim")) is not None:
            raise ValueError(
                f"{packed[0]} is packed, so tensor_dim={dim!r} cannot split it; name that "
                "dimension in expert_dims instead"
            )
        # Each node may have its own copy of a folder, so the contents tell and the names do not.
        facts = {"quantize": str(opened.quantize), "the packed experts": str(packed)}
        facts["the weights in path"] = reader.files.fingerprint()
        facts["the adapter in path"] = "none" if adapter is None else files.digest(adapter)
    check_same(facts, group)
    with together(group):
        model, _ = opened.load_without_experts(False, device_map={"": device})
        opened.restore_routing(model, router)
    found = sharded_experts(parallelize(model, mesh, **parallel))
    with together(group):
        for name in _progress(found) if group.rank() == 0 else found:
            experts, sharding = found[name]
            hold(experts, reader.layer(name, opened.dtype, device, sharding.own), name, device)
            sharding.adopt(experts)
            if not experts.storage.is_packed:
                experts.requires_grad_()
    with together(group):
        return _finish(model, opened, adapter)


def _checked_options(options: Any, offload: Any, kwargs: dict[str, Any]) -> Mapping[str, Any]:
    if not isinstance(options, Mapping | None):
        raise TypeError(f"parallel_options must be a dict, got {type(options).__name__}")
    if offload or kwargs.get("device_map") is not None:
        name = "offload" if offload else "device_map"
        raise ValueError(f"mesh places the model, so it does not work with {name}; leave one out")
    if options and options.get("pipeline_dim") is not None:
        raise ValueError("this loads every layer on every rank; leave pipeline_dim out")
    return options or {}


def _open(path: str | os.PathLike[str], options: dict[str, Any]) -> tuple[Opened, Path | None]:
    """The model's folder, and that of the adapter if ``path`` has one."""
    folder = keywords.find(path, options)
    if not (folder / files.ADAPTER_CONFIG).is_file():
        return Opened(path, folder, options), None
    if files.holds_model(folder, options.get("variant")):
        return Opened(path, folder, options), folder
    config = layout.read_config(folder)
    if not (base := config.get("base_model_name_or_path")):
        raise ValueError(
            f"{folder} holds an adapter that names no base model; load the base, and call load_lora"
        )
    options = keywords.repeat(changes.base_options(folder), options)
    return Opened(base, keywords.find(base, options), options), folder


def _finish(model: Any, opened: Opened, adapter: Path | None) -> Any:
    if adapter is None:  # An adapter's folder holds the base's own adapters too, or their update.
        opened.add_adapters(model)
        opened.restore_roundings(model)
    opened.finish(model)
    return opened.result(model if adapter is None else _adapted(model, adapter, opened))


def _adapted(model: Any, folder: Path, opened: Opened) -> Any:
    config, record = layout.read_config(folder), changes.read_record(folder)
    for experts, format in zip(find_experts(model).values(), record["formats"], strict=False):
        if format is None and experts.storage.is_packed and opened.quantize is None:
            dequantize_experts(experts)
        elif format is not None and not experts.storage.is_packed:
            pack_experts(experts, format)
    if record["vocabulary"] not in (None, len(model.get_input_embeddings().weight)):
        model.resize_token_embeddings(record["vocabulary"], mean_resizing=False)
    others = ("target_modules", "modules_to_save", "trainable_token_indices")
    targets = config.get("target_parameters") or []
    is_ours = targets and all("experts." in target for target in targets)
    if config["peft_type"] == chosen.KIND or (is_ours and not any(map(config.get, others))):
        return load_lora(model, folder)
    import peft

    restore(model, record["routers"])  # PEFT then finds a place for each bias.
    adapted = peft.PeftModel.from_pretrained(model, folder)
    accelerate_experts(adapted)
    return load_lora(adapted, folder)


def _progress(layers: Iterable[str]) -> Iterable[str]:
    """transformers' bar, which its ``disable_progress_bar`` switches off."""
    from transformers.utils import logging

    return logging.tqdm(layers, desc="Loading experts", unit="layer")  # type: ignore[no-any-return]
