"""One weight as its publisher stores it: the tensors, their check, and their bytes as ours."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from moe_torch.formats import int4, mxfp4
from moe_torch.formats.elements import E4M3, Matrix
from moe_torch.formats.packed import FORMATS, check_finite, unpack
from moe_torch.formats.scratch import Scratch
from moe_torch.hf.folders.files import Entry
from moe_torch.hf.folders.schemes import BITS, Scheme, refusal

# What each suffix of a weight's key holds.
_ROLES = {
    "packed": "data",
    "blocks": "data",
    "scale": "scale",
    "scales": "scale",
    "scale_inv": "scale",
    "global_scale": "global_scale",
    "scale_2": "global_factor",  # ModelOpt multiplies by it, where compressed-tensors divides.
    "weight_scale": "scale",  # These two follow the name of a stack in ModelOpt's folders.
    "weight_scale_2": "global_factor",
    "shape": "shape",
    "zero_point": "zero_point",
    "g_idx": "g_idx",
}
_SUFFIXED = re.compile(rf"(.*\.weight|.*experts\.\w*_proj)_({'|'.join(_ROLES)})")
_GPTQ_ROLES = {"qweight": "data", "scales": "scale", "qzeros": "gptq_zeros", "g_idx": "g_idx"}
_SIBLING = re.compile(r"(.*)\.(?:scale|qscale_weight)")  # DeepSeek-V4's and Mistral's names.
_FLOATS = ("F64", "F32", "F16", "BF16")
_EXPONENTS = ("U8", "F8_E8M0")
# By format: the dtypes of its data with the values in each element, and the dtypes of its scale.
_STORED = {
    "int8": ({"I8": 1, "I32": 4}, _FLOATS),
    "fp8": ({"F8_E4M3": 1}, _FLOATS + _EXPONENTS),
    "int4": ({"I32": 8}, _FLOATS),
    "mxfp4": ({"U8": 2, "I8": 2}, _EXPONENTS),
    "nvfp4": ({"U8": 2}, ("F8_E4M3",)),
}


class Weight(NamedTuple):
    """A checked weight ``[*leading, N, K]``, whose ``scheme`` is None if it is dense."""

    keys: dict[str, str]  # By role.
    shape: tuple[int, ...]
    scheme: Scheme | None
    is_transposed: bool = False  # GPTQ, and ModelOpt in a stack, store the inputs first.

    @property
    def name(self) -> str:
        return self.keys["data"]


def group_keys(entries: Mapping[str, Entry]) -> dict[str, dict[str, str]]:
    """For each key that a dense checkpoint would have, those that stand for it, by role."""
    groups: dict[str, dict[str, str]] = {}
    for key in entries:
        name, role = key, "data"
        if match := _SUFFIXED.fullmatch(key):
            name, role = match[1], _ROLES[match[2]]
        elif (leaf := key.rpartition("."))[2] in _GPTQ_ROLES and f"{leaf[0]}.qweight" in entries:
            name, role = f"{leaf[0]}.weight", _GPTQ_ROLES[leaf[2]]
        elif match := _SIBLING.fullmatch(key):
            sibling = entries.get(weight := f"{match[1]}.weight")
            if sibling is not None and sibling.dtype not in _FLOATS:
                name, role = weight, "scale"
        groups.setdefault(name, {})[role] = key
    return groups


def is_quantized(keys: Mapping[str, str], entries: Mapping[str, Entry]) -> bool:
    if set(keys) != {"data"}:
        return True
    name, dtype = keys["data"], entries[keys["data"]].dtype
    is_small = dtype.startswith("F8") or (dtype == "I8" and name.endswith("weight"))
    return is_small or name.endswith(".qweight") or _SUFFIXED.fullmatch(name) is not None


def check_weight(
    keys: dict[str, str],
    entries: Mapping[str, Entry],
    schemes: Sequence[Scheme],
    shape: tuple[int, ...] | None,
) -> Weight:
    """From the headers alone. Without a ``shape``, the data's own is taken."""
    if "data" not in keys:
        raise ValueError(f"the checkpoint has {next(iter(keys.values()))}, but not its weight")
    name, data = keys["data"], entries[keys["data"]]
    if not is_quantized(keys, entries):
        if data.dtype not in _FLOATS or shape not in (None, data.shape):
            raise ValueError(f"{name} is {data.dtype}{list(data.shape)}; expected floats {shape}")
        return Weight(keys, data.shape, None)
    if "scale" not in keys:
        raise ValueError(f"{name} is quantised ({data.dtype}), but the checkpoint lacks its scale")
    scale, expected = entries[keys["scale"]], []
    stored, scales = data.shape, scale.shape
    if name.endswith("_blocks"):
        stored = (*stored[:-2], math.prod(stored[-2:]))
    is_gptq = name.endswith(".qweight")
    is_transposed = is_gptq or keys["scale"].endswith("_proj_weight_scale")
    if is_transposed:
        stored, scales = ((*sizes[:-2], *sizes[:-3:-1]) for sizes in (stored, scales))
    for scheme in (each for each in schemes if is_gptq == (each.gptq_zero is not None)):
        widths, scale_dtypes = _STORED[scheme.format]
        if data.dtype not in widths or len(stored) < 2:
            continue
        whole = shape or (*stored[:-1], stored[-1] * widths[data.dtype])
        if stored != (*whole[:-1], -(-whole[-1] // widths[data.dtype])):
            continue
        block = scheme.block[0] or whole[-2], scheme.block[1] or whole[-1]
        grid = (*whole[:-2], -(-whole[-2] // block[0]), -(-whole[-1] // block[1]))
        # A stack can have one scale for all of its matrices.
        is_shared = math.prod(scales) == math.prod(grid[-2:]) == 1
        if scale.dtype in scale_dtypes and (is_shared or _squeezed(scales) == _squeezed(grid)):
            _check_global_scale(keys, entries, scheme, whole)
            # One scale for a matrix is read as one for each row, so that two can be joined.
            own = scheme._replace(block=(scheme.block[0] or 1, block[1]))
            return Weight(keys, whole, own, is_transposed)
        expected.append(f"{scale_dtypes[-1]}{list(grid)} for {scheme.format}")
    if expected:
        raise ValueError(
            f"{keys['scale']} is {scale.dtype}{list(scale.shape)}; expected {' or '.join(expected)}"
        )
    if not schemes:
        raise ValueError(
            f"{name} is quantised ({data.dtype}), but the folder does not say how; put back the "
            "quantization_config of its config.json, or its hf_quant_config.json"
        )
    raise ValueError(
        f"{name} is {data.dtype}{list(data.shape)}, which is not {shape or 'a matrix'} in any "
        f"format that the checkpoint's quantization_config names: {[s.format for s in schemes]}"
    )


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


def _check_global_scale(
    keys: Mapping[str, str], entries: Mapping[str, Entry], scheme: Scheme, shape: tuple[int, ...]
) -> None:
    key = keys.get("global_scale") or keys.get("global_factor")
    found = 0 if key is None else math.prod(entries[key].shape)
    wanted = math.prod(shape[:-2]) if scheme.format == "nvfp4" else 0
    if found not in (wanted, min(wanted, 1)):
        raise ValueError(
            f"{keys['data']} is {scheme.format}, which needs {wanted} global scales, but the "
            f"checkpoint has {found}"
        )


class Rows(NamedTuple):
    """A matrix in the order of a file, so that two of them can be put one above the other."""

    data: Tensor  # uint8 [N, K or K / 2], perhaps with padding
    scale: Tensor  # [blocks down, blocks across], of the dtype that a ``Matrix`` has
    global_scale: Tensor | None


def read_rows(
    weight: Weight, scheme: Scheme, tensors: Mapping[str, Tensor], index: int | None = None
) -> Rows:
    """Views where they can be, with the values checked. ``index`` picks from a stacked weight."""
    own = {role: tensors[key] for role, key in weight.keys.items() if role != "shape"}
    _check_symmetric(weight, scheme, own)
    rows, columns = weight.shape[-2:]
    across = -(-columns // scheme.block[1])
    data, scale = own["data"] if index is None else own["data"][index], own["scale"]
    if weight.is_transposed:
        data, scale = data.T.contiguous(), scale.mT if scale.dim() > 1 else scale
    count = math.prod(weight.shape[:-2])
    scale = (scale.reshape(1).expand(count) if scale.numel() == 1 else scale).reshape(
        count, -1, across
    )
    scale = scale[index or 0].expand(-(-rows // scheme.block[0]), -1)
    global_scale = own.get("global_scale", own.get("global_factor"))
    if global_scale is not None:
        global_scale = global_scale.reshape(-1, 1).expand(count, 1)[index or 0].float()
        global_scale = global_scale.reciprocal() if "global_factor" in own else global_scale
    if scale.element_size() == 1:
        scale = scale.view(torch.uint8)
    is_offset = scheme.format == "int8" and data.dtype == torch.int32  # Each value plus 128.
    data = data.view(torch.uint8).view(rows, -1)
    data = data[:, :columns] ^ 0x80 if is_offset else data
    if scheme.format == "fp8":
        scale = mxfp4.powers(scale) if scale.dtype == torch.uint8 else scale
        if bool((data | 0x80).amax() == 0xFF):
            raise ValueError(f"{weight.name} holds NaN")
    factors = FORMATS[scheme.format].factors(Matrix(data, scale, global_scale))
    check_finite(weight.keys["scale"], factors)
    return Rows(data, scale, global_scale)


def _check_symmetric(weight: Weight, scheme: Scheme, own: Mapping[str, Tensor]) -> None:
    """Whatever the config says. Old symmetric checkpoints hold these too, with no effect."""
    if "zero_point" in own and own["zero_point"].float().any():
        raise refusal(weight.keys["zero_point"], "asymmetric weights")
    if "gptq_zeros" in own:
        zeros = (scheme.gptq_zero or 0) * (0x11 if scheme.format == "int4" else 1)
        if (own["gptq_zeros"].view(torch.uint8) != zeros).any():
            raise refusal(weight.keys["gptq_zeros"], "asymmetric weights")
    if (order := own.get("g_idx")) is not None:
        in_order = torch.arange(weight.shape[-1], device=order.device) // scheme.block[1]
        if (order != in_order).any() and (order != -1).any():
            raise refusal(weight.keys["g_idx"], "activation-ordered groups")


def stored_data(weight: Weight, format: str, data: Tensor, like: Tensor) -> Tensor:
    """The reverse of ``read_rows`` for ``data[..., N, bytes]``, laid out as ``like`` is."""
    data = data ^ 0x80 if format == "int8" and like.dtype == torch.int32 else data
    data = functional.pad(data, (0, -data.shape[-1] % like.element_size())).view(like.dtype)
    return (data.mT if weight.is_transposed else data).reshape(like.shape)


def to_matrix(rows: Rows, format: str) -> Matrix:
    data, scale, global_scale = rows
    if format == "int4":
        return Matrix(int4.from_rows(data), scale.T)
    groups = scale.shape[1] if format in ("mxfp4", "nvfp4") else 1
    return Matrix(data.unflatten(1, (groups, -1)), scale, global_scale)


def to_rows(matrix: Matrix, format: str) -> Rows:
    if format == "int4":
        return Rows(int4.to_rows(matrix.values), matrix.scale.T, None)
    return Rows(matrix.values.flatten(1), matrix.scale, matrix.global_scale)


def expand(weight: Weight, tensors: Mapping[str, Tensor], dtype: torch.dtype) -> Tensor:
    """The dense weight, whose last blocks may be ragged."""
    if (scheme := weight.scheme) is None:
        return tensors[weight.name]
    (rows, columns), block = weight.shape[-2:], scheme.block
    dense = torch.empty(weight.shape, dtype=dtype, device="cpu")
    for index, out in enumerate(dense.view(-1, rows, columns)):
        data, scale, whole = read_rows(weight, scheme, tensors, index if dense.dim() > 2 else None)
        # Pad to whole blocks, and to whole tiles of int4.
        height = rows + -rows % math.lcm(block[0], int4.TILE)
        width = -(-scale.shape[1] * block[1] * BITS[scheme.format] // 8)
        data = functional.pad(data, (0, width - data.shape[1], 0, height - rows))
        scale = functional.pad(scale, (0, 0, 0, height // block[0] - len(scale)))
        matrix = to_matrix(Rows(data, scale, whole), scheme.format)
        out.copy_(unpack(matrix, scheme.format, dtype, Scratch(out.device))[:rows, :columns])
    return dense


def tensors_of(name: str, rows: Rows, format: str, scale_suffix: str) -> dict[str, Tensor]:
    """What compressed-tensors stores for the weight ``name``, or with ``_scale_inv``, DeepSeek."""
    data, scale, global_scale = rows
    scale = scale.view(E4M3) if format == "nvfp4" else scale
    tensors = {name + scale_suffix: scale}
    if global_scale is not None:
        tensors[f"{name}_global_scale"] = global_scale
    if format == "fp8":
        return tensors | {name: data.view(E4M3)}
    if format in ("int8", "int4"):
        columns = data.shape[1] * 8 // BITS[format]
        tensors[f"{name}_shape"] = torch.tensor([len(data), columns], device="cpu")
        data = data ^ 0x80 if format == "int8" else data
        data = functional.pad(data, (0, -data.shape[1] % 4)).view(torch.int32)
    return tensors | {f"{name}_packed": data}
