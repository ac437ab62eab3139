import torch

from moe_torch import SparseMLP, with_aux_loss
from tests.layers.toys import gradients


def test_every_stage_has_a_range_that_changes_no_value():
    layer, x = SparseMLP(4, 8, 6, shared_intermediate_size=4), torch.randn(2, 5, 8)

    def step():
        y = layer(x.clone().requires_grad_())
        with_aux_loss(y.square().sum(), layer).backward()
        return y, gradients(layer)

    with torch.profiler.profile() as profiler:
        profiled = step()
    torch.testing.assert_close(profiled, step(), rtol=0, atol=0)
    stages = ("route", "dispatch", "experts", "shared", "combine")
    names = {event.name for event in profiler.events() if event.name.startswith("moe.")}
    assert names == {f"moe.{stage}{suffix}" for stage in stages for suffix in ("", ".backward")}
    (work,) = (e.time_range for e in profiler.events() if e.name == "_ExpertsBackward")
    ranges = [e.time_range for e in profiler.events() if e.name == "moe.experts.backward"]
    assert any(r.start <= work.start and work.end <= r.end for r in ranges)
