"""What a ``Trainer`` saves of a model, and how it gets it back."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from moe_torch.distributed.mesh.agreement import together
from moe_torch.distributed.mesh.sync import reshard, whole_group
from moe_torch.hf.adapters import changes
from moe_torch.hf.adapters.saving import write_lora
from moe_torch.hf.blocks.block import converted_blocks
from moe_torch.hf.blocks.own_router import added_tensors
from moe_torch.hf.folders import files, publishing
from moe_torch.hf.folders.reading import Reader
from moe_torch.hf.folders.schemes import stored_description
from moe_torch.hf.folders.skeleton import Skeleton
from moe_torch.hf.folders.source import source_of
from moe_torch.hf.saving import checked_export, write_model
from moe_torch.hf.trainer import parallel, private_api, sharding
from moe_torch.hf.trainer.parallel import is_sharded
from moe_torch.hf.wrappers import (
    base_of,
    has_peft_adapter,
    is_peft_model,
    is_transformers_model,
)
from moe_torch.layers.common.init import is_dtensor, is_partitioned
from moe_torch.layers.experts.adapter import has_adapters
from moe_torch.layers.router.policy import BIAS_NAME
from moe_torch.training.gates import find_biases, find_stateful, has_routers

_STATE, _CHOSEN = "moe_torch.safetensors", ".adapter.indices"


class Checkpoints:
    """Each public method is called with the trainer's own that it wraps."""

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer

    def check_can_save(self) -> None:
        """Refuse now what the first checkpoint would."""
        model = self.trainer.model
        if self.trainer.args.save_strategy == "no":
            return
        if _has_adapters(model):
            with together(_group(self.trainer)):
                reshard(model)
                changes.changed_tensors(base_of(model))
                changes.metadata(base_of(model), allow_stock_mismatch=True)
        elif is_transformers_model(model):
            checked_export(model, True, {"state_dict": sharding.shapes_of(model)}, resumes=True)

    def save_model(
        self,
        inner: Callable[..., None],
        output_dir: str | None = None,
        _internal_call: bool = False,
        *,
        allow_stock_mismatch: bool = False,
    ) -> None:
        model, arguments = self.trainer.model, self.trainer.args
        folder, sharded = Path(output_dir or arguments.output_dir), is_sharded(self.trainer)
        exports = hasattr(type(model), "save_pretrained")
        is_needed = not arguments.save_only_model or arguments.load_best_model_at_end
        if exports:
            self._export(folder, _internal_call, _internal_call or allow_stock_mismatch)
        if sharded and ((_internal_call and is_needed) or not exports):
            parallel.save_state(self.trainer, str(folder))
        if sharded and not exports:
            return
        is_ours = not (sharded or self.trainer.is_deepspeed_enabled)
        with _without_saving(model):  # The trainer adds the tokenizer and its arguments.
            if exports and (self.trainer.is_fsdp_enabled or self.trainer.is_deepspeed_enabled):
                private_api.save_beside_model(self.trainer, str(folder))
            else:
                inner(output_dir, _internal_call=_internal_call)
        if arguments.should_save and (
            state := _own_state(model) if is_ours else _routers_state(model)
        ):
            with publishing.staging(folder) as staged:
                files.write_tensors(staged / _STATE, state, {})
                publishing.publish(staged, ())
        is_pushed = arguments.push_to_hub and not _internal_call
        if (
            is_pushed
            and exports
            and (self.trainer.is_fsdp_enabled or self.trainer.is_deepspeed_enabled)
        ):
            self.trainer.push_to_hub(commit_message="Model save", revision=arguments.hub_revision)

    def _export(self, folder: Path, resumes: bool, mismatch: bool) -> None:
        """It is a collective only for a sharded model, as the trainer's own saving is."""
        model, writes = self.trainer.model, self.trainer.args.should_save
        if _has_adapters(model):
            with sharding.adapters_gathered(model):
                write_lora(model, folder, mismatch, _group(self.trainer), writes)
            return
        # The trainer's own resuming reads keys as they are, and would skip the original format's.
        sharded = is_sharded(self.trainer)
        is_read = resumes and not (sharded or self.trainer.is_deepspeed_enabled)
        with sharding.whole_state(model, writes) as state:
            options = {"save_original_format": not is_read, "state_dict": state}
            if writes or sharded:
                write_model(model, folder, mismatch, options, resumes)

    def _load_from_checkpoint(
        self, inner: Callable[..., None], resume_from_checkpoint: str, *args: Any, **kwargs: Any
    ) -> None:
        if parallel.holds_state(self.trainer, resume_from_checkpoint):
            return  # The weights are read with the optimizer's state.

        def load() -> None:
            inner(resume_from_checkpoint, *args, **kwargs)
            _load_skipped_adapter(self.trainer.model, Path(resume_from_checkpoint))

        self._load(load, Path(resume_from_checkpoint))

    def _load_best_model(self, inner: Callable[[], None]) -> None:
        folder = self.trainer.state.best_model_checkpoint
        if parallel.holds_state(self.trainer, folder):
            parallel.load_weights(self.trainer, folder)
        elif self.trainer.is_deepspeed_enabled:
            inner()
        else:
            self._load(inner, Path(folder))

    def _load(self, load_rest: Callable[[], None], folder: Path) -> None:
        model, file = self.trainer.model, folder / _STATE
        publishing.repair(folder)
        state = _own_state(model)
        stored = files.read_tensors(file)[0] if file.exists() else {}
        for key in sorted(state.keys() | stored.keys()):
            ours, theirs = (tuple(d[key].shape) if key in d else "absent" for d in (state, stored))
            if ours == theirs and key.endswith(_CHOSEN):
                ours, theirs = tuple(state[key].tolist()), tuple(stored[key].tolist())
            if ours != theirs:
                raise ValueError(
                    f"{key} is {ours} in the model but {theirs} in {file}; resume with the "
                    "adapters and options of the run that saved it, and attach to both runs"
                )
        if (
            (folder / files.EXPERTS_FOLDER).is_dir()
            and has_peft_adapter(model)
            and files.EXPERTS_FOLDER not in model.peft_config
        ):
            raise ValueError(
                f"{folder} has adapters of add_lora beside PEFT's, whose run cannot resume; load "
                "it with moe_torch.hf.from_pretrained, and start a new run"
            )
        source = source_of(model)
        is_foreign = source is not None and (source.is_quantized or source.whole_config is not None)
        if is_foreign and files.holds_model(folder):
            _read_into(model, folder)
        elif not _resumes_alone(model):
            load_rest()
        with torch.no_grad():
            for key, tensor in _own_state(model).items():
                tensor.copy_(stored[key])


