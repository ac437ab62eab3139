"""``profile_experts`` and ``ExpertProfile``."""

import copy
import json
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

from moe_core import Routing
from moe_torch import (
    ExpertProfile,
    add_lora,
    merge_lora,
    profile_experts,
    quantize_experts,
    routing_stats,
)
from moe_torch.distributed import ddp, fsdp, parallelize
from tests import reference
from tests.choosing.cases import assert_close, layer_of, step, tokens, tuned
from tests.distributed.ranks import mesh_of, on_ranks


@torch.no_grad()
def by_hand(layer, x):
    weights, indices = layer.gate(x)[1]
    stacks = layer.experts.gate_up_proj.double(), layer.experts.down_proj.double()
    sums = torch.zeros(3, 8, dtype=torch.float64)
    for token, own, experts in zip(x.double(), weights.tolist(), indices.tolist(), strict=True):
        for weight, e in zip(own, experts, strict=True):
            if 0 <= e < 8:
                routing = Routing(torch.ones(1, 1), torch.tensor([[e]]))
                norm = float(reference.expert_mlp(token[None], routing, *stacks).norm())
                sums[:, e] += torch.tensor([1, weight, abs(weight) * norm])
    return sums[0].long(), sums[1], sums[2] / sums[0].clamp(min=1)


def profiled(layer, run):
    with profile_experts(layer) as profile:
        run()
    return tuple(profile[""])


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("router", [{}, {"zero_experts": 2}, {"score": "sigmoid"}])
def test_it_sums_batches_of_any_size_in_any_mode(mode, training, router):
    layer, x = layer_of(**router).train(training), tokens(40)
    with profile_experts(layer) as profile, mode():
        y = torch.cat([layer(part) for part in x.split([1, 0, 30, 9])])
    assert_close(tuple(profile[""]), by_hand(layer, x))
    assert_close(y, layer(x))


def test_more_slots_than_one_piece_holds():
    layer, x = layer_of().eval(), tokens(16).repeat(160, 1)
    counts, weight, saliency = by_hand(layer, x[:16])
    found = profiled(layer, torch.no_grad()(lambda: assert_close(layer(x)[:16], layer(x[:16]))))
    assert_close(found, (161 * counts, 161 * weight, saliency))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_padding_and_dropped_slots_count_nowhere(mode):
    layer, x, mask = layer_of().eval(), tokens(), torch.arange(24) % 3 > 0
    padded = x.masked_fill(~mask[:, None], torch.nan).view(4, 6, 64)
    assert_close(
        profiled(layer, mode()(lambda: layer(padded, mask.view(4, 6)))), by_hand(layer, x[mask])
    )
    layer = layer_of(capacity_factor_eval=0.5, min_capacity=1).eval()
    found = profiled(layer, mode()(lambda: layer(x)))
    assert_close(found, by_hand(layer, x))
    assert found[0].sum() < 48


@pytest.mark.parametrize("way", ["plain", "checkpoint", "reentrant", "compiled"])
def test_a_training_step_counts_once_and_does_not_change(way):
    layer, x, results = layer_of(), tokens(), []
    expected, layer.experts.dropout = by_hand(layer, x), 0.3
    call = {
        "plain": layer,
        "checkpoint": partial(checkpoint, layer, use_reentrant=False),
        "reentrant": partial(checkpoint, layer, use_reentrant=True),
        "compiled": torch.compile(layer, backend="aot_eager"),
    }[way]

    def run():
        torch.manual_seed(0)
        results.append((step(layer, x, call), routing_stats(layer).flat()))

    run()
    assert_close(profiled(layer, run), expected)
    run()
    assert_close(results[1], results[0])
    assert_close(results[2], results[0])


def test_it_sees_adapters_and_packed_weights():
    layer, x = tuned(add_lora(quantize_experts(layer_of(), "int4"), 2, 4)).eval(), tokens()
    found = profiled(layer, lambda: layer(x))
    with pytest.warns(UserWarning, match="expanded"):
        assert_close(found, by_hand(merge_lora(layer), x))


@pytest.mark.parametrize("way", ["experts", "ddp", "fsdp"])
@on_ranks(2)
def test_ranks_are_summed(way):
    plain, x = layer_of(), tokens()
    wrap = {"experts": lambda m: parallelize(m, mesh_of(ep=2)), "ddp": ddp, "fsdp": fsdp}[way]
    layer, own = wrap(layer_of()), x.split([5, 19])[dist.get_rank()]
    assert_close(profiled(layer, lambda: layer(own).sum().backward()), by_hand(plain, x))
    with profile_experts(layer.eval(), all_ranks=False) as profile, torch.no_grad():
        assert_close(layer(own), plain(own))
    assert_close(tuple(profile[""]), by_hand(plain, own))


def test_selecting_follows_the_measure_and_keeps_groups_even():
    layer = layer_of(groups=(2, 1))
    with profile_experts(layer) as profile:
        layer(tokens(200))
    usage = profile[""]
    for by in ("saliency", "weight", "counts"):
        kept, scores = profile.select(keep=4, by=by)[""], getattr(usage, by).view(2, 4)
        assert (kept // 4).tolist() == [0, 0, 1, 1]
        assert torch.equal(scores.flatten()[kept].view(2, 2).sum(1), scores.topk(2).values.sum(1))
    kept = usage.weight[profile.select(share=0.5)[""]]
    assert kept.sum() >= usage.weight.sum() / 2 > kept.sum() - kept.min()
    with pytest.raises(ValueError, match="multiples of groups=2"):
        profile.select(keep=3)


def test_a_file_gives_the_profile_back(tmp_path):
    layer, file = layer_of(groups=(2, 1)), tmp_path / "profile.json"
    with profile_experts(layer) as profile:
        layer(tokens())
    profile.save(file)
    text = file.read_text()
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        file.write_text(text, encoding)
        again = ExpertProfile.load(file)
        torch.testing.assert_close(dict(again), dict(profile), rtol=0, atol=0)
        assert torch.equal(again.select(keep=2)[""], profile.select(keep=2)[""])
    newer = json.dumps(json.loads(text) | {"version": 2})
    for content, message in (
        (text[:-9], "not a whole file"),
        ("[]", "not a whole"),
        (newer, "upgrade"),
    ):
        file.write_text(content)
        with pytest.raises(ValueError, match=message):
            ExpertProfile.load(file)


def test_the_stored_profile_opens():
    profile = ExpertProfile.load(Path(__file__).parents[1] / "stored" / "profile_v1.json")
    assert_close(tuple(profile[""]), by_hand(layer_of(groups=(2, 1)), tokens()))
    assert (profile.select(keep=2)[""] // 4).tolist() == [0, 1]


def test_misuse_is_named_and_leaves_the_model_as_it_was():
    layer = layer_of()
    with profile_experts(layer) as profile:
        assert copy.deepcopy(layer)._meter is None
        with pytest.raises(RuntimeError, match="when the block"):
            profile[""]
        with pytest.raises(RuntimeError, match="already being profiled"), profile_experts(layer):
            pass
    with pytest.raises(ValueError, match="no token has reached"):
        profile.select(keep=2)
    with pytest.raises(ValueError, match="has no SparseMLP"), profile_experts(layer.gate):
        pass
    layer.experts.down_proj.data.fill_(torch.inf)
    with pytest.raises(FloatingPointError, match="NaN or infinite"):
        profiled(layer, lambda: layer(tokens()))
    assert layer._meter is None
