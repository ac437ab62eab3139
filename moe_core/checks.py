"""Argument checks, whose errors name the argument, its value and what was expected."""

import math
import numbers
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

INDEX_DTYPES = (torch.int64, torch.int32, torch.int16, torch.int8)


def is_readable(tensor: Tensor) -> bool:
    """Whether Python can read the values for free: eager mode, on a CPU, outside ``torch.func``."""
    return (
        tensor.is_cpu
        and not torch.compiler.is_compiling()
        and type(tensor) in (Tensor, torch.nn.Parameter)
        and torch.func.debug_unwrap(tensor, recurse=False) is tensor
    )


def in_transform(tensor: Tensor) -> bool:
    """Whether ``tensor`` may belong to a ``torch.func`` transform."""
    if not torch.compiler.is_compiling():
        return torch.func.debug_unwrap(tensor, recurse=False) is not tensor
    from moe_core import transforms

    running: bool = transforms.in_transform()
    return running


def is_surely_false(flags: Tensor) -> bool:
    """Whether Python can see for free that no flag is set."""
    return is_readable(flags) and not flags.any()


def is_known(condition: bool) -> bool:
    """A condition on sizes; False where a compiled graph has them from values, and cannot tell."""
    if not torch.compiler.is_compiling():
        return bool(condition)
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    return guard_or_false(condition)


@contextmanager
def named_as(**names: str) -> Iterator[None]:
    """Make errors about an inner call's arguments use the names that the caller wrote."""
    try:
        yield
    except (TypeError, ValueError) as error:
        # An argument is named first in a message, or before its value.
        inner = "|".join(names)
        pattern = rf"^(?:{inner})\b|\b(?:{inner})(?==)"
        error.args = (re.sub(pattern, lambda match: names[match[0]], str(error)),)
        raise


def check_int(name: str, value: object, minimum: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, (int, torch.SymInt, numbers.Integral)):
        raise TypeError(f"{name} must be an int, got {value!r}")
    if value < minimum:
        raise ValueError(f"{name}={value} must be at least {minimum}")


def check_number(
    name: str, value: object, low: float = -math.inf, high: float = math.inf, *, above: bool = False
) -> None:
    """Require a finite number in ``[low, high)``, or in ``(low, high)`` with ``above``."""
    if isinstance(value, bool) or not isinstance(value, (int, float, numbers.Real)):
        raise TypeError(f"{name} must be a number, got {value!r}")
    number: float = value  # type: ignore[assignment]
    above = above or low == -math.inf
    if not ((number > low if above else number >= low) and number < high):
        raise ValueError(f"{name}={value} must lie in {'(' if above else '['}{low}, {high})")


def check_option(name: str, value: object, options: Collection[object]) -> None:
    if value not in tuple(options):
        raise ValueError(f"{name}={value!r} is not one of {', '.join(map(repr, options))}")


def check_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")


def check_floating(name: str, value: Tensor, min_dims: int = 1) -> None:
    check_tensor(name, value)
    if not value.is_floating_point():
        raise TypeError(f"{name} has dtype {value.dtype}; expected a floating-point dtype")
    if value.dim() < min_dims:
        raise ValueError(
            f"{name} has shape {tuple(value.shape)}; expected at least {min_dims} dimension(s)"
        )


def check_integer(name: str, value: Tensor) -> None:
    check_tensor(name, value)
    if value.dtype not in INDEX_DTYPES:
        raise TypeError(f"{name} has dtype {value.dtype}; expected a signed integer dtype")
    if value.dim() == 0:
        raise ValueError(f"{name} has shape (); expected at least 1 dimension")


def check_shape(name: str, value: Tensor, shape: Sequence[int], meaning: str) -> None:
    check_tensor(name, value)
    check_size(name, value.shape, shape, meaning)


