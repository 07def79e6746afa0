"""Hold back the garbage collector for a block of code."""

from __future__ import annotations

import contextlib
import gc
import threading
from collections.abc import Iterator

_SELDOM = 1 << 20  # A threshold at which full collections all but stop.

_has_put_off = False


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


@contextlib.contextmanager
def fewer_collections() -> Iterator[None]:
    """Put off full garbage collections during a library's import.

    Such an import makes little garbage, and each full collection would walk the modules' baseline.
    """
    global _has_put_off
    young, middle, old = gc.get_threshold()
    if old >= _SELDOM:  # Another thread's import has seen to it.
        yield
        return
    gc.set_threshold(young, middle, _SELDOM)
    try:
        yield
    finally:
        _has_put_off = True
        young, middle, now = gc.get_threshold()
        gc.set_threshold(young, middle, old if now >= _SELDOM else now)


def collect_if_due() -> None:
    """Let the collections that imports put off run as a cell ends, and not in the first pool."""
    global _has_put_off
    if _has_put_off:
        _has_put_off = False
        # Allocate enough to set off a collection. Python decides whether a full one is due.
        [[] for _ in range(min(gc.get_threshold()[0], 10_000) + 100)]
