import copy
import gc
import math
import pickle
import warnings
import weakref
from unittest import mock

import pytest
import torch
from torch import nn

from moe_torch import SparseMLP, internals, routing_stats, set_aux_loss_scale, with_aux_loss
from tests.layers.toys import MAIN_MODES, MODES, checkpointed, router_gradient, tokens, toy


def only_aux(y, model):
    return with_aux_loss(0 * y.sum(), model)


@pytest.mark.parametrize("mode", MODES)
def test_the_loss_is_trained_and_counted_once_in_every_mode(mode):
    layer = toy()
    call = MODES[mode](layer)
    for step in (1, 2):
        only_aux(call(tokens(1, 1)), layer).backward()
        assert router_gradient(layer) == pytest.approx([0.375 * step, -0.375 * step])
    stats = routing_stats(layer)[""]
    assert stats.counts.tolist() == [4, 0]
    assert stats.balance_loss.item() == pytest.approx(1.5)


@pytest.mark.parametrize("mode", ["eager", "checkpoint", "reentrant", "compiled"])
def test_accumulation_divides_the_loss_with_forwards_in_flight(mode):
    layer = toy()
    call = MODES[mode](layer)
    for loss in [only_aux(call(tokens(1)), layer) for _ in range(4)]:
        (loss / 4).backward()
    assert router_gradient(layer) == pytest.approx([0.375, -0.375])


@pytest.mark.parametrize("mode", MAIN_MODES)
def test_a_sum_of_results_equals_their_separate_passes(mode):
    layer = toy()
    call = MODES[mode](layer)
    first, second, bare = (call(tokens(value)) for value in (1, -1, 1))
    # Either token alone has the gradient 0.375.
    total = 0.1 * only_aux(first, layer) + 0.7 * only_aux(second, layer) + only_aux(first, layer)
    with pytest.warns(UserWarning, match="not being trained"):
        (total + 0 * bare.sum()).backward()
    assert router_gradient(layer) == pytest.approx([1.8 * 0.375, -1.8 * 0.375])


def test_a_result_inside_another_is_trained_once():
    layer = toy()
    y = layer(tokens(1))
    with_aux_loss(0.5 * only_aux(y, layer) + 0 * y.sum(), layer).backward()
    assert router_gradient(layer) == pytest.approx([0.1875, -0.1875])


def test_the_loss_can_be_computed_inside_a_reentrant_checkpoint():
    layer = toy()
    (0.5 * checkpointed(lambda x: only_aux(layer(x), layer), True)(tokens(1))).backward()
    assert router_gradient(layer) == pytest.approx([0.1875, -0.1875])


def change_weight(layer):
    layer.gate.weight.data += 1  # The softmax stays as it is.


def move_by_one_ulp(layer):
    """Two steps of one ulp in opposite directions, which leave a sum of the bits as it was."""
    layer.gate.weight.data.view(torch.int32).add_(torch.tensor([[1], [-1]], dtype=torch.int32))


ENDS_OF_A_STEP = {
    "none": lambda layer: None,
    "weight": change_weight,
    "ulp": move_by_one_ulp,
    "cleared": lambda layer: layer.zero_grad(),
    "zeroed": lambda layer: layer.zero_grad(set_to_none=False),
}


@pytest.mark.parametrize("mode", MAIN_MODES)
def test_global_scope_takes_the_counts_of_the_step_so_far(mode):
    layer = toy(balance_scope="global")
    call = MODES[mode](layer)
    for name, end in ENDS_OF_A_STEP.items():
        layer.zero_grad()
        only_aux(call(tokens(1, 1, 1)), layer).backward()
        end(layer)
        before = 0 if layer.gate.weight.grad is None else layer.gate.weight.grad.clone()
        only_aux(call(tokens(-1, -1, -1)), layer).backward()
        # In one step f is even, and the loss has no gradient.
        expected = [0, 0] if name == "none" else [0.375, -0.375]
        assert (layer.gate.weight.grad - before).flatten().tolist() == pytest.approx(
            expected, abs=1e-6
        ), name


def test_global_scope_forgets_a_step_that_the_gradient_scaler_skips():
    layer = toy(balance_scope="global")
    optimizer, scaler = torch.optim.SGD(layer.parameters(), 0.1), torch.amp.GradScaler("cpu")
    for value, factor in ((-1, math.inf), (1, 0)):
        optimizer.zero_grad()
        scaler.scale(with_aux_loss(factor * layer(tokens(value)).sum(), layer)).backward()
        scaler.step(optimizer)
        scaler.update()
        loss = routing_stats(layer, reset=True)[""].balance_loss.item()
    assert loss == pytest.approx(1.5)
    assert router_gradient(layer) == pytest.approx([0.375, -0.375])


