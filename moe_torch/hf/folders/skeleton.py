"""The model that loading an export would build, on the meta device, to check and name it by."""

import copy
import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from moe_torch import internals
from moe_torch.hf import private_api
from moe_torch.hf.blocks import settings
from moe_torch.hf.blocks.block import converted_blocks
from moe_torch.hf.blocks.swap import convert_blocks
from moe_torch.hf.folders.source import Source

# Families keep their top-k under one of these names.
_TOP_K = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_topk", "moe_k")


class Skeleton:
    """Building one refuses a model whose blocks no loader would build again.

    Attributes:
        own: The model's class, built from the config to be saved.
        whole: The class that the export names, which can hold ``own`` beside a vision tower.
        config: The config of ``whole``.
        settings: For each block by name, what our loader must change in the one that is built.
    """

    def __init__(self, model: Any, source: Source | None) -> None:
        import transformers

        blocks, self.config = converted_blocks(model), copy.deepcopy(model.config)
        _set_top_k(self.config.get_text_config(), model)
        self.config.dtype = model.dtype
        # FSDP swaps the class for a subclass of its own.
        kind = next(c for c in type(model).__mro__ if "FSDP" not in c.__name__)
        self.is_rebuilt = _needs_only_a_config(kind) and "hf_quantizer" not in vars(model)
        self.own = self.whole = build(kind, self.config, bool(blocks)) if self.is_rebuilt else model
        fresh = converted_blocks(self.own)
        self.settings = {}
        for name, block in blocks.items():
            twin = fresh.get(internals.plain_name(name), block)
            if (count := block._stacked.num_experts) != twin._stacked.num_experts:
                raise ValueError(
                    f"{name} has {count} experts, and the config gives it "
                    f"{twin._stacked.num_experts}, as this family has one count for all layers; "
                    "prune every layer to the same number, or save with torch.save or "
                    "moe_torch.distributed.save_checkpoint"
                )
            settings.check_same_formula(name, block, settings.formula(twin))
            self.settings[name] = settings.differences(block, twin._family.scoring["top_k"])
        self.config.architectures, self._prefixes = [kind.__name__], {}
        if source is not None and source.whole_config is not None:
            text, self.config = self.config, copy.deepcopy(source.whole_config)
            old = self.config.get_text_config()
            part = next(key for key, value in vars(self.config).items() if value is old)
            setattr(self.config, part, text)
            text.architectures, self.config.dtype = None, model.dtype
            self.whole = build(getattr(transformers, self.config.architectures[0]), self.config)
            self._prefixes = dict(zip(_parts(self.own), _parts(self.whole), strict=True))

    def name(self, own: str) -> str:
        """The name in ``whole`` of one of the model's tensors or modules."""
        prefix = next((prefix for prefix in self._prefixes if own.startswith(prefix)), "")
        return self._prefixes.get(prefix, "") + own.removeprefix(prefix)

    def check_tensors(self, shapes: Mapping[str, torch.Size], any_extra: bool) -> None:
        """Require the tensors that loading needs, beside the experts' weights, and no others."""
        expected: dict[str, Tensor] = self.own.state_dict()
        for name, block in converted_blocks(self.own).items():
            for key in block._stacked.storage.tensors(block._stacked):
                expected.pop(f"{name}.experts.{key}", None)
        for key in () if any_extra else (key for key in shapes if key not in expected):
            raise ValueError(
                f"{key} is no tensor of a {type(self.own).__name__} with this config, so loading "
                "would leave it out; remove it, or save with moe_torch.distributed.save_checkpoint"
            )
        tied = self.own.all_tied_weights_keys
        for key, tensor in expected.items() if self.is_rebuilt else ():
            if shapes.get(key, tensor.shape if key in tied else None) != tensor.shape:
                found = f"has shape {tuple(shapes[key])}" if key in shapes else "is missing"
                raise ValueError(
                    f"{key} {found}, but loading would need {tuple(tensor.shape)}; pass the whole "
                    "state_dict, and change model.config to match the model"
                )


def build(kind: Any, config: Any, converts: bool = True) -> Any:
    """A model of this class on the meta device, which has a config of its own."""
    with torch.device("meta"):
        model = private_api.build_model(kind, copy.deepcopy(config))
    if converts:
        convert_blocks(model, {})
    return model


def _set_top_k(config: Any, model: nn.Module) -> None:
    """Write a top-k that all blocks share where the family reads it. The skeleton then tells."""
    found = set()
    for block in converted_blocks(model).values():
        block._link_policy()
        found.add(block._policy.rules.top_k if block._family.follows_top_k else None)
    for name in _TOP_K if len(found) == 1 and None not in found else ():
        if hasattr(config, name) and isinstance(getattr(config, name), int):
            setattr(config, name, *found)


def _needs_only_a_config(kind: Any) -> bool:
    try:
        inspect.signature(kind.__init__).bind(None, None)
    except TypeError:
        return False
    return True


def _parts(model: Any) -> list[str]:
    """The prefixes of a language model's decoder and of its head."""
    names = {module: name for name, module in model.named_modules()}
    return [f"{names[part]}." for part in (model.get_decoder(), model.get_output_embeddings())]
