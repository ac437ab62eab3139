"""Writing a model's folder, from one rank or many.

The first rank writes all but the experts. Each rank writes its own experts, or where the family
stores a stack, ranks take turns to collect one.
"""

import itertools
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from moe_torch import internals
from moe_torch.distributed.checkpoint.gather import Collector, Request
from moe_torch.distributed.mesh.agreement import check_same, gather, together
from moe_torch.distributed.mesh.sharding import folded_parameters
from moe_torch.distributed.mesh.sync import state_of
from moe_torch.hf import private_api
from moe_torch.hf.blocks import own_router, settings
from moe_torch.hf.blocks.block import converted_blocks
from moe_torch.hf.folders import files, publishing
from moe_torch.hf.folders.configs import write_config
from moe_torch.hf.folders.origin import Origin
from moe_torch.hf.folders.schemes import Description
from moe_torch.hf.folders.shards import Shards, name_shards
from moe_torch.hf.folders.skeleton import Skeleton
from moe_torch.hf.folders.source import source_of
from moe_torch.hf.folders.writing import Writer
from moe_torch.layers.router.policy import BIAS_NAME


class _Job(NamedTuple):
    """Some experts of one stack, and the rank that writes them."""

    stack: str
    experts: range
    rank: int


class Export:
    """A checked save that has written nothing yet. With a ``group``, all of its ranks take part.

    Args:
        model: A transformers model, without PEFT's layers.
        group: The ranks over which it is sharded.
        state_dict: Stands in for the model's own.
        original_format: Use the names and the layouts of the family's files.
        any_extra: Also write tensors that no loader would use, which a resumed trainer does.
    """

    def __init__(
        self,
        model: Any,
        group: dist.ProcessGroup | None,
        state_dict: Mapping[str, Tensor] | None = None,
        original_format: bool = True,
        any_extra: bool = False,
    ) -> None:
        self._model, self._group, self._source = model, group, source_of(model)
        self._rank, self._original_format = 0 if group is None else group.rank(), original_format
        with together(group):
            _check_none_chosen(model)
            self._skeleton = skeleton = Skeleton(model, self._source)
            self._writer = Writer(model, skeleton, original_format)
            own = {internals.plain_name(key): value for key, value in state_of(model)}
            given = {internals.plain_name(key): value for key, value in (state_dict or {}).items()}
            stored = [key for name in self._writer.stacks for key in self._writer.parameters(name)]
            self._others = self._checked_others(given or own, own, set(stored), any_extra)
            for key in (key for key in stored if (given or own).get(key, own[key]).is_meta):
                raise ValueError(f"{key} is on the meta device, so it has no values to save")
            self._origin = self._open_source()
        tensors = self._others | {key: given.get(key, own[key]) for key in stored}
        folded = folded_parameters(model)
        folded = {t: folded[own[k]] for k, t in tensors.items() if _is_like(t, own.get(k), folded)}
        self._collector = Collector(tensors, folded, group)
        if self._origin is not None and self._origin.is_kept:
            self._origin.is_kept = self._has_the_sources_scales(self._origin)

    def check_stock_loads(self) -> None:
        """Refuse what stock transformers would not load, or would then run differently."""
        for name, block in converted_blocks(self._model).items():
            if block._stacked.adapter is not None:
                raise ValueError(
                    f"{name} has LoRA adapters, which stock transformers would ignore; call "
                    "moe_torch.merge_lora(model) first, or moe_torch.hf.save_lora(model, path). A "
                    "Trainer saves them after moe_torch.hf.attach(trainer)"
                )
            if (format := block._stacked.storage.rounding) is not None:
                raise ValueError(
                    f"{name} trains for {format}, and stock transformers would not round its "
                    f"weights; call moe_torch.quantize_experts(model, {format!r}) first. Or pass "
                    f"allow_stock_mismatch=True, and pack that folder with moe-torch merge "
                    f"--quantize {format}"
                )
        settings.check_stock_routing(self._skeleton.settings)
        if (obstacle := (self._kept or self._writer).stock_obstacle()) is not None:
            raise ValueError(
                f"stock transformers would not load {next(iter(self._writer.stacks))}: {obstacle}. "
                f"Call moe_torch.dequantize_experts(model) first, or {settings.SAVE_ANYWAY}"
            )

    def write(self, path: Path, most_bytes: int) -> None:
        group = self._group
        check_same({"path": str(path)}, group)
        with ExitStack() as stack:
            with together(group):
                if (path / files.ADAPTER_CONFIG).exists():
                    raise ValueError(
                        f"{path} holds an adapter, which loading would put on top of the model; "
                        "save to another folder"
                    )
                own = stack.enter_context(publishing.staging(path)) if self._rank == 0 else None
            folder = path / gather(own and own.relative_to(path), group)[0]
            with together(group):
                if not folder.is_dir():
                    raise ValueError(
                        f"cannot see {folder}; save to a file system that all ranks share"
                    )
            shards = Shards(folder, self._rank, most_bytes)
            others = self._collect_others()
            with together(group):
                unchanged = self._write_others(others, shards) if self._rank == 0 else {}
            del others
            self._write_experts(shards)
            written = gather((shards.written, shards.dense), group)
            with together(group):
                if self._rank == 0:
                    name_shards(folder, [shard for each, _ in written for shard in each])
                    dense = [module for _, each in written for module in each]
                    self._write_configs(folder, path, self._description(dense, unchanged))
                    publishing.publish(folder, files.weight_files(path))
                    stack.close()  # The staging folder is gone before any other rank returns.
        if self._source is not None:
            with together(group):
                self._source.note_export(path)

    @property
    def _kept(self) -> Origin | None:
        """The source, if the export has its scheme."""
        return self._origin if self._origin is not None and self._origin.is_kept else None

    def _checked_others(
        self,
        state: Mapping[str, Tensor],
        own: Mapping[str, Tensor],
        stored: set[str],
        any_extra: bool,
    ) -> dict[str, Tensor]:
        """The tensors beside the experts' weights, with one name for each that loading ties."""
        others = {key: value for key, value in state.items() if key not in stored}
        added = {
            f"{name}.{key}"
            for name, block in converted_blocks(self._model).items()
            for key in block.state_dict(keep_vars=True)
            if key.startswith("experts.adapter.")
            or (key.endswith(BIAS_NAME) and block._has_foreign_bias)
        }
        for name, block in converted_blocks(self._model).items():
            for key in own_router.added_tensors(block):
                old, new = (
                    f"{internals.plain_name(name)}.{part}.{key}"
                    for part in (block._family.gate, own_router.STORED_AS)
                )
                others[new] = others.pop(old, own[old])
                added.add(new)
        shapes = {key: value.shape for key, value in others.items() if key not in added}
        # Under tensor_dim a bias for gate and up has a dimension more.
        folded = folded_parameters(self._model)
        for key in (key for key in shapes if _is_like(others[key], own.get(key), folded)):
            shapes[key] = torch.Size((len(others[key]), others[key].shape[1:].numel()))
        self._skeleton.check_tensors(shapes, any_extra)
        for target, origin in self._skeleton.own.all_tied_weights_keys.items():
            if target in others and own.get(target) is own.get(origin):
                del others[target]
        for key in (key for key, value in others.items() if value.is_meta):
            if "hf_device_map" not in vars(self._model):
                raise ValueError(f"{key} is on the meta device, so it has no values to save")
            others[key] = private_api.offloaded_value(self._model, key)
        return others

    def _open_source(self) -> Origin | None:
        source = self._source
        if source is None or not (source.carried or source.is_quantized):
            return None
        snapshot = source.find()
        return None if snapshot is None else Origin(snapshot, self._skeleton.own, self._writer)

    def _has_the_sources_scales(self, origin: Origin) -> bool:
        same = True
        for job, parameters in self._turns():
            with together(self._group):
                if job is not None and self._writer.stacks[job.stack].storage.is_packed:
                    same = same and origin.has_scales(job.stack, parameters, job.experts)
        return all(gather(same, self._group))

    def _collect_others(self) -> dict[str, Tensor]:
        return self._collector.collect([Request(key, 0) for key in self._others])

    def _write_others(self, others: dict[str, Tensor], shards: Shards) -> dict[str, str]:
        """Returns the quantised weights that were copied from the source in place of these."""
        unchanged = {} if self._origin is None else self._origin.unchanged(others)
        state = {self._skeleton.name(k): v for k, v in others.items() if k not in unchanged}
        if self._original_format:
            state = private_api.as_stored(self._skeleton.whole, state)
        shards.add(state.items())
        if self._origin is not None:
            rest = self._origin.rest(unchanged, self._model.dtype)
            shards.add((key, tensor) for key, tensor in rest if key not in state)
        if self._group is not None:
            shards.flush()
        return unchanged

    def _write_experts(self, shards: Shards) -> None:
        for job, parameters in self._turns():
            with together(self._group):
                if job is not None:
                    is_kept = self._kept and self._writer.stacks[job.stack].storage.is_packed
                    tensors = self._kept.experts if self._kept and is_kept else self._writer.tensors
                    shards.add(tensors(job.stack, parameters, job.experts))
                if self._group is not None:  # A rank then holds one projection at the most.
                    shards.flush()
            parameters.clear()
        shards.flush()

    def _turns(self) -> Iterator[tuple[_Job | None, list[Tensor]]]:
        """In each turn, this rank's job if it has one, and its experts' rows of the parameters."""
        ranks = 1 if self._group is None else self._group.size()
        jobs = list(self._jobs(ranks))
        queues = [[job for job in jobs if job.rank == each] for each in range(ranks)]
        for turn in itertools.zip_longest(*queues):
            requests = [
                Request(key, job.rank, job.experts)
                for job in filter(None, turn)
                for key in self._writer.parameters(job.stack)
            ]
            yield turn[self._rank], list(self._collector.collect(requests).values())

    def _jobs(self, ranks: int) -> Iterator[_Job]:
        for number, (name, experts) in enumerate(self._writer.stacks.items()):
            every = range(experts.num_experts)
            layout = self._kept if self._kept and experts.storage.is_packed else self._writer
            if not layout.is_by_expert(name):
                yield _Job(name, every, number % ranks)
                continue
            holders = [self._collector.holder(name, expert) for expert in every]
            for rank, run in itertools.groupby(every, holders.__getitem__):
                numbers = list(run)
                yield _Job(name, range(numbers[0], numbers[-1] + 1), rank)

    def _description(self, dense: list[str], unchanged: Mapping[str, str]) -> Description:
        if self._kept is None:
            return self._writer.description(dense)
        return self._kept.description.without(self._kept.expanded_modules(unchanged))

    def _write_configs(self, folder: Path, path: Path, description: Description) -> None:
        model = self._model
        write_config(folder, model, self._skeleton, description)
        if model.can_generate():
            model.generation_config.save_pretrained(folder)
        if self._source is not None:
            self._source.copy_tokenizer(folder, path, len(model.get_input_embeddings().weight))


def _check_none_chosen(model: Any) -> None:
    for name, block in converted_blocks(model).items():
        if (adapter := block._stacked.adapter) is not None and adapter.indices is not None:
            raise ValueError(
                f"{name} trains some experts apart from the others, which a model's folder cannot "
                "hold; call moe_torch.merge_lora(model) first, or moe_torch.hf.save_lora(model, "
                "path). A Trainer saves them after moe_torch.hf.attach(trainer)"
            )


def _is_like(tensor: Tensor, own: Tensor | None, folded: Mapping[Tensor, int]) -> bool:
    """Whether a state dict's tensor is held as ``[2, I]``, as the model's ``own`` one is."""
    return own is not None and own in folded and tensor.shape == own.shape
