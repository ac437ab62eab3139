"""The private parts of transformers and accelerate that we need.

Each feature tries its parts first, and ``tests/hf/test_private_api.py`` tests them. A mark that
only some objects carry is read from their ``vars``, once a trial has shown it to be still in use.
"""

import copy
import inspect
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from moe_torch.internals.trial import has, mentions, trial

# Experts.


PARTITIONED = (
    "with ZeRO 3, transformers partitions a model as it loads, before it can be converted; load "
    "and convert it before you make the TrainingArguments, and set zero3_init_flag: false in any "
    "config of accelerate"
)


@trial("transformers", "its experts")
def try_experts() -> bool:
    from transformers import PreTrainedConfig
    from transformers.integrations import moe

    decorator = moe.use_experts_implementation
    flags = ("has_gate", "has_bias", "is_transposed")
    # Older releases have no norm after the experts. One that has must call it as we know.
    norms = [name for name in inspect.signature(decorator).parameters if "norm" in name]
    return (
        mentions(decorator, *flags, "_apply_gate", "_default_apply_gate", "_experts_implementation")
        and mentions(PreTrainedConfig, "_experts_implementation_internal")
        and norms in ([], ["has_post_expert_norm"])
        and (not norms or mentions(moe, "has_post_expert_norm", "_apply_post_expert_norm"))
    )


def gate_function(experts: Any) -> Callable[[Tensor], Tensor]:
    """What gated experts apply between their projections. Their flags do not tell."""
    function: Callable[[Tensor], Tensor] = experts._apply_gate
    return function


def has_default_gate(experts: nn.Module) -> bool:
    """Whether the class computes ``act_fn(gate) * up``."""
    kind: Any = type(experts)
    # Llama 4's experts do not use the interface, which gives each class a gate.
    return "has_gate" not in vars(experts) or kind._apply_gate.__name__ == "_default_apply_gate"


def has_replaced_gate(experts: nn.Module) -> bool:
    return "_apply_gate" in vars(experts)


def has_output_norm(experts: nn.Module) -> bool:
    return bool(vars(experts).get("has_post_expert_norm"))


def normalize_outputs(experts: Any, rows: Tensor, counts: Tensor) -> Tensor:
    """Apply the norm that some experts have after their second projection, to rows in order."""
    positions = torch.arange(rows.shape[0], device=rows.device)
    owners = torch.bucketize(positions, counts.cumsum(0), right=True)
    normed: Tensor = experts._apply_post_expert_norm(rows, owners.clamp(max=counts.shape[0] - 1))
    return normed


def implementation_of(experts: Any) -> str:
    name: str = experts.config._experts_implementation
    return name


def set_implementation(experts: Any, name: str) -> None:
    """For all experts that share this one's config. The public switch needs a whole model."""
    experts.config._experts_implementation = name


def run_eagerly(experts: Any) -> None:
    """Have this one module run its class's own code. The public switch acts on a whole model."""
    if "config" in vars(experts):
        experts.config = copy.copy(experts.config)
        experts.config._experts_implementation_internal = "eager"


# Initialisation.


@trial("transformers", "converting a model")
def try_conversion() -> bool:
    from transformers import GradientCheckpointingLayer, PreTrainedConfig, PreTrainedModel
    from transformers.integrations.peft import PeftAdapterMixin
    from transformers.utils import output_capturing

    return (
        has(PreTrainedModel, "_from_config", "_init_weights")
        and has(PreTrainedConfig, "_attn_implementation")
        and mentions(PreTrainedModel, "_is_hf_initialized", "_init_weights")
        and mentions(PeftAdapterMixin, "_hf_peft_config_loaded")
        and has(PreTrainedModel, "_hf_peft_config_loaded")
        and mentions(GradientCheckpointingLayer, "gradient_checkpointing")
        and mentions(GradientCheckpointingLayer, "_gradient_checkpointing_func")
        and mentions(output_capturing, "register_forward_hook")
    )


