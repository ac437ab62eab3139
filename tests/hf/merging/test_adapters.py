"""Merging from disk, against the model that stock PEFT makes of the same two folders."""

import json
import warnings

import pytest
import torch
from safetensors.torch import load_file, save_file

import moe_torch
from moe_torch import hf
from moe_torch.cli import main
from tests.hf.blocks.test_families import families, run
from tests.hf.discovery import build
from tests.hf.folders.samples import contents, logits, multimodal, small, stock, stored
from tests.hf.models import assert_close, batch, save_with_tokenizer, transformers
from tests.hf.test_stored_files import STORED
from tests.hf.test_streaming import BOTH, peft, trained

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

ATTENTION = {"target_modules": ["q_proj", "o_proj"]}
CONFIGS = {
    "attention": ATTENTION,
    "experts": {"target_modules": [], "target_parameters": BOTH},
    "one projection": {"target_modules": [], "target_parameters": BOTH[1:]},
    "all-linear": {"target_modules": "all-linear"},
    "patterns": {
        **ATTENTION,
        "target_parameters": BOTH,
        "use_rslora": True,
        "rank_pattern": {"experts.down_proj": 3, "layers.1.self_attn.q_proj": 5},
        "alpha_pattern": {"gate_up_proj": 7, "o_proj": 1},
    },
    "modules_to_save": {**ATTENTION, "modules_to_save": ["norm", "lm_head", "experts"]},
    "embeddings": {"target_modules": ["embed_tokens", "lm_head"]},
    "one layer": {**ATTENTION, "layers_to_transform": [0], "bias": "all"},
}


def adapt(folder, model, config=None, **options):
    """Save ``model`` as the base, and a trained adapter of stock PEFT's. Returns that model."""
    model.save_pretrained(folder / "base")
    model.name_or_path = str(folder / "base")
    adapted = trained(peft.get_peft_model(model, config or peft.LoraConfig(r=2, **options)))
    adapted.save_pretrained(folder / "adapter")
    return adapted


def merge(folder, load=stock, **options):
    hf.merge_adapter(folder / "base", folder / "adapter", folder / "out", **options)
    model, report = load(folder / "out", output_loading_info=True)
    assert not any(report.values())
    return model.eval()


def edit_config(folder, **values):
    file = folder / "adapter" / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | values))


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss", "granitemoe"])
@pytest.mark.parametrize("kind", CONFIGS)
def test_stock_transformers_computes_what_peft_did(kind, family, tmp_path):
    adapted = adapt(tmp_path, small(family), **CONFIGS[kind])
    assert_close(logits(merge(tmp_path)), logits(adapted))
    assert stored(tmp_path / "out").keys() == stored(tmp_path / "base").keys()


