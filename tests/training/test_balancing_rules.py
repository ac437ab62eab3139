"""The quantile rule, and the losses of packed sequences."""

import pytest
import torch
from torch.testing import assert_close

import moe_core
from moe_torch import Router, routing_stats, update_bias, with_aux_loss
from moe_torch.distributed import load_checkpoint, save_checkpoint
from tests.layers.toys import MAIN_MODES, MODES, compiled, gradients

INDUCTOR = pytest.param("inductor", marks=pytest.mark.long)


def skewed(**options):
    torch.manual_seed(0)
    options = {"score": "sigmoid", "bias_rule": "quantile", "init_std": 0.3} | options
    gate = Router(16, 8, 2, bias=True, **options)
    gate.bias.data = torch.linspace(-1.5, 1.5, 8)
    return gate


def feed(gate, x, mask=None):
    gate(x, mask)[1].weights.square().sum().backward()


@pytest.mark.parametrize("score", ["softmax", "sigmoid", "sqrt_softplus"])
@pytest.mark.parametrize("rate", [None, 0.25])
def test_the_bias_goes_to_the_centred_quantile_of_cutoff_less_score(score, rate):
    gate, x = skewed(score=score, bias_rate=rate), torch.randn(20000, 16)
    logits = gate(x)[0].detach()
    scores = {"softmax": logits.softmax(-1), "sigmoid": logits.sigmoid()}
    scores = scores.get(score, torch.nn.functional.softplus(logits).sqrt())
    for _ in range(3):
        old = gate.e_score_correction_bias.clone()
        solved = ((scores + old).topk(3).values[:, 2:] - scores).quantile(2 / 8, dim=0)
        feed(gate, x)
        update_bias(gate)
        expected = old.lerp(solved - solved.mean(), rate or 1.0)
        assert_close(gate.e_score_correction_bias, expected, rtol=0, atol=1e-3)


def test_a_few_updates_even_out_the_load():
    gate, x, loads = skewed(), torch.randn(4000, 16), []
    for _ in range(16):
        feed(gate, x)
        loads.append(routing_stats(gate, reset=True)[""].max_over_mean)
        update_bias(gate)
    assert loads[0] > 2
    assert loads[-1] < 1.01


@pytest.mark.parametrize("mode", [*MAIN_MODES, INDUCTOR])
def test_microbatches_padding_and_a_restart_inside_the_step_change_no_bit(mode, tmp_path):
    whole, first, second, x = *(skewed().double() for _ in range(3)), torch.randn(60, 16).double()
    feed(whole, x[:50])
    feed(first, x[:20])
    save_checkpoint(tmp_path, first)
    load_checkpoint(tmp_path, second)
    wrap = MODES.get(mode, lambda function: compiled(function, backend="inductor"))
    call = wrap(lambda x: second(x, torch.arange(40) < 30)[1].weights)
    call(x[20:].requires_grad_()).square().sum().backward()
    for gate in (whole, second, second):  # With no tokens, an update changes nothing.
        update_bias(gate)
    assert whole.e_score_correction_bias.any()
    assert torch.equal(whole.e_score_correction_bias, second.e_score_correction_bias)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bias_rule": "median"}, "bias_rule='median' is not one of"),
        ({"bias_rate": 2.0}, "bias_rate=2.0 is a share"),
        ({"groups": (4, 2)}, "assumes a plain top-k"),
        ({"policy": "sinkhorn"}, "balances by itself"),
    ],
)
def test_what_the_quantile_rule_cannot_balance_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        skewed(**options)


@pytest.mark.parametrize("mode", [*MAIN_MODES, INDUCTOR])
def test_packed_documents_have_the_loss_and_gradient_of_separate_ones(mode):
    gate = Router(8, 4, 2, balance_scope="sequence", balance_coef=1.0, z_coef=0.0, init_std=1.0)
    x, ids = torch.randn(2, 7, 8), torch.tensor([[5, 5, 5, 2, 2, 2, 2], [5, 5, 9, 9, 9, 9, 0]])
    documents = [x[0, :3], x[0, 3:], x[1, :2], x[1, 2:6]]
    for document in documents:
        (with_aux_loss(0 * gate(document[None])[1].weights.sum(), gate) / 4).backward()
    expected = gradients(gate), routing_stats(gate, reset=True)[""].balance_loss
    wrap = MODES.get(mode, lambda function: compiled(function, backend="inductor"))
    call = wrap(lambda x: gate(x, ids > 0, sequence_ids=ids)[1].weights)
    with_aux_loss(0 * call(x.requires_grad_()).sum(), gate).backward()
    assert_close((gradients(gate), routing_stats(gate)[""].balance_loss), expected)


def test_a_sequence_loss_and_a_global_loss_train_together():
    losses = {"balance_coef": 0.7, "sequence_balance_coef": 0.2, "z_coef": 0.0}
    gate, batches = Router(8, 4, 2, balance_scope="global", **losses), torch.randn(2, 3, 5, 8)
    counts, total, by_sequence = 0, 0, []
    for x in batches:
        indices = (logits := x @ gate.weight.T).topk(2).indices
        counts = counts + indices.flatten().bincount(minlength=4)
        by_sequence.append(sum(map(moe_core.balance_loss, logits, indices)) / 3)
        total += 0.7 * moe_core.balance_loss(logits, indices, counts=counts) + 0.2 * by_sequence[-1]
        with_aux_loss(0 * gate(x)[1].weights.sum(), gate).backward()
    assert_close(gate.weight.grad, torch.autograd.grad(total, gate.weight)[0])
    assert_close(routing_stats(gate)[""].losses["sequence_balance"], sum(by_sequence) / 2)


def test_wrong_sequence_ids_are_refused():
    gate, x = Router(8, 4, 2, sequence_balance_coef=0.1), torch.randn(5, 8)
    with pytest.raises(ValueError, match=r"sequence_balance_coef needs x\[batch.* or sequence_ids"):
        gate(x)
    with pytest.raises(ValueError, match=r"sequence_ids has shape \(4,\)"):
        gate(x, sequence_ids=torch.arange(4))
    with pytest.raises(TypeError, match="sequence_ids has dtype"):
        gate(x, sequence_ids=torch.zeros(5))
