"""Functions that test_compile.py runs in a process without the interpreter."""

import os
import tempfile
import warnings
from collections import Counter
from unittest import mock

import torch
import triton
from triton.backends.nvidia.driver import CudaDriver

from benchmarks import kernel_report as report
from benchmarks.kernel_report import SHAPES, Shape
from moe_core import Routing
from moe_torch.ops import triton_backend
from moe_torch.ops.selection import select_backend
from moe_torch.ops.triton_backend import balance, launch, router_product, support, topk


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def route(tokens, experts, k, score="softmax", groups=None):
    logits = meta(tokens, experts, dtype=torch.float32)
    bias, mask = (logits[0], meta(tokens, dtype=torch.bool)) if groups else (None, None)
    routing = Routing(*topk.top_k(logits, k, score, True, bias, groups, "top2_sum", mask))
    return logits, mask, routing


def train_router(tokens, hidden, experts, k, score="softmax", groups=None):
    x, weight = meta(tokens, hidden), meta(experts, hidden)
    logits, mask, routing = route(tokens, experts, k, score, groups)
    router_product.product(x, weight.T, mask, torch.float32)
    loss, *_, slopes = balance.measure(logits, mask, routing.indices, None, score, 0.01, 0.001)
    balance.differentiate(loss, logits, mask, slopes, score, True, True)
    saved = None if score == "softmax" else logits
    topk.differentiate(routing.weights, routing, saved, mask, experts, score, True)
    router_product.product(logits, weight, None, x.dtype)
    router_product.over_tokens(x, logits, mask, weight.dtype)


def benchmark_shapes(arch, names, candidates):
    """The resources of each variant that a layer launches."""
    calls = []
    for candidate in candidates:
        with report.recording(arch, candidate) as recorded:
            for name in names:
                shape = SHAPES[name]
                train_router(shape.tokens, shape.hidden, shape.experts, shape.k)
                report.step(shape, train=name != "decode")
        calls += recorded
    return _resources(arch, calls)


def variation(arch, tokens, kernels, candidate=0, sizes=None, tf32=False, **options):
    """The resources of these kernels, in a training step with other options."""
    torch.backends.cuda.matmul.fp32_precision = "tf32" if tf32 else "ieee"
    with report.recording(arch, candidate) as calls:
        report.step(SHAPES["fine"]._replace(tokens=tokens, **sizes or {}), **options)
    return _resources(arch, [call for call in calls if call.kernel.__name__ in kernels])


def adapter(arch, rank):
    counts, rows = meta(128, dtype=torch.int64), meta(65536, 2048)
    with report.recording(arch) as calls:
        low = triton_backend.grouped_product(rows, meta(128, rank, 2048), counts, None)
        triton_backend.grouped_product(low, meta(128, rank, 2048).mT, counts, None)
        triton_backend.grouped_outer(low, rows, counts)
    return _resources(arch, [call for call in calls if "BLOCK_K" in call.options])


def grouped_router(arch, score):
    with report.recording(arch) as calls:
        train_router(100, 256, 160, 6, score, (8, 3))
    return _resources(arch, calls)


def _resources(arch, calls):
    variants = {id(report.compile_launch(arch, call)): call for call in calls}
    return [report.resources(arch, call) for call in variants.values()]


def new_variants(experts, k, warm, later):
    """For each launch of a step, the variants that only the ``later`` token counts ask for."""

    def variants(token_counts):
        found = set()

        def note(*, key, **_):
            found.add((call.kernel.__name__, seen[call.kernel], key))
            return True  # Skips compiling.

        with mock.patch.object(triton.knobs.runtime, "jit_cache_hook", note):
            for tokens in token_counts:
                with report.recording("sm_90") as calls:
                    train_router(tokens, 2048, experts, k)
                    report.step(Shape(tokens, 2048, 768, experts, k))
                seen = Counter()
                for call in calls:
                    seen[call.kernel] += 1
                    report.compile_launch("sm_90", call, device="one that has compiled nothing")
        return found

    known = variants(warm)
    return len(known), Counter(variant[:2] for variant in variants(later) - known)


