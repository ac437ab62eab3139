"""Find every fault on a GPU and record every figure, in one run of under nine minutes.

    python -m benchmarks.gpu           # or make gpu
    python -m benchmarks.gpu --tiny    # the same at tiny sizes on a CPU, whose figures mean nothing

First all cases compile side by side, then they are timed one after another, and then the tests run
side by side. Each phase has a share of the time, and the most telling cases come first in it.

``make gpu FLAGS="--only LoRA --minutes 4"`` chooses cases by their titles, and ``FLAGS=--tiny``
rehearses on a CPU.
"""

import argparse
import os
import re
import sys
import time
from functools import partial
from pathlib import Path

from benchmarks.gpu.runner import Case, Report, run_cases

# The shares of the time by which the three phases end.
_ENDS = (0.28, 0.68, 1.0)
_FORMATS = ("int4", "mxfp4", "nvfp4", "int8", "fp8")
_SHARED_GPU = "tests/distributed/test_gpu.py::test_ranks_that_share_a_device_equal_one_process"


def plan(tiny):
    """The cases of the three phases."""
    from benchmarks.gpu import faults, layers, models
    from benchmarks.gpu.timing import measured
    from moe_torch.cli.bench.cases import DENSE, SHAPES

    fine, qwen3, _, coarse = SHAPES["cuda"]
    shapes = [qwen3, fine, *(qwen3._replace(tokens=n) for n in (2048, 512, 32768)), coarse]
    lora_shapes, peers = [qwen3, qwen3._replace(tokens=2048)], layers.installed_peers()
    if tiny:  # Every shape would be the same one.
        shapes, lora_shapes = shapes[:1], lora_shapes[:1]

    def of(shape):
        return f"{shape.name} at {shape.tokens} tokens"

    training = [(f"Training {of(s)}", layers.training, s, (layers.PEER, DENSE)) for s in shapes]
    beside = [(f"{of(s)} beside {p}", layers.training, s, (p,)) for s in shapes for p in peers]
    adapters = [(f"LoRA on {of(s)}", layers.adapters, s, _FORMATS) for s in lora_shapes]
    figures = [
        *training[:2],
        *beside[: 2 * len(peers)],
        ("Decoding", layers.decoding, qwen3, _FORMATS),
        adapters[0],
        ("The host", layers.host),
        *training[2:],
        ("Training a model", models.training),
        ("PEFT's LoRA on a model", models.lora),
        ("Generating", models.generation),
        ("FP8", layers.training, qwen3, ("fp8",)),
        *adapters[1:],
        *beside[2 * len(peers) :],
    ]

    def cases(rows, warms, seconds):
        return [
            Case(
                "Compiling: " * warms + title,
                partial(measured, run, arguments, tiny, warms),
                seconds,
            )
            for title, run, *arguments in rows
        ]

    # Packed experts have the most variants, so each format compiles in a process of its own.
    split = [
        (f"{title}, {format}", run, shape, (format,))
        for title, run, shape, _ in [*adapters, ("Decoding", layers.decoding, qwen3, ())]
        for format in _FORMATS
    ]
    whole = [row for row in figures if _FORMATS not in row]
    warming = cases(training[:1] if tiny else [*whole[:2], *split, *whole[2:]], True, 200)
    types = ["bfloat16", "float32", "float16"][: 1 if tiny else 3]
    flags = ["--backend", "torch" if tiny else "triton", "--repeats", "1" if tiny else "10"]
    checks = [
        Case(f"Check in {t}", partial(faults.check, [*flags, "--dtype", t]), 200) for t in types
    ]
    timing = cases(figures, False, 200 if tiny else 60)
    first = cases([("The first step", layers.first_step, qwen3)], False, 120)[0]

    def tests(title, parts, *arguments):
        return [
            Case(
                f"{title}, {part + 1} of {parts}",
                partial(faults.tests, arguments, part, parts),
                300,
                True,
            )
            for part in range(parts)
        ]

    backend, every = "gloo" if tiny else "nccl", ("-m", "not pretrained")
    testing = [
        case
        for size in (2, 4)
        for case in tests(
            f"{backend} on {size} ranks", 1, f"{_SHARED_GPU}[{backend}-{size}]", *every
        )
    ]
    if not tiny:
        testing += tests("The GPU's tests", 8, "tests/gpu", "tests/kernels/test_packed.py")
        testing += tests(
            "One rank", 1, "tests/distributed/test_gpu.py", "-k", "not share_a_device and not gloo"
        )
        others = (
            "tests/kernels",
            "tests/ops",
            "tests/layers",
            "--ignore",
            "tests/kernels/test_compile.py",
        )
        testing += tests(
            "The other tests",
            6,
            *others,
            "-k",
            "(cuda or kernels) and not (kernels and test_packed)",
        )
    return [*checks, *warming], [*timing, first._replace(alone=True)], testing


def main(argv=None):
    start = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tiny", action="store_true", help="rehearse on a CPU")
    parser.add_argument("--report", type=Path, default=Path("build/gpu.md"))
    parser.add_argument("--minutes", type=float, default=8.7, help="what is left then does not run")
    parser.add_argument("--only", default="", metavar="PATTERN", help="of the cases' titles")
    args = parser.parse_args(argv)
    if not Path("tests/conftest.py").is_file():
        parser.error("run it from the root of a checkout")
    # The workers inherit these. Sixteen pools of compilers, or of threads, would swamp the machine.
    os.environ.update(TRITON_INTERPRET=str(int(args.tiny)), OMP_NUM_THREADS="1")
    os.environ.update(TORCHINDUCTOR_COMPILE_THREADS="1")
    import torch

    if not (args.tiny or torch.cuda.is_available()):
        parser.error("torch sees no GPU; --tiny rehearses the run without one")
    phases = [[c for c in phase if re.search(args.only, c.title)] for phase in plan(args.tiny)]
    if not any(phases):
        parser.error(f"--only {args.only} matches the title of no case")
    report, cores = Report(args.report), min(os.cpu_count() or 1, 16)
    for cases, lanes, share in zip(phases, (cores, 1, cores), _ENDS, strict=True):
        run_cases(cases, report, lanes, start + 60 * args.minutes * share)
    # What did not compile in time only made its own case slower.
    outcomes = {
        title: outcome
        for title, outcome in report.outcomes.items()
        if not (title.startswith("Compiling") and outcome in ("not run", "out of time"))
    }
    faults = [f"- {title}: {outcome}" for title, outcome in outcomes.items() if outcome != "passed"]
    report.add(
        "Summary",
        "\n".join([f"{len(outcomes) - len(faults)} of {len(outcomes)} cases passed.", *faults]),
    )
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main())
