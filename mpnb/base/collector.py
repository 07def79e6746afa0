"""Pause the garbage collector for a block of code."""

from __future__ import annotations

import contextlib
import gc
import threading
from collections.abc import Iterator


@contextlib.contextmanager
def gc_paused() -> Iterator[None]:
    """Pause the collector during work that makes many objects and no garbage.

    Such work would set off many collections that find nothing.
    """
    # On another thread, the `gc.enable()` below could undo a running cell's own `gc.disable()`.
    is_paused = gc.isenabled() and threading.current_thread() is threading.main_thread()
    if is_paused:
        gc.disable()
    try:
        yield
    finally:
        if is_paused:
            gc.enable()
