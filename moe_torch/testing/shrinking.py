"""Shortening a history that breaks an invariant, by playing it again with less.

Hypothesis's own shrinking takes minutes here, and leaves idle moves in.
"""

from collections.abc import Callable, Iterator
from typing import Any

from moe_core.testing.trial import Violation
from moe_torch.testing.histories import Move, TrainingLoop

_OPTIONAL = ("padding", "replay", "only")


def shortest(
    new_loop: Callable[[], TrainingLoop], loop: TrainingLoop, violation: Violation
) -> tuple[TrainingLoop, Violation]:
    """A loop that has broken the same invariant, and would not without any one move or option."""
    while True:
        for moves in _simpler(loop.moves):
            trial = new_loop()
            try:
                for move in moves:
                    trial.play(move)
            except Violation as found:
                if found.invariant == violation.invariant:
                    loop, violation = trial, found
                    break
        else:
            return loop, violation


def _simpler(moves: list[Move]) -> Iterator[list[Move]]:
    size = len(moves)
    while size := size // 2:
        for start in range(0, len(moves), size):
            yield moves[:start] + moves[start + size :]
    for place, (method, arguments) in enumerate(moves):
        for name, value in arguments.items():
            for simpler in _simpler_values(name, value):
                yield [
                    *moves[:place],
                    Move(method, arguments | {name: simpler}),
                    *moves[place + 1 :],
                ]


def _simpler_values(name: str, value: Any) -> Iterator[Any]:
    if value is True:
        yield False
    elif name in _OPTIONAL and value is not None:
        yield None
    elif isinstance(value, list) and len(value) > (name == "terms"):
        yield from (value[:place] + value[place + 1 :] for place in range(len(value)))
    elif name == "terms":
        # The first forward in flight is the one that stays when those before it go.
        number, *rest = value[0]
        yield from [[(number, 1.0, 1)]] * (rest != [1.0, 1]) + [[(0, *rest)]] * (number != 0)
