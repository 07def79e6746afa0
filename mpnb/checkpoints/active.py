"""Records which `mpnb.checkpoint` blocks are open."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from threading import get_ident
from typing import Any

from mpnb.base.host import host

# Each open block, innermost last, with the thread that entered it. A forked child starts with none.
blocks: list[tuple[Any, int]] = []
_paused: list[int] = []  # Threads.
if sys.platform != "win32":
    os.register_at_fork(after_in_child=blocks.clear)


def current() -> Any:
    """Return the block that saves a job which this thread submits now, or None.

    A block covers helper threads too, but not a cell that another subshell is running.
    """
    if not blocks or (thread := get_ident()) in _paused:
        return None
    candidates = (b for b, owner in blocks[::-1] if owner == thread or thread not in host.origins)
    return next(candidates, None)


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Save none of this thread's jobs, as it is running a task that a worker would have run."""
    _paused.append(get_ident())
    try:
        yield
    finally:
        _paused.remove(get_ident())
