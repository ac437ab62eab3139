"""What the benchmarks that start with torchrun share. They use gloo, and one thread a rank."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

Value = TypeVar("Value")
CPU = torch.device("cpu")


@contextlib.contextmanager
def expert_mesh() -> Iterator[DeviceMesh]:
    if not dist.is_torchelastic_launched():
        raise SystemExit("Start it with torchrun --standalone --nproc-per-node 4")
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    yield init_device_mesh("cpu", (dist.get_world_size(),), mesh_dim_names=("ep",))
    dist.destroy_process_group()


@contextlib.contextmanager
def shared_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as own:
        yield Path(gathered(own)[0])
        dist.barrier()


def gathered(value: Value) -> list[Value]:
    values = [value] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def report(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)