def tuning(steps):
    """Run a grouped product once a step, with a timer that favours the second candidate.

    A step is ``(rows, condition)``. Returns ``(candidates timed, warps launched)`` for each.
    """
    results, timed = [], []

    def timer(call, quantiles):
        call()
        timed.append(call)
        return [1.0 if run.call_args.kwargs["num_warps"] == 4 else 2.0] * 3

    driver = report.StandInDriver("sm_90", "sm_90")
    driver.get_benchmarker = lambda: timer
    triton.runtime.driver.set_active(driver)
    launch._winners.clear()
    with (
        tempfile.TemporaryDirectory() as cache,
        mock.patch.object(triton.JITFunction, "run") as run,
        mock.patch.object(launch, "machine", return_value=launch.Machine(90, 132)),
    ):
        for rows, condition in steps:
            timed.clear()
            if condition == "restarted":
                launch._winners.clear()
            torch.use_deterministic_algorithms(condition == "deterministic")
            variables = {"TRITON_CACHE_DIR": cache, "MOE_TORCH_TUNE": str(int(condition != "off"))}
            with (
                mock.patch.dict(os.environ, variables),
                mock.patch.object(launch, "_is_capturing", return_value=condition == "capturing"),
            ):
                counts = meta(8, dtype=torch.int64)
                triton_backend.grouped_product(meta(rows, 1024), meta(8, 512, 1024), counts, None)
            results.append((len(timed), run.call_args.kwargs["num_warps"]))
    return results


def tuned_launches():
    """What tuning times in a whole step, and what each candidate launches once it has won."""

    def summary(kernel, arguments):
        simple = (int, str, type(None))
        found = {k: v if isinstance(v, simple) else type(v).__name__ for k, v in arguments.items()}
        found |= {k: tuple(v.block_shape) for k, v in arguments.items() if hasattr(v, "padding")}
        ignored = ("grid", "warmup", *launch.COMPILER_OPTIONS)
        return kernel.__name__, frozenset(i for i in found.items() if i[0] not in ignored)

    launched = set()
    for candidate in range(report.CANDIDATES):
        with report.recording("sm_90", candidate) as calls:
            report.step(SHAPES["qwen3-32k"])
        launched |= {summary(c.kernel, c.arguments | c.options) for c in calls}

    driver = report.StandInDriver("sm_90", "sm_90")
    driver.get_benchmarker = lambda: lambda call, quantiles: (call(), [1.0] * 3)[1]
    triton.runtime.driver.set_active(driver)
    launch._winners.clear()
    with (
        tempfile.TemporaryDirectory() as cache,
        mock.patch.dict(os.environ, TRITON_CACHE_DIR=cache, MOE_TORCH_TUNE="1"),
        mock.patch.object(triton.JITFunction, "run", autospec=True) as run,
        mock.patch.object(launch, "machine", return_value=launch.Machine(90, 132)),
    ):
        report.step(SHAPES["qwen3-32k"])
    timed = {summary(c.args[0], c.kwargs) for c in run.call_args_list if len(c.args) == 1}
    return timed, {each for each in launched if "BLOCK_K" in dict(each[1])}


def obstacle(device, arch=None):
    support._driver_fault.cache_clear()
    triton.runtime.driver.set_active(report.StandInDriver("sm_90", 0))
    with mock.patch.object(launch, "machine", return_value=launch.Machine(arch, 1)):
        return triton_backend.obstacle(torch.device(device), torch.bfloat16)


def without_a_c_compiler():
    """The backend of two calls on a GPU, their warnings, and the error if Triton is demanded."""
    support._driver_fault.cache_clear()
    where = torch.device("cuda"), torch.bfloat16
    with (
        tempfile.TemporaryDirectory() as empty,
        mock.patch.dict(os.environ, {"PATH": empty, "TRITON_CACHE_DIR": empty}),
        mock.patch.object(launch, "machine", return_value=launch.Machine(90, 1)),
        mock.patch.object(CudaDriver, "is_active", return_value=True),
        mock.patch("triton.backends.nvidia.driver.libcuda_dirs", return_value=[empty]),
        warnings.catch_warnings(record=True) as caught,
    ):
        os.environ.pop("CC", None)
        warnings.simplefilter("always")
        triton.runtime.driver.set_active(None)
        backends = [select_backend("auto", *where).__name__ for _ in range(2)]
        try:
            select_backend("triton", *where)
        except ValueError as error:
            return backends, [str(warning.message) for warning in caught], str(error)
