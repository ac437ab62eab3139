"""Trying a dependency's private parts before we first rely on them.

Users install releases that are newer than any that we could test. A private part that such a
release has changed must not give a wrong result, so each feature tries its parts once.
"""

import importlib.metadata
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from types import CodeType, FunctionType, ModuleType

import torch

# The oldest and the newest release of each dependency that the tests have passed on.
TESTED = {
    "torch": ("2.11", "2.16"),
    "transformers": ("5.17", "5.27"),
    "accelerate": ("1.16", "1.16"),
    "peft": ("0.20", "0.22"),
    "trl": ("1.20", "1.21"),
}


def changed(package: str, feature: str, detail: object = "") -> RuntimeError:
    """The error for a release of ``package`` on which ``feature`` cannot work."""
    oldest, newest = TESTED[package]
    releases = oldest if oldest == newest else f"{oldest} to {newest}"
    return RuntimeError(
        f"{package} {importlib.metadata.version(package)} has changed a private part that "
        f"moe-torch needs for {feature}{f' ({detail})' if detail else ''}. It works with {package} "
        f'{releases}: run pip install "{package}=={newest}.*", or upgrade moe-torch'
    )


class Trial:
    """Calling it raises unless ``attempt`` returns True. Once that has, it is not run again.

    Attributes:
        passed: A caller on the path to the kernels reads this first, which spares it a call.
    """

    def __init__(self, package: str, feature: str, attempt: Callable[[], bool]) -> None:
        self.package, self.feature, self.passed = package, feature, False
        self._attempt, self._lock = attempt, threading.Lock()
        self._thread: int | None = None  # An attempt uses the very functions that it guards.

    def __call__(self) -> None:
        if not self.passed and self._thread != threading.get_ident():
            self._run()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _run(self) -> None:
        # A new thread has gradients on, and is outside the caller's modes, hooks and backward pass.
        with self._lock, ThreadPoolExecutor(1) as thread:
            try:
                self.passed = self.passed or thread.submit(self._attempt_here).result()
            except Exception as error:
                raise changed(self.package, self.feature, repr(error)) from error
        if not self.passed:
            raise changed(self.package, self.feature)

    def _attempt_here(self) -> bool:
        self._thread = threading.get_ident()
        try:
            return self._attempt()
        finally:
            self._thread = None


def trial(package: str, feature: str) -> Callable[[Callable[[], bool]], Trial]:
    """Make a function the ``Trial`` of a feature, which the error names."""
    return lambda attempt: Trial(package, feature, attempt)


def has(owner: object, *paths: str) -> bool:
    """True, or an ``AttributeError`` that names the first of these dotted paths that is gone."""
    for path in paths:
        value = owner
        for name in path.split("."):
            value = getattr(value, name)
    return True


def mentions(owner: object, *names: str) -> bool:
    """True if the code of a function, a class or a module uses all of these names, or an error."""
    used = names_in(owner)
    for name in names:
        if name not in used:
            raise AttributeError(f"{vars(owner).get('__name__', owner)} no longer uses {name}")
    return True


def names_in(owner: object) -> set[str]:
    """The attributes, globals and strings in the code that a function, class or module defines."""
    if isinstance(owner, CodeType):
        inner = (names_in(each) for each in owner.co_consts if isinstance(each, CodeType))
        return {*owner.co_names, *(c for c in owner.co_consts if isinstance(c, str))}.union(*inner)
    parts: list[object] = []
    if isinstance(owner, FunctionType):
        parts = [owner.__code__, vars(owner).get("__wrapped__")]
    elif isinstance(owner, (classmethod, staticmethod)):
        parts = [owner.__func__]
    elif isinstance(owner, property):
        parts = [owner.fget, owner.fset]
    elif isinstance(owner, type):
        parts = [member for member in vars(owner).values() if not isinstance(member, type)]
    elif isinstance(owner, ModuleType):
        members = (m for m in vars(owner).values() if isinstance(m, (type, FunctionType)))
        parts = [member for member in members if member.__module__ == owner.__name__]
    return set().union(*map(names_in, parts))
