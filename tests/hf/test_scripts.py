"""The LoRA example and the benchmarks, on a tiny local model."""

import runpy
import sys
from pathlib import Path

import pytest

from tests.hf.folders.samples import small
from tests.hf.models import save_with_tokenizer

ROOT = Path(__file__).parents[2]


@pytest.fixture
def folder(tmp_path):
    return save_with_tokenizer(small("granitemoe"), tmp_path / "model")


@pytest.mark.parametrize("packing", [[], ["--quantize", "int4"]])
def test_the_example_lowers_the_loss_and_stock_transformers_agrees(packing, folder, tmp_path):
    text = tmp_path / "text.txt"
    text.write_text("the quick brown fox jumps over the lazy dog " * 8)
    main = runpy.run_path(str(ROOT / "examples" / "finetune_lora.py"))["main"]
    flags = ["--model", folder, "--context", "32", "--lr", "0.02", "--device", "cpu", *packing]
    before, after, merged = main([str(text), str(tmp_path / "out"), *flags]).values()
    assert after < 0.9 * before
    assert merged == pytest.approx(after, rel=1e-4)
    assert (tmp_path / "out" / "adapter" / "adapter_config.json").exists()


@pytest.mark.parametrize(
    ("script", "flags", "row"),
    [
        ("granite.py", ["--steps", "2"], "ours: register"),
        ("lora.py", ["--only", "model"], "saved for backward"),
        ("quantization.py", ["--only", "model", "--steps", "2", "--context", "8"], "of LoRA"),
        (
            "shipping.py",
            ["--steps", "2", "--context", "8", "--held-out", "2", "--times", "2"],
            "peak",
        ),
        pytest.param(
            "quantization.py",
            ["--only", "training", "--formats", "int8"],
            "error to twin",
            marks=pytest.mark.long,
        ),
    ],
)
def test_the_benchmark_runs_and_both_sides_agree(script, flags, row, folder, monkeypatch, capsys):
    monkeypatch.setenv("COLUMNS", "200")  # So that no row's name is wrapped.
    pytest.importorskip("peft")
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    common = ["--model", folder, "--tokens", "8", "--repeats", "1"]
    monkeypatch.setattr("sys.argv", [script, *common, *flags])
    runpy.run_path(str(ROOT / "benchmarks" / script), run_name="__main__")
    assert row in capsys.readouterr().out


@pytest.mark.parametrize(
    ("script", "own", "heading"),
    [
        ("choosing.py", "--keep 3 --repeats 1", "at random"),
        ("thresholds.py", "--targets 1 3", "top-k"),
    ],
)
def test_a_benchmark_of_quality_runs(script, own, heading, folder, monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    flags = ["--steps", "2", "--context", "8", "--held-out", "2", *own.split()]
    monkeypatch.setattr("sys.argv", [script, "--model", folder, *flags])
    runpy.run_path(str(ROOT / "benchmarks" / script), run_name="__main__")
    assert heading in capsys.readouterr().out


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_offload_benchmark_writes_a_checkpoint_and_steps_on_it(tmp_path, capsys):
    script = runpy.run_path(str(ROOT / "benchmarks" / "offload.py"))
    sizes = {"vocab_size": 40, "hidden_size": 64, "moe_intermediate_size": 32, "head_dim": 4}
    sizes = script["QWEN3_30B"] | sizes | {"num_hidden_layers": 2, "num_experts": 9}
    script["main"]([str(tmp_path), "--tokens", "8"], sizes)
    assert 0 < float(capsys.readouterr().out.split()[-1]) < 100  # The gradient's norm.
