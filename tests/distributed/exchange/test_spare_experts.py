"""Borrowed experts: the gradients of one process, an even load, and no cost when there is one."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from moe_core import Routing
from moe_torch import MLPExperts, SparseMLP, add_lora
from moe_torch import distributed as md
from moe_torch.distributed.mesh.traffic import Traffic
from tests.distributed import test_packed as packed
from tests.distributed.models import (
    EXACT,
    Model,
    Setup,
    adamw,
    assert_same,
    backward,
    check_contract,
    gradients,
    one_process,
    tokens,
    train_step,
)
from tests.distributed.ranks import everyones, mesh_of, on_ranks
from tests.layers.toys import only

SPARE = {"spare_experts": 1, "flops_per_byte": 0}
TWO = SPARE | {"spare_experts": 2}
STAGED = {"expert_dims": ("dp", "ep"), "dispatcher": "hierarchical"}


@contextlib.contextmanager
def watching(model, borrows=True):
    """Yields the slots that this rank's experts ran in each call."""
    rows, borrowed = [], []

    def note(experts, args):
        rows.append(int((args[1].indices >= 0).sum()))
        borrowed.append(bool((args[1].indices >= len(experts.local_expert_indices)).any()))

    found = (module for module in model.modules() if isinstance(module, MLPExperts))
    hooks = [experts.register_forward_pre_hook(note) for experts in found]
    yield rows
    for hook in hooks:
        hook.remove()
    assert any(everyones(any(borrowed))) == borrows


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("setup", "kind", "reentrant"),
    [
        (Setup("ep4", **SPARE), "one_expert", None),
        (Setup("ep4", chunks=2, **TWO), "gpt_oss", False),
        (Setup("ep4", "fsdp", dispatcher="allgather", **SPARE), "capacity", False),
        (Setup("dp2 ep2", **TWO), "deepseek", True),
        (Setup("dp2 ep2", "fsdp", chunks=3, **SPARE), "sinkhorn", False),
        (Setup("dp2 ep2", **STAGED, **TWO), "plain", None),
        (Setup("tp2 ep2", tensor_dim="tp", **TWO), "gpt_oss", None),
        (
            Setup("ep2 tp2", "fsdp", tensor_dim="tp", replicated_dim="tp", **SPARE),
            "top1",
            False,
        ),
    ],
    ids=str,
)
@on_ranks(4)
def test_training_equals_one_process(setup, kind, reentrant):
    model = Model(kind)
    for block in model.blocks:
        block.reentrant = reentrant
    with watching(wrapped := setup.apply(model)):
        check_contract(setup, kind, one_process(kind, setup.batches), wrapped)


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("setup", "format", "lora"),
    [
        (Setup("ep4", chunks=2, **TWO), "int4", True),
        (Setup("dp2 ep2", "fsdp", **SPARE), "nvfp4", False),
        (Setup("dp2 ep2", "fsdp", **SPARE), "int8", True),
    ],
    ids=str,
)
@on_ranks(4)
def test_packed_and_adapted_experts_are_borrowed(setup, format, lora):
    model = packed.Model(format, lora)
    expected = packed.alone(model, range(2))
    with watching(wrapped := setup.apply(model)):
        packed.train(model, wrapped, packed.optimizer_of(model), range(2), [dist.get_rank()])
    assert_close(packed.trained(model), expected, **EXACT)


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    "setup",
    [
        Setup("ep2 tp2", tensor_dim="tp", **SPARE),
        Setup("dp2 tp2", "fsdp", (), "tp", chunks=2),
        Setup("ep2 tp2", "fsdp", tensor_dim="tp", replicated_dim="tp"),
    ],
    ids=str,
)
@pytest.mark.parametrize("kind", only(["plain", "gpt_oss"], "gpt_oss"))
@on_ranks(4)
def test_adapters_train_and_resume_with_a_split_width(setup, kind, tmp_path):
    def adapted(model):
        torch.manual_seed(3)
        return add_lora(model, 2, 4)

    alone, before, after = adapted(Model(kind)), adapted(Model(kind)), Model(kind)
    pairs = [(alone, adamw(alone), range(setup.batches))]
    for model in (setup.parallelize(before), adapted(setup.parallelize(after))):
        pairs.append((wrapped := setup.wrap(model), adamw(wrapped), [setup.batch]))
    for step in (0, 1, 3):
        expected, *found = (train_step(m, o, [tokens(step, b) for b in own]) for m, o, own in pairs)
        for _, grads, _ in found:
            assert_same(grads, expected[1])
    md.save_checkpoint(tmp_path, *pairs[1][:2])
    md.load_checkpoint(tmp_path, loaded := adapted(Model(kind, seed=1)))
    assert_same(loaded.state_dict(), alone.state_dict())


