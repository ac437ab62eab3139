"""The kernels with epilogues, through the fused operation."""

from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from moe_core import Routing
from moe_torch import ClampedSwiGLU, expert_mlp
from moe_torch.ops import triton_backend
from moe_torch.ops.activations import nonlinearity_of
from moe_torch.ops.backend import Operands
from moe_torch.ops.projection import Projection
from moe_torch.ops.triton_backend import launch, mlp
from tests import reference
from tests.kernels import cases, interpreter
from tests.kernels.cases import DEVICE, TRITON, arches, dtypes, examples, interpreter_only, tiles_of
from tests.layers.toys import paired
from tests.ops.cases import assert_near, compare, problem, run

ACTIVATIONS = ["relu", "relu2", "gelu", "gelu_tanh", "silu"]


@examples(24)
@example(140, 520, 144, 3, "silu", "halves", torch.bfloat16, False, False, None)  # The widest tile.
@example(140, 520, 144, 3, "silu", "interleaved", torch.float16, True, True, None)
@given(
    st.sampled_from([1, 9, 70, 200]),
    st.sampled_from([1, 5, 48, 72]),
    st.sampled_from([1, 7, 16, 40, 136]),
    st.integers(3, 6),
    st.sampled_from(ACTIVATIONS),
    st.sampled_from(["none", "halves", "interleaved"]),
    *(dtypes, st.booleans(), st.booleans(), arches),
)
def test_any_shape_equals_the_reference(
    tokens, hidden, width, experts, activation, gate, dtype, bias, transposed, arch
):
    leaves, indices = problem(tokens, hidden, width, experts, gated=gate != "none", bias=bias)
    if transposed:
        leaves = {name: cases.relaid(t, "transposed") for name, t in leaves.items()}
    options = {"activation": activation, "gated": gate != "none", "recompute": transposed}
    with tiles_of(arch):
        compare(TRITON, leaves, indices, dtype, interleaved=gate == "interleaved", **options)


@pytest.mark.parametrize("activation", [*ACTIVATIONS, ClampedSwiGLU(1.702, 3.0)], ids=str)
def test_activations_are_right_at_their_kinks_and_extremes(activation):
    points = torch.tensor([-1e4, -100, -20, -3, -1e-3, 0, 1e-3, 1, 3, 4, 20, 100, 1e4])
    results = []
    for backend, device, dtype in [(*TRITON, torch.float32), ("torch", "cpu", torch.float64)]:
        x = torch.cartesian_prod(points, points).to(device, dtype).requires_grad_()
        routing = Routing(x.new_ones(len(x), 1), x.new_zeros(len(x), 1, dtype=torch.int64))
        w_in, w_out = torch.eye(2).to(x)[None], x.new_tensor([[[1.0], [0.0]]])
        options = {"activation": activation, "backend": backend, "fused": backend == "triton"}
        y = expert_mlp(x, routing, w_in, w_out, **options)[:, :1]
        scale = x.detach().abs().clamp(min=1).prod(1, keepdim=True)
        results.append((torch.cat([y, *torch.autograd.grad(y.sum(), x)], 1) / scale).cpu().double())
    torch.testing.assert_close(*results, rtol=2e-6, atol=1e-6)


@pytest.mark.parametrize("activation", [*ACTIVATIONS, ClampedSwiGLU()], ids=str)
def test_a_nan_reaches_its_own_token_and_no_other(activation):
    leaves, indices = problem(empty=0)
    leaves["x"][3, 0] = torch.nan
    options = {"activation": activation, "backend": "triton"}
    got = run(expert_mlp, leaves, indices, torch.float32, DEVICE, **options)
    for name in ("y", "x", "weights"):
        assert got[name].isnan().any(1).nonzero().tolist() == [[3]]


@pytest.mark.sampled(2)
@pytest.mark.parametrize(("recompute", "tokens"), paired([False, True], [20, 150]))
def test_backward_redraws_the_dropout_mask_of_forward(recompute, tokens):
    width, rate = 72, 0.25
    leaves, indices = problem(tokens, width, width, experts=2, k=1, empty=0)

    def dropped(leaves, **options):
        torch.manual_seed(0)
        options.update(dropout=rate, backend="triton")
        return run(expert_mlp, leaves, indices, torch.float16, DEVICE, **options)

    # Experts whose activation is 1 everywhere, and reaches the output unmixed, show the mask.
    probe = {name: torch.ones_like(leaves[name]) for name in ("x", "weights")}
    probe |= dict.fromkeys(("w_in", "w_out"), torch.eye(width).repeat(2, 1, 1))
    kept = dropped(probe, activation="relu", gated=False)["y"].cpu() > 0
    assert abs(kept.float().mean() - (1 - rate)) < 0.04
    assert len(kept.unique(dim=0)) == tokens
    assert kept.unique(dim=1).shape[1] > width - 5

    masks = iter(kept)
    options = {"activation": lambda v: reference.ACTIVATIONS["silu"](v) * next(masks) / (1 - rate)}
    expected = run(reference.expert_mlp, leaves, indices, torch.float64, **options)
    assert_near(dropped(leaves, recompute=recompute), expected, torch.float16)


def forward(x, indices, w_in, w_out, rows):
    experts, step = (
        (Projection(w_in), Projection(w_out)),
        nonlinearity_of("relu", False, False, 0.0),
    )
    weights = torch.ones_like(indices, dtype=torch.float32)
    return triton_backend.mlp_forward(Operands(x, weights, *experts, step), indices, rows, True)


def test_a_slot_beyond_max_rows_makes_its_token_nan_where_no_error_can_be_raised():
    x, weight = torch.ones(4, 1, device=DEVICE), torch.ones(2, 1, 1, device=DEVICE)
    indices = torch.tensor([[1], [0], [-1], [1]], device=DEVICE)
    with mock.patch.object(mlp, "check_rows_fit"):
        y, _ = forward(x, indices, weight, weight, 2)
    assert y.nan_to_num(-1).flatten().tolist() == [1, 1, 0, -1]


def test_rows_that_no_slot_fills_are_saved_as_zeros():
    x, weight = torch.ones(40, 1, device=DEVICE), torch.ones(2, 1, 1, device=DEVICE)
    indices = torch.tensor([[1]] + [[-1]] * 39, device=DEVICE)
    assert forward(x, indices, weight, weight, 40)[1].h.flatten().tolist() == [1] + [0] * 39


@interpreter_only
def test_decoding_reads_each_chosen_weight_once_and_no_other_in_four_launches():
    w_in, w_out = torch.ones(16, 96, 160).half(), torch.ones(16, 160, 96).half()
    with (
        interpreter.watch_loads() as loads,
        mock.patch.object(launch, "run", wraps=launch.run) as run,
    ):
        forward(torch.ones(2, 160).half(), torch.tensor([[3, 9], [9, 15]]), w_in, w_out, 4)
    assert run.call_count == 4
    addresses = np.concatenate(loads).astype(np.int64)
    for weight in (w_in, w_out):
        cells = (addresses - weight.data_ptr()) // 2
        reads = np.bincount(cells[(cells >= 0) & (cells < weight.numel())]).reshape(16, -1)
        assert [set(row) for row in reads] == [{int(e in (3, 9, 15))} for e in range(16)]
