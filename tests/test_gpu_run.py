"""``make gpu``, rehearsed on a CPU so that no time on a GPU is spent on a typing error."""

import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest

from benchmarks.gpu.runner import Case, Report, run_cases

ROOT = Path(__file__).parents[1]


def test_the_whole_run_passes_at_tiny_sizes(tmp_path):
    for package in ("triton", "peft"):
        pytest.importorskip(package)
    flags = f"FLAGS=--tiny --minutes 30 --report {tmp_path / 'gpu.md'}"
    command = ["make", "gpu", f"PYTHON={sys.executable}", flags]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=550)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-2000:]
    report = (tmp_path / "gpu.md").read_text()
    for words in (
        "| grouped_mm |",
        "| project_and_activate |",
        "paired",
        "gloo on 4 ranks",
        "accelerate_lora",
    ):
        assert words in report


def test_the_real_plan_names_only_tests_that_exist():
    pytest.importorskip("triton")
    pytest.importorskip("transformers")
    from benchmarks.gpu.__main__ import plan

    phases = plan(tiny=False)
    titles = [case.title for phase in phases for case in phase]
    assert len(set(titles)) == len(titles)
    assert sum(title.startswith("Training") and "tokens" in title for title in titles) == 6
    paths = {
        word.partition("::")[0] for case in phases[2] for word in case.run.args[0] if "/" in word
    }
    assert all((ROOT / path).exists() for path in paths)


def test_a_case_that_fails_crashes_or_hangs_costs_only_itself(tmp_path, monkeypatch):
    (tmp_path / "some_cases.py").write_text(
        "import os, subprocess, time\n"
        "def run(kind, say):\n"
        "    say(f'before {kind}')\n"
        "    if kind == 'hangs': say(str(subprocess.Popen(['sleep', '600']).pid))\n"
        "    if kind == 'hangs': time.sleep(600)\n"
        "    if kind == 'crashes': os._exit(3)\n"
        "    if kind == 'fails': raise ValueError('the cause')\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    from some_cases import run

    kinds = ("passes", "hangs", "fails", "crashes", "passes again")
    report = Report(tmp_path / "report.md")
    cases = [Case(kind, partial(run, kind), 3 if kind == "hangs" else 200) for kind in kinds]
    run_cases(cases, report, 1, time.monotonic() + 500)
    run_cases([Case("late", None, 1)], report, 1, 0)
    assert list(report.outcomes.values()) == [
        "passed",
        "hung",
        "failed",
        "crashed",
        "passed",
        "not run",
    ]
    text = report.path.read_text()
    assert all(
        words in text for words in (*(f"before {k}" for k in kinds), "the cause", "exit code 3")
    )
    child = Path("/proc", next(line for line in text.splitlines() if line.isdigit()), "stat")
    assert not child.exists() or child.read_text().split()[2] == "Z"
