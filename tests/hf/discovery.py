"""Every MoE causal language model in the installed transformers, at a tiny size."""

import copy
import functools
import re
from pathlib import Path

import torch

from tests.hf.models import transformers

_SIZES = {
    r"(unpadded_)?vocab_size(_per_layer_input)?": 40,
    r"hidden_size|d_model": 16,
    r".*(intermediate_size|ffn_hidden_size|ffn_dim)(_mlp)?": 12,
    r"(moe_)?(num|n)_(local_|routed_)?experts": 8,
    r"num_experts_per_tok(en)?|moe_top_?k|moe_k|top_k_experts": 2,
    r"n_group|num_expert_group": 2,
    r"topk_group|first_k_dense_replace|num_dense_layers": 1,
    r"(swa_)?num_(attention|key_value|global_key_value)_heads|n_heads|index_n_heads": 2,
    r"linear_num_(key_|value_)?heads|o_groups": 2,
    r".*head_dim|.*lora_rank|kv_channels|router_hidden_size|hidden_size_per_layer_input": 8,
    r"mamba_(d_state|chunk_size)|ssm_state_size|chunk_size|moe_latent_size": 8,
    r"zero_expert_num": 4,
    r"num_hidden_layers|n_layers": 2,
    r"initializer_range": 0.3,
    r"pad_token_id": 0,
    r"bos_token_id|eos_token_id": 1,
}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
# What the rules above do not settle.
_OVERRIDES = {
    "bailing_hybrid": _HYBRID,
    "beam": {"mlp_layer_types": ["dense", "sparse"]},
    "dbrx": {
        "attn_config": {"rope_theta": 1e4, "kv_n_heads": 2, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 12, "hidden_size": 16},
    },
    "deepseek_v4": {"mlp_layer_types": ["hash_moe", "moe"], "swiglu_limit": 0.7},
    "doge": {"is_moe": True},
    "dots1": {"n_shared_experts": 1},
    "flint": {"mlp_only_layers": [0]},
    "gemma4_text": {"enable_moe_block": True},
    "granitemoehybrid": {**_HYBRID, "mamba_n_heads": 4},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 0, "use_mamba_kernels": False},
    "kimi_linear": {"layer_types": ["full_attention", "linear_attention"]},
    "kolibri1_1": {"head_dim": 16, "index_num_heads": 1, "mlp_only_layers": [0]},
    "lfm2_moe": {"layer_types": ["full_attention", "conv"]},
    "longcat_flash": {"num_layers": 2, "num_hidden_layers": 4},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "nemotron_h": {"mamba_num_heads": 4, "n_groups": 2, "n_group": 4, "topk_group": 2},
    "qwen3_5_moe_text": _HYBRID,
    "qwen3_next": _HYBRID,
    "qwen4_moe_text": _HYBRID,
    "qwen4_exp_text": {
        **_HYBRID,
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_budget": 8,
        "indexer_compress_ratio": 2,
    },
    "zaya": {"num_experts_per_tok": 1},
}


def _source(model_type):
    from transformers.models.auto.configuration_auto import model_type_to_module_name

    folder = Path(transformers.__file__).parent / "models" / model_type_to_module_name(model_type)
    return "".join(file.read_text("utf-8") for file in folder.glob("modeling_*.py"))


def uses_experts_interface(family):
    return "@use_experts_implementation" in _source(family)


def _discover():
    """One model type for each causal LM class whose source has experts."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    found = {
        getattr(transformers, name).config_class.model_type: name
        for model_type, name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items()
        if name.endswith("ForCausalLM") and re.search(r"self\.\w*experts = ", _source(model_type))
    }
    return dict(sorted(found.items()))


FOUND = _discover()


def tiny_config(kind, **overrides):
    settings = {}
    for name, default in kind().to_dict().items():
        size = next((v for key, v in _SIZES.items() if re.fullmatch(key, name)), None)
        if size is not None and not isinstance(default, (list, tuple)):
            settings[name] = size
    if "qk_rope_head_dim" in settings:
        settings.pop("qk_head_dim", None)
    return kind(**settings | copy.deepcopy(_OVERRIDES.get(kind.model_type, {})) | overrides)


def randomized(model):
    """Routers and biases can start as zeros, and scales as ones, which hide faults."""
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if name.endswith("tid2eid"):
                tensor.copy_(torch.rand(len(tensor), 8).topk(tensor.shape[1]).indices)
            elif re.search(r"\.(gate|router|experts)\.|expert_bias|correction_bias", name):
                tensor.normal_(float("scale" in name), 0.3 if tensor.dim() > 1 else 0.05)
    return model.eval()


@functools.cache
def _build(family):
    kind = getattr(transformers, FOUND[family])
    config = tiny_config(kind.config_class, experts_implementation="eager")
    with torch.device("meta"):
        size = kind(copy.deepcopy(config)).num_parameters()
    assert size < 5e6, f"{family} has {size} parameters; shrink it in _OVERRIDES"
    torch.manual_seed(0)
    return randomized(kind(config))


def build(family):
    """The same weights on each call, with transformers' eager experts, in evaluation mode."""
    return copy.deepcopy(_build(family))
