"""Golden files: a router's decisions, recorded once and compared after every change."""

import json
import math
import os
from pathlib import Path

import torch
from torch import Tensor

from moe_core import checks
from moe_core.testing.subjects import Module, Router, as_function, checked_slots, padded
from moe_core.testing.trial import Violation, show, wide

_FORMAT = "moe_core.golden"
_VERSIONS = (1, 2)  # In the first, each token has k slots.
_DTYPES = ("float64", "float32", "bfloat16", "float16")
_DETAILED_TOKENS = 10


def record_golden(
    fn: Router | torch.nn.Module,
    path: str | os.PathLike[str],
    logits: Tensor,
    k: int | None = None,
    *,
    overwrite: bool = False,
) -> None:
    """Write ``logits[T, E]`` and the result of ``fn(logits, k)`` as JSON, one token a line.

    The file holds the exact logits, with ``"-inf"``, ``"inf"`` and ``"nan"`` as strings. Its
    version is 2 if the tokens have other than k slots:

        {"format": "moe_core.golden", "version": 1, "k": 2, "dtype": "bfloat16", "tokens": [
        {"indices": [0, -1], "weights": [1.0, 0.0], "logits": [0.5, "-inf", "-inf"]}
        ]}

    Args:
        fn: A router, as for ``check_router``.
        path: The file to write.
        logits: Best taken from a real model. Further leading dimensions are flattened.
        k: Experts per token. A ``moe_torch.Router`` has its own.
        overwrite: Replace an existing file.
    """
    checks.checked_logits(logits)
    fn = as_function(fn, logits.device)
    k = _checked_k(fn, logits, k)
    dtype = str(logits.dtype).removeprefix("torch.")
    checks.check_option("logits.dtype", dtype, _DTYPES)
    if logits.numel() == 0:
        raise ValueError(f"logits has shape {tuple(logits.shape)}; expected at least one token")
    path = Path(path)
    if path.exists() and not overwrite:
        raise FileExistsError(f"{path} exists; pass overwrite=True to record it again")
    logits = logits.detach().reshape(-1, logits.shape[-1])
    weights, indices = _decide(fn, logits, k)
    lines = [
        json.dumps({"indices": i, "weights": _portable(w), "logits": _portable(row)})
        for i, w, row in zip(indices.tolist(), weights.tolist(), logits.tolist(), strict=True)
    ]
    version = _VERSIONS[indices.shape[1] != k]
    header = json.dumps({"format": _FORMAT, "version": version, "k": k, "dtype": dtype})
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(path.name + ".partial")
    draft.write_text(header[:-1] + ', "tokens": [\n' + ",\n".join(lines) + "\n]}\n")
    draft.replace(path)


def check_golden(
    fn: Router | torch.nn.Module,
    path: str | os.PathLike[str],
    *,
    device: torch.types.Device = "cpu",
    tolerance: float = 1e-5,
) -> None:
    """Run ``fn`` on the recorded logits, and require the recorded decisions.

    Args:
        fn: A router, as for ``check_router``.
        path: From ``record_golden``. A missing file is an error, and is never written here.
        device: Of the logits.
        tolerance: The change in a weight that passes.

    Raises:
        AssertionError: Lists every token that moved to other experts, whose slots changed order,
            or whose weights changed.

    Example:
        >>> import tempfile
        >>> from moe_core import route
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     record_golden(route, f"{folder}/router.json", torch.randn(16, 8), 2)
        ...     check_golden(route, f"{folder}/router.json")
    """
    __tracebackhide__ = True
    fn = as_function(fn, device)
    checks.check_number("tolerance", tolerance, 0)
    logits, k, *old = _read(Path(path))
    _checked_k(fn, logits, None if isinstance(fn, Module) else k)
    (weights, indices), (old_weights, old_indices) = padded(_decide(fn, logits.to(device), k), old)
    moved = (indices.sort().values != old_indices.sort().values).any(1)
    reordered = (indices != old_indices).any(1) & ~moved
    close = torch.isclose(weights, old_weights, rtol=0, atol=tolerance, equal_nan=True).all(1)
    changed = moved | reordered | ~close
    if not changed.any():
        return
    lines = [f"{int(changed.sum())} of {len(logits)} tokens differ from {path}"]
    for kind, flags in (
        ("moved to other experts", moved),
        ("same experts, in another order", reordered),
        ("same experts, other weights", changed & ~moved & ~reordered),
    ):
        if tokens := flags.nonzero().flatten().tolist():
            lines.append(f"{kind}: tokens {tokens}")
        lines += [
            f"  token {t}: experts {show(old_indices[t])} -> {show(indices[t])}, "
            f"weights {show(old_weights[t])} -> {show(weights[t])}"
            for t in tokens[:_DETAILED_TOKENS]
        ]
    raise AssertionError("\n".join(lines))


def _checked_k(fn: Router, logits: Tensor, k: int | None) -> int:
    if isinstance(fn, Module):
        shape = (*logits.shape[:-1], fn.rules.num_experts)
        checks.check_shape("logits", logits, shape, "one for each of the router's experts")
        return fn.checked_size("k", k, fn.rules.top_k)
    checks.check_int("k", k)
    return k  # type: ignore[return-value]


def _decide(fn: Router, logits: Tensor, k: int) -> tuple[Tensor, Tensor]:
    try:
        weights, indices = checked_slots(fn(logits.clone(), k), logits.shape[:1])
    except Violation as violation:
        raise AssertionError(str(violation)) from None
    return wide(weights), indices


def _portable(values: list[float]) -> list[float | str]:
    """JSON has no infinity and no NaN, so those are strings."""
    return [value if math.isfinite(value) else str(value) for value in values]


def _read(path: Path) -> tuple[Tensor, int, Tensor, Tensor]:
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist; write it with record_golden")
    try:
        data = json.loads(path.read_bytes())
        checks.check_option("format", data["format"], (_FORMAT,))
        checks.check_option("version", data["version"], _VERSIONS)
        checks.check_option("dtype", data["dtype"], _DTYPES)
        logits, weights = (
            torch.tensor([list(map(float, t[key])) for t in data["tokens"]], dtype=torch.float64)
            for key in ("logits", "weights")
        )
        indices = torch.tensor([token["indices"] for token in data["tokens"]])
        checks.check_int("k", data["k"])
        slots = data["k"] if data["version"] == 1 else indices.shape[-1]
        for name, part in (("weights", weights), ("indices", indices)):
            checks.check_shape(name, part, (len(logits), slots), "equally many for each token")
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is not a golden file that this version reads: {error}") from error
    return logits.to(getattr(torch, data["dtype"])), data["k"], weights, indices
