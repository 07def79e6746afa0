"""Define reductions, and a stand-in for a value that the receiver makes by calling a function."""

from __future__ import annotations

from collections.abc import Callable

# What `__reduce__` returns. Many here have all six parts: `make, arguments, state, None, None,
# fill`. The receiver calls `make(*arguments)` and later `fill(made, state)`, so the state may refer
# back to the object.
Reduction = tuple[object, ...] | str

# What a reducer returns to leave an object to a registered reducer, or else to pickle. It is the
# built-in itself, so the two spellings behave alike. This one is for mypy, which takes the built-in
# for `Any`, and objects when a function that promises a `Reduction` returns that.
NOT_IMPLEMENTED: Reduction = NotImplemented


class Call:
    """A stand-in that is unpickled as the result of `function(*arguments)`."""

    def __init__(self, function: Callable[..., object], *arguments: object) -> None:
        self.reduction = function, arguments

    def __reduce__(self) -> Reduction:
        return self.reduction
