"""Compile the Triton kernels without a GPU, and print their resources and a step's traffic.

The backend runs on meta tensors with its launches recorded, so each kernel is specialised just as
it would be on that GPU. Run it without TRITON_INTERPRET:

    python benchmarks/kernel_report.py --arch sm_90 --candidates

A tile is rows by columns by terms a step. "Buffers" counts the steps that are loaded ahead or in
use. Registers and spilled bytes are for each thread. Traffic is counted from each launch's
arguments under even load: "cached" reads a gathered token once, and "uncached" once for each slot.
Most of its excess over the least is the experts' output rows, which are written and then summed.
That is the price of a sum without atomics.
"""

import argparse
import contextlib
import dataclasses
import itertools
import math
import os
import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from moe_torch.formats.packed import FORMATS
from moe_torch.layers.experts.quantize import pack_stack
from moe_torch.ops import triton_backend
from moe_torch.ops.activations import nonlinearity_of
from moe_torch.ops.backend import Gradients, Operands
from moe_torch.ops.projection import Projection, ProjectionGradients
from moe_torch.ops.triton_backend import launch
from moe_torch.ops.triton_backend.settings import Machine


class Architecture(NamedTuple):
    target: GPUTarget
    processors: int
    shared_kib: int  # The most for one program.


ARCHITECTURES = {
    "sm_80": Architecture(GPUTarget("cuda", 80, 32), 108, 163),
    "sm_90": Architecture(GPUTarget("cuda", 90, 32), 132, 227),
    "sm_100": Architecture(GPUTarget("cuda", 100, 32), 148, 227),
    "sm_120": Architecture(GPUTarget("cuda", 120, 32), 170, 99),
    "gfx942": Architecture(GPUTarget("hip", "gfx942", 64), 304, 64),
}


CANDIDATES = 5


class Shape(NamedTuple):
    tokens: int
    hidden: int
    width: int
    experts: int
    k: int


SHAPES = {
    "fine": Shape(24576, 1536, 256, 128, 8),
    "qwen3-8k": Shape(8192, 2048, 768, 128, 8),
    "qwen3-32k": Shape(32768, 2048, 768, 128, 8),
    "coarse": Shape(32768, 4096, 2048, 64, 4),
    "decode": Shape(1, 2048, 768, 128, 8),
}


class Launch(NamedTuple):
    kernel: Any
    programs: int
    args: tuple
    options: dict

    @property
    def arguments(self):
        return dict(zip(self.kernel.arg_names, self.args, strict=False))


class Resources(NamedTuple):
    kernel: str
    tile: str
    product: str  # The tensor-core instruction, or "".
    buffers: int  # Steps in the pipeline of asynchronous loads; 0 without one.
    shared_kib: float
    registers: int
    spilled: int  # Bytes for each thread.
    # On sm_90: the main loop's cycles of issuing instructions for each cycle of the tensor cores,
    # and whether it goes on while a product runs.
    issue: float | None = None
    overlaps: bool | None = None


class StandInDriver:
    """Stands in for a GPU's driver, as far as compiling needs one."""

    def __init__(self, arch, device):
        self.arch, self.device = arch, device

    def get_current_target(self):
        return ARCHITECTURES[self.arch].target

    def get_current_device(self):
        return self.device  # Triton keeps its compiled kernels apart by this.

    def get_current_stream(self, device):
        return None


def only(plan, tile):
    """A plan that takes this tile, whatever tuning would choose."""
    return dataclasses.replace(plan, tiles=(tile,), tuning=None)


@contextlib.contextmanager
def recording(arch, candidate=0):
    """Yield a list that gains each launch in place of running it, with this tuning candidate."""
    launches = []
    target, processors, _ = ARCHITECTURES[arch]
    run_tiled = launch.run_tiled

    def record(kernel, programs, *args, **options):
        if programs:
            launches.append(Launch(kernel, programs, args, options))

    def pick(plan, bind):
        run_tiled(only(plan, plan.tiles[min(candidate, len(plan.tiles) - 1)]), bind)

    machine = Machine(target.arch, processors)
    with mock.patch.multiple(launch, run=record, run_tiled=pick, machine=lambda device: machine):
        yield launches


