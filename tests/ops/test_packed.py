"""Products over packed weights, against the reference on weights that NumPy has unpacked."""

from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

from moe_core import Routing, route
from moe_torch import internals
from moe_torch.formats import packed
from moe_torch.ops.mlp import run_experts
from moe_torch.ops.projection import Projection
from moe_torch.ops.spec import Spec
from moe_torch.ops.torch_backend import integer_products
from tests import reference
from tests.conftest import ON_HARDWARE, TARGETS
from tests.formats.cases import FORMATS, dense, moved, random_stack, schemes
from tests.layers.toys import only
from tests.ops.cases import assert_near

BLOCKS = {"int8": (1, None), "fp8": (16, 16), "int4": (1, 32), "mxfp4": (1, 32), "nvfp4": (1, 16)}


def stacks_of(format, hidden=64, width=32, count=4, gated=True, block=None, dtype=torch.bfloat16):
    shapes = ((width * (1 + gated), hidden), (hidden, width))
    return [random_stack(count, *s, format, block or BLOCKS[format], dtype, s[0]) for s in shapes]


def leaves_for(stacks, tokens, bias, rank):
    torch.manual_seed(tokens)
    count, hidden, _ = stacks[1].shape
    weights, indices = route(torch.randn(tokens, count), 2)
    leaves = {"x": torch.randn(tokens, hidden), "weights": weights}
    for side, stack in zip("ud", stacks, strict=True):
        _, outputs, inputs = stack.shape
        if bias:
            leaves[f"{side}_bias"] = torch.randn(count, outputs) / 4
        if rank:
            leaves[f"{side}_a"] = torch.randn(count, rank, inputs) / inputs**0.5
            leaves[f"{side}_b"] = torch.randn(count, outputs, rank) / 4
    return leaves, indices.masked_fill(torch.rand(tokens, 2) < 0.1, -1)


def ours(stacks, leaves, indices, spec):
    up, down = (
        Projection(stack, *(leaves.get(f"{side}_{k}") for k in ("bias", "a", "b")), 0.5)
        for side, stack in zip("ud", stacks, strict=True)
    )
    return run_experts(leaves["x"], Routing(leaves["weights"], indices), up, down, spec)


def expected(stacks, leaves, indices, spec):
    weights = [dense(stack).double() for stack in stacks]
    if "u_a" in leaves:
        weights = [
            w + 0.5 * leaves[f"{s}_b"] @ leaves[f"{s}_a"]
            for s, w in zip("ud", weights, strict=True)
        ]
    routing, biases = (leaves["weights"], indices), (leaves.get("u_bias"), leaves.get("d_bias"))
    return reference.expert_mlp(leaves["x"], routing, *weights, *biases, *spec[:3])


def results(function, stacks, leaves, indices, spec, dtype, device="cpu"):
    leaves = {name: t.to(device, dtype).requires_grad_() for name, t in leaves.items()}
    y = function([moved(stack, device) for stack in stacks], leaves, indices.to(device), spec)
    dy = torch.linspace(-1, 2, y.numel()).view_as(y).to(y)
    grads = torch.autograd.grad(y, list(leaves.values()), dy)
    return {"y": y.detach(), **dict(zip(leaves, grads, strict=True))}


@pytest.mark.parametrize("target", only(TARGETS, *ON_HARDWARE), ids="-".join)
@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(
    schemes(),
    st.sampled_from([1, 9, 70]),
    *(st.sampled_from([1, 3, 5]), st.sampled_from([1, 3])),
    st.sampled_from(["none", "halves", "interleaved"]),
    st.sampled_from([torch.float32, torch.float32, torch.bfloat16, torch.float16]),
    *(st.booleans(), st.sampled_from([0, 3]), st.booleans(), st.sampled_from([True, True, False])),
)
def test_any_scheme_equals_the_reference(
    target, scheme, tokens, hidden, width, gate, dtype, bias, rank, recompute, fused
):
    format, block, scale_dtype, multiple = scheme
    hidden, width = (n * (multiple if multiple > 1 else 7) for n in (hidden, width))
    stacks = stacks_of(format, hidden, width, 4, gate != "none", block, scale_dtype)
    leaves, indices = leaves_for(stacks, tokens, bias, rank)
    leaves = {name: tensor.to(dtype) for name, tensor in leaves.items()}
    spec = Spec(
        "silu", gate != "none", gate == "interleaved", 0.0, recompute, fused, target.backend
    )
    got = results(ours, stacks, leaves, indices, spec, dtype, target.device)
    assert_near(got, results(expected, stacks, leaves, indices, spec, torch.float64), dtype)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("format", FORMATS)
