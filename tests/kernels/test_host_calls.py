"""The Python calls around a layer's kernels, which decide a small step's time on a GPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

MOST = {"training": 800, "checkpointed": 1700, "packed with LoRA": 1100, "decoding": 250}
# Without the interpreter's own calls, but with the router's kernels and tuning, as on a GPU.
MOST_WITH_A_STUB = {"training": 600, "checkpointed": 1400, "packed with LoRA": 750, "decoding": 170}


@pytest.mark.parametrize(
    ("interpret", "most"),
    [pytest.param("1", MOST, marks=pytest.mark.long), ("0", MOST_WITH_A_STUB)],
)
def test_a_step_makes_few_calls(interpret, most):
    command = [sys.executable, "-m", "benchmarks.host_calls"]
    environment = os.environ | {"TRITON_INTERPRET": interpret, "CUDA_VISIBLE_DEVICES": ""}
    options = {"cwd": Path(__file__).parents[2], "capture_output": True, "text": True}
    result = subprocess.run(command, env=environment, timeout=300, **options)
    assert result.returncode == 0, result.stderr
    calls = json.loads(result.stdout)["calls"]
    assert calls.keys() == most.keys()
    assert {name: count for name, count in calls.items() if not 100 < count <= most[name]} == {}
