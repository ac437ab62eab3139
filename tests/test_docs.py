"""The manual's ``python`` blocks run, a page's in order; ``py`` marks a fragment.

A ``python pretrained`` block downloads a real model.
"""

import re
import sys
from pathlib import Path
from types import ModuleType

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PRETRAINED = re.compile(r"^```python pretrained\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name
)
def test_examples_run(page, tmp_path, monkeypatch):
    run_blocks(BLOCK, page, tmp_path, monkeypatch)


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
