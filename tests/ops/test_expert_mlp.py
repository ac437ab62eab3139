import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

from moe_core import Routing, route
from moe_torch import ClampedSwiGLU, MLPExperts, add_lora, expert_mlp
from tests import reference
from tests.conftest import Target
from tests.layers.toys import paired
from tests.ops.cases import assert_near, compare, problem, run

CPU = Target("torch", "cpu")
PLAIN = ["relu", "gelu", "gelu_tanh", "silu", "relu2", torch.tanh]
GATED = [*PLAIN, "swiglu", ClampedSwiGLU(1.5, 0.7001)]
LEAVES = ["x", "weights", "w_in", "w_out", "b_in", "b_out"]


@pytest.fixture(autouse=True)
def fresh_memory_is_nan(request):
    """Exposes whatever stays unwritten."""
    on_gpu = "cuda" in request.node.name  # Where cuBLAS would need an environment variable.
    torch.use_deterministic_algorithms(True, warn_only=on_gpu)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize(
    ("activation", "gated"), [(a, False) for a in PLAIN] + [(a, True) for a in GATED]
)
def test_every_activation_equals_the_reference(target, activation, gated):
    compare(target, *problem(gated=gated, bias=True), activation=activation, gated=gated)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("path", [{}, {"recompute": True}, {"fused": False}], ids=str)
def test_every_dtype_and_path_equals_the_reference(target, dtype, path):
    got = compare(target, *problem(), dtype, **path)
    assert got["y"].dtype == dtype


@pytest.mark.parametrize("name", LEAVES)
@pytest.mark.parametrize("alone", [True, False])
def test_frozen_inputs_leave_the_other_gradients_right(target, name, alone):
    frozen = [other for other in LEAVES if (other == name) == alone]
    compare(target, *problem(bias=True), frozen=frozen)


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("options", [{"tokens": 0}, {"tokens": 1}, {"empty": 1}], ids=str)
def test_no_work_gives_zeros(target, options, fused):
    compare(target, *problem(bias=True, **options), fused=fused)


def test_strided_inputs_equal_the_reference(target):
    leaves, indices = problem(bias=True)
    leaves = {name: t.mT.contiguous().mT for name, t in leaves.items()}
    compare(target, leaves, indices.T.contiguous().T, interleaved=True)


@settings(max_examples=120, deadline=None, derandomize=True)
@given(
    tokens=st.sampled_from([1, 2, 3, 17, 40, 150]),
    hidden=st.sampled_from([1, 5, 32, 130]),
    width=st.sampled_from([1, 3, 48]),
    experts=st.integers(2, 9),
    activation=st.sampled_from(["silu", "gelu", ClampedSwiGLU(1.5, 0.7001)]),
    flags=st.tuples(*[st.booleans()] * 5),
    frozen=st.sets(st.sampled_from(LEAVES[:4]), max_size=3),
)
def test_any_shape_equals_the_reference(tokens, hidden, width, experts, activation, flags, frozen):
    bias, interleaved, recompute, transposed, full = flags
    k = min(experts, 3)
    leaves, indices = problem(tokens, hidden, width, experts, k, True, bias, 0 if full else 0.3)
    if transposed:
        leaves |= {name: leaves[name].mT.contiguous().mT for name in ("w_in", "w_out")}
    options = {"activation": activation, "interleaved": interleaved, "recompute": recompute}
    compare(CPU, leaves, indices, torch.float64, frozen, **options)


def test_an_expert_chosen_twice_counts_twice(target):
    leaves, indices = problem(empty=0)
    compare(target, leaves, indices[:, :1].repeat(1, 2))


@pytest.mark.parametrize("path", [{}, {"recompute": True}, {"fused": False}], ids=str)
@pytest.mark.parametrize("dropout", [0.0, 0.4])
def test_gradcheck(path, dropout):
    leaves, indices = problem(4, 3, 2, 3, bias=True)

    def function(x, weights, w_in, w_out, b_in, b_out):
        torch.manual_seed(0)
        routing = Routing(weights, indices)
        return expert_mlp(x, routing, w_in, w_out, b_in=b_in, b_out=b_out, dropout=dropout, **path)

    inputs = [t.requires_grad_() for t in leaves.values()]
    assert torch.autograd.gradcheck(function, inputs)
    if path == {"fused": False}:
        options = {"fast_mode": True, "check_batched_grad": False}
        assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True, **options)
        assert torch.autograd.gradgradcheck(function, inputs, check_fwd_over_rev=True, **options)
        assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)


def test_fused_second_derivative_names_the_way_out():
    leaves, indices = problem()
    x = leaves["x"].requires_grad_()
    y = expert_mlp(x, Routing(leaves["weights"], indices), leaves["w_in"], leaves["w_out"])
    (grad,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="fused=False"):
        grad.sum().backward()


