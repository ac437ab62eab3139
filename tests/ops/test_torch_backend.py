"""The CPU backend's ways for large sizes, made to apply to small ones."""

import pytest
import torch

from moe_core import route
from moe_torch import MLPExperts
from moe_torch.ops.torch_backend import blas, blocks
from tests.conftest import Target
from tests.ops.cases import compare, problem

CPU = Target("torch", "cpu")


@pytest.fixture(params=[False, True], ids=["blas-widened", "onednn-narrow"])
def small_blocks(request, monkeypatch):
    if request.param and not torch.backends.mkldnn.is_available():
        pytest.skip("this torch has no oneDNN")
    monkeypatch.setattr(blas, "onednn_beats_blas", lambda: request.param)
    # Either way of multiplying 16-bit types runs on any CPU.
    monkeypatch.setattr(blas, "has_instructions", lambda dtype: request.param)
    for module, name, value in [
        (blas, "_ONEDNN_WORK", 1),
        (blas, "_PANEL", 1),
        (blas, "_BANDED_WEIGHT", 1),
        (blocks, "_TINY_WORK", 0),
        (blocks, "_BLOCK_ELEMENTS", 4000),
        (blocks, "_MOST_ROWS", 50),
        (blocks, "_FAST_ROWS", 50),
    ]:
        monkeypatch.setattr(module, name, value)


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


def test_few_shapes_reach_onednn_and_little_is_wasted():
    assert len({blas.bucket(count) for count in range(513, 1025)}) == 16
    assert all(0 <= blas.bucket(count) - count < max(8, count / 16) for count in range(5000))
