"""Making a dense model sparse."""

import copy
import re
import warnings
from typing import Any, Unpack

import torch
from torch import Tensor, nn

from moe_core import checks
from moe_torch.hf import private_api
from moe_torch.hf.blocks.families import stock_name
from moe_torch.hf.blocks.swap import Options
from moe_torch.hf.convert import replace_moe_layer

# By model type: the prefixes of the dense family's class names, and of the sparse one's.
_PREFIXES = {
    "llama": ("Llama", "Mixtral"),
    "mistral": ("Mistral", "Mixtral"),
    "qwen2": ("Qwen2", "Qwen2Moe"),
    "qwen3": ("Qwen3", "Qwen3Moe"),
}
_NOT_INHERITED = ("model_type", "architectures", "auto_map", "_name_or_path")


def upcycle(model: nn.Module, num_experts: int, top_k: int, **options: Unpack[Options]) -> Any:
    """Return a sparse model that computes what the dense one does, and leave that one alone.

    Every expert is a copy of its layer's MLP, the routers are random, and a token's weights sum
    to 1. Llama and Mistral become Mixtral (GraniteMoE with ``attention_bias``), Qwen2 becomes
    Qwen2-MoE and Qwen3 becomes Qwen3-MoE, so stock transformers loads the result once saved.

    Args:
        model: With any head that the sparse family has too.
        num_experts: In each layer.
        top_k: Experts per token. With 1, only auxiliary losses train the routers.
        **options: For ``replace_moe_layer``, which the result has been through.

    Example:
        >>> from transformers import AutoConfig, AutoModel
        >>> sizes = dict(hidden_size=64, intermediate_size=8, num_hidden_layers=1, vocab_size=9)
        >>> dense = AutoModel.from_config(AutoConfig.for_model("llama", **sizes))
        >>> type(upcycle(dense, num_experts=4, top_k=2)).__name__
        'MixtralModel'

    Reference: Komatsuzaki et al., Sparse Upcycling, 2022.
    """
    checks.check_int("num_experts", num_experts)
    checks.check_int("top_k", top_k)
    if top_k > num_experts:
        raise ValueError(f"top_k={top_k} is more than num_experts={num_experts}")
    dense: Any = model
    kind, config = _sparse_form(dense, num_experts, top_k)
    with torch.device("meta"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Initializing zero-element")  # Qwen2's shared expert.
        attention = private_api.attention_of(dense.config)
        sparse = private_api.build_model(kind, config, attn_implementation=attention)
    replace_moe_layer(sparse, **options)

    state = dense.state_dict()
    filled = {key: _tensor(key, like, state, config) for key, like in sparse.state_dict().items()}
    sparse.load_state_dict(filled, assign=True)
    for name, buffer in dense.named_buffers():  # Those that state dicts leave out.
        owner, _, attribute = name.rpartition(".")
        setattr(sparse.get_submodule(owner), attribute, buffer.clone())
    head = dense.get_output_embeddings()
    if head is not None and head.weight is dense.get_input_embeddings().weight:
        sparse.get_output_embeddings().weight = sparse.get_input_embeddings().weight
    if dense.can_generate():
        sparse.generation_config = copy.deepcopy(dense.generation_config)
    return sparse.train(dense.training)


def _sparse_form(dense: Any, num_experts: int, top_k: int) -> tuple[Any, Any]:
    """The sparse model's class and configuration."""
    import transformers

    name = type(dense).__name__
    stock = isinstance(dense, transformers.PreTrainedModel) and stock_name(dense)
    if not stock or dense.config.model_type not in _PREFIXES:
        raise ValueError(
            f"model is a {name}; upcycle takes transformers' own Llama, Mistral, Qwen2 or Qwen3"
        )
    values = {k: v for k, v in dense.config.to_dict().items() if k not in _NOT_INHERITED}
    source, target = _PREFIXES[dense.config.model_type]
    if target == "Mixtral":
        values.update(num_local_experts=num_experts)
        if source == "Llama":
            values.update(sliding_window=None)
        if source == "Llama" and values["attention_bias"]:
            target = "GraniteMoe"
            values.update(attention_multiplier=values["head_dim"] ** -0.5)
    else:
        width = values["intermediate_size"]
        values.update(num_experts=num_experts, moe_intermediate_size=width, norm_topk_prob=True)
    if target == "Qwen2Moe":
        values.update(shared_expert_intermediate_size=0)
        values.update(sliding_window=values["sliding_window"] or 0)
    if target == "Qwen3Moe":
        windows = set(values.pop("layer_types"))
        if len(windows) > 1:
            raise ValueError("model mixes sliding and full attention, which Qwen3-MoE cannot")
        values.update(use_sliding_window="sliding_attention" in windows)
    kind = getattr(transformers, name.replace(source, target), None)
    if kind is None:
        raise ValueError(f"model is a {name}, and {target} has no such head; upcycle a CausalLM")

    with torch.device("meta"):
        plain = private_api.build_model(type(dense), copy.deepcopy(dense.config)).state_dict()
    for key, tensor in dense.state_dict().items():
        if key not in plain or tensor.shape != plain[key].shape or re.search(r"mlp.*bias$", key):
            raise ValueError(
                f"model has {key}, for which {target} has no place; upcycle needs a model without "
                "mlp_bias, quantization or unmerged adapters"
            )
    return kind, kind.config_class(**{**values, "num_experts_per_tok": top_k})


def _tensor(key: str, like: Tensor, dense: dict[str, Tensor], config: Any) -> Tensor:
    """The sparse model's tensor ``key``, which has the shape of ``like``."""
    if key in dense:
        return dense[key].clone()
    layer, _, part = key.replace(".block_sparse_moe.", ".mlp.").partition(".mlp.")
    gate, up, down = (dense[f"{layer}.mlp.{name}_proj.weight"] for name in ("gate", "up", "down"))
    if part == "experts.gate_up_proj":
        return torch.cat([gate, up]).repeat(like.shape[0], 1, 1)
    if part == "experts.down_proj":
        return down.repeat(like.shape[0], 1, 1)
    if part in ("gate.weight", "router.weight"):
        return gate.new_empty(like.shape).normal_(std=config.initializer_range)
    # A balancing bias, or Qwen2-MoE's shared expert, which has no width.
    return gate.new_zeros(like.shape, dtype=torch.float32 if "bias" in part else None)