class Given(torch.nn.Module):
    """A gate that has 40% of the slots on expert 5, or none on any but in turn."""

    def forward(self, x, mask, *, is_hot):
        place = torch.arange(len(x))
        indices = torch.stack([place % 64, (place + 32) % 64], 1)
        if is_hot:
            indices[(place % 5 > 0) & (indices[:, 1] != 5), 0] = 5
        return x[:, :1].expand(-1, 64), Routing(x[:, :2].softmax(1), indices)


def wide_layer():
    torch.manual_seed(0)
    return SparseMLP.from_parts(Given(), MLPExperts(64, 8, 8, dtype=torch.float64))


def wide_batch(rank):
    return torch.randn(1280, 8, generator=torch.Generator().manual_seed(rank)).double()


@on_ranks(4)
def test_one_spare_evens_out_a_hot_expert_at_the_default_cost():
    alone, model = wide_layer(), md.parallelize(wide_layer(), mesh_of(ep=4), spare_experts=1)
    for rank in range(4):
        (alone(wide_batch(rank), is_hot=True).square().sum() / 4).backward()
    with watching(model) as rows:
        md.ddp(model)(wide_batch(dist.get_rank()), is_hot=True).square().sum().backward()
    assert sum(everyones(rows[0])) == 4 * 2560
    assert rows[0] <= 1.1 * 2560
    assert_same(gradients(model), gradients(alone))


@pytest.mark.parametrize(("is_hot", "flops_per_byte"), [(False, 0), (True, 1e6)])
@on_ranks(4)
def test_an_even_load_or_a_slow_link_costs_one_small_collective(is_hot, flops_per_byte):
    found = []
    for spares in (0, 1):
        options = {"spare_experts": spares, "flops_per_byte": flops_per_byte}
        model = md.parallelize(wide_layer(), mesh_of(ep=4), **options)
        with watching(model, borrows=False), Traffic() as traffic:
            model(wide_batch(0).requires_grad_(), is_hot=is_hot).sum().backward()
        found.append((traffic.calls.total(), traffic.sent.total()))
    assert found[1] == (found[0][0] + 1, found[0][1] + 3 * 64 * 8)


@on_ranks(4)
def test_the_balancer_moves_experts_that_are_borrowed_and_no_output_changes():
    model, x = Setup("ep4", **SPARE).apply(Model("plain")), tokens(0, dist.get_rank())
    with watching(model):
        before = backward(model, x)
    assert any(change.moved for change in md.LoadBalancer(model, None).step().values())
    with torch.no_grad():
        assert_close(model(x), before, **EXACT)


@on_ranks(4)
def test_a_graph_can_be_kept_and_asked_for_some_gradients_only():
    found = []
    for options in ({}, SPARE):
        layer = md.parallelize(wide_layer(), mesh_of(ep=4), **options)
        x = wide_batch(dist.get_rank()).requires_grad_()
        y = checkpoint(layer, x, is_hot=True, use_reentrant=False).square().sum()
        wanted = ([x], [layer.experts.down_proj], [x, layer.experts.gate_up_proj])
        found.append([torch.autograd.grad(y, each, retain_graph=True) for each in wanted])
    assert_close(found[1], found[0], **EXACT)


@on_ranks(2)
def test_a_compiled_model_borrows_outside_its_graph_and_one_graph_is_refused():
    torch.compiler.reset()
    plain, model = (
        Setup("ep2", **options).parallelize(Model("one_expert", depth=1)) for options in ({}, SPARE)
    )
    x = tokens(0, dist.get_rank())
    with pytest.raises(Exception, match="spare_experts plans on the host"):
        torch.compile(model, backend="eager", fullgraph=True)(x)
    assert_close(backward(torch.compile(model, backend="eager"), x), backward(plain, x), **EXACT)
    assert_same(gradients(model), gradients(plain))


@on_ranks(2)
def test_bad_arguments_are_refused():
    for message, options in {
        "spare_experts=-1": {"spare_experts": -1},
        "more than the 8 experts": {"spare_experts": 9},
        "flops_per_byte=-1": {"flops_per_byte": -1},
        "max_tokens never does": {"spare_experts": 1, "max_tokens": 8},
        "needs expert_dims": {"spare_experts": 1, "expert_dims": (), "tensor_dim": "ep"},
        "ranks differ in spare_experts": {"spare_experts": dist.get_rank()},
    }.items():
        with pytest.raises(ValueError, match=message):
            md.parallelize(Model(), mesh_of(ep=2), **options)