@pytest.mark.parametrize("mode", ["eager", "reentrant"])
def test_global_scope_forgets_a_failed_pass_whose_gradient_is_cleared(mode):
    layer, x = toy(balance_scope="global"), tokens(-1)
    x.register_hook(lambda grad: 1 // 0)
    with pytest.raises(ZeroDivisionError):
        only_aux(MODES[mode](layer)(x), layer).backward()
    gc.collect()
    layer.zero_grad()
    only_aux(layer(tokens(1)), layer).backward()
    assert router_gradient(layer) == pytest.approx([0.375, -0.375])


def test_global_scope_accumulates_in_a_loop_that_never_sets_a_gradient():
    layer = toy(balance_scope="global")
    for x in (tokens(1, 1, 1), tokens(-1)):
        (grad,) = torch.autograd.grad(only_aux(layer(x), layer), layer.gate.weight)
    # f = [0.75, 0.25] and P = [0.25, 0.75], so d/dlogit = 2 * 0.5 * 0.1875, times x = -1.
    assert grad.flatten().tolist() == pytest.approx([-0.1875, 0.1875])


def test_sequence_scope_sees_collapse_within_each_sequence():
    x = torch.tensor([[[1.0]] * 2, [[-1.0]] * 2])
    values = []
    for scope in ("microbatch", "sequence"):
        layer = toy(balance_scope=scope)
        only_aux(layer(x), layer).backward()
        values.append(routing_stats(layer)[""].balance_loss.item())
    assert values == pytest.approx([1, 1.5])


def test_default_losses_equal_the_formulas():
    torch.manual_seed(0)
    layer, x = SparseMLP(4, 8, 8, dtype=torch.float64), torch.randn(9, 8).double()
    loss = 0 * layer(x).sum() + 7
    total = with_aux_loss(loss, layer)
    assert total.item() == 7
    (3 * total).backward()

    weight = layer.gate.weight.detach().requires_grad_()
    logits = x @ weight.T
    share = logits.topk(2).indices.flatten().bincount(minlength=4).double() / 18
    balance, z = (
        4 * (share * logits.softmax(-1).mean(0)).sum(),
        logits.logsumexp(-1).square().mean(),
    )
    (3 * (0.01 * balance + 0.001 * z)).backward()
    torch.testing.assert_close(layer.gate.weight.grad, weight.grad, rtol=1e-12, atol=1e-15)
    assert routing_stats(layer)[""].z_loss.item() == pytest.approx(z.item())


def test_padding_enters_no_loss():
    layer = toy()
    only_aux(layer(tokens(1, -1, 1, 1), torch.tensor([1, 1, 0, 0])), layer).backward()
    stats = routing_stats(layer)[""]
    assert (stats.counts.tolist(), stats.balance_loss.item()) == ([1, 1], pytest.approx(1))


@pytest.mark.parametrize("scope", ["microbatch", "sequence", "global"])
def test_an_all_padding_batch_gives_zeros(scope):
    layer = toy(z_coef=1.0, balance_scope=scope)
    with_aux_loss(layer(tokens(1, 1)[None], torch.zeros(1, 2).bool()).sum(), layer).backward()
    stats = routing_stats(layer)[""]
    assert (stats.balance_loss.item(), stats.z_loss.item()) == (0, 0)
    assert router_gradient(layer) == [0, 0]


def test_each_layer_shows_its_own_collapse():
    favourites = [[math.exp(20 * (e == i)) for e in range(4)] for i in range(4)]
    model = nn.Sequential(*(toy(logits, [1.0] * 4) for logits in favourites))
    only_aux(model(tokens(1)), model).backward()
    assert [s.balance_loss.item() for s in routing_stats(model).values()] == pytest.approx([4] * 4)


def test_uncollected_losses_warn_once_and_train_nothing():
    layer = toy()
    only_aux(layer(tokens(1)), layer).backward()
    layer.zero_grad()
    with pytest.warns(UserWarning, match="with_aux_loss.*router_loss=False") as caught:  # noqa: PT031
        for _ in range(2):
            (0 * layer(tokens(1))).sum().backward()
    assert len(caught) == 1
    assert router_gradient(layer) == [0, 0]


def test_a_pipeline_stage_sets_the_scale_by_hand():
    layer = toy()
    set_aux_loss_scale(layer, 0.5)
    with warnings.catch_warnings(action="error"):
        layer(tokens(1)).backward(torch.zeros(1, 1))
    assert router_gradient(layer) == pytest.approx([0.1875, -0.1875])


@pytest.mark.filterwarnings("ignore:a router's auxiliary")
def test_a_failed_backward_leaves_no_scale_behind():
    layer = toy()
    y = layer(tokens(1))
    y.register_hook(lambda grad: 1 // 0)
    with pytest.raises(ZeroDivisionError):
        only_aux(y, layer).backward()
    (0 * layer(tokens(1))).sum().backward()
    assert router_gradient(layer) == [0, 0]


@pytest.mark.filterwarnings("ignore:a router's auxiliary")
def test_a_scale_ends_with_its_pass():
    layer = toy()
    y = layer(tokens(1))
    only_aux(y, layer).backward(retain_graph=True)
    (0 * y).sum().backward()
    assert router_gradient(layer) == pytest.approx([0.375, -0.375])


def test_a_layer_can_be_copied_between_forward_and_backward():
    layer = toy()
    layer(tokens(1))
    for twin in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        only_aux(twin(tokens(1)), twin).backward()
        assert router_gradient(twin) == pytest.approx([0.375, -0.375])
    assert routing_stats(layer)[""].counts.tolist() == [0, 0]


@pytest.mark.parametrize("mode", ["eager", "checkpoint", "reentrant"])
def test_a_trained_layer_is_freed_without_the_garbage_collector(mode):
    gc.disable()
    try:
        layer = toy(balance_scope="global", bias_rate=0.1)
        only_aux(MODES[mode](layer)(tokens(1)), layer).backward()
        routing_stats(layer)
        parameters = [weakref.ref(parameter) for parameter in layer.parameters()]
        del layer
        assert [parameter() for parameter in parameters] == [None] * 3
    finally:
        gc.enable()


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="no moe_torch router"):
        with_aux_loss(torch.ones(()), nn.Linear(1, 1))
    with pytest.raises(ValueError, match=r"loss has shape \(2,\)"):
        with_aux_loss(torch.ones(2), toy())
    with pytest.raises(ValueError, match=r"sequence.*batch"):
        toy(balance_scope="sequence")(tokens(1))


def test_a_deep_model_costs_no_walk_over_its_modules_or_its_graph():
    pytest.importorskip("transformers")
    from benchmarks.host_calls import deep_model

    model, batch = deep_model(48)
    with_aux_loss(model(**batch).loss, model).backward()
    loss, nodes, visited = model(**batch).loss, set(), []
    pending = [loss.grad_fn]
    while pending:
        fresh = {node for node, _ in pending.pop().next_functions if node is not None} - nodes
        nodes, pending = nodes | fresh, pending + list(fresh)
    walk = nn.Module.named_modules

    def named_modules(module, *args, **kwargs):
        visited.append(module)
        return walk(module, *args, **kwargs)

    with (
        mock.patch.object(internals, "earlier_nodes", wraps=internals.earlier_nodes) as expand,
        mock.patch.object(nn.Module, "named_modules", named_modules),
        warnings.catch_warnings(action="error"),  # A loss that is not trained would warn.
    ):
        with_aux_loss(loss, model).backward()
    assert 48 <= expand.call_count < len(nodes) / 10
    assert len(visited) < 30 < len(list(model.modules())) / 20


def test_a_layer_that_joins_or_leaves_a_model_between_steps_is_followed():
    first, second, model = toy(), toy(), nn.Sequential()
    for members in ([first], [first, second], [second, first], [second], [first]):
        while len(model):
            del model[0]
        model.extend(members)
        for layer in (first, second):
            layer.zero_grad()
        with warnings.catch_warnings(action="ignore"):
            with_aux_loss(0 * (first(tokens(1)) + second(tokens(1))).sum(), model).backward()
        assert [any(router_gradient(each)) for each in (first, second)] == [
            each in members for each in (first, second)
        ]


def test_a_gate_that_is_replaced_after_the_first_step_still_gets_its_warning():
    layer = toy()
    with_aux_loss(layer(tokens(1)).sum(), layer).backward()
    with pytest.warns(UserWarning, match="is a Sequential, so losses"):
        layer.gate = nn.Sequential(layer.gate)
