"""Every layout gives one process's outputs, gradients, norms, counts and weights."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.distributed.models import Model, Setup, check_contract, one_process
from tests.distributed.ranks import run

TWO = {"expert_dims": ("node", "local"), "dispatcher": "hierarchical"}
TP = {"tensor_dim": "tp"}
SAME = {"replicated_dim": "tp"}
GATHER = {"dispatcher": "allgather"}
MORE = {"expert_dims": ("ep", "tp")}

# Each runs under both wrappers, once whole and once in chunks; at 8 ranks, under the one it names.
CASES = [
    (Setup("ep2"), "plain"),
    (Setup("ep2", **GATHER), "top1"),
    (Setup("dp1 ep2 tp1", **TP), "sinkhorn"),
    (Setup("tp2", expert_dims=(), **TP), "gpt_oss"),
    (Setup("tp2", expert_dims=(), **TP, **SAME), "capacity"),
    (Setup("ep2", replicated_dim="ep"), "expert_choice"),
    (Setup("node2 local1", **TWO), "deepseek"),
    (Setup("dp2 ep1"), "capacity"),
    (Setup("ep4"), "top1"),
    (Setup("dp2 ep2"), "deepseek"),
    (Setup("ep2 dp2", **GATHER), "expert_choice"),
    (Setup("ep2 tp2", **TP), "capacity"),
    (Setup("tp2 ep2", **TP, **SAME, **GATHER), "deepseek"),
    (Setup("dp2 tp2", expert_dims=(), **TP), "top1"),
    (Setup("ep2 tp2", **MORE), "sinkhorn"),
    (Setup("ep2 tp2", **MORE, **SAME), "gpt_oss"),
    (Setup("ep2 tp2", **SAME), "plain"),
    (Setup("node2 local2", **TWO), "capacity"),
    (Setup("ep8"), "plain"),
    (Setup("dp4 ep2", "fsdp", **GATHER), "top1"),
    (Setup("dp2 ep2 tp2", "fsdp", **TP), "plain"),
    (Setup("ep2 dp2 tp2", **MORE, **SAME), "deepseek"),
    (Setup("dp2 node2 local2", **TWO), "top1"),
    (Setup("node2 local2 tp2", **TWO, **TP, **SAME), "capacity"),
]
RUNS = [
    (setup._replace(wrapper=wrapper, chunks=3 if (number + turn) % 2 else 1), kind)
    for number, (setup, kind) in enumerate(CASES)
    for turn, wrapper in enumerate(("ddp", "fsdp"))
    if setup.ranks < 8 or wrapper == setup.wrapper
]


@pytest.mark.sampled(4)
@pytest.mark.parametrize(("setup", "kind"), RUNS, ids=str)
def test_three_clipped_adamw_steps_equal_one_process(setup, kind):
    run(
        setup.ranks,
        check_contract,
        setup=setup,
        kind=kind,
        expected=one_process(kind, setup.batches),
    )


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    "setup",
    [
        Setup("ep2", chunks=2),
        Setup("ep2 tp2", **TP, chunks=2),
        Setup("dp2 ep2", "fsdp", **GATHER),
        Setup("ep8"),
        Setup("node2 local4", **TWO, chunks=2),
    ],
    ids=str,
)
def test_all_tokens_on_one_expert_leave_the_other_ranks_with_none(setup):
    expected = one_process("one_expert", setup.batches)
    assert all(layer.counts.nonzero().tolist() == [[5]] for layer in expected[2].values())
    run(setup.ranks, check_contract, setup=setup, kind="one_expert", expected=expected)


@pytest.mark.long
@settings(max_examples=25, deadline=None, derandomize=True, phases=["generate"])
@given(
    setup=st.sampled_from([setup for setup, _ in RUNS if setup.ranks < 8]),
    router=st.fixed_dictionaries(
        {
            "policy": st.sampled_from(["top_k", "sinkhorn", "expert_choice"]),
            "score": st.sampled_from(["softmax", "sigmoid"]),
            "top_k": st.integers(1, 3),
            "capacity_factor_train": st.sampled_from([None, 0.7]),
        }
    ),
    experts=st.fixed_dictionaries(
        {"recompute": st.sampled_from([None, "full", "adaptive"])}
        | {name: st.booleans() for name in ("gated", "bias", "transposed", "fused")}
    ),
    reentrant=st.sampled_from([None, False, True]),
)
def test_any_layout_with_any_features_equals_one_process(setup, router, experts, reentrant):
    kind = (router | {"min_capacity": 1}, experts)
    expected = one_process.__wrapped__(kind, setup.batches)
    run(setup.ranks, check_checkpointed, setup=setup, kind=kind, expected=expected, how=reentrant)


def check_checkpointed(setup, kind, expected, how):
    model = Model(kind)
    for block in model.blocks:
        block.reentrant = how
    check_contract(setup, kind, expected, setup.apply(model))
