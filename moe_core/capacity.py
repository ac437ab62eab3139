"""How many slots an expert may fill, and which ones overflow."""

from typing import overload

import numpy as np
import torch
from torch import Tensor

from moe_core import checks
from moe_core.barrier import barrier
from moe_core.noise import random_like
from moe_core.permutation import sort_by_expert
from moe_core.ranking import ranked_positions
from moe_core.routing import Routing

PRIORITIES = ("position", "weight", "random")

# Token counts up to this are exact, and their products with a share stay inside int64.
_MAX_TOKENS = 2**31


@overload
def expert_capacity(
    num_tokens: int,
    num_experts: int,
    k: int,
    factor: float,
    *,
    min_capacity: int = 0,
    multiple_of: int = 1,
) -> int: ...
@overload
def expert_capacity(
    num_tokens: Tensor,
    num_experts: int,
    k: int,
    factor: float,
    *,
    min_capacity: int = 0,
    multiple_of: int = 1,
) -> Tensor: ...
def expert_capacity(
    num_tokens: int | Tensor,
    num_experts: int,
    k: int,
    factor: float,
    *,
    min_capacity: int = 0,
    multiple_of: int = 1,
) -> int | Tensor:
    """``ceil(k * factor * num_tokens / num_experts)``, and at most ``num_tokens``.

    The result is exact for the factor as written in decimal, up to ``2 ** 31`` tokens.

    Args:
        num_tokens: An int, or a 0-d tensor such as ``mask.sum()``, which gives a tensor.
        num_experts: Experts in the layer.
        k: Experts per token.
        factor: Room relative to an even load.
        min_capacity: The result is then raised to this,
        multiple_of: and to a multiple of this.

    Example:
        >>> expert_capacity(100, 2, 1, 1.1)
        55

    Reference: Lepikhin et al., GShard, 2020.
    """
    check_capacity(num_tokens, "num_tokens")
    checks.check_int("num_experts", num_experts)
    checks.check_int("k", k)
    if k > num_experts:
        raise ValueError(f"k={k} is more than num_experts={num_experts}")
    checks.check_number("factor", factor, 0, above=True)
    checks.check_int("min_capacity", min_capacity, 0)
    checks.check_int("multiple_of", multiple_of)
    capacity = capacity_of(num_tokens, token_share(num_experts, k, factor), min_capacity)
    return (capacity + multiple_of - 1) // multiple_of * multiple_of


def apply_capacity(
    routing: Routing,
    num_experts: int,
    capacity: int | Tensor,
    *,
    priority: str = "position",
    generator: torch.Generator | None = None,
) -> Routing:
    """Empty the slots that overflow their expert. The others keep their place and weight.

    Args:
        routing: ``[..., k]``; all leading dimensions form one batch.
        num_experts: Experts in the layer.
        capacity: Slots per expert, an int or a 0-d tensor.
        priority: Who stays. ``"position"``: all first choices before any second choice, earlier
            tokens first. ``"weight"``: the heaviest, ties by position. ``"random"``.
        generator: The source of randomness. Default: torch's own.

    Example:
        >>> crowded = Routing(torch.tensor([[0.6], [0.9]]), torch.tensor([[0], [0]]))
        >>> apply_capacity(crowded, 2, 1, priority="weight").indices
        tensor([[-1],
                [ 0]])
    """
    checks.check_routing(routing)
    check_capacity(capacity)
    checks.check_option("priority", priority, PRIORITIES)
    weights = routing[0].to(checks.wide_dtype(routing[0].dtype))
    indices = checks.checked_indices(routing[1], num_experts, "routing.indices")

    by_choice = indices.movedim(-1, 0)
    experts = by_choice.flatten()
    if priority == "position":
        place = _place_in_line(experts, num_experts)
    else:
        merit = weights.detach().movedim(-1, 0).flatten()
        if priority == "random":
            merit = random_like(merit, generator)
        line = ranked_positions(merit)
        in_line = _place_in_line(experts[line], num_experts)
        place = barrier(torch.empty_like(line).scatter(0, line, in_line))
    empty = (indices < 0) | (place >= capacity).reshape(by_choice.shape).movedim(0, -1)
    return Routing(weights.masked_fill(empty, 0), indices.masked_fill(empty, -1))


def check_capacity(capacity: int | Tensor, name: str = "capacity") -> None:
    """Require a count of tokens: an int, or a 0-d integer tensor, that is not negative."""
    if not isinstance(capacity, Tensor):
        checks.check_int(name, capacity, 0)
        return
    checks.check_shape(name, capacity, (), "a single number")
    checks.check_integer(name, capacity[None])
    checks.check_counts(name, capacity[None])


def token_share(num_experts: int, k: int, factor: float) -> tuple[int, int]:
    """``min(k * factor / num_experts, 1)`` as a numerator and a denominator."""
    if torch.compiler.is_compiling():
        # Slow to import. The digits need real numbers, so other values compile again.
        from torch.fx.experimental.symbolic_shapes import guard_scalar

        num_experts, k = int(guard_scalar(num_experts)), int(guard_scalar(k))
        factor = guard_scalar(factor)
    # By hand, as torch.compile cannot trace the fractions module.
    number, _, divisor = str(factor).partition("/")
    mantissa, _, exponent = number.partition("e")
    whole, _, decimals = mantissa.partition(".")
    shift = int(exponent or "0") - len(decimals)
    top = int(whole + decimals) * int(k) * 10 ** max(shift, 0)
    bottom = int(divisor or "1") * int(num_experts) * 10 ** max(-shift, 0)
    return (1, 1) if top >= bottom else _round_up(top, bottom)


def capacity_of(num_tokens: int | Tensor, share: tuple[int, int], minimum: int) -> int | Tensor:
    """``ceil(share * num_tokens)``, raised to ``minimum``."""
    top, bottom = share
    if isinstance(num_tokens, Tensor):
        return ((num_tokens.long() * top + bottom - 1) // bottom).clamp(min=minimum)
    if isinstance(num_tokens, np.integer):  # Its product below could wrap.
        num_tokens = int(num_tokens)
    capacity: int = max((num_tokens * top + bottom - 1) // bottom, minimum)
    return capacity


def _round_up(top: int, bottom: int) -> tuple[int, int]:
    """The least fraction of at least ``top / bottom`` whose denominator is a token count.

    Its products with token counts have the same ceilings. This walks the Stern-Brocot tree,
    keeping ``a / b < top / bottom <= c / d``.
    """
    a, b, c, d = 0, 1, 1, 1
    while b + d <= _MAX_TOKENS and c * bottom > top * d:
        below, above = top * b - a * bottom, c * bottom - top * d
        if below <= above:
            steps = min(above // below, (_MAX_TOKENS - d) // b)
            c, d = c + steps * a, d + steps * b
        else:
            steps = min((below - 1) // above, (_MAX_TOKENS - b) // d)
            a, b = a + steps * c, b + steps * d
    return c, d


def _place_in_line(experts: Tensor, num_experts: int) -> Tensor:
    """For each slot, how many earlier slots went to its expert."""
    _, inverse, counts = sort_by_expert(experts, num_experts)
    return inverse - (counts.cumsum(0) - counts)[experts]
