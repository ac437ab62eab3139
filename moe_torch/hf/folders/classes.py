"""Which class of transformers a folder is loaded as."""

from typing import Any

import torch

from moe_torch.hf import private_api


def build_skeleton(
    config: Any, auto_class: Any, dtype: torch.dtype, options: dict[str, Any]
) -> Any:
    """The model on the meta device. ``options`` say whether to run the folder's own code."""
    kind = _default(config) if auto_class is None else auto_class
    if not isinstance(kind, type) or not hasattr(kind, "from_pretrained"):
        raise TypeError(
            "auto_class must be a class of transformers, such as AutoModelForImageTextToText, got "
            f"{auto_class!r}"
        )
    with torch.device("meta"):
        if issubclass(kind, torch.nn.Module):
            return private_api.build_model(kind, config, dtype=dtype)
        return kind.from_config(config, dtype=dtype, **options)  # type: ignore[attr-defined]


def named_class(config: Any) -> Any:
    """The class that ``architectures`` names, or the automatic one that has the folder's code."""
    import transformers

    name = (config.architectures or [""])[0]
    for auto, code in vars(config).get("auto_map", {}).items():
        if auto.startswith("AutoModel") and str(code).rpartition(".")[2] == name:
            return getattr(transformers, auto)
    return getattr(transformers, name) if hasattr(transformers, name) else None


def _default(config: Any) -> Any:
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM

    if (named := named_class(config)) is None:
        return AutoModelForCausalLM
    has_code = "AutoModelForCausalLM" in vars(config).get("auto_map", {})
    if not (has_code or type(config) in MODEL_FOR_CAUSAL_LM_MAPPING) or not issubclass(
        named, torch.nn.Module
    ):
        return named
    is_tied = vars(config.get_text_config()).get("tie_word_embeddings")
    has_head = named.can_generate() or (named.__name__.endswith("Model") and is_tied)
    return AutoModelForCausalLM if has_head else named
