"""Our bytes, against those of the code that defines each format."""

import pytest
import torch

from moe_torch.formats import packed
from moe_torch.formats.scratch import Scratch
from moe_torch.hf.folders import published
from tests.formats import oracles
from tests.formats.cases import random_stack
from tests.hf.models import transformers

CPU = torch.device("cpu")


def weight():
    values = torch.randn(256, 128, generator=torch.Generator().manual_seed(0)) * 0.03
    values[5] = 0
    return values.bfloat16().float()


def assert_same_bytes(ours, theirs):
    assert ours.keys() == theirs.keys()
    for key, tensor in theirs.items():
        assert (ours[key].dtype, ours[key].shape) == (tensor.dtype, tensor.shape), key
        assert torch.equal(*(t.contiguous().view(torch.uint8) for t in (ours[key], tensor))), key


@pytest.mark.parametrize("format", ["int8", "int4", "mxfp4", "nvfp4"])
def test_packing_gives_the_bytes_of_compressed_tensors(format):
    rows = published.to_rows(packed.pack(weight(), format), format)
    scale_dtype = torch.bfloat16 if format.startswith("int") else torch.float32
    theirs = oracles.compress(weight(), format, scale_dtype)
    assert_same_bytes(published.tensors_of("weight", rows, format, "_scale"), theirs)


def test_fp8_has_the_bytes_of_transformers():
    from transformers.integrations.finegrained_fp8 import Fp8Quantize
    from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

    quantizer = FineGrainedFP8HfQuantizer(transformers.FineGrainedFP8Config())
    theirs = Fp8Quantize(quantizer).convert({"w.weight": [weight()]})
    rows = published.to_rows(packed.pack(weight(), "fp8"), "fp8")
    assert_same_bytes(published.tensors_of("w.weight", rows, "fp8", "_scale_inv"), theirs)


def test_mxfp4_unpacks_as_in_transformers():
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    stack = random_stack(2, 24, 96, "mxfp4", (1, 32))
    theirs = convert_moe_packed_tensors(stack.values, stack.scale)
    assert torch.equal(stack.mT.unpack(1, torch.bfloat16, Scratch(CPU)), theirs[1])
