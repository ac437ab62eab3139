"""A folder's ``quantization_config``: what we can read of it, and what we write there."""

import copy
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from moe_torch.hf.folders.files import CONFIG, SCHEME_FILES, read_json

# In a block: all rows, or all columns, of whatever matrix it applies to.
WHOLE = 0
COMPRESSED_TENSORS = "compressed-tensors"
_WAY_OUT = "load the 16-bit model that it was made from, with quantize="

# By format: compressed-tensors' type and bits, and its name for the bytes.
_DESCRIBED = {
    "int8": ("int", 8, "pack-quantized"),
    "fp8": ("float", 8, "float-quantized"),
    "int4": ("int", 4, "pack-quantized"),
    "mxfp4": ("float", 4, "mxfp4-pack-quantized"),
    "nvfp4": ("float", 4, "nvfp4-pack-quantized"),
}
_FP8_TOKENS = {
    "type": "float",
    "num_bits": 8,
    "symmetric": True,
    "strategy": "token",
    "dynamic": True,
}
BITS = {format: bits for format, (_, bits, _) in _DESCRIBED.items()}


class Scheme(NamedTuple):
    format: str
    block: tuple[int, int]  # The outputs and the inputs that share a scale.
    gptq_zero: int | None = None  # GPTQ stores its zero point, in its first version less 1.


_MXFP4, _NVFP4 = Scheme("mxfp4", (1, 32)), Scheme("nvfp4", (1, 16))
_FP8_MATRIX, _FP8_BLOCKS = Scheme("fp8", (WHOLE, WHOLE)), Scheme("fp8", (128, 128))
_MXFP8 = Scheme("fp8", (1, 32))
# ModelOpt's others scale the inputs too, or store their weights in other ways.
_MODELOPT = {
    "FP8": _FP8_MATRIX,
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme("fp8", (1, WHOLE)),
    "FP8_PB_WO": _FP8_BLOCKS,
    "MXFP8": _MXFP8,
    "NVFP4": _NVFP4,
    "W4A16_NVFP4": _NVFP4,
}
# A config has its description under one of these, in itself or in its text model's.
_CONFIG_KEYS = ("quantization_config", "compression_config")


class Description(NamedTuple):
    """How a folder is quantised: what its config says, and its other files that do, by name."""

    in_config: dict[str, Any] | None
    files: dict[str, Any]

    @property
    def settings(self) -> dict[str, Any] | None:
        """The one that counts, with its ``quant_method``."""
        modelopt, gptq = map(self.files.get, SCHEME_FILES)
        if self.in_config is not None and "quant_method" in self.in_config:
            return self.in_config
        if modelopt is not None:
            return {**modelopt.get("quantization", modelopt), "quant_method": "modelopt"}
        if gptq is not None:
            return {"quant_method": "gptq", **gptq}
        return self.in_config and {"quant_method": COMPRESSED_TENSORS, **self.in_config}

    def without(self, modules: Sequence[str]) -> "Description":
        """The same, which also lists these modules as not quantised."""
        in_config, files = copy.deepcopy(self)
        method = str((self.settings or {}).get("quant_method"))
        for each in filter(None, (in_config, *files.values())) if modules else ():
            if method == "gptq":
                skipped = {f"-:{re.escape(name)}$": {} for name in modules}  # type: ignore[var-annotated]
                each["dynamic"] = skipped | (each.get("dynamic") or {})
                continue
            names = ["ignore"] if each is in_config else ["exclude_modules"]
            if method in ("fp8", "mxfp8", "mxfp4"):
                names = ["modules_to_not_convert", "ignored_layers"]
            each = each.get("quantization", each)
            listed = [module for name in names for module in each.get(name) or ()]
            each.update({name: list(dict.fromkeys([*listed, *modules])) for name in names})
        return Description(in_config, files)


def take_description(config: Any, folder: Path) -> Description:
    """Remove a folder's description from its loaded ``config``, and return it."""
    return _description([vars(config), vars(config.get_text_config())], folder)


def stored_description(folder: Path) -> Description:
    config = read_json(folder / CONFIG)
    return _description([config, config.get("text_config") or {}], folder)


def _description(holders: list[dict[str, Any]], folder: Path) -> Description:
    found = [holder.pop(key, None) for key in _CONFIG_KEYS for holder in holders]
    stored = next(filter(None, found), None)
    files = {name: read_json(folder / name) for name in SCHEME_FILES if (folder / name).is_file()}
    return Description(
        stored if stored is None or isinstance(stored, dict) else stored.to_dict(), files
    )