def check_size(name: str, size: Sequence[int], shape: Sequence[int], meaning: str) -> None:
    if tuple(size) != tuple(shape):
        raise ValueError(f"{name} has shape {tuple(size)}; expected {tuple(shape)}, {meaning}")


def check_device(name: str, value: Tensor, other_name: str, other: Tensor) -> None:
    if value.device != other.device:
        raise ValueError(
            f"{name} is on {value.device} but {other_name} is on {other.device}; "
            "move them to one device"
        )


def check_counts(name: str, counts: Tensor) -> None:
    """Require ``[experts]`` loads, whole or averaged, none of them negative."""
    check_tensor(name, counts)
    if counts.dim() != 1 or counts.shape[0] == 0:
        raise ValueError(f"{name} has shape {tuple(counts.shape)}; expected [experts]")
    if counts.dtype == torch.bool or counts.is_complex():
        raise TypeError(f"{name} has dtype {counts.dtype}; expected integers or floats")
    if is_readable(counts):
        for value in (end.item() for end in counts.aminmax()):
            if not 0 <= value < math.inf:
                raise ValueError(f"{name} holds {value}; expected finite counts of 0 or more")


def checked_logits(logits: Tensor) -> Tensor:
    """Return ``[..., experts]`` logits in at least fp32."""
    check_floating("logits", logits)
    if logits.shape[-1] == 0:
        raise ValueError(f"logits has shape {tuple(logits.shape)}; expected at least one expert")
    return logits if logits.dtype == torch.float64 else logits.float()


def checked_mask(mask: Tensor, name: str, tokens: Tensor) -> Tensor:
    """Return the mask of ``tokens[..., features]`` as a bool tensor."""
    check_shape("mask", mask, tokens.shape[:-1], f"one entry for each token of {name}")
    check_device("mask", mask, name, tokens)
    if mask.dtype == torch.bool:
        return mask
    # An additive attention mask (0 and -inf) would otherwise be read the wrong way round.
    if is_readable(mask) and (wild := mask[(mask != 0) & (mask != 1)]).numel():
        raise ValueError(f"mask holds {wild[0].item()}; expected 1 for a real token, 0 for padding")
    return mask != 0


def checked_indices(indices: Tensor, num_experts: int, name: str = "indices") -> Tensor:
    """Return int64 indices in ``-1..num_experts - 1``; where unreadable, a wild one becomes -1."""
    check_int("num_experts", num_experts)
    check_integer(name, indices)
    indices = indices.long()
    if not is_readable(indices):
        return indices.masked_fill((indices < 0) | (indices >= num_experts), -1)
    if indices.numel():
        low, high = map(int, indices.aminmax())
        if low < -1 or high >= num_experts:
            raise ValueError(
                f"{name} holds {low if low < -1 else high}; "
                f"expected 0..{num_experts - 1}, or -1 for an empty slot"
            )
    return indices


def check_sequence_ids(sequence_ids: Tensor, name: str, tokens: Tensor) -> None:
    """Require an integer for each token of ``tokens[..., sequence, features]``."""
    check_integer("sequence_ids", sequence_ids)
    meaning = f"one entry for each token of {name}"
    check_shape("sequence_ids", sequence_ids, tokens.shape[:-1], meaning)
    check_device("sequence_ids", sequence_ids, name, tokens)


def check_routing(routing: tuple[Tensor, Tensor]) -> None:
    """Require a ``(weights, indices)`` pair that belongs together."""
    if not isinstance(routing, tuple) or len(routing) != 2:
        raise TypeError(
            f"routing must be a Routing(weights, indices), got {type(routing).__name__}"
        )
    weights, indices = routing
    check_floating("routing.weights", weights)
    check_integer("routing.indices", indices)
    check_shape("routing.weights", weights, indices.shape, "the shape of routing.indices")
    check_device("routing.weights", weights, "routing.indices", indices)


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which scores and sums are computed."""
    return torch.float64 if dtype == torch.float64 else torch.float32
