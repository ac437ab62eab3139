"""Bytes on the wire, bytes saved for backward, host syncs, and the order that hides transfers."""

import math
from collections import Counter
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from moe_torch import SparseMLP, internals
from moe_torch import distributed as md
from moe_torch.distributed.mesh.traffic import Traffic
from tests.distributed.models import Setup
from tests.distributed.ranks import Pool, everyones, mesh_of, on_ranks
from tests.reference import saved_bytes

TWO = {"expert_dims": ("node", "local"), "dispatcher": "hierarchical"}
T, H, E, K = 256, 1024, 64, 8


def measure(setup, **options):
    """The bytes sent to each rank in forward and backward, and this rank's choices."""
    torch.manual_seed(dist.get_rank())
    layer = setup.parallelize(SparseMLP(E, H, 2, K, router_loss=False, **options))
    x = torch.randn(T, H, requires_grad=True)
    with Traffic() as traffic:
        layer(x).sum().backward()
    return traffic.sent, layer.gate(x)[1].indices


def documented(tokens, hidden, size, experts, k, ranks):
    """The formula of docs/performance.md for one all-to-all stage under even routing."""
    reach = 1 - math.comb(experts - experts // ranks, k) / math.comb(experts, k)
    return tokens * (ranks - 1) * reach * (4 * hidden * size + 12 * k)


@on_ranks(4)
def test_all_to_all_sends_at_most_half_the_bytes_of_one_row_per_slot():
    sent, indices = measure(Setup("ep4"))
    rank, homes = dist.get_rank(), indices // (E // 4)
    rows = [int((homes == other).any(1).sum()) for other in range(4)]
    all_rows = everyones(rows)
    header = 3 * 8
    for other in set(range(4)) - {rank}:
        ours, theirs = rows[other] * (8 * H + 8 * K), all_rows[other][rank] * (8 * H + 4 * K)
        assert sent[other] == header + ours + theirs
    total = sum(everyones(sent.total()))
    assert total <= 0.5 * sum(everyones(int((homes != rank).sum()))) * 4 * H * 4
    assert total / 4 == pytest.approx(documented(T, H, 4, E, K, 4), rel=0.02)


@pytest.mark.parametrize("options", [{"latent_size": H // 4}, {"zero_experts": 3 * E}], ids=str)
@on_ranks(4)
def test_latent_rows_are_narrower_and_zero_experts_send_nothing(options):
    sent, indices = measure(Setup("ep4"), shared_intermediate_size=2, **options)
    rows = everyones([int((indices // (E // 4) == other).any(1).sum()) for other in range(4)])
    rank, row = dist.get_rank(), 8 * options.get("latent_size", H)
    for other in set(range(4)) - {rank}:
        ours, theirs = rows[rank][other] * (row + 8 * K), rows[other][rank] * (row + 4 * K)
        assert sent[other] == 3 * 8 + ours + theirs
    assert sent.total() < 0.5 * measure(Setup("ep4"))[0].total()


@on_ranks(4)
def test_all_gather_sends_every_row_to_every_rank():
    sent, _ = measure(Setup("ep4", dispatcher="allgather"))
    assert sent.total() == 3 * (T * (4 * H * 4 + 12 * K) + 3 * 8)


@on_ranks(8)
def test_two_stages_send_at_most_half_the_bytes_between_nodes():
    def crossing(setup):
        sent, _ = measure(setup)
        far = sum(n for rank, n in sent.items() if rank // 4 != dist.get_rank() // 4)
        return sum(everyones(far)) / 8, sum(everyones(sent.total() - far)) / 8

    (flat, _), (staged, near) = crossing(Setup("ep8")), crossing(Setup("node2 local4", **TWO))
    assert near == pytest.approx(documented(T, H, 4, E, K, 8) * 6 / 7, rel=0.02)
    assert staged <= 0.5 * flat
    assert staged == pytest.approx(documented(T, H, 4, E, K, 2), rel=0.02)
    assert flat == pytest.approx(documented(T, H, 4, E, K, 8) * 4 / 7, rel=0.02)


@pytest.mark.parametrize("chunks", [1, 3])
@on_ranks(4)
def test_a_rank_saves_its_own_and_received_tokens_and_one_projection(chunks):
    hidden, width, seen = 256, 64, Counter()
    layer = Setup("ep4", chunks=chunks).parallelize(SparseMLP(16, hidden, width, 4))
    layer.experts.register_forward_pre_hook(
        lambda _, args: seen.update(rows=len(args[0]), slots=int((args[1].indices >= 0).sum()))
    )
    torch.manual_seed(dist.get_rank())
    x = torch.randn(128, hidden, requires_grad=True)
    parameters = [getattr(p, "_local_tensor", p) for p in layer.parameters()]
    _, saved = saved_bytes(lambda: layer(x), exclude=parameters)
    floor = 4 * ((len(x) + seen["rows"]) * hidden + 2 * seen["slots"] * width)
    # The exchanges keep three int64 for each row that they send, outside of autograd.
    assert floor <= saved <= 1.15 * floor - 3 * 8 * 4 * len(x)


STAGES = [
    (Setup("ep4"), 1),
    (Setup("ep4", dispatcher="allgather"), 1),
    (Setup("node2 local2", **TWO), 2),
    (Setup("ep2 tp2", tensor_dim="tp"), 2),
]


@pytest.mark.parametrize(("setup", "stages"), STAGES, ids=str)
@on_ranks(4)
def test_the_host_reads_the_device_once_for_each_stage(setup, stages):
    class Reads(torch.overrides.TorchFunctionMode):
        count = 0

        def __torch_function__(self, func, types, args=(), kwargs=None):
            waits = ("tolist", "item", "nonzero", "cpu", "__int__", "__bool__", "__index__")
            self.count += func.__name__ in waits
            return func(*args, **kwargs or {})

    layer = setup._replace(chunks=3).parallelize(SparseMLP(8, 4, 4, router_loss=False))
    routing = layer.gate(x := torch.randn(9, 4, requires_grad=True))[1]
    # As on a GPU, where the checks of values are skipped.
    with mock.patch("moe_core.checks.is_readable", return_value=False), Reads() as reads:
        layer._dispatcher(
            x, routing, lambda x, routing, *_: x * routing[0][:, :1], lambda _: None, None
        )
    assert reads.count == stages


@pytest.mark.parametrize(("setup", "stages"), STAGES, ids=str)
@on_ranks(4)
def test_transfers_are_under_way_during_every_product_in_both_passes(setup, stages):
    layer = SparseMLP(8, 4, 4, router_loss=False, shared_intermediate_size=4)
    setup._replace(chunks=4).parallelize(layer)
    travelling, during = set(), []

    class Watch(Traffic):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = super().__torch_dispatch__(func, types, args, kwargs)
            if func in internals.collectives():
                travelling.add(id(result))
            elif func is torch.ops._c10d_functional.wait_tensor.default:
                travelling.remove(id(args[0]))
            return result

    def note(module, _, y):
        during.append((type(module).__name__, len(travelling)))
        y.register_hook(lambda _: during.append((type(module).__name__, len(travelling))))

    for module in (layer.experts, layer.shared_experts):
        module.register_forward_hook(note)
    with Watch():
        layer(torch.randn(12, 4, requires_grad=True)).sum().backward()
    assert [name for name, _ in during] == ["SharedExpert", *["MLPExperts"] * 8, "SharedExpert"]
    assert all(count > 0 for _, count in during)
    assert not travelling


def one_rank_of_256():
    for sizes, options, held in [
        ({"dp": 4, "ep": 64}, {"chunks": 2}, 4),
        ({"node": 32, "local": 8}, TWO, 1),
        ({"dp": 2, "ep": 64, "tp": 2}, {"tensor_dim": "tp", "dispatcher": "allgather"}, 4),
    ]:
        # DeepSeek-V3's shape, whose weights no rank could hold.
        layer = md.parallelize(
            SparseMLP(256, 7168, 2048, 8, device="meta"), mesh_of(**sizes), **options
        )
        shape = (held, 7168, 2048 // sizes.get("tp", 1))
        assert layer.experts.down_proj.to_local().shape == shape

        layer = SparseMLP(256, 16, 8, 8, router_loss=False, device="meta")
        md.fsdp(md.parallelize(layer, mesh_of(**sizes), **options))
        layer.to_empty(device="cpu").reset_parameters()
        x = torch.randn(32, 16, requires_grad=True)
        layer(x).sum().backward()
        assert x.grad.shape == x.shape
        assert all(p.grad.shape == p.shape for p in layer.parameters())
        assert len(layer.experts.local_expert_indices) == held


def test_one_rank_of_256_runs_on_the_fake_process_group():
    with Pool(1, "fake") as pool:
        pool.run(one_rank_of_256)


def simulated():
    from benchmarks import simulate

    return simulate.simulate(1, 4096, "alltoall")


def test_one_rank_of_a_deepseek_sized_layout_steps_on_fake_tensors_and_sends_the_formulas_bytes():
    with Pool(1, "fake") as pool:
        [(_, found)] = pool.run(simulated)
    assert found["sent by the exchange"] == pytest.approx(
        documented(4096, 7168, 2, 256, 8, 32), rel=0.01
    )
    # fp32 weights and two moments of 4 of the layer's 256 experts, and a little else.
    assert found["weights and AdamW"] == pytest.approx(12 * 4 * 3 * 7168 * 2048, rel=0.01)
