"""A subclass of ``Router`` supplies the choice, and gets all the rest."""

import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import moe_core
from examples import custom_routers
from examples.custom_routers import HashRouter, ReLURouter, TopPRouter
from moe_core import Routing
from moe_torch import (
    MLPExperts,
    MoEBlock,
    Router,
    RoutingRecord,
    SparseMLP,
    add_lora,
    configure_routers,
    dequantize_experts,
    quantize_experts,
    record_routing,
    replay_routing,
    routing_stats,
    update_bias,
    with_aux_loss,
)
from tests import reference
from tests.layers.toys import MAIN_MODES, MODES, checkpointed, compiled, gradients, only, paired

H, E = 8, 6
IDS = torch.arange(10).view(2, 5)
MASK = IDS != 8
ROUTERS = {
    "relu": lambda **options: ReLURouter(H, E, 2, penalty=0.3, init_std=0.5, **options),
    "top-p": lambda **options: TopPRouter(H, E, 4, p=0.6, init_std=0.5, **options),
    "hash": lambda **options: HashRouter(H, E, 2, init_std=0.5, **options),
}


def layer_of(gate):
    gate = ROUTERS[gate]() if isinstance(gate, str) else gate
    return SparseMLP.from_parts(gate, MLPExperts(E, H, 4, init_std=0.5)).double()


def inputs_of(layer, ids=IDS):
    return {"token_ids": ids} if isinstance(layer.gate, HashRouter) else {}


def tokens():
    return torch.randn(2, 5, H, dtype=torch.float64, requires_grad=True)


def choosing(function, **options):
    kind = type("Mine", (Router,), {"choose": function})
    return kind(H, E, 2, **{"balance_coef": 0.0, "z_coef": 0.0} | options)


def dense_gates(kind, layer, logits):
    """Each paper's weights for all experts and its losses, over the real tokens alone."""
    probs, z = logits.softmax(-1), 0.001 * logits.logsumexp(-1).square().mean()
    if kind == "relu":
        load = (logits > 0).double().mean(0) * E / 2
        return logits.relu(), 0.3 * (load.float() * logits.relu().mean(0)).sum()
    if kind == "hash":
        chosen = torch.zeros_like(probs).scatter(1, layer.gate.table[IDS[MASK]], 1)
        return probs * chosen / (probs * chosen).sum(-1, keepdim=True), z
    better = probs[:, None] > probs[..., None]
    chosen = ((probs[:, None] * better).sum(-1) < 0.6) & (better.sum(-1) < 4)
    balance = 0.01 * E * (chosen.double().sum(0) / chosen.sum() * probs.mean(0)).sum()
    return probs * chosen, balance + z - 1e-4 * (probs * probs.log()).sum(-1).mean()


@pytest.mark.parametrize(("kind", "mode"), paired(ROUTERS, MAIN_MODES))
def test_the_examples_equal_their_dense_formulas_however_they_are_called(kind, mode):
    layer, x = layer_of(kind), tokens()
    gates, aux = dense_gates(kind, layer, x[MASK] @ layer.gate.weight.T)
    every = torch.arange(E).expand_as(gates)
    stacks = layer.experts.gate_up_proj, layer.experts.down_proj
    expected = reference.expert_mlp(x[MASK], (gates, every), *stacks)
    (3 * (expected.square().sum() + aux)).backward()
    wanted, dx, x.grad = gradients(layer), x.grad, None

    y = MODES[mode](lambda x, ids: layer(x, MASK, **inputs_of(layer, ids)))(x, IDS)
    (3 * with_aux_loss(y.square().sum(), layer)).backward()
    assert_close(y[MASK], expected)
    assert not y[~MASK].any()
    assert_close((gradients(layer), x.grad), (wanted, dx))
    stats = routing_stats(layer)[""]
    assert stats.counts.tolist() == (gates > 0).sum(0).tolist()
    assert list(stats.losses) == {"relu": ["sparsity"], "top-p": ["entropy"], "hash": []}[kind]
    if kind == "relu":
        assert routing_stats(layer, reset=True).flat()["moe/sparsity_loss"] == pytest.approx(
            aux.item()
        )
        assert routing_stats(layer)[""].losses == {}


