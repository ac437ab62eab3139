"""A plain step enters no operator and reads no call stack, and no plan of it goes stale."""

import copy
from unittest import mock

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule, run_state_machine_as_test
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import moe_torch
from moe_torch import MLPExperts, Router, SparseMLP, with_aux_loss
from moe_torch.internals import stack
from tests import reference
from tests.conftest import ON_HARDWARE, TARGETS
from tests.layers.toys import gradients, only


def build(target, **options):
    torch.manual_seed(0)
    return SparseMLP(4, 64, 64, backend=target.backend, device=target.device, **options)


@pytest.mark.parametrize("router", [{}, {"bias_rate": 0.1, "capacity_factor_train": 1.0}])
def test_a_plain_step_enters_no_operator_and_reads_no_stack(target, router):
    layer, x = build(target), torch.randn(2, 3, 64, device=target.device, requires_grad=True)
    layer.gate = Router(64, 4, 2, z_coef=0.1, backend=target.backend, **router).to(target.device)
    with_aux_loss(layer(x).sum(), layer).backward()
    with (
        mock.patch.dict("sys.modules", {stack._SCHEDULES: None}),  # Other tests have loaded it.
        mock.patch.object(stack, "_frames", side_effect=AssertionError),
        torch.profiler.profile() as profiler,
    ):
        with_aux_loss(layer(x).sum(), layer).backward()
    names = {event.name for event in profiler.events()}
    assert "_Experts" in names
    assert not [name for name in names if name.startswith("moe_torch::")]


@pytest.mark.parametrize("watched", ["forward", "backward"])
def test_a_checkpoint_can_repeat_the_operators_by_the_functions_and_back(target, watched):
    layer = build(target, dtype=torch.float16)
    x = torch.randn(5, 64, device=target.device, dtype=torch.float16, requires_grad=True)
    with_aux_loss(layer(x).sum(), layer).backward()
    expected, counter = gradients(layer), FlopCounterMode(display=False)
    with counter if watched == "forward" else torch.enable_grad():
        y = checkpoint(layer, x, use_reentrant=False)
    with counter if watched == "backward" else torch.enable_grad():
        with_aux_loss(y.sum(), layer).backward()
    torch.testing.assert_close(gradients(layer), expected, rtol=0, atol=0)
    assert counter.get_flop_counts()["Global"][torch.ops.moe_torch.expert_mlp]


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("activation", "swish", "activation='swish'"),
        ("dropout", 1.5, "dropout=1.5"),
        ("backend", "cuda", "backend='cuda'"),
        ("gated", False, "needs a gate"),
    ],
)
def test_a_bad_setting_is_refused_as_it_is_assigned(name, value, message):
    experts = MLPExperts(2, 4, 4, activation="swiglu")
    before = getattr(experts, name)
    with pytest.raises(ValueError, match=message):
        setattr(experts, name, value)
    assert getattr(experts, name) == before


@pytest.mark.parametrize(
    ("owner", "name", "change", "message"),
    [
        ("experts", "gate_up_proj", lambda t: t[:, 1:], "gate_up_proj has shape"),
        ("experts", "down_proj", lambda t: t.double(), "down_proj has torch.float64"),
        ("experts", "down_proj", lambda t: t[0], "down_proj has shape"),
        ("experts", "down_proj_bias", lambda t: t[1:], "down_proj_bias has shape"),
        ("experts", "gate_up_proj_bias", lambda t: t.half(), "gate_up_proj_bias has torch.float16"),
        ("gate", "weight", lambda t: t[:1], "k=2"),
    ],
)
def test_a_tensor_that_changes_between_steps_is_checked_again(target, owner, name, change, message):
    layer, x = build(target, mlp_bias=True), torch.randn(3, 64, device=target.device)
    layer(x)
    parameter = layer.get_parameter(f"{owner}.{name}")
    parameter.data = change(parameter.data)
    with pytest.raises((TypeError, ValueError), match=message):
        layer(x)


