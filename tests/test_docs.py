"""The manual's ``python`` blocks run, a page's in order; ``py`` marks a fragment.

A ``python pretrained`` block downloads a real model, and a ``python torchrun`` one needs ranks.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from types import ModuleType

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PRETRAINED = re.compile(r"^```python pretrained\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name
)
def test_examples_run(page, tmp_path, monkeypatch):
    if GRANITE in "".join(BLOCK.findall(page.read_text())):
        stand_in_for_downloads(tmp_path, monkeypatch)
    names = run_blocks(BLOCK, page, tmp_path, monkeypatch)
    if page.name == "fine-tuning.md":
        check_served(names)
    if page.name == "choosing.md":
        check_chosen(names)


def stand_in_for_downloads(folder, monkeypatch):
    """A tiny model in a folder with the real one's name, and some chats."""
    pytest.importorskip("peft", minversion="0.22")
    from tests.hf.folders.samples import small
    from tests.hf.models import save_with_tokenizer, transformers

    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", folder / "cache")
    name = save_with_tokenizer(small("granitemoe", num_local_experts=32), folder / GRANITE)
    template = "{% for m in messages %}{{ m.role }} {{ m.content }} {% endfor %}"
    tokens = {"pad_token": "<pad>", "eos_token": "<unk>", "chat_template": template}
    transformers.AutoTokenizer.from_pretrained(name, **tokens).save_pretrained(name)
    turns = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "hello there"}]
    (folder / "chats.jsonl").write_text(f"{json.dumps({'messages': turns})}\n" * 16)


def check_served(names):
    from peft import PeftModel

    from tests.hf.folders.samples import logits, stock
    from tests.hf.models import assert_close, transformers

    load, base = names["hf"].from_pretrained, logits(stock(GRANITE))
    assert_close(
        logits(stock("served")), logits(PeftModel.from_pretrained(stock(GRANITE), "adapter"))
    )
    assert not logits(stock("served")).allclose(base, atol=1e-3)
    assert_close(logits(load("served-int4")), logits(load("adapter-int4").eval()))
    assert transformers.AutoTokenizer.from_pretrained("served").chat_template


def check_chosen(names):
    from tests.hf.folders.samples import logits, stock
    from tests.hf.models import assert_close

    assert_close(
        logits(stock("served")),
        logits(names["hf"].load_lora(names["hf"].from_pretrained(GRANITE), "adapter")),
    )
    assert not logits(stock("served")).allclose(logits(stock(GRANITE)), atol=1e-3)
    assert stock("pruned").config.num_local_experts == 24


def test_the_program_for_many_ranks_runs(tmp_path):
    text = (ROOT / "docs" / "distributed.md").read_text()
    (program,) = re.findall(r"^```python torchrun\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    (tmp_path / "program.py").write_text(program)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": ""}
    command = [*torchrun, "--nproc-per-node", "2", "program.py"]
    subprocess.run(command, cwd=tmp_path, env=environment, check=True, timeout=300)
    assert (tmp_path / "run" / "checkpoint.json").exists()


@pytest.mark.pretrained
@pytest.mark.filterwarnings("error::UserWarning:moe_torch")
def test_the_readmes_fine_tuning_runs(tmp_path, monkeypatch):
    names = run_blocks(PRETRAINED, PAGES[0], tmp_path, monkeypatch)
    factors = [p for name, p in names["model"].named_parameters() if name.endswith("out_b")]
    assert factors
    assert all(factor.any() for factor in factors)


def run_blocks(pattern, page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module, text = ModuleType("manual"), page.read_text()
    monkeypatch.setitem(sys.modules, module.__name__, module)
    for block in pattern.finditer(text):
        source = "\n" * text.count("\n", 0, block.start(1)) + block[1]
        exec(compile(source, page, "exec"), vars(module))
    return vars(module)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]