@pytest.mark.long
@pytest.mark.parametrize("kind", ROUTERS)
def test_inductor_gives_the_eager_gradients(kind):
    layer, x, results = layer_of(kind), tokens(), []
    for call in (layer, compiled(layer, backend="inductor")):
        with_aux_loss(call(x, MASK, **inputs_of(layer)).square().sum(), layer).backward()
        results.append((gradients(layer), routing_stats(layer, reset=True).flat()))
    assert_close(*results)


def test_a_graph_break_inside_choose_loses_no_loss():
    def choose(self, logits, mask, indices=None):
        self.add_loss("first", logits.square().mean())
        torch._dynamo.graph_break()
        self.add_loss("second", logits.mean())
        return Router.choose(self, logits, mask, indices)

    layer, x, results = layer_of(choosing(choose)), tokens(), []
    for call in (layer, compiled(layer, fullgraph=False)):
        with_aux_loss(call(x).sum(), layer).backward()
        results.append((gradients(layer), routing_stats(layer, reset=True).flat()))
    assert_close(*results)


@pytest.mark.parametrize("kind", ROUTERS)
def test_replay_holds_the_choice_and_a_token_past_the_record_chooses_for_itself(kind):
    layer, x = layer_of(kind), tokens()
    with record_routing(layer) as record, torch.no_grad():
        layer(x[:, :4], **inputs_of(layer, IDS[:, :4]))
    layer.gate.weight.data.normal_()
    with record_routing(layer) as free:
        layer(x, **inputs_of(layer, IDS + 20))
    with replay_routing(layer, record), record_routing(layer) as held:
        layer(x, **inputs_of(layer, IDS + 20))
    assert not torch.equal(free.indices[""][:, :4], record.indices[""])
    assert_close(held.indices[""], torch.cat([record.indices[""], free.indices[""][:, 4:]], 1))


def test_counts_omit_empty_slots_and_come_before_dropping():
    indices = torch.tensor([[0, -1], [0, 1], [0, -1], [5, 5]])

    def choose(self, logits, mask, _=None):
        return torch.ones(4, 2), indices

    gate = choosing(choose, capacity_factor_train=1.0, min_capacity=0)
    _, routing = gate(torch.randn(4, H), torch.tensor([True, True, True, False]))
    assert routing.indices.tolist() == [[0, -1], [-1, 1], [-1, -1], [-1, -1]]
    assert routing.weights.tolist() == (routing.indices >= 0).tolist()
    routing.weights.sum().backward()
    stats = routing_stats(gate)[""]
    assert (stats.counts.tolist(), stats.dropped_share) == ([3, 1, 0, 0, 0, 0], 0.5)
    assert not gate.weight.grad.any(), "DDP would wait for this gradient"


@pytest.mark.sampled(2)
@pytest.mark.parametrize("mode", ["checkpoint", "reentrant", "compiled-in-reentrant"])
@pytest.mark.parametrize("rule", ["sign", "quantile"])
def test_choose_reads_its_forwards_bias_in_a_recomputation(rule, mode):
    def choose(self, logits, mask, indices=None):
        return moe_core.route(logits, 2, bias=self.e_score_correction_bias, indices=indices)

    layer, x = layer_of(choosing(choose, bias_rate=1.0, bias_rule=rule)), tokens()
    layer(x).square().sum().backward()
    expected = gradients(layer)
    y = MODES[mode](layer)(x)
    update_bias(layer)
    y.square().sum().backward()
    assert_close(gradients(layer), expected)
    assert not torch.allclose(layer(x), y)


def test_noise_reaches_a_subclass_in_training_only():
    layer, x = layer_of(ROUTERS["top-p"](noise="gaussian", noise_std=1.0)), tokens()
    assert not torch.equal(layer(x), layer(x))
    assert torch.equal(layer.eval()(x), layer(x))


