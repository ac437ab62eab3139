"""Making an installed package look like a later release that has renamed a private part."""

import contextlib
import types
from unittest import mock


@contextlib.contextmanager
def renamed(owner, name):
    """Give a name another spelling throughout the code of some functions, classes or modules."""

    def rewritten(code):
        def spelt(names):
            return tuple(f"{each}_renamed" if each == name else each for each in names)

        def constant(value):
            if isinstance(value, types.CodeType):
                return rewritten(value)
            return spelt([value])[0] if isinstance(value, str) else value

        fields = ("co_names", "co_varnames", "co_freevars", "co_cellvars")
        changes = {field: spelt(getattr(code, field)) for field in fields}
        changes |= {"co_name": spelt([code.co_name])[0]}
        return code.replace(co_consts=tuple(map(constant, code.co_consts)), **changes)

    originals = {function: function.__code__ for function in _functions(owner)}
    try:
        for function, code in originals.items():
            function.__code__ = rewritten(code)
        yield
    finally:
        for function, code in originals.items():
            function.__code__ = code


def untried(trial):
    """Have a trial run again at its feature's next use."""
    return mock.patch.object(trial, "passed", False)


def _functions(owner):
    if isinstance(owner, types.FunctionType):
        yield owner
        yield from _functions(vars(owner).get("__wrapped__"))
    elif isinstance(owner, (classmethod, staticmethod)):
        yield owner.__func__
    elif isinstance(owner, property):
        yield from _functions((owner.fget, owner.fset))
    elif isinstance(owner, (tuple, type)):
        for member in owner if isinstance(owner, tuple) else vars(owner).values():
            if isinstance(owner, tuple) or not isinstance(member, type):
                yield from _functions(member)
