"""Packed experts on a GPU, and offloaded ones, whose copies run on a stream of their own."""

import copy

import pytest
import torch
from torch import nn

from moe_torch import add_lora, dequantize_experts, quantize_experts
from moe_torch.layers.experts.weights import hold
from moe_torch.ops.offload import Prefetcher
from tests.formats.cases import FORMATS, moved
from tests.gpu.test_layer import DEVICE, assert_near, assert_same, build, tokens

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def train(model, x):
    x = x.detach().requires_grad_()
    y, trained = model(x), [p for p in model.parameters() if p.requires_grad]
    return [y.detach(), *torch.autograd.grad(y.float().square().sum(), [x, *trained])]


def packed(format):
    return add_lora(quantize_experts(build(balance_coef=0, z_coef=0), format), 4, 8)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("count", [1, 300])
def test_a_packed_layer_equals_its_twin(format, count):
    layer, x = packed(format), tokens(count)
    assert_near(train(layer, x), train(dequantize_experts(copy.deepcopy(layer)), x))


@pytest.mark.parametrize("count", [1, 300])
def test_offloaded_layers_equal_resident_ones(count):
    resident = nn.Sequential(*(packed(format) for format in FORMATS))
    offloaded, prefetcher, x = copy.deepcopy(resident), Prefetcher(), tokens(count)
    for experts in (layer.experts for layer in offloaded):
        stacks = [
            moved(experts.storage.weight(experts, name), "cpu") for name in experts.storage.names
        ]
        hold(experts, stacks, "", torch.device(DEVICE), prefetcher)
    for _ in range(3):
        assert_same(train(offloaded, x), train(resident, x))
