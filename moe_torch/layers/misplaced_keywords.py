"""Telling a caller of ``SparseMLP`` where a keyword of one of its parts belongs."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from moe_torch.layers.experts.mlp import MLPExperts
from moe_torch.layers.router.router import Router

Init = TypeVar("Init", bound=Callable[..., None])


def naming_keywords(renamed: Mapping[str, str]) -> Callable[[Init], Init]:
    """``renamed`` has the layer's own name for some of the router's keywords."""

    def decorate(init: Init) -> Init:
        known = inspect.signature(init).parameters

        @functools.wraps(init)
        def checked(*args: Any, **options: Any) -> None:
            for name in (name for name in options if name not in known):
                guesses = (renamed.get(name), f"router_{name}", f"mlp_{name}")
                raise TypeError(_advice(name, next((g for g in guesses if g in known), None)))
            init(*args, **options)

        return checked  # type: ignore[return-value]

    return decorate


def _advice(name: str, own: str | None) -> str:
    start = f"SparseMLP got the unknown keyword {name!r}"
    if own is not None:
        return f"{start}; here it is called {own}"
    for part in (Router, MLPExperts):
        if name in inspect.signature(part).parameters:
            return (
                f"{start}; give it to {part.__name__}, and build the layer with "
                "SparseMLP.from_parts(Router(...), MLPExperts(...))"
            )
    return f"{start}; see help(SparseMLP)"
