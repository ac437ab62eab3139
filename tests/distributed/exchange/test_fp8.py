"""FP8 rows in the exchange: one process's numbers, for fewer bytes."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

from moe_torch import MLPExperts, Router, SparseMLP, set_expert_precision
from moe_torch.distributed.mesh.traffic import Traffic
from tests.distributed.models import EXACT, Setup, assert_same, backward, gradients, tokens
from tests.distributed.ranks import everyones, on_ranks


def build(precision="fp8", dtype=torch.float64, width=256):
    torch.manual_seed(0)
    options = {"init_std": 0.1, "dtype": dtype}
    gate = Router(128, 4, 2, **options)
    layer = SparseMLP.from_parts(gate, MLPExperts(4, 128, width, bias=True, **options))
    return set_expert_precision(nn.Sequential(nn.Linear(3, 128, dtype=dtype), layer), precision)


def check_step(setup, model, step):
    alone = build()
    expected = [backward(alone, tokens(step, batch)) for batch in range(setup.batches)][setup.batch]
    assert_close(backward(model, tokens(step, setup.batch)), expected, **EXACT)
    assert_same(gradients(model), {n: g / setup.batches for n, g in gradients(alone).items()})


@pytest.mark.parametrize(
    "setup",
    [
        Setup("ep4", chunks=2),
        Setup("dp2 ep2", "fsdp", max_tokens=12),
        Setup("dp2 ep2", expert_dims=("dp", "ep"), dispatcher="hierarchical"),
        Setup("ep2 tp2", tensor_dim="tp", replicated_dim="tp"),
        Setup("ep4", spare_experts=1, flops_per_byte=0),
    ],
    ids=str,
)
@on_ranks(4)
def test_every_layout_equals_one_process(setup):
    check_step(setup, setup.apply(build()), 2 if setup.spare_experts else 1)


@pytest.mark.long
@pytest.mark.parametrize("dispatcher", ["alltoall", "allgather"])
@on_ranks(2)
def test_a_compiled_exchange_equals_one_process(dispatcher):
    setup = Setup("ep2", dispatcher=dispatcher)
    model = setup.parallelize(build())
    torch.compiler.reset()
    model[1].compile(fullgraph=True, backend="aot_eager")
    check_step(setup, setup.wrap(model), 0)


@on_ranks(2)
def test_half_of_the_exchanges_send_half_of_the_bytes():
    sent = []
    for precision in ("fp8", None):
        model = Setup("ep2").parallelize(build(precision, torch.bfloat16))
        with Traffic() as traffic:
            model(
                torch.randn(400, 3, generator=torch.Generator().manual_seed(0)).bfloat16()
            ).sum().backward()
        sent.append(sum(everyones(traffic.sent.total())))
    assert 0.75 < sent[0] / sent[1] < 0.79, sent


@on_ranks(2)
def test_ranks_that_differ_and_widths_that_split_a_tile_are_refused():
    model = Setup("ep2").parallelize(build(None))
    set_expert_precision(model, "fp8" if dist.get_rank() else None)
    with pytest.raises(ValueError, match="set_expert_precision on every rank"):
        model(tokens(0, 0))
    split = Setup("ep1 tp2", tensor_dim="tp")
    with pytest.raises(ValueError, match="expert width 64 on this rank"):
        split.parallelize(build(width=128))
    with pytest.raises(ValueError, match="expert width 64 on this rank"):
        set_expert_precision(split.parallelize(build(None, width=128)), "fp8")
