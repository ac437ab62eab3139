"""Converted transformers models, parallelized and balanced, against the stock model."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy

from moe_torch import distributed as md
from moe_torch import hf, with_aux_loss
from moe_torch.layers.ledger.ledger import Window
from moe_torch.training.gates import find_gates
from tests.distributed.models import Setup, assert_same, gradients
from tests.distributed.ranks import on_ranks
from tests.hf.discovery import FOUND, build, uses_experts_interface
from tests.hf.models import assert_close, batch, tiny
from tests.layers.toys import paired

FAMILIES = {
    "mixtral": {"num_local_experts": 8},
    "gpt_oss": {"num_local_experts": 8},
    "deepseek_v3": {},
}


@pytest.mark.sampled(3)
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
@pytest.mark.parametrize("family", FAMILIES)
@on_ranks(2)
def test_gradients_equal_the_stock_models_and_balancing_changes_no_output(
    family, wrapper, tmp_path
):
    stock, model = (tiny(family, **FAMILIES[family]).train() for _ in range(2))
    for rank in range(2):
        (stock(**batch(rank)).loss / 2).backward()
    setup, mine = Setup("ep2", wrapper, chunks=2), batch(dist.get_rank())
    setup.parallelize(hf.replace_moe_layer(model))
    wrapped = setup.wrap(model, **{"units": model.model.layers} if wrapper == "fsdp" else {})
    wrapped(**mine).loss.backward()
    assert_same(gradients(model), gradients(stock), rtol=1e-4, atol=1e-5)

    optimizers = [torch.optim.SGD(md.parameter_groups(m), 0.05, 0.9) for m in (stock, model)]
    balancer = md.LoadBalancer(wrapped, optimizers[1], tolerance=0.0)
    for optimizer in optimizers:
        optimizer.step()
    assert any(change.moved for change in balancer.step().values())
    for optimizer in optimizers:  # With the gradients and the momentum that have just moved.
        optimizer.step()
    md.save_checkpoint(tmp_path, wrapped)
    md.load_checkpoint(tmp_path, loaded := tiny(family, **FAMILIES[family]))
    with torch.no_grad():
        for other in (wrapped, loaded):
            assert_close(other.eval()(**mine).logits, stock.eval()(**mine).logits)


@on_ranks(2)
def test_tensor_parallel_gpt_oss_adds_its_output_bias_once():
    stock, model = tiny("gpt_oss"), hf.replace_moe_layer(tiny("gpt_oss"))
    model = Setup("tp2", expert_dims=(), tensor_dim="tp", replicated_dim="tp").apply(model)
    for each in (stock, model):
        each(**batch()).loss.backward()
    assert_same(gradients(model), gradients(stock), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("family", FAMILIES)
@on_ranks(2)
def test_fsdp_mixed_precision_trains_a_converted_model(family):
    stock, model = (tiny(family, **FAMILIES[family]).train() for _ in range(2))
    hf.replace_moe_layer(model, balance_coef=0.01, balance_scope="global")
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    Setup("ep2", "fsdp").apply(model, units=model.model.layers, mp_policy=policy)
    loss = model(**batch()).loss
    with_aux_loss(loss, model).backward()
    assert loss.item() == pytest.approx(stock(**batch()).loss.item(), rel=0.03)
    assert all(g.dtype == torch.float32 and g.isfinite().all() for g in gradients(model).values())


# One of each structure, and what the load balancer says to those that it cannot renumber.
KINDS = {
    "afmoe": None,
    "ernie4_5_moe": None,
    "gemma4_text": None,
    "llama4_text": None,
    "minimax_m2": None,
    "nemotron_h": None,
    "deepseek_v4": None,
    "zaya": "outputs that are not experts",
}
if uses_experts_interface("longcat_flash"):
    KINDS["longcat_flash"] = None


@pytest.mark.parametrize(
    ("family", "wrapper"), paired([family for family in KINDS if family in FOUND], ["ddp", "fsdp"])
)
@on_ranks(2)
def test_every_structure_trains_in_parallel_and_balances_or_is_refused(family, wrapper):
    stock, model = build(family).train(), build(family).train()
    for rank in range(2):
        (stock(**batch(rank), use_cache=False).loss / 2).backward()
    for theirs, ours in zip(stock.parameters(), model.parameters(), strict=True):
        if theirs.grad is None:  # Such as an attention's compressor, on so short a text.
            theirs.requires_grad = ours.requires_grad = False
    setup, mine = Setup("ep2", wrapper), batch(dist.get_rank()) | {"use_cache": False}
    options = {"bias_rate": 0.0} if family == "ernie4_5_moe" else {}
    setup.parallelize(hf.replace_moe_layer(model, **options))
    wrapped = setup.wrap(model, **{"units": model.model.layers} if wrapper == "fsdp" else {})
    wrapped(**mine).loss.backward()
    assert_same(gradients(model), gradients(stock), rtol=1e-4, atol=1e-5)
    if KINDS[family] is not None:
        with pytest.raises(ValueError, match=KINDS[family]):
            md.LoadBalancer(wrapped, None)
        return
    for _, policy in find_gates(model).values():  # A load that calls for a move.
        policy.ledger.counts[Window.BALANCER, :2] += 100
    assert all(change.moved for change in md.LoadBalancer(wrapped, None).step().values())
    with torch.no_grad():
        assert_close(wrapped.eval()(**mine).logits, stock.eval()(**mine).logits)


@pytest.mark.skipif("ergo" not in FOUND, reason="this transformers has no Ergo")
@on_ranks(2)
def test_experts_with_a_learned_norm_are_not_sharded():
    with pytest.raises(ValueError, match=r"post_expert_norm.*cannot be sharded"):
        Setup("ep2", "ddp").parallelize(hf.replace_moe_layer(build("ergo")))
