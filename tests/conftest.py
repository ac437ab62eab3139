"""Where tests run: the devices of this machine, and the backends on each."""

import gc
import importlib.util
import os
from collections import Counter
from typing import NamedTuple

import pytest
import torch


class Target(NamedTuple):
    backend: str
    device: str


DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
TARGETS = [Target("torch", device) for device in DEVICES]
HAS_FP8 = (
    "cuda" in DEVICES and not torch.version.hip and torch.cuda.get_device_capability() >= (8, 9)
)

if importlib.util.find_spec("triton") is not None:
    TARGETS.append(Target("triton", DEVICES[-1]))
    if "cuda" not in DEVICES:
        os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this as it is imported.
        from tests.kernels import interpreter

        interpreter.mend()
# Without the interpreter, which is slow.
ON_HARDWARE = [target for target in TARGETS if target != ("triton", "cpu")]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    seen = Counter()
    # A GPU is rare, so there every case runs.
    for item in items if "cuda" not in DEVICES else ():
        if (sampled := item.get_closest_marker("sampled")) and not item.get_closest_marker("long"):
            if seen[item.function] % sampled.args[0]:
                item.add_marker(pytest.mark.long)
            seen[item.function] += 1


def pytest_collection_finish():
    # Every full collection would otherwise walk the millions of objects that the imports made.
    gc.collect()
    gc.freeze()
    gc.set_threshold(50_000)  # Tracing makes many objects that live on.


def pytest_unconfigure():
    gc.unfreeze()


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param


@pytest.fixture(params=TARGETS, ids="-".join)
def target(request):
    """A ``(backend, device)`` pair. Without a GPU, Triton runs in its interpreter."""
    return request.param
