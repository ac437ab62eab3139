import copy
import inspect

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from moe_torch import GroupedLinear, MLPExperts, Muon, SparseMLP, add_lora, quantize_experts
from moe_torch.distributed import load_checkpoint, save_checkpoint
from moe_torch.training import muon

LAYOUTS = [{}, {"gated": False}, {"interleaved": True}, {"transposed": True}]
LAYOUTS += [{"transposed": True, "interleaved": True}]
OPTIONS = [{}, {"nesterov": False, "adjust_lr_fn": "match_rms_adamw", "weight_decay": 0.0}]
OPTIONS += [{"ns_steps": 2, "ns_coefficients": (1.5, -0.5, 0.0), "momentum": 0.5}]


def matrices(name, tensor, gated=True, interleaved=False, transposed=False):
    """Views ``[out, in]``, as separate ``nn.Linear``s would hold them."""
    if name.endswith("weight"):
        return [tensor] if tensor.dim() == 2 else list(tensor)
    whole = [m.T if transposed and "adapter" not in name else m for m in tensor]
    if not (gated and name.endswith(("up_proj", "in_b"))):
        return whole
    return [half for m in whole for half in ((m[::2], m[1::2]) if interleaved else m.chunk(2))]


def check_against_torch(model, layout, options):
    named = {n: p for n, p in model.named_parameters() if p.requires_grad}

    def split(get):
        return [m.clone() for n, p in named.items() for m in matrices(n, get(p), **layout)]

    theirs, first = [nn.Parameter(m.contiguous()) for m in split(torch.detach)], split(torch.detach)
    optimizers = (
        Muon(named.items(), model=model, lr=0.1, **options),
        torch.optim.Muon(theirs, 0.1, **options),
    )
    for _ in range(3):
        for parameter in named.values():
            parameter.grad = torch.randn_like(parameter)
        for matrix, grad in zip(theirs, split(lambda p: p.grad), strict=True):
            matrix.grad = grad.contiguous()
        for optimizer in optimizers:
            optimizer.step()
        # Both iterate in bf16, where a batched product can round a sum the other way. A matrix that
        # is cut, joined or scaled wrongly is off by a tenth or more.
        for ours, matrix, start in zip(split(torch.detach), theirs, first, strict=True):
            assert (ours - matrix).norm() < 4 * torch.finfo(torch.bfloat16).eps * (
                matrix - start
            ).norm()


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_each_matrix_moves_as_under_torchs_muon(layout, options):
    others = [nn.Linear(5, 9, bias=False), GroupedLinear(3, 4, 7)]
    check_against_torch(nn.ModuleList([MLPExperts(3, 12, 8, **layout), *others]), layout, options)


def test_adapters_over_packed_experts_and_batches_of_one_do_too(monkeypatch):
    monkeypatch.setattr(muon, "_BATCH_ELEMENTS", 1)
    check_against_torch(add_lora(quantize_experts(SparseMLP(3, 12, 8), "int8"), 2, 4), {}, {})


def test_the_defaults_are_torchs():
    ours, theirs = (inspect.signature(kind).parameters for kind in (Muon, torch.optim.Muon))
    assert [(p.name, p.default) for p in ours.values()][:-1] == [
        (p.name, p.default) for p in theirs.values()
    ][: len(ours) - 1]


def test_an_expert_without_tokens_only_decays():
    experts = MLPExperts(2, 4, 4)
    before, experts.down_proj.grad = experts.down_proj.clone(), torch.zeros(2, 4, 4)
    Muon(experts.parameters(), model=experts, lr=0.5).step()
    assert_close(experts.down_proj, before * 0.95)


def test_what_is_no_matrix_of_the_model_is_refused():
    model = nn.ModuleDict({"moe": SparseMLP(4, 8, 6, mlp_bias=True), "conv": nn.Conv1d(2, 2, 2)})
    optimizer = Muon([model.moe.experts.down_proj], model=model)
    for name in ("moe.experts.down_proj_bias", "conv.weight", "conv.bias"):
        with pytest.raises(ValueError, match=f"params holds {name} .* AdamW"):
            optimizer.add_param_group({"params": [model.get_parameter(name)]})
    assert len(optimizer.param_groups) == 1
    with pytest.raises(ValueError, match="a parameter that model does not"):
        Muon(nn.Linear(2, 2, bias=False).parameters(), model=model)
    for name, value in {"lr": -1, "adjust_lr_fn": "rms", "ns_coefficients": (1,)}.items():
        with pytest.raises(ValueError, match=name):
            Muon([model.moe.gate.weight], model=model, **{name: value})


def run():
    layer = SparseMLP(4, 8, 6, router_loss=False)
    stacks = layer.experts.parameters()
    return layer, [Muon(stacks, model=layer, lr=0.1), torch.optim.AdamW(layer.gate.parameters())]


def train(layer, optimizers):
    layer(torch.linspace(-9, 9, 80).sin().view(10, 8)).square().sum().backward()
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()
    return layer.state_dict()


def test_a_run_with_two_optimizers_resumes_and_copies(tmp_path):
    first, second = run(), run()
    train(*first)
    save_checkpoint(tmp_path, *first)
    load_checkpoint(tmp_path, *second)
    third = copy.deepcopy(first)
    expected = train(*first)
    assert_close([train(*second), train(*third)], [expected] * 2, rtol=0, atol=0)


def test_other_optimizers_than_the_saved_ones_are_refused_before_loading(tmp_path):
    save_checkpoint(tmp_path, *run())
    layer, optimizers = run()
    before = copy.deepcopy(layer.state_dict())
    for given, message in [
        (optimizers[0], r"trains gate\.weight; pass a list of all"),
        (
            torch.optim.AdamW(layer.parameters()),
            "is AdamW, but the checkpoint's is Muon for experts",
        ),
    ]:
        with pytest.raises(ValueError, match=message):
            load_checkpoint(tmp_path, layer, given)
    assert_close(layer.state_dict(), before)
    with pytest.raises(ValueError, match=r"several optimizers hold gate\.weight"):
        save_checkpoint(tmp_path, layer, [*optimizers, torch.optim.SGD(layer.gate.parameters())])
