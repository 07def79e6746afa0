"""A value that is made by a call in the process that unpickles it."""

from __future__ import annotations

from collections.abc import Callable

Reduction = tuple[object, ...] | str  # As `__reduce__` gives.
NOT_IMPLEMENTED: Reduction = NotImplemented  # Which mypy would take for `Any`.


class Call:
    """Arrives as the result of `function(*arguments)`."""

    def __init__(self, function: Callable[..., object], *arguments: object) -> None:
        self.reduction = function, arguments

    def __reduce__(self) -> Reduction:
        return self.reduction
