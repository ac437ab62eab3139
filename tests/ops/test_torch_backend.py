"""The CPU backend's ways for large sizes and for each kind of CPU, on small sizes and any CPU."""

import pytest
import torch

from moe_core import Routing, route
from moe_torch import MLPExperts, add_lora, expert_mlp
from moe_torch.ops.torch_backend import batches, blas, blocks, cpu, layouts, mlp
from tests import reference
from tests.conftest import Target
from tests.ops.cases import assert_near, compare, problem

CPU = Target("torch", "cpu")
# What each kind answers yes to.
KINDS = {
    "amd-avx2": {"is_amd"},
    "amd-avx512": {"is_amd", "onednn_beats_blas", "has_instructions"},
    "intel-amx": {"has_instructions", "has_amx"},
}


@pytest.fixture(params=KINDS)
def small_blocks(request, monkeypatch):
    if request.param == "amd-avx512" and not torch.backends.mkldnn.is_available():
        pytest.skip("this torch has no oneDNN")
    for name in set.union(*KINDS.values()):
        monkeypatch.setattr(cpu, name, lambda *_, yes=name in KINDS[request.param]: yes)
    for name in ("_ONEDNN_WORK", "_PANEL", "_BANDED_WEIGHT", "LEFT_WEIGHT", "_LARGE_WEIGHT"):
        monkeypatch.setattr(blas, name, 1)
    for name, value in [
        ("_TINY_WORK", 0),
        ("_BLOCK_ELEMENTS", 4000),
        ("_MOST_ROWS", 50),
        ("_FAST_ROWS", 50),
    ]:
        monkeypatch.setattr(blocks, name, value)
    monkeypatch.setattr(blas, "_ONEDNN_PANEL", 1)
    monkeypatch.setattr(mlp, "_DOT_ELEMENTS", 300)


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("path", [{}, {"recompute": True}, {"fused": False}], ids=str)
@pytest.mark.parametrize("variant", ["plain", "biased", "ungated", "transposed", "strided"])
def test_padded_rows_panels_and_cut_experts_equal_the_reference(dtype, path, variant):
    gated = variant != "ungated"
    leaves, indices = problem(141, 48, 40, 9, 2, gated, bias=variant == "biased")
    indices[:, 0] = 2  # Three blocks, between experts that share one.
    if variant == "transposed":
        leaves |= {name: leaves[name].mT.contiguous().mT for name in ("w_in", "w_out")}
    if variant == "strided":
        leaves = {name: t.float().repeat_interleave(2, -1)[..., ::2] for name, t in leaves.items()}
    compare(CPU, leaves, indices, dtype, gated=gated, **path)


@pytest.mark.usefixtures("small_blocks")
def test_padding_never_carries_a_neighbours_nan():
    experts, x = MLPExperts(2, 48, 40), torch.randn(38, 48)
    x[35:] = torch.nan
    logits = (torch.arange(38) >= 35).long()[:, None] == torch.arange(2)
    y = experts(x, route(logits.float(), 1))
    y.sum().backward()
    assert y[:35].isfinite().all()
    assert all(p.grad[0].isfinite().all() for p in experts.parameters())


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("variant", ["plain", "biased", "gelu", "transposed", "strided"])
@torch.no_grad()
def test_decoding_equals_the_reference_for_any_count_of_tokens(dtype, variant):
    options = {"activation": "gelu", "gated": False} if variant == "gelu" else {}
    for tokens, experts in [(1, 40), (1, 4), (3, 9), (16, 9), (60, 9), (170, 5)]:
        leaves, indices = problem(tokens, 48, 40, experts, 2, not options, variant == "biased")
        expected = _forward(reference.expert_mlp, leaves, indices, options)
        leaves = {k: t.to(torch.float32 if k == "weights" else dtype) for k, t in leaves.items()}
        if variant == "transposed":
            leaves |= {name: leaves[name].mT.contiguous().mT for name in ("w_in", "w_out")}
        if variant == "strided":
            leaves = {name: t.repeat_interleave(2, -1)[..., ::2] for name, t in leaves.items()}
        assert_near(_forward(expert_mlp, leaves, indices, options), expected, dtype)


def _forward(function, leaves, indices, options):
    rest = dict(leaves)
    return {"y": function(rest.pop("x"), Routing(rest.pop("weights"), indices), **rest, **options)}


@pytest.mark.parametrize("layout", ["rows", "columns", "dots"])
@pytest.mark.parametrize("tokens", [1, 5, 37])
def test_a_grouped_product_takes_adapters_and_keeps_a_nan_to_its_token(monkeypatch, layout, tokens):
    monkeypatch.setattr(batches, "suits_dots", lambda *_: False)
    monkeypatch.setattr(batches, "grouping", lambda *_: layout)
    torch.manual_seed(0)
    experts, x = MLPExperts(4, 16, 8, bias=True), torch.randn(tokens + 1, 16)
    add_lora(experts, 2, 3)
    for parameter in experts.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    x[0] = torch.nan  # The row that padding repeats.
    routing = route(torch.randn(tokens + 1, 4).index_fill(0, torch.tensor(0), 0), 2)
    with torch.no_grad():
        actual = experts(x, routing)
    assert actual[1:].isfinite().all()
    torch.testing.assert_close(actual, experts(x, routing), equal_nan=True)


def test_few_shapes_reach_onednn_and_little_is_wasted():
    assert len({layouts.bucket(count) for count in range(513, 1025)}) == 16
    assert all(0 <= layouts.bucket(count) - count < max(8, count / 16) for count in range(5000))
