"""Bytes sent and time of each dispatcher, on torchrun's ranks or on ranks of its own."""

import atexit
import functools
import json
import multiprocessing
import os
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from rich.console import Console
from rich.table import Table
from torch import Tensor
from torch.multiprocessing.spawn import start_processes

from moe_core import checks
from moe_torch.cli.bench.measure import interleaved
from moe_torch.cli.options import DTYPES, chosen_device
from moe_torch.distributed import node_mesh, parallelize
from moe_torch.distributed.mesh.traffic import Traffic
from moe_torch.layers.sparse_mlp import SparseMLP


class _Job(NamedTuple):
    tokens: int
    hidden_size: int
    intermediate_size: int
    num_experts: int
    top_k: int
    dtype: str
    device: str
    chunks: tuple[int, ...]
    repeats: int


def bench_distributed(
    *,
    ranks: int = 4,
    tokens: int = 2048,
    hidden_size: int = 1024,
    intermediate_size: int = 512,
    num_experts: int = 64,
    top_k: int = 8,
    dtype: str = "float32",
    device: str = "cpu",
    chunks: tuple[int, ...] = (1,),
    repeats: int = 5,
) -> list[dict[str, Any]]:
    """Print and return a row for each dispatcher and number of chunks.

    A figure is forward plus backward of one layer with ``tokens`` on each rank, and bytes are the
    mean over the ranks. Under torchrun ``ranks`` is ignored, and all but the first return nothing.
    """
    launched = dist.is_initialized() or dist.is_torchelastic_launched()
    if launched:
        ranks = dist.get_world_size() if dist.is_initialized() else int(os.environ["WORLD_SIZE"])
    job = _Job(
        tokens, hidden_size, intermediate_size, num_experts, top_k, dtype, device, chunks, repeats
    )
    _check(job, ranks, launched)
    if not launched:
        rows = _on_own_ranks(job, ranks)
    else:
        if not dist.is_initialized():
            dist.init_process_group(_backend(chosen_device(device)))
            atexit.register(dist.destroy_process_group)
        rows = _measure(job)
        if dist.get_rank():
            return []
    _print(rows)
    return rows


def _check(job: _Job, ranks: int, launched: bool) -> None:
    if ranks < 2 or job.num_experts % ranks:
        raise ValueError(f"ranks={ranks} must be 2 or more, and divide {job.num_experts} experts")
    checks.check_option("dtype", job.dtype, DTYPES)
    checks.check_option("device", job.device, ("cpu", "cuda"))
    checks.check_int("tokens", job.tokens)
    checks.check_int("repeats", job.repeats)
    for count in job.chunks or [0]:
        checks.check_int("chunks", count)
    _on_meta(job)
    if job.device == "cuda" and not launched and (gpus := torch.cuda.device_count()) < ranks:
        raise ValueError(f"ranks={ranks} needs as many GPUs, not {gpus}; use --device cpu")


