"""``moe-torch inspect``."""

import argparse

import pytest
import torch

from moe_torch import record_routing
from moe_torch.cli import inspect
from moe_torch.hf import replace_moe_layer
from tests.hf.models import save_with_tokenizer, tiny, transformers

TEXT = "the quick brown fox jumps over the lazy dog"


def run(*argv):
    parser = argparse.ArgumentParser()
    inspect.add_arguments(parser)
    return inspect.run(parser.parse_args(["--device", "cpu", *map(str, argv)]))


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT)
    return tmp_path / "text.txt"


def test_it_prints_the_load_that_the_model_has(text, tmp_path, capsys):
    folder = save_with_tokenizer(tiny(), tmp_path / "model")
    assert run(folder, "--text", text, "--max-tokens", 30, "--context", 20) == 0
    output = capsys.readouterr().out
    assert "30 tokens" in output
    ids = transformers.AutoTokenizer.from_pretrained(folder)(TEXT[:30], return_tensors="pt")
    model = replace_moe_layer(tiny())
    with record_routing(model) as record, torch.no_grad():
        for window in ids["input_ids"].split(20, 1):
            model(window)
    rows = [line.split() for line in output.splitlines()]
    for name, indices in record.indices.items():
        counts = indices.flatten().bincount(minlength=5)
        row = next(row for row in rows if row[0] == name)
        assert (row[1], row[4]) == (f"{counts.max() / 12:.2f}", f"{counts.argmax()},")


def test_it_plots_a_family_that_does_not_convert(text, tmp_path, capsys):
    pytest.importorskip("matplotlib")
    folder = save_with_tokenizer(tiny("phimoe"), tmp_path / "model")
    assert run(folder, "--text", text, "--plot", tmp_path / "load.png") == 0
    assert capsys.readouterr().out.count("model.layers.1.mlp") == 2
    assert (tmp_path / "load.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ([], "MODEL .*LlamaForCausalLM has no layer that uses"),
        (["--text", "missing.txt"], "missing.txt cannot be read"),
        (["--context", 0], "--context=0"),
        (["--device", "abacus"], "--device abacus"),
        (["--plot", "missing/load.png"], "--plot missing/load.png must name a file"),
        (["--plot", "load.txt"], "--plot load.txt must end in an image's suffix"),
        (["--max-tokens", 10**30], "--max-tokens .* must be at most"),
    ],
)
def test_bad_input_is_named(argv, message, text, tmp_path):
    folder = save_with_tokenizer(tiny("llama"), tmp_path / "model")
    with pytest.raises(ValueError, match=message):
        run(folder, "--text", text, *argv)


def test_a_byte_order_mark_and_windows_line_ends_are_not_tokens(text, tmp_path, capsys):
    folder, outputs = save_with_tokenizer(tiny(), tmp_path / "model"), []
    for encoding, newline in (("utf-8", "\n"), ("utf-8-sig", "\r\n")):
        text.write_text(f"{TEXT}\n", encoding, newline=newline)
        assert run(folder, "--text", text) == 0
        outputs.append(capsys.readouterr().out)
    assert outputs[0] == outputs[1]


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_another_encoding_is_refused(text, tmp_path, encoding):
    text.write_text(f"{TEXT} é", encoding)
    with pytest.raises(ValueError, match=r"--text .* save it as UTF-8"):
        run(tmp_path, "--text", text)


def test_the_plot_does_not_overwrite_the_text(text, tmp_path):
    pytest.importorskip("matplotlib")
    (tmp_path / "load.png").symlink_to(text)
    for name in ("load.png", "load"):
        with pytest.raises(ValueError, match=r"--plot .* would overwrite --text"):
            run(tmp_path, "--text", text, "--plot", tmp_path / name)


def test_a_missing_folder_is_not_looked_for_on_the_hub(text, tmp_path):
    with pytest.raises(ValueError, match="missing is not a folder"):
        run(tmp_path / "missing", "--text", text)
