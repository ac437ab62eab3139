"""The core under ``torch.compile`` and ``torch.func``, and on tensors that hold no values."""

import re

import pytest
import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close

import moe_core
from moe_core import attach_loss, barrier, scale_gradient

E = 6


@pytest.fixture(autouse=True)
def fresh():
    torch._dynamo.reset()
    torch.manual_seed(0)


def compiled(function, **options):
    return torch.compile(function, backend="aot_eager", fullgraph=True, **options)


def layer(x, logits, mask):
    routing = moe_core.route(logits, 2, mask=mask)
    losses = moe_core.balance_loss(logits, routing.indices, mask=mask)
    losses = losses + moe_core.z_loss(logits, mask=mask)
    capacity = moe_core.expert_capacity(x.shape[0], E, 2, 0.7)
    weights, indices = moe_core.apply_capacity(routing, E, capacity)
    permutation = moe_core.sort_by_expert(indices, E)
    rows = moe_core.permute(x, permutation).tanh()
    return attach_loss(moe_core.combine(rows, permutation, weights), losses, 0.1)


def everything_else(x, logits, mask):
    bias = torch.linspace(0, 0.1, E, device=x.device)
    grouped = moe_core.route(logits, 2, score="sigmoid", bias=bias, groups=(3, 2), mask=mask)
    balanced = moe_core.sinkhorn_route(logits, 2, iterations=2, score="sqrt_softplus", mask=mask)
    capacity = moe_core.expert_capacity(mask.sum(), E, 2, 0.7)
    chosen = moe_core.expert_choice_route(logits, capacity, mask=mask)
    kept = moe_core.apply_capacity(grouped, E, 2, priority="weight")
    permutation = moe_core.sort_by_expert(kept.indices, E)
    rows = moe_core.permute(x, permutation, capacity=2).tanh()
    y = moe_core.combine(rows, permutation, kept.weights, capacity=2)
    counts = moe_core.expert_counts(grouped.indices, E)
    numbers = moe_core.bias_update(bias, counts, 0.1) + moe_core.load_stats(counts).entropy
    probs = moe_core.routing_map(balanced, E)[0] + moe_core.routing_map(chosen, E)[0]
    return torch.cat([scale_gradient(y, 0.5), probs + numbers], -1)


def inputs(tokens, device="cpu", dtype=torch.float32):
    x, logits = torch.randn(tokens, 5, dtype=dtype), torch.randn(tokens, E, dtype=dtype)
    logits[0], logits[1, 1:] = 0, -torch.inf
    mask = torch.arange(tokens) != 2
    return x.to(device).requires_grad_(), logits.to(device).requires_grad_(), mask.to(device)


def with_gradients(function, x, logits, mask):
    y = function(x, logits, mask)
    return y, *torch.autograd.grad(y.square().sum(), (x, logits))


def test_a_layer_is_one_graph_for_every_load_and_token_count(device):
    counter = CompileCounterWithBackend("aot_eager")
    graph = torch.compile(layer, backend=counter, fullgraph=True, dynamic=True)
    for tokens in (9, 9, 20, 33):
        case = inputs(tokens, device)
        assert_close(with_gradients(graph, *case), with_gradients(layer, *case))
    assert counter.frame_count == 1


def test_every_other_function_compiles_without_a_break(device):
    case = inputs(9, device)
    expected = with_gradients(everything_else, *case)
    assert_close(with_gradients(compiled(everything_else), *case), expected)


def test_inductor_gives_the_eager_gradients(device):
    case = inputs(9, device)
    graph = torch.compile(layer, fullgraph=True)
    assert_close(with_gradients(graph, *case), with_gradients(layer, *case))


@pytest.mark.skipif(not barrier.IS_NEEDED, reason="this torch has the fix")
@pytest.mark.parametrize("function", [layer, everything_else])
def test_on_a_cpu_only_a_barrier_reads_a_scatter(function):
    """Whether Inductor misplaces a reader depends on the sizes, so no one case can show it."""
    readers = []

    def inspect(graph, _):
        for node in graph.graph.nodes:
            if re.match(r"aten\.(scatter|index_add|index_put|index_copy)", str(node.target)):
                readers.extend(str(user.target) for user in node.users)
        return make_boxed_func(graph.forward)

    graph = torch.compile(function, backend=aot_autograd(fw_compiler=inspect), fullgraph=True)
    with_gradients(graph, *inputs(9))
    assert set(readers) == {"moe_core.barrier.default"}


def test_an_exported_graph_holds_only_torchs_operators():
    class Route(torch.nn.Module):
        def forward(self, logits):
            return moe_core.routing_map(moe_core.route(logits, 2), E)

    assert (
        "ops.moe_core" not in torch.export.export(Route(), (torch.randn(9, E),)).graph_module.code
    )


