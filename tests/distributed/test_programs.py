"""The example and the benchmark, started as users start them."""

import argparse
import contextlib
import io
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

from moe_torch.cli.bench.distributed import bench_distributed
from tests.distributed.ranks import TIMEOUT, run

ROOT = Path(__file__).parents[2]
SMALL = {"tokens": 32, "hidden_size": 16, "intermediate_size": 4, "num_experts": 8, "top_k": 4}


def resume_example(path):
    from examples import expert_parallel

    with contextlib.redirect_stdout(io.StringIO()) as output:
        expert_parallel.train(path, 22)
    return output.getvalue()


@pytest.mark.long
def test_the_example_learns_under_torchrun_and_resumes_on_more_ranks(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    example = ["examples/expert_parallel.py", tmp_path, "--steps=20", "--cpu"]
    env = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
    options = {"cwd": ROOT, "env": env, "capture_output": True, "text": True, "timeout": TIMEOUT}
    result = subprocess.run([*torchrun, *example], **options)
    assert result.returncode == 0, result.stderr
    first, last = map(float, re.findall(r"loss (\S+)", result.stdout))
    assert last < first < 1  # Doing nothing gives 1.
    output = run(4, resume_example, path=tmp_path)[0]
    assert output.startswith("resumed after step 20\nstep 22")
    assert float(re.findall(r"loss (\S+)", output)[0]) < first


def pipeline_example(path, pp, ep, steps):
    from examples import pipeline

    options = {"pp": pp, "ep": ep, "steps": steps, "save_every": 9, "dtype": "float64"}
    with (
        mock.patch.object(pipeline, "SEQUENCES", 16),
        mock.patch.object(pipeline, "CONTEXT", 8),
        contextlib.redirect_stdout(io.StringIO()) as output,
    ):
        pipeline.train(argparse.Namespace(folder=path, **options))
    return [float(loss) for loss in re.findall(r"loss (\S+)", output.getvalue())]


@pytest.mark.long
def test_the_pipeline_example_resumes_in_another_layout_at_the_unbroken_runs_loss(tmp_path):
    unbroken = run(2, pipeline_example, path=tmp_path / "whole", pp=1, ep=2, steps=3)[0]
    first = run(8, pipeline_example, path=tmp_path / "cut", pp=2, ep=2, steps=1)[0]
    rest = run(4, pipeline_example, path=tmp_path / "cut", pp=2, ep=1, steps=3)[0]
    assert first + rest == pytest.approx(unbroken, abs=1e-8)
    assert unbroken[-1] < unbroken[0]


def bench_inside_a_job():
    os.environ["LOCAL_WORLD_SIZE"] = "4"
    return bench_distributed(**SMALL, chunks=(1, 2), repeats=1)


def test_the_benchmark_uses_the_ranks_of_a_job_and_only_the_first_reports():
    first, *others = run(4, bench_inside_a_job)
    assert others == [[], [], []]
    rows = {(row["dispatcher"], row["chunks"]): row for row in json.loads(json.dumps(first))}
    assert len(rows) == 6
    assert rows["allgather", 1]["bytes_sent"] == 3 * (32 * (4 * 16 * 4 + 12 * 4) + 24)
    assert rows["alltoall", 1]["bytes_sent"] < rows["allgather", 1]["bytes_sent"]
    far = {kind: row["bytes_between_nodes"] for (kind, _), row in rows.items()}
    assert far["hierarchical"] < far["alltoall"] < far["allgather"]


def test_the_benchmark_starts_ranks_of_its_own(capsys):
    rows = bench_distributed(ranks=2, **SMALL, repeats=1)
    assert [(row["dispatcher"], row["ranks"]) for row in rows] == [
        ("alltoall", 2),
        ("allgather", 2),
    ]
    assert "MB sent" in capsys.readouterr().out


def test_the_benchmark_refuses_bad_sizes_before_it_starts_any_rank():
    for match, options in [("divide 64", {"ranks": 3}), ("top_k=65", {"top_k": 65})]:
        with pytest.raises(ValueError, match=match):
            bench_distributed(**options)
