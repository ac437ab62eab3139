"""Profiling, pruning and training chosen experts in transformers' models and their folders."""

import copy
import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import moe_torch
from moe_core import ExpertUsage
from moe_torch import ExpertProfile, add_lora, hf, profile_experts, prune_experts, train_experts
from moe_torch.cli import main
from moe_torch.hf.blocks.block import converted_blocks
from tests.choosing.cases import tuned
from tests.hf.blocks.test_families import REFUSED
from tests.hf.discovery import FOUND, build
from tests.hf.folders import samples
from tests.hf.folders.samples import logits, small, stock, stored
from tests.hf.models import assert_close, batch, save_with_tokenizer, tiny

KEPT = [0, 2, 3, 4, 5, 7]
CANNOT_FOLLOW = {"deepseek_v4", "inkling_text", "nemotron_h", "zaya"}
SHORT = {
    "deepseek_v3",
    "ergo",
    "ernie4_5_moe",
    "gemma4_text",
    "llama4_text",
    "longcat_flash",
    "nemotron_h",
}
FAMILIES = [
    pytest.param(family, marks=() if family in SHORT else pytest.mark.long)
    for family in sorted(FOUND.keys() - REFUSED)
]
KINDS = {"copies": train_experts, "lora": lambda m, chosen: add_lora(m, 2, 4, experts=chosen)}
pytestmark = pytest.mark.filterwarnings("ignore:merging has expanded")


def everywhere(model, numbers):
    return dict.fromkeys(converted_blocks(model), numbers)


