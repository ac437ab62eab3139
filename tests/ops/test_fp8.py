"""FP8 training on every backend, against its definition."""

from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from moe_torch import ClampedSwiGLU
from moe_torch.formats import fp8_training
from moe_torch.ops import fp8
from moe_torch.ops.mlp import run_experts
from moe_torch.ops.projection import Projection
from moe_torch.ops.spec import Spec
from tests import fp8_reference, reference
from tests.conftest import HAS_FP8
from tests.ops.cases import assert_near, problem, run

FACTORS = {"a_in": (4, 256), "b_of_in": (256, 4), "a_out": (4, 128), "b_of_out": (256, 4)}


@pytest.fixture
def target(target):
    if target == ("triton", "cuda") and not HAS_FP8:
        pytest.skip("needs FP8 tensor cores")
    return target


def ours(x, routing, w_in, w_out, b_in=None, b_out=None, **rest):
    up, down = Projection(w_in, b_in), Projection(w_out, b_out)
    if "a_in" in rest:
        up = up.with_lora(rest.pop("a_in"), rest.pop("b_of_in"), 0.5)
        down = down.with_lora(rest.pop("a_out"), rest.pop("b_of_out"), 0.5)
    return run_experts(x, routing, up, down, Spec(**rest, fp8=True))


def defined(x, routing, **rest):
    if "a_in" in rest:
        sides = ("in", "out")
        rest["updates"] = [0.5 * rest.pop(f"b_of_{s}") @ rest.pop(f"a_{s}") for s in sides]
    return fp8_reference.expert_mlp(x, routing, **rest)


def compare(target, leaves, indices, dtype=torch.float32, frozen=(), **options):
    step = {k: options[k] for k in ("activation", "gated", "interleaved") if k in options}

    def in_dtype(*args, **kwargs):
        return defined(*args, dtype=dtype, **kwargs)

    expected = run(in_dtype, leaves, indices, torch.float64, "cpu", frozen, **step)
    got = run(ours, leaves, indices, dtype, target.device, frozen, backend=target[0], **options)
    if target.device == "cuda" and target.backend == "triton":
        dtype = torch.bfloat16  # FP8 tensor cores keep about 14 bits of a tile's sum.
    assert_near(got, expected, dtype)


def small(tokens=9, **options):
    leaves, indices = problem(tokens, 256, 128, 3, **options)
    leaves["x"][:, 128:] /= 16  # Tiles and blocks with scales of their own.
    leaves["w_in"][:, :128, :128] /= 8
    leaves["w_out"][:, 128:] /= 4
    return leaves, indices


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    st.integers(-140, 120),
    st.sampled_from([1, 128]),
    st.sampled_from([0.0, 1.0, 1.75, 1.7500001, 1.9999999]),
    st.sampled_from([torch.float32, torch.bfloat16]),
)
def test_rounding_follows_the_definition_and_a_second_changes_nothing(power, height, top, dtype):
    values = torch.randn(128, 256, generator=torch.Generator().manual_seed(power + 140)) ** 5
    values = values / values.abs().max()
    values[:, :128] = (values[:, :128] * 256).round() / 256  # With ties.
    values[:, 0] = top
    values = (values.double() * 2.0**power).to(dtype)
    once = fp8_training.rounded(values, height)
    assert torch.equal(once.double(), fp8_reference.rounded(values, height))
    assert torch.equal(fp8_training.rounded(once, height), once)


@pytest.mark.parametrize("count", [0, 1, 5])
def test_rows_survive_as_bytes(count):
    rows = torch.randn(count, 384).bfloat16()
    data = fp8.to_bytes(rows)
    assert data.shape == (count, 384 + 12)
    assert torch.equal(fp8.from_bytes(data, torch.bfloat16), fp8_training.rounded(rows))
    torch.library.opcheck(fp8.to_bytes, (rows,), test_utils="test_faketensor")
    torch.library.opcheck(fp8.from_bytes, (data, torch.half), test_utils="test_faketensor")


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("dtype", "shape", "options"),
    [
        (torch.float32, {}, {}),
        (torch.bfloat16, {"tokens": 140}, {"recompute": True}),
        (torch.float16, {"tokens": 40}, {"activation": "gelu_tanh"}),
        (torch.float32, {"gated": False}, {"gated": False, "activation": "relu"}),
        (torch.float32, {"bias": True}, {"activation": ClampedSwiGLU(), "interleaved": True}),
        (torch.float32, {"bias": True}, {"fused": False, "recompute": True}),
    ],
    ids=str,
)
def test_outputs_and_gradients_follow_the_definition(target, dtype, shape, options):
    leaves, indices = small(**shape)
    if "interleaved" in options:
        leaves |= {name: leaves[name].mT.contiguous().mT for name in ("w_in", "w_out")}
    compare(target, leaves, indices, dtype, **options)


