"""FP8 tensor cores against the emulation, also in a CUDA graph and with adapters."""

import copy

import pytest
import torch

from moe_torch import add_lora, set_expert_precision
from tests.conftest import HAS_FP8
from tests.gpu.test_layer import assert_near, assert_same, build, capture, tokens, train

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
needs_fp8 = pytest.mark.skipif(not HAS_FP8, reason="needs FP8 tensor cores")


def in_fp8(backend, rank=0):
    layer = build(width=256)
    layer.experts.backend = backend
    if rank:
        add_lora(layer, rank, 8)
        for parameter in layer.experts.adapter.parameters():
            torch.nn.init.normal_(parameter, std=0.02)
    return set_expert_precision(layer, "fp8")


@needs_fp8
@pytest.mark.parametrize(("count", "rank"), [(1, 0), (200, 8), (5000, 0)])
def test_the_kernels_equal_the_emulation_and_repeat(count, rank):
    layer, x = in_fp8("triton", rank), tokens(count)
    first = train(layer, x)
    assert_near(first, train(in_fp8("torch", rank), x))
    for _ in range(5):
        assert_same(train(layer, x), first)


@needs_fp8
def test_a_captured_step_follows_new_weights():
    layer, x = in_fp8("triton"), tokens(3000)
    twin = copy.deepcopy(layer)
    graph, results = capture(lambda: train(layer, x))
    with torch.no_grad():
        for model in (layer, twin):
            model.experts.down_proj.mul_(3)
    graph.replay()
    assert_near(results, train(twin, x), 1e-3)


@pytest.mark.skipif(HAS_FP8, reason="needs a GPU without FP8")
def test_another_gpu_is_refused_by_name():
    with pytest.raises(ValueError, match=torch.cuda.get_device_name()):
        in_fp8("auto")
