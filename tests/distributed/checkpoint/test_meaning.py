"""A loaded model is the saved function, or says why not: settings, buffers, shards and records."""

import copy
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.testing import assert_close

import moe_torch
from moe_torch import MLPExperts, MoEBlock, Router, RoutingRecord, SharedExpert, SparseMLP
from moe_torch import distributed as md
from tests.distributed.models import Model, Setup, assert_same, toy, weights
from tests.distributed.ranks import on_ranks

VERSION_1 = Path(__file__).parents[1] / "stored" / "version-1"
VERSION_2 = VERSION_1.with_name("version-2")


def load_quietly(*args):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        md.load_checkpoint(*args)


def block(router=(), experts=(), shared=(), alpha=4, **options):
    gate = Router(8, 4, **{"top_k": 2, **dict(router)})
    parts = MLPExperts(4, 8, 8, **dict(experts)), SharedExpert(8, 8, **dict(shared))
    return moe_torch.add_lora(MoEBlock(SparseMLP.from_parts(gate, *parts), **options), 2, alpha)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"router": {"top_k": 3}}, r"top_k=3, but was saved with 2 \(in layer.gate.policy\)"),
        ({"router": {"score": "sigmoid"}}, "score=sigmoid"),
        ({"router": {"normalize": False}}, "normalize=False, but was saved with True"),
        ({"router": {"scale": 2.5}}, "scale=2.5"),
        ({"router": {"groups": (2, 1)}}, r"groups=\(2, 1\)"),
        ({"router": {"policy": "expert_choice"}}, "policy=expert_choice"),
        ({"router": {"capacity_factor_eval": 1}}, "capacity_factor_eval=1.0"),
        ({"experts": {"activation": "relu"}}, "activation=relu, but was saved with silu"),
        ({"experts": {"activation": moe_torch.ClampedSwiGLU()}}, "activation=ClampedSwiGLU"),
        ({"experts": {"interleaved": True}}, "interleaved=True"),
        ({"shared": {"activation": torch.tanh}}, "activation=tanh.*shared_experts"),
        ({"alpha": 32}, "alpha=32.0, but was saved with 4.0"),
        ({"pre_norm": True}, "pre_norm=True"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_setting_that_changes_the_function_is_named_in_a_warning(tmp_path, change, message):
    md.save_checkpoint(tmp_path, saved := block())
    with pytest.warns(UserWarning, match=message) as caught:
        md.load_checkpoint(tmp_path, loaded := block(**change))
    assert [warning.filename for warning in caught] == [__file__]
    assert_close(loaded.state_dict(), saved.state_dict())


def test_settings_that_keep_the_function_get_no_warning(tmp_path):
    md.save_checkpoint(tmp_path, saved := block(shared={"activation": lambda x: x}))
    router = {"normalize": True, "scale": 1, "noise": "jitter", "z_coef": 0.5, "min_capacity": 9}
    experts = {"activation": "swiglu", "dropout": 0.1, "recompute": "full"}
    load_quietly(tmp_path, loaded := block(router, experts, {"activation": lambda x: x}, 4.0))
    assert_close(loaded.eval()(x := torch.randn(5, 8)), saved.eval()(x))


@pytest.mark.parametrize("moves", [0, 2])
def test_a_record_saved_beside_a_checkpoint_replays_after_both_are_loaded(tmp_path, moves):
    saved, loaded, x = SparseMLP(4, 8, 8), SparseMLP(4, 8, 8), torch.randn(3, 8)
    for _ in range(moves):
        saved.gate.policy.ledger.renumber(torch.arange(4))
    with moe_torch.record_routing(saved) as record:
        expected = saved(x)
    record.save(tmp_path / "record.pt")
    md.save_checkpoint(tmp_path / "run", saved)
    md.load_checkpoint(tmp_path / "run", loaded)
    with moe_torch.replay_routing(loaded, RoutingRecord.load(tmp_path / "record.pt")):
        assert_close(loaded(x), expected)


def test_a_version_1_checkpoint_counts_as_a_renumbering():
    load_quietly(VERSION_1, layer := toy([0.0] * 4))
    assert layer.gate.policy.ledger.numbering == 1


def with_buffers(layer, **buffers):
    for name, value in buffers.items():
        layer.register_buffer(name, value, persistent=False)
    return layer


def from_meta(**buffers):
    layer = with_buffers(toy([0.0] * 4), **buffers).to("meta")
    layer = Setup("ep2", "fsdp").apply(layer).to_empty(device="cpu")
    for name in buffers:
        getattr(layer, name).fill_(7)  # Stands for whatever the memory held.
    return layer


@on_ranks(2)
def test_the_meta_device_recipe_restores_non_persistent_buffers(tmp_path):
    buffers = {"angles": torch.arange(3.0) * 1j, "mask": torch.tensor([False]).expand(2, 2)}
    md.save_checkpoint(tmp_path, with_buffers(toy([1.0] * 4), **buffers))
    load_quietly(tmp_path, layer := from_meta(**buffers))
    assert_close({name: getattr(layer, name) for name in buffers}, buffers)
    assert not buffers.keys() & layer.state_dict().keys()


@on_ranks(2)
def test_a_buffer_from_the_meta_device_that_the_checkpoint_lacks_must_be_filled_first():
    layer = from_meta(angles=torch.zeros(3))
    layer.angles = torch.empty(3)
    with pytest.raises(ValueError, match="buffer angles is uninitialised"):
        md.load_checkpoint(VERSION_1, layer)
    layer.angles.copy_(torch.arange(3))
    with pytest.warns(UserWarning, match="buffer angles is left as it is"):
        md.load_checkpoint(VERSION_1, layer)
    assert layer.angles.tolist() == [0, 1, 2]


@on_ranks(2)
def test_the_stored_version_2_checkpoint_has_its_buffers_numbering_and_settings():
    load_quietly(VERSION_2, layer := from_meta(angles=torch.zeros(2)))
    assert layer.angles.tolist() == [0.5, 0.25]
    assert layer.gate.policy.ledger.numbering == 3
    with pytest.warns(UserWarning, match="top_k=2, but was saved with 1"):
        md.load_checkpoint(VERSION_2, toy([0.0] * 4, top_k=2))


@on_ranks(2)
def test_caches_and_each_ranks_own_buffers_are_left_alone(tmp_path):
    rank = dist.get_rank()
    caches = {"own": torch.tensor([rank]), "ragged": torch.ones(rank + 1), "grown": torch.ones(9)}
    caches |= {"lazy": torch.ones(1) if rank else None, "sparse": torch.eye(2).to_sparse()}
    md.save_checkpoint(tmp_path, with_buffers(Setup("ep2").parallelize(toy([1.0] * 4)), **caches))
    fresh = {"own": torch.tensor([rank + 5]), "ragged": torch.zeros(1), "grown": torch.zeros(2)}
    layer = with_buffers(toy([0.0] * 4), **copy.deepcopy(fresh))
    load_quietly(tmp_path, Setup("ep2").parallelize(layer))
    assert_close({name: getattr(layer, name) for name in fresh}, fresh)


def test_a_buffer_that_the_user_built_otherwise_is_kept_with_a_warning(tmp_path):
    md.save_checkpoint(tmp_path, with_buffers(toy([1.0]), angles=torch.ones(2)))
    with pytest.warns(UserWarning, match="buffer angles is left as it is"):
        md.load_checkpoint(tmp_path, layer := with_buffers(toy([1.0]), angles=torch.zeros(2)))
    assert layer.angles.tolist() == [0, 0]


def test_a_transformers_model_from_the_meta_device_gives_the_same_logits(tmp_path):
    from tests.hf.models import batch, tiny

    md.save_checkpoint(tmp_path, saved := moe_torch.hf.replace_moe_layer(tiny("qwen3_moe")))
    with torch.device("meta"):
        loaded = moe_torch.hf.replace_moe_layer(tiny("qwen3_moe"))
    loaded.to_empty(device="cpu").model.rotary_emb.inv_freq.fill_(7)
    load_quietly(tmp_path, loaded)
    with torch.no_grad():
        assert_close(loaded(**batch()).logits, saved(**batch()).logits)


def test_rope_is_neither_rounded_nor_put_back_to_an_older_config(tmp_path):
    from tests.hf.models import tiny

    md.save_checkpoint(tmp_path, tiny().bfloat16())
    load_quietly(tmp_path, exact := tiny())
    assert torch.equal(exact.model.rotary_emb.inv_freq, tiny().model.rotary_emb.inv_freq)
    longer = tiny(rope_parameters={"rope_type": "default", "rope_theta": 5e7})
    before = longer.model.rotary_emb.inv_freq.clone()
    with pytest.warns(UserWarning, match="inv_freq"):
        md.load_checkpoint(tmp_path, longer)
    assert torch.equal(longer.model.rotary_emb.inv_freq, before)


def own_files(path, setup):
    saved = setup.apply(Model())
    torch.save(saved.state_dict(), path / f"{dist.get_rank()}.pt")
    dist.barrier()
    return saved, setup.apply(Model(seed=1))


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
@on_ranks(2)
def test_another_ranks_state_dict_is_refused_before_any_change(tmp_path, wrapper):
    _, model = own_files(tmp_path, Setup("ep2", wrapper))
    before, state = weights(model), torch.load(tmp_path / f"{1 - dist.get_rank()}.pt")
    with pytest.raises(ValueError, match=r"another rank's shard.*save_checkpoint"):
        model.load_state_dict(state)
    experts = next(m for m in model.modules() if isinstance(m, MLPExperts))
    part = {k.rpartition(".")[2]: v for k, v in state.items() if "0.moe.experts" in k}
    with pytest.raises(ValueError, match="another rank's shard"):
        experts.load_state_dict(part, assign=True)
    assert_same(weights(model), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("setup", "peer"),
    [(Setup("dp2 ep2"), 2), (Setup("dp2 ep2", "fsdp"), 0), (Setup("ep2 tp2", tensor_dim="tp"), 0)],
    ids=lambda value: value if isinstance(value, str) else "",
)
@on_ranks(4)
def test_a_rank_loads_its_own_file_or_that_of_a_replica(tmp_path, setup, peer):
    saved, model = own_files(tmp_path, setup)
    safe = torch.__version__ >= "2.13"  # Before, torch does not list all of its own placements.
    model.load_state_dict(torch.load(tmp_path / f"{dist.get_rank() ^ peer}.pt", weights_only=safe))
    assert_same(weights(model), weights(saved), rtol=0, atol=0)
    with pytest.raises(ValueError, match="another rank's shard"):
        model.load_state_dict(torch.load(tmp_path / f"{dist.get_rank() ^ 1}.pt", weights_only=safe))


@on_ranks(2)
def test_torchs_distributed_checkpoint_loads_into_a_parallelized_model(tmp_path):
    saved, model = (Setup("ep2").parallelize(Model(seed=seed)) for seed in range(2))
    dcp.save(saved.state_dict(), checkpoint_id=tmp_path)
    dcp.load(state := copy.deepcopy(model.state_dict()), checkpoint_id=tmp_path)
    nn.Sequential(model).load_state_dict({f"0.{key}": value for key, value in state.items()})
    assert_same(weights(model), weights(saved), rtol=0, atol=0)
