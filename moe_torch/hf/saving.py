"""Files of tensors, and refusing to save what stock transformers would then run differently."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from moe_torch.hf.block import ConvertedBlock

_VERSION_KEY, _VERSION = "moe_torch_format", 1
_SAVE_ANYWAY = "pass allow_stock_mismatch=True to save it all the same"


class GuardedSave:
    """Takes the place of ``save_pretrained`` on one converted model."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model

    def __call__(self, *args: Any, allow_stock_mismatch: bool = False, **kwargs: Any) -> Any:
        if not allow_stock_mismatch:
            for name, block in _blocks(self.model):
                if block._stacked.adapter is not None:
                    raise ValueError(
                        f"{name} has LoRA adapters, which stock transformers would ignore; call "
                        "moe_torch.merge_lora(model) first, or moe_torch.hf.save_lora(model, path)"
                    )
            check_stock_routing(self.model, with_buffers=True)
        return type(self.model).save_pretrained(self.model, *args, **kwargs)  # type: ignore[attr-defined]


def check_stock_routing(
    model: nn.Module, *, with_buffers: bool, way_out: str = _SAVE_ANYWAY
) -> None:
    """Raise if stock transformers would route differently, given the saved buffers or not."""
    for name, block in _blocks(model):
        rules = block._policy.rules
        lost = rules.bias_rate is not None and (block._has_foreign_bias or not with_buffers)
        causes = {
            "a balancing bias": lost,
            "capacity_factor_eval": rules.capacity_factor_eval is not None,
            "policy='expert_choice'": rules.policy == "expert_choice",
        }
        for cause in (cause for cause, present in causes.items() if present):
            raise ValueError(
                f"{name} has {cause}, so stock transformers would load what is saved and then "
                f"route differently; {way_out}"
            )


def write_tensors(file: Path, tensors: Mapping[str, Tensor]) -> None:
    """Replace ``file`` only once the new one is whole."""
    from safetensors.torch import save_file

    file.parent.mkdir(parents=True, exist_ok=True)
    partial = file.with_name(f"{file.name}.partial")
    dense = {key: tensor.detach().cpu().contiguous() for key, tensor in tensors.items()}
    save_file(dense, partial, {"format": "pt", _VERSION_KEY: str(_VERSION)})
    partial.replace(file)


def read_tensors(file: Path) -> dict[str, Tensor]:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(file, "pt") as stored:
            version = int((stored.metadata() or {}).get(_VERSION_KEY, _VERSION))
            tensors = {key: stored.get_tensor(key) for key in stored.keys()}  # noqa: SIM118
    except (OSError, SafetensorError) as error:
        raise ValueError(f"{file} is not a whole safetensors file: {error}") from error
    if version > _VERSION:
        raise ValueError(
            f"{file} has format version {version}, and this release reads up to {_VERSION}; "
            "upgrade moe-torch"
        )
    return tensors


def _blocks(model: nn.Module) -> list[tuple[str, ConvertedBlock]]:
    return [(n, m) for n, m in model.named_modules() if isinstance(m, ConvertedBlock)]
