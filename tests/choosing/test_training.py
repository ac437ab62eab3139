"""``train_experts`` and ``add_lora(experts=...)`` on our own layers."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import moe_torch
from moe_torch import add_lora, merge_lora, quantize_experts, set_expert_precision, train_experts
from moe_torch.distributed import ddp, fsdp, load_checkpoint, parallelize, save_checkpoint
from moe_torch.hf import load_lora, save_lora
from tests import reference
from tests.choosing.cases import FORMS, assert_close, layer_of, step, tokens, tuned
from tests.distributed.ranks import mesh_of, on_ranks

CHOSEN = [1, 2, 6]
KINDS = {
    "copies": lambda layer, chosen=CHOSEN: train_experts(layer, {"": chosen}),
    "lora": lambda layer, chosen=CHOSEN: add_lora(layer, 2, 6, experts={"": chosen}),
}
each_kind = pytest.mark.parametrize("kind", KINDS)
pytestmark = pytest.mark.filterwarnings("ignore:merging has expanded")


def by_hand(layer, dense, x):
    """``step``, by ordinary autograd through the stacks that the adapter stands for."""
    experts, own, index = dense.experts, layer.experts.adapter, torch.tensor(CHOSEN)

    def call(x):
        stacks = []
        for side, name in zip(("in", "out"), experts.storage.names, strict=True):
            weight, bias = getattr(experts, name).detach(), getattr(experts, f"{name}_bias")
            weight = weight.mT if experts.transposed else weight
            if hasattr(own, "sizes"):
                a, b = own.pair(side)
                weight = weight.index_add(0, index, 3 * b @ a)
            else:
                weight = weight.index_copy(0, index, getattr(own, f"{side}_weight"))
                if bias is not None:
                    bias = bias.detach().index_copy(0, index, getattr(own, f"{side}_bias"))
            stacks.append((weight, bias))
        options = (experts.activation, experts.gated, experts.interleaved)
        weights, biases = zip(*stacks, strict=True)
        y = reference.expert_mlp(x, layer.gate(x)[1], *weights, *biases, *options)
        return y + layer.shared_experts(x)

    return step(layer, x, call)


@each_kind
@pytest.mark.parametrize("format", [None, "mxfp4"])
@pytest.mark.parametrize("form", FORMS)
def test_outputs_and_gradients_match_the_reference(form, format, kind):
    layer, x = layer_of(form), tokens()
    dense = copy.deepcopy(layer)
    if format is not None:
        dense = moe_torch.dequantize_experts(copy.deepcopy(quantize_experts(layer, format)))
    assert_close(KINDS[kind](layer)(x), dense(x))
    assert all(
        len(p) == 3 and ".adapter." in n for n, p in layer.named_parameters() if p.requires_grad
    )
    tuned(layer).gate.requires_grad_()
    assert_close(step(layer, x), expected := by_hand(layer, dense, x))
    assert_close(merge_lora(layer)(x), expected["y"])
    others = [0, 3, 4, 5, 7]
    assert torch.equal(layer.experts.down_proj[others], dense.experts.down_proj[others])
    assert layer.state_dict().keys() == dense.state_dict().keys()


@pytest.mark.sampled(2)
@each_kind
@pytest.mark.parametrize(
    "way", ["checkpoint", "reentrant", "recompute", "compiled", "composed", "no tokens for them"]
)
def test_each_way_to_run_it(way, kind):
    layer, x = tuned(KINDS[kind](layer_of("gpt_oss"))), tokens()
    if way == "no tokens for them":
        layer.gate.bias.data[CHOSEN] = -99
    expected = by_hand(layer, layer_of("gpt_oss"), x)
    layer.experts.fused = way != "composed"
    layer.experts._recompute.mode = "full" if way == "recompute" else None
    call = {
        "checkpoint": partial(checkpoint, layer, use_reentrant=False),
        "reentrant": partial(checkpoint, layer, use_reentrant=True),
        "compiled": torch.compile(layer, backend="aot_eager", fullgraph=True),
    }
    assert_close(step(layer, x, call.get(way)), expected)


@each_kind
def test_autocast_stays_close(kind):
    layer, x = tuned(KINDS[kind](layer_of(keep_fp32=True))), tokens()
    expected = step(layer, x)
    for name, value in step(layer, x, torch.autocast("cpu", torch.bfloat16)(layer)).items():
        assert (value - expected[name]).norm() < 0.03 * expected[name].norm(), name


@each_kind
def test_backward_has_no_weight_product_for_the_others(kind):
    def backward_flops(layer):
        layer.gate.bias.data[CHOSEN], layer.experts.fused = -99, False
        y = layer(tokens().requires_grad_())
        with FlopCounterMode(display=False) as counter:
            y.sum().backward()
        return counter.get_total_flops()

    frozen = backward_flops(layer_of().requires_grad_(False))
    assert backward_flops(KINDS[kind](layer_of())) == frozen > 0


@each_kind
def test_it_saves_about_what_one_pass_does(kind):
    layers, x = (layer_of(), KINDS[kind](layer_of())), tokens(512).requires_grad_()
    whole, chosen = (reference.saved_bytes(partial(m, x), m.parameters())[1] for m in layers)
    assert chosen < 1.15 * whole


@each_kind
def test_training_for_a_format_and_packing_changes_no_output(kind):
    layer, x = set_expert_precision(tuned(KINDS[kind](layer_of())), "int4").eval(), tokens()
    found = step(layer, x)
    merged = merge_lora(copy.deepcopy(layer))
    merged.experts.requires_grad_()
    expected = step(merged, x)
    assert_close(found["x"], expected["x"])
    if kind == "copies":
        assert_close(found["experts.adapter.out_weight"], expected["experts.down_proj"][CHOSEN])
    assert_close(quantize_experts(merged, "int4")(x), found["y"])


@each_kind
def test_requantizing_leaves_the_others_bytes(kind):
    layer = KINDS[kind](quantize_experts(layer_of(), "int8"))
    before, expected = layer.experts.down_proj.clone(), tuned(layer)(tokens())
    merge_lora(layer, requantize=True)
    changed = (layer.experts.down_proj != before).flatten(1).any(1)
    assert changed.nonzero().flatten().tolist() == CHOSEN
    assert (layer(tokens()) - expected).norm() < 0.02 * expected.norm()


def test_muon_moves_the_copies_as_it_would_the_stack():
    whole, chosen = layer_of("gpt_oss"), train_experts(layer_of("gpt_oss"), {"": CHOSEN})
    for layer in (whole, chosen):
        step(layer, tokens(200))
        matrices = [p for p in layer.experts.parameters() if p.requires_grad and p.dim() == 3]
        moe_torch.Muon(matrices, lr=0.1, model=layer).step()
    merge_lora(chosen)
    for name in ("gate_up_proj", "down_proj"):
        ours, theirs = (getattr(layer.experts, name)[CHOSEN] for layer in (chosen, whole))
        torch.testing.assert_close(ours, theirs, rtol=0, atol=3e-3)


@each_kind
def test_a_folder_and_a_state_dict_give_it_back(kind, tmp_path):
    layer, x = KINDS[kind](layer_of("gpt_oss")), tokens()
    layer.gate.requires_grad_()
    save_lora(tuned(layer), tmp_path)
    assert torch.equal(load_lora(layer_of("gpt_oss"), tmp_path)(x), layer(x))
    other = KINDS[kind](layer_of("gpt_oss"), [0, 1, 2])
    for refused in (other, add_lora(layer_of("gpt_oss"), 2, 6)):
        with pytest.raises(ValueError, match="without expert adapters"):
            load_lora(refused, tmp_path)
    with pytest.raises(ValueError, match="chooses among 8 experts"):
        load_lora(moe_torch.SparseMLP(7, 64, 32), tmp_path)
    other.load_state_dict(layer.state_dict())
    assert torch.equal(other(x), layer(x))


@each_kind
def test_kinds_and_choices_do_not_mix(kind):
    layer = KINDS[kind](layer_of())
    adapter = layer.experts.adapter
    assert KINDS[kind](layer.requires_grad_(False)).experts.adapter is adapter
    assert all(parameter.requires_grad for parameter in adapter.parameters())
    other = KINDS["lora" if kind == "copies" else "copies"]
    for call in (other, partial(KINDS[kind], chosen=[0]), partial(add_lora, rank=2, alpha=6)):
        with pytest.raises(ValueError, match="call merge_lora"):
            call(layer)
    with pytest.raises(ValueError, match="meta device"):
        KINDS[kind](layer_of().to("meta"))
    with pytest.raises(ValueError, match="names no expert"):
        KINDS[kind](layer_of(), [])


@each_kind
@pytest.mark.parametrize("wrap", [ddp, fsdp])
@on_ranks(2)
def test_data_parallelism_equals_one_process(wrap, kind, tmp_path):
    plain, x = tuned(KINDS[kind](layer_of())), tokens()
    model = wrap(copy.deepcopy(plain))
    for each, loss in (
        (plain, plain(x).square().mean()),
        (model, model(x.chunk(2)[dist.get_rank()]).square().mean()),
    ):
        loss.backward()
        torch.optim.SGD(each.parameters(), 0.01).step()
    assert_close(model(x), plain(x))
    save_lora(model, tmp_path / "adapter")
    assert_close(load_lora(layer_of(), tmp_path / "adapter")(x), plain(x))
    save_checkpoint(tmp_path / "checkpoint", model)
    load_checkpoint(tmp_path / "checkpoint", resumed := wrap(KINDS[kind](layer_of())))
    assert_close(resumed(x), plain(x))


@each_kind
@on_ranks(2)
def test_expert_parallelism_is_refused_in_either_order(kind, tmp_path):
    save_lora(KINDS[kind](layer_of()), tmp_path)
    sharded = parallelize(layer_of(), mesh_of(ep=2))
    for call in (KINDS[kind], partial(load_lora, path=tmp_path)):
        with pytest.raises(ValueError, match="chosen experts train without parallelize"):
            call(sharded)
    with pytest.raises(ValueError, match="chosen experts train without parallelize"):
        parallelize(KINDS[kind](layer_of()), mesh_of(ep=2))