def read_schemes(config: Mapping[str, Any] | None, example: str) -> list[Scheme]:
    """Those that the folder's tensors may have. ``example`` names one of them, for messages."""
    if config is None:
        return []
    method = config.get("quant_method")
    if method == "mxfp4":
        return [_MXFP4]
    if method == "mxfp8":  # Some folders under this name have NVFP4 experts.
        return [_MXFP8, _NVFP4]
    if method == "fp8":  # DeepSeek-V4 has MXFP4 experts under this name.
        if block := config.get("weight_block_size"):
            return [Scheme("fp8", tuple(block)), _MXFP4]
        # AutoFP8 then means one scale a matrix, and transformers blocks. The scales' shapes tell.
        return [_FP8_MATRIX, _FP8_BLOCKS, _MXFP4]
    if str(method).startswith("modelopt"):
        return _read_modelopt(config.get("quantization", config), example)
    if method == "gptq":
        overrides: list[Any] = [{}, *(config.get("dynamic") or {}).values()]
        return [_read_gptq({**config, **override}, example) for override in overrides]
    if method != COMPRESSED_TENSORS:
        raise refusal(example, f"quant_method={method!r}")
    if config.get("transform_config"):
        raise refusal(example, "a transform_config, which rotates the weights")
    if (config.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise refusal(example, "a sparse format")
    groups = (config.get("config_groups") or {}).items()
    return [
        _read_group(name, group, example)
        for name, group in groups
        if not isinstance(group, Mapping) or group.get("weights")
    ]


def _read_modelopt(config: Mapping[str, Any], example: str) -> list[Scheme]:
    is_mixed = config.get("quant_algo") == "MIXED_PRECISION"
    layers = (config.get("quantized_layers") or {}).values() if is_mixed else [config]
    algorithms = dict.fromkeys(layer.get("quant_algo") for layer in layers)
    for algorithm in (each for each in algorithms if each and each not in _MODELOPT):
        raise refusal(example, f"ModelOpt's quant_algo={algorithm!r}")
    # A folder in which only the cache is quantised has no algorithm.
    return [_MODELOPT[algorithm] for algorithm in algorithms if algorithm]


def _read_gptq(config: Mapping[str, Any], example: str) -> Scheme:
    bits, layout = config.get("bits"), config.get("checkpoint_format") or config.get("format")
    if not config.get("sym", True):
        raise refusal(example, "asymmetric GPTQ weights")
    if bits not in (4, 8) or layout not in (None, "gptq", "gptq_v2"):
        raise refusal(example, f"{bits}-bit GPTQ weights in the format {layout or 'gptq'!r}")
    # desc_act need not move a group, as with static_groups, so each weight's g_idx decides.
    block = 1, max(config.get("group_size", -1), WHOLE)
    return Scheme(f"int{bits}", block, (1 << (bits - 1)) - (layout != "gptq_v2"))


def _read_group(name: str, group: Any, example: str) -> Scheme:
    if not isinstance(group, Mapping):
        raise refusal(example, f"the preset {name!r}, in place of a description")
    weights = group["weights"]
    if not weights.get("symmetric", True):
        raise refusal(example, f"asymmetric weights (config group {name!r})")
    if weights.get("actorder") in (True, "group", "dynamic"):
        raise refusal(example, f"activation-ordered groups (config group {name!r})")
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
        raise refusal(example, f"{kind[1]}-bit {kind[0]} weights by {strategy} (group {name!r})")
    return Scheme(format, tuple(blocks[strategy]))


def refusal(example: str, what: str) -> ValueError:
    return ValueError(
        f"cannot read {example}: the checkpoint has {what}, and we read symmetric int8, fp8, int4, "
        f"MXFP4 and NVFP4; {_WAY_OUT}"
    )


def compressed_tensors_config(
    targets: Mapping[Scheme, list[str]], ignore: list[str]
) -> dict[str, Any]:
    """For the modules that each scheme's patterns match."""
    groups = {
        f"group_{number}": {
            "targets": [f"re:{pattern}" for pattern in patterns],
            "weights": _weight_arguments(scheme),
            "format": _DESCRIBED[scheme.format][2],
            # vLLM has no kernel for experts whose weights alone are in FP8.
            **({"input_activations": _FP8_TOKENS} if scheme.format == "fp8" else {}),
        }
        for number, (scheme, patterns) in enumerate(targets.items())
    }
    formats = {_DESCRIBED[scheme.format][2] for scheme in targets}
    return {
        "quant_method": COMPRESSED_TENSORS,
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": groups,
        "ignore": ignore,
    }


def _weight_arguments(scheme: Scheme) -> dict[str, Any]:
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