def without_logits(model, kept):
    """Each router's projection gives minus infinity for the others, and no bias undoes that."""

    class Masked(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if function is torch.nn.functional.linear and any(
                torch.equal(args[1], w) for w in weights
            ):
                result[..., gone] = -torch.inf
            return result

    blocks = converted_blocks(model := copy.deepcopy(model)).values()
    gone = sorted(set(range(next(iter(blocks))._stacked.num_experts)) - set(kept))
    weights = [t for b in blocks for t in b._router_tensors("").rows.values() if t.dim() == 2]
    for bias in (bias for block in blocks if (bias := block._selection_bias()) is not None):
        bias.data[..., gone] = -9
    for linear in (m for b in blocks for m in b._router.children() if hasattr(m, "in_features")):
        linear.register_forward_hook(
            lambda *io: io[2].index_fill(-1, torch.tensor(gone), -torch.inf)
        )
    with Masked():
        return logits(model)


def write_profile(model, kept, file):
    count = next(iter(converted_blocks(model).values()))._stacked.num_experts
    scores = torch.ones(count).index_fill(0, torch.tensor(kept), 2).double()
    ExpertProfile(everywhere(model, ExpertUsage(scores.long(), scores, scores))).save(file)
    return file


def prune_folder(model, folder, kept, home):
    profile = write_profile(model, kept, home / "profile.json")
    return main(
        ["prune", *map(str, (folder, home / "cut", "--profile", profile, "--keep", len(kept)))]
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_a_familys_profile_leaves_out_padding_and_changes_no_output(family):
    model = hf.replace_moe_layer(build(family))
    expected, real = logits(model), batch()["attention_mask"] == 1
    with profile_experts(model) as profile, moe_torch.record_routing(model) as record:
        assert_close(logits(model), expected)
    for name, usage in profile.items():
        count, chosen = len(usage.counts), record.indices[name].reshape(3, 7, -1)[real].flatten()
        assert torch.equal(usage.counts, chosen[chosen >= 0].bincount(minlength=count)[:count])
        assert torch.equal(usage.saliency > 0, usage.counts > 0)
    with profile_experts(model) as with_gradients:
        model(**batch(), use_cache=False).loss.backward()
    assert_close(dict(with_gradients), dict(profile))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_pruned_family_loads_in_stock_or_is_refused(family, tmp_path, capsys):
    build(family).save_pretrained(tmp_path / "base")
    model = hf.from_pretrained(tmp_path / "base")
    # Nemotron's code needs two in each group, and Ergo's batch uses few experts.
    kept = {"nemotron_h": [0, 2, 5, 7], "ergo": [1, 2, 3, 5]}.get(family, KEPT)
    if family in CANNOT_FOLLOW:
        before = logits(model)
        with pytest.raises(ValueError, match="router of"):
            prune_experts(model, everywhere(model, kept))
        assert torch.equal(logits(model), before)
        assert prune_folder(model, tmp_path / "base", kept, tmp_path) == 2
        assert not (tmp_path / "cut").exists()
        return
    expected = without_logits(model, kept)
    assert not expected.allclose(logits(model), atol=1e-4)
    assert prune_folder(model, tmp_path / "base", kept, tmp_path) == 0, capsys.readouterr().err
    assert_close(logits(prune_experts(model, everywhere(model, kept))), expected)
    model.save_pretrained(tmp_path / "saved")
    for name in ("cut", "saved"):
        assert_close(logits(stock(tmp_path / name)), expected)
    model.train()(**batch(), use_cache=False).loss.backward()


@pytest.mark.parametrize("family", FAMILIES)
def test_a_familys_chosen_experts_get_the_gradients_of_the_stock_model(family):
    model, theirs = hf.replace_moe_layer(build(family)), build(family)
    train_experts(model, everywhere(model, [1, 2, 5]))
    for each in (model, theirs):
        each(**batch(), use_cache=False).loss.backward()
    for name, block in converted_blocks(model).items():
        experts = block._stacked
        for side, leaf in zip(("in", "out"), experts.storage.names, strict=True):
            expected = theirs.get_parameter(f"{name}.experts.{leaf}").grad[[1, 2, 5]]
            found = experts.adapter.copies(side).data.grad
            assert_close(found.mT if experts.transposed else found, expected)


PUBLISHED = {
    "int4": (samples.compressed_tensors, [1, 2, 5]),
    "nvfp4": (lambda folder: samples.compressed_tensors(folder, "nvfp4"), [1, 2, 5]),
    "fp8": (lambda folder: samples.block_fp8(folder, "qwen3_moe"), [1, 2, 5]),
    "gpt_oss": (samples.gpt_oss, [0, 2, 3]),
}


@pytest.mark.sampled(3)
@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize("scheme", PUBLISHED)
def test_a_quantised_folder_is_pruned_with_its_bytes(scheme, offload, tmp_path):
    publish, kept = PUBLISHED[scheme]
    publish(base := tmp_path / "base")
    model = hf.from_pretrained(base, offload=offload, dtype=torch.float32)
    expected = without_logits(model, kept)
    assert prune_folder(model, base, kept, tmp_path) == 0
    assert_close(logits(prune_experts(model, everywhere(model, kept))), expected)
    assert all(b._stacked.storage.is_offloaded == offload for b in converted_blocks(model).values())
    model.save_pretrained(tmp_path / "saved", allow_stock_mismatch=True)
    for name in ("cut", "saved"):
        assert_close(logits(hf.from_pretrained(tmp_path / name, dtype=torch.float32)), expected)
    old = {t.reshape(-1).view(torch.uint8).numpy().tobytes() for t in stored(base).values()}
    for key, tensor in stored(tmp_path / "cut").items():
        data = tensor.reshape(-1).view(torch.uint8).numpy().tobytes()
        assert data in old or any(word in key for word in ("gate.", "router.", "_proj_")), key
    configs = (json.loads((f / "config.json").read_text()) for f in (base, tmp_path / "cut"))
    assert next(configs)["quantization_config"] == next(configs)["quantization_config"]


@pytest.mark.parametrize("family", ["qwen3_5_moe", "qwen3_vl_moe"])
def test_pruning_keeps_a_vision_tower(family, tmp_path):
    samples.multimodal(family).save_pretrained(base := tmp_path / "base")
    model = hf.from_pretrained(base, offload=True)
    expected = without_logits(model, [0, 1, 3])
    assert prune_folder(model, base, [0, 1, 3], tmp_path) == 0
    prune_experts(model, everywhere(model, [0, 1, 3])).save_pretrained(tmp_path / "saved")
    tower = {key: tensor for key, tensor in stored(base).items() if "visual" in key}
    for folder in (tmp_path / "cut", tmp_path / "saved"):
        assert_close(logits(hf.from_pretrained(folder)), expected)
        assert tower
        assert_close({key: stored(folder)[key] for key in tower}, tower)


def test_pefts_adapters_and_an_added_bias_are_pruned_too(tmp_path):
    peft = pytest.importorskip("peft")
    model = hf.replace_moe_layer(tiny(), bias_rate=0.1)
    chosen, targets = everywhere(model, [0, 3, 4]), ["experts.gate_up_proj", "experts.down_proj"]
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], target_parameters=targets)
    model = tuned(peft.get_peft_model(model, config))
    expected = without_logits(model, [0, 3, 4])
    assert_close(logits(prune_experts(model, chosen)), expected)
    with pytest.raises(ValueError, match="has been pruned"):
        model.save_pretrained(tmp_path, allow_stock_mismatch=True)
    model.merge_and_unload().save_pretrained(tmp_path / "a", allow_stock_mismatch=True)
    assert_close(logits(model := hf.from_pretrained(tmp_path / "a")), expected)
    assert prune_folder(model, tmp_path / "a", [0, 2], tmp_path) == 0
    assert_close(logits(hf.from_pretrained(tmp_path / "cut")), without_logits(model, [0, 2]))


