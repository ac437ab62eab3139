"""A folder's ``quantization_config``: what we can read of it, and what we write there."""

from collections.abc import Mapping
from typing import Any, NamedTuple

# In a block: all rows, or all columns, of whatever matrix it applies to.
WHOLE = 0
COMPRESSED_TENSORS = "compressed-tensors"
_WAY_OUT = "load it with transformers, which expands it, and save that; then pass quantize="

# By format: compressed-tensors' type and bits, and its name for the bytes.
_DESCRIBED = {
    "int8": ("int", 8, "pack-quantized"),
    "fp8": ("float", 8, "float-quantized"),
    "int4": ("int", 4, "pack-quantized"),
    "mxfp4": ("float", 4, "mxfp4-pack-quantized"),
    "nvfp4": ("float", 4, "nvfp4-pack-quantized"),
}
BITS = {format: bits for format, (_, bits, _) in _DESCRIBED.items()}


class Scheme(NamedTuple):
    format: str
    block: tuple[int, int]  # The outputs and the inputs that share a scale.


_MXFP4, _NVFP4 = Scheme("mxfp4", (1, 32)), Scheme("nvfp4", (1, 16))


def read_schemes(config: Mapping[str, Any] | None, example: str) -> list[Scheme]:
    """Those that the folder's tensors may have. ``example`` names one of them, for messages."""
    if config is None:
        return []
    method = config.get("quant_method")
    if method == "mxfp4":
        return [_MXFP4]
    if method == "fp8":  # DeepSeek-V4 has MXFP4 experts under this name.
        rows, columns = config.get("weight_block_size", (128, 128)) or (WHOLE, WHOLE)
        return [Scheme("fp8", (rows, columns)), _MXFP4]
    if method != COMPRESSED_TENSORS:
        raise _refusal(example, f"quant_method={method!r}")
    if config.get("transform_config"):
        raise _refusal(example, "a transform_config, which rotates the weights")
    if (config.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise _refusal(example, "a sparse format")
    groups = (config.get("config_groups") or {}).items()
    return [
        _read_group(name, group, example)
        for name, group in groups
        if not isinstance(group, Mapping) or group.get("weights")
    ]


def _read_group(name: str, group: Any, example: str) -> Scheme:
    if not isinstance(group, Mapping):
        raise _refusal(example, f"the preset {name!r}, in place of a description")
    weights = group["weights"]
    if not weights.get("symmetric", True):
        raise _refusal(example, f"asymmetric weights (config group {name!r})")
    if weights.get("actorder") in (True, "group", "dynamic"):
        raise _refusal(example, f"activation-ordered groups (config group {name!r})")
    kind, size = (weights.get("type", "int"), weights.get("num_bits", 8)), weights.get("group_size")
    if kind == ("float", 4) and size in (16, 32):
        return _NVFP4 if size == 16 else _MXFP4
    format = next((f for f in ("int8", "fp8", "int4") if _DESCRIBED[f][:2] == kind), None)
    strategy = weights.get("strategy") or ("tensor" if size is None else "group")
    blocks = {
        "tensor": (WHOLE, WHOLE),
        "channel": (1, WHOLE),
        "group": (1, max(size or 0, WHOLE)),
        "block": weights.get("block_structure"),
    }
    if format is None or blocks.get(strategy) is None:
        raise _refusal(example, f"{kind[1]}-bit {kind[0]} weights by {strategy} (group {name!r})")
    return Scheme(format, tuple(blocks[strategy]))


def _refusal(example: str, what: str) -> ValueError:
    return ValueError(
        f"cannot read {example}: the checkpoint has {what}, and we read symmetric int8, fp8, int4, "
        f"MXFP4 and NVFP4; {_WAY_OUT}"
    )


def compressed_tensors_config(targets: Mapping[Scheme, list[str]]) -> dict[str, Any]:
    """For the modules that each scheme's patterns match."""
    groups = {
        f"group_{number}": {
            "targets": [f"re:{pattern}" for pattern in patterns],
            "weights": _describe(scheme),
            "format": _DESCRIBED[scheme.format][2],
        }
        for number, (scheme, patterns) in enumerate(targets.items())
    }
    formats = {_DESCRIBED[scheme.format][2] for scheme in targets}
    return {
        "quant_method": COMPRESSED_TENSORS,
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": groups,
        "ignore": [],
    }


def _describe(scheme: Scheme) -> dict[str, Any]:
    (kind, bits, _), (rows, columns) = _DESCRIBED[scheme.format], scheme.block
    weights: dict[str, Any] = {"type": kind, "num_bits": bits, "symmetric": True, "dynamic": False}
    if rows > 1:
        return weights | {"strategy": "block", "block_structure": [rows, columns]}
    if columns == WHOLE:
        return weights | {"strategy": "channel"}
    if scheme == _NVFP4:
        weights |= {"strategy": "tensor_group", "scale_dtype": "torch.float8_e4m3fn"}
    elif scheme == _MXFP4:
        weights["scale_dtype"] = "torch.uint8"
    return {"strategy": "group", **weights, "group_size": columns}
