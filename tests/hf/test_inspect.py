"""``moe-torch inspect``."""

import argparse
import json

import pytest
import torch

from moe_core import ExpertUsage
from moe_torch import ExpertProfile, profile_experts, record_routing
from moe_torch.cli import inspect
from moe_torch.hf import from_pretrained, replace_moe_layer
from tests.hf.models import assert_close, save_with_tokenizer, tiny, transformers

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


def profile_of(folder, text, *argv):
    file = text.with_suffix(".json")
    assert run(folder, "--text", text, "--output", file, *argv) == 0
    return dict(ExpertProfile.load(file))


@pytest.mark.parametrize("options", [{}, {"quantize": "int8", "offload": True}])
def test_json_lines_of_texts_and_chats_give_the_librarys_profile(options, tmp_path):
    folder = save_with_tokenizer(tiny(), tmp_path / "model")
    template = "{% for m in messages %}{{ m.role }} {{ m.content }} {% endfor %}"
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, chat_template=template)
    tokenizer.save_pretrained(folder)
    chat = [{"role": "user", "content": "hi"}]
    records = [
        "fox",
        {"text": "a\u2028dog"},
        {"messages": chat},
        {"prompt": "to", "completion": "p"},
    ]
    lines = "".join(f"{json.dumps(record, ensure_ascii=False)}\n\n" for record in records)
    (text := tmp_path / "data.JSONL").write_text(lines, "utf-8-sig", newline="\r\n")
    model = from_pretrained(folder, **options)
    with profile_experts(model) as expected, torch.no_grad():
        for each in ("fox", "a\u2028dog", "user hi ", "top"):
            model(tokenizer(each, return_tensors="pt")["input_ids"])
    flags = ("--quantize", "int8", "--offload") if options else ()
    assert_close(profile_of(folder, text, *flags), dict(expected))
    assert all(u.counts.sum() == 10 for u in profile_of(folder, text, "--max-tokens", 5).values())


def test_a_folder_that_only_transformers_reads_gives_the_same_profile(text, tmp_path):
    folder = save_with_tokenizer(model := tiny(), tmp_path / "model")
    expected = profile_of(folder, text)
    (tmp_path / "model" / "model.safetensors").unlink()
    torch.save(model.state_dict(), tmp_path / "model" / "pytorch_model.bin")
    assert_close(profile_of(folder, text), expected)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"text": "cut', "line 2 of --text .* is not JSON"),
        ('{"question": "why"}', 'line 2 of --text .* must be a string, or an object with "text"'),
        ('{"messages": [{"role": "user", "content": "hi"}]}', "MODEL has no chat template"),
    ],
)
def test_a_bad_record_is_named(line, message, tmp_path):
    (text := tmp_path / "data.jsonl").write_text(f'"fine"\n{line}\n')
    with pytest.raises(ValueError, match=message):
        run(save_with_tokenizer(tiny(), tmp_path / "model"), "--text", text)


def test_it_shows_and_plots_where_two_profiles_differ(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    for name, counts in {"a": [4, 4, 0, 2, 0], "b": [8, 2, 0, 4, 6], "c": [1, 1]}.items():
        usage = ExpertUsage(*[torch.tensor(counts)] * 3)
        ExpertProfile({"layer": usage}).save(tmp_path / name)
    assert run("--compare", tmp_path / "a", tmp_path / "b", "--plot", tmp_path / "load.png") == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[1].split() == ["layer", "30.0%", "4", "1"]
    assert lines[2] == "layer ▒▒▒▒····    ▒▒▒▒████"
    assert (tmp_path / "load.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(ValueError, match="different layers or numbers of experts"):
        run("--compare", tmp_path / "a", tmp_path / "c")
    with pytest.raises(ValueError, match="give MODEL and --text"):
        run()
