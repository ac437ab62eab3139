"""What only a GPU can show: no wait for the host, graphs, streams, races and tuned tiles."""

import copy
from unittest import mock

import pytest
import torch

from moe_torch import MLPExperts, Router, SparseMLP, configure_routers, routing_stats, with_aux_loss

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

DEVICE, HIDDEN = "cuda", 256
ROUTERS = {
    "dropless": {},
    "capacity": {"capacity_factor_train": 1.0},
    "deepseek": {"score": "sigmoid", "groups": (4, 2), "bias_rate": 0.001},
}


def build(backend="triton", device=DEVICE, dtype=torch.bfloat16, width=128, **rules):
    torch.manual_seed(0)
    shared = {"backend": backend, "device": device, "dtype": dtype}
    gate = Router(HIDDEN, 16, 4, **rules, **shared)
    return SparseMLP.from_parts(gate, MLPExperts(16, HIDDEN, width, **shared))


def tokens(count, device=DEVICE, dtype=torch.bfloat16):
    return torch.randn(count, HIDDEN, device=device, dtype=dtype)


def train(layer, x, forward=None):
    """The output and every gradient of one step."""
    layer.zero_grad()
    x = x.detach().requires_grad_()
    y = (layer if forward is None else forward)(x)
    with_aux_loss(y.float().square().sum(), layer).backward()
    return [y.detach(), x.grad, *(p.grad for p in layer.parameters() if p.requires_grad)]


