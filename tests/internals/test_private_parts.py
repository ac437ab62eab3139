"""What moe_torch.internals takes from torch's private parts, on whichever torch is installed."""

import ast
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from moe_torch import internals
from tests.distributed.ranks import Pool

ROOT = Path(__file__).parents[2]


def test_no_other_module_uses_a_private_part_of_torch():
    kinds = (torch, torch.Tensor, nn.Module(), nn.parallel.DistributedDataParallel, torch.autograd)
    kinds += (torch.distributed.DeviceMesh, torch.distributed.fsdp.FSDPModule)
    private = {name for kind in kinds for name in dir(kind) if name[0] == "_" != name[1]}
    private |= {"_orig_mod", "_checkpoint_wrapped_module", "_dynamo", "_functorch"}
    found = []
    for path in (*ROOT.glob("moe_core/**/*.py"), *ROOT.glob("moe_torch/**/*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Attribute):
                own = isinstance(node.value, ast.Name) and node.value.id == "self"
                text = ast.unparse(node)
                wrong = (node.attr in private and not own) or text.startswith("torch.")
            elif isinstance(node, ast.ImportFrom):
                text = ".".join([node.module, *(alias.name for alias in node.names)])
                wrong = text.startswith("torch.")
            elif isinstance(node, ast.Constant):
                text, wrong = f".{node.value}", node.value in private
            else:
                continue
            if wrong and "._" in text.replace(".__", "") and path.parent.name != "internals":
                found.append(f"{path.name}: {text}")
    assert not found


class Probe(torch.autograd.Function):
    """An identity that calls ``look(ctx)`` in backward."""

    @staticmethod
    def forward(ctx, look, *inputs):
        ctx.look = look
        return sum(inputs)

    @staticmethod
    def backward(ctx, grad):
        ctx.look(ctx)
        return None, *[grad] * len(ctx.next_functions)


def leaf():
    return torch.ones((), requires_grad=True)


def test_a_callback_runs_after_its_pass_and_is_freed_by_a_failed_one():
    seen, x = [], leaf()
    x.register_hook(lambda _: seen.append(internals.in_backward()))
    Probe.apply(lambda _: internals.after_backward(lambda: seen.append("end")), x).backward()
    assert [*seen, internals.in_backward()] == [True, "end", False]

    def fail(_):
        internals.after_backward(callback := lambda: None)
        seen.append(weakref.ref(callback))

    x.register_hook(lambda _: 1 // 0)
    with pytest.raises(ZeroDivisionError):
        Probe.apply(fail, x).backward()
    assert seen[2]() is None


def test_wanted_gradients_follow_the_request():
    seen, a, b = [], leaf(), leaf()
    y = Probe.apply(lambda ctx: seen.append(internals.wanted_gradients(ctx)), a, 2 * b, a.detach())
    torch.autograd.grad(y, a, retain_graph=True)
    y.backward(inputs=[b], retain_graph=True)
    y.backward()
    assert seen == [
        [False, *wanted, False] for wanted in ([True, False], [False, True], [True, True])
    ]


@pytest.mark.parametrize(
    ("question", "context"),
    [
        (internals.in_forward_mode, torch.autograd.forward_ad.dual_level),
        (lambda: not internals.is_plain(torch.ones(1)), lambda: FlopCounterMode(display=False)),
        (lambda: not internals.is_plain(torch.ones(1)), torch.autograd.forward_ad.dual_level),
        (internals.is_profiling, torch.profiler.profile),
        (internals.may_be_checkpointed, torch.autograd.graph.save_on_cpu),
        (internals.in_unknown_checkpoint, torch.autograd.graph.save_on_cpu),
    ],
)
def test_modes_are_seen(question, context):
    with context():
        assert question()
    assert not question()


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_is_the_same_owner_in_both_runs(reentrant):
    seen = []

    def function(x):
        with torch.autograd.graph.save_on_cpu():  # Hooks of another kind do not hide it.
            run = internals.recomputation()
            paused = internals.in_function_forward()
            seen.append((internals.open_checkpoints(), run and run.owner, paused))
        return x.sin()

    checkpoint(function, leaf(), use_reentrant=reentrant).backward()
    (owner,) = seen[0][0]
    assert seen == [([owner], None, reentrant), ([], owner, False)]
    with torch.no_grad():
        assert not internals.in_function_forward()


def test_a_decorated_function_is_an_owner():
    class Decorated(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type="cpu")
        def forward(ctx, x):
            return torch.tensor(internals.open_checkpoints() == [ctx])

    assert Decorated.apply(leaf())


def test_notes_last_for_a_run_or_for_its_node():
    seen = []

    def look(ctx):
        inner, outer = internals.running_nodes()
        assert inner.owner is ctx
        for notes in (outer.notes, outer.notes, internals.notes_of(outer.owner)):
            notes["visits"] = notes.get("visits", 0) + 1
            seen.append(notes["visits"])

    y = checkpoint(lambda x: Probe.apply(look, x), leaf(), use_reentrant=True)
    for _ in range(2):
        y.backward(retain_graph=True)
    assert seen == [1, 2, 1, 1, 2, 2]


def test_a_running_call_shows_its_arguments_and_keeps_its_notes():
    seen, inner = [], nn.Identity()
    model = nn.Sequential(inner, inner)
    inner.register_forward_hook(lambda *_: seen.append(internals.running_calls({model})))
    model(input=model(x := leaf()))
    assert [call[:3] for (call,) in seen[1:3]] == [(model, (x,), {}), (model, (), {"input": x})]
    assert [call.notes is seen[0][0].notes for (call,) in seen] == [True, True, False, False]


def test_reshaping_makes_neither_a_view_nor_a_copy():
    x = torch.ones(6, requires_grad=True) * 2
    y = internals.reshape_without_view(x, (2, 3))
    assert (y.shape, y._base, y.data_ptr(), y.requires_grad) == ((2, 3), None, x.data_ptr(), True)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
def test_onednn_multiplies():
    rows, weight = torch.randn(3, 4), torch.randn(5, 4)
    torch.testing.assert_close(internals.onednn_linear(rows, weight), rows @ weight.T)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16])
def test_gathered_dots_round_once(dtype):
    left, right = (torch.randint(-9, 10, (rows, 1003)).double() for rows in (3, 5))
    i, j = torch.tensor([2, 0, 0, 1]), torch.tensor([4, 4, 0, 3])
    dots = internals.gathered_dots(left.to(dtype), right.to(dtype), i, j)
    assert torch.equal(dots, (left @ right.T)[i, j].to(dtype))


def test_lists_are_scaled_and_measured_in_a_wider_dtype():
    tensors = [torch.tensor([3.0, 4.0]).half()]
    internals.multiply_(tensors, torch.tensor(15000.0))
    assert internals.norms(tensors, 2, torch.float32)[0].item() == pytest.approx(75000, rel=1e-3)


def test_wrappers_are_seen_through():
    inner = nn.Linear(1, 1)
    model = nn.Sequential(checkpoint_wrapper(inner))
    wrapped = torch.compile(model)
    assert [internals.plain_name(n) for n, _ in wrapped.named_parameters()] == [
        "0.weight",
        "0.bias",
    ]
    assert internals.uncompiled(wrapped) is internals.uncompiled(model) is model
    assert internals.child(wrapped, "0") is None
    assert internals.children(nn.Sequential(inner, inner)) == {"0": inner, "1": inner}


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_every_kind_of_hook_is_listed(kind):
    getattr(module := nn.Identity(), f"register_{kind}_hook")(print)
    assert internals.hooks_of(module) == [print]


def test_casts_of_a_parent_are_intercepted():
    class Stubborn(nn.Linear, internals.CastAwareModule):
        def _intercept_cast(self, cast):
            return torch.Tensor.double

    assert nn.Sequential(Stubborn(1, 1)).half()[0].weight.dtype == torch.float64


def test_integer_products():
    codes, x = torch.randint(16, (64, 32), dtype=torch.int32), torch.eye(32).bfloat16()
    weight, scales = (codes - 8).to(torch.int8), torch.full((64,), 0.5).bfloat16()
    pairs = torch.stack([scales, scales * 0], -1)[None]
    assert torch.equal(
        internals.int4_linear(x, internals.int4_layout(codes), 32, pairs), weight.T / 2
    )
    assert torch.equal(internals.int8_linear(x, weight, scales), weight.T / 2)


def test_a_write_in_place_changes_the_version():
    tensor = torch.zeros(2)
    assert [internals.version_of(tensor), internals.version_of(tensor.add_(1))] == [0, 1]


def ddp_fsdp_and_meshes():
    model, seen = nn.Linear(1, 1), []
    model.register_forward_hook(lambda *_: seen.append(internals.active_ddp()))
    internals.hide_from_ddp(model, ["bias"])
    wrapper = nn.parallel.DistributedDataParallel(model)
    y = wrapper(torch.ones(1))
    assert (seen, wrapper.parameters_to_ignore) == ([wrapper], {"bias"})
    assert internals.ddp_outputs({"a": (y, 1)}) == [y]

    mesh = init_device_mesh("cpu", (2, 4, 32), mesh_dim_names=("a", "b", "c"))
    flat = internals.flatten_mesh(mesh["a", "b"], "ab")
    assert internals.join_meshes([flat, mesh["c"]]).shape == (8, 32)

    unit = nn.Sequential(nn.Linear(8, 8))
    assert not internals.is_fsdp_managed(unit[0])
    assert internals.is_fsdp_managed(fully_shard(unit, mesh=flat)[0])
    for sync in (False, True):
        unit.set_requires_gradient_sync(sync)
        unit(torch.ones(8)).sum().backward()
        assert internals.fsdp_holds_gradients(unit) != sync


def test_ddp_fsdp_and_meshes():
    with Pool(1, "fake") as pool:
        pool.run(ddp_fsdp_and_meshes)


def test_a_pass_knows_whether_its_graph_is_kept():
    seen = []
    y = Probe.apply(lambda _: seen.append(internals.keeps_graph()), leaf())
    y.backward(retain_graph=True)
    y.backward()
    assert seen == [True, False]


def test_an_assertion_on_the_device_has_its_message():
    internals.assert_on_device(torch.tensor(True), "unseen")
    with pytest.raises(RuntimeError, match="a reason"):
        internals.assert_on_device(torch.tensor(False), "a reason")


def test_a_compiled_checkpoint_can_change_state_and_undo_it():
    state = nn.Module()
    state.factor = 1

    def doubled(x):
        internals.with_side_effects(lambda: setattr(state, "factor", x.new_full((), 2)))
        y = x.sin() * state.factor
        internals.with_side_effects(lambda: setattr(state, "factor", 1))
        return y

    call = torch.compile(
        lambda x: checkpoint(doubled, x, use_reentrant=False), backend="eager", fullgraph=True
    )
    assert (call(leaf()), state.factor) == (2 * leaf().sin(), 1)