def test_unequal_layers_are_not_saved_until_they_are_equal(tmp_path):
    model = prune_experts(hf.replace_moe_layer(tiny()), {"model.layers.1.mlp": [0, 1, 4]})
    with pytest.raises(ValueError, match=r"layers\.1\.mlp has 3 experts.*one count for all"):
        model.save_pretrained(tmp_path / "out")
    assert not (tmp_path / "out").exists()
    prune_experts(model, {"model.layers.0.mlp": [1, 2, 3]}).save_pretrained(tmp_path / "out")
    assert_close(logits(stock(tmp_path / "out")), logits(model))
    assert model(**batch(), output_router_logits=True).aux_loss > 0


def test_the_command_names_bad_input(tmp_path, capsys):
    base, model = save_with_tokenizer(tiny(), tmp_path / "base"), hf.replace_moe_layer(tiny())
    profile = write_profile(model, [0, 1], tmp_path / "profile.json")
    other = write_profile(hf.replace_moe_layer(tiny("olmoe")), [0, 1], tmp_path / "other.json")
    for output, file, keep, message in [
        ("out", profile, 1, "--keep leaves 1 experts"),
        ("out", profile, 6, "--keep 6 is more than the 5 experts"),
        ("out", other, 2, "the profile has 6 experts"),
        ("out", tmp_path / "none.json", 2, "--profile"),
        ("base", profile, 2, "OUTPUT"),
    ]:
        assert (
            main(["prune", *map(str, (base, tmp_path / output, "--profile", file, "--keep", keep))])
            == 2
        )
        assert message in capsys.readouterr().err
        assert not (tmp_path / "out").exists()
    assert prune_folder(model, base, [0, 1], tmp_path) == 0
    assert (tmp_path / "cut" / "tokenizer.json").exists()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("family", "way"),
    [("qwen3_moe", {}), ("gpt_oss", {"offload": True}), ("granitemoe", {"quantize": "int8"})],
)
def test_chosen_experts_are_saved_alone_and_merge_into_a_whole_folder(family, way, kind, tmp_path):
    small(family).save_pretrained(base := tmp_path / "base")
    model = hf.from_pretrained(base, **way)
    first = next(iter(converted_blocks(model)))
    expected = logits(tuned(KINDS[kind](model, {first: [1, 3]})))
    hf.save_lora(model, adapter := tmp_path / "adapter")
    tensors = load_file(adapter / "adapter_model.safetensors").values()
    assert {len(tensor) for tensor in tensors} == {2}
    assert torch.equal(logits(hf.from_pretrained(adapter)), expected)
    for options in ({}, {"allow_stock_mismatch": True}):
        with pytest.raises(ValueError, match="merge_lora"):
            model.save_pretrained(tmp_path / "whole", **options)
    with pytest.raises((KeyError, ValueError), match="MOE_TORCH_CHOSEN_EXPERTS"):
        stock(adapter)

    hf.merge_adapter(base, adapter, tmp_path / "merged")
    dense = hf.load_lora(hf.from_pretrained(base), adapter)
    assert_close(logits(stock(tmp_path / "merged")), logits(dense))
    assert_close(dict(hf.named_weights(dense)), stored(tmp_path / "merged"))
    old, new = stored(base), stored(tmp_path / "merged")
    changed = [key for key in old if not torch.equal(old[key], new[key])]
    assert changed
    for key in changed:
        is_own = ".experts.1." in key or ".experts.3." in key
        assert is_own or torch.equal(old[key][[0, 2]], new[key][[0, 2]])
    if "quantize" in way:
        with pytest.raises(ValueError, match="unpack=True"):
            hf.named_weights(model)
    if "offload" not in way:
        moe_torch.merge_lora(model)
        if "quantize" in way:  # The other layer is still packed.
            moe_torch.dequantize_experts(model)
        model.save_pretrained(tmp_path / "whole")
        assert_close(logits(stock(tmp_path / "whole")), expected)