def test_noise_and_random_dropping_compile():
    def noisy(logits):
        logits = moe_core.add_noise(moe_core.add_noise(logits, "jitter"), "gaussian")
        return moe_core.apply_capacity(moe_core.route(logits, 1), E, 2, priority="random").indices

    graph, logits = compiled(noisy), torch.zeros(99, E)
    assert moe_core.expert_counts(graph(logits), E).tolist() == [2] * E
    assert not torch.equal(graph(logits), graph(logits))


def test_a_wild_index_is_an_empty_slot_where_values_cannot_be_read():
    def counts(indices):
        return moe_core.sort_by_expert(indices, 2).counts

    assert compiled(counts)(torch.tensor([[1, 2], [-7, 2**40]])).tolist() == [0, 1]


@pytest.mark.parametrize("function", [layer, everything_else])
def test_no_shape_depends_on_a_value(function):
    shapes = [t.shape for t in with_gradients(function, *inputs(9))]
    assert [t.shape for t in with_gradients(function, *inputs(9, "meta"))] == shapes


@pytest.mark.parametrize("function", [layer, everything_else])
def test_vmap_of_grad_equals_a_loop(function):
    cases = [inputs(7) for _ in range(3)]
    grad = torch.func.grad(lambda *case: function(*case).square().sum(), argnums=(0, 1))
    got = torch.vmap(grad)(*(torch.stack(parts).detach() for parts in zip(*cases, strict=True)))
    expected = zip(*(with_gradients(function, *case)[1:] for case in cases), strict=True)
    assert_close(got, tuple(map(torch.stack, expected)))


@pytest.mark.parametrize("score", ["softmax", "sigmoid", "sqrt_softplus"])
def test_forward_mode_and_second_derivatives_are_right(score):
    def function(x, logits):
        weights, indices = moe_core.route(logits, 2, score=score, mask=mask)
        permutation = moe_core.sort_by_expert(indices, E)
        y = moe_core.combine(moe_core.permute(x, permutation).tanh(), permutation, weights)
        return y + moe_core.balance_loss(logits, indices, score=score, mask=mask)

    x, logits, mask = inputs(4, dtype=torch.float64)
    logits.data[0] = torch.arange(E) - 43.5  # On both sides of the switch in sqrt_softplus.
    assert torch.autograd.gradcheck(function, (x, logits), check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, (x, logits), fast_mode=True)


def identities(w, scale):
    """Its gradient is ``scale * (3 + 2 * w)``."""
    return attach_loss(scale_gradient(3 * w, scale), w.square().sum(), scale).sum()


@pytest.mark.parametrize("scale", [0.5, torch.tensor(0.5)])
@pytest.mark.parametrize("wrap", [lambda f: f, compiled], ids=["eager", "compiled"])
@pytest.mark.parametrize(
    "transform",
    [torch.func.grad, torch.func.jacrev, lambda f: torch.vmap(torch.func.grad(f), (0, None))],
    ids=["grad", "jacrev", "vmap_of_grad"],
)
def test_the_identities_work_under_torch_func(transform, wrap, scale):
    w = torch.randn(3, 2)
    assert_close(wrap(transform(identities))(w, scale), 0.5 * (3 + 2 * w))


@pytest.mark.parametrize("wrap", [lambda f: f, compiled], ids=["eager", "compiled"])
def test_the_identities_keep_their_backward_on_a_transforms_own_input(wrap):
    w = torch.randn(3)
    grad = torch.func.grad(lambda w: scale_gradient(w, 0.5).sum())
    assert_close(wrap(grad)(w), torch.full((3,), 0.5))
    grad = torch.func.grad(lambda loss: attach_loss(w, loss, 0.5).sum() + loss)
    assert wrap(grad)(torch.tensor(2.0)) == 1.5


@pytest.mark.parametrize("wrap", [lambda f: f, compiled], ids=["eager", "compiled"])
def test_backward_through_vmap_keeps_the_identities(wrap):
    w = torch.randn(3, 2, requires_grad=True)
    wrap(torch.vmap(lambda row: identities(row, 0.5)))(w).sum().backward()
    assert_close(w.grad, 0.5 * (3 + 2 * w))


def test_forward_mode_scales_the_tangent_and_ignores_the_loss():
    _, tangent = torch.func.jvp(lambda w: identities(w, 0.5), (torch.ones(2),), (torch.ones(2),))
    assert tangent == 3


@pytest.mark.parametrize("wrap", [lambda f: f, compiled], ids=["eager", "compiled"])
def test_a_tensor_scale_is_read_at_backward_time(wrap, device):
    w, scale = torch.randn(3, device=device, requires_grad=True), torch.zeros((), device=device)
    y = wrap(identities)(w, scale)
    scale.fill_(0.25)
    y.backward()
    assert_close(w.grad, 0.25 * (3 + 2 * w))


def test_the_results_of_the_identities_can_be_changed_in_place():
    w = torch.ones(2, requires_grad=True)
    attach_loss(scale_gradient(w, 0.5).mul_(2), w.sum()).mul_(3).sum().backward()
    assert (w.tolist(), w.grad.tolist()) == ([1, 1], [4, 4])
