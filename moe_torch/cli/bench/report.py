"""The benchmark's tables, and the machine that they describe."""

import importlib.metadata
import platform
import re
import statistics
from pathlib import Path
from typing import Any

import torch
from rich import box
from rich.console import Console
from rich.table import Table

from moe_torch.cli.bench.cases import DENSE, LIGER, OURS
from moe_torch.cli.bench.runs import Row
from moe_torch.ops.torch_backend import cpu


def describe_machine(device: torch.device) -> dict[str, Any]:
    machine: dict[str, Any] = {"device": platform.processor() or platform.machine()}
    if device.type == "cuda":
        machine["device"] = torch.cuda.get_device_name(device)
    elif (path := Path("/proc/cpuinfo")).exists():
        info = path.read_text()
        machine["device"] = [*re.findall(r"model name\s*: (.*)", info), machine["device"]][0]
    if device.type == "cpu":  # As torch uses it, within any limits that the environment sets.
        machine["instructions"] = torch.backends.cpu.get_cpu_capability()
        machine["bf16 instructions"] = cpu.has_instructions(torch.bfloat16)
    machine["threads"] = torch.get_num_threads()
    for package in ("torch", "triton", "transformers", "liger-kernel"):
        for found in importlib.metadata.distributions(name=package):
            machine.setdefault(package, found.version)
    return machine


def print_rows(
    rows: list[Row], training: bool, dtype: torch.dtype, device: str, console: Console
) -> None:
    """Print speed, and for training memory. ``device`` is the processor's name."""
    others = [name for name in (DENSE, LIGER) if any(name in row.seconds for row in rows)]
    title = "Forward plus backward" if training else "Inference"
    headers = [
        "ms",
        "TFLOP/s",
        *["of limit"] * training,
        "peer",
        "vs peer",
        *(f"vs {name}" for name in others),
    ]
    table = _table(f"{title} on {device}: our speed as a multiple of the other's", headers)
    for row in rows:
        time = row.seconds[OURS]
        rate = row.shape.forward_flops * (3 if training else 1) / time / 1e12
        speeds = (_ratio(row.speed(name)) for name in (row.peer, *others))
        shares = [f"{rate * 1e12 / row.limit:.2f}"] if row.limit else []
        cells = (f"{time * 1e3:.2f}", f"{rate:.3f}", *shares, row.peer or "-")
        table.add_row(*_label(row), *cells, *speeds)
    if ratios := [ratio for row in rows if (ratio := row.speed(row.peer))]:
        mean = statistics.geometric_mean(ratios)
        table.caption = f"vs peer: geometric mean {mean:.2f}x, least {min(ratios):.2f}x"
    console.print(table)
    if training:
        console.print(_backend_table(rows), _memory_table(rows, dtype))
    for name, reason in sorted({item for row in rows for item in row.skipped.items()}):
        console.print(f"Where {name} did not run: {reason}", markup=False, highlight=False)


def _backend_table(rows: list[Row]) -> Table:
    names = list(dict.fromkeys(name for row in rows for name in row.seconds if name != OURS))
    table = _table("Our speed as a multiple of each", ["max/mean load", *names])
    for row in rows:
        speeds = (_ratio(row.speed(name)) for name in names)
        table.add_row(*_label(row), f"{row.max_over_mean:.1f}", *speeds)
    return table


def _memory_table(rows: list[Row], dtype: torch.dtype) -> Table:
    headers = ["saved", "of least", "of peer's", "peak", "of peer's"]
    table = _table("MiB saved for backward, and at the peak beyond weights and gradients", headers)
    for row in rows:
        least = row.saved_bytes[OURS] / (row.shape.least_saved * dtype.itemsize)
        saved, peak = (_against_peer(row, sizes) for sizes in (row.saved_bytes, row.peak_bytes))
        table.add_row(*_label(row), saved[0], _ratio(least), saved[1], *peak)
    return table


def _against_peer(row: Row, sizes: dict[str, int]) -> tuple[str, str]:
    if OURS not in sizes:
        return "-", "-"
    theirs = sizes.get(row.peer or "", 0)
    return f"{sizes[OURS] / 2**20:.0f}", _ratio(sizes[OURS] / theirs if theirs > 0 else None)


def _table(title: str, headers: list[str]) -> Table:
    table = Table("shape", title=title, box=box.SIMPLE_HEAD, collapse_padding=True, pad_edge=False)
    for header in ("tokens", "routing", *headers):
        table.add_column(header, justify="right")
    return table


def _label(row: Row) -> tuple[str, str, str]:
    return row.shape.name, str(row.shape.tokens), row.routing


def _ratio(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}x"