@pytest.mark.parametrize("reentrant", [False, True])
def test_inputs_of_two_checkpointed_microbatches_in_flight_stay_apart(reentrant):
    block, batches = MoEBlock(layer_of("hash")), [(tokens(), tokens(), IDS + n) for n in (0, 50)]

    def call(x, read, ids):
        return block(x, router_input=read, token_ids=ids)

    for batch in batches:
        with_aux_loss(call(*batch).pow(3).sum(), block).backward()
    expected = gradients(block)
    for y in [checkpointed(call, reentrant)(*batch) for batch in batches]:
        with_aux_loss(y.pow(3).sum(), block).backward()
    assert_close(gradients(block), expected)


def test_the_router_input_is_read_by_the_router_alone():
    layer, x, read = layer_of(Router(H, E, 2, balance_coef=0, z_coef=0)), tokens(), tokens()
    routing = moe_core.route(read @ layer.gate.weight.T, 2)
    expected = reference.expert_mlp(x, routing, layer.experts.gate_up_proj, layer.experts.down_proj)
    y = layer(x, router_input=read)
    assert_close(*((t, torch.autograd.grad(t.square().sum(), (x, read))) for t in (y, expected)))
    with pytest.raises(ValueError, match=r"router_input has shape \(5, 8\)"):
        layer(x, router_input=read[0])


def test_two_threads_inside_choose_keep_their_own_losses():
    meeting = threading.Barrier(2, timeout=60)

    def choose(self, logits, mask, indices=None, *, size):
        meeting.wait()
        self.add_loss("mine", logits.new_tensor(size))
        meeting.wait()
        return Router.choose(self, logits, mask, indices)

    layer = layer_of(choosing(choose))
    with ThreadPoolExecutor(2) as pool:
        outputs = list(pool.map(lambda size: layer(tokens(), size=size), (1.0, 2.0)))
    for y, size in zip(outputs, (1.0, 2.0), strict=True):
        with_aux_loss(y.sum(), layer).backward()
        assert routing_stats(layer, reset=True)[""].losses == {"mine": size}


def test_a_subclass_copies_pickles_and_runs_over_packed_and_adapted_experts():
    layer = SparseMLP.from_parts(ReLURouter(64, 4, 2), MLPExperts(4, 64, 64))
    add_lora(quantize_experts(layer, "int4"), 2, 4).gate.requires_grad_()
    twin, x = dequantize_experts(pickle.loads(pickle.dumps(layer))), torch.randn(9, 64)
    results = []
    for each in (copy.deepcopy(layer), twin):
        with_aux_loss(each(x).sum(), each).backward()
        results.append(gradients(each))
    assert_close(*results)


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (lambda w, i: w, r"torch.float32 of shape \(3, 2\) on cpu; return Routing"),
        (lambda w, i: None, "a NoneType; return Routing"),
        (lambda w, i: (i, w), "floats and signed integers"),
        (lambda w, i: (w[:2], i[:2]), r"both of shape \(3, slots\)"),
        (lambda w, i: (w[:, 0], i[:, 0]), r"both of shape \(3, slots\)"),
        (lambda w, i: (w, i[:, :1]), r"both of shape \(3, slots\)"),
        (lambda w, i: (w, i + E), "no expert's; use 0 to num_experts - 1, or -1"),
        (lambda w, i: (w, i - E - 1), "no expert's"),
    ],
)
def test_a_wrong_result_names_the_class_and_the_fix(result, message):
    gate = choosing(lambda self, logits, mask, indices: result(*moe_core.route(logits, 2)))
    with pytest.raises(ValueError, match=f"Mine.choose returned .*{message}"):
        gate(torch.randn(3, H))


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.long)])
def test_a_wild_index_also_stops_a_compiled_layer(backend):
    gate = choosing(lambda self, logits, mask, indices: Routing(logits, logits.argsort() + 1))
    with pytest.raises(RuntimeError, match=r"Mine\.choose returned an index"):
        compiled(gate, backend=backend)(torch.randn(3, H))


