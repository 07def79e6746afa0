"""A spare's own side: it is one worker after another, and is reset in between.

lives       runs each worker, and decides whether the process can serve again
heap        every Python object that modules reach, and how to put them back
buffers     those of them whose state is bytes in C
process     what the interpreter and the operating system keep outside those objects
leftovers   what a worker may leave behind that cannot be put back
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from mpnb.base.host import host
from mpnb.base.patching import Stock

# Integrations add to these. Each says why this process cannot be used again, or returns None.
checks: list[Callable[[], str | None]] = []


def irreversibly(stock: Stock, *args: Any, **kwargs: Any) -> Any:
    """In place of a function whose effect lasts as long as the process does."""
    if host.in_worker:
        checks.append(lambda: f"{stock.__name__} was called")
    return stock(*args, **kwargs)
