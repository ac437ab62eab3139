"""Functions that test_compile.py runs in a process without the interpreter."""

import contextlib
import os
import tempfile
import threading
import warnings
from collections import Counter
from unittest import mock

import torch
import triton
from triton.backends.nvidia.driver import CudaDriver

from benchmarks import kernel_report as report
from benchmarks.kernel_report import SHAPES, Shape
from moe_core import Routing
from moe_torch.kernels import projections
from moe_torch.ops import triton_backend
from moe_torch.ops.selection import select_backend
from moe_torch.ops.triton_backend import (
    balance,
    launch,
    product_plans,
    router_product,
    support,
    topk,
    weight_gradients,
)
from moe_torch.ops.triton_backend import tuning as search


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


@contextlib.contextmanager
def _tuning(timer):
    """Launches and compilations are recorded and not run, with a new cache. Yields the record."""
    driver = report.StandInDriver("sm_90", "sm_90")
    driver.get_benchmarker = lambda: timer
    triton.runtime.driver.set_active(driver)
    _restart()
    with (
        tempfile.TemporaryDirectory() as cache,
        mock.patch.dict(os.environ, TRITON_CACHE_DIR=cache, MOE_TORCH_TUNE="1"),
        mock.patch.object(triton.JITFunction, "run", autospec=True) as run,
        mock.patch.object(launch, "machine", return_value=launch.Machine(90, 132)),
    ):
        yield run
    _restart()


def _restart():
    product_plans.plan_product.cache_clear()
    weight_gradients._plan_outer.cache_clear()


def _product(rows):
    counts = meta(8, dtype=torch.int64)
    triton_backend.grouped_product(meta(rows, 1024), meta(8, 512, 1024), counts, None)


def tuning(steps):
    """Run a grouped product once a step, with a timer that favours the second candidate.

    A step is ``(rows, condition)``. Returns ``(candidates timed, warps launched)`` for each, and
    the messages.
    """
    results, timed = [], []

    def timer(call, **_):
        call()
        timed.append(call)
        return 1.0 if len(timed) == 2 else 2.0

    with _tuning(timer) as run, mock.patch.object(search._LOG, "warning") as say:
        for rows, condition in steps:
            timed.clear()
            if condition == "restarted":
                _restart()
            torch.use_deterministic_algorithms(condition == "deterministic")
            with (
                mock.patch.dict(os.environ, MOE_TORCH_TUNE=str(int(condition != "off"))),
                mock.patch.object(search, "is_capturing", return_value=condition == "capturing"),
            ):
                _product(rows)
            results.append((len(timed), run.call_args.kwargs["num_warps"]))
    return results, [call.args[0] % call.args[1:] for call in say.call_args_list]


def tuning_on_a_rank():
    """The candidates that each step timed: two while the compiler is stuck, and then two more."""
    timed, free, counts = [], threading.Event(), []
    with (
        _tuning(lambda call, **_: (timed.append(call), 1.0)[1]) as run,
        mock.patch.object(search, "_has_peers", return_value=True),
    ):
        run.side_effect = lambda *args, warmup, **options: warmup and free.wait(60)
        for step in range(4):
            if step == 2:
                free.set()
                for thread in (t for t in threading.enumerate() if "ThreadPool" in t.name):
                    thread.join(60)
            _product(8000)
            counts.append(len(timed))
    return counts


def compiled_by_tuning():
    """With the real compiler: the variants that tuning compiled, and those that timing added."""
    kernel, sizes = projections.product, []
    driver = report.StandInDriver("sm_90", "a device of its own")
    triton.runtime.driver.set_active(driver)

    def timer(call, **_):
        sizes.append(len(kernel.device_caches[driver.device][0]))
        call()
        return 1.0

    def warm(kernel, programs, *args, **options):
        kernel.warmup(*args, grid=(1,), **options, **launch.COMPILER_OPTIONS)

    driver.get_benchmarker = lambda: timer
    _restart()
    with (
        mock.patch.multiple(launch, run=warm, machine=lambda _: launch.Machine(90, 132)),
        mock.patch.object(search.Tuning, "_stored", return_value=None),
        mock.patch.object(search.Tuning, "_cache"),
    ):
        _product(8000)
    _restart()
    return sizes[0], len(kernel.device_caches[driver.device][0]) - sizes[0]


def tuned_launches(format):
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
            report.step(SHAPES["qwen3-32k"], format=format)
        launched |= {summary(c.kernel, c.arguments | c.options) for c in calls}

    timed = set()

    def timer(call, **_):
        run.reset_mock()
        call()
        for (kernel, *args), options in run.call_args_list:
            timed.add(summary(kernel, dict(zip(kernel.arg_names, args, strict=False)) | options))
        return 1.0

    with _tuning(timer) as run:
        report.step(SHAPES["qwen3-32k"], format=format)
    return timed, {each for each in launched if {"BLOCK_K", "INS"} & dict(each[1]).keys()}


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