def step(
    shape,
    dtype=torch.bfloat16,
    *,
    train=True,
    bias=False,
    transposed=False,
    rank=0,
    format=None,
    fp8=False,
    **activation,
):
    """Run the experts on meta tensors: forward, and with ``train`` backward too."""
    tokens, hidden, width, count, k = shape
    defaults = {"activation": "silu", "gated": True, "interleaved": False, "dropout": 0.0}
    nonlinearity = nonlinearity_of(**(defaults | activation))
    columns = 2 * width if nonlinearity.gated else width

    def empty(*size, dtype=dtype):
        return torch.empty(size, dtype=dtype, device="meta")

    def stack(rows, depth):
        if format is not None:
            return pack_stack(empty(count, rows, depth), format)
        return empty(count, depth, rows).mT if transposed else empty(count, rows, depth)

    def projection(rows, depth):
        lora = (empty(count, rank, depth), empty(count, rows, rank), 2.0) if rank else ()
        return Projection(stack(rows, depth), empty(count, rows) if bias else None, *lora)

    def gradients(p):
        trained = (None, None, p.lora_a, p.lora_b) if rank or format else p[:4]
        return ProjectionGradients(*(t if t is None else torch.empty_like(t) for t in trained))

    up, down = projection(columns, hidden), projection(hidden, width)
    x, weights = empty(tokens, hidden), empty(tokens, k, dtype=torch.float32)
    seed = empty(dtype=torch.int64) if nonlinearity.dropout else None
    operands = Operands(x, weights, up, down, nonlinearity, seed, fp8)
    y, saved = triton_backend.mlp_forward(operands, weights.long(), tokens * k, train)
    if train:
        out = Gradients(*map(torch.empty_like, (x, weights)), gradients(up), gradients(down))
        triton_backend.mlp_backward(y, operands, saved, out)


def compile_launch(arch, call, device=None):
    """Compile a recorded launch. Triton returns the same object for the same variant."""
    triton.runtime.driver.set_active(StandInDriver(arch, device or arch))
    options = call.options | launch.COMPILER_OPTIONS
    return call.kernel.warmup(*call.args, grid=(call.programs,), **options)


def resources(arch, call):
    compiled = compile_launch(arch, call)
    if "cubin" in compiled.asm:
        code, usage = compiled.asm["ptx"], _dump(compiled, "-res-usage")
        registers, spilled = re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()
    else:
        code = compiled.asm["amdgcn"]
        registers = re.search(r"\.vgpr_count:\s+(\d+)", code)[1]
        spilled = re.search(r"\.private_segment_fixed_size:\s+(\d+)", code)[1]
    product = re.search(r"tcgen05\.mma|wgmma|mma\.sync|v_mfma", code)
    blocks = [call.options[key] for key in ("BLOCK_M", "BLOCK_N", "BLOCK_K") if key in call.options]
    notes = [f"{compiled.metadata.num_warps} warps"]
    notes += ["persistent"] * bool(call.options.get("PERSISTENT"))
    notes += ["descriptors"] * ("cp.async.bulk.tensor" in code)
    notes += ["pairs"] * bool(call.options.get("PAIRS"))
    notes += ["scratch"] * bool(call.options.get("GROUP"))
    has_loop = product and product[0] == "wgmma" and "BLOCK_K" in call.options
    in_fp8 = re.search(r"mma\S*\.e4m3\.e4m3|tcgen05\.mma\S*kind::f8f6f4", code)
    return Resources(
        call.kernel.__name__,
        ", ".join(["x".join(map(str, blocks)), *notes]) if product else "",
        product[0] + " FP8" * bool(in_fp8) if product else "",
        _buffers(compiled.asm["ttgir"], code),
        compiled.metadata.shared / 1024,
        int(registers),
        int(spilled),
        *(_main_loop(compiled, math.prod(blocks)) if has_loop and not in_fp8 else ()),
    )


def _dump(compiled, flag):
    tool = Path(triton.knobs.nvidia.cuobjdump.path)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        variables = os.environ | {"PATH": str(tool.parent)}  # It runs nvdisasm, which lies there.
        options = {"capture_output": True, "text": True, "check": True, "env": variables}
        return subprocess.run([tool, flag, file.name], **options).stdout


def _main_loop(compiled, work):
    """The main loop is the longest backward branch around a product, of ``work`` multiplications.

    A processor's tensor cores do 2,048 of those in a cycle, and it issues 4 warps' instructions.
    """
    found = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", _dump(compiled, "-sass"))
    code, loops = [(int(address, 16), text) for address, text in found], []
    for end, text in code:
        if (branch := re.search(r"BRA.*0x([0-9a-f]+)", text)) and int(branch[1], 16) < end:
            loops.append([text for at, text in code if int(branch[1], 16) <= at <= end])
    body = max((loop for loop in loops if any("HGMMA" in t for t in loop)), key=len, default=None)
    if body is None:
        return None, None
    issue = len(body) * compiled.metadata.num_warps / 4 / (work / 2048)
    return issue, not any(re.search(r"WARPGROUP\.DEPBAR\.LE gsb0, 0x0\b", text) for text in body)


def packed_loops(
    arch,
    format,
    candidate,
):
    """The resources of the four products of a step over packed weights, or dense ones for None."""
    with recording(arch, candidate) as calls:
        step(SHAPES["qwen3-8k"], format=format)
    # A step through scratch launches each product once for each group of experts.
    products = {(c.kernel, c.args[12:14]): c for c in calls if "PAIRS" in c.options}
    return [resources(arch, call) for call in products.values()]