@pytest.mark.parametrize("recompute", [False, True])
def test_dropout_comes_after_the_activation_and_backward_redraws_it(target, recompute):
    x = torch.ones(64, 32, device=target.device, requires_grad=True)
    eye = torch.eye(32, device=target.device)[None]
    routing = Routing(x.new_ones(64, 1), x.new_zeros(64, 1).long())
    options = {"activation": "relu2", "gated": False, "recompute": recompute}
    torch.manual_seed(0)
    y = expert_mlp(x, routing, eye, eye, dropout=0.25, backend=target.backend, **options)
    y.sum().backward()
    assert y.unique().tolist() == pytest.approx([0, 4 / 3])
    assert (y == 0).float().mean().item() == pytest.approx(0.25, abs=0.04)
    assert len((y == 0).unique(dim=0)) == 64
    torch.testing.assert_close(x.grad, 2 * y.detach())


@pytest.mark.parametrize("fused", [True, False])
def test_slots_are_summed_in_fp32(target, fused):
    def ones(*shape):
        return torch.ones(shape, dtype=torch.bfloat16, device=target.device)

    w_out = torch.tensor([256, 1, 1, -256]).to(ones()).view(4, 1, 1)
    routing = Routing(ones(3, 4), torch.arange(4, device=target.device).expand(3, 4))
    x = ones(3, 1).requires_grad_()
    options = {"activation": "relu", "gated": False, "fused": fused, "backend": target.backend}
    y = expert_mlp(x, routing, ones(4, 1, 1), w_out, **options)
    y.sum().backward()
    assert y.flatten().tolist() == x.grad.flatten().tolist() == [2, 2, 2]


@pytest.mark.parametrize("fused", [True, False])
def test_a_bias_is_added_before_rounding(target, fused):
    def tensor(values):
        return torch.tensor(values, dtype=torch.bfloat16, device=target.device)

    # 256 + 1 is no bf16 number.
    x, w_in, b_in = tensor([[256, 1]]).requires_grad_(), tensor([[[1, 1]]]), tensor([[-256]])
    routing = Routing(tensor([[1]]), tensor([[0]]).long())
    options = {"activation": "relu", "gated": False, "fused": fused, "backend": target.backend}
    assert expert_mlp(x, routing, w_in, w_in.mT, b_in=b_in, **options).tolist() == [[1, 1]]


def test_a_run_repeats_bit_for_bit(target):
    first, second = (compare(target, *problem(40, k=4), torch.bfloat16) for _ in range(2))
    assert all(torch.equal(first[name], second[name]) for name in first)


def test_nan_stays_in_its_token(target):
    leaves, indices = problem(empty=0)
    leaves["x"][3] = torch.nan
    got = run(expert_mlp, leaves, indices, torch.float32, target.device, backend=target.backend)
    for name in ("y", "x"):
        assert got[name].isnan().any(-1).nonzero().flatten().tolist() == [3]
    assert got["w_out"].isnan().flatten(1).any(-1).sum() == 2


def test_autocast_gives_half_output_and_full_gradients(target):
    def function(*args, **kwargs):
        with torch.autocast(target.device, torch.bfloat16):
            return expert_mlp(*args, **kwargs, backend=target.backend)

    got = run(function, *problem(bias=True), torch.float32, target.device)
    assert_near(got, run(reference.expert_mlp, *problem(bias=True), torch.float64), torch.bfloat16)
    assert (got["y"].dtype, got["w_in"].dtype) == (torch.bfloat16, torch.float32)


def test_backward_can_run_twice(target):
    leaves, indices = problem()
    x, weights, w_in, w_out = (
        t.float().to(target.device).requires_grad_() for t in leaves.values()
    )
    routing = Routing(weights, indices.to(target.device))
    y = expert_mlp(x, routing, w_in, w_out, backend=target.backend).sum()
    first, second = (torch.autograd.grad(y, (x, w_in), retain_graph=True) for _ in range(2))
    assert all(map(torch.equal, first, second))


def test_backward_leaves_a_large_saved_tensor_untouched():
    x, kept = torch.randn(2100, 4, requires_grad=True), []
    weights = torch.randn(4, 2048, 4), torch.randn(4, 4, 1024)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        y = expert_mlp(x, route(torch.randn(2100, 4), 2), *weights)
    before = [t.clone() for t in kept]
    y.sum().backward()
    assert max(t.nbytes for t in kept) > 32 << 20
    assert all(map(torch.equal, kept, before))


@pytest.mark.parametrize("fused", [True, False])
def test_a_clamp_has_the_installed_torchs_gradient_at_its_limit(target, fused):
    x = torch.cartesian_prod(*[torch.tensor([-2.0, -1, 0.5, 1, 2])] * 2).double()
    leaves = {"x": x, "weights": torch.ones(25, 1), "w_in": torch.eye(2)[None]}
    leaves["w_out"] = torch.ones(1, 2, 1)
    indices, activation = torch.zeros(25, 1, dtype=torch.int64), ClampedSwiGLU(limit=1.0)
    compare(target, leaves, indices, activation=activation, fused=fused)


def test_without_grad_equals_with_grad(target):
    for tokens in (1, 4, 40):
        leaves, indices = problem(tokens, bias=True)
        expected = run(reference.expert_mlp, leaves, indices, torch.float64)
        rest = {name: t.float().to(target.device) for name, t in leaves.items()}
        routing = Routing(rest.pop("weights"), indices.to(target.device))
        with torch.inference_mode():
            y = expert_mlp(rest.pop("x"), routing, **rest, backend=target.backend)
        assert_near({"y": y}, {"y": expected["y"]}, torch.float32)


