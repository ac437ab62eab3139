"""Clipping and loss scaling act on all stages of a pipeline alike, with no further argument."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from moe_torch import SparseMLP
from moe_torch import distributed as md
from tests.distributed.ranks import everyones, mesh_of, on_ranks


def stage_of(wrapper, sparse=True):
    """The second stage has no sparse layer unless ``sparse``, and so under DDP no ``DTensor``."""
    mesh = mesh_of(pp=2, ep=2)
    torch.manual_seed(place := mesh.get_local_rank("pp"))
    layer = SparseMLP(4, 8, 8, router_loss=False) if sparse or not place else nn.Linear(8, 8)
    stage = md.parallelize(nn.Sequential(layer), mesh, pipeline_dim="pp")
    return place, getattr(md, wrapper)(stage)


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
@pytest.mark.parametrize("sparse", [True, False])
@on_ranks(4)
def test_the_norm_is_that_of_all_stages(wrapper, sparse):
    place, stage = stage_of(wrapper, sparse)
    (stage(torch.randn(6, 8)).sum() * (1 + 9 * place)).backward()
    grads = [p.grad for p in stage.parameters()]
    own = sum((g.full_tensor() if isinstance(g, DTensor) else g).square().sum() for g in grads)
    expected = sum(everyones(float(own))[::2]) ** 0.5
    assert float(md.clip_grad_norm_(stage.parameters(), 1.0)) == pytest.approx(expected, rel=1e-5)
    assert float(md.clip_grad_norm_(stage.parameters(), 2.0)) == pytest.approx(1.0, rel=1e-4)

    # Parameters of no stage are clipped on their own.
    other = nn.Parameter(torch.zeros(1))
    other.grad = torch.full((1,), float(dist.get_rank()))
    assert md.clip_grad_norm_(other, 9.0) == dist.get_rank()


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
@pytest.mark.parametrize("overflowing", [0, 1])
@on_ranks(4)
def test_an_overflow_on_one_stage_skips_the_step_on_all(wrapper, overflowing):
    place, stage = stage_of(wrapper, sparse=False)
    optimizer = torch.optim.SGD(md.parameter_groups(stage), 0.1)
    scaler, steps = torch.amp.GradScaler("cpu", 8.0), []
    optimizer.register_step_post_hook(lambda *_: steps.append(scaler.get_scale()))
    for factor in (torch.inf if place == overflowing else 1.0, 1.0):
        scaler.scale(stage(torch.randn(6, 8)).sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    assert everyones(steps) == [[4.0]] * 4


@on_ranks(4)
def test_dtensors_own_handlers_stay():
    handlers = DTensor._op_dispatcher._custom_op_handlers
    stage_of("fsdp")
    assert {handler.__module__.partition(".")[0] for handler in handlers.values()} == {"torch"}
