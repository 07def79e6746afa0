"""Pauses the garbage collector while mpnb's own code runs.

The collector's settings belong to the whole process. So mpnb never changes its thresholds, and
never pauses it around a library's import or a user's code in the kernel.
"""

from __future__ import annotations

import contextlib
import gc
import os
import sys
import threading
from collections.abc import Iterator

_is_paused = False


def is_enabled() -> bool:
    """Whether the collector is on, or is only paused."""
    return gc.isenabled() or _is_paused or gc.isenabled()  # The pause may have just ended.


def _resume() -> None:
    global _is_paused
    if _is_paused:
        gc.enable()
        _is_paused = False


@contextlib.contextmanager
def gc_paused() -> Iterator[None]:
    """Pause the collector during work that makes many objects and no garbage.

    Such work would set off many collections that find nothing.
    """
    global _is_paused
    # On another thread, resuming could undo a running cell's own `gc.disable()`.
    if not gc.isenabled() or threading.current_thread() is not threading.main_thread():
        yield
        return
    try:
        _is_paused = True
        gc.disable()
        yield
    finally:
        _resume()


# A child that another thread forks during a pause would never see its end.
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_resume)