def _buffers(ir, code):
    """Both factors must be loaded ahead, into a ring of buffers each."""
    rings = re.findall(
        r"local_alloc.*memdesc<(\d+)x(?:\d+x)+\d\d+x(?:b?f\d\d|i8|i16|f8\w+),.*mutable", ir
    )
    if len(rings) < 2:
        return 0
    depth = sorted(map(int, rings))[-2]  # A descriptor's stores have a buffer too.
    if "v_mfma" in code:  # gfx942 has no asynchronous copy. One more step waits in registers.
        return depth + 1 if "global_load_dwordx4" in code or "buffer_load_dwordx4" in code else 0
    return depth if re.search(r"cp\.async\.cg.*0x10", code) else 0


def traffic(shape, launches):
    """Bytes of a step under even load: with gathered rows read once, and read once a slot."""
    once = again = 0
    for call in launches:
        tensors = {name: t for name, t in call.arguments.items() if torch.is_tensor(t)}
        tensors.pop("tail", None)  # Another name of a result.
        if call.kernel.__name__ == "add_pieces":
            continue
        if call.kernel.__name__ == "outer":
            del tensors["partials"]  # Even load cuts no expert.
        for name, tensor in tensors.items():
            once += (
                tensor.nbytes // shape.experts * _busy(shape) if name == "weight" else tensor.nbytes
            )
        if "BLOCK_K" in call.options and any(name.endswith("tokens") for name in tensors):
            again += 2 * (shape.k - 1) * shape.tokens * shape.hidden
    return once, once + again


def least_traffic(shape, train):
    """The bytes of inputs, results and the saved first projection, each once in each pass."""
    activations, weights = (
        shape.tokens * shape.hidden,
        3 * _busy(shape) * shape.hidden * shape.width,
    )
    h = 2 * shape.tokens * shape.k * shape.width
    return 2 * (5 * activations + 3 * weights + 2 * h if train else 2 * activations + weights)


def _busy(shape):
    return min(shape.experts, shape.tokens * shape.k)


def print_table(header, rows):
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |")
    print()


def print_packed_loops(candidates):
    print("On sm_90 at qwen3-8k: cycles of issuing for each cycle of the tensor cores\n")
    rows = []
    for format, candidate in [(None, 0), *itertools.product(FORMATS, candidates)]:
        loops = packed_loops("sm_90", format, candidate)
        cells = [f"{loop.issue:.2f}{'' if loop.overlaps else ', waits'}" for loop in loops]
        worst = (max(getattr(v, name) for v in loops) for name in ("registers", "spilled"))
        rows.append((format or "bf16", loops[0].tile, *cells, *worst))
    products = ("Up", "Down", "Down, backward", "Up, backward")
    print_table(("Weights", "Tile", *products, "Registers", "Spills"), rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--arch", nargs="+", choices=ARCHITECTURES, default=list(ARCHITECTURES))
    parser.add_argument("--shape", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--candidates", action="store_true", help="add the tiles that tuning tries")
    parser.add_argument("--packed", action="store_true", help="only the loops over packed weights")
    args = parser.parse_args()
    if launch.INTERPRETED:
        parser.error("TRITON_INTERPRET is set, so nothing would be compiled; unset it")

    def launches(arch, name, candidate=0, fp8=False):
        with recording(arch, candidate) as calls:
            step(SHAPES[name], train=name != "decode", fp8=fp8)
        return calls

    print(f"Triton {triton.__version__}, bf16, gated SiLU\n")
    if args.packed:
        return print_packed_loops(range(CANDIDATES - 1 if args.candidates else 2))
    found = {}
    for arch, candidate, name in itertools.product(
        args.arch, range(CANDIDATES if args.candidates else 1), args.shape
    ):
        calls = launches(arch, name, candidate)
        if arch in ("sm_90", "sm_100") and name == "qwen3-32k" and not candidate:
            calls += launches(arch, name, fp8=True)
        for call in calls:
            variant = resources(arch, call)
            found.setdefault((arch, *variant[:4]), []).append(variant[4:7])
    rows = [(*key, *map(round, map(max, zip(*sizes, strict=True)))) for key, sizes in found.items()]
    header = ("GPU", "Kernel", "Tile", "Product", "Buffers", "Shared KiB", "Registers", "Spills")
    print_table(header, [row for row in rows if row[3]])
    print_table((*header[:2], *header[5:]), [(*row[:2], *row[5:]) for row in rows if not row[3]])

    rows = []
    for name in args.shape:
        calls, shape = launches("sm_90", name), SHAPES[name]
        sizes = (*traffic(shape, calls), least_traffic(shape, name != "decode"))
        rows.append((name, len(calls), *(f"{size / 1e6:,.0f}" for size in sizes)))
    print_table(("Shape", "Launches", "MB, cached", "MB, uncached", "Least MB"), rows)


if __name__ == "__main__":
    main()