@pytest.mark.parametrize("kind", KINDS)
def test_chosen_experts_that_train_for_a_format_ship_in_it(kind, tmp_path):
    small().save_pretrained(base := tmp_path / "base")
    model = moe_torch.set_expert_precision(hf.from_pretrained(base), "int4")
    hf.save_lora(tuned(KINDS[kind](model, everywhere(model, [1, 3]))), tmp_path / "adapter")
    hf.merge_adapter(base, tmp_path / "adapter", tmp_path / "merged", quantize="int4")
    assert_close(logits(hf.from_pretrained(tmp_path / "merged")), logits(model))
    hf.merge_adapter(base, tmp_path / "adapter", tmp_path / "dense")
    assert_close(dict(hf.named_weights(model)), stored(tmp_path / "dense"))


@pytest.mark.sampled(3)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("way", [{}, {"quantize": "int4", "offload": True}])
def test_a_trainer_saves_and_resumes_chosen_experts(way, kind, tmp_path):
    from tests.hf.trainer.test_attach import trainer_for

    small().save_pretrained(base := tmp_path / "base")

    def trainer(name, numbers):
        model = hf.from_pretrained(base, **way)
        torch.manual_seed(0)
        KINDS[kind](model, everywhere(model, numbers))
        return hf.attach(
            trainer_for(model, tmp_path / name, gradient_checkpointing=True, weight_decay=0.1)
        )

    (whole := trainer("whole", [1, 3])).train()
    (resumed := trainer("resumed", [1, 3])).train(str(tmp_path / "whole" / "checkpoint-2"))
    expected = logits(whole.model.eval())
    assert not expected.allclose(logits(hf.from_pretrained(base, **way)), atol=1e-2)
    assert torch.equal(logits(resumed.model.eval()), expected)
    assert torch.equal(logits(hf.from_pretrained(tmp_path / "whole" / "checkpoint-4")), expected)
    assert {len(parameter) for parameter in whole.optimizer.state} == {2}
    with pytest.raises(ValueError, match=r"indices is \(1, 2\) in the model but \(1, 3\)"):
        trainer("other", [1, 2]).train(str(tmp_path / "whole" / "checkpoint-2"))


@pytest.mark.parametrize("kind", KINDS)
def test_peft_and_chosen_experts_do_not_mix(kind):
    peft = pytest.importorskip("peft")
    config, chosen = peft.LoraConfig(target_modules=["q_proj"]), {"model.layers.0.mlp": [1]}
    with pytest.raises(ValueError, match="merge_lora"):
        peft.get_peft_model(KINDS[kind](hf.replace_moe_layer(tiny()), chosen), config)
    with pytest.raises(ValueError, match="has PEFT's adapters"):
        KINDS[kind](peft.get_peft_model(hf.replace_moe_layer(tiny()), config), chosen)


@pytest.mark.parametrize("kind", KINDS)
def test_the_stored_adapters_compute_what_they_did(kind):
    home = Path(__file__).parent / "stored"
    model = hf.load_lora(hf.from_pretrained(home / "beside_peft" / "base"), home / "chosen" / kind)
    assert_close(logits(model), torch.load(home / "chosen" / "logits.pt")[kind])
