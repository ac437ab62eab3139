"""Weights quantised by compressed-tensors' own code."""

import pytest
import torch

pytest.importorskip("compressed_tensors")

from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

_FP4 = {"type": "float", "num_bits": 4}
# A name for each, with the name of its bytes and its weights' arguments.
SCHEMES = {
    "int8": ("pack-quantized", {"num_bits": 8, "strategy": "channel"}),
    "int8-plain": ("int-quantized", {"num_bits": 8, "strategy": "channel"}),
    "int8-groups": ("pack-quantized", {"num_bits": 8, "strategy": "group", "group_size": 32}),
    "int4": ("pack-quantized", {"num_bits": 4, "strategy": "group", "group_size": 32}),
    "int4-64": ("pack-quantized", {"num_bits": 4, "strategy": "group", "group_size": 64}),
    "int4-rows": ("pack-quantized", {"num_bits": 4, "strategy": "channel"}),
    "fp8-rows": ("float-quantized", {"type": "float", "strategy": "channel"}),
    "fp8-tensor": ("float-quantized", {"type": "float", "strategy": "tensor"}),
    "fp8-ragged": (
        "float-quantized",
        {"type": "float", "strategy": "block", "block_structure": [48, 48]},
    ),
    "mxfp4": (
        "mxfp4-pack-quantized",
        {**_FP4, "strategy": "group", "group_size": 32, "scale_dtype": torch.uint8},
    ),
    "nvfp4": (
        "nvfp4-pack-quantized",
        {**_FP4, "strategy": "tensor_group", "group_size": 16, "scale_dtype": torch.float8_e4m3fn},
    ),
}


def scheme_of(name):
    format, weights = SCHEMES[name]
    return QuantizationScheme(
        targets=["Linear"], weights=QuantizationArgs(**weights), format=format
    )


def compress(weight, name, scale_dtype=torch.float32):
    """The stored tensors, by the last part of their keys."""
    scheme, (rows, columns) = scheme_of(name), weight.shape
    args, state = scheme.weights, {"weight": weight}
    block = args.block_structure or (
        rows if args.strategy == "tensor" else 1,
        args.group_size or columns,
    )
    padded = torch.nn.functional.pad(weight, (0, -columns % block[1], 0, -rows % block[0]))
    blocks = padded.unflatten(1, (-1, block[1])).unflatten(0, (-1, block[0])).to(scale_dtype)
    low, high = blocks.amin((1, 3)), blocks.amax((1, 3))
    if args.strategy == "tensor":
        low, high = low[0], high[0]
    if name == "nvfp4":
        state["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
    state["weight_scale"] = calculate_qparams(low, high, args, state.get("weight_global_scale"))[0]
    return BaseCompressor.get_value_from_registry(scheme.format).compress(state, scheme)


def decompress(state, name):
    scheme = scheme_of(name)
    return BaseCompressor.get_value_from_registry(scheme.format).decompress(state, scheme)["weight"]
