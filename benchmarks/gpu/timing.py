"""Timing on a GPU. On a CPU, which only rehearses the run, the same calls are made."""

import contextlib
import time
from functools import partial
from unittest import mock

import torch

from moe_torch.cli.bench import measure
from moe_torch.ops.triton_backend import launch, tuning


class Bench:
    """Where the cases run and report. While it only ``warms`` caches, it times nothing."""

    def __init__(self, say, tiny, warms):
        self.tiny, self.warms, self._say = tiny, warms, say
        self.device = torch.device("cpu" if tiny else "cuda")
        self.dtype = torch.bfloat16
        self.faults = []

    def table(self, title, header, rows):
        lines = [
            "| " + " | ".join(map(str, row)) + " |"
            for row in (header, ["---"] * len(header), *rows)
        ]
        if not self.warms:
            self._say(f"{title}\n\n" + "\n".join(lines))

    @contextlib.contextmanager
    def trying(self, name):
        """A contender fails its case only at the end, when the others have their figures."""
        try:
            yield
        except Exception as error:
            error.add_note(f"It was {name} that failed.")
            self.faults.append(error)

    def milliseconds(self, functions, seconds=0.06, rounds=5):
        """Medians. The functions take turns, each in a burst that keeps the device busy."""
        for function in () if self.tiny else functions.values():
            function()  # It compiles and tunes.
        if self.warms:
            return dict.fromkeys(functions, 1.0)
        once = {name: measure.timed(f, self.device)[0] for name, f in functions.items()}
        if self.tiny:
            seconds, rounds = 0, 1
        calls = {name: max(1, min(200, int(seconds / once[name]))) for name in functions}
        bursts = {name: partial(_repeat, f, calls[name]) for name, f in functions.items()}
        times = measure.interleaved(bursts, rounds, self.device)
        return {name: 1e3 * times[name] / calls[name] for name in functions}

    def host_microseconds(self, function, calls=50):
        """Until the last launch is queued, with no wait for the device."""
        calls = 1 if self.tiny or self.warms else calls
        measure.timed(function, self.device)
        start = time.perf_counter()
        _repeat(function, calls)
        return 1e6 * (time.perf_counter() - start) / calls

    def peak_mib(self, function):
        return 0 if self.warms else (measure.peak_bytes(function, self.device) or 0) >> 20

    def kernels(self, function):
        """Each kernel of one call, in order: its name, its microseconds, and for ours its tile."""
        if self.warms:
            return []
        tiles, run_tiled, run = {}, launch.run_tiled, launch.run
        chosen = [""]

        def note_tile(plan, bind):
            chosen.append(str((plan.tuning and plan.tuning.winner) or plan.tiles[0]))
            run_tiled(plan, bind)
            chosen.pop()

        def note_launch(kernel, programs, *args, **options):
            tiles.setdefault(kernel.__name__, []).extend([chosen[-1]] * bool(programs))
            with (
                torch.profiler.record_function(kernel.__name__)
                if self.tiny
                else contextlib.nullcontext()
            ):
                run(kernel, programs, *args, **options)

        kind = self.device.type.upper()
        with (
            mock.patch.multiple(launch, run_tiled=note_tile, run=note_launch),
            torch.profiler.profile(
                activities=[getattr(torch.profiler.ProfilerActivity, kind)]
            ) as profile,
        ):
            measure.timed(function, self.device)
        events = [e for e in profile.events() if e.device_type.name == kind]
        events = [e for e in events if (e.name in tiles if self.tiny else not e.is_user_annotation)]
        return [
            (e.name[:60], round(e.time_range.elapsed_us(), 1), (tiles.get(e.name) or [""]).pop(0))
            for e in sorted(events, key=lambda event: event.time_range.start)
        ]

    def graphed(self, function):
        if self.tiny:
            return function
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            _repeat(function, 2)
        torch.cuda.current_stream().wait_stream(stream)
        with torch.cuda.graph(graph, stream=stream):
            function()
        return graph.replay


def measured(case, arguments, tiny, warms, say):
    """Run a case that takes a ``Bench``. Times from a GPU that others share must choose no tile."""
    if tiny:
        import tests.conftest  # noqa: F401  It mends the interpreter's bf16 and FP8.
    bench = Bench(say, tiny, warms)
    untimed = mock.patch.object(tuning, "_milliseconds", return_value=0.0)
    unsaved = mock.patch.object(
        tuning, "get_cache_manager", **{"return_value.get_file.return_value": None}
    )
    with contextlib.ExitStack() as stack:
        for patch in (untimed, unsaved) if warms else ():
            stack.enter_context(patch)
        torch.manual_seed(0)
        case(bench, *arguments)
    if not tiny:
        torch.cuda.empty_cache()
    if bench.faults:
        raise ExceptionGroup("some contenders failed", bench.faults)


def check_close(name, actual, expected, tolerance=0.05):
    """Return the median error of a token, as a peer's 16-bit logits send a few tokens elsewhere."""
    actual, expected = (t.detach().float().flatten(0, -2) for t in (actual, expected))
    error = float(((actual - expected).norm(dim=1) / expected.norm(dim=1)).median())
    if not error <= tolerance:
        raise ValueError(f"{name} differs by {error:.3f} of a token's norm")
    return error


def _repeat(function, calls):
    for _ in range(calls):
        function()
