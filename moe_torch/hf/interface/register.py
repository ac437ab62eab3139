"""``experts_implementation="moe_torch"``."""

import importlib.util
from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor

from moe_core import Routing
from moe_torch.hf import private_api
from moe_torch.hf.interface.experts_layout import gating_of, names_of, projections_of
from moe_torch.layers.experts.factors import Factors, adapted
from moe_torch.ops.activations import WholeActivation
from moe_torch.ops.mlp import check_projections, run_experts
from moe_torch.ops.spec import Spec


def register() -> None:
    """Make ``experts_implementation="moe_torch"`` available to transformers' models.

    Pass that to ``from_pretrained``, or to ``model.set_experts_implementation``. The model keeps
    its modules, and its weights are used where they lie. Llama 4 never consults this setting;
    ``replace_moe_layer`` gives it our experts.

    Where transformers has that setting, ``DistributedConfig(ep_implementation="moe_torch")`` then
    sends a token to a rank once, however many of its experts live there.

    SiLU, GELU, ReLU, squared ReLU and GPT-OSS's clamped gate take the fused path. Any other gate,
    and a norm after the experts, runs the family's own code between our grouped products. Switch,
    NLLB and transformers' quantised experts do not use this interface.

    Example:
        >>> import torch
        >>> from transformers import AutoConfig, AutoModel
        >>> register()
        >>> sizes = dict(hidden_size=32, intermediate_size=8, num_hidden_layers=1, vocab_size=9)
        >>> config = AutoConfig.for_model("mixtral", head_dim=4, **sizes)
        >>> model = AutoModel.from_config(config, experts_implementation="moe_torch")
        >>> model(torch.tensor([[1, 2, 3]])).last_hidden_state.shape
        torch.Size([1, 3, 32])
    """
    from transformers.integrations.moe import ExpertsInterface

    private_api.try_experts()
    ExpertsInterface.register("moe_torch", experts_forward)
    if importlib.util.find_spec("transformers.distributed.expert_parallel") is not None:
        from transformers.distributed import expert_parallel

        if hasattr(expert_parallel, "EPImplementationInterface"):
            from moe_torch.hf.interface.token_exchange import TokenOnceExchange

            expert_parallel.EPImplementationInterface.register("moe_torch", TokenOnceExchange)


def experts_forward(
    module: Any,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    _lora: Sequence[Factors] = (),
) -> Tensor:
    """Stand in for the ``forward`` of a native experts module."""
    up, down = adapted(projections_of(module), _lora)
    x = hidden_states.to(module.down_proj.dtype)
    check_projections(x, up, down, module.has_gate, names_of(module))
    # transformers marks an empty slot by an index past the last expert.
    indices = top_k_index.masked_fill(top_k_index >= up.data.shape[0], -1)
    y = run_experts(x, Routing(top_k_weights, indices), up, down, _spec(module))
    return y.to(hidden_states.dtype)


def _spec(module: Any) -> Spec:
    """A gate that we do not know, and a norm, stay the module's own."""
    gating = gating_of(module) or (WholeActivation(private_api.gate_function(module)), False)
    normed = private_api.has_output_norm(module)
    epilogue = partial(private_api.normalize_outputs, module) if normed else None
    return Spec(gating[0], module.has_gate, gating[1], epilogue=epilogue)
