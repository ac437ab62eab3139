"""Named profiler ranges around a layer's stages, in forward and in backward."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.profiler import record_function

from moe_torch import internals

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def stage(name: str) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """Show a function to a profiler as ``moe.<name>``, and its backward as ``moe.<name>.backward``.

    Every tensor with a history that the function uses must be a positional argument.
    """

    def decorate(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        @functools.wraps(function)
        def run(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            is_unseen = torch.compiler.is_dynamo_compiling() or not internals.is_profiling()
            if is_unseen or torch.compiler.is_compiling():
                return function(*args, **kwargs)
            return _profiled(name, functools.partial(function, **kwargs), args)

        return run

    return decorate


def _profiled(name: str, function: Callable[..., Result], args: tuple[Any, ...]) -> Result:
    with record_function(f"moe.{name}"):
        result = function(*args)
    # Hooks add no operation, so the graph is the same with and without a profiler.
    seen = set(_nodes(args))
    pending = list(_nodes(result))
    while pending:
        node = pending.pop()
        if node not in seen and node.next_functions:
            seen.add(node)
            _label(node, f"moe.{name}.backward")
            pending += [earlier for earlier, _ in node.next_functions if earlier is not None]
    return result


def _nodes(value: Any) -> Iterator[Node]:
    if isinstance(value, Tensor) and value.grad_fn is not None:
        yield value.grad_fn
    elif isinstance(value, (tuple, list, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _nodes(item)


def _label(node: Node, name: str) -> None:
    scope = record_function(name)

    def enter(*_: Any) -> None:
        scope.__enter__()

    node.register_prehook(enter)
    node.register_hook(lambda *_: scope.__exit__(None, None, None))
