"""Holding off the garbage collector."""

from __future__ import annotations

import contextlib
import gc
import threading
from collections.abc import Iterator


@contextlib.contextmanager
def uncollected() -> Iterator[None]:
    """For work that makes many objects and no garbage, and would set off many collections."""
    # Beside a running cell, this would undo that cell's own `gc.disable()`.
    is_held_off = gc.isenabled() and threading.current_thread() is threading.main_thread()
    if is_held_off:
        gc.disable()
    try:
        yield
    finally:
        if is_held_off:
            gc.enable()