def test_saves_only_the_input_and_the_first_projection():
    tokens, hidden, width, k = 128, 256, 128, 4
    x = torch.randn(tokens, hidden, requires_grad=True)
    w_in, w_out = torch.randn(8, 2 * width, hidden), torch.randn(8, hidden, width)
    routing = route(torch.randn(tokens, 8), k)
    _, saved = reference.saved_bytes(lambda: expert_mlp(x, routing, w_in, w_out), (w_in, w_out))
    assert 1 <= saved / (4 * (tokens * hidden + 2 * tokens * k * width)) <= 1.02


def test_max_rows_bounds_the_filled_slots(target):
    leaves, indices = problem()
    filled = int((indices >= 0).sum())
    compare(target, leaves, indices, max_rows=filled)
    with pytest.raises(ValueError, match=f"{filled} slots are filled"):
        compare(CPU, leaves, indices, max_rows=filled - 1)


@pytest.mark.parametrize("rank", [0, 2])
def test_operators_pass_opcheck(target, rank):
    leaves, indices = problem(bias=True, empty=0)
    x, weights, w_in, w_out, b_in, b_out = leaves.values()
    factors = [torch.randn(5, rank, 10), torch.randn(5, 12, rank)] if rank else [None, None]
    tensors = [x, weights, w_in, b_in, *factors, None, None, w_out, b_out, *[None] * 4]
    tensors = [t if t is None else t.float().to(target.device).requires_grad_() for t in tensors]
    options = ("dense", 2.0, "dense", 1.0, "silu", True, False, 0.0, 0.0, 0.0, False)
    args = (*tensors, indices.to(target.device), None, indices.numel(), True)
    args += (*options, target.backend)
    results = torch.library.opcheck(torch.ops.moe_torch.expert_mlp.default, args)
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": torch.ones(3, 5)}, ValueError, r"x has shape \(3, 5\)"),
        ({"x": torch.ones(2, 4)}, ValueError, "routing.indices has shape"),
        ({"x": torch.ones(3, 4).long()}, TypeError, "x has dtype torch.int64"),
        ({"x": torch.ones(3, 4).half()}, TypeError, "w_in has torch.float32"),
        ({"x": torch.ones(3, 4, device="meta")}, ValueError, "meta"),
        ({"w_in": torch.ones(2, 3, 4)}, ValueError, "w_in has shape"),
        ({"w_out": torch.ones(4, 3)}, ValueError, "w_out has shape"),
        ({"b_out": torch.ones(2, 3)}, ValueError, "b_out has shape"),
        ({"routing": Routing(torch.ones(3, 1), torch.full((3, 1), 2))}, ValueError, "indices"),
        ({"routing": Routing(torch.ones(3, 1), torch.ones(3, 1))}, TypeError, "indices"),
        ({"routing": torch.ones(3, 1)}, TypeError, "routing"),
        ({"activation": "swish"}, ValueError, "activation='swish'"),
        ({"activation": torch.nn.ReLU}, TypeError, "activation"),
        ({"activation": "swiglu", "gated": False}, ValueError, "needs a gate"),
        ({"dropout": 1.0}, ValueError, "dropout"),
        ({"backend": "cuda"}, ValueError, "backend='cuda'"),
    ],
)
def test_bad_input_is_named(change, error, message):
    arguments = {
        "x": torch.ones(3, 4),
        "routing": route(torch.ones(3, 2), 1),
        "w_in": torch.ones(2, 6, 4),
        "w_out": torch.ones(2, 4, 3),
    }
    with pytest.raises(error, match=message):
        expert_mlp(**arguments | change)


@pytest.mark.sampled(2)
@pytest.mark.parametrize(("adapted", "recompute"), paired([False, True], [None, "full"]))
def test_the_halves_of_a_split_backward_equal_the_whole_and_repeat_no_product(
    target, adapted, recompute
):
    options = {"bias": True, "dropout": 0.2, "recompute": recompute, "backend": target.backend}
    experts = MLPExperts(3, 16, 16, **options, device=target.device)
    for parameter in add_lora(experts, 2, 4).adapter.parameters() if adapted else ():
        torch.nn.init.normal_(parameter)
    x, dy, other = torch.randn(3, 9, 16, device=target.device).unbind()
    weights = [parameter for parameter in experts.parameters() if parameter.requires_grad]
    y = experts(x.requires_grad_(), route(torch.randn(9, 3, device=target.device), 2))

    def backward(*passes):
        with FlopCounterMode(display=False) as counter:
            grads = [
                g for t, grad in passes for g in torch.autograd.grad(y, t, grad, retain_graph=True)
            ]
        return grads, counter.get_total_flops()

    whole = backward(([x, *weights], dy))
    torch.testing.assert_close(backward(([x], dy), (weights, dy)), whole)
    # What the first half kept is of no use to a pass with another gradient.
    torch.testing.assert_close(backward(([x], other), (weights, dy))[0][1:], whole[0][1:])
