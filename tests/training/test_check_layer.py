"""``check_layer`` passes right layers, and names what is broken in layers with real mistakes."""

import random
from typing import ClassVar

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from examples.custom_routers import HashRouter, ReLURouter, TopPRouter
from moe_torch import MLPExperts, MoEBlock, Router, SparseMLP, add_lora
from moe_torch.testing import check_layer
from tests.layers.toys import only


def around(kind, **options):
    return SparseMLP.from_parts(kind(4, 4, 2, **options), MLPExperts(4, 4, 3, dropout=0.1))


def ids(x):
    return {"token_ids": torch.randint(256, x.shape[:-1])}


def everything(x):
    return {"router_input": torch.randn_like(x), "sequence_ids": torch.randint(2, x.shape[:-1])}


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = around(Router, bias_rule="quantile"), around(HashRouter)

    def forward(self, x, mask, token_ids):
        x = checkpoint(self.first, x, mask, use_reentrant=False)
        return self.second(x, mask, token_ids=token_ids)[..., :2]


RIGHT = {
    "relu": (lambda: around(ReLURouter, penalty=0.1), None),
    "top-p": (lambda: MoEBlock(around(TopPRouter, noise="gaussian", noise_std=0.5)), None),
    "hash": (lambda: around(HashRouter, capacity_factor_train=0.5, min_capacity=1), ids),
    "global": (
        lambda: around(Router, balance_scope="global", sequence_balance_coef=0.1),
        everything,
    ),
    "latent": (lambda: add_lora(SparseMLP(4, 4, 3, latent_size=2, zero_experts=2), 2, 2), None),
    "stack": (Stack, ids),
}


@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", only(RIGHT, "stack", "relu", "hash"))
def test_a_right_layer_passes_and_the_generators_are_left_alone(name):
    before = torch.get_rng_state()
    check_layer(RIGHT[name][0], make_inputs=RIGHT[name][1], max_examples=8)
    assert torch.equal(torch.get_rng_state(), before)


class ReadsStash(HashRouter):
    def choose(self, logits, mask, indices=None):
        return super().choose(logits, mask, indices, token_ids=self.token_ids)


class StashesInput(nn.Module):
    def __init__(self):
        super().__init__()
        self.moe = around(ReadsStash)

    def forward(self, x, mask, token_ids):
        self.moe.gate.token_ids = token_ids
        return checkpoint(self.moe, x, mask, use_reentrant=False)


class StoresLoss(Router):
    def choose(self, logits, mask, indices=None):
        self.loss = logits[mask].square().mean()
        return super().choose(logits, mask, indices)


class CountsInForward(Router):
    def __init__(self, *args):
        super().__init__(*args)
        self.register_buffer("seen", torch.zeros((), dtype=torch.int64))

    def choose(self, logits, mask, indices=None):
        self.seen += mask.sum()
        return super().choose(logits, mask, indices)


class RedrawsNoise(Router):
    def choose(self, logits, mask, indices=None):
        return super().choose(logits * random.uniform(0.5, 2), mask, indices)


class ForgetsPadding(Router):
    def choose(self, logits, mask, indices=None):
        self.add_loss("size", logits.square().mean())
        return super().choose(logits, mask, indices)


class IgnoresReplay(Router):
    def choose(self, logits, mask, indices=None):
        return super().choose(logits, mask)


class UnsavedTable(HashRouter):
    renumbering = None

    def __init__(self, *args):
        super().__init__(*args)
        self.register_buffer("table", self.table, persistent=False)


class HashesInCode(Router):
    renumbering: ClassVar = {}

    def choose(self, logits, mask, indices=None, *, token_ids):
        own = (token_ids[..., None] + torch.arange(2)) % 4
        return super().choose(logits, mask, own if indices is None else indices)


# The class, its inputs, what is skipped, the invariant, and the moves of the shortest history.
MISTAKES = [
    (StashesInput, ids, [], "holds_no_input", ["loss1 = forward("]),
    (
        StashesInput,
        ids,
        ["holds_no_input", "state"],
        "gradients",
        ["forward", "forward", "backward"],
    ),
    (StoresLoss, None, [], "holds_no_graph", ["loss1 = forward("]),
    (CountsInForward, None, [], "runs", ["forward and backward"]),
    (RedrawsNoise, None, [], "gradients", ["checkpoint(", "backward"]),
    (ForgetsPadding, None, [], "padding_ignored", ["padding"]),
    (IgnoresReplay, None, [], "runs", ["replay"]),
    (UnsavedTable, ids, [], "state", ["load_checkpoint"]),
    (HashesInCode, ids, [], "follows_renumbering", ["renumber", "forward"]),
]


@pytest.mark.filterwarnings("ignore:the non-persistent buffer")
@pytest.mark.parametrize(("kind", "inputs", "skip", "invariant", "moves"), MISTAKES)
def test_a_mistake_is_named_with_its_shortest_history(kind, inputs, skip, invariant, moves):
    make_layer = (lambda: around(kind)) if issubclass(kind, Router) else kind
    with pytest.raises(AssertionError, match=f"invariant '{invariant}' is broken") as failure:
        check_layer(make_layer, make_inputs=inputs, skip=skip, max_examples=1)
    history = str(failure.value).partition("Shortest history:\n")[2].splitlines()
    assert len(history) == len(moves), history
    assert all(move in line for move, line in zip(moves, history, strict=True)), history


def test_bad_arguments_are_no_broken_invariants():
    with pytest.raises(TypeError, match="make_layer is a layer"):
        check_layer(around(Router))
    with pytest.raises(ValueError, match="has no moe_torch router"):
        check_layer(lambda: nn.Linear(2, 2))
    with pytest.raises(TypeError, match="make_inputs must return a dict"):
        check_layer(lambda: around(Router), make_inputs=torch.ones_like)
    with pytest.raises(ValueError, match="skip='gradient' is not one of"):
        check_layer(lambda: around(Router), skip=["gradient"])
