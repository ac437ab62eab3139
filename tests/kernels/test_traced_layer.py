"""A whole layer on the Triton backend, under torch.compile. tests/gpu/ does this with Inductor."""

from unittest import mock

import pytest
import torch

from moe_torch import routing_stats, with_aux_loss
from moe_torch.ops.triton_backend import launch
from tests.gpu.test_layer import ROUTERS, assert_near, assert_same, build, tokens, train
from tests.kernels.cases import DEVICE


@pytest.mark.long
@pytest.mark.parametrize("router", ["dropless", "capacity"])
def test_one_graph_holds_routing_experts_losses_and_counters(router):
    torch.compiler.reset()
    where = {"device": DEVICE, "dtype": torch.float32}
    layer = build(width=8, **ROUTERS[router], **where)
    twin = build("torch", width=8, **ROUTERS[router], **where)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for count, stance in [(21, "default"), (30, "fail_on_recompile")]:
        x = tokens(count, **where)
        with torch.compiler.set_stance(stance):
            got = train(layer, x, compiled)
        assert_near(got, train(twin, x), 1e-5)
    assert_same(*([s.counts for s in routing_stats(model).values()] for model in (layer, twin)))


def test_a_compiled_router_keeps_its_product_on_tensor_cores():
    torch.compiler.reset()
    gate = build(device=DEVICE).gate
    compiled = torch.compile(gate, fullgraph=True, backend="aot_eager")
    with mock.patch.object(launch, "run", wraps=launch.run) as run:
        with_aux_loss(compiled(tokens(5, DEVICE).requires_grad_())[0].sum(), gate).backward()
    assert [call.args[0].__name__ for call in run.call_args_list].count("router_product") == 3
