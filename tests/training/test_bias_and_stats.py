import math

import pytest
import torch
from torch import nn

from moe_torch import Router, SparseMLP, routing_stats, update_bias
from tests.layers.toys import MAIN_MODES, MODES, tokens, toy


def biased(**options):
    return toy(bias_rate=0.001, balance_coef=None, z_coef=None, **options)


@pytest.mark.parametrize("mode", MAIN_MODES)
def test_recomputation_counts_tokens_once(mode):
    layer = biased()
    MODES[mode](layer)(tokens(1, 1, 1, -1)).sum().backward()
    update_bias(layer)
    assert routing_stats(layer)[""].counts.tolist() == [3, 1]
    assert layer.gate.e_score_correction_bias.tolist() == pytest.approx([-0.001, 0.001])


@pytest.mark.sampled(2)
@pytest.mark.parametrize("mode", MAIN_MODES)
@pytest.mark.parametrize("frozen", [False, True])
def test_two_backward_passes_count_a_forward_once(mode, frozen):
    layer = biased()
    layer.gate.requires_grad_(not frozen)
    x = tokens(1, 1, 1, -1)
    # Only the factor needs a gradient, as a reentrant checkpoint asks of some input.
    call = MODES[mode](lambda x, factor: layer(x) * layer(-x) * factor)
    with torch._functorch.config.patch(donated_buffer=False):
        y = call(x.detach(), torch.ones((), requires_grad=True))
        for _ in range(2):
            y.sum().backward(retain_graph=True)
            assert routing_stats(layer)[""].counts.tolist() == [4, 4]


@pytest.mark.parametrize("mode", ["eager", "checkpoint", "compiled"])
@pytest.mark.parametrize("first", ["experts.down_proj", "gate.weight"])
def test_a_split_backward_counts_in_its_first_part(mode, first):
    layer, x = biased(), tokens(1, 1, 1, -1)
    with torch._functorch.config.patch(donated_buffer=False):
        y = MODES[mode](layer)(x).sum()
        for leaf in (layer.get_parameter(first), x):
            torch.autograd.grad(y, leaf, retain_graph=True)
            assert routing_stats(layer)[""].counts.tolist() == [3, 1]


@pytest.mark.sampled(3)
@pytest.mark.parametrize("mode", [mode for mode in MODES if not mode.endswith("in-compiled")])
def test_a_bias_update_leaves_forwards_in_flight_their_experts(mode):
    layer = toy(bias_rate=1.0, balance_coef=0)
    call = MODES[mode](layer)
    call(tokens(1)).sum().backward()
    layer.zero_grad()
    before = call(tokens(1))
    update_bias(layer)
    (before + 10 * call(tokens(1))).sum().backward()
    assert layer.experts.down_proj.grad.flatten().tolist() == pytest.approx([0.75, 2.5])


@pytest.mark.parametrize("mode", ["checkpoint-in-compiled", "reentrant-in-compiled"])
def test_a_compiled_checkpoint_refuses_a_bias_that_has_moved(mode):
    layer = toy(bias_rate=1.0, balance_coef=0)
    y = MODES[mode](layer)(tokens(1))
    update_bias(layer)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_checkpoint_of_unknown_kind_refuses_a_bias_that_has_moved():
    layer, x = biased(), tokens(1)

    def forward():
        pending = [x]  # Recomputed when the first saved tensor is read.

        def unpack(saved):
            while pending:
                layer(pending.pop())
            return saved

        with torch.autograd.graph.saved_tensors_hooks(torch.detach, unpack):
            return layer(x).sum()

    for _ in range(2):
        forward().backward()
        update_bias(layer)
    y = forward()
    update_bias(layer)
    with pytest.raises(RuntimeError, match="call it after backward"):
        y.backward()


def test_the_bias_sums_microbatches_and_keeps_its_own_window():
    layer = biased()
    for x in (tokens(1, 1, 1), tokens(-1)):
        layer(x).sum().backward()
        routing_stats(layer, reset=True)
    for _ in range(2):  # The second call has no new counts.
        update_bias(layer)
        assert layer.gate.e_score_correction_bias.tolist() == pytest.approx([-0.001, 0.001])


def test_the_bias_stays_in_fp32():
    layer = biased().bfloat16()
    layer.gate.e_score_correction_bias.fill_(1)
    layer(tokens(-1).bfloat16()).sum().backward()
    update_bias(layer.half())
    assert layer.gate.e_score_correction_bias.dtype == torch.float32
    assert layer.gate.e_score_correction_bias.tolist() == pytest.approx([1.001, 0.999])


def test_the_bias_alone_evens_out_a_skewed_router():
    torch.manual_seed(0)
    router = Router(8, 8, 2, score="sigmoid", bias_rate=0.005, bias=True, init_std=0.3)
    router.bias.data = torch.linspace(-1.5, 1.5, 8)
    ratios = []
    for _ in range(120):
        router(torch.randn(1024, 8))[1].weights.sum().backward()
        update_bias(router)
        ratios.append(routing_stats(router, reset=True)[""].max_over_mean)
    assert ratios[0] > 2
    assert ratios[-1] < 1.2


def test_update_bias_needs_a_bias():
    with pytest.raises(ValueError, match="bias_rate"):
        update_bias(toy())


def test_evaluation_counts_nothing():
    layer = biased()
    with torch.no_grad():
        layer(tokens(1))
    layer.eval()(tokens(1)).sum().backward()
    assert routing_stats(layer)[""].counts.tolist() == [0, 0]


def test_statistics_are_those_before_dropping():
    layer = toy((0.7, 0.1, 0.2), [1.0] * 3, balance_coef=0, capacity_factor_train=1, min_capacity=0)
    model = nn.ModuleDict({"mlp": layer})
    layer(tokens(1, 1, 1, -1)).sum().backward()
    stats = routing_stats(model, reset=True)
    assert stats["mlp"].counts.tolist() == [3, 1, 0]
    entropy = -(0.75 * math.log(0.75) + 0.25 * math.log(0.25))
    expected = {"max_over_mean": 2.25, "entropy": entropy, "idle_experts": 1, "dropped_share": 0.25}
    expected |= {"balance_loss": 0, "z_loss": 0, "experts_per_token": 1}
    assert stats.flat() == pytest.approx({f"moe/mlp/{k}": v for k, v in expected.items()})
    assert routing_stats(model)["mlp"].counts.tolist() == [0, 0, 0]


def test_counters_are_neither_buffers_nor_stored():
    layer = SparseMLP(4, 8, 8)
    assert list(layer.buffers()) == []
    assert list(layer.state_dict()) == ["gate.weight", "experts.gate_up_proj", "experts.down_proj"]


def test_heat_map_shows_hot_and_idle_experts(capsys, tmp_path):
    image = pytest.importorskip("matplotlib.image")
    model = nn.Sequential(toy((0.7, 0.1, 0.2), [1.0] * 3, balance_coef=0))
    model(tokens(1, 1, 1, 1, 1, -1)).sum().backward()
    routing_stats(model).heat_map()
    assert capsys.readouterr().out.splitlines()[0] == "0 ▓▓▓▓░░░░    "
    routing_stats(model).heat_map(tmp_path / "load.png")
    pixels = image.imread(tmp_path / "load.png")
    hot, cold, idle = (pixels[len(pixels) // 3, pixels.shape[1] * i // 10] for i in (2, 4, 7))
    assert hot[0] > hot[2]
    assert cold[0] < cold[2]
    assert idle[:3].tolist() == [0, 0, 0]
