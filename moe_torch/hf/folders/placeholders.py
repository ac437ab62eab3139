"""Having transformers load all of a model but its experts' weights.

A quantizer is its public way to change a model between building and loading. Importing this needs
transformers.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from moe_torch.hf import private_api

_METHOD = "moe_torch_placeholders"


def load_without_experts(
    skeleton: Any, state: dict[str, Tensor], sizes: Mapping[str, float], **options: Any
) -> Any:
    """A model like ``skeleton`` in which the parameters of ``sizes`` have one element each.

    A device map places each as if it had that many bytes. The ``options`` must ask for the report.
    """
    state = state | {name: torch.zeros(1, 1, 1, device="cpu") for name in sizes}
    result = type(skeleton).from_pretrained(
        None,
        config=skeleton.config,
        state_dict=state,
        quantization_config=_Config(dict(sizes)),
        **options,
    )
    private_api.forget_quantizer(result[0])
    return result


@register_quantization_config(_METHOD)
class _Config(QuantizationConfigMixin):
    def __init__(self, sizes: dict[str, float], **_: Any) -> None:
        self.quant_method, self.sizes = _METHOD, sizes  # type: ignore[assignment]


@register_quantizer(_METHOD)
class _Quantizer(HfQuantizer):
    quantization_config: _Config

    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        for name in self.quantization_config.sizes:
            path, _dot, leaf = name.rpartition(".")
            placeholder = model.get_parameter(name).new_empty(1, 1, 1)
            setattr(model.get_submodule(path), leaf, nn.Parameter(placeholder))

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        return self.quantization_config.sizes.get(param_name, param.element_size())

    def is_serializable(self, *args: Any, **kwargs: Any) -> bool:
        return False

    @property
    def is_trainable(self) -> bool:
        return True
