"""Running named invariants under Hypothesis, and reporting the smallest input that breaks one."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from hypothesis import HealthCheck, Phase, Verbosity, given, settings
from hypothesis.errors import Flaky
from hypothesis.strategies import SearchStrategy
from torch import Tensor

from moe_core import checks

_SHOWN_ELEMENTS = 600


class Violation(Exception):
    def __init__(self, invariant: str, detail: str) -> None:
        super().__init__(f"invariant {invariant!r} is broken: {detail}")
        self.invariant = invariant


class Trial:
    """The invariants in force, and the ways in which a check tests them."""

    def __init__(self, invariants: Sequence[str], skip: Collection[str], tolerance: float | None):
        check_names("skip", skip, invariants)
        if tolerance is not None:
            checks.check_number("tolerance", tolerance, 0)
        self.active = set(invariants) - set(skip)
        self._tolerance = tolerance

    def tolerance(self, dtype: torch.dtype) -> float:
        """The relative error that passes for a result of this dtype."""
        if self._tolerance is not None:
            return self._tolerance
        return torch.finfo(dtype).eps * (4 if dtype.itemsize < 4 else 256)

    def call(self, fn: Callable[..., Any], *args: Any) -> Any:
        """Run ``fn`` on copies of the tensors in ``args``, which it must leave as they were."""
        copies = [_copy(arg) for arg in args]
        with running("runs"):
            result = fn(*copies)
        for place, (arg, copy) in enumerate(zip(args, copies, strict=True)):
            if "inputs_unchanged" in self.active and not _same(arg, copy):
                raise Violation("inputs_unchanged", f"argument {place} was changed in place")
        return result

    def expect(self, invariant: str, holds: Tensor, fault: str, **shown: Tensor) -> None:
        """Require every flag; else show the first row of ``shown`` at which one is False."""
        if invariant not in self.active or holds.all():
            return
        row = int((~holds).nonzero()[0, 0])
        values = "; ".join(f"{name} {show(value[row])}" for name, value in shown.items())
        raise Violation(invariant, fault.format(row) + (f": {values}" if shown else ""))

    def expect_close(
        self, invariant: str, got: Tensor, expected: Tensor, dtype: torch.dtype, fault: str
    ) -> None:
        self.expect(invariant, self.close(got, expected, dtype), fault, got=got, expected=expected)

    def close(self, got: Tensor, expected: Tensor, dtype: torch.dtype, least: float = 1) -> Tensor:
        """Where the error is within the tolerance, as a share of the largest value or ``least``."""
        size = max(float(expected.abs().max()), least) if expected.numel() else least
        return (wide(got) - expected).abs() <= self.tolerance(dtype) * size

    def search(
        self, cases: SearchStrategy[dict[str, Any]], test: Callable[..., None], max_examples: int
    ) -> None:
        """Call ``test(**case)`` on generated cases, and raise for the smallest that fails."""
        __tracebackhide__ = True
        checks.check_int("max_examples", max_examples)
        failures: list[tuple[Violation, dict[str, Any]]] = []

        @quiet_settings(max_examples)
        @given(cases)
        def attempt(case: dict[str, Any]) -> None:
            try:
                with torch.enable_grad():
                    test(**case)
            except Violation as violation:
                # Shrinking keeps to the first invariant that broke.
                if not failures or violation.invariant == failures[0][0].invariant:
                    failures.append((violation, case))
                    raise

        try:
            attempt()
        except (Violation, Flaky):
            if not failures:
                raise
        if failures:
            violation, case = failures[-1]
            lines = "".join(f"\n  {name} = {_source(value)}" for name, value in case.items())
            raise AssertionError(f"{violation}\nSmallest input:{lines}") from violation.__cause__


def quiet_settings(max_examples: int) -> settings:
    """For a search that stores and prints nothing, as we report its result ourselves."""
    return settings(
        max_examples=max_examples,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate, Phase.shrink],
        verbosity=Verbosity.quiet,
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )


@contextmanager
def running(invariant: str) -> Iterator[None]:
    """Turn an exception in the user's code into a broken invariant."""
    try:
        yield
    except Violation:
        raise
    except Exception as error:
        raise Violation(invariant, f"raised {type(error).__name__}: {error}") from error


def gradients(output: Tensor, cotangent: Tensor, *inputs: Tensor) -> list[Tensor]:
    """Each input's gradient in fp64; zeros where autograd has none."""
    if not output.requires_grad:
        return [torch.zeros_like(wide(x)) for x in inputs]
    with running("gradients"):
        grads = torch.autograd.grad(
            output, inputs, cotangent.to(output), allow_unused=True, materialize_grads=True
        )
    return [wide(grad) for grad in grads]


def cotangent_like(like: Tensor) -> Tensor:
    """Fixed, uneven values in ±1 that every dtype holds exactly."""
    generator = torch.Generator().manual_seed(0)
    return torch.randint(-16, 17, like.shape, generator=generator).double() / 16


def wide(tensor: Tensor) -> Tensor:
    return tensor.detach().cpu().double()


def checked_output(name: str, value: object, shape: Sequence[int], floating: bool = True) -> Tensor:
    if not isinstance(value, Tensor):
        raise Violation("shapes", f"{name} is a {type(value).__name__}; expected a tensor")
    if value.shape != tuple(shape):
        raise Violation("shapes", f"{name} has shape {tuple(value.shape)}; expected {tuple(shape)}")
    if value.is_floating_point() != floating:
        kind = "a floating-point" if floating else "an integer"
        raise Violation("shapes", f"{name} has dtype {value.dtype}; expected {kind} dtype")
    return value


def checked_pair(result: object, names: str) -> tuple[Any, Any]:
    if not isinstance(result, (tuple, list)) or len(result) != 2:
        raise Violation("shapes", f"the result is a {type(result).__name__}; expected ({names})")
    return result[0], result[1]


def checked_routing(result: object, shape: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The weights as they are, and the indices in int64 on the CPU."""
    weights, indices = checked_pair(result, "weights, indices")
    checked_output("weights", weights, shape)
    return weights, checked_output("indices", indices, shape, floating=False).cpu().long()


def check_callable(name: str, value: object) -> None:
    if not callable(value):
        raise TypeError(f"{name} must be callable, got {type(value).__name__}")


def check_names(name: str, values: Collection[str], options: Sequence[str]) -> None:
    if isinstance(values, str) or not isinstance(values, Collection):
        raise TypeError(f"{name} must be a list of names, such as [{options[0]!r}]; got {values!r}")
    for value in values:
        checks.check_option(name, value, options)


def show(value: Tensor) -> str:
    if value.dim() == 0:
        return f"{value.item():.7g}"
    return f"[{', '.join(show(part) for part in value[:16])}{', ...' * (len(value) > 16)}]"


def _source(value: object) -> str:
    """Python that rebuilds the value exactly, given ``torch`` and ``inf``, unless it is large."""
    if not isinstance(value, Tensor):
        return repr(value)
    if value.numel() == 0:
        return f"torch.empty({tuple(value.shape)}, dtype={value.dtype})"
    if value.numel() > _SHOWN_ELEMENTS:
        return f"<{value.dtype} of shape {tuple(value.shape)}>"
    return f"torch.tensor({value.tolist()}, dtype={value.dtype})"


def _copy(value: Any) -> Any:
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(_copy(part) for part in value)
    return value.clone() if isinstance(value, Tensor) else value


def _same(value: Any, copy: Any) -> bool:
    if isinstance(value, tuple):
        return all(_same(*pair) for pair in zip(value, copy, strict=True))
    return value is copy or torch.equal(value, copy)
