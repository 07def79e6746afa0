"""A value that is made by a call in the process that unpickles it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

Reduction = tuple[object, ...] | str  # As `__reduce__` gives.


class Call:
    """Arrives as the result of `function(*arguments)`."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self.reduction = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self.reduction