def assert_same(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


def assert_near(got, expected, tolerance=2e-2):
    for ours, theirs in zip(got, expected, strict=True):
        assert (ours.float() - theirs.float()).norm() <= tolerance * theirs.float().norm()


def test_auto_takes_triton():
    from moe_torch.ops.triton_backend import launch

    with mock.patch.object(launch, "run", wraps=launch.run) as run:
        build("auto")(tokens(8))
    assert {"top_k", "project_and_activate"} <= {c.args[0].__name__ for c in run.call_args_list}


@pytest.mark.parametrize("router", ROUTERS)
@pytest.mark.parametrize("count", [1, 3000])
def test_a_step_never_waits_for_the_device(router, count):
    layer = build(**ROUTERS[router])
    train(layer, x := tokens(count))  # Compiles and tunes.
    torch.cuda.set_sync_debug_mode("error")
    try:
        train(layer, x)
        with pytest.raises(RuntimeError, match="synchroniz"):
            x.sum().item()
    finally:
        torch.cuda.set_sync_debug_mode("default")


def capture(function):
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            function()
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        results = function()
    return graph, results


@pytest.mark.parametrize("router", ROUTERS)
def test_a_captured_training_step_follows_new_loads(router):
    layer, x = build(**ROUTERS[router]), tokens(3000)
    twin = copy.deepcopy(layer)
    graph, results = capture(lambda: train(layer, x))
    for batch in (tokens(3000), tokens(1).expand_as(x)):  # Even, then all on four experts.
        x.copy_(batch)
        graph.replay()
        assert_near(results, train(twin, x), 1e-3)


@pytest.mark.parametrize("count", [1, 16])
@torch.no_grad()
def test_a_captured_decoding_step_follows_new_tokens(count):
    layer, x = build().eval(), tokens(count)
    graph, y = capture(lambda: layer(x))
    x.copy_(tokens(count))
    graph.replay()
    assert_near([y], [layer(x)], 1e-3)


def test_a_side_stream_runs_the_kernels_in_its_own_order():
    layer, x = build(), tokens(3000)
    expected, late, stream = train(layer, x), torch.zeros_like(x), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        busy = torch.ones(8192, 8192, device=DEVICE)
        busy @ busy  # A kernel on any other stream would start before its input is there.
        got = train(layer, late.copy_(x))
    torch.cuda.synchronize()
    assert_near(got, expected, 1e-3)


@pytest.mark.parametrize("candidate", range(5))
def test_every_tuning_candidate_is_right_and_repeats_under_skew(candidate):
    from benchmarks.kernel_report import only
    from moe_torch.ops.triton_backend import launch

    def pick(plan, bind):
        run_tiled(only(plan, plan.tiles[candidate % len(plan.tiles)]), bind)

    run_tiled, layer = launch.run_tiled, build(width=640)
    x = tokens(20000) + tokens(1)  # The common part makes some experts hot.
    plain = build(width=640)
    plain.experts = build("torch", width=640).experts
    with mock.patch.object(launch, "run_tiled", pick):
        first = train(layer, x)
        for _ in range(20):
            assert_same(train(layer, x), first)
    assert_near(first, train(plain, x))


@pytest.mark.parametrize(("setting", "exact"), [("highest", True), ("high", False)])
def test_fp32_follows_torchs_matmul_precision(setting, exact):
    from moe_torch import grouped_linear

    rows, counts = (
        torch.full((64, 64), 1 + 2**-15, device=DEVICE),
        torch.tensor([64], device=DEVICE),
    )
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision(setting)
    try:
        out = grouped_linear(rows, torch.eye(64, device=DEVICE)[None], counts, backend="triton")
    finally:
        torch.set_float32_matmul_precision(before)
    assert torch.equal(out, rows) == (exact or bool(torch.version.hip))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_need_not_be_on_the_current_device():
    layer, x = build(), tokens(300)
    got = train(copy.deepcopy(layer).to("cuda:1"), x.to("cuda:1"))
    assert_near([t.to(DEVICE) for t in got], train(layer, x), 1e-3)


@pytest.mark.parametrize("router", ROUTERS)
def test_one_compiled_graph_trains_at_every_token_count(router):
    torch.compiler.reset()
    layer = build(dtype=torch.float32, **ROUTERS[router])
    twin, compiled = copy.deepcopy(layer), torch.compile(layer, fullgraph=True, dynamic=True)
    for count, stance in [(300, "default"), (421, "fail_on_recompile")]:
        x = tokens(count, dtype=torch.float32)
        with torch.compiler.set_stance(stance):
            got = train(layer, x, compiled)
        assert_near(got, train(twin, x), 1e-4)
    assert_same(*([s.counts for s in routing_stats(model).values()] for model in (layer, twin)))


def test_weights_that_were_assigned_on_the_device_compile():
    torch.compiler.reset()
    layer, twin, x = build(device="meta"), build(), tokens(300)
    layer.load_state_dict(copy.deepcopy(twin.state_dict()), assign=True)
    assert_near(train(layer, x, torch.compile(layer, fullgraph=True)), train(twin, x))


@pytest.mark.parametrize(
    "options",
    [
        {"balance_scope": "global"},
        {"bias_rule": "quantile"},
        {"policy": "sinkhorn"},
        {"policy": "expert_choice"},
        {"sequence_balance_coef": 0.01, "noise": "gaussian"},
        {"capacity_factor_train": 1.0, "drop_priority": "random"},
    ],
    ids=str,
)
def test_no_other_router_waits_for_the_device(options):
    layer, x = build(**options), tokens(200).view(2, 100, -1)
    mask = torch.rand(2, 100, device=DEVICE) > 0.2
    try:
        for mode in ("default", "default", "error", "error"):
            torch.cuda.set_sync_debug_mode(mode)
            assert train(layer, x, lambda x: layer(x, mask))[1].shape == x.shape
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_compiled_graphs_count_and_follow_a_schedule():
    torch.compiler.reset()
    layer = build(dtype=torch.float32)
    twin, compiled = copy.deepcopy(layer), torch.compile(layer, mode="reduce-overhead")
    for number in range(6):
        x = tokens(300, dtype=torch.float32)
        torch.compiler.cudagraph_mark_step_begin()
        for model in (layer, twin):
            configure_routers(model, balance_coef=100.0 * (1 + number))
        assert_near(train(layer, x, compiled), train(twin, x), 1e-3)
    assert_same(*([s.counts for s in routing_stats(model).values()] for model in (layer, twin)))


def test_a_million_tokens_need_more_tiles_than_a_grids_second_axis_has():
    layer, x = build(balance_coef=0, z_coef=0), tokens(1_100_000)
    assert_near([t[-64:] for t in train(layer, x)[:2]], train(layer, x[-64:])[:2])


@torch.no_grad()
def test_graphs_share_a_memory_pool():
    layer, pool, graphs = build().eval(), torch.cuda.graph_pool_handle(), {}
    for count in (1, 8, 600, 4096):
        x, graph = tokens(count), torch.cuda.CUDAGraph()
        layer(x)
        with torch.cuda.graph(graph, pool=pool):
            graphs[count] = graph, x, layer(x)
    for count in (4096, 1, 600, 8) * 5:
        graph, x, y = graphs[count]
        x.normal_()
        graph.replay()
        assert torch.equal(y.clone(), layer(x))