@pytest.mark.sampled(3)
@families
def test_every_family(family, tmp_path):
    model = build(family)
    stacks = [n for n, p in model.named_parameters() if p.dim() == 3 and ".experts." in n]
    linears = [n for n, m in model.named_modules() if type(m) is torch.nn.Linear]
    # PEFT takes some of the others for Mamba's, or for the experts of older files.
    skipped = ("lm_head", "out_proj", "gate_proj", "up_proj", "down_proj", "gate", "router")
    linears = [name for name in linears if not name.endswith(skipped)]
    adapted = adapt(tmp_path, model, target_modules=linears, target_parameters=stacks)
    load = lambda folder, **options: type(model).from_pretrained(folder, **options)  # noqa: E731
    expected = run(adapted.merge_and_unload()).logits  # Some modules are read, and never called.
    torch.testing.assert_close(run(merge(tmp_path, load)).logits, expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("ensures", [False, True])
@pytest.mark.parametrize("where", ["target_modules", "modules_to_save"])
@pytest.mark.parametrize("names", [["lm_head"], ["embed_tokens"], ["embed_tokens", "lm_head"]])
def test_tied_embeddings_stay_tied_only_while_they_are_equal(names, where, ensures, tmp_path):
    options = ATTENTION | {where: names, "ensure_weight_tying": ensures}
    adapted = adapt(tmp_path, small(tie_word_embeddings=True), **options)
    model = merge(tmp_path)
    assert_close(logits(model), logits(adapted))
    is_equal = torch.equal(model.lm_head.weight, model.model.embed_tokens.weight)
    assert model.config.tie_word_embeddings == is_equal


@pytest.mark.parametrize("tied", [False, True])
def test_a_larger_vocabulary(tied, tmp_path):
    save_with_tokenizer(model := small(tie_word_embeddings=tied), tmp_path / "base")
    model.resize_token_embeddings(48, mean_resizing=False)
    adapted = trained(peft.get_peft_model(model, peft.LoraConfig(**ATTENTION)))
    adapted.save_pretrained(tmp_path / "adapter", save_embedding_layers=True)
    assert_close(logits(merge(tmp_path)), logits(adapted))
    assert not any((tmp_path / "out").glob("tokenizer*"))  # The base's no longer fits.


def test_a_reward_model(tmp_path):
    small().save_pretrained(tmp_path / "base")
    kind = transformers.AutoModelForSequenceClassification
    model = kind.from_pretrained(tmp_path / "base", num_labels=1)
    adapted = trained(peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS", **ATTENTION)))
    adapted.save_pretrained(tmp_path / "adapter")
    hf.merge_adapter(tmp_path / "base", tmp_path / "adapter", tmp_path / "out")
    ids = batch()["input_ids"]
    assert_close(hf.from_pretrained(tmp_path / "out")(ids).logits, adapted(ids).logits)


@pytest.mark.parametrize("family", ["qwen3_vl_moe", "qwen3_5_moe"])
def test_a_multimodal_model(family, tmp_path):
    adapted = adapt(
        tmp_path, multimodal(family), target_modules=["q_proj", "qkv"], target_parameters=BOTH
    )
    model = merge(tmp_path, transformers.AutoModelForImageTextToText.from_pretrained)
    assert_close(model.state_dict(), adapted.merge_and_unload().state_dict())


def test_an_adapter_with_a_module_for_each_expert_as_before_transformers_5(tmp_path):
    small("mixtral").save_pretrained(tmp_path / "base")
    (tmp_path / "adapter").mkdir()
    expected, factors = {k: t.clone() for k, t in stored(tmp_path / "base").items()}, {}
    for key, weight in expected.items():
        if key.endswith((".w2.weight", ".w3.weight", ".gate.weight")):
            a, b = torch.randn(2, weight.shape[1]), torch.randn(len(weight), 2)
            name = f"base_model.model.{key.removesuffix('.weight')}"
            factors |= {f"{name}.lora_A.weight": a, f"{name}.lora_B.weight": b}
            weight += 3 * b @ a
    save_file(factors, tmp_path / "adapter" / "adapter_model.safetensors")
    config = peft.LoraConfig(r=2, lora_alpha=6, target_modules=["w2", "w3", "gate"])
    config.save_pretrained(tmp_path / "adapter")
    merge(tmp_path)
    assert_close(stored(tmp_path / "out"), expected)


def test_ours_with_a_router_a_bias_and_other_routing(tmp_path):
    small("deepseek_v3").save_pretrained(tmp_path / "base")
    model = moe_torch.add_lora(hf.from_pretrained(tmp_path / "base"), 2, 4)
    moe_torch.configure_routers(model, top_k=2)
    model.model.layers[1].mlp.gate.weight.requires_grad_()
    model.model.layers[2].mlp.gate.e_score_correction_bias[::2] += 0.5
    hf.save_lora(trained(model), tmp_path / "adapter", allow_stock_mismatch=True)
    assert_close(logits(merge(tmp_path)), logits(model))


def test_routing_that_stock_transformers_lacks_needs_the_flag(tmp_path):
    folders = STORED / "beside_peft" / "base", STORED / "with_changes" / "adapter", tmp_path
    with pytest.raises(ValueError, match="allow_stock_mismatch"):
        hf.merge_adapter(*folders)
    hf.merge_adapter(*folders, allow_stock_mismatch=True)
    expected = torch.load(STORED / "with_changes" / "logits.pt")
    assert_close(hf.from_pretrained(tmp_path)(**batch()).logits, expected)
    # This folder was saved whole, with its adapters unmerged.
    hf.merge_adapter(
        STORED / "with_changes" / "export", None, tmp_path / "again", allow_stock_mismatch=True
    )
    assert_close(hf.from_pretrained(tmp_path / "again")(**batch()).logits, expected)
    assert not any(".adapter." in key for key in stored(tmp_path / "again"))


def test_a_stored_adapter_with_its_experts_in_a_subfolder(tmp_path):
    base, adapter = STORED / "beside_peft" / "base", STORED / "beside_peft" / "lora"
    hf.merge_adapter(base, adapter, tmp_path)
    assert (adapter / "experts").is_dir()
    expected = hf.load_lora(
        peft.PeftModel.from_pretrained(hf.from_pretrained(base), adapter), adapter
    )
    assert_close(logits(stock(tmp_path)), logits(expected))


def test_what_is_untouched_keeps_its_bytes_and_the_rest_is_rounded_once(tmp_path):
    adapted = adapt(tmp_path, small().bfloat16(), target_modules=["q_proj"])
    before, file = stored(tmp_path / "base"), tmp_path / "base" / "model.safetensors"
    before |= {"mtp.fc.weight": torch.randn(3, 5), "model.norm.weight": -torch.zeros(64).half()}
    save_file(before := {key: tensor.clone() for key, tensor in before.items()}, file)
    hf.merge_adapter(tmp_path / "base", tmp_path / "adapter", tmp_path / "out")
    after = stored(tmp_path / "out")
    for number, layer in enumerate(adapted.model.model.layers):
        key, module = f"model.layers.{number}.self_attn.q_proj.weight", layer.self_attn.q_proj
        update = module.lora_B.default.weight.double() @ module.lora_A.default.weight.double()
        before[key] = (before[key] + 4 * update).bfloat16()
    as_bytes = lambda tensors: {k: t.view(torch.uint8) for k, t in tensors.items()}  # noqa: E731
    torch.testing.assert_close(as_bytes(after), as_bytes(before), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: peft.LoraConfig(use_dora=True, **ATTENTION), "use_dora"),
        (lambda: peft.LoraConfig(trainable_token_indices=[1], **ATTENTION), "trainable_token"),
        (lambda: peft.LoraConfig(init_lora_weights="pissa", **ATTENTION), "pissa"),
        (lambda: peft.LoHaConfig(**ATTENTION), "LOHA"),
    ],
)
def test_other_kinds_are_refused_by_name(make, cause, tmp_path):
    adapt(tmp_path, small(), make())
    with pytest.raises(ValueError, match=cause):
        merge(tmp_path)
    assert not (tmp_path / "out").exists()