@pytest.mark.parametrize("slots", [2, 3])
def test_ignoring_the_replayed_indices_is_refused(slots):
    gate = choosing(lambda self, logits, mask, indices: moe_core.route(logits, slots))
    record = RoutingRecord({"": torch.tensor([[0, 1]]).expand(30, 2)})
    with (
        replay_routing(gate, record),
        pytest.raises(ValueError, match=r"Mine\.choose .* other ind"),
    ):
        gate(torch.randn(30, H))


def test_wrong_inputs_losses_and_signatures_name_the_class_and_the_fix():
    x = tokens()
    with pytest.raises(
        TypeError, match=r"HashRouter got the unknown input 'ids'.* takes token_ids"
    ):
        MoEBlock(layer_of("hash"))(x, ids=IDS)
    with pytest.raises(TypeError, match=r"Router got the unknown input 'token_ids'.*subclass"):
        SparseMLP(E, H, 4).double()(x, token_ids=IDS)
    with pytest.raises(TypeError, match=r"HashRouter needs the input 'token_ids'; call layer"):
        layer_of("hash")(x)
    with pytest.raises(TypeError, match=r"Mine.choose must start with \(self, logits, mask, ind"):
        choosing(lambda self, logits: None)
    with pytest.raises(TypeError, match=r"Router\.choose cannot be assigned"):
        Router(H, E, 2).choose = print
    with pytest.raises(RuntimeError, match=r"ReLURouter\.add_loss works only inside choose"):
        ROUTERS["relu"]().add_loss("late", x.sum())
    for name, value, message in [
        ("z", x.sum(), "name='z'"),
        ("a", x, "reduce it"),
        ("a", 1, "int"),
    ]:
        gate = choosing(lambda self, *_, n=name, v=value: self.add_loss(n, v))
        with pytest.raises(ValueError, match=f"Mine.add_loss .*{message}"):
            gate(x)


class Plain(nn.Linear):
    def forward(self, x, mask=None):
        return (logits := super().forward(x)), moe_core.route(logits, 2)


class Around(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = Router(H, E, 2)

    def forward(self, x, mask=None):
        return self.inner(x.tanh(), mask)


@pytest.mark.parametrize(
    "use",
    [
        routing_stats,
        update_bias,
        lambda model: configure_routers(model, top_k=1),
        lambda model: record_routing(model).__enter__(),
        lambda model: with_aux_loss(torch.zeros(()), model),
    ],
)
@pytest.mark.parametrize(
    ("gate", "message"),
    [
        (lambda: Plain(H, E), "Plain, .* leave it out"),
        (Around, "Around, .* only the Router inside"),
    ],
)
def test_a_gate_that_is_no_router_is_named_in_a_warning(gate, message, use):
    model = nn.Sequential(layer_of(gate()), layer_of(Router(H, E, 2, bias_rate=0.1)))
    with pytest.warns(UserWarning, match=f"the gate of 0 is a {message}"):
        use(model)


@pytest.mark.parametrize("kind", only(ROUTERS, "relu"))
def test_each_example_learns_the_demo_text(kind):
    loss, shares = custom_routers.train(kind, 100)
    slots = shares.sum(1).mean()
    assert loss < 2.2  # A model of the previous byte alone cannot get below 2.3.
    assert 1 < slots < 3


class Gathering(Router):
    def choose(self, logits, mask, indices=None):
        indices = logits.detach().topk(self.top_k).indices
        return Routing(logits.gather(-1, indices).softmax(-1), indices)


def test_inductor_gives_a_choose_with_a_gather_its_gradient():
    torch.compiler.reset()
    torch.manual_seed(0)
    layer, x = SparseMLP.from_parts(Gathering(16, 6, 2), MLPExperts(6, 16, 32)), torch.randn(9, 16)
    results = []
    for call in (layer, torch.compile(layer, fullgraph=True)):
        with_aux_loss(call(x).square().sum(), layer).backward()
        results.append(gradients(layer))
    torch.testing.assert_close(*results)