@torch.no_grad()
def _read_into(model: Any, folder: Path) -> None:
    """The trainer's own loading knows neither a scheme, nor the names in a multimodal folder."""
    skeleton, stored = Skeleton(model, source_of(model)).own, files.Files(folder)
    reader = Reader(stored, skeleton, stored_description(folder).settings, None)
    state = {reader.targets[name]: t for name, t in reader.other_weights(model.dtype).items()}
    added = reader.carried.keys() & model.state_dict().keys()  # The user's own modules are such.
    model.load_state_dict(state | stored.read(added), strict=False)
    for name, block in converted_blocks(model).items():
        if not (experts := block._stacked).storage.is_frozen:
            stacks: Any = reader.layer(f"{name}.experts", model.dtype, torch.device("cpu"))
            for own, values in zip(experts.storage.names, stacks, strict=True):
                getattr(experts, own).copy_(values.mT if experts.transposed else values)


def _load_skipped_adapter(model: Any, checkpoint: Path) -> None:
    """Where a checkpoint has adapters in subfolders, an older ``Trainer`` skips its main one."""
    import transformers

    is_old = tuple(map(int, transformers.__version__.split(".")[:2])) < (5, 27)
    name = files.ADAPTER_CONFIG
    skipped = is_old and (checkpoint / name).exists() and any(checkpoint.glob(f"*/{name}"))
    if skipped and is_peft_model(model) and "default" in model.peft_config:
        active = model.active_adapters[0]
        model.load_adapter(checkpoint, "default", is_trainable=active == "default")
        model.set_adapter(active)


@contextmanager
def _without_saving(model: nn.Module) -> Iterator[None]:
    attributes = vars(model)
    before = attributes.get("save_pretrained")
    attributes["save_pretrained"] = lambda *args, **kwargs: None
    try:
        yield
    finally:
        del attributes["save_pretrained"]
        if before is not None:
            attributes["save_pretrained"] = before


def _group(trainer: Any) -> Any:
    return whole_group(trainer.model) if is_sharded(trainer) else None


def _has_adapters(model: nn.Module) -> bool:
    """A plain module is saved whole, adapters included, as the trainer does by itself."""
    return has_peft_adapter(model) or (
        has_adapters(model) and hasattr(type(model), "save_pretrained")
    )


def _resumes_alone(model: nn.Module) -> bool:
    """Whether the model has adapters that the trainer cannot load, as it does a ``PeftModel``'s."""
    return _has_adapters(model) and not is_peft_model(model)


def _routers_state(model: nn.Module) -> dict[str, Tensor]:
    if not has_routers(model):
        return {}
    state = {f"{name}.{BIAS_NAME}": bias for name, bias in find_biases(model).items()}
    for name, router in find_stateful(model).items():
        own = router.state_dict(keep_vars=True).keys() & dict(router.named_buffers()).keys()
        state |= {f"{name}.{key}": router.get_buffer(key) for key in sorted(own)}
    for name, block in converted_blocks(model).items():
        state |= {
            f"{name}.{k}": t
            for k, t in added_tensors(block).items()
            if not (is_dtensor(t) or is_partitioned(t))
        }
    return state


def _own_state(model: nn.Module) -> dict[str, Tensor]:
    """What changes in training, and the trainer's own loading would miss."""
    if not _resumes_alone(model):
        return _routers_state(model)
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    chosen = {name: t for name, t in model.named_buffers() if name.endswith(_CHOSEN)}
    return {**_routers_state(model), **trained, **chosen}