def _on_own_ranks(job: _Job, ranks: int) -> list[dict[str, Any]]:
    method = "forkserver" if "forkserver" in multiprocessing.get_all_start_methods() else "spawn"
    multiprocessing.set_forkserver_preload([__name__])  # So that torch is imported once.
    threads = max(torch.get_num_threads() // ranks, 1)
    with tempfile.TemporaryDirectory() as folder:
        args = (job, ranks, threads, Path(folder))
        start_processes(_rank, args, ranks, start_method=method)
        rows: list[dict[str, Any]] = json.loads((Path(folder) / "rows.json").read_text())
    return rows


def _rank(rank: int, job: _Job, ranks: int, threads: int, folder: Path) -> None:
    os.environ.update(LOCAL_RANK=str(rank), LOCAL_WORLD_SIZE=str(ranks))
    if Path("/sys/class/net/lo").exists():
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(threads)
    backend = _backend(chosen_device(job.device))
    dist.init_process_group(backend, (folder / "store").as_uri(), world_size=ranks, rank=rank)
    rows = _measure(job)
    if rank == 0:
        (folder / "rows.json").write_text(json.dumps(rows))
    dist.destroy_process_group()


def _backend(device: torch.device) -> str:
    return "nccl" if device.type == "cuda" else "gloo"


def _on_meta(job: _Job) -> SparseMLP:
    sizes = (job.num_experts, job.hidden_size, job.intermediate_size, job.top_k)
    return SparseMLP(*sizes, router_loss=False, device="meta", dtype=DTYPES[job.dtype])


def _measure(job: _Job) -> list[dict[str, Any]]:
    rank, ranks, device = dist.get_rank(), dist.get_world_size(), chosen_device(job.device)
    local = int(os.environ.get("LOCAL_WORLD_SIZE", ranks))
    if local == ranks and ranks % 2 == 0 and ranks > 2:
        local //= 2  # One machine stands in for two.
    mesh = node_mesh(device.type, ranks_per_node=local)
    kinds = ["alltoall", *["hierarchical"] * (1 < local < ranks), "allgather"]
    torch.manual_seed(1 + rank)
    x, dy = torch.randn(2, job.tokens, job.hidden_size, device=device, dtype=DTYPES[job.dtype])

    def step(layer: SparseMLP) -> Tensor:
        y = layer(x.requires_grad_())
        dx, *_ = torch.autograd.grad(y, [x, *layer.parameters()], dy)
        dist.barrier()  # The slowest rank sets the time.
        return torch.stack([y.detach(), dx]).float()

    rows, steps, expected = {}, {}, None
    for kind in kinds:
        for chunks in job.chunks:
            layer = _on_meta(job)
            parallelize(layer, mesh, expert_dims=("node", "local"), dispatcher=kind, chunks=chunks)
            torch.manual_seed(0)
            layer.to_empty(device=device).reset_parameters()
            with Traffic() as traffic:
                found = step(layer)
            expected = found if expected is None else expected
            if not (found - expected).norm() <= 32 * torch.finfo(x.dtype).eps * expected.norm():
                raise RuntimeError(f"{kind} with chunks={chunks} differs from {kinds[0]}")
            homes = layer.gate(x)[1].indices // (job.num_experts // ranks)
            per_slot = int((homes != rank).sum()) * 4 * job.hidden_size * x.element_size()
            far = sum(n for other, n in traffic.sent.items() if other // local != rank // local)
            totals = torch.tensor([traffic.sent.total(), far, per_slot], device=device)
            dist.all_reduce(totals)
            names = ("bytes_sent", "bytes_between_nodes", "bytes_at_one_row_per_slot")
            row = dict(zip(names, (totals // ranks).tolist(), strict=True))
            rows[f"{kind} {chunks}"] = {"dispatcher": kind, "chunks": chunks, **row}
            steps[f"{kind} {chunks}"] = functools.partial(step, layer)
    times = interleaved(steps, job.repeats, device)
    shared = {**job._asdict(), "ranks": ranks, "ranks_per_node": local}
    return [{**shared, **row, "seconds": times[name]} for name, row in rows.items()]


def _print(rows: list[dict[str, Any]]) -> None:
    title = (
        "{ranks} ranks, {ranks_per_node} a node, {dtype}: T={tokens} a rank, H={hidden_size}, "
        "I={intermediate_size}, E={num_experts}, k={top_k}"
    )
    table = Table("dispatcher", title=title.format(**rows[0]))
    for column in ("chunks", "MB sent", "of a row per slot", "MB between nodes", "ms"):
        table.add_column(column, justify="right")
    for row in rows:
        table.add_row(
            row["dispatcher"],
            str(row["chunks"]),
            f"{row['bytes_sent'] / 1e6:.2f}",
            f"{row['bytes_sent'] / max(row['bytes_at_one_row_per_slot'], 1):.3f}",
            f"{row['bytes_between_nodes'] / 1e6:.2f}",
            f"{row['seconds'] * 1e3:.1f}",
        )
    Console().print(table)