class Changes(RuleBasedStateMachine):
    """After each change, a step must equal the reference on the weights as they now are."""

    def __init__(self, target):
        super().__init__()
        self.target, self.layer = target, build(target, router_loss=False)
        self.experts, self.tokens = self.layer.experts, 5
        self.step()

    @rule(dtype=st.sampled_from([torch.float32, torch.float16]))
    def cast(self, dtype):
        self.layer.to(dtype)
        self.step()

    @rule(
        setting=st.sampled_from(
            [
                ("activation", "gelu"),
                ("activation", "relu2"),
                ("interleaved", True),
                ("interleaved", False),
                ("fused", False),
                ("fused", True),
                ("backend", "torch"),
            ]
        )
    )
    def assign_setting(self, setting):
        setattr(self.experts, *setting)
        self.step()
        self.experts.backend = self.target.backend

    @rule(k=st.integers(1, 3))
    def assign_top_k(self, k):
        self.layer.gate.top_k = k
        self.step()

    @precondition(lambda self: not self.experts.storage.is_packed and not self.experts.adapter)
    @rule(width=st.sampled_from([32, 64]), transposed=st.booleans(), in_place=st.booleans())
    def assign_weights(self, width, transposed, in_place):
        self.experts.intermediate_size = width
        for name, shape in (("gate_up_proj", (4, 2 * width, 64)), ("down_proj", (4, 64, width))):
            old = getattr(self.experts, name)
            new = torch.randn(shape).to(old) / 8
            new = new.mT.contiguous().mT if transposed else new
            if in_place and new.shape == old.shape:
                old.data = new
            else:
                setattr(self.experts, name, nn.Parameter(new))
        self.step()

    @precondition(lambda self: not self.experts.storage.is_packed)
    @rule(format=st.sampled_from(["int8", "int4", "mxfp4"]))
    def quantise(self, format):
        moe_torch.quantize_experts(self.layer, format)
        self.step()

    @precondition(lambda self: self.experts.storage.is_packed)
    @rule()
    def dequantise(self):
        moe_torch.dequantize_experts(self.layer)
        self.step()

    @precondition(lambda self: self.experts.adapter is None)
    @rule(rank=st.sampled_from([3, 16]))
    def adapt(self, rank):
        for parameter in moe_torch.add_lora(self.layer, rank, rank).experts.adapter.parameters():
            parameter.data.normal_(std=0.1)
        self.step()

    @precondition(lambda self: self.experts.adapter and not self.experts.storage.is_packed)
    @rule()
    def merge(self):
        moe_torch.merge_lora(self.layer)
        self.step()

    @rule(tokens=st.sampled_from([1, 5, 40]))
    def resize(self, tokens):
        self.tokens = tokens
        self.step()

    def step(self):
        layer, like = self.layer, self.layer.gate.weight
        twin = copy.deepcopy(self.experts)
        if twin.storage.is_packed:
            moe_torch.dequantize_experts(twin)
        twin.to("cpu", torch.float64).zero_grad()
        w_in, w_out = twin.gate_up_proj, twin.down_proj
        if (adapter := twin.adapter) is not None:
            w_in, w_out = w_in + adapter.in_b @ adapter.in_a, w_out + adapter.out_b @ adapter.out_a
        x = torch.randn(self.tokens, 64).to(like).requires_grad_()
        wide, indices = x.detach().cpu().double().requires_grad_(), layer.gate(x)[1].indices.cpu()
        scores = (wide @ like.detach().cpu().double().T).softmax(-1).gather(-1, indices)
        routing = scores / scores.sum(-1, True) if indices.shape[1] > 1 else scores, indices
        options = {"activation": twin.activation, "interleaved": twin.interleaved}
        expected = reference.expert_mlp(wide, routing, w_in, w_out, **options)
        expected.sum().backward()

        layer.zero_grad()
        (y := layer(x)).sum().backward()
        with torch.no_grad():
            pairs = [(y, expected), (layer(x), expected), (x.grad, wide.grad)]
        trained = [(n, p) for n, p in self.experts.named_parameters() if p.requires_grad]
        pairs += [(p.grad, twin.get_parameter(name).grad) for name, p in trained]
        for got, wanted in pairs:
            error = (got.cpu().double() - wanted).norm()
            assert error <= (1e-5 if like.dtype == torch.float32 else 1e-2) * wanted.norm()


@pytest.mark.parametrize("target", only(TARGETS, *ON_HARDWARE), ids="-".join)
def test_no_plan_outlives_a_cast_an_assignment_a_packing_or_an_adapter(target):
    examples = 4 if target == ("triton", "cpu") else 20
    options = {"deadline": None, "derandomize": True, "database": None}
    run_state_machine_as_test(
        lambda: Changes(target),
        settings=settings(max_examples=examples, stateful_step_count=12, **options),
    )
