"""``from_pretrained(mesh=...)`` and ``save_pretrained`` on real ranks, against stock's."""

import errno
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

from moe_torch import add_lora, hf, quantize_experts
from moe_torch import distributed as md
from moe_torch.hf.folders.files import Files
from moe_torch.layers.experts.mlp import find_experts
from tests.distributed.models import Setup, assert_same, gradients
from tests.distributed.ranks import mesh_of, run
from tests.hf.folders import samples
from tests.hf.folders.samples import contents, edit, logits, small, stock, stored
from tests.hf.models import assert_close, batch, tiny, transformers

DENSE = {
    "mixtral": {"num_local_experts": 8, "tie_word_embeddings": True},  # A file for each matrix.
    "granitemoe": {},  # Stacks, under other names.
    "gpt_oss": {},  # Stacks, transposed and with biases.
    "deepseek_v3": {},
}
TENSOR = {"tensor_dim": "tp"}


def _load(folder, setup, **options):
    layout = {"tensor_dim": setup.tensor_dim, "expert_dims": setup.expert_dims}
    mesh = mesh_of(**setup.shape)
    return hf.from_pretrained(folder, mesh=mesh, parallel_options=layout, **options)


def _loss(model, rank):
    ids = batch(rank)["input_ids"]
    return model(ids, labels=ids).loss


def _train_and_save(folder, out, setup):
    expected, model = stock(folder).train(), _load(folder, setup).train()
    assert not getattr(model, "hf_device_map", None)
    for experts in find_experts(model).values():
        held = experts.down_proj.to_local().untyped_storage().nbytes()
        assert held == experts.down_proj.nbytes // setup.ranks * setup.shape.get("dp", 1)
    for rank in range(setup.ranks):
        (_loss(expected, rank) / setup.ranks).backward()
    hf.replace_moe_layer(model, capacity_factor_train=99.0)  # The way to set routing options.
    wrapped = setup.wrap(model, **{"units": model.model.layers} if setup.wrapper == "fsdp" else {})
    _loss(wrapped, dist.get_rank()).backward()
    assert_same(gradients(model), gradients(expected), rtol=1e-4, atol=1e-5)
    for each in (expected, model):
        torch.optim.SGD(md.parameter_groups(each), 0.1).step()
    model.save_pretrained(out)
    assert_close(stock(out).state_dict(), expected.state_dict())


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("family", "setup"),
    [
        ("mixtral", Setup("dp2 ep2", "fsdp")),
        ("mixtral", Setup("ep2 tp2", "ddp", **TENSOR)),
        ("granitemoe", Setup("ep4", "ddp")),
        ("granitemoe", Setup("dp2 tp2", "fsdp", (), **TENSOR)),
        ("gpt_oss", Setup("ep2 tp2", "fsdp", **TENSOR)),
        ("deepseek_v3", Setup("ep4", "fsdp")),
    ],
    ids=str,
)
def test_a_folder_loads_trains_and_saves_as_in_stock(family, setup, tmp_path):
    folder, out = tmp_path / "in", tmp_path / "out"
    tiny(family, **DENSE[family]).save_pretrained(folder, max_shard_size="20KB")
    run(4, _train_and_save, folder=folder, out=out, setup=setup)
    shapes = [{key: t.shape for key, t in stored(each).items()} for each in (out, folder)]
    assert shapes[0] == shapes[1]
    assert not [file for file in out.iterdir() if file.is_dir()]


def _load_packed_and_save(folder, out, setup, options):
    model = _load(folder, setup, dtype=torch.float32, **options)
    assert all(experts.storage.is_packed for experts in find_experts(model).values())
    found = logits(model)
    if setup.wrapper == "fsdp":
        setup.wrap(model, units=model.model.layers)
    hf.save_pretrained(model, out)
    return found.tolist()


@pytest.mark.sampled(3)
@pytest.mark.filterwarnings("ignore:FSDP of torch")
@pytest.mark.parametrize(
    ("publish", "options", "setup"),
    [
        (samples.gpt_oss, {}, Setup("dp2 ep2", "fsdp")),
        (samples.block_fp8, {}, Setup("ep4")),
        (samples.compressed_tensors, {}, Setup("dp2 ep2", "fsdp")),
        (lambda folder: small().save_pretrained(folder), {"quantize": "int8"}, Setup("dp2 ep2")),
    ],
    ids=["mxfp4", "fp8", "int4", "quantize"],
)
def test_packed_experts_load_and_save_as_on_one_process(publish, options, setup, tmp_path):
    publish(folder := tmp_path / "in")
    whole = hf.from_pretrained(folder, dtype=torch.float32, **options)
    hf.save_pretrained(whole, tmp_path / "one")
    arguments = {"folder": folder, "out": tmp_path / "many", "setup": setup, "options": options}
    for found in run(4, _load_packed_and_save, **arguments):
        assert_close(torch.tensor(found), logits(whole))
    one, many = (tmp_path / name for name in ("one", "many"))
    torch.testing.assert_close(stored(many), stored(one), rtol=0, atol=0)
    assert (many / "config.json").read_text() == (one / "config.json").read_text()