def test_a_setting_of_a_later_peft_and_a_diverged_adapter_are_refused(tmp_path):
    adapt(tmp_path, small(), **CONFIGS["experts"])
    edit_config(tmp_path, use_something_new=True)
    with pytest.raises(ValueError, match="use_something_new"):
        merge(tmp_path)
    edit_config(tmp_path, use_something_new=None)
    file = tmp_path / "adapter" / "adapter_model.safetensors"
    save_file({key: tensor * torch.inf for key, tensor in load_file(file).items()}, file)
    with pytest.raises(ValueError, match=r"gate_up_proj would hold NaN"):
        merge(tmp_path)
    assert not contents(tmp_path / "out")


@pytest.mark.parametrize("kind", ["attention", "experts"])
@pytest.mark.parametrize(
    "other",
    [{"size": 32}, {"num_hidden_layers": 1}, {"num_hidden_layers": 3}, {"initializer_range": 0.2}],
)
def test_an_adapter_for_another_base_is_refused(other, kind, tmp_path):
    adapt(tmp_path, small(), **CONFIGS[kind])
    small(**other).save_pretrained(tmp_path / "other")
    with pytest.raises(ValueError, match=r"model (that )?it was trained on"):
        hf.merge_adapter(tmp_path / "other", tmp_path / "adapter", tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("way", ["dense", "int4", "converted"])
def test_ours_knows_its_base_wherever_that_has_moved_and_however_it_was_cast(way, tmp_path):
    small().save_pretrained(tmp_path / "first")
    model = hf.from_pretrained(tmp_path / "first", quantize="int4" if way == "int4" else None)
    model = hf.replace_moe_layer(stock(tmp_path / "first")) if way == "converted" else model
    hf.save_lora(trained(moe_torch.add_lora(model, 2, 4)), tmp_path / "adapter")
    (tmp_path / "first").rename(tmp_path / "moved")
    stock(tmp_path / "moved").bfloat16().save_pretrained(tmp_path / "base", max_shard_size="50KB")
    merge(tmp_path)
    again = tmp_path / "out", tmp_path / "adapter", tmp_path / "twice"
    with pytest.raises(ValueError, match=r"made for .*first, whose .*experts.*allow_other_base"):
        hf.merge_adapter(*again)
    hf.merge_adapter(*again, allow_other_base=True)


def test_the_command(tmp_path, capsys):
    adapted = adapt(tmp_path, small("granitemoe"), **CONFIGS["experts"])
    save_with_tokenizer(small("granitemoe"), tmp_path / "base")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "base", chat_template="new")
    tokenizer.save_pretrained(tmp_path / "adapter")
    base, adapter, out = (str(tmp_path / name) for name in ("base", "adapter", "out"))
    before = contents(tmp_path)
    for arguments, message in [
        ([base, adapter], f"OUTPUT {adapter} is not empty"),
        ([base, adapter, base], f"OUTPUT {base} is not empty"),
        ([adapter, base, out], f"ADAPTER {base} has no adapter_config.json"),
        ([adapter, out], f"BASE {adapter} holds an adapter"),
        ([base, f"{adapter}s", out], f"ADAPTER {adapter}s is no folder"),
        (
            [base, adapter, out, "--quantize", "int4"],
            "--allow-stock-mismatch; or leave --quantize out",
        ),
        ([base, adapter, out, "--quantize", "fp8"], "formats that fit"),
    ]:
        assert main(["merge", *arguments]) == 2
        assert message in capsys.readouterr().err
    assert contents(tmp_path) == before
    with warnings.catch_warnings(action="error"):
        assert main(["merge", base, adapter, out]) == 0
    assert "Merging: 100%" in capsys.readouterr().err
    assert_close(logits(stock(out)), logits(adapted))
    assert transformers.AutoTokenizer.from_pretrained(out).chat_template == "new"
    assert len({file.stat().st_mode for file in (tmp_path / "out").iterdir()}) == 1