def test_the_widest_tiles_equal_the_reference(format, target):
    stacks = stacks_of(format, 576, 160, 2)
    leaves, indices = leaves_for(stacks, 100, False, 0)
    leaves, spec = {k: t.half() for k, t in leaves.items()}, Spec(backend=target.backend)
    got = results(ours, stacks, leaves, indices, spec, torch.float16, target.device)
    assert_near(got, results(expected, stacks, leaves, indices, spec, torch.float64), torch.float16)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("tokens", [1, 7, 150])
def test_decoding_equals_the_reference(format, dtype, tokens):
    stacks = stacks_of(format, 128, 64)
    leaves, indices = leaves_for(stacks, tokens, True, 3)
    leaves = {name: tensor.to(dtype) for name, tensor in leaves.items()}
    with torch.no_grad(), mock.patch.object(packed, "unpack", wraps=packed.unpack) as unpack:
        y = ours(stacks, leaves, indices, Spec())
    wide = {name: tensor.double() for name, tensor in leaves.items()}
    assert_near({"y": y}, {"y": expected(stacks, wide, indices, Spec())}, dtype)
    has_product = format == "int8" or (format == "int4" and integer_products._int4_product())
    assert unpack.called != bool(has_product and dtype == torch.bfloat16 and tokens < 150)


@pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"), reason="needs x86 vectors"
)
def test_torchs_int4_layout_is_one_that_we_know():
    assert integer_products._int4_product() is not None


@pytest.mark.parametrize("half", [16, 32], ids=["AVX2", "AVX512"])
def test_decoding_suits_both_of_torchs_int4_layouts(half):
    """Byte d of a tile holds the outputs d and d + half."""

    def layout(codes):
        tiles = codes.to(torch.uint8).unflatten(0, (-1, 2, half))
        return (tiles[:, 0] + 16 * tiles[:, 1]).mT.contiguous()

    def product(rows, data, group, pairs):
        n, k = np.indices((len(data), rows.shape[1]))
        tiles = data.view(-1, rows.shape[1], half).numpy()
        codes = tiles[n // (2 * half), k, n % half] >> 4 * (n // half % 2) & 15
        scale, zero = pairs.float().repeat_interleave(group, 0).unbind(-1)
        return (rows.float() @ ((torch.from_numpy(codes).T - 8) * scale + zero)).bfloat16()

    stack, rows = random_stack(3, 128, 64, "int4", (1, 32)), torch.randn(3, 64).bfloat16()
    with mock.patch.multiple(internals, int4_layout=layout, int4_linear=product):
        chosen = integer_products._int4_product.__wrapped__()
        got = chosen(rows.split([1, 2]), stack, [2, 0])
    want = torch.einsum("tk,tnk->tn", rows.double(), dense(stack)[[2, 0, 0]].double())
    assert_near({"y": got}, {"y": want}, torch.bfloat16)


@pytest.mark.parametrize("format", ["int4", "nvfp4"])
def test_second_and_forward_derivatives_are_right(format):
    stacks = stacks_of(format, 64, 32, 3)
    leaves, indices = leaves_for(stacks, 3, True, 2)
    leaves = {name: tensor.double() for name, tensor in leaves.items()}
    inputs = [leaves[name].requires_grad_() for name in ("x", "u_b")]

    def function(x, b, fused=False):
        return ours(stacks, leaves | {"x": x, "u_b": b}, indices, Spec(fused=fused))

    assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True, fast_mode=True)
    for fused in (False, True):
        assert torch.autograd.gradgradcheck(function, [*inputs, fused], fast_mode=True)


@pytest.mark.parametrize("fused", [True, False])
def test_flops_are_those_of_dense_weights(fused):
    stacks, counts = stacks_of("int4"), []
    leaves, indices = leaves_for(stacks, 9, False, 0)
    for weights in (stacks, [dense(stack) for stack in stacks]):
        with FlopCounterMode(display=False) as counter:
            x = leaves["x"].requires_grad_()
            ours(weights, leaves, indices, Spec(fused=fused)).sum().backward(inputs=[x])
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0


def test_the_composed_operator_passes_opcheck():
    stack, counts = stacks_of("nvfp4")[0], torch.tensor([2, 0, 1, 3])
    arguments = (torch.randn(7, 64, requires_grad=True), counts, *stack, "auto")
    outcomes = torch.library.opcheck(torch.ops.moe_torch.frozen_product, arguments)
    assert set(outcomes.values()) == {"SUCCESS"}