def _load_badly(folder, damaged):
    mesh = mesh_of(ep=2)
    for options, message in [
        ({"offload": True}, "mesh places the model.*offload"),
        ({"device_map": "cpu"}, "mesh places the model.*device_map"),
        ({"parallel_options": {"pipeline_dim": "ep"}}, "leave pipeline_dim out"),
        ({"quantize": "int8", "parallel_options": {"tensor_dim": "ep"}}, "is packed, so tensor"),
        ({"quantize": [None, "int8"][dist.get_rank()]}, "quantize"),
    ]:
        with pytest.raises(ValueError, match=message):
            hf.from_pretrained(folder, mesh=mesh, **options)
    with pytest.raises(ValueError, match="differ in the weights in path"):
        hf.from_pretrained([folder, damaged][dist.get_rank()], mesh=mesh)
    with pytest.raises(ValueError, match=r"parallel_options.*pass both"):
        hf.from_pretrained(folder, parallel_options={})
    with pytest.raises(ValueError, match=r"experts\.5\.up_proj.*finite"):  # Only one rank reads it.
        hf.from_pretrained(damaged, mesh=mesh, quantize="int8")


def test_what_cannot_be_loaded_raises_on_every_rank(tmp_path):
    for name in ("sound", "damaged"):
        small().save_pretrained(tmp_path / name)
    key = "model.layers.1.mlp.experts.5.up_proj.weight"
    edit(tmp_path / "damaged", lambda tensors: tensors[key].fill_(torch.nan))
    run(2, _load_badly, folder=tmp_path / "sound", damaged=tmp_path / "damaged")


def _save_badly(folder, earlier_is_sharded):
    model = md.parallelize(hf.replace_moe_layer(small()), mesh_of(ep=2))
    if earlier_is_sharded:
        hf.save_pretrained(model, folder)
    before, replace = contents(folder), os.replace
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.mul_(0.5)
    full = OSError(errno.ENOSPC, "No space left on device")

    def fail_at_index(source, target):
        if str(target).endswith("index.json"):
            raise full
        replace(source, target)

    for rank, name, fault in [
        (1, "safetensors.torch.save_file", full),
        (0, "os.replace", fail_at_index),
    ]:
        dist.barrier()
        patch = mock.patch(name, side_effect=fault)
        if dist.get_rank() == rank:
            patch.start()
        with pytest.raises(OSError, match="No space left"):
            hf.save_pretrained(model, folder)
        patch.stop()
        dist.barrier()
        assert contents(folder) == before
    with pytest.raises(ValueError, match="path"):
        hf.save_pretrained(model, folder / str(dist.get_rank()))
    with pytest.raises(ValueError, match="push_to_hub does not work"):
        hf.save_pretrained(model, folder, push_to_hub=True)

    hf.save_pretrained(model, folder)
    assert_close(logits(stock(folder)), logits(model))
    assert set(folder.glob("*.safetensors")) == set(Files(folder).paths)


@pytest.mark.parametrize("earlier_is_sharded", [False, True])
def test_a_failed_save_raises_on_every_rank_and_leaves_the_earlier_export(
    earlier_is_sharded, tmp_path
):
    small().save_pretrained(tmp_path)
    run(2, _save_badly, folder=tmp_path, earlier_is_sharded=earlier_is_sharded)


def _save_packed_later(folder):
    model = hf.replace_moe_layer(small())
    quantize_experts(model, "int4")
    expected = logits(model)
    hf.save_pretrained(md.parallelize(model, mesh_of(ep=2)), folder)
    assert_close(logits(hf.from_pretrained(folder, dtype=torch.float32)), expected)


def test_a_model_that_was_packed_and_then_parallelized_saves(tmp_path):
    run(2, _save_packed_later, folder=tmp_path)


