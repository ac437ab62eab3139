"""Own routers, zero and latent experts, the quantile rule and Muon equal one process."""

import functools
from typing import ClassVar

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import moe_torch
from examples.custom_routers import HashRouter, ReLURouter, TopPRouter
from moe_torch import MLPExperts, MoEBlock, Router, SharedExpert, SparseMLP
from moe_torch import distributed as md
from tests.distributed import models
from tests.distributed.models import EXACT, EXPERTS, HIDDEN, WIDTH, Setup, assert_same, weights
from tests.distributed.ranks import on_ranks, run
from tests.layers.toys import paired


class Thresholds(TopPRouter):
    renumbering: ClassVar = {"shift": "rows", "temperature": "unchanged"}

    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        self.shift = nn.Parameter(torch.randn(EXPERTS))
        self.temperature = nn.Parameter(torch.ones(1))

    def choose(self, logits, mask, indices=None):
        return super().choose(logits / self.temperature + self.shift, mask, indices)


ROUTERS = {
    "relu": functools.partial(ReLURouter, penalty=0.1),
    "top-p": TopPRouter,
    "hash": HashRouter,
    "thresholds": Thresholds,
    "quantile": functools.partial(Router, bias_rule="quantile", score="sigmoid"),
    "zero-latent": functools.partial(Router, bias_rule="quantile", sequence_balance_coef=0.1),
}
SETUPS = [
    Setup("ep4"),
    Setup("dp2 ep2", "fsdp", chunks=2),
    Setup("ep2 tp2", tensor_dim="tp", replicated_dim="tp", dispatcher="allgather"),
]


class Model(nn.Module):
    def __init__(self, kind):
        super().__init__()
        torch.manual_seed(0)
        self.kind, self.embedding = kind, nn.Embedding(12, HIDDEN)
        self.blocks = nn.ModuleList(MoEBlock(self._layer(), pre_norm=True) for _ in range(2))
        self.double()

    def _layer(self):
        zero, size = (3, 4) if self.kind == "zero-latent" else (0, HIDDEN)
        gate = ROUTERS[self.kind](HIDDEN, EXPERTS + zero, 3, init_std=0.5)
        latent = (nn.Linear(HIDDEN, size), nn.Linear(size, HIDDEN)) if zero else None
        parts = gate, MLPExperts(EXPERTS, size, WIDTH, init_std=0.4), SharedExpert(HIDDEN, 4)
        return SparseMLP.from_parts(*parts, latent=latent, zero_experts=zero)

    def forward(self, ids):
        x = first = self.embedding(ids)
        inputs = {"sequence_ids": ids % 2, "router_input": first}
        inputs |= {"token_ids": ids} if self.kind == "hash" else {}
        for block in self.blocks:
            x = checkpoint(block, x, ids > 0, use_reentrant=False, **inputs)
        return x


def batch(step, number):
    generator = torch.Generator().manual_seed(10 * step + number)
    return torch.randint(4 + 2 * step, (2, 1 + (number + step) % 4), generator=generator)


def train(model, batches, balance):
    """Each step replays a rollout's routing on other tokens, and then balances."""
    optimizer, bare, outputs, moved = models.adamw(model), models.bare(model), [], 0
    for step in range(4):
        for number in batches:
            with moe_torch.record_routing(bare) as record, torch.no_grad():
                model(batch(step, number).flip(0))
            with moe_torch.replay_routing(bare, record):
                outputs.append(models.backward(model, batch(step, number), 1 / len(batches)))
        optimizer.step()
        optimizer.zero_grad()
        if "quantile" in repr(bare):
            moe_torch.update_bias(model)
        if balance:
            changes = md.LoadBalancer(model, optimizer, tolerance=0).step().values()
            moved += sum(change.moved for change in changes)
    stats = moe_torch.routing_stats(bare, all_ranks=True)
    with torch.no_grad():
        outputs.append(model(torch.arange(12)[None]))
    return outputs, [layer.counts.sort().values for layer in stats.values()], moved


def train_in_layout(setup, kind):
    return setup.batch, *train(setup.apply(Model(kind)), [setup.batch], True)


@pytest.mark.sampled(3)
@pytest.mark.parametrize(("kind", "setup"), paired(ROUTERS, SETUPS), ids=str)
def test_checkpointing_replay_and_the_load_balancer_together_equal_one_process(kind, setup):
    expected, counts, _ = train(Model(kind), range(setup.batches), False)
    for number, outputs, found, moved in run(4, train_in_layout, setup=setup, kind=kind):
        assert moved
        assert_close(found, counts)
        assert_close(outputs, [*expected[:-1][number :: setup.batches], expected[-1]], **EXACT)


