"""Every cell of the manual's table: equal to the plain layer, or refused."""

from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.testing import assert_close

import moe_torch
from moe_torch import SparseMLP, with_aux_loss
from moe_torch import distributed as md
from tests.conftest import DEVICES, TARGETS
from tests.distributed import ranks
from tests.distributed.models import EXACT, Setup, assert_same, backward, gradients
from tests.layers.toys import MODES

PAGE = Path(__file__).parents[2] / "docs" / "compatibility.md"
LAYOUTS = {
    "Expert parallelism with `ddp`": Setup("dp2 ep2"),
    "Expert parallelism with `fsdp`": Setup("dp2 ep2", "fsdp"),
    "`tensor_dim`": Setup("ep2 tp2", tensor_dim="tp"),
    "`max_tokens`": Setup("ep4", max_tokens=8),
    "`spare_experts`": Setup("ep4", spare_experts=1, flops_per_byte=0),
    "A compiled exchange": Setup("ep4"),
    "`LoadBalancer`": Setup("dp2 ep2"),
    "A checkpoint, loaded in another layout": Setup("ep4"),
}


def cells():
    table = PAGE.read_text().split("\n\n")[2].splitlines()
    (_, *kinds), _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table)
    for feature, *answers in rows:
        is_slow = "compile" in feature or "Triton" in feature
        for kind, answer in zip(kinds, answers, strict=True):
            # Other tests run these features by default, each with fewer kinds.
            marks = (
                pytest.mark.long if is_slow or kind in ("Dense", "Packed", "FP8", "Rounded") else ()
            )
            yield pytest.param(feature, kind, {"Yes": True, "Refused": False}[answer], marks=marks)


def build(kind, dtype=torch.float64, seed=0):
    torch.manual_seed(seed)
    layer = SparseMLP(4, 128, 256, dtype=dtype)
    if "Packed" in kind:
        moe_torch.quantize_experts(layer, "int4")
    if "FP8" in kind:
        moe_torch.set_expert_precision(layer, "fp8")
    if "Rounded" in kind:
        moe_torch.set_expert_precision(layer, "int4")
    if "LoRA" in kind:
        moe_torch.add_lora(layer, 2, 4).gate.requires_grad_()
        for factor in layer.experts.adapter.parameters():
            nn.init.normal_(factor, std=0.1)
    return nn.Sequential(nn.Linear(128, 128, dtype=dtype), layer)


def tokens(batch=0):
    """Alike enough to make two experts hot."""
    generator = torch.Generator().manual_seed(batch)
    return (torch.randn(6, 128, generator=generator) / 8 + torch.arange(128).sin()).double()


def alone(feature, kind, _):
    if feature == "The Triton backend" and len(TARGETS) == len(DEVICES):
        pytest.skip("needs Triton")
    dtype = torch.float32 if feature == "The Triton backend" else torch.float64
    plain, model, x = build(kind, dtype), build(kind, dtype), tokens().to(dtype)
    forward, experts = model, model[1].experts
    if feature == "Activation checkpointing":
        forward = MODES["checkpoint"](model)
    elif feature == "`torch.compile`, as one graph":
        forward = MODES["compiled"](model)
    elif feature == "`recompute`":
        experts._recompute = type(experts._recompute)("full", 2.0)
    elif feature == "The Triton backend":
        experts.backend, forward = "triton", lambda x: model(x.to(DEVICES[-1])).cpu()
        model.to(DEVICES[-1])
    elif feature in ("`fused=False`", "Second derivatives, with `fused=False`"):
        experts.fused = False
    else:
        pytest.fail(f"no test for {feature}")
    if "Second" in feature:
        moe_torch.configure_routers(model, balance_coef=0, z_coef=0)
        (grad,) = torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)
        torch.autograd.grad(grad.sum(), x)  # A refusal shows here, and not as a mismatch.
        assert torch.autograd.gradgradcheck(model, x[:1], fast_mode=True)
        return
    y = forward(x)
    with_aux_loss(y.square().sum() / 8, model).backward()
    close = EXACT if dtype == torch.float64 else {"check_device": False}
    assert_close(y, backward(plain, x), **close)
    assert_close(gradients(model), gradients(plain), **close)


def in_a_layout(feature, kind, folder):
    setup, plain, rank = LAYOUTS[feature], build(kind), dist.get_rank()
    expected = [backward(plain, tokens(batch), 1 / 4) for batch in range(4)][rank]
    model = setup.parallelize(build(kind, seed=int("checkpoint" in feature)))
    if feature == "A compiled exchange":
        torch.compiler.reset()
        model[1].compile(fullgraph=True, backend="aot_eager")
    if "checkpoint" in feature:
        md.save_checkpoint(folder, Setup("dp2 ep2", "fsdp").apply(build(kind)))
        md.load_checkpoint(folder, model)
    wrapped = setup.wrap(model)
    assert_close(backward(wrapped, tokens(rank)), expected, **EXACT)
    assert_same(gradients(wrapped), gradients(plain))
    if feature == "`LoadBalancer`":
        md.LoadBalancer(model, None).step()
        assert_close(model(tokens(rank)), expected, **EXACT)


def cell(feature, kind, works, folder):
    check = in_a_layout if feature in LAYOUTS else alone
    if works:
        return check(feature, kind, folder)
    with pytest.raises(
        (ValueError, RuntimeError), match=r"packed experts|adapter|FP8 experts|experts whole"
    ):
        check(feature, kind, folder)


@pytest.mark.parametrize(("feature", "kind", "works"), list(cells()))
def test_a_cell(feature, kind, works, tmp_path):
    if feature in LAYOUTS:
        ranks.run(4, cell, feature=feature, kind=kind, works=works, folder=tmp_path)
    else:
        cell(feature, kind, works, tmp_path)


def _rounding_with_narrower_copies():
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16)
    for kind in ("Rounded", "Rounded with LoRA"):
        # Sharded experts are cast for autocast's products, but not before they are rounded.
        plain, model, x = build(kind, torch.float32), build(kind, torch.float32), tokens().float()
        with torch.autocast("cpu"), torch.no_grad():
            error = Setup("ep4").parallelize(model)(x).float() - (expected := plain(x).float())
        assert error.norm() < 0.005 * expected.norm()
        with pytest.raises(ValueError, match="leave param_dtype out"):
            md.fsdp(model, mp_policy=policy)
        if "LoRA" in kind:  # Only the factors are then narrowed.
            for name in ("gate_up_proj", "down_proj"):
                getattr(plain[1].experts, name).data = getattr(plain[1].experts, name).bfloat16()
        with pytest.raises(ValueError, match="leave param_dtype out"):
            fully_shard(plain, mp_policy=policy)(x)


def test_rounding_is_never_of_narrower_copies():
    ranks.run(4, _rounding_with_narrower_copies)