def _adapt(folder, setup):
    import peft

    def adapted(model):
        torch.manual_seed(0)
        config = peft.LoraConfig(
            r=2,
            init_lora_weights=False,
            target_modules=["q_proj"],
            target_parameters=["experts.gate_up_proj", "experts.down_proj"],
            modules_to_save=["mlp.router" if "gpt_oss" in model.config.model_type else "mlp.gate"],
        )
        return peft.get_peft_model(model, config).train()

    expected = adapted(stock(folder))
    model = hf.accelerate_lora(adapted(setup.parallelize(hf.from_pretrained(folder))))
    for number in range(setup.batches):
        (_loss(expected, number) / setup.batches).backward()
    units = {"units": model.base_model.model.model.layers} if setup.wrapper == "fsdp" else {}
    wrapped = setup.wrap(model, **units)  # DDP reduces only while it lives.
    _loss(wrapped, setup.batch).backward()
    assert_same(gradients(model), gradients(expected), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("family", "setup"),
    [
        ("mixtral", Setup("ep2 tp2", "fsdp", replicated_dim="tp", **TENSOR)),
        ("mixtral", Setup("dp2 ep2", spare_experts=2, flops_per_byte=0)),
        ("gpt_oss", Setup("ep2 tp2", spare_experts=1, flops_per_byte=0, **TENSOR)),
    ],
    ids=str,
)
def test_pefts_lora_on_sharded_experts_has_stocks_gradients(family, setup, tmp_path):
    pytest.importorskip("peft", "0.22" if setup.tensor_dim and family == "mixtral" else None)
    tiny(family, **DENSE[family]).save_pretrained(tmp_path)
    run(4, _adapt, folder=tmp_path, setup=setup)


def _save_in_other_ways(folder):
    model = hf.from_pretrained(folder / "in", mesh=mesh_of(ep=2))
    model.save_pretrained(folder / "out", state_dict=model.state_dict())
    assert_close(logits(stock(folder / "out")), logits(model))
    with pytest.raises(OSError, match=r"config\.json"):
        hf.save_lora(add_lora(model, 2, 4), folder / "in" / "config.json" / "adapter")


def test_a_sharded_state_dict_saves_and_a_failed_adapter_raises_on_every_rank(tmp_path):
    small().save_pretrained(tmp_path / "in")
    run(2, _save_in_other_ways, folder=tmp_path)


def _train_a_whole_model(folder, kind):
    model = hf.from_pretrained(folder / "in", mesh=mesh_of(ep=2), auto_class=kind).train()
    vision = [p for name, p in model.named_parameters() if "visual" in name]
    md.fsdp(model, **{"ignored_params": set(vision)} if vision else {})
    ids = batch(dist.get_rank())["input_ids"]
    model(ids).logits.square().mean().backward()
    torch.optim.SGD(md.parameter_groups(model), 0.1).step()
    model.save_pretrained(folder / "out")
    loaded = (kind or transformers.AutoModelForImageTextToText).from_pretrained(folder / "out")
    with torch.no_grad():
        assert_close(loaded(ids).logits, model.eval()(ids).logits)


@pytest.mark.parametrize("family", ["qwen3_5_moe", "qwen3_vl_moe", "reward"])
def test_multimodal_and_reward_models_shard_train_and_save(family, tmp_path):
    (small() if family == "reward" else samples.multimodal(family)).save_pretrained(tmp_path / "in")
    kind = transformers.AutoModelForSequenceClassification if family == "reward" else None
    run(2, _train_a_whole_model, folder=tmp_path, kind=kind)


def _train_beside_adapters(folder):
    model = add_lora(hf.from_pretrained(folder / "in", mesh=mesh_of(dp=2, ep=2)), 2, 4).train()
    model.model.norm.requires_grad_()
    _loss(md.fsdp(model), dist.get_rank()).backward()
    torch.optim.SGD(md.parameter_groups(model), 0.5).step()
    model.model.norm.requires_grad_(False)
    hf.save_lora(model, folder / "out")
    keys = load_file(folder / "out" / "adapter_model.safetensors")
    assert [key for key in keys if ".lora_" not in key] == ["base_model.model.model.norm.weight"]
    for options in ({}, {"mesh": mesh_of(ep=4)}):
        assert_close(logits(hf.from_pretrained(folder / "out", **options)), logits(model.eval()))


def test_an_adapter_holds_just_what_changed_of_a_sharded_base(tmp_path):
    small("granitemoe").save_pretrained(tmp_path / "in")
    run(4, _train_beside_adapters, folder=tmp_path)


def _save_pefts_under_fsdp(folder):
    import peft

    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, target_modules=["o_proj"], init_lora_weights=False)
    model = peft.get_peft_model(hf.from_pretrained(folder / "in", mesh=mesh_of(ep=2)), config)
    model.get_base_model().model.norm.requires_grad_().weight.data *= 2
    md.fsdp(model).save_pretrained(folder / "out")
    loaded = peft.PeftModel.from_pretrained(stock(folder / "in"), folder / "out")
    assert_close(logits(loaded), logits(model.eval()))


def test_pefts_own_save_gathers_what_fsdp_has_sharded(tmp_path):
    pytest.importorskip("peft")
    small().save_pretrained(tmp_path / "in")
    run(2, _save_pefts_under_fsdp, folder=tmp_path)