def build_model(kind: Any, config: Any, **options: Any) -> Any:
    """A model of exactly this class. The public ``from_config`` chooses a class by itself."""
    try_conversion()
    from transformers.modeling_utils import set_zero3_state

    with set_zero3_state():  # Or under ZeRO 3 it would be partitioned, which is a collective.
        return kind._from_config(config, **options)


def check_loads_whole() -> None:
    from transformers.integrations.deepspeed import is_deepspeed_zero3_enabled

    if is_deepspeed_zero3_enabled():
        raise ValueError(PARTITIONED)


def attention_of(config: Any) -> str | None:
    name: str | None = config._attn_implementation
    return name


def copy_initialized(source: nn.Module, target: nn.Module) -> None:
    """Without this mark, ``init_weights`` would overwrite weights that were loaded."""
    vars(target)["_is_hf_initialized"] = bool(vars(source).get("_is_hf_initialized"))


def init_module(model: Any, module: nn.Module) -> None:
    """Initialise one module as the model's class does."""
    type(model)._init_weights(model, module)


def set_initializer(model: nn.Module, function: Callable[[nn.Module], None]) -> None:
    """Have ``init_weights`` call ``function`` on each module."""
    vars(model)["_init_weights"] = function


# Checkpoints. The table that maps a family's files to its modules has no public reader.


@trial("transformers", "reading and writing folders")
def try_folders() -> bool:
    from transformers import PreTrainedModel, conversion_mapping, core_model_loading
    from transformers.quantizers import base

    operations = ("MergeModulelist", "Concatenate", "WeightRenaming", "rename_source_key")
    return (
        has(
            core_model_loading, *operations, "WeightConverter.add_tensor", "WeightConverter.convert"
        )
        and has(PreTrainedModel, "_keys_to_ignore_on_load_unexpected", "is_remote_code")
        and has(conversion_mapping, "get_model_conversion_mapping")
        and mentions(core_model_loading.revert_weight_conversion, "_weight_conversions")
        and mentions(base, "_is_quantized")
        and has(base.HfQuantizer, "remove_quantization_config")
    )


class Conversion(NamedTuple):
    """What transformers does to a stored tensor that it does not merely rename."""

    converter: Any
    pattern: str
    model: Any

    @property
    def only_stacks(self) -> bool:
        """Whether it stacks one matrix for each expert, and then at most joins such stacks."""
        operations = self.converter.operations
        kinds = [type(operation).__name__ for operation in operations]
        is_known = kinds in (["MergeModulelist"], ["MergeModulelist", "Concatenate"])
        return is_known and all(operation.dim == dim for dim, operation in enumerate(operations))

    @property
    def part(self) -> int:
        return int(self.converter.source_patterns.index(self.pattern))

    @property
    def parts(self) -> int:
        return len(self.converter.source_patterns)

    def run(
        self, target: str, sources: Iterable[tuple["Conversion", str, Tensor]]
    ) -> dict[str, Tensor]:
        """The model's tensors that stored ones make. ``target`` is the first of them."""
        converter = copy.deepcopy(self.converter)
        for conversion, key, tensor in sources:
            converter.add_tensor(target, key, conversion.pattern, tensor)
        results = converter.convert(target, model=self.model, config=self.model.config)
        return {name: each[0] if isinstance(each, list) else each for name, each in results.items()}


def key_renamer(model: Any, key_mapping: Any) -> Callable[[str], tuple[str, Conversion | None]]:
    """From a checkpoint's key to the model's name for it, as loading goes."""
    try_folders()
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    table, state = get_model_conversion_mapping(model, key_mapping), model.state_dict()
    renamings = [entry for entry in table if isinstance(entry, loading.WeightRenaming)]
    converters = [entry for entry in table if isinstance(entry, loading.WeightConverter)]
    by_pattern = {pattern: c for c in converters for pattern in c.source_patterns}

    def rename(key: str) -> tuple[str, Conversion | None]:
        prefix = model.base_model_prefix
        name, pattern = loading.rename_source_key(key, renamings, converters, prefix, state)
        if name not in state and key in state:
            return key, None
        return name, None if pattern is None else Conversion(by_pattern[pattern], pattern, model)

    return rename