def bias_after_a_step(setup):
    model = Model("quantile") if setup is None else setup.apply(Model("quantile"))
    ids = torch.randint(12, (8, 9), generator=torch.Generator().manual_seed(0))
    models.backward(model, ids if setup is None else ids.chunk(setup.batches)[setup.batch])
    moe_torch.update_bias(model)
    return models.bare(model).blocks[0].layer.gate.e_score_correction_bias.tolist()


@pytest.mark.parametrize("setup", [Setup("ep2"), *SETUPS], ids=str)
def test_the_quantile_bias_has_the_same_bits_on_any_number_of_ranks(setup):
    assert any(expected := bias_after_a_step(None))
    assert run(setup.ranks, bias_after_a_step, setup=setup) == [expected] * setup.ranks


class Favours(Router):
    def choose(self, logits, mask, indices=None):
        return super().choose(logits + (torch.arange(EXPERTS) == 5), mask, indices)


class HashesInCode(Router):
    def choose(self, logits, mask, indices=None, *, token_ids):
        return super().choose(logits, mask, token_ids[..., None] % EXPERTS)


def hashing(renumbering, persistent=True):
    gate = type("Mine", (HashRouter,), {"renumbering": renumbering})(HIDDEN, EXPERTS, 2)
    gate.register_buffer("table", gate.table, persistent)
    return gate


@on_ranks(2)
def test_a_router_that_cannot_follow_the_load_balancer_is_refused():
    for gate, message in [
        (Favours(HIDDEN, EXPERTS, 2), r"\(Favours\) may pick experts by their numbers"),
        (HashesInCode(HIDDEN, EXPERTS, 1), r"\(HashesInCode\) may pick experts by their numbers"),
        (hashing(None), r"\(Mine\) has table, which cannot be renumbered until"),
        (hashing({"table": "rows"}), "declares table as 'rows', but"),
        (hashing({"tabel": "indices"}), "names 'tabel' in renumbering"),
        (hashing(["table"]), "map names to one of"),
        (hashing({"table": "indices", "weight": "indices"}), "declares weight as 'indices'"),
        (hashing({"table": "indices"}, persistent=False), "keeps table out of its state dict"),
    ]:
        layer = Setup("ep2").parallelize(SparseMLP.from_parts(gate, MLPExperts(EXPERTS, HIDDEN, 4)))
        with pytest.raises(ValueError, match=message):
            md.LoadBalancer(layer, None)


def muon_and_adamw(model):
    bare = models.bare(model)
    named = dict(bare.named_parameters())
    matrices = [
        n for n, p in named.items() if p.dim() > 1 and "bias" not in n and ".gate." not in n
    ]
    rest = [{"params": [p]} for n, p in named.items() if n not in matrices]
    muon = moe_torch.Muon([named[name] for name in matrices], model=model, lr=0.05)
    return [muon, torch.optim.AdamW(rest, 0.02, eps=1e-4)]


def muon_steps(model, optimizers, steps, batches):
    for step in steps:
        for number in batches:
            models.backward(model, models.tokens(step, number), 1 / len(batches))
        for optimizer in optimizers:
            # oneDNN takes only large batches, and rounds some bf16 sums the other way.
            with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
                optimizer.step()
            optimizer.zero_grad()


def muon_in_layout(setup, kind, expected, probe, path):
    model = setup.apply(models.Model(kind))
    optimizers = muon_and_adamw(model)
    muon_steps(model, optimizers, [0, 1], [setup.batch])
    assert_same(weights(model), expected)
    assert any(c.moved for c in md.LoadBalancer(model, optimizers, tolerance=0).step().values())
    md.save_checkpoint(path, model, optimizers)
    muon_steps(model, optimizers, [3], [setup.batch])
    assert_close(model(models.tokens(4, 0)), probe, **EXACT)


KINDS = ["plain", "gpt_oss", ({}, {"transposed": True})]
UNEVEN = Setup("dp3 ep2", "fsdp")
CUT = [*SETUPS, UNEVEN, Setup("dp2 ep2 tp2", "fsdp", tensor_dim="tp")]


@pytest.mark.sampled(3)
@pytest.mark.parametrize(("setup", "kind"), paired(CUT, KINDS), ids=str)
def test_muon_equals_one_process_through_the_load_balancer_and_a_checkpoint(setup, kind, tmp_path):
    model, batches = models.Model(kind), range(setup.batches)
    optimizers = muon_and_adamw(model)
    muon_steps(model, optimizers, [0, 1], batches)
    expected = weights(model)
    muon_steps(model, optimizers, [3], batches)
    probe = model(models.tokens(4, 0)).detach()
    run(
        setup.ranks,
        muon_in_layout,
        setup=setup,
        kind=kind,
        expected=expected,
        probe=probe,
        path=tmp_path,
    )
    md.load_checkpoint(tmp_path, model, optimizers)
    muon_steps(model, optimizers, [3], batches)
    assert_close(model(models.tokens(4, 0)), probe, **EXACT)
