"""The LoRA example and the benchmarks, on a tiny local model."""

import runpy
from pathlib import Path

import pytest

from tests.hf.models import save_with_tokenizer, tiny

ROOT = Path(__file__).parents[2]


@pytest.fixture
def folder(tmp_path):
    return save_with_tokenizer(tiny("granitemoe"), tmp_path / "model")


def test_the_example_lowers_the_held_out_loss_and_stock_transformers_agrees(folder, tmp_path):
    text = tmp_path / "text.txt"
    text.write_text("the quick brown fox jumps over the lazy dog " * 8)
    main = runpy.run_path(str(ROOT / "examples" / "finetune_lora.py"))["main"]
    flags = ["--model", folder, "--context", "32", "--lr", "0.02", "--device", "cpu"]
    before, after, merged = main([str(text), str(tmp_path / "out"), *flags]).values()
    assert after < 0.9 * before
    assert merged == pytest.approx(after, rel=1e-4)
    assert (tmp_path / "out" / "adapter" / "adapter_config.json").exists()


@pytest.mark.parametrize(
    ("script", "flags", "row"),
    [
        ("granite.py", ["--steps", "2"], "ours: register"),
        ("lora.py", ["--only", "model"], "saved for backward"),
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