def as_stored(model: Any, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """These tensors as the family's files hold them, whatever the model was loaded from."""
    try_folders()
    from transformers.core_model_loading import revert_weight_conversion

    # The table goes by the class's name, and FSDP swaps the class for one that cannot be copied.
    fresh: Any = object.__new__(next(c for c in type(model).__mro__ if "FSDP" not in c.__name__))
    vars(fresh).update({k: v for k, v in vars(model).items() if k != "_weight_conversions"})
    return dict(revert_weight_conversion(fresh, dict(state)))


def is_ignored(model: Any, key: str) -> bool:
    """Whether the family knows a stored key, and has no use for it on purpose."""
    return any(
        re.search(pattern, key) for pattern in model._keys_to_ignore_on_load_unexpected or ()
    )


def save_code(model: Any, folder: Any, config: Any) -> None:
    """Copy the modules of a model whose code came with its folder, and name them in ``config``."""
    if model.is_remote_code():
        from transformers.dynamic_module_utils import custom_object_save

        custom_object_save(model, folder, config=config)


def offloaded_value(model: Any, name: str) -> Tensor:
    """A parameter that a ``device_map`` keeps on the CPU, and shows on the meta device."""
    from transformers.integrations.accelerate import load_offloaded_parameter

    value: Tensor = load_offloaded_parameter(model, name)
    return value


def forget_quantizer(model: Any) -> None:
    """Leave no mark that would make ``Trainer`` or PEFT take the model for a quantizer's."""
    model.hf_quantizer.remove_quantization_config(model)
    for module in model.modules():
        if "config" in vars(module):
            vars(module.config).pop("_is_quantized", None)


def saves_only_adapters(model: Any) -> bool:
    """Whether transformers' ``add_adapter`` has made the model save nothing but its adapters."""
    return bool(model._hf_peft_config_loaded)


# Decoder layers.


def checkpoint_function(layer: nn.Module) -> Callable[..., Any] | None:
    """What checkpoints a layer, if that is on. The layer's hooks can lie outside of it."""
    own = vars(layer)
    return own.get("_gradient_checkpointing_func") if own.get("gradient_checkpointing") else None


def set_checkpoint_function(layer: Any, function: Callable[..., Any]) -> None:
    layer._gradient_checkpointing_func = function


def is_output_hook(hook: Callable[..., Any]) -> bool:
    """Whether a forward hook serves ``output_hidden_states`` and its kin."""
    return inspect.isfunction(hook) and hook.__module__ == "transformers.utils.output_capturing"


# Device maps.

PLACEMENT_ATTRIBUTES = ("_hf_hook", "_old_forward", "forward")


@trial("accelerate", "a model with a device_map")
def try_device_maps() -> bool:
    from accelerate import hooks

    return (
        mentions(hooks.add_hook_to_module, *PLACEMENT_ATTRIBUTES)
        and mentions(hooks.AlignDevicesHook, "offload")
        and mentions(hooks.SequentialHook, "hooks")
    )


def placement_hook(module: nn.Module) -> Any:
    """The hook that a ``device_map`` has wrapped the module's forward in, or None."""
    if "forward" in vars(module) and "accelerate" in sys.modules:
        try_device_maps()
    return vars(module).get("_hf_hook")


def offloads(hook: Any) -> bool:
    """Whether such a hook, or one of a sequence of them, keeps its module's weights elsewhere."""
    hooks = () if hook is None else vars(hook).get("hooks", [hook])
    return any(vars(each).get("offload") for each in hooks)
