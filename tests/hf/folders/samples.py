"""Tiny checkpoints as their publishers write them, each with the dense model that it stands for."""

import json
import re

import torch
from safetensors.torch import load_file, save_file

from moe_torch.hf.folders.files import Files
from tests.formats import oracles
from tests.formats.cases import random_stack
from tests.hf.models import batch, tiny, transformers

WEIGHTS = "model.safetensors"


def small(family="qwen3_moe", size=64, **overrides):
    """Wide enough for the formats."""
    sizes = {"hidden_size": size, "intermediate_size": size, "initializer_range": 0.1}
    if family in ("qwen3_moe", "deepseek_v3"):
        sizes["moe_intermediate_size"] = size
    return tiny(family, **sizes | overrides)


def multimodal(family):
    text = {
        "hidden_size": 64,
        "moe_intermediate_size": 64,
        "num_hidden_layers": 1,
        "vocab_size": 40,
    }
    text |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 32, "num_experts": 4}
    text |= {"num_experts_per_tok": 2, "layer_types": ["full_attention"], "initializer_range": 0.1}
    text |= {"intermediate_size": 64, "shared_expert_intermediate_size": 16}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    vision |= {"out_hidden_size": 64, "num_position_embeddings": 16, "deepstack_visual_indexes": []}
    config = transformers.AutoConfig.for_model(family, text_config=text, vision_config=vision)
    torch.manual_seed(0)
    return transformers.AutoModelForImageTextToText.from_config(config).eval()


def stored(folder):
    return {k: v for file in Files(folder).paths for k, v in load_file(file).items()}


def stock(folder, **options):
    options = {"dtype": torch.float32, "experts_implementation": "eager"} | options
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


@torch.no_grad()
def logits(model):
    inputs = batch()
    del inputs["labels"]
    return model(**inputs, use_cache=False).logits[inputs["attention_mask"] == 1].float()


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def edit(folder, change=None, **config):
    """Rewrite a folder's tensors by ``change``, which works in place, and its config."""
    if change is not None:
        tensors = {key: tensor.clone() for key, tensor in load_file(folder / WEIGHTS).items()}
        change(tensors)
        save_file(
            {k: t.contiguous() for k, t in tensors.items()}, folder / WEIGHTS, {"format": "pt"}
        )
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | config))


def publish(folder, model, pattern, quantize, config):
    """``quantize`` gives a weight's stored tensors, by suffix, and what they stand for."""
    model.save_pretrained(folder)
    stored, dense = {}, {}
    for key, tensor in load_file(folder / WEIGHTS).items():
        tensor = tensor.clone()
        parts, dense[key] = quantize(tensor) if re.search(pattern, key) else ({"": tensor}, tensor)
        stored |= {key + suffix: part for suffix, part in parts.items()}

    def replace(tensors, new):
        tensors.clear()
        tensors.update(new)

    edit(folder, lambda tensors: replace(tensors, dense))
    twin = stock(folder)
    for parameter in twin.parameters():  # They map the file.
        parameter.data = parameter.data.clone()
    edit(folder, lambda tensors: replace(tensors, stored), quantization_config=config)
    return twin


_LINEAR = r"(_proj|\.w[123])\.weight$"


def compressed_tensors(folder, name="int4", family="qwen3_moe", pattern=_LINEAR):
    """With the attention quantised too."""

    def quantize(weight):
        state = oracles.compress(weight, name)
        parts = {key.removeprefix("weight"): tensor for key, tensor in state.items()}
        return parts, oracles.decompress(state, name).float()

    scheme = oracles.scheme_of(name)
    config = {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": scheme.format,
        "config_groups": {"group_0": scheme.model_dump(mode="json")},
        "ignore": ["lm_head"],
    }
    return publish(folder, small(family), pattern, quantize, config)


def block_fp8(folder, family="deepseek_v3", size=128):
    """DeepSeek's layout, in which the last blocks of a matrix can be ragged."""

    def quantize(weight):
        rows, columns = weight.shape
        scale = torch.rand(-(-rows // 128), -(-columns // 128)) / 500 + 1 / 500
        spread = scale.repeat_interleave(128, 0).repeat_interleave(128, 1)[:rows, :columns]
        values = (weight / spread).to(torch.float8_e4m3fn)
        return {"": values, "_scale_inv": scale}, values.float() * spread

    config = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3"}
    config["weight_block_size"] = [128, 128]
    return publish(folder, small(family, size), r"_proj\w*\.weight$", quantize, config)


def gpt_oss(folder):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    def quantize(weight):
        blocks, scales, *_ = random_stack(*weight.mT.shape, "mxfp4", (1, 32), seed=weight.numel())
        dense = convert_moe_packed_tensors(blocks, scales).float()
        return {"_blocks": blocks, "_scales": scales}, dense

    return publish(
        folder, small("gpt_oss"), r"experts\.\w+_proj$", quantize, {"quant_method": "mxfp4"}
    )
