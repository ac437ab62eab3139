"""Writing a model's folder from one rank or many, so that an earlier one stays until it is whole.

transformers writes all but the packed or sharded experts. Those go into files of their own: each
rank writes its own experts, or where the family stores a stack, ranks take turns to collect one.
"""

import itertools
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from moe_torch.distributed.checkpoint.gather import Collector, Request
from moe_torch.distributed.mesh.agreement import check_same, gather, together
from moe_torch.distributed.mesh.sharding import folded_parameters
from moe_torch.distributed.mesh.sync import state_of
from moe_torch.hf.folders.files import INDEX, WEIGHTS, Files
from moe_torch.hf.folders.writing import Writer

_SHARD = re.compile(r"model-\d+-of-\d+\.safetensors")


class _Job(NamedTuple):
    """One file of experts."""

    stack: str
    experts: range
    rank: int


def export(
    model: Any,
    writer: Writer,
    path: Path,
    group: dist.ProcessGroup | None,
    state_dict: Any = None,
    **options: Any,
) -> None:
    """With a ``group``, every rank of it must call this, and an error is raised on all."""
    is_first, staging = group is None or group.rank() == 0, None
    own, stored = dict(state_of(model)), {k for n in writer.stacks for k in writer.parameters(n)}
    others = {k: v for k, v in (state_dict or own).items() if k not in stored}
    tensors = others | {key: own[key] for key in sorted(stored)}
    check_same({"path": str(path)}, group)
    collector = Collector(tensors, folded_parameters(model), group)
    try:
        with together(group):
            if is_first:
                path.mkdir(parents=True, exist_ok=True)
                staging = Path(tempfile.mkdtemp(prefix=".partial-", dir=path))
        folder = path / gather(staging and staging.name, group)[0]
        with together(group):
            if not folder.is_dir():
                raise ValueError(f"cannot see {folder}; save to a file system that all ranks share")
        _write_others(model, others, collector, folder, group, options)
        if group is None and not (folder / "config.json").exists():  # Another process writes.
            return
        files = _write_experts(writer, collector, folder, group)
        with together(group):
            if is_first:
                _describe(folder, files, writer.quantization_config(), path)
                _publish(folder, path)
                shutil.rmtree(folder, ignore_errors=True)  # Before any other rank returns.
    finally:
        if staging is not None:
            shutil.rmtree(staging, ignore_errors=True)


def _write_others(
    model: Any,
    tensors: dict[str, Tensor],
    collector: Collector,
    folder: Path,
    group: dist.ProcessGroup | None,
    options: dict[str, Any],
) -> None:
    first = {id(tensor): key for key, tensor in reversed(tensors.items())}  # Tied ones stay so.
    found = collector.collect([Request(key, 0) for key in first.values()])
    with together(group):
        if group is None or group.rank() == 0:
            state = {key: found[first[id(tensor)]] for key, tensor in tensors.items()}
            type(model).save_pretrained(model, folder, state_dict=state, **options)


def _write_experts(
    writer: Writer, collector: Collector, folder: Path, group: dist.ProcessGroup | None
) -> list[Path]:
    rank, ranks = (0, 1) if group is None else (group.rank(), group.size())
    jobs = _jobs(writer, collector, ranks)
    files = {job: folder / f"experts-{number}.safetensors" for number, job in enumerate(jobs)}
    queues = [[job for job in jobs if job.rank == each] for each in range(ranks)]
    for turn in itertools.zip_longest(*queues):
        found = collector.collect(
            [
                Request(key, job.rank, job.experts)
                for job in filter(None, turn)
                for key in writer.parameters(job.stack)
            ]
        )
        with together(group):
            if (job := turn[rank]) is not None:
                _save(writer.tensors(job.stack, list(found.values()), job.experts), files[job])
        del found
    return list(files.values())


def _jobs(writer: Writer, collector: Collector, ranks: int) -> list[_Job]:
    jobs = []
    for number, (name, experts) in enumerate(writer.stacks.items()):
        every = range(experts.num_experts)
        if not writer.is_by_expert(name):
            jobs.append(_Job(name, every, number % ranks))
            continue
        for rank, run in itertools.groupby(every, lambda e: collector.holder(name, e)):  # noqa: B023
            numbers = list(run)
            jobs.append(_Job(name, range(numbers[0], numbers[-1] + 1), rank))
    return jobs


def _save(tensors: Iterable[tuple[str, Tensor]], file: Path) -> None:
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    dense = dict(tensors)
    copy = len(dense) > 1  # safetensors refuses tensors that share memory.
    for key, tensor in dense.items():
        dense[key] = tensor.to("cpu", copy=copy, memory_format=torch.contiguous_format).contiguous()
    try:
        save_file(dense, file, {"format": "pt"})
    except SafetensorError as error:
        raise OSError(f"could not write {file}: {error}") from error


def _describe(folder: Path, experts: list[Path], quantization: Any, path: Path) -> None:
    """Number the files, and write their index and the config."""
    files = [*Files(folder).paths, *experts]
    # An earlier export's index must never name a file of this one, so one more zero may be needed.
    for width in itertools.count(5):
        names = [
            f"model-{n + 1:0{width}}-of-{len(files):0{width}}.safetensors"
            for n in range(len(files))
        ]
        if not any((path / name).exists() for name in names):
            break
    files = [file.rename(folder / name) for file, name in zip(files, names, strict=True)]
    _write_json(folder / INDEX, {"weight_map": {name: name for name in names}})
    weight_map = {key: entry.file.name for key, entry in Files(folder).entries.items()}
    size = sum(file.stat().st_size for file in files)
    _write_json(folder / INDEX, {"metadata": {"total_size": size}, "weight_map": weight_map})
    if quantization is not None:
        config = json.loads((folder / "config.json").read_text(encoding="utf-8"))
        _write_json(folder / "config.json", config | {"quantization_config": quantization})


def _publish(folder: Path, path: Path) -> None:
    stale = [f for f in path.iterdir() if f.name == WEIGHTS or _SHARD.fullmatch(f.name)]
    shards = [file.name for file in folder.iterdir() if _SHARD.fullmatch(file.name)]
    try:
        for name in (*shards, INDEX):
            os.replace(folder / name, path / name)
    except OSError:
        for name in shards:
            (path / name).unlink(missing_ok=True)
        raise
    (path / WEIGHTS).unlink(missing_ok=True)  # Loading prefers it to the index.
    for file in list(folder.iterdir()):
        os.replace(file, path / file.name)
    for file in stale:
        file.unlink(missing_ok=True)


def _write_json(file: Path, content: Any) -> None:
    file.write_text(json.dumps(content, indent=2, sort_keys=True) + "\n", encoding="utf-8")
