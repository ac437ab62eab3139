"""The Python calls around a layer's kernels, which decide a small step's time on a GPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

# The interpreter's own calls, which change with each Triton, are left out.
MOST = {"training": 500, "checkpointed": 1265, "packed with LoRA": 605, "decoding": 142}
# With the router's kernels and tuning, as on a GPU.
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