def test_the_definition_is_a_few_percent_from_exact():
    leaves, indices = small(60)
    exact = run(reference.expert_mlp, leaves, indices, torch.float64)
    for name, value in run(defined, leaves, indices, torch.float64).items():
        assert 0.02 < (value - exact[name]).norm() / exact[name].norm() < 0.12, name


@pytest.mark.parametrize(
    "frozen",
    [("w_in", "w_out"), ("x", "weights"), ("x", "w_in", "w_out"), ("x", "weights", "w_in")],
    ids=" ".join,
)
def test_each_gradient_is_right_without_the_others(target, frozen):
    compare(target, *small(), frozen=frozen)


@pytest.mark.parametrize("frozen", [("w_in", "w_out"), ("w_in", "w_out", *FACTORS)], ids=len)
def test_adapters_read_the_rounded_rows_and_stay_unrounded(target, frozen):
    leaves, indices = small()
    generator = torch.Generator().manual_seed(0)
    for name, shape in FACTORS.items():
        leaves[name] = torch.randint(-4, 5, (3, *shape), generator=generator).double() / 16
    compare(target, leaves, indices, frozen=frozen)


def test_a_split_backward_equals_a_whole_one(target):
    leaves, indices = small(bias=True)
    leaves = {n: t.float().to(target.device).requires_grad_() for n, t in leaves.items()}
    x, weights, *stacks = leaves.values()
    y = ours(x, (weights, indices.to(x.device)), *stacks, backend=target.backend, dropout=0.25)
    dy = torch.randn_like(y)
    whole = torch.autograd.grad(y, [x, *stacks], dy, retain_graph=True)
    halves = [torch.autograd.grad(y, part, dy, retain_graph=True) for part in ([x], stacks)]
    torch.testing.assert_close([*halves[0], *halves[1]], list(whole))


@pytest.mark.parametrize("fault", [torch.nan, torch.inf])
def test_what_is_not_finite_spoils_its_own_token_and_no_other(target, fault):
    leaves, indices = small(empty=0)
    leaves["x"][3, 200] = fault
    got = run(ours, leaves, indices, torch.float32, target.device, backend=target.backend)
    for name in ("y", "x", "weights"):
        assert got[name].isnan().any(1).nonzero().tolist() == [[3]]


@pytest.mark.parametrize("fused", [True, False])
def test_no_tokens_give_zero_gradients(target, fused):
    got = run(ours, *small(0), torch.float32, target.device, backend=target.backend, fused=fused)
    assert got["y"].shape == (0, 256)
    assert not got["w_in"].any()


@pytest.mark.parametrize(
    ("name", "capability", "hip", "works"),
    [
        ("NVIDIA A100", (8, 0), None, False),
        ("AMD Instinct MI300X", (9, 4), "7.0", False),
        ("NVIDIA H100", (9, 0), None, True),
    ],
)
def test_a_gpu_without_fp8_is_refused_by_name(name, capability, hip, works):
    gpu = mock.Mock(major=capability[0], minor=capability[1])
    gpu.name, device = name, torch.device("cuda", 0)
    with (
        mock.patch.object(torch.cuda, "get_device_properties", return_value=gpu),
        mock.patch.object(torch.version, "hip", hip),
    ):
        fp8.check_device(device, "torch")
        if works:
            return fp8.check_device(device, "auto")
        with pytest.raises(ValueError, match=f"cuda:0 is {name}"):
            fp8.check_device(device, "auto")
